"""`ManualClock`, a clock for tests that moves only when a test or a sleep moves it.

Users pass it to a policy as `clock=`. A test of a breaker that stays open for 60 s then calls
`clock.advance(60)`, and does not wait. The methods without a docstring implement `Clock`, for the
policies, and take nanoseconds.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from threading import Condition, Lock

from seawall.core.clock import Clock, Timer
from seawall.core.durations import SECOND, DurationLike, to_nanos
from seawall.core.event_loops import async_library
from seawall.core.settings import Duration
from seawall.core.waits import release


class _ManualTimer:
    """A timeout that calls `fire` when the clock reaches `when`."""

    def __init__(self, clock: "ManualClock", when: int, fire: Callable[[], object]) -> None:
        self.clock, self.when, self.fire = clock, when, fire
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        with self.clock._changed:
            self.clock._timers.pop(self, None)


class ManualClock(Clock):
    """A clock for tests. It starts at 0, and its jitter is repeatable for a given `seed`.

    A policy's sleep moves the clock at once and is appended, in seconds, to `sleeps`. Timeouts
    fire only when `advance` or a sleep reaches them.
    """

    is_manual = True

    def __init__(self, *, seed: int = 0) -> None:
        self.sleeps: list[float] = []
        self._now = 0
        self._timers: dict[_ManualTimer, None] = {}
        self._changed = Condition()
        self.now = self.wall = lambda: self._now
        self.random = random.Random(seed).random

    @property
    def elapsed(self) -> float:
        """The seconds that have passed on this clock."""
        return self._now / SECOND

    @property
    def waiting(self) -> int:
        """How many timeouts are set and have not fired."""
        return len(self._timers)

    def advance(self, duration: DurationLike) -> None:
        """Move time forward and fire the timeouts that it reaches, earliest first."""
        Duration().check("duration", duration)
        self._move(to_nanos(duration))

    def wait_for_waiters(self, count: int = 1, timeout: float = 10.0) -> None:
        """Block until others have set `count` timeouts, for up to `timeout` real seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.waiting >= count, timeout):
                raise TimeoutError(f"{self.waiting} timeouts are set, not {count}")

    def sleep(self, duration: int) -> None:
        self.sleeps.append(duration / SECOND)
        self._move(duration)

    async def sleep_async(self, duration: int) -> None:
        self.sleep(duration)
        await async_library().sleep(0)

    def block(self, latch: Lock, until: int | None) -> None:
        timer = None if until is None else self._set_timer(until, lambda: release(latch))
        try:
            latch.acquire()
        finally:
            if timer is not None:
                timer.cancel()

    def call_at(
        self, loop: asyncio.AbstractEventLoop, when: int, callback: Callable[[], None]
    ) -> Timer:
        def on_loop() -> None:
            if not timer.cancelled:
                callback()

        def fire() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(on_loop)

        timer = self._set_timer(when, fire)
        return timer

    def _set_timer(self, when: int, fire: Callable[[], object]) -> _ManualTimer:
        timer = _ManualTimer(self, when, fire)
        with self._changed:
            self._timers[timer] = None
            self._changed.notify_all()
        self._move(0)
        return timer

    def _move(self, duration: int) -> None:
        with self._changed:
            self._now += duration
            due = [timer for timer in self._timers if timer.when <= self._now]
            for timer in due:
                del self._timers[timer]
        for timer in sorted(due, key=lambda timer: timer.when):
            timer.fire()
