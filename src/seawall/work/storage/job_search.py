"""The SQL with which a search finds jobs, and counts the jobs of partitions.

`jobs/search.py` and `jobs/summaries.py` use it. These functions block.

The scans use only the indexes that workers need anyway, so search does not slow down an enqueue.
Each state has its own index, which is why a list of jobs is ordered by state first.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seawall.stores.sql import Rows, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.storage.partition_schema import jobs_of
from seawall.work.storage.scans import MAX_SEARCHED_BYTES, MIN_INTEGER, Scan, distinct
from seawall.work.storage.schema import HOLDS_KEY, IS_DEBOUNCED

#: How far a partition's jobs in one state are counted.
MAX_COUNTED = 10_000

_FINISHED = "finished_at IS NOT NULL"
_COLUMNS = """queue, task, state, fence, coalesce(finished_at, enqueued_at), partition_key, key,
    debounce_key, replacements"""
_PAYLOAD = f"CASE WHEN {{bytes payload}} <= {MAX_SEARCHED_BYTES} THEN payload END"
_PARTITION_OF = "SELECT partition_key FROM {jobs} WHERE id = :id"
_IN_PARTITIONS = "partition_key <> '' AND finished_at IS NULL"
_UNFINISHED_STATES = ("ready", "delayed", "running")
_SUMS = ", ".join(f"sum(CASE WHEN s = '{it}' THEN 1 ELSE 0 END)" for it in _UNFINISHED_STATES)
_NEXT_PARTITIONS = f"""SELECT partition_key, {_SUMS} FROM (
        SELECT partition_key, state || '' AS s FROM {{jobs}}
        WHERE queue = :queue AND partition_key > :after AND {_IN_PARTITIONS}
        ORDER BY partition_key LIMIT :limit) AS head
    GROUP BY partition_key ORDER BY partition_key"""
_ONE_PARTITION = "SELECT " + ", ".join(
    f"""(SELECT count(*) FROM (SELECT 1 {jobs_of(":queue", ":name", state)}
        ORDER BY partition_position LIMIT :limit) AS head)"""
    for state in _UNFINISHED_STATES
)


class Candidate(NamedTuple):
    """What a scan reads of a job, to tell whether it fits a search."""

    id: str
    queue: str
    task: str
    state: str
    fence: int
    #: When it finished or, if it has not, when it was enqueued.
    time: int
    partition: str
    key: str | None
    debounce_key: str | None
    replacements: int
    #: `None` unless the scan is `with_errors`.
    error: str | None
    #: The arguments as JSON. `None` unless the scan is `with_payloads`, and if they are large.
    payload: str | None

    @classmethod
    def of(cls, row: tuple[Any, ...]) -> "Candidate":
        """Return the candidate in a scan's row."""
        return cls(*row[-len(cls._fields) :])


