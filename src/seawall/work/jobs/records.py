"""Reading and managing queues from a store alone, as `seawall queues` and the actuator do.

Times are seconds since the epoch, by the store's clock. These functions block.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.settings import Choice, Whole
from seawall.stores.base import Store
from seawall.stores.sql import SqlStore, durable
from seawall.work.jobs.claims import SWEEP_SIZE
from seawall.work.jobs.schema import SCHEMA, WORKFLOW_PREFIX, JobState
from seawall.work.payloads import decode

_STATE = Choice(*JobState)
_LIMIT = Whole(1, 10_000)
_RATE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A job as the store has it. `error` and `traceback` are those of its last failed attempt."""

    id: str
    queue: str
    task: str
    state: JobState
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    enqueued_at: float
    run_at: float
    finished_at: float | None
    priority: int
    attempts: int
    fence: int
    key: str | None
    worker: str | None
    error: str | None
    traceback: str | None


@dataclass(frozen=True, slots=True)
class QueueStats:
    """A queue's load, across all its workers.

    `depth` is the jobs that wait, `ready` or `delayed`. `oldest_age` is the seconds for which the
    oldest ready job has been due. Rates are jobs a second over the last minute: those that became
    due, succeeded and died. `ready_by_task` shows a backlog that no worker knows how to run.
    """

    name: str
    paused: bool
    depth: int
    ready: int
    delayed: int
    running: int
    dead: int
    oldest_age: float | None
    arrival_rate: float
    success_rate: float
    death_rate: float
    ready_by_task: dict[str, int]


_NOT_A_RUN = f"NOT LIKE '{WORKFLOW_PREFIX}%'"
_SELECT = """SELECT id, queue, task, state, payload, result, enqueued_at, run_at, finished_at,
    priority, attempts, fence, key, worker, error, traceback FROM {jobs}"""
_FIND = f"{_SELECT} WHERE id = :id AND queue {_NOT_A_RUN}"

_SINCE = f"{{now}} - {_RATE_SECONDS * SECOND}"
_ARRIVED = f"sum(CASE WHEN run_at > {_SINCE} THEN 1 ELSE 0 END)"
_NAMES = """SELECT name FROM {queues}
    UNION SELECT DISTINCT queue FROM {jobs} WHERE state = 'ready'
    UNION SELECT DISTINCT queue FROM {jobs} WHERE state = 'delayed'"""
_FIGURES = f"""
    SELECT 'ready', task, count(*), {_ARRIVED}, {{now}} - min(run_at) FROM {{jobs}}
        WHERE queue = :queue AND state = 'ready' GROUP BY task
    UNION ALL SELECT 'delayed', '', count(*), 0, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'delayed'
    UNION ALL SELECT 'running', '', count(*), {_ARRIVED}, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'running'
    UNION ALL SELECT 'dead', '', count(*), 0, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'dead' AND finished_at IS NOT NULL
    UNION ALL SELECT 'lately ' || state, '', count(*), {_ARRIVED}, 0 FROM {{jobs}}
        WHERE queue = :queue AND state IN ('succeeded', 'dead') AND finished_at > {_SINCE}
        GROUP BY state
    UNION ALL SELECT 'paused', '', paused, 0, 0 FROM {{queues}} WHERE name = :queue"""

_SET_PAUSED = """INSERT INTO {queues} (name, paused) VALUES (:queue, :paused)
    ON CONFLICT (name) DO UPDATE SET paused = excluded.paused"""
_CANCEL = f"""UPDATE {{jobs}} SET cancelling = 1,
        state = CASE WHEN state = 'running' THEN state ELSE 'cancelled' END,
        finished_at = CASE WHEN state <> 'running' THEN {{now}} END
    WHERE id = :id AND finished_at IS NULL AND queue {_NOT_A_RUN} RETURNING state"""
_REVIVE = """UPDATE {jobs} SET state = 'ready', rank = -priority, run_at = {now}, attempts = 0,
    finished_at = NULL, expires_at = NULL, worker = NULL"""
_RETRY_ONE = f"{_REVIVE} WHERE id = :id AND state = 'dead' AND queue || '' = :queue RETURNING 1"
_RETRY_SOME = f"""WITH dead AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND state = 'dead' AND finished_at <= :until
        LIMIT {SWEEP_SIZE} {{skip_locked}})
    {_REVIVE} WHERE id {{in dead}} RETURNING 1"""
# Revived jobs came in past the producers' count, which has to be taken again.
_FORGET_DEPTH = "DELETE FROM {queue_depths} WHERE name = :queue"


def queue_names(store: Store) -> list[str]:
    """The queues that have had a worker, or have jobs waiting."""
    sql = _used(store)
    names = [name for (name,) in sql.read(_NAMES)] if sql else []
    return sorted(name for name in names if not name.startswith(WORKFLOW_PREFIX))


def queue_stats(store: Store) -> list[QueueStats]:
    """The stats of every queue. Its cost grows with the backlog and the last minute's work."""
    return [stats_of(store, name) for name in queue_names(store)]


