"""How runs are stored.

A run is a job, a row of `runs`, and its journal. The job gives it a claim, a lease and a place in
line. The row sums up the journal for listings, and holds its length. A row of `journal` holds the
entries of one commit, as JSON, and the number of entries before them.

Every write locks the job, and is accepted only if the journal is as long as the writer knew it.
So nobody acts on a state that has passed, and a scheduler cannot park a run past an approval or a
cancellation that it has not seen. An accepted write leaves its token in `writer`, which is how the
later statements of its batch know.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from seawall.core.durations import LONGEST, SECOND
from seawall.election.term import Term
from seawall.stores import leases
from seawall.stores.sql import Schema, SqlStore, Statement
from seawall.work.jobs import schema as jobs
from seawall.work.jobs.schema import FRONT, IS_RUNNING, WORKFLOW_PREFIX
from seawall.work.workflow.entries import RUN, Entry, RunStatus
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.progress import Draft, Progress

TIMEOUT = 5 * SECOND

_FIRST = (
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
SCHEMA = Schema("workflow", (_FIRST,))
SCHEMAS = (jobs.SCHEMA, SCHEMA)

_MINE = "FROM {runs} WHERE job = :job AND writer = :writer"
_START = (
    """INSERT INTO {runs} (job, workflow, plan, status, length, writer, started_at, updated_at)
        VALUES (:job, :workflow, :plan, 'pending', 1, :writer, {now}, {now})
        ON CONFLICT DO NOTHING""",
    f"INSERT INTO {{journal}} SELECT job, 0, started_at, :entries {_MINE}",
    f"""INSERT INTO {{jobs}} (id, queue, task, state, run_at, enqueued_at)
        SELECT job, :queue, plan, 'ready', started_at, started_at {_MINE}""",
    "SELECT entries FROM {journal} WHERE job = :job AND base = 0 AND entries <> :entries",
)
#: The statement of `starting` that gives a row, for `input_in`, if the run was there before.
EARLIER = len(_START) - 1

_WANTED = "{each wanted(run TEXT)} AS w"
_LOAD = f"""SELECT w.run, {{now}}, fence, state, base, at, entries FROM {_WANTED}
    CROSS JOIN {{jobs}} CROSS JOIN {{journal}}
    WHERE id = w.run AND id {{among wanted}} AND job = w.run AND job {{among wanted}}"""
_LENGTHS = f"SELECT w.run, (SELECT length FROM {{runs}} WHERE job = w.run) FROM {_WANTED}"
_LOCK = """WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w)
    SELECT 1 FROM {jobs} WHERE id {in wanted} ORDER BY id {for_update}"""

_ACCEPT = """UPDATE {runs} SET length = c.next, status = c.standing, updated_at = c.at,
        due = c.limit_at, awaiting = c.asked, trouble = c.wrong, writer = :writer
    FROM {each changes(run TEXT, base BIGINT, claim BIGINT, next BIGINT, standing TEXT, at BIGINT,
        limit_at BIGINT, asked TEXT, wrong TEXT)} AS c
    WHERE job = c.run AND job {among changes} AND length = c.base AND %s RETURNING job"""
# These give one value, because a planner may turn EXISTS into a join that reads a whole table.
_CLAIMED = f"SELECT fence FROM {{jobs}} WHERE id = c.run AND {IS_RUNNING}"
_ACCEPT_FROM_OUTSIDE = _ACCEPT % "1 = 1"
_ACCEPT_FROM_SCHEDULER = _ACCEPT % f"c.claim = ({_CLAIMED})"
_TROUBLED = f"c.claim = ({_CLAIMED} AND (lease_until <= {{now}} OR due <= {{now}}))"
_ACCEPT_FROM_STAND_IN = _ACCEPT % _TROUBLED
_ACCEPT_FROM_SUPERVISOR = _ACCEPT % f"{_TROUBLED} AND {leases.CURRENT}"
_ACCEPTED = ":writer = (SELECT writer FROM {runs} WHERE job = c.run)"
_APPEND = f"""INSERT INTO {{journal}} SELECT c.run, c.base, c.at, c.entries
    FROM {{each pages(run TEXT, base BIGINT, at BIGINT, entries TEXT)}} AS c WHERE {_ACCEPTED}"""
# A run that has begun goes ahead of those that have not, so a backlog delays no undo.
_MOVE = f"""UPDATE {{jobs}} SET state = c.next, rank = -1, run_at = coalesce(c.wake, run_at),
        lease_until = {{now}} + :lease,
        worker = CASE WHEN c.retries = 1 THEN worker END,
        finished_at = CASE WHEN c.next IN ('succeeded', 'dead') THEN {{now}} END
    FROM {{each moves(run TEXT, next TEXT, wake BIGINT, retries BIGINT)}} AS c
    WHERE id = c.run AND id {{among moves}} AND {_ACCEPTED}"""
_REQUEUE = f"""UPDATE {{jobs}} SET state = 'ready', rank = {FRONT}, worker = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND {_ACCEPTED}"""
_WAKE = f"""UPDATE {{jobs}} SET state = 'ready', rank = -1, run_at = {{now}}, finished_at = NULL
    FROM {{each wanted(run TEXT)}} AS c
    WHERE id = c.run AND id {{among wanted}} AND state NOT IN ('running', 'ready')
    AND {_ACCEPTED}"""

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Stored(NamedTuple):
    """A run as it was at the store's time `now`. `claim` is the fence that holds it, if any."""

    now: int
    claim: int | None
    entries: list[Entry]


class Change(NamedTuple):
    """Entries for the run `job`. A scheduler also says when the run needs its next turn."""

    job: str
    draft: Draft
    claim: int = 0
    wake_at: int | None = None
    retries: bool = False


