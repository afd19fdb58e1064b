"""One run of a worker, from its start to its stop. Its own thread never waits for a store."""

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.stores.sql import SqlStore
from seawall.work.execution import Around, Executor
from seawall.work.poller import Poller, SlotAllocator
from seawall.work.poller.sources import Wakeup
from seawall.work.source import Source
from seawall.work.storage.operations import WORKER_TIMEOUT

if TYPE_CHECKING:
    from asyncio import Task

_CHECK_INTERVAL = 50 * MILLISECOND
#: After the grace period, the stores get this long to take back what the worker holds.
HAND_BACK_TIMEOUT = 2 * SECOND
# Meanwhile, results that came late get this long. Listeners get a moment after the last round.
_REPORT_SECONDS = 2
_LISTENER_SECONDS = 0.5


class _GraceTimer:
    """A duration on the worker's clock. It also passes in real time, so that no test hangs."""

    def __init__(self, clock: Clock, duration: int) -> None:
        self._ends = [(each, each.now() + duration) for each in (clock, SYSTEM_CLOCK)]

    def left(self) -> int:
        return min(end - clock.now() for clock, end in self._ends)


class WorkerRun:
    """One run of a `Worker`. It starts an executor and one poller for each store.

    It watches them for errors, and shuts them down in order. To the pollers it is the
    `PollerOwner`.
    """

    def __init__(
        self,
        concurrency: int,
        grace: int,
        clock: Clock,
        caller: "Task[Any] | None",
        around: Around | None,
    ) -> None:
        import socket

        self.id = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self._clock = clock
        self.until_idle = False
        self._grace, self._caller = grace, caller
        self._grace_period: _GraceTimer | None = None
        self._wakeup = Wakeup()
        self._pollers: list[Poller] = []
        loop = None if caller is None else caller.get_loop()
        self.executor = Executor(concurrency, clock, grace, self._wake_all, loop, around)
        self._slots = SlotAllocator(self.executor)

    @property
    def stopping(self) -> bool:
        """Whether the grace period has begun."""
        return self._grace_period is not None

    def attach(self, sources: Iterable[Source]) -> None:
        """Create the pollers for `sources`, without starting them."""
        by_store: dict[SqlStore, list[Source]] = {}
        for source in sources:
            by_store.setdefault(source.store, []).append(source)
        self._pollers = [Poller(*each, self, self._slots) for each in by_store.items()]

    def is_ending(self) -> bool:
        return self.stopping or (self._caller is not None and self._caller.cancelling() > 0)

    def free(self) -> int:
        return self._slots.free()

    def wake(self) -> None:
        self._wakeup.set()

    def stop(self) -> None:
        """Begins the grace period, or ends it if it has begun. A signal handler may call this."""
        self._grace_period = _GraceTimer(self._clock, 0 if self.stopping else self._grace)
        self.wake()

    def found_idle(self) -> None:
        # A job in one store may have enqueued into another, after that one was found idle.
        active_at = max(poller.active_at for poller in self._pollers)
        if not self.stopping and all(poller.is_idle_since(active_at) for poller in self._pollers):
            self.stop()

    def work(self, until_idle: bool, limit: int | None) -> None:
        """Run until the worker is stopped or, with `until_idle`, is idle. `limit` is a timeout."""
        self.until_idle = until_idle
        try:
            if not self.stopping:
                for poller in self._pollers:
                    poller.start()
                self._wait_for_stop(limit)
        finally:
            try:
                self._shut_down()
            finally:
                self.executor.close()

    def _wait_for_stop(self, limit: int | None) -> None:
        countdown = None if limit is None else _GraceTimer(self._clock, limit)
        while True:
            self._check()
            if (grace := self._grace_period) is not None:
                if grace.left() <= 0 or not any(poller.is_busy for poller in self._pollers):
                    return
            elif countdown is not None and countdown.left() <= 0:
                raise TimeLimitExceeded(
                    f"the worker still had work after {describe(limit or 0)}",
                    limit=(limit or 0) / SECOND,
                )
            self._wakeup.wait(_CHECK_INTERVAL)

    def _check(self) -> None:
        """Raises if the worker cannot go on, or has no source that it can run."""
        self.executor.check()
        for poller in self._pollers:
            if poller.error is not None:
                raise poller.error
        if all(runner.error for poller in self._pollers for runner in poller.runners):
            raise self._pollers[0].runners[0].error  # type: ignore[misc]

    def _shut_down(self) -> None:
        grace = self._grace_period = self._grace_period or _GraceTimer(self._clock, 0)
        runners = [runner for poller in self._pollers for runner in poller.runners]
        for runner in runners:
            runner.abandon()
        self.executor.await_cancelled()
        for poller in self._pollers:
            poller.close()
        now, reports_by = SYSTEM_CLOCK.now(), time.monotonic() + _REPORT_SECONDS
        for poller in self._pollers:
            unused_grace = min(max(grace.left(), 0), WORKER_TIMEOUT) if poller.is_busy else 0
            poller.join(now + HAND_BACK_TIMEOUT + unused_grace)
        deadline = max(reports_by, time.monotonic() + _LISTENER_SECONDS)
        for runner in runners:
            runner.join(deadline)

    def _wake_all(self) -> None:
        self.wake()
        for poller in self._pollers:
            poller.wake()
