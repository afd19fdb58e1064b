"""The four shapes of callable that can be guarded, and the links that guard them.

A guarded call runs through a chain of links, one for each policy. A link takes the function and
its arguments unpacked only once, `link(fn, args, kwargs)`, and returns what the function's shape
returns: a result, an awaitable, a generator or an async generator.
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

# The ticket of a call whose outcome the gate does not need to hear.
UNTRACKED = object()
# The result of a `with` block or a generator. Result predicates are not asked about it.
NO_RESULT = object()


class UnguardedResult(TypeError):
    """A function returned something whose work its policies cannot guard."""


# The function has run, so the policies around its caller must not repeat it or hide the mistake.
register_error(UnguardedResult, control_flow=True)


class Shape(Enum):
    PLAIN = "function"
    COROUTINE = "coroutine function"
    GENERATOR = "generator"
    ASYNC_GENERATOR = "async generator"


def shape_of(fn: object) -> Shape:
    """Tell the shape of a function, a method, a partial or an object with `__call__`."""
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
    """A function for `contextlib` to wrap, which shows the code that all its wrappers share."""


MANAGER_CODE = contextmanager(_placeholder).__code__
ASYNC_MANAGER_CODE = asynccontextmanager(_placeholder).__code__


def manager_shape_of(fn: object) -> Shape | None:
    """The shape of the generator behind a `@contextmanager` or `@asynccontextmanager` function."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is MANAGER_CODE:
        return Shape.GENERATOR
    return Shape.ASYNC_GENERATOR if code is ASYNC_MANAGER_CODE else None


def name_of(fn: object) -> str:
    """A function's name for a message. A partial's repr would show its arguments."""
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


def invoke(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """The innermost link of a generator."""
    return fn(*args, **kwargs)


def refuse_coroutine(fn: Fn, coroutine: Any) -> NoReturn:
    coroutine.close()
    raise UnguardedResult(
        f"{name_of(fn)} is a plain function that returned a coroutine, whose work would run "
        "unguarded. Declare it with `async def`, or use call_async."
    )