def job_of(workflow: str, run_id: str) -> str:
    """A workflow's name holds no colon, so no two runs share a job."""
    return f"{WORKFLOW_PREFIX}{workflow}:{run_id}"


def run_of(job: str) -> tuple[str, str]:
    """The workflow and the run's id."""
    _, workflow, run_id = job.split(":", 2)
    return workflow, run_id


def ensure(store: SqlStore) -> None:
    for schema in SCHEMAS:
        store.ensure(schema)


def starting(job: str, plan: str, by: str | None, data: dict[str, Any]) -> list[Statement]:
    """Statements that add a run unless it exists."""
    workflow = run_of(job)[0]
    values = {
        "job": job,
        "workflow": workflow,
        "queue": WORKFLOW_PREFIX + workflow,
        "plan": plan,
        "writer": data["nonce"][:16],
        "entries": _encode([(RUN, "started", None, by, data)]),
    }
    return [(sql, values) for sql in _START]


def input_in(row: tuple[Any, ...]) -> Any:
    return json.loads(row[0])[0][-1]["input"]


def listed(column: str | None) -> list[str]:
    """The value of `awaiting` or `trouble`."""
    return json.loads(column) if column else []


def load(store: SqlStore, wanted: Iterable[str]) -> dict[str, Stored]:
    """Those of these runs that exist."""
    found: dict[str, Stored] = {}
    rows = store.read(_LOAD, {"wanted": [(job,) for job in wanted]}, timeout=TIMEOUT)
    for job, now, fence, state, _, at, page in sorted(rows):
        if job not in found:
            found[job] = Stored(now, fence if state == "running" else None, [])
        found[job].entries.extend([Entry(at, *entry) for entry in json.loads(page)])
    return found


def require(store: SqlStore, job: str) -> Stored:
    found = load(store, [job]) if store.has(SCHEMA) else {}
    if job not in found:
        raise missing(job)
    return found[job]


def missing(job: str) -> RunNotFound:
    workflow, run_id = run_of(job)
    return RunNotFound(
        f"workflow {workflow!r} has no run {run_id!r}: it was never started, is not committed, "
        "or has passed its retention"
    )


def lengths(store: SqlStore, wanted: Iterable[str]) -> dict[str, int | None]:
    rows = store.read(_LENGTHS, {"wanted": [(job,) for job in wanted]}, timeout=TIMEOUT)
    return dict(rows)


def commit(store: SqlStore, changes: Sequence[Change], lease: int) -> set[str]:
    """A scheduler's write, under its claims. Gives the jobs whose change was accepted.

    A run stays claimed while it has a running attempt. Otherwise it is parked, or has ended.
    """
    moves = [
        (change.job, *_next_state(change), int(change.retries or bool(progress.running)))
        for change in changes
        for progress in (change.draft.progress,)
    ]
    return _write(store, changes, _ACCEPT_FROM_SCHEDULER, _MOVE, {"moves": moves, "lease": lease})


def requeue(store: SqlStore, changes: Sequence[Change], term: Term | None) -> set[str]:
    """The supervisor's write, which revokes claims that are still lapsed or overdue."""
    if term is None:
        return _write(store, changes, _ACCEPT_FROM_STAND_IN, _REQUEUE, {})
    values = {"term_name": term.name, "term_fence": term.fence}
    return _write(store, changes, _ACCEPT_FROM_SUPERVISOR, _REQUEUE, values)


def revise(store: SqlStore, job: str, by: str | None, decide: Callable[[Draft], None]) -> Draft:
    """Write what `decide` drafts, from outside. If the run moves meanwhile, it decides again."""
    while True:
        stored = require(store, job)
        draft = Draft(Progress.of(stored.entries), stored.now, by)
        decide(draft)
        if not draft.entries:
            return draft
        wake = _WAKE if draft.progress.ended is None else None
        if _write(store, [Change(job, draft)], _ACCEPT_FROM_OUTSIDE, wake, {}):
            return draft


def _write(
    store: SqlStore, changes: Sequence[Change], accept: str, move: str | None, more: dict[str, Any]
) -> set[str]:
    values = {
        "writer": os.urandom(8).hex(),
        "wanted": [(change.job,) for change in changes],
        "changes": [_summary(change) for change in changes],
        "pages": [
            (job, draft.base, draft.now, _encode([entry[1:] for entry in draft.entries]))
            for job, draft, *_ in changes
            if draft.entries
        ],
        **more,
    }
    statements: list[Statement] = [(sql, values) for sql in (_LOCK, accept, _APPEND, move) if sql]
    if move in (_WAKE, _REQUEUE):
        for workflow in {run_of(change.job)[0] for change in changes}:
            statements += store.announcement(WORKFLOW_PREFIX + workflow)
    return {job for (job,) in store.batch(statements, timeout=TIMEOUT)[1]}


def _summary(change: Change) -> tuple[Any, ...]:
    progress = change.draft.progress
    return (
        change.job,
        change.draft.base,
        change.claim,
        progress.length,
        progress.status,
        progress.latest,
        progress.due,
        _encode(awaiting) if (awaiting := progress.awaiting) else None,
        _encode(trouble) if (trouble := progress.trouble) else None,
    )


def _next_state(change: Change) -> tuple[str, int | None]:
    progress, now = change.draft.progress, change.draft.now
    if progress.running:
        return "running", None
    if progress.ended is not None:
        return ("dead" if progress.ended is RunStatus.NEEDS_ATTENTION else "succeeded"), None
    if change.wake_at is not None and change.wake_at <= now:
        return "ready", None
    return "delayed", now + LONGEST if change.wake_at is None else change.wake_at
