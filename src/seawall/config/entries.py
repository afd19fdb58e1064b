"""The common form of all configuration: a flat list of keys, each with its value and origin.

Every file format, mapping and config server is converted to this form, so the later steps handle
only one. For example, nested YAML becomes the `ConfigEntry` with the key
`resilience4j.retry.instances.pay.maxAttempts`, the value `"3"` and the origin `application.yml:5`.

A `Document` is a list of entries, such as one part of a YAML file between `---` lines. A Spring
file has other keys too. An entry is *ours* if its first word is one of `ROOTS`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from seawall.config.problems import ConfigProblem, InvalidConfigError, Origin, invalid

#: The words before and after a policy's section in a key: `<root>.<section>.instances.<name>`.
ROOTS = ("resilience4j", "seawall")
INSTANCE_SECTIONS = ("instances", "backends", "limiters")
MAX_BYTES = 5_000_000
MAX_DEPTH = 64
_MAX_VALUES = 2_000_000
_MAX_KEY_LENGTH = 1024
# Python refuses to write a longer number as text.
_TOO_LARGE = 10**4300

# Brackets hold a list index, or a name that has dots in it.
_SEGMENT = re.compile(r"\[([^\[\]]*)\]|([^.\[\]]+)")

MAPPING = Origin("mapping")

MAVEN_TOKEN = re.compile(r"@[\w.-]+@")
MAVEN_FIX = "Use the copy that Maven builds in target/classes, or write the value in its place."


class ConfigEntry(NamedTuple):
    """One key and its value. Each part of `path` is as written, so it may contain dots."""

    path: tuple[str, ...]
    value: Any
    origin: Origin

    @property
    def key(self) -> str:
        return ".".join(self.path).replace(".[", "[")

    @property
    def root(self) -> str:
        return self.path[0].partition(".")[0].lower()

    @property
    def is_ours(self) -> bool:
        return self.root in ROOTS

    def problem(self, message: str, fix: str = "") -> ConfigProblem:
        """Return an error about this entry."""
        return ConfigProblem(self.origin, self.key, message, fix)

    def warning(self, message: str, fix: str) -> ConfigProblem:
        """Return a warning about this entry."""
        return ConfigProblem(self.origin, self.key, message, fix, "warning")

    def invalid(self, message: str, fix: str = "") -> InvalidConfigError:
        """Return the exception for one error about this entry."""
        return invalid(self.problem(message, fix))


Document: TypeAlias = list[ConfigEntry]


class DuplicateKey(NamedTuple):
    """Marks an entry whose key was already written on `line`."""

    line: int | None


class Table(dict[str, Any]):
    """A mapping that remembers the line of each key, and the keys that were written twice."""

    def __init__(self) -> None:
        self.lines: dict[str, int | None] = {}
        self.rewritten: list[tuple[str, Any, int | None]] = []

    def put(self, key: str, value: Any, line: int | None = None) -> None:
        if key in self:
            self.rewritten.append((key, value, line))
        else:
            self[key], self.lines[key] = value, line


def segments(key: str) -> list[str]:
    """The parts of a dotted key."""
    if "[" not in key:
        return key.split(".")
    return [bracketed or plain for bracketed, plain in _SEGMENT.findall(key)]


def canonical(key: str) -> str:
    """Return `key` in lower case, without `-` and `_`, so that all its spellings are equal."""
    return ".".join(segments(key)).replace("-", "").replace("_", "").lower()


def has_settings(documents: Iterable[Document]) -> bool:
    """Whether any document has a setting for a policy."""
    return any(entry.is_ours for document in documents for entry in document)


def flatten(tree: Mapping[Any, Any], origin: Origin) -> Document:
    """Return one entry for each leaf of `tree`. An empty mapping or list is a leaf."""
    entries: Document = []

    def visit(node: Any, path: tuple[str, ...], here: Origin) -> None:
        if len(path) > MAX_DEPTH:
            raise too_deep(here)
        if len(entries) > _MAX_VALUES:
            raise origin.invalid(f"it holds more than {_MAX_VALUES:,} values")
        if isinstance(node, int) and abs(node) >= _TOO_LARGE:
            raise here.invalid("the number has more than 4,300 digits", key=".".join(path))
        if isinstance(node, list | tuple | set | frozenset) and node:
            node = {f"[{index}]": item for index, item in enumerate(node)}
        if not isinstance(node, Mapping) or not node:
            entries.append(ConfigEntry(path, None if isinstance(node, Mapping) else node, here))
            return
        lines, again = (node.lines, node.rewritten) if isinstance(node, Table) else ({}, [])
        for key, child in node.items():
            line = lines.get(key, here.line)
            where = here if line == here.line else Origin(origin.source, line, origin.remote)
            if len(str(key)) > _MAX_KEY_LENGTH:
                raise where.invalid(f"a key is over {_MAX_KEY_LENGTH} characters long")
            visit(child, (*path, str(key)), where)
        for key, child, line in again:
            entry = ConfigEntry((*path, key), DuplicateKey(lines[key]), here._replace(line=line))
            if entry.is_ours:
                entries.append(entry)
            else:
                # Another key that is written twice is no error. It may choose a profile or fill a
                # placeholder, and for those its last value counts.
                visit(child, entry.path, entry.origin)

    if tree:
        visit(tree, (), origin)
    return entries


def duplicate(entry: ConfigEntry, first_line: int | None) -> ConfigProblem:
    """Return the problem for a key that is written twice."""
    where = "" if first_line is None else f", first on line {first_line}"
    message = f"duplicate key: it is written twice{where}"
    return entry.problem(message, "Merge the two, or remove one.")


def too_deep(origin: Origin) -> Exception:
    """Return the error for a source that is nested too deeply."""
    return origin.invalid(f"it is nested more than {MAX_DEPTH} levels deep")


def too_large(origin: Origin) -> Exception:
    """Return the error for a source that is over the size limit."""
    return origin.invalid("it is larger than the limit of 5 MB")
