"""Guards a generator for its whole iteration.

A policy describes a stream as one or more tries, each a `with` block around the iteration. A block
may swallow an error to ask for the next try, but not after `_started()`: items that the consumer
has seen are never produced again.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import aclosing, closing
from types import TracebackType
from typing import Any, Self, TypeAlias

from seawall.core.shapes import AsyncStream, Fn, Shape
from seawall.core.waiting import Steps, block, ready, wait


class Block:
    """A `with` block and an `async with` block, written once as `_open` and `_close`."""

    __slots__ = ()

    def _open(self) -> Steps[None]:
        return ready(None)

    def _close(self, error: BaseException | None) -> Steps[bool]:
        """Learn how the block ended. Give true to swallow the error."""
        return ready(False)

    def _started(self) -> None:
        """The stream inside this block is about to hand over its first item."""

    def __enter__(self) -> Self:
        block(self._open())
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return block(self._close(error))

    async def __aenter__(self) -> Self:
        await wait(self._open())
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await wait(self._close(error))


# The tries of one call: each is a block and the function that opens the stream inside it.
Tries: TypeAlias = Iterable[tuple[Block, Callable[[], Any]]]


def relay(shape: Shape, tries: Callable[..., Tries]) -> Fn:
    """A generator function of `shape` that passes on the stream of `tries(*args, **kwargs)`."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        for attempt, open_stream in tries(*args, **kwargs):
            with attempt, closing(open_stream()) as stream:
                try:
                    item = next(stream)
                    attempt._started()
                    while True:
                        try:
                            sent = yield item
                        except GeneratorExit:
                            raise
                        except BaseException as error:
                            item = stream.throw(error)
                        else:
                            item = stream.send(sent)
                except StopIteration as stop:
                    return stop.value
        return None

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncStream:
        for attempt, open_stream in tries(*args, **kwargs):
            async with attempt, aclosing(open_stream()) as stream:
                try:
                    item = await stream.asend(None)
                    attempt._started()
                    while True:
                        try:
                            sent = yield item
                        except GeneratorExit:
                            raise
                        except BaseException as error:
                            item = await stream.athrow(error)
                        else:
                            item = await stream.asend(sent)
                except StopAsyncIteration:
                    return

    return generator if shape is Shape.GENERATOR else async_generator
