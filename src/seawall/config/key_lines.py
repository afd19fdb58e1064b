"""Finds the line numbers of keys in JSON and TOML, for error messages.

The standard library's parsers do not report them. These scans run only on text that the parser
has accepted, and they never affect a value.
"""

import re
from collections.abc import Iterator

_QUOTED = r'"(?:[^"\\\n]++|\\.)*+"'
_JSON = re.compile(rf"{_QUOTED}(?P<key>\s*:)?|[{{}}]")

_PART = rf"[\w-]++|{_QUOTED}|'[^'\n]*+'"
_KEY = rf"(?:{_PART})(?:[ \t]*+\.[ \t]*+(?:{_PART}))*+"
_TOML = re.compile(
    rf"^[ \t]*+(?:\[++[ \t]*+(?P<table>{_KEY})[ \t]*+\]|(?P<key>{_KEY})[ \t]*+=)"
    # Text and comments are matched so that what they hold is passed over.
    rf"|\"\"\"(?:[^\\]|\\.)*?\"{{3,5}}|'''.*?'{{3,5}}|{_QUOTED}|'[^'\n]*+'|#[^\n]*+",
    re.MULTILINE | re.DOTALL,
)


def json_lines(text: str) -> Iterator[list[int]]:
    """The lines of each object's keys, in the order in which the objects end."""
    unfinished: list[list[int]] = []
    for line, match in _numbered(_JSON, text):
        if match["key"]:
            unfinished[-1].append(line)
        elif match[0] == "{":
            unfinished.append([])
        elif match[0] == "}":
            yield unfinished.pop()


def toml_lines(text: str) -> Iterator[tuple[list[str], int]]:
    """The path and line of each table's header, and of each key that starts a line."""
    table: list[str] = []
    for line, match in _numbered(_TOML, text):
        if written := match["table"] or match["key"]:
            parts = [part.strip("\"'") for part in re.findall(_PART, written)]
            if match["table"]:
                table, parts = parts, []
            yield table + parts, line


def _numbered(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, re.Match[str]]]:
    line, counted = 1, 0
    for match in pattern.finditer(text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        yield line, match
