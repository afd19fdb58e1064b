"""The path patterns of `Limit` and `exempt`: `/orders`, `/orders/{id}/items`, `/api/*`.

The web middleware uses them to decide which limits apply to a request. A *segment* is the text
between two slashes.
"""

import re

from seawall.core.errors import ConfigError

_SEGMENT = re.compile(r"\{\w+\}|[^{}<>*?]+")


def segments_of(path: str) -> list[str]:
    """Split a path into its non-empty segments.

    Spellings that a router treats as one path must match the same limits. Flask ignores repeated
    slashes at the start, and Starlette ignores a line feed at the end.
    """
    return [segment for segment in path.removesuffix("\n").split("/") if segment]


class PathPattern:
    """A parsed path pattern. `{name}` matches one segment. A final `*` matches zero or more."""

    def __init__(self, pattern: str) -> None:
        is_path = isinstance(pattern, str) and pattern.startswith("/")
        segments = segments_of(pattern) if is_path else []
        self._has_wildcard = segments[-1:] == ["*"]
        if self._has_wildcard:
            segments.pop()
        if not is_path or not all(map(_SEGMENT.fullmatch, segments)):
            raise ConfigError(
                f"the path {pattern!r} must be like '/orders', '/orders/{{id}}' or '/api/*'"
            )
        self._segments = [None if each.startswith("{") else each for each in segments]

    def matches(self, segments: list[str]) -> bool:
        """Return whether a path, as split by `segments_of`, matches this pattern."""
        extra = len(segments) - len(self._segments)
        if extra < 0 or (extra and not self._has_wildcard):
            return False
        pairs = zip(self._segments, segments, strict=False)
        return all(expected is None or expected == actual for expected, actual in pairs)
