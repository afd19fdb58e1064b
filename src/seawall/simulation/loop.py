"""A virtual event loop and clock. Time jumps to the next timer, so nothing really waits.

`runner.py` runs each simulation on a `VirtualLoop`, and gives the policies its `VirtualClock`.
Minutes of traffic then take seconds, and the same seed gives the same result.

Times are in nanoseconds from the start of the run.
"""

import asyncio
import itertools
import random
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from heapq import heappop, heappush
from typing import Any

from seawall.core.clock import Clock, Timer
from seawall.core.shapes import Args, Fn


class VirtualLoop:
    """The part of an asyncio event loop that tasks, futures and policies use. It does no I/O.

    asyncio's own loop polls its selector and compares timers in Python at every iteration. That
    would be most of a simulation's running time.
    """

    # Every future calls this. `bool()` is false, and costs no Python frame.
    get_debug = bool

    def __init__(self) -> None:
        self.now = 0
        self.steps = 0
        self._ready: deque[tuple[Context, Fn, Args]] = deque()
        self._timers: list[tuple[int, int, Fn, Args]] = []
        # Timers that are due together fire in the order in which they were set.
        self._order = itertools.count()
        # Like `get_debug`, these cost no Python frame.
        self.create_future: Fn = partial(asyncio.Future, loop=self)  # type: ignore[arg-type]
        self.create_task: Fn = partial(asyncio.Task, loop=self)  # type: ignore[arg-type]

    def run_until(self, end: int, max_steps: int) -> bool:
        """Run everything that is due by the time `end`. Returns false after `max_steps` steps."""
        ready, timers, steps = self._ready, self._timers, self.steps
        asyncio._set_running_loop(self)  # type: ignore[arg-type]
        try:
            while steps <= max_steps:
                if ready:
                    context, function, args = ready.popleft()
                    context.run(function, *args)
                elif timers and timers[0][0] <= end:
                    self.now, _, function, args = heappop(timers)
                    function(*args)
                else:
                    self.now = end
                    return True
                steps += 1
            return False
        finally:
            self.steps = steps
            asyncio._set_running_loop(None)

    def schedule(self, when: int, function: Fn, *args: Any) -> None:
        """Call `function(*args)` at the nanosecond `when`, which is not past, outside any task."""
        heappush(self._timers, (when, next(self._order), function, args))

    def call_soon(self, function: Fn, *args: Any, context: Context) -> None:
        self._ready.append((context, function, args))

    def call_soon_threadsafe(self, function: Fn, *args: Any) -> None:
        self.schedule(self.now, function, *args)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Ignore the report, which is about a task that an interrupted run left unfinished."""


def resolve(future: "asyncio.Future[Any]", result: object) -> None:
    """Give `future` its result, unless whoever waited for it has been cancelled."""
    if not future.done():
        future.set_result(result)


class _VirtualTimer(list[Callable[[], None]]):
    """Holds its callback until it fires or is cancelled."""

    __slots__ = ()

    cancel = list.clear

    def fire(self) -> None:
        if self:
            self.pop()()


class VirtualClock(Clock):
    """The time of a `VirtualLoop`, and jitter that repeats for a given seed."""

    def __init__(self, loop: VirtualLoop, seed: str) -> None:
        self._loop = loop
        self.now = self.wall = partial(getattr, loop, "now")
        self.random = random.Random(seed).random

    async def sleep_async(self, duration: int) -> None:
        loop = self._loop
        woken = loop.create_future()
        loop.schedule(loop.now + max(duration, 0), resolve, woken, None)
        await woken

    def call_at(self, loop: object, when: int, callback: Callable[[], None]) -> Timer:
        timer = _VirtualTimer((callback,))
        self._loop.schedule(max(when, self._loop.now), _VirtualTimer.fire, timer)
        return timer
