"""Compares two values, to tell whether a call repeats an earlier one. It needs no pydantic.

`Converter.compare` uses this for a run's input and for the data of an approval. A *path* is the
keys and indexes that lead to a part of a value.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[object, ...]
#: Returns the parts of a value by name, key or index, or `None` if it has none.
Parts: TypeAlias = Callable[[Any], Mapping[Any, Any] | None]


def json_parts(value: Any) -> Mapping[Any, Any] | None:
    """The `Parts` of plain JSON."""
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def find_unequal(first: Any, second: Any, parts_of: Parts) -> Path | None:
    """Return the path of a part in which two values differ, or `None` if they are equal."""
    parts, others = parts_of(first), parts_of(second)
    if parts is None or others is None:
        # In Python, 1 equals True.
        return None if first == second and (type(first) is bool) == (type(second) is bool) else ()
    if type(first) is not type(second):
        return ()
    for index, key in enumerate({**parts, **others}):
        in_both = key in parts and key in others
        if (path := find_unequal(parts[key], others[key], parts_of) if in_both else ()) is not None:
            return (key if type(key) is str else index, *path)
    return None


def format_path(path: Iterable[object]) -> str:
    """Return a path as Python's subscripts, such as `['lines'][0]`."""
    return "".join(f"[{key!r:.40}]" for key in list(path)[:8])
