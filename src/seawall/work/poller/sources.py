"""The queues and workflows of one poller, and the state that other threads share with it.

A *source* is a queue or a workflow. A worker has one *poller* for each store. The poller works in
*rounds*: it sends the reads and writes of its sources to the store in batches, and claims new jobs.
`work/source.py` documents the interface between a worker and a source.
"""

from collections.abc import Callable, Iterable
from threading import Lock
from typing import Any, Protocol

from seawall.core.durations import SECOND
from seawall.core.waits import release
from seawall.stores.sql import SqlStore
from seawall.work.execution import Executor
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.source import S, Service, Source


class PollerOwner(Protocol):
    """What a poller needs from the running worker. Any thread may call these methods."""

    id: str
    executor: Executor
    #: The release of the user's application, if the user has named it.
    app_release: str | None
    #: Whether the worker ends when it is idle.
    until_idle: bool

    def is_ending(self) -> bool: ...
    def free(self) -> int:
        """Return how many more jobs the worker may run at the same time."""

    def wake(self) -> None:
        """Make the worker's own thread check its pollers."""

    def found_idle(self) -> None:
        """Report that a poller's store has no work for this worker."""


class Wakeup:
    """Wakes one waiting thread. It is a bare lock, so that a signal handler may use it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = Lock()

    def set(self) -> None:
        """Wake the waiting thread, or make its next wait return at once."""
        if self._lock.locked():
            release(self._lock)

    def wait(self, timeout: int) -> None:
        """Returns when `set` has been called since the last wait, or after `timeout`."""
        self._lock.acquire(True, max(timeout, 0) / SECOND)


class PolledSources:
    """The sources of one store. The poller's thread and the runners' threads share this object."""

    def __init__(self, store: SqlStore, worker: PollerOwner) -> None:
        self.store, self.worker = store, worker
        self.all: list[PolledSource] = []
        #: A queue has several sources if the worker has several versions of a workflow.
        self.by_queue: dict[str, list[PolledSource]] = {}
        #: The jobs that this worker has claimed and not yet released, each with its source.
        self.held: dict[Claim, PolledSource] = {}
        #: The sources that have called `wake`, because they have something for the next round.
        self.woken: set[PolledSource] = set()
        #: How many more calls of `wake` to wait for before the poller is woken. Each attempt that
        #: starts adds one, so that attempts that end quickly are recorded in one round. There is no
        #: lock: a lost update only causes one short wait.
        self.expected = 0
        #: Ends of claims whose jobs never started, and were locked. Maintenance sends them again.
        self.unreturned: list[JobResult] = []
        self.services: dict[Any, Service] = {}
        self.wakeup = Wakeup()

    def add(self, source: Source) -> None:
        """Add a queue or a workflow, and create its runner."""
        polled = PolledSource(self, source)
        self.all.append(polled)
        self.by_queue.setdefault(polled.subscription.queue, []).append(polled)


class PolledSource:
    """One source in one run of a worker. It is the `RunnerHost` of that source's runner."""

    def __init__(self, sources: PolledSources, source: Source) -> None:
        self.id, self.executor = sources.worker.id, sources.worker.executor
        self._sources = sources
        #: System clock times: the last claim of its jobs, and the earliest time for the next one.
        self.served_at = self.retry_at = 0
        self.runner = source.create_runner(self)
        self.subscription = self.runner.subscription
        self.tasks = frozenset(self.subscription.tasks)

    def release(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._sources.held.pop(claim, None)

    def is_ending(self) -> bool:
        return self._sources.worker.is_ending()

    def wake(self) -> None:
        sources = self._sources
        sources.woken.add(self)
        sources.expected -= 1
        if sources.expected <= 0:
            sources.wakeup.set()

    def expect(self, attempts: int) -> None:
        self._sources.expected = max(self._sources.expected, 0) + attempts

    def free(self) -> int:
        return self._sources.worker.free()

    def service(self, kind: Callable[[SqlStore, str], S]) -> S:
        services = self._sources.services
        if kind not in services:
            services[kind] = kind(self._sources.store, self.id)
        return services[kind]  # type: ignore[return-value]
