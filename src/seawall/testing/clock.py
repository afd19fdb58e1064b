"""A clock that moves only when told to."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from threading import Condition, Lock

from seawall.core.clock import Clock, Timer
from seawall.core.durations import SECOND, DurationLike, to_nanos
from seawall.core.settings import Duration
from seawall.core.waits import release


class _ManualTimer:
    def __init__(self, clock: "ManualClock", when: int, ring: Callable[[], object]) -> None:
        self.clock, self.when, self.ring = clock, when, ring
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        with self.clock._changed:
            self.clock._alarms.pop(self, None)


class ManualClock(Clock):
    """A clock for tests. It starts at 0, and its jitter is repeatable for a given `seed`.

    A policy's sleep moves the clock at once and is appended, in seconds, to `sleeps`. Timeouts
    fire only when `advance` or a sleep reaches them.
    """

    is_manual = True

    def __init__(self, *, seed: int = 0) -> None:
        self.sleeps: list[float] = []
        self._now = 0
        self._alarms: dict[_ManualTimer, None] = {}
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
        return len(self._alarms)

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
        await asyncio.sleep(0)

    def block(self, latch: Lock, until: int | None) -> None:
        alarm = None if until is None else self._set_alarm(until, lambda: release(latch))
        try:
            latch.acquire()
        finally:
            if alarm is not None:
                alarm.cancel()

    def call_at(
        self, loop: asyncio.AbstractEventLoop, when: int, callback: Callable[[], None]
    ) -> Timer:
        def on_loop() -> None:
            if not alarm.cancelled:
                callback()

        def ring() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(on_loop)

        alarm = self._set_alarm(when, ring)
        return alarm

    def _set_alarm(self, when: int, ring: Callable[[], object]) -> _ManualTimer:
        alarm = _ManualTimer(self, when, ring)
        with self._changed:
            self._alarms[alarm] = None
            self._changed.notify_all()
        self._move(0)
        return alarm

    def _move(self, duration: int) -> None:
        with self._changed:
            self._now += duration
            due = [alarm for alarm in self._alarms if alarm.when <= self._now]
            for alarm in due:
                del self._alarms[alarm]
        for alarm in sorted(due, key=lambda alarm: alarm.when):
            alarm.ring()
