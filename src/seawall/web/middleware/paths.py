"""Path patterns: `/orders`, `/orders/{id}/items`, `/api/*`."""

import re

from seawall.core.errors import ConfigError

_SEGMENT = re.compile(r"\{\w+\}|[^{}<>*?]+")


def segments_of(path: str) -> list[str]:
    """Split a path so that the spellings which routers treat alike cannot slip past a limit.

    Flask ignores repeated slashes at the start, and Starlette a line feed at the end.
    """
    return [segment for segment in path.removesuffix("\n").split("/") if segment]


class PathPattern:
    """`{name}` matches any one segment, and a final `*` any number, none included."""

    __slots__ = ("_open_ended", "_segments")

    def __init__(self, pattern: str) -> None:
        is_path = isinstance(pattern, str) and pattern.startswith("/")
        segments = segments_of(pattern) if is_path else []
        self._open_ended = segments[-1:] == ["*"]
        if self._open_ended:
            segments.pop()
        if not is_path or not all(map(_SEGMENT.fullmatch, segments)):
            raise ConfigError(
                f"the path {pattern!r} must be like '/orders', '/orders/{{id}}' or '/api/*'"
            )
        self._segments = [None if each.startswith("{") else each for each in segments]

    def matches(self, segments: list[str]) -> bool:
        spare = len(segments) - len(self._segments)
        if spare < 0 or (spare and not self._open_ended):
            return False
        pairs = zip(self._segments, segments, strict=False)
        return all(wanted is None or wanted == given for wanted, given in pairs)
