"""Detects a result whose work has not ended, such as a stream or a future.

`unfinished.py` calls `kind_of` on what a guarded function returns. If the work continues, the
policies must guard the rest of it. A *stream* is an iterator object whose only public method is
`close` or `aclose`.

An object that is ready for use, like a file, a response, a cursor or a session, is an ordinary
result. That is so even if it can also be iterated, entered or awaited.
"""

import contextlib
import inspect
from collections.abc import Coroutine
from enum import Enum
from opcode import opmap
from types import AsyncGeneratorType, GeneratorType
from typing import Any

_MAX_TYPES = 1024


class ResultKind(Enum):
    """The kinds of unfinished work. Each value is the wording for error messages."""

    FUTURE = "a future"
    AWAITABLE = "an awaitable"
    GENERATOR = "a generator"
    ASYNC_GENERATOR = "an async generator"
    STREAM = "a stream"
    ASYNC_STREAM = "an async stream"
    MANAGER = "a context manager"
    ASYNC_MANAGER = "an async context manager"


_KIND_CACHE: dict[type, ResultKind | None] = {}


def kind_of(result: Any) -> ResultKind | None:
    """Return the kind of unfinished work that `result` is, or `None` for an ordinary result."""
    if (kind := kind_of_type(type(result))) is None:
        return None
    if kind is ResultKind.GENERATOR and inspect.isawaitable(result):
        return ResultKind.AWAITABLE
    return None if _is_ready_for_use(result, kind) else kind


def kind_of_type(cls: type) -> ResultKind | None:
    """Return the kind that instances of `cls` can have, or `None` if all are ordinary."""
    try:
        return _KIND_CACHE[cls]
    except KeyError:
        if len(_KIND_CACHE) >= _MAX_TYPES:  # Some programs keep creating classes.
            _KIND_CACHE.clear()
    kind = _KIND_CACHE[cls] = _detect_kind(cls)
    return kind


def _detect_kind(cls: type) -> ResultKind | None:
    """Decide from the methods of `cls` which kind of unfinished work it is, if any."""
    if cls is GeneratorType:
        return ResultKind.GENERATOR
    if cls is AsyncGeneratorType:
        return ResultKind.ASYNC_GENERATOR
    # Not `hasattr`, which would also find what a metaclass defines or generates.
    members = {k: v for base in reversed(cls.__mro__) for k, v in vars(base).items()}
    public = {
        name
        for name, member in members.items()
        if not name.startswith("_") and type(member) not in (staticmethod, classmethod)
    }
    if {"add_done_callback", "cancelled"} <= public and (
        {"result", "exception"} <= public or is_grpc_aio(cls)
    ):
        return ResultKind.FUTURE
    if "__await__" in members:
        # Async clients, pools and connections can be awaited too, but need not be.
        is_resource = public & {"close", "aclose"} and not issubclass(cls, Coroutine)
        return None if is_resource else ResultKind.AWAITABLE
    if public - {"close", "aclose"} or members.keys() & {"__len__", "__getitem__"}:
        return None
    # Iterators written in C, such as those of lists, are left alone.
    if inspect.isfunction(members.get("__anext__")) and "__aiter__" in members:
        return ResultKind.ASYNC_STREAM
    if inspect.isfunction(members.get("__next__")) and "__iter__" in members:
        return ResultKind.STREAM
    if public or members.keys() & {"__iter__", "__aiter__"}:
        return None
    enters, enters_async = (inspect.isfunction(members.get(n)) for n in ("__enter__", "__aenter__"))
    if enters == enters_async:
        return None
    return ResultKind.MANAGER if enters else ResultKind.ASYNC_MANAGER


def is_grpc_aio(cls: type) -> bool:
    """Return whether `cls` belongs to gRPC's asyncio API, or implements a part of it."""
    return any(str(base.__module__).startswith("grpc.aio.") for base in cls.__mro__)


def _is_ready_for_use(result: Any, kind: ResultKind) -> bool:
    """Whether this object is an ordinary result, although its class suggests otherwise."""
    if kind is ResultKind.GENERATOR:
        # A started generator may expect `send`, which a new generator around it would reject.
        return inspect.getgeneratorstate(result) != inspect.GEN_CREATED
    if kind is ResultKind.ASYNC_GENERATOR:
        frame = result.ag_frame
        if frame is None or hasattr(result, "ag_suspended"):  # Python 3.11 lacks the attribute.
            return frame is None or result.ag_suspended
        return bool(frame.f_code.co_code[frame.f_lasti] == opmap["YIELD_VALUE"])
    if kind in (ResultKind.MANAGER, ResultKind.ASYNC_MANAGER):
        if isinstance(result, contextlib._GeneratorContextManagerBase):
            return False
        return any(not name.startswith("_") for name in getattr(result, "__dict__", ()))
    return False
