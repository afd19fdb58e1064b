"""Tells an ordinary result from one whose work has not ended, such as a stream or a future.

Anything that can be used as it is, like a file, a response, a cursor or a session, is ordinary,
even though it can also be iterated, entered or awaited.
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
    FUTURE = "a future"
    AWAITABLE = "an awaitable"
    GENERATOR = "a generator"
    ASYNC_GENERATOR = "an async generator"
    STREAM = "a stream"
    ASYNC_STREAM = "an async stream"
    MANAGER = "a context manager"
    ASYNC_MANAGER = "an async context manager"


_KINDS: dict[type, ResultKind | None] = {}


def kind_of(result: Any) -> ResultKind | None:
    """What sort of unfinished work `result` is, or `None` for an ordinary result."""
    if (kind := kind_of_type(type(result))) is None:
        return None
    if kind is ResultKind.GENERATOR and inspect.isawaitable(result):
        return ResultKind.AWAITABLE
    return None if _is_usable_as_it_is(result, kind) else kind


def kind_of_type(cls: type) -> ResultKind | None:
    """What instances of `cls` can be. With `None`, all of them are ordinary."""
    try:
        return _KINDS[cls]
    except KeyError:
        if len(_KINDS) >= _MAX_TYPES:  # Some programs make classes without end.
            _KINDS.clear()
    kind = _KINDS[cls] = _examine(cls)
    return kind


def _examine(cls: type) -> ResultKind | None:
    if cls is GeneratorType:
        return ResultKind.GENERATOR
    if cls is AsyncGeneratorType:
        return ResultKind.ASYNC_GENERATOR
    # Not `hasattr`, which would also find what a metaclass defines or makes up.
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
    return str(cls.__module__).startswith("grpc.aio.")


def _is_usable_as_it_is(result: Any, kind: ResultKind) -> bool:
    if kind is ResultKind.GENERATOR:
        # One that has been started may expect `send`, which a new one around it would refuse.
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
