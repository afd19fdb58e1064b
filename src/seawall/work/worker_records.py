"""Lists the workers of a store, for `seawall workers`, the HTTP API and the dashboard.

Each worker updates its row in the store every few seconds. That update is its *heartbeat*.

Times are seconds since the epoch, by the store's clock. These functions block.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, TypeAlias

from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import Rows, require_durable
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage import workers
from seawall.work.storage.operations import Batch
from seawall.work.storage.schema import JOBS, is_used
from seawall.work.storage.workers import LOST_AFTER, Activity, Identity

_Row: TypeAlias = tuple[Any, ...]


class WorkerState(StrEnum):
    """A worker is `stopping` in its grace period, and `lost` when its heartbeats have stopped."""

    ALIVE = "alive"
    STOPPING = "stopping"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class RunningWork:
    """A job or a run that a worker has claimed. A job has a `queue`, and a run a `workflow`.

    `since` is when its attempt began. It is known for a worker's oldest attempts, from the first
    heartbeat after they began.
    """

    id: str
    queue: str | None
    task: str | None
    attempt: int | None
    workflow: str | None
    since: float | None


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    """A worker as its store has it. `id` is what a job's `worker` names.

    `release` is the application's, if the worker was given one. `seen_at` is its last heartbeat,
    which was `silent_for` seconds ago. `running` has the oldest work first.
    """

    id: str
    status: WorkerState
    host: str
    pid: int
    seawall_version: str
    release: str | None
    started_at: float
    seen_at: float
    silent_for: float
    concurrency: int
    #: Whether no slot becomes free, or its event loop is blocked.
    stalled: bool
    #: The tasks that it takes, by queue.
    queues: Mapping[str, tuple[str, ...]]
    #: The versions that it runs, by workflow.
    workflows: Mapping[str, tuple[int, ...]]
    running: tuple[RunningWork, ...]


class Coverage:
    """A store's workers, and which tasks the live ones can run.

    `rows` and `claims` come from `storage.workers`. In a workflow's queue, each plan counts as a
    task.
    """

    def __init__(self, rows: Sequence[_Row] = (), claims: Sequence[_Row] = ()) -> None:
        sources = {row[6]: _Sources(row[7]) for row in rows if row[7] is not None}
        claimed: defaultdict[str, Rows] = defaultdict(list)
        for worker, *claim in claims:
            claimed[worker].append(tuple(claim))
        self._tasks: defaultdict[str, set[str]] = defaultdict(set)
        self._counts: defaultdict[str, int] = defaultdict(int)
        by_id: dict[str, WorkerRecord] = {}
        for row in rows:
            own = sources[row[6]]
            record = _record(row, own, claimed[row[0]])
            own.alive += record.status is WorkerState.ALIVE
            by_id[record.id] = _merged(by_id[record.id], record) if record.id in by_id else record
        #: Lost workers first, and then by host and process.
        self.workers = sorted(by_id.values(), key=_sort_key)
        for each in sources.values():
            for queue, tasks in each.tasks.items() if each.alive else ():
                self._tasks[queue].update(tasks)
                self._counts[queue] += each.alive * bool(tasks)

    def serves(self, queue: str, task: str) -> bool:
        """Return whether a live worker takes this task. One that is stopping takes nothing."""
        return task in self._tasks.get(queue, ())

    def workers_of(self, queue: str) -> int:
        """Return how many live workers take work from this queue."""
        return self._counts.get(queue, 0)


def list_workers(store: Store) -> list[WorkerRecord]:
    """Return the workers that run on `store`, and those that were lost in the last hour."""
    sql = require_durable(store, "a worker")
    if not is_used(sql, JOBS, TIMEOUT):
        return []
    batch, found = Batch(), list[Rows]()
    batch.add(workers.read_all(with_attempts=True), found.append)
    batch.add(workers.read_claims(), found.append)
    batch.send(sql, TIMEOUT)()
    return Coverage(*found).workers


def read_coverage(store: Store) -> Coverage:
    """Return the workers of `store`, without what they are running."""
    sql = require_durable(store, "a worker")
    if not is_used(sql, JOBS, TIMEOUT):
        return Coverage()
    return Coverage(workers.read_all(with_attempts=False).run(sql, TIMEOUT))


def count_by_status(records: Iterable[WorkerRecord]) -> dict[str, int]:
    """Return how many workers have each status."""
    statuses = [each.status for each in records]
    return {str(status): statuses.count(status) for status in WorkerState}


def _sort_key(worker: WorkerRecord) -> tuple[bool, str, int, str]:
    """Return a worker's position in a list."""
    return worker.status is not WorkerState.LOST, worker.host, worker.pid, worker.id


