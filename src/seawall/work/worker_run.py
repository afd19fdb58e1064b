"""`WorkerRun`: the life of a worker from a start to its stop. `Worker` creates one at each start.

It starts the worker's threads, watches them for errors, and shuts them down in order. Its own
thread never waits for a database, so a worker can stop during an outage. After a stop, running jobs
get a *grace period* to finish. Times are in nanoseconds.

A *ticker* is the worker's thread that fires the schedules of one database.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import TimeLimitExceeded
from seawall.core.settings import Duration, Integer, Settings, setting
from seawall.stores.sql import SqlStore
from seawall.work.execution import Around, Executor
from seawall.work.ids import Name
from seawall.work.poller import Poller, SlotAllocator
from seawall.work.poller.sources import Wakeup
from seawall.work.schedules.ticker import Ticker
from seawall.work.source import Source
from seawall.work.storage.operations import WORKER_TIMEOUT
from seawall.work.time_skipping import RUNNING_WORKERS, Served, TimeSkipper, skipper_of

if TYPE_CHECKING:
    from asyncio import Task

_CHECK_INTERVAL = 50 * MILLISECOND
#: After the grace period, the stores get this long to take back what the worker holds.
HAND_BACK_TIMEOUT = 2 * SECOND
# In that same period, the runners' threads get this long to store results that came late.
_REPORT_SECONDS = 2
# After the last round, event listeners get this long to finish.
_LISTENER_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerSettings(Settings):
    """The settings of a `Worker`."""

    concurrency: int = setting(8, Integer(1, 10_000), "How many jobs may run at once.")
    grace: float = setting(
        25.0, Duration(), "How long running jobs get to finish when the worker stops."
    )
    max_jobs: int | None = setting(
        None, Integer(1), "After this many attempts at jobs and steps, the worker stops by itself."
    )
    release: str | None = setting(
        None,
        Name(200),
        "Your application's release, for the list of workers. Default: `SEAWALL_RELEASE`.",
    )


class _GraceTimer:
    """A duration on the worker's clock. It also passes in real time, so that no test hangs."""

    def __init__(self, clock: Clock, duration: int) -> None:
        self._ends = [(each, each.now() + duration) for each in (clock, SYSTEM_CLOCK)]

    def left(self) -> int:
        return min(end - clock.now() for clock, end in self._ends)


