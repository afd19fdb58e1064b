"""Ids and keys that users choose. Each is stored as text, and may be given as a UUID or an int."""

from typing import Any, TypeAlias
from uuid import UUID

from seawall.core.settings import Validator

Id: TypeAlias = str | int | UUID


class IdText(Validator):
    """An id or a key, as text that is safe to index, log and print. 17 and "17" are the same."""

    expects = "a UUID, an int, or printable text of 1 to 255 characters"

    def parse(self, value: Any) -> str:
        if isinstance(value, int) and not isinstance(value, bool):
            value = int.__repr__(value)
        elif isinstance(value, UUID):
            value = str(value)
        if not (isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()):
            raise ValueError
        return str.__str__(value)


_ID = IdText()


def check_id(name: str, value: object) -> str:
    """Return `value` as text, or raise a `ConfigError` that calls it `name`."""
    text: str = _ID.check(name, value)
    return text
