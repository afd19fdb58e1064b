"""Finds the arguments that make it unsafe to run a call twice.

A *stream* here is a file or an iterator. A second attempt that received a half-read file would send
only the rest of it, and report success.

`Retry` records the `positions` of the streams before the first attempt. After a failure it asks
`was_used`, and gives up if a stream has moved. `Hedge`, which runs two attempts at once, asks
`has_exclusive_argument`.
"""

import dataclasses
import functools
import gc
import inspect
import io
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import AsyncGeneratorType, CodeType, FunctionType, GeneratorType
from typing import Any, TypeAlias

from seawall.core.introspection import SCALAR_TYPES, class_names
from seawall.core.shapes import Args, Fn, Kwargs

# How many values are inspected before a call, which must be fast, and after a failure.
MAX_VALUES_BEFORE, MAX_VALUES_AFTER = 32, 100_000

# The position of each stream by its id, or `None` if the position is unknown.
Positions: TypeAlias = dict[int, object]

_STANDARD_MODULES = ("builtins", "itertools", "collections", "_collections", "_csv")
_ENDLESS = (itertools.count, itertools.cycle)
# Classes that only hold data, which may be a request's body.
_NAMESPACES = frozenset(
    {
        "aiohttp.FormData",
        "httpx.IteratorByteStream",
        "httpx.Request",
        "httpx2.IteratorByteStream",
        "httpx2.Request",
        "pydantic.BaseModel",
        "requests.PreparedRequest",
        "requests.Request",
        "types.SimpleNamespace",
        "urllib.Request",
    }
)


class _ArgumentKind(Enum):
    """How `_streams` treats a value: it searches inside it, yields it, or ignores it (`OTHER`).

    A `RECORD` is a dataclass, a `NAMESPACE` is another plain holder of data, and a `PROXY` may wrap
    a file.
    """

    OTHER, SEQUENCE, MAPPING, RECORD, NAMESPACE, PROXY, FILE, ITERATOR = range(8)


def positions(fn: Fn, args: Args, kwargs: Kwargs) -> Positions:
    """Return the position of each stream among the arguments, before the first attempt."""
    return {id(each): _position(each) for each in _streams(fn, args, kwargs, MAX_VALUES_BEFORE)}


def streams_in(fn: Fn, args: Args, kwargs: Kwargs) -> list[Any]:
    """Return the streams among the arguments, also inside lists, dicts and dataclasses."""
    return list(_streams(fn, args, kwargs, MAX_VALUES_AFTER))


def has_exclusive_argument(fn: Fn, args: Args, kwargs: Kwargs) -> bool:
    """Whether an argument is a stream, session or cursor, which two attempts cannot use at once."""
    return bool(streams_in(fn, args, kwargs)) or any(
        hasattr(type(value), "rollback") or hasattr(type(value), "fetchone")
        for value in (*args, *kwargs.values())
    )


def was_used(stream: Any, before: Positions) -> bool:
    """Whether the position of `stream` has changed. True if the position cannot be read."""
    now = _position(stream)
    return now is None or now != before.get(id(stream), 0)


def _streams(fn: Fn, args: Args, kwargs: Kwargs, limit: int) -> Iterator[Any]:
    """Yield the streams in a call's arguments. About `limit` values are inspected at most."""
    values = [*args, *kwargs.values(), *_files_of_lambda(fn)]
    if SCALAR_TYPES.issuperset(map(type, values)) and not isinstance(fn, functools.partial):
        return
    # A method of a reader or a paginator manages its own position, so `self` is skipped.
    if args and _kind_of(type(args[0])) is not _ArgumentKind.OTHER and _is_unbound_method(fn):  # type: ignore[arg-type]
        del values[0]
    while isinstance(fn, functools.partial):
        values += [*fn.args, *fn.keywords.values()]
        fn = fn.func
    for value in values:
        space_left = max(limit - len(values), 0)
        try:
            kind = _kind_of(type(value))  # type: ignore[arg-type]
            if kind is _ArgumentKind.OTHER:
                continue
            if kind is _ArgumentKind.SEQUENCE:
                values += itertools.islice(value, space_left)
            elif kind is _ArgumentKind.MAPPING:
                values += itertools.islice(dict.values(value), space_left)
            elif kind is _ArgumentKind.RECORD:
                values += [getattr(value, it.name) for it in dataclasses.fields(value)[:space_left]]
            elif kind is _ArgumentKind.NAMESPACE:
                values += itertools.islice(vars(value).values(), space_left)
            elif kind is _ArgumentKind.PROXY:
                values += _wrapped_files(value)[:space_left]
            elif kind is _ArgumentKind.ITERATOR or not _is_log(value):
                yield value
        except Exception:  # An unusual argument must not replace the call's own outcome.
            continue