class WorkerRun:
    """An executor, and a poller and a ticker for each database.

    Its methods with no docstring implement two protocols: `PollerOwner` for the pollers, and
    `RunningWorker` for a test's `TimeSkipper`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        clock: Clock,
        caller: "Task[Any] | None",
        around: Around | None,
    ) -> None:
        import socket

        self.id = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self.app_release, self._clock = settings.release, clock
        self.until_idle = False
        self._grace, self._caller = nanos(settings.grace), caller
        self._grace_period: _GraceTimer | None = None
        self._wakeup = Wakeup()
        self._pollers: list[Poller] = []
        self._tickers: list[Ticker] = []
        self._stores: list[SqlStore] = []
        self._skippers: set[TimeSkipper] = set()
        loop = None if caller is None else caller.get_loop()
        self.executor = Executor(
            settings.concurrency,
            clock,
            self._grace,
            self._wake_all,
            loop,
            around,
            settings.max_jobs,
        )
        self._slots = SlotAllocator(self.executor)

    @property
    def stopping(self) -> bool:
        """Whether the grace period has begun."""
        return self._grace_period is not None

    def attach(self, sources: Iterable[Source]) -> None:
        """Create the pollers and tickers for `sources`, without starting them."""
        by_store: dict[SqlStore, list[Source]] = {}
        for source in sources:
            by_store.setdefault(source.store, []).append(source)
        self._stores = list(by_store)
        for store, served in by_store.items():
            self._pollers.append(poller := Poller(store, served, self, self._slots))
            declared = [each for source in served for each in source.schedules.values()]
            subscriptions = [runner.subscription for runner in poller.runners]
            self._tickers.append(
                Ticker(store, declared, subscriptions, self.is_ending, self._after_ticker_pass)
            )
        self._skippers = set(filter(None, map(skipper_of, by_store)))
        for skipper in self._skippers:
            skipper.add(self)
        RUNNING_WORKERS.add(self)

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
        """A poller or a ticker has found no work. Stop the worker if all the others agree."""
        # A job in one store may have enqueued into another, after that one was found idle.
        active_at = self.active_at()
        if self.stopping or not all(poller.is_idle_since(active_at) for poller in self._pollers):
            return
        # A missed tick may have waited for the last job to finish.
        if self._no_tick_since(active_at):
            # Not `stop`: two threads may get here, and a second stop ends the grace period.
            self._grace_period = self._grace_period or _GraceTimer(self._clock, self._grace)
            self.wake()

    def active_at(self) -> int:
        return max([p.active_at for p in self._pollers] + [t.active_at for t in self._tickers])

    def served(self) -> list[Served]:
        return [
            Served(store, runner.subscription, runner.rate_limited_until)
            for store, poller in zip(self._stores, self._pollers, strict=True)
            for runner in poller.runners
            if runner.error is None and not self.stopping
        ]

    def is_quiet_since(self, time: int, waiting_counts: bool) -> bool:
        held = sum(poller.claim_count for poller in self._pollers)
        if held > (self.executor.waiting if waiting_counts else 0):
            return False
        return self.stopping or self._no_tick_since(time)

    def clock_moved(self) -> None:
        for poller in self._pollers:
            poller.poll_now()

    def _no_tick_since(self, time: int) -> bool:
        """Whether every ticker has found no tick due since `time`. Wakes those that have not."""
        behind = [ticker for ticker in self._tickers if not ticker.is_idle_since(time)]
        for ticker in behind:
            ticker.wake_if_older(time)
        return not behind

    def work(self, until_idle: bool, limit: int | None) -> None:
        """Run until the worker is stopped or, with `until_idle`, is idle. `limit` is a timeout."""
        self.until_idle = until_idle
        try:
            if not self.stopping:
                for poller in self._pollers:
                    poller.start()
                for ticker in self._tickers:
                    ticker.start()
                self._wait_for_stop(limit)
        finally:
            try:
                self._shut_down()
            finally:
                RUNNING_WORKERS.discard(self)
                for skipper in self._skippers:
                    skipper.workers.discard(self)
                self.executor.close()

    def _wait_for_stop(self, limit: int | None) -> None:
        """Wait until the worker may shut down. Raises its errors, or a timeout after `limit`."""
        countdown = None if limit is None else _GraceTimer(self._clock, limit)
        while True:
            self._check()
            if (grace := self._grace_period) is not None:
                if grace.left() <= 0 or not any(poller.is_busy for poller in self._pollers):
                    return
            elif self.executor.is_retired:
                self.stop()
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
        for ticker in self._tickers:
            if ticker.error is not None:
                raise ticker.error
        if all(runner.error for poller in self._pollers for runner in poller.runners):
            raise self._pollers[0].runners[0].error  # type: ignore[misc]

    def _shut_down(self) -> None:
        """Abandon the running jobs, return them to their queues, and wait for the threads."""
        grace = self._grace_period = self._grace_period or _GraceTimer(self._clock, 0)
        runners = [runner for poller in self._pollers for runner in poller.runners]
        for ticker in self._tickers:
            ticker.close()
        for runner in runners:
            runner.abandon()
        self.executor.await_cancelled()
        for poller in self._pollers:
            poller.close()
        now, reports_by = SYSTEM_CLOCK.now(), time.monotonic() + _REPORT_SECONDS
        for poller in self._pollers:
            unused_grace = min(max(grace.left(), 0), WORKER_TIMEOUT) if poller.is_busy else 0
            poller.join(now + HAND_BACK_TIMEOUT + unused_grace)
        for ticker in self._tickers:
            ticker.join(now + HAND_BACK_TIMEOUT)
        deadline = max(reports_by, time.monotonic() + _LISTENER_SECONDS)
        for runner in runners:
            runner.join(deadline)

    def _after_ticker_pass(self, queues: set[str]) -> None:
        for poller in self._pollers:
            for queue in queues:
                poller.hint(queue)
        if self.until_idle and not queues:
            self.found_idle()

    def _wake_all(self) -> None:
        self.wake()
        for poller in self._pollers:
            poller.wake()
