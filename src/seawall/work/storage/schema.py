"""The tables of queues and workflows, and their migrations.

Every feature calls `store.ensure(JOBS)` or `store.ensure(RUNS)` before it uses them. A migration
that has been released must never change.

A job is one row from enqueue until its retention ends. Every index but the id's is partial, so an
operation's cost does not depend on how many jobs are in other states.

| Column of `jobs` | Meaning |
|---|---|
| `state` | a `JobState`. A worker makes a `delayed` job `ready` once `run_at` has come |
| `rank`, `run_at` | the order of ready jobs. `rank` is minus the priority, or `FRONT` |
| `fence` | rises with each claim; a write that carries an older one changes nothing |
| `expires_at` | when a waiting job expires. For a run, see `runs.NewStart` |
| `attempts` | rises with each claim, and falls again if the job is handed back |
| `transient_failures`, `deferrals` | the counts that the waits before a retry grow with |
| `worker` | who claimed it last. Null if nobody has, or if that claim expired |
| `awaited` | which workers' `run_until_idle` waits for its retry; see `JobResult` |
| `cancelling` | 1 once a running job has been asked to stop |
| `partition_key` | the job's partition, or empty; see `partition_schema` |
| `partition_position` | its place in an ordered partition. 0 once it has been claimed |
| `debounce_key`, `debounce_until` | a debounced job's key, and the end of its longest wait |
| `replacements` | how many times a debounce has replaced its arguments |
| `payload` | JSON: `[args, kwargs]` |

A workflow's run is a job, a row of `runs`, and its history in `journal`. See `runs.py`.
"""

from seawall.stores.schema import EngineStatement, Migration, Schema
from seawall.stores.sql import SqlStore
from seawall.work.storage.partition_schema import PARTITIONS

#: For a row that is found by its id. Written so that no planner prefers the index of running jobs.
IS_RUNNING = "state || '' = 'running'"
HOLDS_KEY = "key IS NOT NULL AND state <> 'cancelled' AND state <> 'expired'"
IS_DEBOUNCED = "debounce_key IS NOT NULL AND finished_at IS NULL"
UNLESS_NEW = "CASE WHEN fence = 0 THEN '' ELSE id END"


def _reshaped(
    table: str, small: str, added: list[str], large: str, key: str
) -> list[EngineStatement]:
    """Return the statements that add the columns `added` to a table, after its `small` columns.

    On SQLite they rebuild the table, which drops its indexes and triggers. The new table has a
    rowid. In a table `WITHOUT ROWID`, SQLite reads the whole of every row that a search passes, so
    a few large rows slow down all the others.
    """
    kept = ", ".join(column.split()[0] for column in f"{small}, {large}".split(","))
    old, new, columns = f"{{{table}}}", f"{{{table}_new}}", ", ".join([small, *added, large])
    rebuild = (
        f"CREATE TABLE {new} ({columns}, PRIMARY KEY ({key}))",
        f"INSERT INTO {new} ({kept}) SELECT {kept} FROM {old}",
        f"DROP TABLE {old}",
        # Otherwise an application's view of the table would make the renaming fail.
        "PRAGMA legacy_alter_table = ON",
        f"ALTER TABLE {new} RENAME TO {old}",
        "PRAGMA legacy_alter_table = OFF",
    )
    alter = f"ALTER TABLE {old} " + ", ".join(f"ADD {column}" for column in added)
    return [EngineStatement("sqlite", sql) for sql in rebuild] + [
        EngineStatement("postgresql", alter)
    ] * bool(added)


_JOBS_1 = (
    """CREATE TABLE {jobs} (
        id TEXT PRIMARY KEY,
        queue TEXT NOT NULL,
        task TEXT NOT NULL,
        state TEXT NOT NULL,
        rank BIGINT NOT NULL DEFAULT 0,
        priority BIGINT NOT NULL DEFAULT 0,
        run_at BIGINT NOT NULL,
        enqueued_at BIGINT NOT NULL,
        fence BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0,
        cancelling BIGINT NOT NULL DEFAULT 0,
        lease_until BIGINT,
        expires_at BIGINT,
        finished_at BIGINT,
        worker TEXT,
        key TEXT,
        metadata TEXT,
        payload TEXT,
        result TEXT,
        error TEXT,
        traceback TEXT
    ) {without_rowid} {often_vacuumed}""",
    "CREATE INDEX {jobs_ready} ON {jobs} (queue, task, rank, run_at) WHERE state = 'ready'",
    "CREATE INDEX {jobs_delayed} ON {jobs} (queue, run_at) WHERE state = 'delayed'",
    "CREATE INDEX {jobs_running} ON {jobs} (queue) WHERE state = 'running'",
    """CREATE INDEX {jobs_finished} ON {jobs} (queue, state, finished_at)
        WHERE finished_at IS NOT NULL""",
    """CREATE INDEX {jobs_expiring} ON {jobs} (queue, expires_at)
        WHERE expires_at IS NOT NULL AND finished_at IS NULL""",
    "CREATE UNIQUE INDEX {jobs_keys} ON {jobs} (queue, task, key) WHERE " + HOLDS_KEY,
    """CREATE TABLE {queues} (
        name TEXT PRIMARY KEY, paused BIGINT NOT NULL DEFAULT 0) {without_rowid}""",
    # Producers lock this one to count unfinished jobs, of which there are at most `held`.
    """CREATE TABLE {queue_depths} (
        name TEXT PRIMARY KEY, held BIGINT NOT NULL, recount_at BIGINT NOT NULL) {without_rowid}""",
    # On PostgreSQL, the jobs of callers' open transactions, which a count cannot see.
    """CREATE TABLE {queue_promises} (
        queue TEXT, xid TEXT, jobs BIGINT NOT NULL, PRIMARY KEY (queue, xid)) {without_rowid}""",
)

