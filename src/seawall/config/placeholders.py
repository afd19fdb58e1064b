"""Resolves `${NAME:default}` from environment variables and from any key of the sources.

This follows Spring's rules. For example, `${PAY_TIMEOUT:2s}` is the variable `PAY_TIMEOUT`, or else
a key of that name, or else `2s`. Placeholders can be nested. `values.py` uses this for settings,
and `loader.py` for imports. A value may be a secret, so no error message quotes one.

- A *remote* source is a config server, which is trusted less than a local file.
- A *Maven token* is text such as `@name@`, which a Java build should have replaced.

See `entries.py` for *entry*.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from seawall.config.entries import MAVEN_FIX, MAVEN_TOKEN, ConfigEntry, Document, canonical
from seawall.config.environment import JSON_ORIGIN, origin_of

UNFILTERED = "the value is a Maven token that no build has replaced"

_MAX_DEPTH = 32
_MAX_LENGTH = 10_000
_MARKS = re.compile(r"\$?\{|[}:]")
# Spring's canonical form. Only such a name also finds keys that are spelt in another way.
_CANONICAL_NAME = re.compile(r"[a-z0-9][a-z0-9-]*+(\.[a-z0-9][a-z0-9-]*+|\[[^\]]*+\])*+")
_RANDOM_RANGE = re.compile(r"random\.(?:int|long)[(\[](?:(-?\d{1,18}), ?)?(-?\d{1,18})[)\]]")


class UnresolvedPlaceholder(Exception):
    """A placeholder has no value. The arguments are a message and a fix, and quote no value."""


class ResolvedValue(NamedTuple):
    """`remote` is true if a remote source supplied any part of `text`."""

    text: str
    remote: bool = False


class Placeholders:
    """Resolves placeholders on demand. `consulted` collects the sources that supplied a value."""

    def __init__(
        self,
        documents: Sequence[Document],
        environ: Mapping[str, str],
        consulted: set[str] | None = None,
    ) -> None:
        self._documents = documents
        self._environ = environ
        self._known: dict[str, ResolvedValue] = {}
        self.consulted = set() if consulted is None else consulted

    def resolve(self, text: str, trail: tuple[str, ...] = (), depth: int = 0) -> ResolvedValue:
        """Replace the placeholders in `text`. `trail` has the enclosing names, to detect cycles."""
        if depth > _MAX_DEPTH:
            raise UnresolvedPlaceholder(
                f"its placeholders are nested more than {_MAX_DEPTH} deep", ""
            )
        parts, remote, done, length = [], False, 0, len(text)
        while (start := text.find("${", done)) >= 0:
            name, default, end = _split(text, start)
            named = self.resolve(name, trail, depth + 1)
            found = self._look_up(named.text.strip(), trail, depth + 1)
            if found is None and default is None:
                fix = f"Set it in the environment, or give a default: ${{{name}:value}}."
                raise UnresolvedPlaceholder(f"the placeholder ${{{name}}} has no value", fix)
            found = found or self.resolve(default or "", trail, depth + 1)
            parts += [text[done:start], found.text]
            remote, done = remote or named.remote or found.remote, end
            length += len(found.text)
            if length > _MAX_LENGTH:
                raise UnresolvedPlaceholder(
                    f"its placeholders expand past {_MAX_LENGTH:,} characters", ""
                )
        return ResolvedValue("".join([*parts, text[done:]]), remote)

    def text_of(self, entry: ConfigEntry) -> str:
        """Returns the filled-in value of one of Spring's own keys, or raises `ConfigError`."""
        try:
            text = self.resolve(str(entry.value)).text
        except UnresolvedPlaceholder as error:
            raise entry.invalid(*error.args) from None
        if any(MAVEN_TOKEN.fullmatch(item.strip()) for item in text.split(",")):
            raise entry.invalid(UNFILTERED, MAVEN_FIX)
        return text

    def _look_up(self, name: str, trail: tuple[str, ...], depth: int) -> ResolvedValue | None:
        """Return the value of `name`: a variable, a key of the sources, or a random value."""
        if name in trail:
            cycle = " -> ".join([*trail[trail.index(name) :], name])
            raise UnresolvedPlaceholder(
                f"its placeholders form a cycle: {cycle}", "Give one of them a value."
            )
        if name not in self._known:
            if _CANONICAL_NAME.fullmatch(name):
                entry = self._by_canonical_key.get(canonical(name))
            else:
                entry = self._by_exact_key.get(name)
            variable = self._variable(name)
            if variable is not None and (entry is None or entry.origin != JSON_ORIGIN):
                self.consulted.add(origin_of(variable).source)
                # Taken as it is: a message about a `${` in it would quote part of a secret.
                return ResolvedValue(self._environ[variable])
            if entry is None:
                return _random(name) if name.startswith("random.") else None
            self.consulted.add(entry.origin.source)
            written = "" if entry.value is None else str(entry.value)
            text, remote = self.resolve(written, (*trail, name), depth)
            self._known[name] = ResolvedValue(text, remote or entry.origin.remote)
        return self._known[name]

    def _variable(self, name: str) -> str | None:
        """Returns the environment variable that Spring would read for `name`."""
        joined = re.sub(r"[.\[]", "_", name).replace("]", "")
        forms = (name, joined.replace("-", ""), joined.replace("-", "_"), joined)
        variables = (spelling for form in forms for spelling in (form, form.upper()))
        return next((each for each in variables if each in self._environ), None)

    @cached_property
    def _by_exact_key(self) -> Mapping[str, ConfigEntry]:
        return {entry.key: entry for each in self._documents for entry in each}

    @cached_property
    def _by_canonical_key(self) -> Mapping[str, ConfigEntry]:
        return {canonical(entry.key): entry for each in self._documents for entry in each}


# Generated once, so that a reload does not report a change that nobody made.
@lru_cache(maxsize=256)
def _random(name: str) -> ResolvedValue | None:
    import secrets
    import uuid

    if name in ("random.uuid", "random.value"):
        return ResolvedValue(str(uuid.uuid4()) if name == "random.uuid" else secrets.token_hex(16))
    bounds = _RANDOM_RANGE.fullmatch(name)
    choices = range(int(bounds[1] or 0), int(bounds[2])) if bounds else range(0)
    return ResolvedValue(str(secrets.choice(choices))) if choices else None


def _split(text: str, start: int) -> tuple[str, str | None, int]:
    """The name and default of the placeholder at `start`, and where it ends."""
    depth, colon = 0, None
    for mark in _MARKS.finditer(text, start, start + _MAX_LENGTH):
        if mark[0] == ":":
            colon = colon or (mark.start() if depth == 1 else None)
            continue
        depth += -1 if mark[0] == "}" else 1
        if depth == 0:
            default = None if colon is None else text[colon + 1 : mark.start()]
            return text[start + 2 : colon or mark.start()], default, mark.end()
    raise UnresolvedPlaceholder("a placeholder is not closed", "Add the missing }.")