def version_of(plan: str) -> int:
    """Return the version of a workflow's plan, which is named `VERSION:HASH`."""
    return int(plan.partition(":")[0])


class _Sources:
    """One set of queues and workflows. `alive` counts the live workers that have this set."""

    def __init__(self, text: str) -> None:
        self.tasks: dict[str, list[str]] = json.loads(text)
        self.alive = 0
        self.queues: dict[str, tuple[str, ...]] = {}
        self.workflows: dict[str, tuple[int, ...]] = {}
        for queue, tasks in self.tasks.items():
            if not queue.startswith(WORKFLOW_PREFIX):
                self.queues[queue] = tuple(tasks)
            elif tasks:
                versions = tuple(sorted(set(map(version_of, tasks))))
                self.workflows[queue.removeprefix(WORKFLOW_PREFIX)] = versions


def _record(row: _Row, sources: _Sources, claims: Rows) -> WorkerRecord:
    """Build a `WorkerRecord` from a row of `storage.workers.read_all`."""
    identity, activity = Identity(*row[:8]), Activity(*row[8:11])
    started_at, seen_at, now = row[11:]
    if now - seen_at > LOST_AFTER:
        status = WorkerState.LOST
    else:
        status = WorkerState.STOPPING if activity.stopping else WorkerState.ALIVE
    return WorkerRecord(
        identity.id,
        status,
        identity.host,
        identity.pid,
        identity.seawall_version,
        identity.app_release,
        started_at / SECOND,
        seen_at / SECOND,
        max(now - seen_at, 0) / SECOND,
        identity.concurrency,
        bool(activity.stalled),
        sources.queues,
        sources.workflows,
        _running(claims, activity.attempts, seen_at) if claims else (),
    )


def _merged(one: WorkerRecord, other: WorkerRecord) -> WorkerRecord:
    """Combine the rows of two of a worker's pollers. The one that is silent for longer decides.

    Both have all the worker's claims, but each knows the start only of its own attempts.
    """

    def union(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
        names = sorted({*first, *second})
        return {it: tuple(sorted({*first.get(it, ()), *second.get(it, ())})) for it in names}

    both = sorted((*one.running, *other.running), key=lambda it: it.since is not None)
    running = {(it.workflow, it.id): it for it in both}
    return replace(
        min(one, other, key=lambda it: it.seen_at),
        queues=union(one.queues, other.queues),
        workflows=union(one.workflows, other.workflows),
        running=_oldest_first(running.values()),
    )


def _running(claims: Rows, attempts: str, seen_at: int) -> tuple[RunningWork, ...]:
    """Return what a worker runs. The start times come from its last heartbeat's `attempts`."""
    began: dict[tuple[str, str, int | None], float] = {}
    for queue, id, number, age in json.loads(attempts):
        # A run's claim covers the attempts of several steps. The oldest comes first.
        key = (queue, id, None if queue.startswith(WORKFLOW_PREFIX) else number)
        began.setdefault(key, (seen_at - age) / SECOND)
    running = []
    for job, queue, task, number in claims:
        if queue.startswith(WORKFLOW_PREFIX):
            id, workflow = job.removeprefix(f"{queue}:"), queue.removeprefix(WORKFLOW_PREFIX)
            since = began.get((queue, id, None))
            running.append(RunningWork(id, None, None, None, workflow, since))
        else:
            since = began.get((queue, job, number))
            running.append(RunningWork(job, queue, task, number, None, since))
    return _oldest_first(running)


def _oldest_first(running: Iterable[RunningWork]) -> tuple[RunningWork, ...]:
    return tuple(sorted(running, key=lambda it: (it.since is None, it.since or 0, it.id)))
