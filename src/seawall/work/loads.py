"""`read_load`: counts the jobs and runs in a store, and finds those that no worker takes.

The dashboard calls it every second, and the metrics use it too. Each count stops at `MAX_COUNTED`,
so the cost does not grow with the number of jobs. `jobs/records.py` has the exact counts. These
functions block.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import Rows, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage import jobs, loads, plans
from seawall.work.storage.jobs import RATE_SECONDS
from seawall.work.storage.loads import MAX_COUNTED
from seawall.work.storage.schema import JOBS, RUNS, is_used
from seawall.work.worker_records import Coverage, WorkerRecord, read_coverage
from seawall.work.workflow.entries import RunStatus

#: The most queues that are read, and the most workflows.
MAX_SOURCES = 1000


class Count(NamedTuple):
    """A number of jobs or runs. With `at_least`, counting stopped, and there may be more."""

    number: int = 0
    at_least: bool = False

    @classmethod
    def of(cls, counted: int, limit: int = MAX_COUNTED) -> Self:
        """Return the count for the result of one statement."""
        return cls(counted, counted >= limit)

    @classmethod
    def total(cls, counts: Iterable["Count"]) -> Self:
        """Return the sum of `counts`."""
        parts = list(counts)
        return cls(sum(each.number for each in parts), any(each.at_least for each in parts))

    def __bool__(self) -> bool:
        return self.number > 0


@dataclass(frozen=True, slots=True)
class QueueLoad:
    """The counts of one queue's jobs. In a workflow's queue, each plan counts as a task."""

    name: str
    paused: bool
    revision: str
    ready: Count
    delayed: Count
    running: Count
    dead: Count
    #: The jobs that could start now: ready ones, delayed ones that are due, and those whose lease
    #: has expired. Only a worker makes the last two ready.
    due: Count
    #: For how many seconds the oldest of those has been due.
    oldest_age: float | None
    #: Jobs that succeeded per second, over the last minute or the last `MAX_COUNTED` jobs.
    success_rate: float
    #: How many live workers take jobs from the queue.
    workers: int
    #: The ready jobs of each task that no live worker takes.
    unserved: Mapping[str, Count]
    #: The delayed jobs of each task that no live worker takes. Only workflows have this.
    unserved_later: Mapping[str, Count]

    @property
    def without_worker(self) -> Count:
        """The jobs that could start now, and that no live worker takes."""
        return Count.total(self.unserved.values()) if self.workers else self.due


@dataclass(frozen=True, slots=True)
class StoreLoad:
    """The queues, workflows and workers of a store."""

    queues: Sequence[QueueLoad] = ()
    #: The queues of workflows, which are named `workflow:NAME`.
    workflow_queues: Sequence[QueueLoad] = ()
    #: By workflow, and then by status.
    runs: Mapping[str, Mapping[str, Count]] = field(default_factory=dict)
    workers: Sequence[WorkerRecord] = ()
    #: How many queues and workflows were not read, because there are more than `MAX_SOURCES`.
    unread: int = 0

    def runs_with(self, status: str) -> Count:
        """Return how many runs of all workflows have `status`."""
        return Count.total(each[status] for each in self.runs.values())


def read_load(store: SqlStore) -> StoreLoad:
    """Return the load of `store`."""
    if not is_used(store, JOBS, TIMEOUT):
        return StoreLoad()
    coverage, names = read_coverage(store), sorted(jobs.queue_names(store))
    queues = [name for name in names if not name.startswith(WORKFLOW_PREFIX)]
    workflows = plans.workflows(store) if is_used(store, RUNS, TIMEOUT) else []
    unread = max(len(queues) - MAX_SOURCES, 0) + max(len(workflows) - MAX_SOURCES, 0)
    del queues[MAX_SOURCES:], workflows[MAX_SOURCES:]
    found = _queue_loads(store, [*queues, *(WORKFLOW_PREFIX + it for it in workflows)], coverage)
    counts = loads.of_workflows(store, workflows, list(RunStatus))
    runs = {
        name: {status: Count.of(number) for status, number in rows}
        for name, rows in zip(workflows, counts, strict=True)
    }
    return StoreLoad(found[: len(queues)], found[len(queues) :], runs, coverage.workers, unread)


def _queue_loads(store: SqlStore, names: list[str], coverage: Coverage) -> list[QueueLoad]:
    rows = dict(zip(names, loads.of_queues(store, names), strict=True))
    limits = {name: loads.limit_per_task(rows[name]) for name in names}
    tasks = [(it, row[1], limits[it]) for it in names for row in rows[it] if row[0] == "task"]
    for (name, task, _), (number, age) in zip(tasks, loads.of_tasks(store, tasks), strict=True):
        rows[name].append(("ready", task, number, age))
    return [_queue_load(name, rows[name], limits[name], coverage) for name in names]


def _queue_load(name: str, rows: Rows, task_limit: int, coverage: Coverage) -> QueueLoad:
    """Build a `QueueLoad` from the labeled rows of `storage.loads.of_queues`."""
    numbers, ages = Counter[str](), dict[str, float]()
    counts: defaultdict[str, dict[str, Count]] = defaultdict(dict)
    for label, task, number, age in rows:
        if number:
            numbers[label] += number
            counts[label][task] = Count.of(number, task_limit if label == "ready" else MAX_COUNTED)
            ages[label] = max(ages.get(label, 0), age / SECOND)

    def total(*labels: str) -> Count:
        return Count.total(each for label in labels for each in counts[label].values())

    def unserved(label: str) -> dict[str, Count]:
        return {task: it for task, it in counts[label].items() if not coverage.serves(name, task)}

    due = ("ready", "due", "unheld")
    period = max(ages["succeeded"], 0.001) if total("succeeded").at_least else RATE_SECONDS
    return QueueLoad(
        name=name,
        paused=bool(numbers["paused"]),
        revision=str(numbers["revision"]),
        ready=total("ready"),
        delayed=total("delayed"),
        running=total("running"),
        dead=total("dead"),
        due=total(*due),
        oldest_age=max((ages[label] for label in due if label in ages), default=None),
        success_rate=numbers["succeeded"] / period,
        workers=coverage.workers_of(name),
        unserved=unserved("ready"),
        unserved_later=unserved("delayed task"),
    )
