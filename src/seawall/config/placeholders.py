"""`${NAME:default}`, filled from the environment and from any key of the sources."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from seawall.config.entries import Document, Entry
from seawall.config.environment import origin_of
from seawall.config.problems import relaxed

_DEEPEST = 32
_LONGEST = 10_000
_MARKS = re.compile(r"\$?\{|[}:]")


class Unresolved(Exception):
    """Its arguments are a message and a fix, neither of which quotes a value."""


class Resolved(NamedTuple):
    """`remote` is true if a remote source supplied any part of `text`."""

    text: str
    remote: bool = False


class Placeholders:
    """Resolves values on request. `consulted` collects the sources that supplied something."""

    def __init__(self, documents: Sequence[Document], environ: Mapping[str, str]) -> None:
        self._documents = documents
        self._environ = environ
        self._known: dict[str, Resolved] = {}
        self.consulted: set[str] = set()

    def resolve(self, text: str, trail: tuple[str, ...] = (), depth: int = 0) -> Resolved:
        """Fill in `text`, which was reached through the names in `trail`."""
        if depth > _DEEPEST:
            raise Unresolved(f"its placeholders are nested more than {_DEEPEST} deep", "")
        parts, remote, done, length = [], False, 0, len(text)
        while (start := text.find("${", done)) >= 0:
            name, default, end = _split(text, start)
            named = self.resolve(name, trail, depth + 1)
            found = self._look_up(named.text.strip(), trail, depth + 1)
            if found is None and default is None:
                fix = f"Set it in the environment, or give a default: ${{{name}:value}}."
                raise Unresolved(f"the placeholder ${{{name}}} has no value", fix)
            found = found or self.resolve(default or "", trail, depth + 1)
            parts += [text[done:start], found.text]
            remote, done = remote or named.remote or found.remote, end
            length += len(found.text)
            if length > _LONGEST:
                raise Unresolved(f"its placeholders expand past {_LONGEST:,} characters", "")
        return Resolved("".join([*parts, text[done:]]), remote)

    def _look_up(self, name: str, trail: tuple[str, ...], depth: int) -> Resolved | None:
        if name in trail:
            cycle = " -> ".join([*trail[trail.index(name) :], name])
            raise Unresolved(f"its placeholders form a cycle: {cycle}", "Give one of them a value.")
        if name not in self._known:
            shouted = name.upper().replace(".", "_")
            for variable in (name, shouted.replace("-", ""), shouted.replace("-", "_")):
                if variable in self._environ:
                    self.consulted.add(origin_of(variable).source)
                    # Taken as it is: a message about a `${` in it would quote part of a secret.
                    return Resolved(self._environ[variable])
            entry = self._entries.get(relaxed(name))
            if entry is None:
                return None
            self.consulted.add(entry.origin.source)
            written = "" if entry.value is None else str(entry.value)
            text, remote = self.resolve(written, (*trail, name), depth)
            self._known[name] = Resolved(text, remote or entry.origin.remote)
        return self._known[name]

    @cached_property
    def _entries(self) -> Mapping[str, Entry]:
        return {relaxed(entry.key): entry for each in self._documents for entry in each}


def _split(text: str, start: int) -> tuple[str, str | None, int]:
    """The name and default of the placeholder at `start`, and where it ends."""
    depth, colon = 0, None
    for mark in _MARKS.finditer(text, start, start + _LONGEST):
        if mark[0] == ":":
            colon = colon or (mark.start() if depth == 1 else None)
            continue
        depth += -1 if mark[0] == "}" else 1
        if depth == 0:
            default = None if colon is None else text[colon + 1 : mark.start()]
            return text[start + 2 : colon or mark.start()], default, mark.end()
    raise Unresolved("a placeholder is not closed", "Add the missing }.")
