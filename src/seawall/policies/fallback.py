"""`Fallback`: calls a function of the user's to supply the result when a call fails.

Users usually get one by passing `fallback=` to a pipeline. The user's function is called the
*handler*. Its signature is checked when a function is decorated, and not first in an outage.

See `core/shapes.py` for *link* and `Shape`, and `core/streams.py` for `Block`.
"""

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any, TypeAlias

from seawall.core import classify
from seawall.core.effects import note_hidden_error
from seawall.core.guard import Guard, chain
from seawall.core.log import Throttle, fields, log_failure
from seawall.core.matchers import TRANSIENT
from seawall.core.shapes import (
    Args,
    Fn,
    Kwargs,
    Link,
    Shape,
    name_of,
    reject_awaitable,
    shape_of,
)
from seawall.core.streams import Block, OpeningBlock, StreamAttempts, items_of, wrap_stream
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Steps, ready

FallbackLike: TypeAlias = Callable[..., Any] | Mapping[Any, Callable[..., Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# Arguments for `Parameter.replace`, so that an error message shows only the parameter's name.
_BARE: dict[str, Any] = {"annotation": Parameter.empty, "default": Parameter.empty}
_ERROR_NAMES = {"e", "ex", "exc", "err", "error", "exception", "throwable"}
_LOG_THROTTLE = Throttle(per_minute=1)


class Fallback(Guard):
    """Returns `handler(error, *args, **kwargs)` when a call fails.

    `fallback` is one handler, or a mapping from exception classes to handlers. With a mapping, the
    handler of the error's nearest base class is used. An error that matches no class is raised. So
    is an exception that a framework uses for control flow, such as Celery's `Retry`. The key
    `seawall.TRANSIENT` matches every transient error, and comes just before `Exception`.
    """

    __slots__ = ("_handlers", "chain_refs")

    def __init__(self, fallback: FallbackLike) -> None:
        self.chain_refs = {}
        self._handlers: dict[Any, Fn]
        self._handlers = dict(fallback) if isinstance(fallback, Mapping) else {Exception: fallback}
        for caught, handler in self._handlers.items():
            is_class = isinstance(caught, type) and issubclass(caught, Exception)
            if not is_class and caught is not TRANSIENT:
                raise TypeError(
                    "a fallback's keys are subclasses of Exception, or seawall.TRANSIENT, "
                    f"not {caught!r}"
                )
            if not callable(handler):
                raise TypeError(f"a fallback is a function, not a {type(handler).__name__}")

    def _handler_for(self, error: Exception, fn: Fn) -> "partial[Any] | None":
        """Return the function of `(args, kwargs)` that handles `error`, or `None` to raise it."""
        caught, to_handle = self._nearest_class(error), error
        if isinstance(error, ExceptionGroup) and caught in (None, Exception):
            leaves: Any = list(classify.leaves(error))
            classes = [self._nearest_class(leaf) for leaf in leaves]
            if None in classes:
                return None
            if Exception not in classes:
                caught, to_handle = classes[0], leaves[0]
        if caught is None:
            return None
        # A built-in class such as `Exception` never catches control flow. To catch that, the user
        # must name the framework's own class.
        if caught.__module__ == "builtins" and classify.is_control_flow(error):
            return None
        if caught is Exception and not all(map(_is_expected, classify.leaves(error))):
            message = "a fallback answered for %s, which failed with an error that is not transient"
            log_failure(
                error,
                message,
                name_of(fn),
                level=logging.WARNING,
                throttle=_LOG_THROTTLE,
                extra=fields(function=name_of(fn)),
            )
        note_hidden_error(error)
        return partial(_call_handler, self._handlers[caught], to_handle, fn)

    def _nearest_class(self, error: BaseException) -> Any:
        """Return the key of the handler for `error`: a class, `TRANSIENT` or `None`."""
        nearest = next((cls for cls in type(error).__mro__ if cls in self._handlers), None)
        if nearest in (None, Exception) and TRANSIENT in self._handlers:
            return TRANSIENT if classify.is_transient(error) else nearest
        return nearest

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Guard]
    ) -> tuple[Guard | None, Sequence[Guard]]:
        return self, rest

    def check_function(self, fn: Fn, shape: Shape) -> None:
        for handler in self._handlers.values():
            is_async = shape_of(handler) in (Shape.COROUTINE, Shape.ASYNC_GENERATOR)
            if is_async and shape in (Shape.PLAIN, Shape.GENERATOR):
                raise TypeError(
                    f"the fallback {name_of(handler)} is async, so the {shape.value} "
                    f"{name_of(fn)} cannot wait for it"
                )
            _check_signature(handler, fn)

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        """Return the link that makes the call, and calls a handler if it fails."""
        inner = chain(rest, shape)

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            try:
                return inner(fn, args, kwargs)
            except Exception as error:
                if (handle := self._handler_for(error, fn)) is None:
                    raise
                try:
                    result = handle(args, kwargs)
                    if inspect.iscoroutine(result):
                        reject_awaitable(handle.args[0], result)
                    return result
                finally:
                    del handle  # It holds the error, whose traceback holds this frame.

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            try:
                return await inner(fn, args, kwargs)
            except Exception as error:
                if (handle := self._handler_for(error, fn)) is None:
                    raise
                try:
                    result = handle(args, kwargs)
                    return await result if inspect.isawaitable(result) else result
                finally:
                    del handle

        def attempts(fn: Fn, args: Args, kwargs: Kwargs) -> StreamAttempts:
            # For a generator or a context manager: first the call, then the handler if it failed.
            first = _FirstAttempt(self, fn)
            yield first, partial(inner, fn, args, kwargs)
            if first.handle is not None:
                # The wrapper of a context manager says how to convert the handler's result.
                convert = getattr(fn, "_seawall_convert", None) or items_of(shape)
                opening = OpeningBlock(partial(first.handle, args, kwargs))
                yield opening, lambda: convert(opening.result)

        if shape is Shape.PLAIN:
            return link
        return async_link if shape is Shape.COROUTINE else wrap_stream(shape, attempts)


