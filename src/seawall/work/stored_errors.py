"""Reads the errors that jobs and workflow runs have stored as text, such as `OSError: disk full`.

Searches use `ErrorCondition` to filter by error. Lists for operators use `error_type` to group
errors, and to show a read-only user the class of an error without its message.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from seawall.core.errors import ConfigError
from seawall.core.redaction import MAX_TEXT_LENGTH, clean_text

#: The type of an error whose text does not start with the name of a class.
HIDDEN = "hidden"
# An error is stored as `Type: text`. A run puts the step that failed in front of that, and a
# parent puts the child that failed in front of both.
_ERROR_TYPE = re.compile(
    r"(?:step '[^:\n]*': (?:item|run) [^:\n]* (?:failed|needs attention): )*"
    r"(?:[^:\n]* (?:failed|gave up)[^:\n]*: )?((?:[\w<>]+\.)+\w+|_*[A-Z]\w*)(?::|\n|\Z)"
)


def error_type(text: str | None) -> str | None:
    """Return only the class name of a stored error."""
    if text is None:
        return None
    found = _ERROR_TYPE.match(text)
    return HIDDEN if found is None else found[1]


class ErrorCondition(NamedTuple):
    """A search's filter on errors. An error fits if its class is `type` and it contains `text`.

    Either may be `None`. `text` is compared without regard to case.
    """

    text: str | None
    type: str | None

    @classmethod
    def checked(cls, text: object, type: object) -> "ErrorCondition | None":
        """Return the condition, or `None` if there is none. Raises `ConfigError`."""
        text, type = check_search_text("error", text), check_search_text("error_type", type)
        return cls(text and text.casefold(), type) if text or type else None

    def fits_any(self, errors: Iterable[str | None]) -> bool:
        """Whether one of `errors` fits."""
        return any(self._fits(each) for each in errors if each is not None)

    def _fits(self, error: str) -> bool:
        if self.type is not None and error_type(error) != self.type:
            return False
        # A password that is masked in every answer must not be found by guessing its letters.
        return self.text is None or (
            (self.text in error.casefold() or "*" in self.text)
            and self.text in clean_text(error, len(error) * 2).casefold()
        )


def check_search_text(name: str, value: object) -> str | None:
    """Return the text of the condition `name`, if it has one. Raises `ConfigError`."""
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_TEXT_LENGTH):
        return value
    raise ConfigError(f"{name} must be text of 1 to {MAX_TEXT_LENGTH} characters")