def _files_of_lambda(fn: Fn) -> list[Any]:
    """Return the files that a lambda uses, since `lambda: upload(file)` passes an argument too.

    A lambda that calls `seek` is assumed to rewind its file.
    """
    fn = getattr(fn, "__wrapped__", fn)
    if type(fn) is not FunctionType or (code := fn.__code__).co_name != "<lambda>":
        return []
    if "seek" in code.co_names:
        return []
    named = [*map(fn.__globals__.get, code.co_names), *gc.get_referents(*fn.__closure__ or ())]
    return [it for it in named if issubclass(type(it), io.IOBase) and _position(it) is not None]


@functools.lru_cache(maxsize=512)
def _kind_of(cls: type) -> _ArgumentKind:
    """Classify by the class alone, since reading a lazy object's attribute may run a query."""

    def has(*names: str) -> bool:
        return any(name in vars(ancestor) for ancestor in cls.__mro__ for name in names)

    if issubclass(cls, list | tuple | deque):
        return _ArgumentKind.SEQUENCE
    if issubclass(cls, dict):
        return _ArgumentKind.MAPPING
    # A database cursor is an iterator too, but each `execute` starts it again.
    if issubclass(cls, _ENDLESS) or has("execute", "_mock_add_spec"):
        return _ArgumentKind.OTHER
    if has("read") and has("tell", "seek", "readline", "readinto"):
        return _ArgumentKind.FILE
    if has("__next__", "__anext__"):
        return _ArgumentKind.ITERATOR
    if dataclasses.is_dataclass(cls):
        return _ArgumentKind.RECORD
    if not _NAMESPACES.isdisjoint(class_names(cls)):
        return _ArgumentKind.NAMESPACE
    return _ArgumentKind.PROXY if has("__getattr__", "read") else _ArgumentKind.OTHER


def _is_unbound_method(fn: Fn) -> bool:
    code = None if inspect.ismethod(fn) else getattr(inspect.unwrap(fn), "__code__", None)
    return code is not None and code.co_varnames[:1] == ("self",)


def _wrapped_files(wrapper: Any) -> list[Any]:
    """Return the file inside a temporary file, or inside a web framework's upload."""
    attributes = object.__getattribute__(wrapper, "__dict__")
    return [attributes[name] for name in ("file", "_file", "stream") if name in attributes]


def _is_log(file: Any) -> bool:
    """Whether `file` is a log or the terminal, where writing the same text twice is harmless."""
    if file is sys.stdout or file is sys.stderr:
        return True
    return isinstance(file, io.TextIOWrapper) and getattr(file, "mode", None) == "a"


def _position(stream: Any) -> object:
    """Return a value that changes when `stream` is used: 0 at the start, and `None` if unknown."""
    try:
        if _kind_of(type(stream)) is not _ArgumentKind.FILE:  # type: ignore[arg-type]
            return _iterator_position(stream)
        if hasattr(stream, "tell") and not inspect.iscoroutinefunction(stream.tell):
            return stream.tell()
        return _position(_wrapped_files(stream)[0])
    except Exception:  # It is closed, or is a pipe or a socket.
        return None


def _iterator_position(iterator: Any) -> object:
    """Like `_position`, for a generator or an iterator of the standard library."""
    if isinstance(iterator, GeneratorType):
        return 0 if inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED else None
    if isinstance(iterator, AsyncGeneratorType):
        frame = iterator.ag_frame
        if frame is None:
            return None
        # A generator that has not started is still at the instruction that created it.
        return 0 if frame.f_lasti <= _first_resume(frame.f_code) else None
    if type(iterator).__module__ not in _STANDARD_MODULES:
        return None
    held = gc.get_referents(iterator)
    if hasattr(iterator, "__length_hint__"):
        return _items_taken(iterator, [each for each in held if not isinstance(each, type)])
    # The position of `map`, `zip` and similar iterators is that of their sources.
    sources = [it for each in held for it in (each if type(each) is tuple else (each,))]
    inner = [_position(each) for each in sources if hasattr(type(each), "__next__")]
    if not inner or None in inner:
        return None
    return tuple(inner) if any(inner) else 0


def _first_resume(code: CodeType) -> int:
    """Return the offset of the instruction at which a generator's body starts."""
    import dis

    return next(each.offset for each in dis.get_instructions(code) if each.opname == "RESUME")


def _items_taken(iterator: Any, held: list[Any]) -> object:
    """Return the position of an iterator over a built-in collection.

    `held` has the objects that it refers to. An exhausted iterator has released its collection, so
    its position is unknown.
    """
    left = iterator.__length_hint__()
    if not left:
        return None
    if held:
        # A dict's iterator of items also holds the pair that it reuses.
        return len(next((it for it in held if isinstance(it, dict)), held[0])) - left
    _, (source,), taken = iterator.__reduce__()
    # A range's iterator forgets where it began, from Python 3.12 on.
    return ("left", left) if taken is None else len(source) - left
