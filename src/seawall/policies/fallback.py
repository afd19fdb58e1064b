"""The fallback: an answer for when the call fails."""

import inspect
import re
from collections.abc import AsyncIterable, Callable, Generator, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any, TypeAlias

from seawall.core.guard import Guard, chain
from seawall.core.shapes import (
    Args,
    AsyncStream,
    Fn,
    Kwargs,
    Link,
    Shape,
    invoke,
    name_of,
    refuse_coroutine,
    shape_of,
)
from seawall.core.streams import Block, Tries, relay
from seawall.core.waiting import Steps, ready

FallbackLike: TypeAlias = Callable[..., Any] | Mapping[Any, Callable[..., Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_SPREADS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_BARE: dict[str, Any] = {"annotation": Parameter.empty, "default": Parameter.empty}
_ERROR_NAMES = {"e", "ex", "exc", "err", "error", "exception", "throwable"}


class Fallback(Guard):
    """Answers a failed call with `handler(error, *args, **kwargs)`.

    Given a mapping from exception classes to handlers, it picks the class nearest to the error's
    and lets other errors through.
    """

    __slots__ = ("_handlers", "_routes")

    def __init__(self, fallback: FallbackLike) -> None:
        self._routes = {}
        self._handlers: dict[type, Fn]
        self._handlers = dict(fallback) if isinstance(fallback, Mapping) else {Exception: fallback}
        for caught, handler in self._handlers.items():
            if not (isinstance(caught, type) and issubclass(caught, Exception)):
                raise TypeError(f"a fallback's keys are subclasses of Exception, not {caught!r}")
            if not callable(handler):
                raise TypeError(f"a fallback is a function, not a {type(handler).__name__}")

    def _handler_for(self, error: Exception) -> Fn | None:
        handlers = self._handlers
        return next((handlers[cls] for cls in type(error).__mro__ if cls in handlers), None)

    def _accept(self, fn: Fn, shape: Shape) -> None:
        for handler in self._handlers.values():
            is_async = shape_of(handler) in (Shape.COROUTINE, Shape.ASYNC_GENERATOR)
            if is_async and shape in (Shape.PLAIN, Shape.GENERATOR):
                raise TypeError(
                    f"the fallback {name_of(handler)} is async, so the {shape.value} "
                    f"{name_of(fn)} cannot wait for it"
                )
            _check_signature(handler, fn)

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape) or invoke

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            try:
                return inner(fn, args, kwargs)
            except Exception as error:
                if (handler := self._handler_for(error)) is None:
                    raise
                answer = _answer(handler, error, fn, args, kwargs)
                return refuse_coroutine(handler, answer) if inspect.iscoroutine(answer) else answer

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            try:
                return await inner(fn, args, kwargs)
            except Exception as error:
                if (handler := self._handler_for(error)) is None:
                    raise
                return await _resolved(_answer(handler, error, fn, args, kwargs))

        def tries(fn: Fn, args: Args, kwargs: Kwargs) -> Tries:
            first = _FirstTry(self)
            yield first, partial(inner, fn, args, kwargs)
            if first.answer is not None:
                items = _items if shape is Shape.GENERATOR else _async_items
                yield Block(), partial(items, partial(first.answer, fn, args, kwargs))

        if shape is Shape.PLAIN:
            return link
        return async_link if shape is Shape.COROUTINE else relay(shape, tries)


class _FirstTry(Block):
    """Hands a stream over to the fallback, unless the consumer already has some of its items."""

    def __init__(self, fallback: Fallback) -> None:
        self._fallback: Fallback | None = fallback
        self.answer: Fn | None = None

    def _started(self) -> None:
        self._fallback = None

    def _close(self, error: BaseException | None) -> Steps[bool]:
        if self._fallback is not None and isinstance(error, Exception):
            handler = self._fallback._handler_for(error)
            self.answer = handler and partial(_answer, handler, error)
        return ready(self.answer is not None)


def _answer(handler: Fn, error: Exception, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """Call `handler`, which need not repeat the names and defaults of `fn`'s parameters."""
    try:
        return handler(error, *args, **kwargs)
    except TypeError as mismatch:
        # A traceback of one frame means that the handler never began.
        if mismatch.__traceback__ is None or mismatch.__traceback__.tb_next is not None:
            raise
    given = inspect.signature(fn).bind(*args, **kwargs)
    given.apply_defaults()
    return handler(error, *given.args, **given.kwargs)


async def _resolved(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


def _items(answer: Fn) -> Generator[Any, Any, Any]:
    return (yield from answer())


async def _async_items(answer: Fn) -> AsyncStream:
    items = await _resolved(answer())
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def _check_signature(handler: Fn, fn: Fn) -> None:
    """A mismatch would otherwise show only during an outage, when the fallback first runs."""
    try:
        taken, given = inspect.signature(handler), inspect.signature(fn)
    except ValueError:  # Many built-ins do not publish one.
        return
    parameters = list(given.parameters.values())
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    keywords = {each.name: None for each in parameters if each.kind is Parameter.KEYWORD_ONLY}
    spreads = {each.kind for each in parameters}.intersection(_SPREADS)
    expected = ", ".join(["error", *(str(each.replace(**_BARE)) for each in parameters)])
    if spreads and not positional and not keywords:
        # A wrapper's (*args, **kwargs) says nothing about the arguments that will come.
        bind, spreads = taken.bind_partial, set()
    else:
        bind = taken.bind
    try:
        bind(None, *positional, **keywords)
        if not spreads <= {each.kind for each in taken.parameters.values()}:
            raise TypeError
    except TypeError:
        raise TypeError(
            f"the fallback {name_of(handler)} must take the error and then the arguments of "
            f"{name_of(fn)}: ({expected})"
        ) from None
    own = [each for each in taken.parameters.values() if each.kind in _POSITIONAL]
    if any(map(_is_error, own[1:])) and not any(map(_is_error, [own[0], *positional])):
        raise TypeError(
            f"the fallback {name_of(handler)} takes the error last, as in Java, but it comes "
            f"first: ({expected})"
        )


def _is_error(parameter: Parameter) -> bool:
    annotation = parameter.annotation
    if isinstance(annotation, type) and issubclass(annotation, BaseException):
        return True
    if isinstance(annotation, str) and re.search(r"(Error|Exception)$", annotation):
        return True
    return parameter.name.strip("_") in _ERROR_NAMES
