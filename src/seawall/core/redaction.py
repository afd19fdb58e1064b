"""Makes errors and values safe to show: plain JSON, limited in size, without credentials.

Health checks, the actuator's endpoints and job failure logs pass text through here before an
operator can see it. For example, `postgres://app:secret@db` becomes `postgres://***@db`.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Protocol

from seawall.core.errors import SeawallError

MAX_TEXT_LENGTH = 2000
_MAX_DEPTH = 8
_MAX_STORED_DEPTH = 100
_MAX_ITEMS = 1000
_HIDDEN = "***"

_NAMED_KEY = r"(?:api|access|secret|private|account)[-_]?key"
_SECRET_WORD = rf"(?:pass(?:w(?:or)?d|phrase)|pwd|secret|token|{_NAMED_KEY}|signature|credential)"
_SECRET_KEY = re.compile(
    rf"(?:{_SECRET_WORD}s?|authorization|cookie|(?<![a-z])(?:pass|auth))$", re.IGNORECASE
)
_SECRETS = re.compile(
    # The user and password in a URL, up to the last `@`, since passwords are not always escaped.
    r"(?P<url>://)[^\s/:@]*+(?::\S{0,2000}|[^\s/]{0,2000})(?=@)"
    r"|(?P<header>\b(?:Bearer|Authorization:\s*\w+)\s+)[\w.~+/=-]+"
    rf"|(?P<pair>(?:{_SECRET_WORD}|[?&](?:key|sig))(?:=| = )|(?:{_NAMED_KEY}|password):\s*"
    rf"|(?:{_SECRET_WORD}|authorization|cookie)['\"]\s*:\s*b?)"
    r"""(?:"[^"]*"?|'[^']*'?|[^\s&,;'"]+)""",
    re.IGNORECASE,
)


def clean_text(text: str, longest: int = MAX_TEXT_LENGTH) -> str:
    """Return `text` with known forms of credentials hidden, cut to `longest` characters."""
    # The extra 500 characters let the pattern match a secret that crosses the cut.
    shown = _SECRETS.sub(lambda found: found[found.lastindex or 0] + _HIDDEN, text[: longest + 500])
    if len(shown) > longest or len(text) > longest + 500:
        shown = shown[:longest] + "…"
    return shown.encode(errors="replace").decode()


def error_text(error: BaseException) -> str:
    """Return an error as `class: text`, with no reference to its traceback. It is not cleaned."""
    try:
        text = str(error)[: 2 * MAX_TEXT_LENGTH]
    except Exception:
        text = ""
    return f"{type_name(error)}: {text}" if text else type_name(error)


def type_name(error: BaseException) -> str:
    """Return the name of an error's class, with its module unless it is Python's or seawall's."""
    cls = type(error)
    own = cls.__module__ == "builtins" or isinstance(error, SeawallError)
    return cls.__name__ if own else f"{cls.__module__}.{cls.__qualname__}"


def clean(value: Any, depth: int = 0) -> Any:
    """Return `value` as JSON. Every text is cleaned, and values of keys like `password` hidden."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping | list | tuple) and depth >= _MAX_DEPTH:
        return "…"
    if isinstance(value, Mapping):
        return {
            clean_text(str(key)): _HIDDEN if _is_secret(key, item) else clean(item, depth + 1)
            for key, item in list(value.items())[:_MAX_ITEMS]
        }
    if isinstance(value, list | tuple):
        return [clean(item, depth + 1) for item in value[:_MAX_ITEMS]]
    return clean_text(str(value))


def mask(value: Any, depth: int = 0) -> Any:
    """Like `clean`, for a stored JSON value that must be readable in full: nothing is shortened."""
    if isinstance(value, str):
        # Hiding a very short secret makes the text longer.
        return clean_text(value, 2 * len(value))
    if isinstance(value, dict | list) and depth >= _MAX_STORED_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {
            mask(key): _HIDDEN if _is_secret(key, item) else mask(item, depth + 1)
            for key, item in value.items()
        }
    return [mask(item, depth + 1) for item in value] if isinstance(value, list) else value


def _is_secret(key: object, value: object) -> bool:
    # A number under such a key is usually a count, as of a model's tokens.
    return not isinstance(value, int | float | None) and bool(_SECRET_KEY.search(str(key)[-20:]))


class Secret(Protocol):
    """A value that hides its text, such as pydantic's `SecretStr`."""

    def get_secret_value(self) -> object: ...


def revealed(value: object) -> object:
    """Return the value inside a `Secret`. Any other value is returned as it is."""
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value
