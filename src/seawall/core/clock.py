"""The one source of time and randomness."""

import random
import time
from collections.abc import Callable
from threading import TIMEOUT_MAX, Lock
from typing import TYPE_CHECKING, Protocol

from seawall.core.durations import SECOND

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Timer(Protocol):
    """A callback that has been scheduled."""

    def cancel(self) -> None: ...


class Clock:
    """Real time, in integer nanoseconds. `seawall.testing.ManualClock` replaces it in tests."""

    #: Whether a test moves this clock, so that sleeping on it takes no real time.
    is_manual = False

    def __init__(self) -> None:
        # Attributes rather than methods: a read then costs no Python frame.
        self.now: Callable[[], int] = time.monotonic_ns
        self.wall: Callable[[], int] = time.time_ns
        self.random: Callable[[], float] = _jitter.random

    def sleep(self, duration: int) -> None:
        """Block this thread."""
        time.sleep(duration / SECOND)

    async def sleep_async(self, duration: int) -> None:
        """Suspend this task."""
        import asyncio

        await asyncio.sleep(duration / SECOND)

    def block(self, latch: Lock, until: int | None) -> None:
        """Block until another thread releases `latch`, or until the time `until`."""
        if until is None:
            latch.acquire()
        else:
            latch.acquire(True, min(max(until - self.now(), 0) / SECOND, TIMEOUT_MAX))

    def call_at(self, loop: "AbstractEventLoop", when: int, callback: Callable[[], None]) -> Timer:
        """Run `callback` on `loop`, which is the running one, at the time `when`."""
        return loop.call_at(loop.time() + (when - self.now()) / SECOND, callback)


# Workers that call `random.seed`, or that are forked, must still not retry in step.
_jitter = random.SystemRandom()

SYSTEM_CLOCK = Clock()
