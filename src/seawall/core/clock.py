"""`Clock`: a policy's source of time and randomness, so that a test can replace both.

Every policy takes a `clock=`, which defaults to `SYSTEM_CLOCK`. It reads the time, sleeps and draws
jitter only through that clock.
"""

import random
import time
from collections.abc import Callable
from threading import TIMEOUT_MAX, Lock
from typing import TYPE_CHECKING, Protocol

from seawall.core.durations import SECOND
from seawall.core.event_loops import async_library

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Timer(Protocol):
    """A callback that has been scheduled."""

    def cancel(self) -> None: ...


class Clock:
    """Real time, in integer nanoseconds. `seawall.testing.ManualClock` replaces it in tests.

    `now()` is monotonic, `wall()` counts from the epoch, and `random()` is from 0 to 1.
    """

    #: Whether a test moves this clock, so that sleeping on it takes no real time.
    is_manual = False

    def __init__(self) -> None:
        # Attributes rather than methods: a read then costs no Python frame.
        self.now: Callable[[], int] = time.monotonic_ns
        self.wall: Callable[[], int] = time.time_ns
        self.random: Callable[[], float] = _jitter.random

    def sleep(self, duration: int) -> None:
        """Block this thread for `duration` nanoseconds."""
        time.sleep(duration / SECOND)

    async def sleep_async(self, duration: int) -> None:
        """Suspend this task for `duration` nanoseconds."""
        await async_library().sleep(max(duration, 0) / SECOND)

    def block(self, latch: Lock, until: int | None) -> None:
        """Block until another thread releases `latch`, or until the time `until`."""
        if until is None:
            latch.acquire()
        else:
            latch.acquire(True, min(max(until - self.now(), 0) / SECOND, TIMEOUT_MAX))

    def call_at(self, loop: "AbstractEventLoop", when: int, callback: Callable[[], None]) -> Timer:
        """Run `callback` on `loop`, which is the running one, at the time `when`."""
        return loop.call_at(loop.time() + (when - self.now()) / SECOND, callback)


# Processes must get different jitter, even after `random.seed` or a fork.
_jitter = random.SystemRandom()

SYSTEM_CLOCK = Clock()
