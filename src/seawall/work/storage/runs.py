"""The SQL that starts workflow runs, and reads and appends to their journals.

`workflow/journal.py` and the worker's scheduler use these operations.

A run is a job, a row of `runs`, and its journal. The job gives it a claim, a lease and a position
in the queue. The row sums up the journal for listings, and holds its length. A row of `journal` is
a page: the entries of one commit, as JSON, and in `base` the number of entries before them. The
page whose `base` is `CHECKPOINT` instead holds the state of the run after its first `at` entries.

Every write locks the job, and is accepted only if the journal is as long as the writer expects. So
nobody acts on an old state, and a scheduler cannot park a run past an approval or a cancellation
that it has not seen. An accepted write leaves its token in `writer`, from which the later
statements of its batch learn that it was accepted. Only a person's write waits for the lock. A
worker's write to a locked run is rejected, and its message to one is left unannounced.

A child run, and an item of a fan-out, is a run whose row has its `parent`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from seawall.core.audit import NewEntry
from seawall.stores import audit_sql, leases
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.schema import FRONT, WORKFLOW_PREFIX
from seawall.work.storage.locks import (
    FREE_OF_WANTED,
    IN_LOCK_ORDER,
    LEASE_HAS_EXPIRED,
    LOCK,
    NOT_LOCKED_RECENTLY,
    free_jobs,
)
from seawall.work.storage.messages import DROP_EXPIRED, IS_UNCLAIMED, WAKE, NewMessage
from seawall.work.storage.operations import Operation, query
from seawall.work.storage.schema import IS_RUNNING

CHECKPOINT = -1
#: Follows the workflow's name in the row of an item, so that lists and counts of runs leave it out.
ITEMS_SUFFIX = ":items"


class NewStart(NamedTuple):
    """How a run that a user starts is found and queued.

    Its job stores twice the `priority`. That leaves an odd rank for the run once it has begun, so
    it goes ahead of the new runs of its priority, and their backlog delays no undo.

    A run in a partition may wait long for its turn. So until it has begun, its job has its deadline
    as `expires_at`, and a sweep then takes it out of the partition.
    """

    tags: Mapping[str, str]
    delay: int
    priority: int
    #: Empty for none.
    partition: str
    #: Whether the user chose the id. Only then can a signal have come first.
    is_named: bool
    #: Counts from the end of `delay`.
    deadline: int | None = None


class NewRun(NamedTuple):
    """A child run or an item, whose first page is `entries`."""

    job: str
    workflow: str
    queue: str
    plan: str
    entries: str
    parent: str
    parent_step: str
    item: int | None


class RunRow(NamedTuple):
    """The new row of a run whose journal grows from `base` to `length` entries.

    `claim` is the writer's fence, and `due` the earliest time limit of a running step. `awaiting`
    and `trouble` are JSON lists: the signals that the run waits for, and its errors.
    """

    job: str
    base: int
    claim: int
    length: int
    status: str
    at: int
    due: int | None
    awaiting: str | None
    trouble: str | None


class JobUpdate(NamedTuple):
    """The next state of a run's job, and when a delayed job is due.

    `retries` is 1 if `Worker.run_until_idle` must wait for the delayed job.
    """

    job: str
    state: str
    wake_at: int | None
    retries: int
    lease: int


class Append(NamedTuple):
    """One write to one run."""

    summary: RunRow
    entries: str | None
    checkpoint: str | None = None
    #: The change to the run's job, if any.
    move: JobUpdate | None = None
    #: If not `None`, the write is accepted only if the run has this many untaken signals and
    #: commands. The run then stays ready while it has a message that is not in `taken`.
    seen: int | None = None
    #: The positions of the messages that `entries` record.
    taken: Sequence[int] = ()
    messages: Sequence[NewMessage] = ()
    children: Sequence[NewRun] = ()
    #: False for an item of a fan-out, which saves a write.
    takes_signals: bool = True


class Written(NamedTuple):
    """The jobs whose write was accepted, and the locked or claimed ones that got a message."""

    accepted: set[str]
    unannounced: set[str]


class JournalPage(NamedTuple):
    """A page as it was at the time `now`. `claim` is the fence that held its run, if any."""

    job: str
    base: int
    at: int
    now: int
    claim: int | None
    #: `None` if it was left out, for its size.
    text: str | None


_MINE = "FROM {runs} WHERE job = :job AND writer = :writer"
_START = (
    # Under REPEATABLE READ, a conflict with a row that a worker has changed since is an error.
    """INSERT INTO {runs} (job, workflow, plan, status, length, writer, started_at, updated_at)
        SELECT :job, :workflow, :plan, 'pending', 1, :writer, {now}, {now}
        WHERE (SELECT 1 FROM {runs} WHERE job = :job) IS NULL ON CONFLICT DO NOTHING RETURNING 1""",
    f"INSERT INTO {{journal}} (job, base, at, entries) SELECT job, 0, started_at, :entries {_MINE}",
    f"""INSERT INTO {{jobs}} (id, queue, task, state, rank, priority, run_at, enqueued_at,
            partition_key, expires_at)
        SELECT job, :queue, plan, :state, :rank, :priority, started_at + :delay, started_at,
            :partition, started_at + :delay + CAST(:deadline AS BIGINT) {_MINE}""",
)
_TAG = """INSERT INTO {run_tags} (workflow, name, value, started_at, job)
    SELECT workflow, t.name, t.value, started_at, job
    FROM {runs} CROSS JOIN {each tags(name TEXT, value TEXT)} AS t
    WHERE job = :job AND writer = :writer"""
_FIRST_PAGE = "SELECT entries FROM {journal} WHERE job = :job AND base = 0"

_STARTS = f"""starts AS MATERIALIZED (
    SELECT run, first, CASE WHEN first >= 0 THEN first ELSE coalesce(
        (SELECT at FROM {{journal}} WHERE job = run AND base = {CHECKPOINT}), 0) END AS next
    FROM {{each wanted(run TEXT, first BIGINT)}} AS w)"""
_PAGES = """SELECT job, base, at, {bytes entries} AS size FROM starts CROSS JOIN {journal}
    WHERE job = run AND job {among wanted} AND %s"""
_READ = f"""WITH {_STARTS},
    pages AS (SELECT job, base, at,
            sum(size) OVER (ORDER BY job, base) AS total, size
        FROM ({_PAGES % f"base = {CHECKPOINT} AND first < 0"}
            UNION ALL {_PAGES % "base >= next"}) AS found)
    SELECT job, base, at, {{now}}, (SELECT fence FROM {{jobs}} WHERE id = p.job AND {IS_RUNNING}),
        CASE WHEN total <= :most OR total = size THEN
            (SELECT entries FROM {{journal}} AS j WHERE j.job = p.job AND j.base = p.base) END
    FROM pages AS p"""
_LENGTHS = """SELECT w.run, (SELECT length FROM {runs} WHERE job = w.run)
    FROM {each wanted(run TEXT)} AS w"""

# A statement that locks a run may not see the signal or the renewal of whoever held that lock a
# moment before. If those matter, the run is locked, and marked as locked, by an earlier statement.
_RESERVE = f"""{FREE_OF_WANTED} UPDATE {{runs}} SET writer = :reserver
    WHERE {{has_row_locks}} AND job {{in free}}"""
# A run with a parent has no retention of its own. It is deleted with its parent.
_ACCEPT = (
    free_jobs("changes")
    + """ UPDATE {runs} SET length = c.next, status = c.standing, updated_at = c.at,
        due = c.limit_at, awaiting = c.asked, trouble = c.wrong, writer = :writer,
        ended_at = CASE WHEN c.standing IN ('completed', 'compensated') AND parent IS NULL
            THEN coalesce(ended_at, {now}) END
    FROM {each changes(run TEXT, base BIGINT, claim BIGINT, next BIGINT, standing TEXT, at BIGINT,
        limit_at BIGINT, asked TEXT, wrong TEXT, seen BIGINT, reserved BIGINT)} AS c
    WHERE job = c.run AND job {unlocked free} AND length = c.base AND %s
    AND (c.reserved = 0 OR writer = :reserver OR NOT {has_row_locks})
    AND (c.seen IS NULL OR c.seen = (SELECT count(*)
        FROM {messages} AS m WHERE m.job = c.run AND taken_at IS NULL AND kind <> 'report'))
    RETURNING job"""
)
# These give one value, because a planner may turn EXISTS into a join that reads a whole table.
_CLAIMED = f"SELECT fence FROM {{jobs}} WHERE id = c.run AND {IS_RUNNING}"
_ACCEPT_FROM_OUTSIDE = _ACCEPT % "1 = 1"
_ACCEPT_FROM_SCHEDULER = _ACCEPT % f"c.claim = ({_CLAIMED})"
_EXPIRED_OR_OVERDUE = f"""c.claim = ({_CLAIMED}
    AND ({LEASE_HAS_EXPIRED} OR due <= {{now}} AND {NOT_LOCKED_RECENTLY}))"""
_ACCEPT_FROM_STAND_IN = _ACCEPT % _EXPIRED_OR_OVERDUE
_ACCEPT_FROM_SUPERVISOR = _ACCEPT % f"{_EXPIRED_OR_OVERDUE} AND {leases.CURRENT}"
_ACCEPTED = ":writer = (SELECT writer FROM {runs} WHERE job = c.run)"
_INSERT_PAGES = f"""INSERT INTO {{journal}} (job, base, at, entries)
    SELECT c.run, c.base, c.at, c.entries
    FROM {{each %s(run TEXT, base BIGINT, at BIGINT, entries TEXT)}} AS c WHERE {_ACCEPTED}"""
_APPEND = _INSERT_PAGES % "pages"
_CHECKPOINT = f"""{_INSERT_PAGES % "checkpoints"}
    ON CONFLICT (job, base) DO UPDATE SET at = excluded.at, entries = excluded.entries"""
_MOVE = f"""UPDATE {{jobs}} SET state = c.next, rank = -priority - 1,
        run_at = coalesce(c.wake, run_at), lease_until = {{now}} + c.lease,
        worker = CASE WHEN c.retries = 1 THEN worker END,
        finished_at = CASE WHEN c.next IN ('succeeded', 'dead') THEN {{now}} END,
        expires_at = CASE WHEN expires_at IS NULL THEN NULL
            WHEN (SELECT status FROM {{runs}} WHERE job = id) = 'pending' THEN expires_at END
    FROM {{each moves(run TEXT, next TEXT, wake BIGINT, retries BIGINT, lease BIGINT)}} AS c
    WHERE id = c.run AND id {{among moves}} AND {_ACCEPTED}"""
_REQUEUE = f"""UPDATE {{jobs}} SET state = 'ready', worker = NULL,
        rank = {{least}}({FRONT}, -priority - 1)
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND {_ACCEPTED}"""
_WAKE = f"""UPDATE {{jobs}} SET state = 'ready', rank = -priority - 1, run_at = {{now}},
        finished_at = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND state NOT IN ('running', 'ready')
    AND {_ACCEPTED}"""
# A run that is cancelled before its first claim has no step to run or undo, so it need not wait
# for its partition. This follows `_WAKE`, whose trigger gives the runs behind it a turn.
_LEAVE_PARTITION = f"""UPDATE {{jobs}} SET partition_key = '', expires_at = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND fence = 0 AND {_ACCEPTED}"""

_TAKEN = f"""WITH mine AS MATERIALIZED (
    SELECT c.id FROM {{each taken(run TEXT, id BIGINT)}} AS c WHERE {_ACCEPTED})"""
_TAKE = (
    f"{_TAKEN} DELETE FROM {{messages}} WHERE position {{in mine}} AND kind <> 'signal'",
    f"""{_TAKEN} UPDATE {{messages}} SET taken_at = {{now}}, announced = 1, data = NULL
        WHERE position {{in mine}}""",
)
_SEND = f"""{free_jobs("sent", IS_UNCLAIMED)}
    INSERT INTO {{messages}} (job, kind, name, sent_at, sender, data, announced)
    SELECT c.target, c.kind, c.name, {{now}}, c.sender, c.data,
        CASE WHEN c.target {{unlocked free}} THEN 1 ELSE 0 END
    FROM {{each sent(target TEXT, run TEXT, n BIGINT, kind TEXT, name TEXT, sender TEXT,
        data TEXT)}} AS c
    WHERE {_ACCEPTED} AND (SELECT 1 FROM {{jobs}} WHERE id = c.target) = 1 ORDER BY c.n
    RETURNING job, announced"""
_PARENTS_PRIORITY = "(SELECT priority FROM {jobs} WHERE id = c.run)"
# They start a microsecond apart, so that a list of runs can be cut into pages at any of them.
_START_CHILDREN = (
    f"""INSERT INTO {{runs}} (job, workflow, plan, status, length, writer, started_at, updated_at,
            parent, parent_step, item)
        SELECT c.child, c.workflow, c.plan, 'pending', 1, '', {{now}} + 1000 * c.n, {{now}},
            c.run, c.step, c.item
        FROM {{each children(run TEXT, n BIGINT, child TEXT, workflow TEXT, plan TEXT, step TEXT,
            item BIGINT)}} AS c WHERE {_ACCEPTED}""",
    f"""INSERT INTO {{journal}} (job, base, at, entries)
        SELECT c.child, 0, (SELECT updated_at FROM {{runs}} WHERE job = c.child), c.entries
        FROM {{each first_pages(run TEXT, child TEXT, entries TEXT)}} AS c WHERE {_ACCEPTED}""",
    f"""INSERT INTO {{jobs}} (id, queue, task, state, rank, priority, run_at, enqueued_at)
        SELECT c.child, c.queue, c.plan, 'ready', -{_PARENTS_PRIORITY}, {_PARENTS_PRIORITY},
            {{now}} + c.n, (SELECT updated_at FROM {{runs}} WHERE job = c.child)
        FROM {{each child_jobs(run TEXT, n BIGINT, child TEXT, queue TEXT, plan TEXT)}} AS c
        WHERE {_ACCEPTED}""",
)

_LOCK_OPEN_CHILDREN = f"""WITH wanted AS (SELECT id FROM {{each wanted(id TEXT)}} AS w),
    children AS (SELECT job AS id FROM {{runs}} WHERE parent {{in wanted}}
        AND status NOT IN ('completed', 'compensated') AND workflow NOT LIKE :items)
    SELECT id FROM {{jobs}} WHERE id {{in children}} {IN_LOCK_ORDER}"""

_STATUS = "SELECT status FROM {runs} WHERE job = :job"


def start(job: str, workflow: str, plan: str, entries: str, how: NewStart) -> Operation[bool]:
    """Adds a run whose first page is `entries`. Returns false if the run was there before."""
    values = {
        "job": job,
        "workflow": workflow,
        "queue": WORKFLOW_PREFIX + workflow,
        "plan": plan,
        "writer": os.urandom(8).hex(),
        "entries": entries,
        "state": "delayed" if how.delay else "ready",
        "delay": how.delay,
        "rank": -2 * how.priority,
        "priority": 2 * how.priority,
        "partition": how.partition,
        "deadline": how.deadline if how.partition else None,
        "tags": list(how.tags.items()),
    }
    script = [*[DROP_EXPIRED] * how.is_named, *_START, *[_TAG] * bool(how.tags)]
    return Operation([(sql, values) for sql in script], lambda rows: bool(rows[how.is_named]))


def first_page(job: str) -> Operation[Rows]:
    """Reads the page that `start` wrote, if the run exists."""
    return query(_FIRST_PAGE, {"job": job}, list)


def read(wanted: Iterable[tuple[str, int]], max_bytes: int) -> Operation[list[JournalPage]]:
    """Reads each run's pages in order, from the given `base` on, or from its `CHECKPOINT`.

    The text of the first page is always there, and that of the others up to `max_bytes` in all.
    """
    return query(_READ, {"wanted": list(wanted), "most": max_bytes}, _pages_in_order)


def _pages_in_order(rows: Rows) -> list[JournalPage]:
    return sorted([JournalPage(*row) for row in rows], key=lambda page: page[:2])


def lengths(jobs: Iterable[str]) -> Operation[dict[str, int | None]]:
    """Reads the length of each run's journal, which is `None` if there is no such run."""
    return query(_LENGTHS, {"wanted": [(job,) for job in jobs]}, dict)


