"""How runs are started, read and appended to.

A run is a job, a row of `runs`, and its journal. The job gives it a claim, a lease and a position
in the queue. The row sums up the journal for listings, and holds its length. A row of `journal` is
a page: the entries of one commit, as JSON, and in `base` the number of entries before them. The
page whose `base` is `CHECKPOINT` instead holds the state of the run after its first `at` entries.

Every write locks the job, and is accepted only if the journal is as long as the writer knew it. So
nobody acts on a state that has passed, and a scheduler cannot park a run past an approval or a
cancellation that it has not seen. An accepted write leaves its token in `writer`, which is how the
later statements of its batch know.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from seawall.stores import leases
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.schema import FRONT, WORKFLOW_PREFIX
from seawall.work.storage.operations import Operation, query
from seawall.work.storage.schema import IS_RUNNING

CHECKPOINT = -1


class RunRow(NamedTuple):
    """The row of a run whose journal grows from `base` to `length` entries, under `claim`."""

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
    """The next state of a run's job.

    With `retries`, `run_until_idle` waits for it while delayed.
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
    move: JobUpdate | None = None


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
    f"""INSERT INTO {{jobs}} (id, queue, task, state, run_at, enqueued_at)
        SELECT job, :queue, plan, 'ready', started_at, started_at {_MINE}""",
)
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
_LOCK = """WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w)
    SELECT 1 FROM {jobs} WHERE id {in wanted} ORDER BY id {for_update}"""

_ACCEPT = """UPDATE {runs} SET length = c.next, status = c.standing, updated_at = c.at,
        due = c.limit_at, awaiting = c.asked, trouble = c.wrong, writer = :writer,
        ended_at = CASE WHEN c.standing IN ('completed', 'compensated')
            THEN coalesce(ended_at, {now}) END
    FROM {each changes(run TEXT, base BIGINT, claim BIGINT, next BIGINT, standing TEXT, at BIGINT,
        limit_at BIGINT, asked TEXT, wrong TEXT)} AS c
    WHERE job = c.run AND job {among changes} AND length = c.base AND %s RETURNING job"""
# These give one value, because a planner may turn EXISTS into a join that reads a whole table.
_CLAIMED = f"SELECT fence FROM {{jobs}} WHERE id = c.run AND {IS_RUNNING}"
_ACCEPT_FROM_OUTSIDE = _ACCEPT % "1 = 1"
_ACCEPT_FROM_SCHEDULER = _ACCEPT % f"c.claim = ({_CLAIMED})"
_EXPIRED_OR_OVERDUE = f"c.claim = ({_CLAIMED} AND (lease_until <= {{now}} OR due <= {{now}}))"
_ACCEPT_FROM_STAND_IN = _ACCEPT % _EXPIRED_OR_OVERDUE
_ACCEPT_FROM_SUPERVISOR = _ACCEPT % f"{_EXPIRED_OR_OVERDUE} AND {leases.CURRENT}"
_ACCEPTED = ":writer = (SELECT writer FROM {runs} WHERE job = c.run)"
_INSERT_PAGES = f"""INSERT INTO {{journal}} (job, base, at, entries)
    SELECT c.run, c.base, c.at, c.entries
    FROM {{each %s(run TEXT, base BIGINT, at BIGINT, entries TEXT)}} AS c WHERE {_ACCEPTED}"""
_APPEND = _INSERT_PAGES % "pages"
_CHECKPOINT = f"""{_INSERT_PAGES % "checkpoints"}
    ON CONFLICT (job, base) DO UPDATE SET at = excluded.at, entries = excluded.entries"""
# A run that has begun goes ahead of those that have not, so a backlog delays no undo.
_MOVE = f"""UPDATE {{jobs}} SET state = c.next, rank = -1, run_at = coalesce(c.wake, run_at),
        lease_until = {{now}} + c.lease,
        worker = CASE WHEN c.retries = 1 THEN worker END,
        finished_at = CASE WHEN c.next IN ('succeeded', 'dead') THEN {{now}} END
    FROM {{each moves(run TEXT, next TEXT, wake BIGINT, retries BIGINT, lease BIGINT)}} AS c
    WHERE id = c.run AND id {{among moves}} AND {_ACCEPTED}"""
_REQUEUE = f"""UPDATE {{jobs}} SET state = 'ready', rank = {FRONT}, worker = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND {_ACCEPTED}"""
_WAKE = f"""UPDATE {{jobs}} SET state = 'ready', rank = -1, run_at = {{now}}, finished_at = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND state NOT IN ('running', 'ready')
    AND {_ACCEPTED}"""

