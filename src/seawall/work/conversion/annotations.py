"""Reads a function's type annotations, and tells which of them describe plain JSON.

*Plain* JSON is dicts, lists, text, numbers, booleans and `None`. A `Converter` stores such values
as they are, and needs pydantic only for the others. This module does not import pydantic.
"""

import functools
import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable
from types import FrameType, ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, Literal, NamedTuple, NewType, TypeVar

_SCALARS = (str, int, float, bool, NoneType)
_SEQUENCES = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_UNIONS = (typing.Union, UnionType)


class Scope(NamedTuple):
    """The names that an annotation can use if it is a string."""

    module: dict[str, Any]
    local: dict[str, Any]

    def resolve(self, annotation: Any) -> Any:
        """Return `annotation` with its strings evaluated. Raises what evaluating them raises."""
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, self.module, self.local, include_extras=True)["value"]


def scope_of(fn: Callable[..., Any]) -> Scope:
    """Return the scope of `fn`'s annotations.

    Call it when `fn` is declared. The names of a function around `fn` are gone after it returns.
    """
    inner = inspect.unwrap(fn)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    names = getattr(inner, "__globals__", None) or getattr(module, "__dict__", {})
    path, local = getattr(inner, "__qualname__", ""), dict[str, Any]()
    frame: FrameType | None = sys._getframe() if "<locals>" in path else None
    while frame is not None:
        if frame.f_globals is names and path.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            local = {k: v for k, v in frame.f_locals.items() if _can_annotate(v)} | local
        frame = frame.f_back
    return Scope(names, local)


def _can_annotate(value: object) -> bool:
    """Whether a local variable's value is a type or a module, which an annotation may refer to."""
    # `isinstance` would evaluate a lazy proxy, such as Flask's request.
    kind = type(value)
    return issubclass(kind, type | ModuleType) or kind.__name__.endswith(
        ("Alias", "AliasType", "UnionType", "Union", "NewType", "TypeVar")
    )


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but a name that is not defined yet is no error."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def is_plain(annotation: Any, aliases: tuple[Any, ...] = ()) -> bool:
    """Whether values of this resolved annotation are stored as they are, with no conversion.

    `aliases` are the type aliases that led here. A recursive one leads to itself.
    """
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Literal:
        return all(type(each) in _SCALARS for each in arguments)
    if origin is Annotated:
        return is_plain(arguments[0], aliases) and not any(map(_is_constraint, arguments[1:]))
    if isinstance(origin, NewType):
        return is_plain(origin.__supertype__, aliases)
    if isinstance(origin, TypeVar):
        return is_plain(origin.__bound__, aliases)
    if type(origin).__name__ == "TypeAliasType":
        parts = () if origin in aliases else (origin.__value__, *arguments)
        return all(is_plain(each, (*aliases, origin)) for each in parts)
    if origin in _MAPPINGS and arguments and arguments[0] in (int, float, bool):
        return False  # JSON's keys are text.
    if origin in (*_SEQUENCES, *_MAPPINGS, *_UNIONS):
        return all(is_plain(each, aliases) for each in arguments)
    return (
        origin in (*_SCALARS, None, Any, object, inspect.Parameter.empty)
        or isinstance(origin, ForwardRef | str)
        # Such as `Never`, `Hashable` or a protocol, which do not say what to build.
        or not isinstance(origin, type)
        or getattr(origin, "_is_protocol", False)
        or (origin.__module__ == abc.__name__ and not issubclass(origin, abc.Set))
    )


def _is_constraint(metadata: object) -> bool:
    package = type(metadata).__module__.partition(".")[0]
    return package in ("pydantic", "annotated_types") or hasattr(
        metadata, "__get_pydantic_core_schema__"
    )


def rewrite(annotation: Any, text_first: object = None) -> Any:
    """Return the annotation to give to pydantic. The fields of classes are not changed.

    `Iterable[X]` becomes `list[X]`, because pydantic would check it only while it is read. With
    `text_first`, a union that has `str` starts with it, and gets that metadata.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if not arguments or origin not in (*_SEQUENCES, *_MAPPINGS, *_UNIONS, tuple, set, frozenset):
        return annotation
    arguments = tuple(rewrite(each, text_first) for each in arguments)
    if origin not in _UNIONS:
        generic: Any = list if origin in (abc.Iterable, abc.Collection) else origin
        return generic[arguments]
    union: Any = typing.Union
    others = tuple(each for each in arguments if each is not str)
    if text_first is None or others in (arguments, (NoneType,)):
        return union[arguments]
    # The others are wrapped so that they stay a union of their own, in which order is irrelevant.
    return Annotated[union[str, Annotated[union[others], "not text"]], text_first]


def item_of(annotation: Any) -> Any:
    """Return `X` for a collection of `X`, such as `list[X]` or `tuple[X, ...]`, and else `Any`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return arguments[0] if arguments[1:] == (...,) else Any
    is_collection = isinstance(origin, type) and issubclass(origin, abc.Iterable)
    return arguments[0] if is_collection and arguments else Any