def stats_of(store: Store, queue: str) -> QueueStats:
    """The stats of one queue."""
    sql = _used(store, queue)
    rows = sql.read(_FIGURES, {"queue": queue}) if sql else []
    count: defaultdict[str, int] = defaultdict(int)
    for what, _, jobs, arrived, _ in rows:
        count[what] += jobs
        count["arrived"] += arrived or 0
    ready = [row for row in rows if row[0] == "ready"]
    return QueueStats(
        name=queue,
        paused=bool(count["paused"]),
        depth=count["ready"] + count["delayed"],
        ready=count["ready"],
        delayed=count["delayed"],
        running=count["running"],
        dead=count["dead"],
        oldest_age=max((max(row[4], 0) / SECOND for row in ready), default=None),
        arrival_rate=count["arrived"] / _RATE_SECONDS,
        success_rate=count["lately succeeded"] / _RATE_SECONDS,
        death_rate=count["lately dead"] / _RATE_SECONDS,
        ready_by_task={row[1]: row[2] for row in ready},
    )


def find_job(store: Store, job: str) -> JobRecord | None:
    """The job with the id `job`, in whichever queue."""
    sql = _used(store)
    rows = sql.read(_FIND, {"id": job}) if sql and job.isprintable() else []
    return _record(*rows[0]) if rows else None


def list_jobs(store: Store, queue: str, state: JobState | str, limit: int = 50) -> list[JobRecord]:
    """Jobs in one state: waiting ones in the order they will run, finished ones latest first."""
    state, limit = _state(state), _LIMIT.check("limit", limit)
    order = {"ready": "rank, run_at", "delayed": "run_at", "running": "run_at"}
    query = f"{_SELECT} WHERE {_in(state)} ORDER BY {order.get(state, 'finished_at DESC')} LIMIT :n"
    sql = _used(store, queue)
    return [_record(*row) for row in sql.read(query, {"queue": queue, "n": limit})] if sql else []


def set_paused(store: Store, queue: str, paused: bool) -> None:
    """Stop or resume the starting of jobs. Running ones finish, and new ones are still accepted."""
    _used(store, queue)
    sql = durable(store, "a queue")
    sql.ensure(SCHEMA)
    sql.execute(_SET_PAUSED, {"queue": queue, "paused": int(paused)})


def cancel(store: Store, job: str) -> bool:
    """Cancel a waiting job and give true. A running one is asked to stop, and is not retried."""
    sql = _used(store)
    rows = sql.execute(_CANCEL, {"id": job}) if sql and job.isprintable() else []
    return bool(rows) and rows[0][0] == "cancelled"


def retry_dead(store: Store, queue: str, job: str | None = None) -> int:
    """Give a dead job, or all of them, a fresh set of attempts. Gives how many."""
    sql = _used(store, queue)
    if sql is None or not (job is None or job.isprintable()):
        return 0
    return _repeat(sql, _RETRY_SOME if job is None else _RETRY_ONE, queue, job)


def purge(store: Store, queue: str, state: JobState | str) -> int:
    """Delete the jobs that are in `state` now, which may not be `running`. Gives how many."""
    state = _state(state)
    if state is JobState.RUNNING:
        raise ConfigError("running jobs cannot be purged; cancel them")
    statement = f"""WITH doomed AS MATERIALIZED (
            SELECT id FROM {{jobs}} WHERE {_in(state)} AND enqueued_at <= :until
            LIMIT {SWEEP_SIZE} {{skip_locked}})
        DELETE FROM {{jobs}} WHERE id {{in doomed}} RETURNING 1"""
    sql = _used(store, queue)
    return _repeat(sql, statement, queue) if sql else 0


def _repeat(store: SqlStore, statement: str, queue: str, job: str | None = None) -> int:
    """Change rows in short transactions. `:until` keeps new arrivals from making it endless."""
    values = {"queue": queue, "id": job, "until": store.read("SELECT {now}")[0][0]}
    total = 0
    while True:
        changed = len(store.batch([(_FORGET_DEPTH, values), (statement, values)])[1])
        total += changed
        if changed < SWEEP_SIZE:
            return total


def _state(state: object) -> JobState:
    checked: JobState = _STATE.check("state", state)
    return checked


def _in(state: JobState) -> str:
    """A condition that spells out the state, which is what lets a partial index serve it."""
    extra = "" if state in ("ready", "delayed", "running") else " AND finished_at IS NOT NULL"
    return f"queue = :queue AND state = '{state}'{extra}"


def _used(store: Store, queue: str = "") -> SqlStore | None:
    """The store, unless no queue was ever kept in it."""
    if queue.startswith(WORKFLOW_PREFIX) or not queue.isprintable():
        raise ConfigError(f"{queue!r} is not the name of a queue")
    sql = durable(store, "a queue")
    if not sql.has(SCHEMA):
        return None
    sql.ensure(SCHEMA)
    return sql


def _record(
    job: str,
    queue: str,
    task: str,
    state: str,
    payload: str,
    result: str | None,
    enqueued_at: int,
    run_at: int,
    finished_at: int | None,
    *rest: Any,
) -> JobRecord:
    args, kwargs = decode(payload)
    return JobRecord(
        job,
        queue,
        task,
        JobState(state),
        args,
        kwargs,
        None if result is None else decode(result),
        enqueued_at / SECOND,
        run_at / SECOND,
        None if finished_at is None else finished_at / SECOND,
        *rest,
    )
