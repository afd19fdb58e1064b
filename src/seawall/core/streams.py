"""Guards a generator for its whole iteration, and not only for the call that creates it.

Policies use `wrap_stream` to guard generators and async generators, both called *streams* here. A
policy passes one or more *attempts*. Each is a `Block`, which is a context manager to hold during
the iteration, and a function that opens the stream. A bulkhead passes one attempt, whose block
holds a permit. A retry passes several.

A block may suppress an error to start the next attempt, but not after `on_first_item`, so the
consumer never sees an item twice. If the consumer stops after the first item, the stream has
succeeded.

A context manager is guarded in the same way, as a generator that yields once (see `entered`).
`WATCHES` is empty unless a workflow step is tracking its calls (see `effects.py`). `Steps` are
waits that can run on a thread or in a task (see `waits.py`).
"""

import inspect
from collections.abc import AsyncIterable, Callable, Generator, Iterable
from contextlib import aclosing, closing, nullcontext
from types import AsyncGeneratorType, GeneratorType, TracebackType
from typing import Any, Self, TypeAlias

from seawall.core.effects import WATCHES, note_failure, note_success
from seawall.core.shapes import NO_RESULT, AsyncStream, Fn, Shape
from seawall.core.waits import Steps, block, ready, wait


class Block:
    """A `with` block and an `async with` block, written once as `on_enter` and `on_exit`."""

    __slots__ = ()

    def on_enter(self) -> Steps[None]:
        """Runs when the block is entered. Returns the steps to wait for."""
        return ready(None)

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        """Record how the block ended. The steps return true to suppress the error."""
        return ready(False)

    def on_first_item(self) -> None:
        """Record that the stream in this block is about to yield its first item."""

    def on_exhausted(self, last: Any) -> None:
        """Record that the stream ended. `last` is its return value, last item or `NO_RESULT`."""

    def __enter__(self) -> Self:
        block(self.on_enter())
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        if WATCHES and error is None:
            note_success()
        elif WATCHES and error is not None:
            note_failure(error)
        return block(self.on_exit(error))

    async def __aenter__(self) -> Self:
        await wait(self.on_enter())
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        if WATCHES and error is None:
            note_success()
        elif WATCHES and error is not None:
            note_failure(error)
        return await wait(self.on_exit(error))


class OpeningBlock(Block):
    """A block that runs `call()` on entry, awaits it if needed, and keeps the `result`."""

    __slots__ = ("_call", "result")

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def __enter__(self) -> Self:
        self.result = self._call()
        return self

    async def __aenter__(self) -> Self:
        result = self._call()
        self.result = await result if inspect.isawaitable(result) else result
        return self


# The attempts of one call. Each is a block and the function that opens the stream inside it.
StreamAttempts: TypeAlias = Iterable[tuple[Block, Callable[[], Any]]]


def wrap_stream(shape: Shape, attempts: Callable[..., StreamAttempts]) -> Fn:
    """Return a generator function of `shape` that runs `attempts(*args, **kwargs)` in turn."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        for attempt, open_stream in attempts(*args, **kwargs):
            with attempt, closing(open_stream()) as stream:
                item: Any = NO_RESULT
                try:
                    item = next(stream)
                    attempt.on_first_item()
                    if WATCHES:
                        note_success()
                    while True:
                        try:
                            sent = yield item
                        except GeneratorExit:
                            return None
                        except BaseException as error:
                            item = stream.throw(error)
                        else:
                            item = stream.send(sent)
                except StopIteration as stop:
                    attempt.on_exhausted(item if stop.value is None else stop.value)
                    return stop.value
        return None

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncStream:
        for attempt, open_stream in attempts(*args, **kwargs):
            async with attempt, aclosing(open_stream()) as stream:
                item: Any = NO_RESULT
                try:
                    item = await stream.asend(None)
                    attempt.on_first_item()
                    if WATCHES:
                        note_success()
                    while True:
                        try:
                            sent = yield item
                        except GeneratorExit:
                            return
                        except BaseException as error:
                            item = await stream.athrow(error)
                        else:
                            item = await stream.asend(sent)
                except StopAsyncIteration:
                    attempt.on_exhausted(item)
                    return

    return generator if shape is Shape.GENERATOR else async_generator


def items_of(shape: Shape) -> Fn:
    """Return the function that turns an iterable into a generator of `shape`."""
    return _items if shape is Shape.GENERATOR else _async_items


def entered(shape: Shape) -> Fn:
    """Return the function that turns a context manager into a generator that yields once.

    Any other value, such as the plain result of a fallback, is yielded unchanged.
    """
    return _entered if shape is Shape.GENERATOR else _entered_async


def wraps_manager(fn: Fn) -> bool:
    """Return whether `fn`, a generator function that a link received, wraps a context manager."""
    return getattr(fn, "_seawall_convert", None) in (_entered, _entered_async)


def _items(items: Any) -> Any:
    def generator() -> Generator[Any, Any, Any]:
        return (yield from items)

    return items if type(items) is GeneratorType else generator()


def _async_items(items: Any) -> Any:
    """Return an async generator over `items`, which may be a plain or an async iterable."""

    async def generator() -> AsyncStream:
        if isinstance(items, AsyncIterable):
            try:
                async for item in items:
                    yield item
            except GeneratorExit:  # `yield from` closes its source too.
                if hasattr(items, "aclose"):
                    await items.aclose()
                raise
        else:
            for item in items:
                yield item

    return items if type(items) is AsyncGeneratorType else generator()


def _entered(manager: Any) -> Generator[Any, Any, None]:
    with manager if hasattr(manager, "__enter__") else nullcontext(manager) as value:
        yield value


async def _entered_async(manager: Any) -> AsyncStream:
    async with manager if hasattr(manager, "__aenter__") else nullcontext(manager) as value:
        yield value
