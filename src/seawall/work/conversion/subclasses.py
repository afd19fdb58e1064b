"""Turns an instance of a subclass of `str`, `int` or `float` into the type that is annotated.

Django's `TextChoices` and `SafeString` are such subclasses, and so are `StrEnum` and `IntEnum`. A
`Converter` calls `as_annotated` for a value that is not plain JSON although its annotation is.
"""

from collections import abc
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, NewType, TypeVar, Union, get_args, get_origin

from seawall.work.conversion.annotations import item_of
from seawall.work.payloads import MAX_DEPTH


def as_annotated(value: Any, annotation: Any) -> Any:
    """Return `value` with each such instance replaced, where `annotation` has its base."""
    try:
        return _replaced(value, [annotation], 0)
    except RecursionError:
        return value


def _replaced(value: Any, annotations: list[Any], depth: int) -> Any:
    """Like `as_annotated`, for a part at `depth` that may have any of `annotations`."""
    if depth > MAX_DEPTH:
        # This ends the whole walk, whose work would double at each level if a value holds itself.
        raise RecursionError
    if not (choices := [choice for each in annotations for choice in _choices(each)]):
        return value
    if isinstance(value, str) and str in choices:
        return str.__str__(value)  # A subclass's own `__str__` may return other text, or itself.
    if isinstance(value, float) and float in choices:
        return float.__float__(value)
    if isinstance(value, int) and type(value) is not bool and (int in choices or float in choices):
        return int.__int__(value)
    if type(value) is list:
        items = [item_of(each) for each in choices if not _is_mapping(each)]
        return [_replaced(each, items, depth + 1) for each in value]
    if type(value) is dict:
        pairs = [get_args(each) for each in choices if _is_mapping(each)]
        keys, items = [each[0] for each in pairs], [each[-1] for each in pairs]
        return {
            _replaced(key, keys, depth): _replaced(item, items, depth + 1)
            for key, item in value.items()
        }
    return value


def _is_mapping(annotation: Any) -> bool:
    origin = get_origin(annotation)
    return bool(get_args(annotation)) and origin in (dict, abc.Mapping, abc.MutableMapping)


def _choices(annotation: Any) -> Iterator[Any]:
    """Yield the types that a value of `annotation` may have."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin in (Union, UnionType, Annotated):
        for each in arguments[:1] if origin is Annotated else arguments:
            yield from _choices(each)
    elif isinstance(annotation, NewType):
        yield from _choices(annotation.__supertype__)
    elif isinstance(annotation, TypeVar):
        yield from _choices(annotation.__bound__)
    elif type(annotation).__name__ == "TypeAliasType":
        yield from _choices(annotation.__value__)
    elif annotation is not Any:
        yield annotation