def append_claimed(appends: Sequence[Append]) -> Operation[Written]:
    """A scheduler's write, under its claims."""
    moves = [each.move for each in appends if each.move is not None]
    signalled = [each for each in appends if each.seen is not None and each.takes_signals]
    return _write(appends, _ACCEPT_FROM_SCHEDULER, [_MOVE] * bool(moves), signalled, moves=moves)


def append_and_requeue(
    appends: Sequence[Append], term: tuple[str, int] | None
) -> Operation[Written]:
    """The supervisor's write, which revokes claims that are still expired or overdue."""
    accept = _ACCEPT_FROM_STAND_IN if term is None else _ACCEPT_FROM_SUPERVISOR
    name, fence = term or (None, None)
    return _write(appends, accept, [_REQUEUE], appends, term_name=name, term_fence=fence)


def append_from_outside(
    append: Append, wake: bool, entry: NewEntry | None = None, *, may_wait: bool = True
) -> Operation[bool]:
    """A write that needs no claim. With `wake`, a run that is parked or has ended becomes ready.

    Returns whether it was accepted. Only then is the audit `entry` written. Without `may_wait`, it
    is rejected if the run is locked.
    """
    is_undone = append.summary.status == "compensating"
    script = [_WAKE, *[_LEAVE_PARTITION] * is_undone] if wake else []
    mine = {"job": append.summary.job, "writer": os.urandom(8).hex()}
    write = _write([append], _ACCEPT_FROM_OUTSIDE, script, writer=mine["writer"])
    statements = [*[(LOCK, {"wanted": [(mine["job"],)]})] * may_wait, *write.statements]
    if entry is not None:
        statements += audit_sql.record(entry, f"(SELECT 1 {_MINE}) = 1", mine).statements
    return Operation(statements, lambda results: bool(write.result(results[may_wait:]).accepted))


