"""Builds the key under which `LastGood` stores the result of a call.

Two calls with the same key get each other's results. So a key contains only values that can be
compared completely. An object that is compared by identity is not allowed: since the last call, it
may have been changed to hold another user's account.
"""

import inspect
from collections.abc import Hashable, Iterable
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

from seawall.core.shapes import Args, Fn, Kwargs

_SCALARS = (str, int, float, complex, bytes, type(None), Enum, UUID, PurePath, timedelta, range)
# Equal values of these can still be told apart: 1.0 and 1.00, or one moment in two time zones.
_BY_REPR = (Decimal, date, time)


class OpaqueValue(Exception):
    """A value cannot be part of a key. The exception's argument describes the value."""


def key_from_arguments(fn: Fn, args: Args, kwargs: Kwargs) -> Hashable:
    """Return the key for `key="arguments"`. Raises `OpaqueValue` unless all values are plain."""
    while isinstance(fn, partial):
        args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
        fn = fn.func
    if has_self(fn):
        raise OpaqueValue("self")
    return fn, _snapshot((args, dict(sorted(kwargs.items()))), trust_equality=False)


def key_from_value(fn: Fn, value: object) -> Hashable:
    """Return the key for the `value` that the user's key function returned.

    The user chose it, so it may also hold objects that define `==` and `hash`.
    """
    # An object with `__call__` need not be hashable. Its bound method is, and keeps it alive.
    fn = fn if isinstance(fn, Hashable) else fn.__call__
    return fn, _snapshot(value, trust_equality=True)


def has_self(fn: Fn) -> bool:
    """Whether `fn` is a method, bound or not, or an object with `__call__`."""
    fn = inspect.unwrap(fn, stop=inspect.ismethod)
    if isinstance(fn, partial):
        return has_self(fn.func)
    if inspect.isbuiltin(fn):
        return not (fn.__self__ is None or inspect.ismodule(fn.__self__))
    if not inspect.isfunction(fn):
        return not isinstance(fn, type)
    return fn.__code__.co_argcount > 0 and fn.__code__.co_varnames[0] == "self"


def _snapshot(value: Any, trust_equality: bool) -> Hashable:
    """Return a hashable copy of `value`. It includes the types, because `1 == 1.0 == True`."""
    cls: Any = type(value)
    if issubclass(cls, _BY_REPR):
        return cls, repr(value)
    if issubclass(cls, _SCALARS) and (issubclass(cls, Enum) or not _attributes(value)):
        return cls, value
    if cls is set or cls is frozenset:
        return cls, frozenset(_snapshot(each, trust_equality) for each in value)
    if hasattr(cls, "_get_current_object"):  # Flask's `current_user` is one object for everybody.
        return _snapshot(value._get_current_object(), trust_equality)
    if (parts := _parts(value)) is not None:
        return cls, tuple(_snapshot(each, trust_equality) for each in parts)
    if trust_equality and cls.__eq__ is not object.__eq__ and cls.__hash__ is not None:
        return cls, value
    raise OpaqueValue(f"a {cls.__qualname__}")


def _parts(value: Any) -> Iterable[Any] | None:
    """Return the contents of a container or a record, or `None` if `value` is neither."""
    cls = type(value)
    if issubclass(cls, list | tuple):
        return (*value, *_attributes(value).items())
    if issubclass(cls, dict):
        return (*dict.items(value), *_attributes(value).items())
    if hasattr(cls, "__pydantic_fields__"):
        return tuple(value.__getstate__().values())
    if is_dataclass(cls):
        declared = {each.name: getattr(value, each.name, None) for each in fields(cls)}
        return {**declared, **_attributes(value)}.items()
    return None


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