class JobScans:
    """Builds the scans for one search. `queue` and `task` narrow them where an index allows it."""

    def __init__(
        self,
        store: SqlStore,
        queue: str | None,
        task: str | None,
        *,
        with_errors: bool,
        with_payloads: bool,
    ) -> None:
        self._store, self._queue, self._task = store, queue, task
        error, payload = "error" if with_errors else "NULL", _PAYLOAD if with_payloads else "NULL"
        self._columns = f"{_COLUMNS}, {error}, {payload}"

    def newest(self) -> Scan:
        """All jobs, newest first. An id is a hexadecimal time, and those of runs sort after it."""
        return self._scan("1 = 1", {}, "id", start=(WORKFLOW_PREFIX,), descending=True)

    def with_id(self, id: str) -> Scan:
        """The job with this id."""
        return self._scan("id = :id", {"id": id}, "enqueued_at")

    def holding_key(self, key: str) -> list[Scan]:
        """The jobs with this key that an index can find. `holds_key` says which those are."""
        where = f"queue = :queue AND task = :task AND key = :key AND {HOLDS_KEY}"
        scans = [self._scan(f"debounce_key = :key AND {IS_DEBOUNCED}", {"key": key}, "enqueued_at")]
        for queue, task in self._tasks(HOLDS_KEY):
            values = {"queue": queue, "task": task, "key": key}
            scans.append(self._scan(where, values, "enqueued_at"))
        return scans

    def running(self) -> list[Scan]:
        """The running jobs, by the time at which they were due."""
        return self._by_due_time("state = 'running'")

    def delayed(self, partition: str | None) -> list[Scan]:
        """The delayed jobs by the time at which they are due, or a partition's in its order."""
        if partition is None:
            return self._by_due_time("state = 'delayed'")
        where = f"""queue = :queue AND partition_key = :partition AND {_IN_PARTITIONS}
            AND state || '' = 'delayed'"""
        return [
            self._scan(where, {"queue": queue, "partition": partition}, "partition_position")
            for queue in self._queues(_IN_PARTITIONS)
        ]

    def ready(self, partition: str | None) -> Iterator[tuple[str, str, Scan]]:
        """Yield each queue and task, and its ready jobs: by partition, and then first to start."""
        for queue, task in self._tasks("state = 'ready'"):
            where = "queue = :queue AND task = :task AND state = 'ready'"
            values = {"queue": queue, "task": task, "partition": partition}
            if partition is None:
                start = ("", MIN_INTEGER, MIN_INTEGER)
                scan = self._scan(where, values, "partition_key", "rank", "run_at", start=start)
            else:
                where += " AND partition_key = :partition"
                scan = self._scan(where, values, "rank", "run_at", start=(MIN_INTEGER,) * 2)
            yield queue, task, scan

    def finished(self, states: Sequence[JobState], since: int, until: int) -> list[Scan]:
        """The jobs that finished in one of `states` between two times, latest first."""
        return [
            self._scan(
                f"queue = :queue AND state = '{state}' AND {_FINISHED}",
                {"queue": queue, "since": since},
                "finished_at",
                start=(until,),
                descending=True,
            )._replace(bound="finished_at >= :since")
            for queue in self._queues(_FINISHED)
            for state in states
        ]

    def _by_due_time(self, where: str) -> list[Scan]:
        return [
            self._scan(f"queue = :queue AND {where}", {"queue": queue}, "run_at")
            for queue in self._queues(where)
        ]

    def _scan(
        self,
        where: str,
        values: dict[str, Any],
        *order: str,
        start: tuple[Any, ...] = (MIN_INTEGER,),
        descending: bool = False,
    ) -> Scan:
        source = f"{{jobs}} WHERE {where}"
        return Scan(source, values, order, start, descending, "id", self._columns)

    def _queues(self, where: str) -> list[str]:
        if self._queue is not None:
            return [self._queue]
        names = (name for (name,) in self._store.read(distinct("queue", "{jobs}", where)))
        return sorted(name for name in names if not name.startswith(WORKFLOW_PREFIX))

    def _tasks(self, where: str) -> list[tuple[str, str]]:
        queues = self._queues(where)
        if self._task is not None or not queues:
            return [(queue, self._task or "") for queue in queues]
        sql = distinct("task", "{jobs}", f"queue = :queue AND {where}")
        found = self._store.read_batch([(sql, {"queue": queue}) for queue in queues])
        return sorted(
            (queue, it) for queue, rows in zip(queues, found, strict=True) for (it,) in rows
        )


def holds_key(job: Candidate) -> bool:
    """Whether a finished job is among those of `JobScans.holding_key`."""
    return job.key is not None and job.state not in (JobState.CANCELLED, JobState.EXPIRED)


def partition_of(store: SqlStore, job: str) -> str | None:
    """Returns the partition of a job, if the job exists."""
    return next((name for (name,) in store.read(_PARTITION_OF, {"id": job})), None)


def partitioned_queues(store: SqlStore) -> list[str]:
    """Returns the queues, workflows' included, that have unfinished jobs in partitions."""
    return sorted(name for (name,) in store.read(distinct("queue", "{jobs}", _IN_PARTITIONS)))


def count_partitions(store: SqlStore, queue: str, after: str) -> tuple[Rows, bool]:
    """Counts the ready, delayed and running jobs of the next partitions whose names follow `after`.

    Also returns whether more partitions may follow. No count is above `MAX_COUNTED`.
    """
    values = {"queue": queue, "after": after, "limit": MAX_COUNTED}
    rows = store.read(_NEXT_PARTITIONS, values)
    if sum(sum(row[1:]) for row in rows) < MAX_COUNTED:
        return rows, False
    name = rows[-1][0]
    return [*rows[:-1], (name, *store.read(_ONE_PARTITION, {**values, "name": name})[0])], True
