"""`TextCondition`: a search's filter for a text, such as an order number, in users' values.

The searches for jobs and for workflow runs use it. No index serves it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from seawall.core.redaction import mask
from seawall.work.stored_errors import check_search_text


class TextCondition(NamedTuple):
    """A value fits if one of its strings or numbers contains `text`, in any case."""

    text: str

    @classmethod
    def checked(cls, text: object) -> "TextCondition | None":
        """Return the condition, or `None` if there is none. Raises `ConfigError`."""
        checked = check_search_text("text", text)
        return None if checked is None else cls(checked.casefold())

    def fits_any(self, *values: Any) -> bool:
        """Whether one of these JSON values fits."""
        # A password that is masked in every answer must not be found by guessing its letters.
        return any(self._is_in(value) and self._is_in(mask(value)) for value in values)

    def _is_in(self, value: Any) -> bool:
        return any(self.text in each.casefold() for each in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings and numbers in a JSON value. The keys of its objects are left out."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not isinstance(value, bool | None):
        yield str(value)
