"""Adapters that make Trio look like asyncio's loop and task, as far as seawall uses them.

Timers, hedges and time limiters are written for asyncio's interface. Under Trio,
`core/event_loops.py` gives them a `TrioLoop` or a `TrioTask` instead. This module is imported only
under Trio.
"""

from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from functools import partial
from typing import Any

import trio

from seawall.core.completion import Completion


class TrioLoop:
    """The running Trio scheduler. Only `call_soon_threadsafe` may be called from elsewhere."""

    def __init__(self) -> None:
        self.call_soon_threadsafe = trio.lowlevel.current_trio_token().run_sync_soon

    def time(self) -> float:
        return trio.current_time()

    def call_at(self, when: float, callback: Callable[[], object]) -> trio.CancelScope:
        """Call `callback` at the time `when`, unless the result is cancelled first."""
        scope = trio.CancelScope()

        async def timer() -> None:
            with scope:
                await trio.sleep_until(when)
                if not scope.cancel_called:
                    callback()

        trio.lowlevel.spawn_system_task(timer, name="seawall-timer")
        return scope

    def call_later(self, seconds: float, callback: Callable[..., object], *args: object) -> None:
        self.call_at(self.time() + seconds, partial(callback, *args))


class TrioTask(Completion):
    """A coroutine that runs by itself, in no nursery, so that it can outlive its caller.

    Trio cancels it when the program's main task ends.
    """

    def __init__(self, coroutine: Awaitable[Any], context: Context) -> None:
        super().__init__()
        self._scope, self._ended = trio.CancelScope(), trio.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        self._has_outcome = False
        trio.lowlevel.spawn_system_task(self._run, coroutine, name="seawall-task", context=context)

    async def _run(self, coroutine: Awaitable[Any]) -> None:
        """The task's body: await `coroutine`, keep its outcome, and run the callbacks."""
        try:
            with self._scope:
                try:
                    self._result = await coroutine
                except BaseException as error:
                    # Any other error that leaves a system task would end the whole program.
                    if is_cancelled(error):
                        raise
                    self._error = error
                self._has_outcome = True
        finally:
            self._ended.set()
            self.mark_done()

    def cancel(self) -> bool:
        self._scope.cancel()
        return not self.done()

    def cancelled(self) -> bool:
        return self.done() and not self._has_outcome

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Any:
        if not self._has_outcome:
            raise RuntimeError("the task was cancelled, or has not ended")
        if self._error is not None:
            raise self._error
        return self._result

    def get_loop(self) -> TrioLoop:
        return TrioLoop()

    def __await__(self) -> Generator[Any, None, Any]:
        """Return the result. As in asyncio, cancelling the caller cancels the task."""
        return self._join().__await__()

    async def _join(self) -> Any:
        try:
            await self._ended.wait()
        except trio.Cancelled:
            self.cancel()
            with trio.CancelScope(shield=True):
                await self._ended.wait()
            raise
        return self.result()


def is_cancelled(error: BaseException | None) -> bool:
    """Return whether `error` is `trio.Cancelled`, or a nursery's group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancelled, error.exceptions))
    return isinstance(error, trio.Cancelled)
