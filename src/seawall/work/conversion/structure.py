"""Walks through nested values, such as dataclasses and pydantic models, for `adapter.py`.

Before a job's argument or result is stored, `normalize` gives it one fixed JSON form. That JSON is
then loaded again, and `find_difference` checks that the value has not changed.
"""

import dataclasses
import json
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Difference(NamedTuple):
    """Where a value would change in the store, and how. `reason` does not quote it."""

    path: tuple[object, ...]
    reason: str
    #: Whether the part may only lack its annotated type, as text for a `UUID` does.
    may_convert: bool = False

    def inside(self, key: object, index: int) -> "Difference":
        """Return this difference as one of the value that has the part at `key` and `index`."""
        return self._replace(path=(key if type(key) is str else index, *self.path))


def find_difference(given: Any, loaded: Any) -> Difference | None:
    """Compare a value with what was loaded from its JSON. A class's own `==` is not relied on."""
    if type(given) in _SCALARS and given == loaded:
        return None
    if isinstance(given, Secret | SecretStr | SecretBytes) and given != loaded:
        return Difference(
            (), "is a secret, and the store keeps plain text. Pass the id of the secret instead"
        )
    parts, loaded_parts = parts_of(given), parts_of(loaded)
    if parts is None or loaded_parts is None:
        return None if _is_same(given, loaded) else _changed(given, loaded)
    if parts.keys() != loaded_parts.keys() or (has_fields(given) and _is_other(given, loaded)):
        return _changed(given, loaded)
    for index, (key, part) in enumerate(parts.items()):
        if found := find_difference(part, loaded_parts[key]):
            return found.inside(key, index)
    return None


def normalize(value: Any, data: Any) -> Any:
    """Return `data`, which is pydantic's JSON of `value`, in the form to store. It may change it.

    Sets are sorted, so that equal values have equal JSON in every process. Fields that loading must
    not set are left out.
    """
    if not isinstance(data, list | dict):
        return data
    if isinstance(value, RootModel):
        return normalize(value.root, data)
    if isinstance(value, set | frozenset) and isinstance(data, list):
        if len(value) == len(data):
            data = list(map(normalize, value, data))
        return sorted(data, key=json.dumps)
    parts = parts_of(value) or {}
    if isinstance(data, dict) and has_fields(value):
        for name in _fields_to_omit(value):
            data.pop(name, None)
        return {name: normalize(parts.get(name), each) for name, each in data.items()}
    if len(parts) != len(data):  # A custom serializer has given it another shape.
        return data
    if isinstance(data, list):
        return list(map(normalize, parts.values(), data))
    return dict(zip(data, map(normalize, parts.values(), data.values()), strict=True))


def stored_parts(value: Any) -> Mapping[Any, Any] | None:
    """Like `parts_of`, without the fields that are not stored."""
    parts = parts_of(value)
    if parts is None or not has_fields(value):
        return parts
    omitted = _fields_to_omit(value)
    return {name: part for name, part in parts.items() if name not in omitted}


def _fields_to_omit(value: Any) -> list[str]:
    """Return the names of the fields of a dataclass or model that must not be stored."""
    if not isinstance(value, BaseModel):
        return [field.name for field in dataclasses.fields(value) if not field.init]
    # A partial update must still tell a field that was left out from one that was set to `None`.
    return [
        name
        for name, field in type(value).model_fields.items()
        if field.default is None
        and name not in value.model_fields_set
        and getattr(value, name) is None
    ]


def has_fields(value: Any) -> bool:
    """Whether `value` is a dataclass or a pydantic model."""
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields or items of `value` by name, key or index, or `None` if it has none."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        fields = {name: vars(value).get(name) for name in type(value).model_fields}
        return fields | (value.model_extra or {})
    if dataclasses.is_dataclass(type(value)):
        stored = [each.name for each in dataclasses.fields(value) if each.init or each.compare]
        return {name: getattr(value, name, None) for name in stored}
    return None


def _is_same(given: Any, loaded: Any) -> bool:
    if isinstance(given, datetime) and isinstance(loaded, datetime):
        # In the hour that a clock change repeats, `==` is false for all times in different zones.
        same_offset = given.utcoffset() == loaded.utcoffset()
        return same_offset and given.replace(tzinfo=None) == loaded.replace(tzinfo=None)
    return bool(given == loaded)


def _is_other(given: Any, loaded: Any) -> bool:
    return type(given) is not type(loaded)


def _changed(given: Any, loaded: Any) -> Difference:
    if not _is_other(given, loaded):
        # The keys of a dict may lack their type.
        is_mapping = isinstance(given, Mapping)
        return Difference((), "would come back from JSON with another value", is_mapping)
    name = type(loaded).__name__
    return Difference(
        (),
        f"is of type {type(given).__name__}, but would come back from JSON as {name}. "
        f"Pass a value of type {name}, or annotate it with its own type",
        not has_fields(given) and type(loaded) not in (*_SCALARS, list, dict),
    )