def lock_open_children(parents: Iterable[str]) -> Operation[list[str]]:
    """Waits for the jobs of these runs' unfinished child runs, and returns them. Items are left."""
    values = {"wanted": [(job,) for job in parents], "items": f"%{ITEMS_SUFFIX}"}
    return Operation([(_LOCK_OPEN_CHILDREN, values)], lambda rows: [job for (job,) in rows[0]])


def append_locked(appends: Sequence[Append], woken: Iterable[str]) -> Operation[Written]:
    """A write to runs that the transaction has locked, which makes those in `woken` ready."""
    return _write(appends, _ACCEPT_FROM_OUTSIDE, [_WAKE], wanted=[(job,) for job in woken])


def _write(
    appends: Sequence[Append],
    accept: str,
    job_updates: Sequence[str],
    lock_first: Sequence[Append] = (),
    **more: Any,
) -> Operation[Written]:
    """Return the operation for `appends`. The statement `accept` decides which are stored."""
    summaries = [(each.summary, each) for each in appends]
    checkpoints = [
        (s.job, CHECKPOINT, s.length, it.checkpoint) for s, it in summaries if it.checkpoint
    ]
    reserved = {each.summary.job for each in lock_first}
    values = {
        "writer": (token := os.urandom(8).hex()),
        "reserver": f"-{token}",
        "wanted": [(s.job,) for s, _ in summaries],
        "changes": [(*s, it.seen, int(s.job in reserved)) for s, it in summaries],
        "pages": [(s.job, s.base, s.at, it.entries) for s, it in summaries if it.entries],
        "checkpoints": checkpoints,
        **more,
    }
    script = [accept, _APPEND, *[_CHECKPOINT] * bool(checkpoints), *job_updates]
    script += _exchange_messages(appends, values)
    statements: list[Statement] = [(sql, values) for sql in script]
    if reserved:
        statements.insert(0, (_RESERVE, {**values, "wanted": [(job,) for job in reserved]}))

    def result(results: list[Rows]) -> Written:
        rows = dict(zip(script, results[bool(reserved) :], strict=False))
        unannounced = {job for job, is_announced in rows.get(_SEND, ()) if not is_announced}
        return Written({job for (job,) in rows[accept]}, unannounced)

    return Operation(statements, result)


