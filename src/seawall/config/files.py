"""Reads a YAML, JSON, TOML or .properties file into flat lists of keys and values.

`snapshots.py` calls `read_text` and `parse` for each configuration file. Each format's reader
returns nested `Table`s: dicts that remember the line of each key, for error messages.

See `entries.py` for *entry*.
"""

import json
import re
from collections.abc import Callable, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

from seawall.config.entries import MAX_BYTES, Document, Table, flatten, too_deep, too_large
from seawall.config.key_lines import json_lines, toml_lines
from seawall.config.problems import Origin


def read_text(path: Path, origin: Origin) -> str:
    """Return the text of a file. Raises `ConfigError` if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise origin.invalid("there is no such file", f"Looked for {path}.") from None
    except OSError as error:
        raise origin.invalid(f"it cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise too_large(origin)
    # Bytes of another encoding do no harm in a comment. In a setting, they are rejected later.
    return data.decode(json.detect_encoding(data), errors="replace")


def parse(text: str, suffix: str, origin: Origin) -> list[Document]:
    """Return the documents in `text`. `suffix` selects the format."""
    trees = [tree for tree in FORMATS[suffix](text, origin) if tree is not None]
    if not all(isinstance(tree, Mapping) for tree in trees):
        fix = "It should start with a key such as resilience4j."
        raise origin.invalid("it is not a mapping of keys to values", fix)
    return [flatten(tree, origin) for tree in trees]


def read_json(text: str, origin: Origin) -> list[Any]:
    """Parse JSON into tables that remember the line of each key."""
    lines = json_lines(text)

    def table_of(pairs: list[tuple[str, Any]]) -> Table:
        table = Table()
        # A line of a server's reply is nothing that anyone could edit.
        numbers = repeat(None) if origin.remote else next(lines)
        for (key, value), line in zip(pairs, numbers, strict=False):
            table.put(key, value, line)
        return table

    try:
        return [json.loads(text, object_pairs_hook=table_of, parse_int=str)]
    except json.JSONDecodeError as error:
        where = origin._replace(line=error.lineno)
        raise where.invalid(f"not valid JSON: {error.msg}", _fix(error)) from None
    except RecursionError:
        raise too_deep(origin) from None


def _fix(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments."
    if before.endswith(",") and rest.startswith(("}", "]")):
        return "Remove the comma after the last item."
    return "" if before or rest else "It is empty."


def _read_yaml(text: str, origin: Origin) -> list[Any]:
    from seawall.config.yaml_reader import read_yaml

    return read_yaml(text, origin)


def _read_toml(text: str, origin: Origin) -> list[Any]:
    """Parse TOML, and then find the line of each key."""
    import tomllib

    # The parser takes quadratic time over the parts of one dotted key.
    if any(line.count(".") > 1000 for line in text.split("\n")):
        raise too_deep(origin)
    try:
        root = _as_table(tomllib.loads(text))
    except ValueError as error:
        twice = "duplicate key: " if re.search("overwrite|twice", str(error)) else ""
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        where = origin._replace(line=int(place[1]) if place else None)
        raise where.invalid(f"not valid TOML: {twice}{error}") from None
    except RecursionError:
        raise too_deep(origin) from None
    for path, line in toml_lines(text):
        node: Any = root
        for key in path:
            if not isinstance(node, Table):
                break
            node.lines.setdefault(key, line)
            node = node.get(key)
    return [root]


def _as_table(tree: dict[str, Any]) -> Table:
    table = Table()
    for key, value in tree.items():
        table[key] = _as_table(value) if isinstance(value, dict) else value
    return table


def _read_properties(text: str, origin: Origin) -> list[Any]:
    """Parse a .properties file. As in Spring, a line `#---` starts a new document."""
    import javaproperties

    tables, line = [Table()], 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                tables[-1].put(element.key, element.value, line)
            elif element.source.rstrip() in ("#---", "!---"):
                tables.append(Table())
            line += len(re.findall(r"\r\n?|\n", element.source))
    except javaproperties.InvalidUEscapeError:
        message, fix = r"\u is not followed by four hex digits", r"Write a backslash as \\."
        raise origin._replace(line=line).invalid(message, fix) from None
    return tables


FORMATS: Mapping[str, Callable[[str, Origin], list[Any]]] = {
    ".json": read_json,
    ".toml": _read_toml,
    ".yaml": _read_yaml,
    ".yml": _read_yaml,
    ".properties": _read_properties,
}