_JOBS_2: Migration = (
    *_reshaped(
        "jobs",
        """id TEXT NOT NULL, queue TEXT NOT NULL, task TEXT NOT NULL, state TEXT NOT NULL,
        rank BIGINT NOT NULL DEFAULT 0, priority BIGINT NOT NULL DEFAULT 0, run_at BIGINT NOT NULL,
        enqueued_at BIGINT NOT NULL, fence BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0, cancelling BIGINT NOT NULL DEFAULT 0,
        lease_until BIGINT, expires_at BIGINT, finished_at BIGINT, worker TEXT, key TEXT""",
        [
            "transient_failures BIGINT NOT NULL DEFAULT 0",
            "deferrals BIGINT NOT NULL DEFAULT 0",
            "awaited TEXT",
            "partition_key TEXT NOT NULL DEFAULT ''",
            "partition_position BIGINT",
            "debounce_key TEXT",
            "debounce_until BIGINT",
            "replacements BIGINT NOT NULL DEFAULT 0",
            # The tick that made the job, and the time from which it is not retried.
            "scheduled_for BIGINT",
            "retry_until BIGINT",
            "progress TEXT",
        ],
        "metadata TEXT, payload TEXT, result TEXT, error TEXT, traceback TEXT",
        key="id",
    ),
    *(EngineStatement("sqlite", sql) for sql in _JOBS_1 if " ON {jobs} " in sql),
    "DROP INDEX {jobs_ready}",
    """CREATE INDEX {jobs_ready} ON {jobs} (queue, task, partition_key, rank, run_at)
        WHERE state = 'ready'""",
    # Tells in one step whether any job of any queue is due. It is on an expression, so that no
    # planner uses it to find the due jobs of one queue.
    "CREATE INDEX {jobs_due} ON {jobs} ((run_at + 0)) WHERE state = 'delayed'",
    # At most one job with a debounce key has never been claimed.
    f"""CREATE UNIQUE INDEX {{jobs_debounced}} ON {{jobs}}
        (debounce_key, queue, task, ({UNLESS_NEW})) WHERE {IS_DEBOUNCED}""",
    *PARTITIONS,
    # Rises with each pause and resume.
    "ALTER TABLE {queues} ADD revision BIGINT NOT NULL DEFAULT 0",
    # A row for each queue that has had a worker. Claims lock it, and not the row of `queues`, which
    # an application's transaction may hold. See `partitions` for `last_turn`.
    """CREATE TABLE {served_queues} (
        name TEXT PRIMARY KEY, last_turn BIGINT NOT NULL DEFAULT 0) {without_rowid}""",
    # See `locks`.
    """CREATE TABLE {lease_extensions} (
        number {serial},
        job TEXT NOT NULL,
        claim BIGINT NOT NULL,
        added_at BIGINT NOT NULL,
        valid_until BIGINT NOT NULL) {often_vacuumed}""",
    "CREATE INDEX {lease_extensions_by_job} ON {lease_extensions} (job)",
    """CREATE TABLE {held_slots} (
        id {serial},
        queue TEXT NOT NULL,
        partition_key TEXT NOT NULL,
        job TEXT NOT NULL,
        worker TEXT NOT NULL,
        lease_until BIGINT NOT NULL) {often_vacuumed}""",
    "CREATE INDEX {held_slots_by_partition} ON {held_slots} (queue, partition_key)",
    # `ScheduleRow` explains the columns.
    """CREATE TABLE {schedules} (
        id TEXT NOT NULL PRIMARY KEY,
        queue TEXT NOT NULL,
        name TEXT NOT NULL,
        task TEXT NOT NULL,
        digest TEXT NOT NULL,
        timing TEXT NOT NULL,
        version BIGINT NOT NULL,
        declared_since BIGINT NOT NULL,
        declared_until BIGINT NOT NULL,
        next_at BIGINT NOT NULL,
        revision BIGINT NOT NULL,
        last_at BIGINT,
        last_job TEXT,
        skipped BIGINT NOT NULL,
        paused BIGINT NOT NULL,
        requested_at BIGINT,
        removed_at BIGINT,
        actions BIGINT NOT NULL) {often_vacuumed}""",
    # See `workers`.
    """CREATE TABLE {workers} (
        id TEXT NOT NULL,
        poller TEXT NOT NULL,
        host TEXT NOT NULL,
        pid BIGINT NOT NULL,
        seawall_version TEXT NOT NULL,
        app_release TEXT,
        concurrency BIGINT NOT NULL,
        started_at BIGINT NOT NULL,
        seen_at BIGINT NOT NULL,
        stopping BIGINT NOT NULL,
        stalled BIGINT NOT NULL,
        digest TEXT NOT NULL,
        attempts TEXT NOT NULL,
        sources TEXT NOT NULL,
        PRIMARY KEY (id, poller)) {often_vacuumed}""",
)

