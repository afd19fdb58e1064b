"""Guards the work that continues after a call returns a stream, a context manager or a future.

For example, `def events(): return client.stream()` returns at once, and the failures come while the
caller reads. The function's wrapper catches `UnfinishedResult`, which carries the stream and the
permits of the policies that admitted the call (`unfinished.py`). The wrapper then calls `follow`,
and returns the guarded stream that `follow` builds.

A stream or a context manager runs through the policies as a generator does. Its first attempt uses
the object that the function returned, and the permits that the call already holds. A later attempt
calls the function again.

See `guard.py` for *layer*, `shapes.py` for *link*, and `gate_hooks.py` for *gate*.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Protocol

from seawall.core.futures import hold_until_done
from seawall.core.results import ResultKind, is_grpc_aio
from seawall.core.shapes import (
    Args,
    Fn,
    Kwargs,
    Link,
    Shape,
    UnguardedResult,
    name_of,
    reject_awaitable,
)
from seawall.core.stream_proxies import GuardedAsyncStream, GuardedStream
from seawall.core.streams import Block, OpeningBlock, StreamAttempts, entered, items_of, wrap_stream
from seawall.core.unfinished import UnfinishedResult, await_function, call_function, release_all

_SYNC = (ResultKind.GENERATOR, ResultKind.STREAM, ResultKind.MANAGER)
_MANAGERS = (ResultKind.MANAGER, ResultKind.ASYNC_MANAGER)
_PROXIES = {ResultKind.STREAM: GuardedStream, ResultKind.ASYNC_STREAM: GuardedAsyncStream}


class Layer(Protocol):
    """The methods of `Guard` that this module calls."""

    is_gate: bool

    def check_function(self, fn: Fn, shape: Shape) -> None: ...
    def build_link(self, shape: Shape, rest: Sequence[Any]) -> Link: ...
    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Any]
    ) -> tuple[Any, Sequence[Any]]: ...


def follow(
    layers: Sequence[Layer],
    unfinished: UnfinishedResult,
    fn: Fn,
    args: Args,
    kwargs: Kwargs,
    *,
    awaited: bool = False,
) -> Any:
    """Return the guarded form of `unfinished.result`. `awaited` says if the call was awaited."""
    if unfinished.kind is ResultKind.AWAITABLE:
        reject_awaitable(fn, unfinished.discard(), awaited)
    if unfinished.kind is ResultKind.FUTURE:
        return _follow_future(layers, unfinished, fn, awaited)
    return _follow_stream(layers, unfinished, fn, args, kwargs, awaited)


def _follow_future(
    layers: Sequence[Layer], unfinished: UnfinishedResult, fn: Fn, awaited: bool
) -> Any:
    """Keep the permits until the future is done. Raises if a policy needs more than that."""
    future, unfinished.result = unfinished.result, None
    held = hold_until_done(future, unfinished.permits)
    # A coroutine function that returns a future could have awaited it, and chose not to.
    if awaited or all(layer.is_gate for layer in layers):
        return held
    if is_grpc_aio(type(future)):
        future.cancel()  # It has not been sent yet.
    layer = next(each for each in layers if not each.is_gate)
    raise UnguardedResult(
        f"{name_of(fn)} returned a future or a call in progress, which {_describe(layer)} cannot "
        "guard. Wait for it inside the function, with `.result()`, with `await` in an `async def`, "
        "or with `yield from` for a stream. To guard only its start, return it in a tuple."
    ) from None


def _follow_stream(
    layers: Sequence[Layer],
    unfinished: UnfinishedResult,
    fn: Fn,
    args: Args,
    kwargs: Kwargs,
    awaited: bool,
) -> Any:
    """Wrap a returned stream or context manager in the layers that can guard it.

    `around_stream` collects the layers that guard the reading. `around_opening` collects those that
    guard only the call of `fn`, and that run again when a retry reopens the stream.
    """
    kind, permits = unfinished.kind, list(unfinished.permits)
    shape = Shape.GENERATOR if kind in _SYNC else Shape.ASYNC_GENERATOR
    # In these cases the call has probably done no work yet.
    is_lazy = (
        not awaited and kind not in _PROXIES and not _is_generator_expression(unfinished.result)
    )
    # A sync reader has no way to await the function again.
    can_reopen = not (awaited and shape is Shape.GENERATOR)

    around_stream: list[Layer] = []
    around_opening: list[Layer] = []
    rest = layers
    while rest:
        layer = rest[0]
        resumed, rest = layer.stream_layer(unfinished, rest[1:])
        if resumed is None and is_lazy:
            _check_can_guard(layer, fn, shape, unfinished, permits)
            around_stream.append(layer)
        elif resumed is None:
            around_opening.append(layer)
        elif can_reopen or layer.is_gate:
            around_stream.append(resumed)

    result, unfinished.result = unfinished.result, None
    if not around_stream:
        return result
    convert = entered(shape) if kind in _MANAGERS else items_of(shape)
    source = _StreamSource(result, fn, around_opening, convert, awaited)
    stream = functools.wraps(fn)(wrap_stream(shape, source.attempts))
    stream.__dict__["_seawall_convert"] = convert
    link = around_stream[0].build_link(shape, around_stream[1:])
    guarded = wrap_stream(shape, lambda: [(Block(), lambda: link(stream, args, kwargs))])
    if kind in _MANAGERS:
        return as_manager(shape)(guarded)()
    return _PROXIES[kind](guarded(), source, permits) if kind in _PROXIES else guarded()


def _is_generator_expression(result: Any) -> bool:
    """A generator expression usually iterates over data that the call has already fetched."""
    code = getattr(result, "gi_code", None) or getattr(result, "ag_code", None)
    return getattr(code, "co_name", None) == "<genexpr>"


def _check_can_guard(
    layer: Layer, fn: Fn, shape: Shape, unfinished: UnfinishedResult, permits: Any
) -> None:
    """Release the permits and raise `UnguardedResult` if `layer` cannot guard the stream."""
    try:
        layer.check_function(fn, shape)
    except TypeError:
        release_all(permits, GeneratorExit())
        how = "Enter it" if unfinished.kind in _MANAGERS else "Read it"
        raise UnguardedResult(
            f"{name_of(fn)} returned {unfinished.kind.value}, which {_describe(layer)} cannot "
            f"guard. {how} inside the function, or guard the function that uses it."
        ) from None


def _describe(layer: Layer) -> str:
    return getattr(layer, "title", None) or f"a {type(layer).__name__}"


class _StreamSource:
    """Supplies the stream of each attempt: first the returned one, then ones from new calls."""

    def __init__(
        self, first: Any, fn: Fn, layers: Sequence[Layer], convert: Fn, awaited: bool
    ) -> None:
        self.current = first
        self._is_unused = True
        self._fn, self.layers, self._convert, self._awaited = fn, layers, convert, awaited

    def attempts(self, /, *args: Any, **kwargs: Any) -> StreamAttempts:
        if self._is_unused:
            self._is_unused = False
            return [(Block(), lambda: self._convert(self.current))]
        reopen = self._reopen_async if self._awaited else self._reopen
        return [(OpeningBlock(lambda: reopen(args, kwargs)), lambda: self._convert(self.current))]

    def _reopen(self, args: Args, kwargs: Kwargs) -> None:
        try:
            self.current = self._link(Shape.PLAIN, call_function)(self._fn, args, kwargs)
        except UnfinishedResult as unfinished:
            self.current = unfinished.discard()

    async def _reopen_async(self, args: Args, kwargs: Kwargs) -> None:
        try:
            self.current = await self._link(Shape.COROUTINE, await_function)(self._fn, args, kwargs)
        except UnfinishedResult as unfinished:
            self.current = unfinished.discard()

    def _link(self, shape: Shape, innermost: Link) -> Link:
        return self.layers[0].build_link(shape, self.layers[1:]) if self.layers else innermost


def as_manager(shape: Shape) -> Callable[[Fn], Fn]:
    """Return `contextmanager` or `asynccontextmanager`, whichever suits `shape`."""
    return contextmanager if shape is Shape.GENERATOR else asynccontextmanager


def as_generator_function(manager_function: Fn, shape: Shape) -> Fn:
    """Return a generator function that enters the context manager and yields its value once."""
    convert = entered(shape)

    def attempts(*args: Any, **kwargs: Any) -> StreamAttempts:
        return [(Block(), lambda: convert(manager_function(*args, **kwargs)))]

    generator_function = functools.wraps(manager_function)(wrap_stream(shape, attempts))
    generator_function.__dict__["_seawall_convert"] = convert
    return generator_function
