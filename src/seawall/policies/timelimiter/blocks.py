"""Time limits on a `with` block, and on the whole iteration of an async generator.

`TimeLimiter.guard()` returns a `TimedBlock`. A `TimeLimiter` that decorates an async generator
wraps it in a `TimedStream`. Each use has one `Countdown`, which sets the deadline and, in a task,
cancels the task on timeout. With the setting `inline`, nothing is interrupted, and code can only
read the deadline.
"""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any

from seawall.core import effects
from seawall.core.shapes import AsyncStream
from seawall.policies.timelimiter.base import TimeLimiterBase
from seawall.policies.timelimiter.countdown import Countdown
from seawall.policies.timelimiter.trio_countdown import current_task


class TimedBlock:
    """The context manager that `TimeLimiter.guard()` returns. It can be entered once."""

    def __init__(self, limiter: TimeLimiterBase) -> None:
        self._limiter = limiter
        self._countdown: Countdown | None = None

    def __enter__(self) -> None:
        if not self._limiter.settings.inline:
            raise TypeError(
                f"{self._limiter.title} cannot interrupt a plain block. Use `async with`, pass a "
                "function to call(), or set inline=True to only set the deadline."
            )
        self._begin(None)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._countdown is not None:
            # If this block is inside a workflow step, `effects` records its outcome for that step.
            if error is not None:
                effects.note_failure(error)
            self._limiter.end_countdown(self._countdown, error)
            if error is None:
                effects.note_success()

    async def __aenter__(self) -> None:
        self._begin(current_task())

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def _begin(self, task: Any) -> None:
        if self._countdown is not None:
            raise RuntimeError("a guard() object serves one block; call guard() for each use")
        self._countdown = self._limiter.start_countdown(task)


class TimedStream:
    """Wraps an async generator, so that all of its items share one deadline.

    `is_manager` means that the generator implements an `@asynccontextmanager`. Then only the code
    before its `yield` is timed. The code after it may commit a transaction, so a deadline that
    passed during the caller's block must not cancel it.
    """

    def __init__(self, limiter: TimeLimiterBase, stream: AsyncStream, *, is_manager: bool) -> None:
        self._is_manager = is_manager
        self._limiter = limiter
        self._stream = stream
        self._countdown: Countdown | None = None

    def __aiter__(self) -> "TimedStream":
        return self

    async def __anext__(self) -> Any:
        return await self.asend(None)

    async def asend(self, value: Any) -> Any:
        return await self._step(self._stream.asend, value)

    async def athrow(self, error: BaseException) -> Any:
        return await self._step(self._stream.athrow, error)

    async def aclose(self) -> None:
        if self._countdown is not None:
            self._countdown.deactivate()
        await self._stream.aclose()

    async def _step(self, advance: Callable[[Any], Awaitable[Any]], argument: Any) -> Any:
        """Get the next item under the deadline. The deadline does not apply between items."""
        limiter, countdown = self._limiter, self._countdown
        if countdown is None:
            countdown = self._countdown = limiter.start_countdown(current_task())
        elif self._is_manager:
            return await advance(argument)
        elif countdown.active:
            limiter.resume_countdown(countdown, current_task())
        else:
            raise StopAsyncIteration
        try:
            item = await advance(argument)
        except BaseException as error:
            limiter.end_countdown(
                countdown, None if isinstance(error, StopAsyncIteration) else error
            )
            raise
        if self._is_manager:
            limiter.end_countdown(countdown, None)
        else:
            countdown.suspend(None)
        return item