_RUNS_1 = (
    """CREATE TABLE {runs} (
        job TEXT PRIMARY KEY,
        workflow TEXT NOT NULL,
        plan TEXT NOT NULL,
        status TEXT NOT NULL,
        length BIGINT NOT NULL,
        writer TEXT NOT NULL,
        started_at BIGINT NOT NULL,
        updated_at BIGINT NOT NULL,
        due BIGINT,
        awaiting TEXT,
        trouble TEXT
    ) {without_rowid} {often_vacuumed}""",
    "CREATE INDEX {runs_listed} ON {runs} (workflow, status, started_at)",
    """CREATE TABLE {journal} (
        job TEXT NOT NULL,
        base BIGINT NOT NULL,
        at BIGINT NOT NULL,
        entries TEXT NOT NULL,
        PRIMARY KEY (job, base)) {without_rowid}""",
    # One row for each list of steps that was ever used. `plan` is the task of its runs' jobs.
    """CREATE TABLE {plans} (
        workflow TEXT NOT NULL,
        plan TEXT NOT NULL,
        version BIGINT NOT NULL,
        outline TEXT NOT NULL,
        retention BIGINT NOT NULL,
        served_until BIGINT NOT NULL,
        PRIMARY KEY (workflow, plan))""",
)

_RUNS_2: Migration = (
    *_reshaped(
        "runs",
        """job TEXT NOT NULL, workflow TEXT NOT NULL, plan TEXT NOT NULL, status TEXT NOT NULL,
        length BIGINT NOT NULL, writer TEXT NOT NULL, started_at BIGINT NOT NULL,
        updated_at BIGINT NOT NULL, due BIGINT""",
        [
            # When it was completed or compensated, which is when its retention begins.
            "ended_at BIGINT",
            # For a child run or an item of a fan-out: the parent's job, its step and the index.
            "parent TEXT",
            "parent_step TEXT",
            "item BIGINT",
        ],
        "awaiting TEXT, trouble TEXT",
        key="job",
    ),
    *(EngineStatement("sqlite", sql) for sql in _RUNS_1 if " ON {runs} " in sql),
    """UPDATE {runs} SET ended_at = (SELECT finished_at FROM {jobs} WHERE id = job)
        WHERE status IN ('completed', 'compensated')""",
    "CREATE INDEX {runs_ended} ON {runs} (workflow, plan, ended_at) WHERE ended_at IS NOT NULL",
    *_reshaped(
        "journal",
        "job TEXT NOT NULL, base BIGINT NOT NULL, at BIGINT NOT NULL",
        [],
        "entries TEXT NOT NULL",
        key="job, base",
    ),
    "CREATE INDEX {runs_children} ON {runs} (parent) WHERE parent IS NOT NULL",
    # See `messages`.
    """CREATE TABLE {messages} (
        position {serial},
        job TEXT NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        key TEXT,
        sent_at BIGINT NOT NULL,
        taken_at BIGINT,
        announced BIGINT NOT NULL DEFAULT 1,
        sender TEXT,
        data TEXT,
        UNIQUE (job, name, key)) {often_vacuumed}""",
    "CREATE INDEX {messages_untaken} ON {messages} (job, position) WHERE taken_at IS NULL",
    "CREATE INDEX {messages_unannounced} ON {messages} (position) WHERE announced = 0",
    """CREATE INDEX {messages_aging} ON {messages} (sent_at)
        WHERE taken_at IS NULL AND kind = 'signal'""",
    """CREATE TABLE {run_tags} (
        workflow TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        started_at BIGINT NOT NULL,
        job TEXT NOT NULL,
        PRIMARY KEY (workflow, name, value, started_at, job)) {without_rowid}""",
    "CREATE INDEX {run_tags_by_job} ON {run_tags} (job, name)",
)

JOBS = Schema("queue", (_JOBS_1, _JOBS_2))
RUNS = Schema("workflow", (_RUNS_1, _RUNS_2))
#: In the order in which they must be migrated.
SCHEMAS = (JOBS, RUNS)


def is_used(store: SqlStore, schema: Schema, timeout: int) -> bool:
    """Whether `store` has the tables of `schema`. If it has, they are brought up to date."""
    if not store.has(schema, timeout=timeout):
        return False
    for each in SCHEMAS[: SCHEMAS.index(schema) + 1]:
        store.ensure(each, timeout=timeout)
    return True
