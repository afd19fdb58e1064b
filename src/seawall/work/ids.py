"""Validates the names, ids and keys that users give to queues, workflows, jobs and runs.

Each is stored as text. A user may also give an id or a key as a UUID or an int. A `Validator`
raises `ValueError` from `parse`, and its `check` turns that into a `ConfigError` for the user.
"""

from typing import Any, TypeAlias
from uuid import UUID

from seawall.core.settings import Validator

Id: TypeAlias = str | int | UUID


class Name(Validator):
    """Text that is safe to index, log and print."""

    def __init__(self, max_length: int = 255) -> None:
        self._max_length = max_length

    @property
    def expects(self) -> str:
        return f"printable text of 1 to {self._max_length} characters"

    def parse(self, value: Any) -> str:
        if isinstance(value, str) and 0 < len(value) <= self._max_length and value.isprintable():
            return str.__str__(value)
        raise ValueError


class IdText(Validator):
    """An id or a key, as a `Name`. 17 and "17" are the same."""

    expects = "a UUID, an int, or printable text of 1 to 255 characters"

    def parse(self, value: Any) -> str:
        if isinstance(value, int) and not isinstance(value, bool):
            value = int.__repr__(value)
        return NAME.parse(str(value) if isinstance(value, UUID) else value)


NAME = Name()
_ID = IdText()


def check_id(name: str, value: object) -> str:
    """Return `value` as text, or raise a `ConfigError` that calls it `name`."""
    text: str = _ID.check(name, value)
    return text
