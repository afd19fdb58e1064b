"""`Tables`: writes rows straight into a store, and tells which rows an operation then changes."""

from seawall.core.durations import DAY
from seawall.stores import audit_sql, leases
from seawall.work.storage import schema
from seawall.work.storage.operations import Operation

#: The store's time, in nanoseconds. It stands still on SQLite.
NOW = 30 * DAY
#: The election term that `Tables.elect` begins.
TERM = ("supervisor", 1)
STATES = ("ready", "delayed", "running", "succeeded", "dead", "cancelled", "expired")
#: A workflow's queue.
RUNS = "workflow:w"

_CLAIMED = {"fence": 1, "attempts": 1, "worker": "me", "lease_until": NOW + 100}
_BY_STATE = {"running": _CLAIMED} | {state: {"finished_at": NOW - 50} for state in STATES[3:]}


def migrate(store):
    for each in (*schema.SCHEMAS, leases.SCHEMA, audit_sql.SCHEMA):
        store.ensure(each)


class Tables:
    def __init__(self, store):
        self.store = store

    def add(self, table, **columns):
        names, values = ", ".join(columns), ", ".join(f":{name}" for name in columns)
        self.store.execute(f"INSERT INTO {{{table}}} ({names}) VALUES ({values})", columns)

    def job(self, id, state="ready", **columns):
        """Adds a job of the task `t` in the queue `q`. The worker `me` has it if it is running."""
        usual = {"queue": "q", "task": "t", "run_at": NOW - 100, "enqueued_at": NOW - 200}
        self.add("jobs", id=id, state=state, **usual | _BY_STATE.get(state, {}) | columns)

    def run(self, id, state="ready", job=(), **columns):
        """Adds a run of the plan `p` of the workflow `w`. `job` has columns for its job."""
        self.job(id, state, **{"queue": RUNS, "task": "p", **dict(job)})
        usual = {"workflow": "w", "plan": "p", "status": "running", "length": 1, "writer": ""}
        self.add("runs", job=id, **usual | {"started_at": 1, "updated_at": 2} | columns)

    def page(self, job, base, entries="[]", at=0):
        self.add("journal", job=job, base=base, at=at, entries=entries)

    def message(self, job, kind="signal", **columns):
        self.add("messages", job=job, kind=kind, **{"name": "paid", "sent_at": NOW} | columns)

    def plan(self, plan="p", **columns):
        usual = {"workflow": "w", "version": 1, "outline": plan, "retention": 10, "served_until": 0}
        self.add("plans", plan=plan, **usual | columns)

    def elect(self):
        lease = {"holder": "me", "bid": "", "elected_at": 0, "expires_at": 2**62}
        self.add("leases", name=TERM[0], fence=TERM[1], **lease)

    def repeat(self, table, count, **expressions):
        """Adds `count` rows, whose columns are SQL expressions of `n`, which counts from 1."""
        self.store.execute(
            f"""WITH RECURSIVE ns (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ns WHERE n < {count})
            INSERT INTO {{{table}}} ({", ".join(expressions)})
            SELECT {", ".join(map(str, expressions.values()))} FROM ns"""
        )

    def crowd(self, count, state="ready", **expressions):
        """Adds `count` jobs, as `repeat` does."""
        usual = {"id": f"'{state}' || n", "queue": "'q'", "task": "'t'", "state": f"'{state}'"}
        self.repeat("jobs", count, **usual | {"run_at": 1, "enqueued_at": 1} | expressions)

    def set(self, table, where="1 = 1", **columns):
        values = ", ".join(f"{name} = :{name}" for name in columns)
        self.store.execute(f"UPDATE {{{table}}} SET {values} WHERE {where}", columns)

    def rows(self, table, columns="*"):
        """Returns the rows in order, or their values if there is one column."""
        rows = sorted(self.store.read(f"SELECT {columns} FROM {{{table}}}"))
        return [row[0] if len(row) == 1 else row for row in rows]

    def writes(self):
        """Returns a list that gets the statements of each later write."""
        sent, batch = [], self.store.batch
        self.store.batch = lambda each, **options: sent.append(each) or batch(each, **options)
        return sent

    def do(self, action, *args, **kwargs):
        """Runs an `Operation`, or a function that takes the store first."""
        if isinstance(action, Operation):
            return action.run(self.store)
        return action(self.store, *args, **kwargs)

    def changes(self, action, *args, table="jobs", **kwargs):
        """Like `do`, on SQLite. Returns the new values of each changed row, by its first column.

        A deleted row has `None`, and a new one has its columns that are neither 0 nor empty. The
        action's own result is left in `result`.
        """
        name = self.store.sql_text(f"{{{table}}}")
        columns = [row[1] for row in self.store.read(f"PRAGMA table_info({name})")]
        before = {row[0]: row for row in self.rows(table)}
        self.result = self.do(action, *args, **kwargs)
        after = {row[0]: row for row in self.rows(table)}
        changed = dict.fromkeys(before.keys() - after.keys())
        for key, row in after.items():
            old = before.get(key) or (key, *(None if value else value for value in row[1:]))
            if row != old:
                changed[key] = {c: a for c, a, b in zip(columns, row, old, strict=True) if a != b}
        return changed
