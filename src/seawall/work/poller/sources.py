"""One queue or workflow in a poller, and the signals between them."""

from collections.abc import Callable, Iterable
from threading import Lock
from typing import Any, Protocol

from seawall.core.clock import Clock
from seawall.core.durations import SECOND
from seawall.core.waits import release
from seawall.stores.sql import SqlStore
from seawall.work.execution import Executor
from seawall.work.jobs.claims import Claim
from seawall.work.source import S, Service, Source


class PollerOwner(Protocol):
    """One run of a worker, as its pollers see it. Any thread may call these."""

    id: str
    concurrency: int
    clock: Clock
    executor: Executor
    #: Whether the worker ends when it is idle.
    until_idle: bool

    def is_ending(self) -> bool: ...
    def free(self) -> int: ...
    def wake(self) -> None:
        """Has the worker's own thread look at its pollers."""

    def found_idle(self) -> None:
        """A poller has found that its store has no work for this worker."""


class Wakeup:
    """Wakes one waiting thread. It is a bare lock, so that a signal handler may use it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = Lock()

    def set(self) -> None:
        if self._lock.locked():
            release(self._lock)

    def wait(self, timeout: int) -> None:
        """Returns when `set` has been called since the last wait, or after `timeout`."""
        self._lock.acquire(True, max(timeout, 0) / SECOND)


class PolledSources:
    """The lanes of one store, and what other threads tell its poller about them."""

    def __init__(self, store: SqlStore, worker: PollerOwner) -> None:
        self.store, self.worker = store, worker
        self.all: list[PolledSource] = []
        #: A queue has several lanes if the worker has several versions of a workflow.
        self.by_queue: dict[str, list[PolledSource]] = {}
        #: The claims that are not released.
        self.held: dict[Claim, PolledSource] = {}
        #: The lanes that have asked for a turn.
        self.woken: set[PolledSource] = set()
        #: The attempts that the last round started, less the calls of `wake` since. Changes may be
        #: lost in a race, which costs one short wait.
        self.expected = 0
        self.services: dict[Any, Service] = {}
        self.wakeup = Wakeup()

    def add(self, source: Source) -> None:
        lane = PolledSource(self, source)
        self.all.append(lane)
        self.by_queue.setdefault(lane.subscription.queue, []).append(lane)


class PolledSource:
    """One source in one run of a worker. It is the `RunnerHost` of that source's runner."""

    def __init__(self, lanes: PolledSources, source: Source) -> None:
        worker = lanes.worker
        self.id, self.concurrency = worker.id, worker.concurrency
        self.clock, self.executor = worker.clock, worker.executor
        self._lanes = lanes
        #: When it was last claimed for, and when it next may be, on the system's clock.
        self.served_at = self.retry_at = 0
        self.runner = source.create_runner(self)
        self.subscription = self.runner.subscription
        self.tasks = frozenset(self.subscription.tasks)

    def release(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._lanes.held.pop(claim, None)

    def is_ending(self) -> bool:
        return self._lanes.worker.is_ending()

    def wake(self) -> None:
        lanes = self._lanes
        lanes.woken.add(self)
        lanes.expected -= 1
        if lanes.expected <= 0:
            lanes.wakeup.set()

    def expect(self, attempts: int) -> None:
        self._lanes.expected = max(self._lanes.expected, 0) + attempts

    def free(self) -> int:
        return self._lanes.worker.free()

    def service(self, kind: Callable[[SqlStore, str], S]) -> S:
        services = self._lanes.services
        if kind not in services:
            services[kind] = kind(self._lanes.store, self.id)
        return services[kind]  # type: ignore[return-value]
