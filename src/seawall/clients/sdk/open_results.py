"""Keeps a call's permits until the work behind its result has ended.

An *open result* is one that is returned while work goes on, such as a download or a gRPC future.
The policies already keep their permits for a stream, so an attempt wraps the result in
`OpenResult`, which looks like a stream with one item.

The adapter calls `Hold.start`, which reads that item, so the call is no longer retried. When the
work ends, it calls `Hold.end`. That ends the stream, and the policies record the outcome.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self


class _OneItem:
    """A stream of one item. `discard()` closes `result` if the caller will never get it."""

    def __init__(self, result: Any, discard: Callable[[], Any]) -> None:
        # Emptied when the caller takes the result, which refers to this object through its `Hold`.
        # A reference cycle would keep the permits of a dropped result until the collector runs.
        self._untaken = [(result, discard)]
        self._errors: list[BaseException] = []

    def _next(self, stop: type[Exception]) -> None:
        if not self._untaken:
            raise self._errors.pop() if self._errors else stop


class OpenResult(_OneItem):
    """The open result of a client that blocks."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> None:
        self._next(StopIteration)

    def close(self) -> None:
        for _, discard in self._untaken:
            discard()


class AsyncOpenResult(_OneItem):
    """The open result of an asyncio client."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> None:
        self._next(StopAsyncIteration)

    async def aclose(self) -> None:
        for _, discard in self._untaken:
            await discard()


class Hold:
    """The permits of an open result. They are also released when this object is dropped.

    `guarded` is what the policies have returned for an `OpenResult`. Only the first report of its
    end counts. `error` is the failure, or `None` for a success.
    """

    __slots__ = ("_guarded",)

    def __init__(self, guarded: Any) -> None:
        # A list, because only one of two threads can pop its item.
        self._guarded = [guarded]

    def start(self) -> Any:
        """Return the result of a client that blocks."""
        next(guarded := self._guarded[0])
        return guarded._untaken.pop()[0]

    async def start_async(self) -> Any:
        """Return the result of an asyncio client."""
        await anext(guarded := self._guarded[0])
        return guarded._untaken.pop()[0]

    def end(self, error: BaseException | None = None) -> None:
        """Report how the result of a client that blocks has ended."""
        # The error comes back out of the policies, but the caller gets it from the result itself.
        with suppress(Exception):
            next(self._take(error), None)

    async def end_async(self, error: BaseException | None = None) -> None:
        """Report how the result of an asyncio client has ended."""
        with suppress(Exception):
            await anext(self._take(error), None)

    def _take(self, error: BaseException | None) -> Any:
        guarded = self._guarded.pop()
        if error is not None:
            guarded._errors.append(error)
        return guarded
