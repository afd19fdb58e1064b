"""Basic types for guarding a function: `Shape`, `Link` and a few markers.

Every policy imports them. A function's *shape* is how it delivers its result: it is a plain
function, a coroutine function, a generator or an async generator. Each needs a different wrapper.

A *link* is the function that runs one policy around a call, and calls the link of the next policy
inside it. It is called as `link(fn, args, kwargs)`, so the arguments are unpacked only once. It
returns what a function of that shape returns.

See `gate_hooks.py` for *gate* and *ticket*.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, contextmanager
from enum import Enum
from typing import Any, NoReturn, TypeAlias

from seawall.core.classify import register_error

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Fn: TypeAlias = Callable[..., Any]
Link: TypeAlias = Callable[[Fn, Args, Kwargs], Any]
AsyncStream: TypeAlias = AsyncGenerator[Any, Any]

# The ticket of a call whose outcome the gate does not record.
UNTRACKED = object()
# The result of a `with` block or a generator. Result predicates are not called for it.
NO_RESULT = object()


class UnguardedResult(TypeError):
    """A function returned something whose work its policies cannot guard."""


# The function has run, so the policies around its caller must not repeat it or hide the mistake.
register_error(UnguardedResult, control_flow=True)


class Shape(Enum):
    """How a callable delivers its result. A guard builds one chain for each shape."""

    PLAIN = "function"
    COROUTINE = "coroutine function"
    GENERATOR = "generator"
    ASYNC_GENERATOR = "async generator"

    # Every `call` looks its chain up by shape, and an enum's own hash is written in Python.
    __hash__ = object.__hash__


def shape_of(fn: object) -> Shape:
    """Return the shape of a function, a method, a partial or an object with `__call__`."""
    # A class whose instances are made for one call each declares it, because inspecting is slow.
    if isinstance(declared := getattr(type(fn), "seawall_shape", None), Shape):
        return declared
    if not callable(fn):
        raise TypeError(f"expected a function, not {type(fn).__name__}")
    while isinstance(fn, functools.partial):
        fn = fn.func
    for candidate in (fn,) if inspect.isroutine(fn) else (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(candidate):
            return Shape.COROUTINE
        if inspect.isgeneratorfunction(candidate):
            return Shape.GENERATOR
        if inspect.isasyncgenfunction(candidate):
            return Shape.ASYNC_GENERATOR
    return Shape.PLAIN


def _placeholder() -> Any:
    """Do nothing. `contextlib` wraps this to reveal the code object that its wrappers share."""


MANAGER_CODE = contextmanager(_placeholder).__code__
ASYNC_MANAGER_CODE = asynccontextmanager(_placeholder).__code__


def manager_shape_of(fn: object) -> Shape | None:
    """Return the generator's shape for a `@contextmanager` or `@asynccontextmanager` function."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is MANAGER_CODE:
        return Shape.GENERATOR
    return Shape.ASYNC_GENERATOR if code is ASYNC_MANAGER_CODE else None


def name_of(fn: object) -> str:
    """Return a function's name for a message. The repr of a partial would show its arguments."""
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


def invoke(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """The innermost link of a generator."""
    return fn(*args, **kwargs)


def reject_awaitable(fn: Fn, awaitable: Any, awaited: bool = False) -> NoReturn:
    """Close an awaitable that `fn` returned, and raise `UnguardedResult`.

    `awaited` is true if `fn` is a coroutine function, whose own call was awaited.
    """
    what = "an awaitable"
    if hasattr(awaitable, "close"):
        what = "a coroutine"
        awaitable.close()
    if awaited:
        did, fix = "returned", "Await it inside an `async def` function."
    else:
        did = "is a plain function that returned"
        fix = "Declare it with `async def`, or use call_async."
    message = f"{name_of(fn)} {did} {what}, whose work would run unguarded. {fix}"
    raise UnguardedResult(message) from None