_STATUS = "SELECT status FROM {runs} WHERE job = :job"
_NEWEST = """SELECT started_at, job, plan, status, updated_at, awaiting, trouble FROM {runs}
    WHERE workflow = :workflow AND status = :status AND started_at < :before
    ORDER BY started_at DESC LIMIT :limit"""
_COUNT = "SELECT status, count(*) FROM {runs} WHERE workflow = :workflow GROUP BY status"


def start(job: str, workflow: str, plan: str, entries: str) -> Operation[bool]:
    """Adds a run whose first page is `entries`. Returns false if the run was there before."""
    values = {
        "job": job,
        "workflow": workflow,
        "queue": WORKFLOW_PREFIX + workflow,
        "plan": plan,
        "writer": os.urandom(8).hex(),
        "entries": entries,
    }
    return Operation([(sql, values) for sql in _START], lambda results: bool(results[0]))


def first_page(job: str) -> Operation[Rows]:
    """Reads the page that `start` wrote, if the run exists."""
    return query(_FIRST_PAGE, {"job": job})


def read(wanted: Iterable[tuple[str, int]], max_bytes: int) -> Operation[list[JournalPage]]:
    """Reads each run's pages in order, from the given `base` on, or from its `CHECKPOINT`.

    The text of the first page is always there, and that of the others up to `max_bytes` in all.
    """
    statement = (_READ, {"wanted": list(wanted), "most": max_bytes})
    return Operation([statement], _pages_in_order, writes=False)


def _pages_in_order(results: list[Rows]) -> list[JournalPage]:
    return sorted([JournalPage(*row) for row in results[0]], key=lambda page: page[:2])


def lengths(jobs: Iterable[str]) -> Operation[dict[str, int | None]]:
    """Reads the length of each run's journal, which is `None` if there is no such run."""
    statement = (_LENGTHS, {"wanted": [(job,) for job in jobs]})
    return Operation([statement], lambda results: dict(results[0]), writes=False)


def append_claimed(appends: Sequence[Append]) -> Operation[set[str]]:
    """A scheduler's write, under its claims. Returns the jobs whose write was accepted."""
    moves = [each.move for each in appends if each.move is not None]
    return _write(appends, _ACCEPT_FROM_SCHEDULER, _MOVE if moves else None, moves=moves)


def append_and_requeue(
    appends: Sequence[Append], term: tuple[str, int] | None
) -> Operation[set[str]]:
    """The supervisor's write, which revokes claims that are still expired or overdue."""
    if term is None:
        return _write(appends, _ACCEPT_FROM_STAND_IN, _REQUEUE)
    return _write(appends, _ACCEPT_FROM_SUPERVISOR, _REQUEUE, term_name=term[0], term_fence=term[1])


def append_from_outside(append: Append, wake: bool) -> Operation[set[str]]:
    """A write that needs no claim. With `wake`, a run that is parked or has ended becomes ready."""
    return _write([append], _ACCEPT_FROM_OUTSIDE, _WAKE if wake else None)


def _write(
    appends: Sequence[Append], accept: str, move: str | None, **more: Any
) -> Operation[set[str]]:
    checkpoints = [(s.job, CHECKPOINT, s.length, text) for s, _, text, _ in appends if text]
    values = {
        "writer": os.urandom(8).hex(),
        "wanted": [(each.summary.job,) for each in appends],
        "changes": [each.summary for each in appends],
        "pages": [(s.job, s.base, s.at, text) for s, text, _, _ in appends if text],
        "checkpoints": checkpoints,
        **more,
    }
    script = (_LOCK, accept, _APPEND, checkpoints and _CHECKPOINT, move)
    statements: list[Statement] = [(sql, values) for sql in script if isinstance(sql, str)]
    return Operation(statements, lambda results: {job for (job,) in results[1]})


def status(store: SqlStore, job: str, timeout: int) -> str | None:
    """Returns the status of a run, if it exists."""
    rows = store.read(_STATUS, {"job": job}, timeout=timeout)
    return str(rows[0][0]) if rows else None


def newest(
    store: SqlStore, workflows: Sequence[str], statuses: Sequence[str], before: int, limit: int
) -> Rows:
    """Returns up to `limit` runs of each workflow and status that started before `before`.

    A row has the start, job, plan, status, last change, `awaiting` and `trouble`.
    """
    statements = [
        (_NEWEST, {"workflow": name, "status": str(each), "before": before, "limit": limit})
        for name in workflows
        for each in statuses
    ]
    return [row for rows in store.read_batch(statements) for row in rows] if statements else []


def count(store: SqlStore, workflows: Sequence[str]) -> list[dict[str, int]]:
    """For each workflow, returns how many runs have each status."""
    statements = [(_COUNT, {"workflow": name}) for name in workflows]
    return [dict(rows) for rows in store.read_batch(statements)] if statements else []