def _exchange_messages(appends: Sequence[Append], values: dict[str, Any]) -> list[str]:
    """Returns the statements that take and send messages and start children. Adds their values."""
    script: list[str] = []
    if taken := [(it.summary.job, position) for it in appends for position in it.taken]:
        values["taken"] = taken
        script += _TAKE
    if children := list(enumerate(child for it in appends for child in it.children)):
        values["children"] = [
            (c.parent, n, c.job, c.workflow, c.plan, c.parent_step, c.item) for n, c in children
        ]
        values["first_pages"] = [(c.parent, c.job, c.entries) for _, c in children]
        values["child_jobs"] = [(c.parent, n, c.job, c.queue, c.plan) for n, c in children]
        script += _START_CHILDREN
    # A write with `seen` is accepted only if it knows of every signal and command. So a message
    # that is left is a child's report, and the run is woken as not urgent (0).
    woken = {
        it.summary.job: 0
        for it in appends
        if it.seen is not None and it.move is not None and it.move.state != "running"
    }
    if sent := [(it.summary.job, message) for it in appends for message in it.messages]:
        values["sent"] = [(it.job, job, n, *it[1:5]) for n, (job, it) in enumerate(sent)]
        script.append(_SEND)
        for _, message in sent:
            woken[message.job] = int(message.urgent or woken.get(message.job, 0))
    if woken:
        values["woken"] = list(woken.items())
        script.append(WAKE)
    return script


def status(store: SqlStore, job: str, timeout: int) -> str | None:
    """Returns the status of a run, if it exists."""
    rows = store.read(_STATUS, {"job": job}, timeout=timeout)
    return str(rows[0][0]) if rows else None
