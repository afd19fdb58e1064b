"""An asyncio loop and a clock on which time jumps to whatever is due next."""

import asyncio
import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from seawall.core.clock import Clock, Timer


class _Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function: Callable[..., object], args: Any, context: Context | None) -> None:
        self.function: Callable[..., object] | None = function
        self.args = args
        self.context = context

    def cancel(self) -> None:
        self.function = None


class VirtualLoop:
    """As much of an event loop as tasks, futures and the policies use. It does no I/O.

    asyncio's own loop polls its selector and compares timers in Python at every turn, which would
    be most of a simulation's running time.
    """

    def __init__(self) -> None:
        self.now = 0
        self.steps = 0
        self._ready: deque[_Callback] = deque()
        self._timers: list[tuple[int, int, _Callback]] = []
        # Timers that are due together fire in the order in which they were set.
        self._order = itertools.count()

    def run_until(self, end: int, most_steps: int) -> bool:
        """Run all that is due by the time `end`. Gives false if `steps` passes `most_steps`."""
        ready, timers, steps = self._ready, self._timers, self.steps
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)  # type: ignore[arg-type]
        try:
            while steps <= most_steps:
                if ready:
                    callback = ready.popleft()
                elif timers and timers[0][0] <= end:
                    self.now, _, callback = heapq.heappop(timers)
                else:
                    self.now = end
                    return True
                if (function := callback.function) is not None:
                    steps += 1
                    callback.function = None
                    if callback.context is None:
                        function(*callback.args)
                    else:
                        callback.context.run(function, *callback.args)
            return False
        finally:
            self.steps = steps
            asyncio._set_running_loop(outer)

    def schedule(self, when: int, function: Callable[..., object], *args: Any) -> Timer:
        """Call `function(*args)` at the nanosecond `when`, outside any task's context."""
        callback = _Callback(function, args, None)
        heapq.heappush(self._timers, (max(when, self.now), next(self._order), callback))
        return callback

    def call_soon(
        self, function: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Timer:
        callback = _Callback(function, args, context)
        self._ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)  # type: ignore[arg-type]

    def create_task(self, coroutine: Any) -> "asyncio.Task[Any]":
        return asyncio.Task(coroutine, loop=self)  # type: ignore[arg-type]

    def get_debug(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Hears only of tasks that were unfinished when a run was interrupted."""


def resolve(future: "asyncio.Future[Any]", result: object) -> None:
    """Give `future` its result, unless whoever waited for it has been cancelled."""
    if not future.done():
        future.set_result(result)


class VirtualClock(Clock):
    """The time of a `VirtualLoop`, and jitter that repeats for a given seed."""

    def __init__(self, loop: VirtualLoop, seed: str) -> None:
        self._loop = loop
        self.now = self.wall = lambda: loop.now
        self.random = random.Random(seed).random

    async def sleep_async(self, duration: int) -> None:
        woken = self._loop.create_future()
        self._loop.schedule(self._loop.now + duration, resolve, woken, None)
        await woken

    def call_at(self, loop: object, when: int, callback: Callable[[], None]) -> Timer:
        return self._loop.schedule(when, callback)
