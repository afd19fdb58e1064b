"""Configuration errors and warnings, with the file and line of each.

Every step of loading a configuration collects `ConfigProblem`s, and does not stop at the first. A
registry raises them together in one error, and `seawall check` prints them all. Each has a
`message` that says what is wrong, and often a `fix` that says what to write.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from seawall.core.errors import ConfigError
from seawall.core.settings import relaxed as relaxed
from seawall.core.wording import printable

_MAX_IN_A_MESSAGE = 20


class Origin(NamedTuple):
    """Where a value was written. A `remote` source is trusted less than the program's own files."""

    source: str
    line: int | None = None
    remote: bool = False

    def __str__(self) -> str:
        return printable(self.source if self.line is None else f"{self.source}:{self.line}")

    def invalid(self, message: str, fix: str = "", key: str = "") -> "InvalidConfigError":
        """Return the exception for a problem with this source or line, or with its `key`."""
        return invalid(ConfigProblem(self, key, message, fix))


@dataclass(frozen=True, slots=True)
class ConfigProblem:
    """One error or warning. `unmapped` is set if an entry in `names=` would fix it."""

    origin: Origin
    key: str
    message: str
    fix: str = ""
    severity: Literal["error", "warning"] = "error"
    unmapped: str | None = None

    def __str__(self) -> str:
        where = f"{self.origin}: {self.key}" if self.key else str(self.origin)
        return printable(f"{where}: {self.message}. {self.fix}".rstrip())


class InvalidConfigError(ConfigError):
    """A `ConfigError` that also has its problems as a list, for `seawall check`."""

    problems: Sequence[ConfigProblem] = ()


def invalid(*problems: ConfigProblem, heading: str = "") -> InvalidConfigError:
    """An error that lists `problems`."""
    error = InvalidConfigError(listing([str(each) for each in problems], heading))
    error.problems = problems
    return error


def listing(lines: Sequence[str], heading: str = "") -> str:
    """Join several problems into one message of bounded length."""
    shown = list(lines[:_MAX_IN_A_MESSAGE])
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown):,} more; `seawall check` lists them all")
    return "\n  ".join([heading, *shown]) if heading else "\n".join(shown)


def camel(name: str) -> str:
    """`max_attempts` as Resilience4j's documentation spells it."""
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def nearest(name: str, candidates: Iterable[str], most: int = 1) -> list[str]:
    """The candidates that `name` may be a misspelling of."""
    import difflib

    by_relaxed = {relaxed(each): each for each in candidates}
    close = difflib.get_close_matches(relaxed(name[:200]), by_relaxed, most, cutoff=0.7)
    return [by_relaxed[each] for each in close]
