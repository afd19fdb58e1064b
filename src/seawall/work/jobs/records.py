"""Reads jobs and the statistics of queues, as dataclasses for users.

`Queue`, `seawall queues` and the HTTP API use these functions. They need only the store, and none
of the application's code.

Times are seconds since the epoch, by the store's clock. These functions block.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.settings import Choice, Integer
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import Rows, SqlStore, require_durable
from seawall.work.jobs.schema import ACTION_STATES, WORKFLOW_PREFIX, JobState
from seawall.work.payloads import decode
from seawall.work.storage import jobs
from seawall.work.storage.jobs import RATE_SECONDS
from seawall.work.storage.schema import JOBS, is_used

_STATE = Choice(*JobState)
_LIMIT = Integer(1, 100_000)
_WAITING = (JobState.READY, JobState.DELAYED)


class JobRunning(SeawallError):
    """A job cannot be deleted, because it is running."""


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
    partition: str | None = None
    progress: Any = None
    scheduled_for: float | None = None
    #: How many times a debounce has replaced the arguments.
    replacements: int = 0

    @property
    def revision(self) -> str:
        """Names this state of the job, for an action's `if_revision`."""
        return job_revision(self.state, self.fence, self.replacements)

    @property
    def actions(self) -> list[str]:
        """Those of `retry`, `cancel` and `delete` that apply to the job."""
        return job_actions(self.state)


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
    #: Changes with each pause and resume. It is for their `if_revision`.
    revision: str = "0"


@dataclass(frozen=True, slots=True)
class PartitionStats:
    """The unfinished jobs of one partition."""

    name: str
    ready: int
    delayed: int
    running: int


def job_revision(state: str, fence: int, replacements: int) -> str:
    """Return a job's revision. Attempts and new arguments change it, and becoming due does not."""
    revision = f"{'waiting' if state in _WAITING else state}-{fence}"
    return f"{revision}.{replacements}" if replacements else revision


def job_actions(state: str) -> list[str]:
    """Return the actions that apply to a job in `state`."""
    return [action for action, states in ACTION_STATES.items() if state in states]


def queue_names(store: Store) -> list[str]:
    """Return the names of the queues that have had a worker, or have jobs waiting."""
    sql = store_with_jobs(store)
    names = jobs.queue_names(sql) if sql else []
    return sorted(name for name in names if not name.startswith(WORKFLOW_PREFIX))


def queue_stats(store: Store) -> list[QueueStats]:
    """Return the stats of every queue.

    The cost grows with the backlog and the last minute's jobs.
    """
    names = queue_names(store)
    return list(map(_stats, names, jobs.stats(require_durable(store, "a queue"), names)))


def workflow_backlogs(store: Store) -> list[QueueStats]:
    """Like `queue_stats`, for the queue of each workflow, which is named `workflow:NAME`.

    Its jobs are runs and items. A run that waits is `delayed`, and one that needs attention `dead`.
    """
    sql = store_with_jobs(store)
    if sql is None:
        return []
    names = sorted(name for name in jobs.queue_names(sql) if name.startswith(WORKFLOW_PREFIX))
    return list(map(_stats, names, jobs.stats(sql, names)))


def stats_of(store: Store, queue: str) -> QueueStats:
    """Return the stats of one queue."""
    sql = store_with_jobs(store, queue)
    return _stats(queue, jobs.stats(sql, [queue])[0] if sql else [])


def _stats(queue: str, rows: Rows) -> QueueStats:
    """Build a queue's statistics from the labeled rows of `storage.jobs.stats`."""
    count: defaultdict[str, int] = defaultdict(int)
    for label, _, number, arrived, _ in rows:
        count[label] += number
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
        arrival_rate=count["arrived"] / RATE_SECONDS,
        success_rate=count["lately succeeded"] / RATE_SECONDS,
        death_rate=count["lately dead"] / RATE_SECONDS,
        ready_by_task={row[1]: row[2] for row in ready},
        revision=str(count["revision"]),
    )


def partition_stats(store: Store, queue: str, limit: int) -> list[PartitionStats]:
    """Return the partitions with the most unfinished jobs. The cost grows with the backlog."""
    limit, sql = _LIMIT.check("limit", limit), store_with_jobs(store, queue)
    rows = jobs.largest_partitions(sql, queue, limit) if sql else []
    return [PartitionStats(*row) for row in rows]


def first_jobs(store: Store, queue: str, partitions: list[str]) -> dict[str | None, JobRecord]:
    """Return each partition's first unfinished job. In an ordered queue, the others wait for it."""
    if (sql := store_with_jobs(store, queue)) is None:
        return {}
    found = load_jobs(sql, jobs.first_in_partitions(sql, queue, partitions), brief=True)
    return {job.partition: job for job in found}


def find_job(store: Store, job: str) -> JobRecord | None:
    """Return the job with the id `job`, from any queue, or `None`."""
    sql = store_with_jobs(store)
    row = jobs.find(sql, job) if sql and job.isprintable() else None
    return None if row is None else _record(row)


def load_jobs(store: SqlStore, ids: list[str], *, brief: bool = False) -> list[JobRecord]:
    """Return those of these jobs that exist, in their order.

    `brief` is for a list: it leaves out results and tracebacks, and large arguments become `…`.
    """
    return [_record(row) for row in jobs.load(store, ids, brief=brief)]


def list_jobs(store: Store, queue: str, state: JobState | str, limit: int) -> list[JobRecord]:
    """Jobs in one state: waiting ones by priority and time, finished ones latest first."""
    state, limit = _STATE.check("state", state), _LIMIT.check("limit", limit)
    sql = store_with_jobs(store, queue)
    return [_record(row) for row in jobs.in_state(sql, queue, state, limit)] if sql else []


def store_with_jobs(store: Store, queue: str = "") -> SqlStore | None:
    """Return the store, or `None` if it has no job tables yet."""
    if queue.startswith(WORKFLOW_PREFIX) or not queue.isprintable():
        raise ConfigError(f"{queue!r} is not the name of a queue")
    sql = require_durable(store, "a queue")
    return sql if is_used(sql, JOBS, TIMEOUT) else None


def _record(row: tuple[Any, ...]) -> JobRecord:
    """Build a `JobRecord` from a row of `storage.jobs`."""
    job, queue, task, state, payload, result, enqueued_at, run_at, finished_at = row[:9]
    priority, attempts, fence, key, worker, error, traceback, partition, progress = row[9:-2]
    tick, replacements = row[-2:]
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
        priority,
        attempts,
        fence,
        key,
        worker,
        error,
        traceback,
        partition,
        None if progress is None else decode(progress),
        None if tick is None else tick / SECOND,
        replacements,
    )
