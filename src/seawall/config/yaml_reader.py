"""Parses YAML into tables of text that remember their line numbers.

`files.py` calls `read_yaml` for a configuration file. A `Table` is a dict that remembers the line
of each key, for error messages.

This reads the parser's events and uses no constructor, so a file can build no object, and depth and
aliases are counted before anything is expanded. Scalars stay text, as in a .properties file: the
setting decides what `no` or `010` means.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from seawall.config.entries import MAVEN_TOKEN, MAX_DEPTH, Table, too_deep
from seawall.config.problems import Origin, relaxed
from seawall.core.errors import ConfigError

_MAX_FROM_ALIASES = 500_000
# A long text counts as several values.
_CHARACTERS_PER_VALUE = 64
_NULLS = ("", "~", "null", "Null", "NULL")
# Text from a web page often has these. YAML takes them for letters, and so loses a key or a level.
_MISPLACED_SPACE = re.compile(r"([\w.\[\]-]+:|-)?\xa0")
# YAML's own types, which Spring reads too. Any other tag asks for an object.
_PLAIN_TAG = re.compile(
    r"tag:yaml\.org,2002:(str|int|float|bool|null|binary|timestamp|map|omap|pairs|seq|set)"
)


def read_yaml(text: str, origin: Origin) -> list[Any]:
    """The documents of `text`."""
    # The library's own messages quote the line, which may hold a password.
    try:
        return _Reader(YAML(typ="safe", pure=True).parse(text), origin).documents()
    except ConfigError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        fix = _fix(text[mark.index : mark.index + 200])
        if error.context_mark and error.context_mark.line != mark.line:
            fix += f" What it was reading starts on line {error.context_mark.line + 1}."
        where = origin._replace(line=mark.line + 1)
        problem = re.sub(r"(?<=handle) .*", "", str(error.problem))
        raise where.invalid(f"not valid YAML: {problem}", fix) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        # The last three come from an unknown %YAML version and from escapes beyond Unicode.
        position = getattr(error, "position", None)
        line = None if position is None else text.count("\n", 0, position) + 1
        message = "not valid YAML: it has a character or directive that YAML forbids"
        raise origin._replace(line=line).invalid(message) from None


def _fix(rest: str) -> str:
    """Return the likely fix for a syntax error. `rest` is the text from the error on."""
    character = rest[:1]
    if MAVEN_TOKEN.match(rest):
        return (
            "This is a Maven token that no build has replaced. Put quotes around it, "
            "or use the copy that Maven builds in target/classes."
        )
    if rest.startswith("```"):
        return "Remove the Markdown fence."
    if character == "\t":
        return "Indent with spaces, not tabs."
    if character and character in "@`%":
        return f"Put quotes around a value that starts with {character}."
    return "Check the indentation, quotes and brackets."


class _Reader:
    """Builds tables from the YAML parser's events, within limits on depth and size."""

    def __init__(self, stream: Iterator[Any], origin: Origin) -> None:
        self._stream = stream
        self._origin = origin
        # Each anchor's value, and how many values it expands to.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self._from_aliases = 0

    def documents(self) -> list[Any]:
        starts = (each for each in self._stream if isinstance(each, events.DocumentStartEvent))
        roots = [self._node(next(self._stream), 0) for _ in starts]
        return [list(root.values()) if isinstance(root, _Items) else root for root in roots]

    def _node(self, event: Any, depth: int) -> Any:
        """Read the value that starts with `event`: text, `None`, a sequence or a mapping."""
        if depth > MAX_DEPTH:
            raise too_deep(self._at(event))
        if isinstance(event, events.AliasEvent):
            return self._alias(event)
        if event.tag is not None and not _PLAIN_TAG.fullmatch(str(event.tag)):
            fix = "Remove the tag, or put quotes around a value that starts with !."
            raise self._error(event, "YAML tags are not supported", fix)
        before = self._values
        self._values += 1
        value: Any
        if isinstance(event, events.ScalarEvent):
            if not event.style and _MISPLACED_SPACE.match(event.value):
                message = "YAML needs an ordinary space here, not a non-breaking space"
                raise self._error(event, message, "Type the spaces of this line again.")
            value = None if not event.style and event.value in _NULLS else event.value
            self._values += len(event.value) // _CHARACTERS_PER_VALUE
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(depth + 1)
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, event: Any) -> Any:
        """Return the value that `*name` refers to, and count its size against the limit."""
        if event.anchor not in self._anchors:
            fix = "Define the anchor above it, or put quotes around a value that starts with *."
            raise self._error(event, "an alias refers to itself or to no anchor", fix)
        value, size = self._anchors[event.anchor]
        self._values += size
        self._from_aliases += size
        if self._from_aliases > _MAX_FROM_ALIASES:
            message = f"its aliases expand to more than {_MAX_FROM_ALIASES:,} values"
            raise self._error(event, message, "Share settings through baseConfig instead.")
        return value

    def _sequence(self, depth: int) -> Any:
        items = _Items()
        while not isinstance(event := next(self._stream), events.SequenceEndEvent):
            items.put(f"[{len(items)}]", self._node(event, depth), event.start_mark.line + 1)
        return items or []

    def _mapping(self, depth: int) -> Table:
        """Read a mapping. Its own keys win over those that `<<` merges in."""
        table, merged = Table(), list[Any]()
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            key = self._node(event, depth)
            value = self._node(next(self._stream), depth)
            if isinstance(key, Table | list):
                # As in `password: {{ secret }}`, a template that may be meant for another program.
                key = "{}"
            elif key is None:
                key = getattr(event, "value", "null")
            if key == "<<":
                others = list(value.values()) if isinstance(value, _Items) else [value]
                if not all(type(each) is Table for each in others):
                    raise self._error(event, "only mappings can be merged with <<")
                merged += others
            else:
                table.put(key, value, event.start_mark.line + 1)
        written = {relaxed(key) for key in table} if merged else set()
        for other in merged:
            for key, value in other.items():
                if relaxed(key) not in written:
                    table.put(key, value, other.lines[key])
            table.rewritten += [each for each in other.rewritten[:1] if each[0] in table]
            written.update(map(relaxed, other))
        return table

    def _at(self, event: Any) -> Origin:
        return self._origin._replace(line=event.start_mark.line + 1)

    def _error(self, event: Any, message: str, fix: str = "") -> Exception:
        return self._at(event).invalid(message, fix)


class _Items(Table):
    """A sequence, keyed by `[0]`, `[1]` and so on."""
