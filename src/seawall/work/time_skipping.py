"""Moves a test's clock forward to the next job that is due, so that the test does not have to wait.

`seawall.testing.isolated_store` is the only user. The workers are *at rest* if they run no job, and
no job is due. The clock moves only then, so every job sees the time at which it became due.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.core.fork import call_after_fork
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.stores.base import Store
from seawall.stores.sql import SqlStore
from seawall.work.storage import outlook, sweeps
from seawall.work.storage.claims import Subscription
from seawall.work.storage.schema import JOBS, SCHEMAS

T = TypeVar("T")

#: `run_to` gives up if no job ends and the clock cannot move for this long, in real time.
STUCK_AFTER = 60 * SECOND
_POLL_INTERVAL = MILLISECOND // 4
_MAX_QUERY_DELAY = 50 * MILLISECOND
_BACKGROUND_INTERVAL = 3 * MILLISECOND


class Served(NamedTuple):
    """A queue or workflow that a worker runs."""

    store: SqlStore
    subscription: Subscription
    #: On the store's clock: until when its rate limit lets no job start.
    rate_limited_until: int


class RunningWorker(Protocol):
    """What the skipper needs from a worker. Any thread may call these methods."""

    def served(self) -> list[Served]:
        """Return what it can run."""

    def active_at(self) -> int:
        """Return when a job last ended or a tick last fired, on the system clock."""

    def is_quiet_since(self, time: int, waiting_counts: bool) -> bool:
        """Whether the worker holds no job, and has found no tick due since the system time `time`.

        With `waiting_counts`, a job that only waits for another job or run is ignored.
        """

    def stop(self) -> None:
        """Begin its grace period, or end it if it has begun."""

    def clock_moved(self) -> None:
        """Make it look for due jobs and ticks at once."""


class _Rest(NamedTuple):
    """The workers were at rest at `now`, and have nothing to do before `next_at`."""

    now: int
    next_at: int | None


class TimeSkipper:
    """Moves `clock` forward, for the workers of the stores that use this clock.

    A test moves it with `run_to`, or by waiting for a result (`skipping`). Between those, a
    background loop skips only the waits that `Worker.run_until_idle` would wait for, such as a
    short retry.
    """

    def __init__(self, clock: Clock, move_to: Callable[[int], None]) -> None:
        self._clock, self._move_to = clock, move_to
        self.workers: set[RunningWorker] = set()
        self._lock = RLock()
        #: The clock's last known time, and since when it has had that, on the system clock.
        self._time = self._time_since = 0
        self._is_driven = False
        self._loop = BackgroundLoop("time-skipping", self._skip_short_waits)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make `skipper_of` find this skipper within a block."""
        _skippers[self._clock] = self
        try:
            yield
        finally:
            self._stop_workers()
            del _skippers[self._clock]
            self._loop.stop(STUCK_AFTER)

    def _stop_workers(self) -> None:
        """Stop all workers. One that outlived the test would take the jobs of the real store."""
        give_up_at = SYSTEM_CLOCK.now() + STUCK_AFTER
        while (workers := self.workers.copy()) and SYSTEM_CLOCK.now() < give_up_at:
            for worker in workers:
                worker.stop()
            SYSTEM_CLOCK.sleep(_BACKGROUND_INTERVAL)

    def add(self, worker: RunningWorker) -> None:
        """Follow `worker`, until it takes itself out of `workers`."""
        self.workers.add(worker)
        self._loop.wake()

    @contextmanager
    def driven(self) -> Iterator[None]:
        """Skip no short waits within a block, so that `run_to` does not pass its end."""
        with self._lock:
            before, self._is_driven = self._is_driven, True
        try:
            yield
        finally:
            self._is_driven = before

    def run_to(self, end: int) -> None:
        """Move the clock to `end`, and stop on the way for everything that becomes due."""
        while True:
            active_at = self._active_at()
            if (rest := self._await_rest(STUCK_AFTER)) is None:
                if self._active_at() == active_at:
                    raise TimeLimitExceeded(
                        "the clock cannot move on, because a job is running or ready, and none "
                        f"has ended for {describe(STUCK_AFTER)}",
                        limit=STUCK_AFTER / SECOND,
                    )
            elif rest.now >= end:
                return
            else:
                self._skip(rest, min(end, rest.next_at or end))

    def skipping(
        self,
        query: Callable[[int], T],
        is_final: Callable[[T], bool],
        timeout: int,
        in_attempt: bool,
    ) -> Callable[[int], T]:
        """Return a version of `query` that moves the clock until its answer is final.

        The clock moves by at most `timeout`. `in_attempt` is true if a job or a step is the caller.
        """
        end = self._clock.wall() + timeout

        def run(query_timeout: int) -> T:
            while True:
                # Before the query, so that no job can end unseen between the query and the skip.
                rest = self._await_rest(_MAX_QUERY_DELAY, in_attempt)
                answer = query(query_timeout)
                if is_final(answer) or rest is None or rest.next_at is None or rest.next_at > end:
                    return answer
                self._skip(rest, rest.next_at)

        return run

    def _await_rest(self, max_wait: int, waiting_counts: bool = False) -> _Rest | None:
        give_up_at = SYSTEM_CLOCK.now() + max_wait
        while (rest := self._find_rest(waiting_counts)) is None and SYSTEM_CLOCK.now() < give_up_at:
            SYSTEM_CLOCK.sleep(_POLL_INTERVAL)
        return rest

    def _active_at(self) -> int:
        return max([0, *(worker.active_at() for worker in self.workers.copy())])

    def _find_rest(self, waiting_counts: bool = False) -> _Rest | None:
        """Return the time and the next due time if the workers are at rest, and else `None`."""
        with self._lock:
            workers, now = self.workers.copy(), self._clock.wall()
            if now != self._time:  # The test may have moved it.
                self._time, self._time_since = now, SYSTEM_CLOCK.now()
                for worker in workers:
                    worker.clock_moved()
            active_at = self._active_at()
            since = max(active_at, self._time_since)
            if not all(worker.is_quiet_since(since, waiting_counts) for worker in workers):
                return None
            times = []
            for store, subscription, limited_until in self._served():
                for schema in SCHEMAS if subscription.has_runs else (JOBS,):
                    store.ensure(schema)
                has_ready, has_due, next_at = outlook.read(subscription).run(store)
                if has_due or (has_ready and limited_until <= now):
                    return None
                times += [next_at, limited_until if has_ready else None]
            # A job that was claimed during the queries is either still held, or has ended since.
            is_quiet = all(worker.is_quiet_since(since, waiting_counts) for worker in workers)
            if not is_quiet or self._active_at() != active_at:
                return None
            return _Rest(now, min(filter(None, times), default=None))

    def _served(self) -> list[Served]:
        served = [each for worker in self.workers.copy() for each in worker.served()]
        return [each for each in served if each.store.clock is self._clock]

    def _skip(self, rest: _Rest, time: int) -> None:
        with self._lock:
            if self._clock.wall() == rest.now:
                self._move_to(time)

    def _skip_short_waits(self) -> int | None:
        """One pass of the background loop. Returns the time until the next pass."""
        with self._lock:
            rest = None if self._is_driven else self._find_rest()
            if rest is not None and rest.next_at is not None:
                waits = (sweeps.has_work([each]).run(store) for store, each, _ in self._served())
                # Asked again, because the work may be a job that the test has just enqueued.
                if any(waits) and self._find_rest() == rest:
                    self._skip(rest, rest.next_at)
        return _BACKGROUND_INTERVAL if self.workers else None


_skippers: dict[Clock, TimeSkipper] = {}
#: Every worker that runs in this process. A skipper follows only those that start after it.
RUNNING_WORKERS: WeakSet[RunningWorker] = WeakSet()
call_after_fork(RUNNING_WORKERS.clear)


def skipper_of(store: Store) -> TimeSkipper | None:
    """Return the skipper of the store's clock, if a test has isolated the store."""
    return _skippers.get(store.clock) if _skippers and isinstance(store, SqlStore) else None