class _FirstAttempt(Block):
    """Switches a failed stream to the fallback, unless the consumer already has an item."""

    def __init__(self, fallback: Fallback, fn: Fn) -> None:
        self._fallback: Fallback | None = fallback
        self._fn = fn
        self.handle: Fn | None = None

    def on_first_item(self) -> None:
        self._fallback = None

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        if self._fallback is not None and isinstance(error, Exception):
            self.handle = self._fallback._handler_for(error, self._fn)
        return ready(self.handle is not None)


def _call_handler(handler: Fn, error: Exception, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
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


def _is_expected(error: BaseException) -> bool:
    """Whether `error` is transient or a rejection. Any other error may be a bug, and is logged."""
    return classify.is_transient(error) or classify.is_rejection(error)


def _check_signature(handler: Fn, fn: Fn) -> None:
    """Raise `TypeError` if `handler` cannot take the error and the arguments of `fn`.

    Otherwise the mistake would show only during an outage, when the fallback first runs.
    """
    try:
        handler_signature, given = inspect.signature(handler), inspect.signature(fn)
    except ValueError:  # Many built-ins do not publish one.
        return
    parameters = list(given.parameters.values())
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    keywords = {each.name: None for each in parameters if each.kind is Parameter.KEYWORD_ONLY}
    variadic = {each.kind for each in parameters}.intersection(_VARIADIC)
    expected = ", ".join(["error", *(str(each.replace(**_BARE)) for each in parameters)])
    if variadic and not positional and not keywords:
        # `fn` takes only (*args, **kwargs), so its real arguments are unknown.
        bind, variadic = handler_signature.bind_partial, set()
    else:
        bind = handler_signature.bind
    try:
        bind(None, *positional, **keywords)
        if not variadic <= {each.kind for each in handler_signature.parameters.values()}:
            raise TypeError
    except TypeError:
        raise TypeError(
            f"the fallback {name_of(handler)} must take the error and then the arguments of "
            f"{name_of(fn)}: ({expected})"
        ) from None
    own = [each for each in handler_signature.parameters.values() if each.kind in _POSITIONAL]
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
