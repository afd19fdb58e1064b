"""The entries of the audit trail, and the queries that find them.

An action writes a `NewEntry` to the database. `seawall.audit_trail` and the dashboard read with an
`AuditQuery`, and get `AuditEntry` objects.

A *group* is the entries with one source, kind, action and level. The database keeps a limited
number of each group.

See `actors.py` for `Actor` and *bulk*.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from seawall.core.audit.actors import SOURCES, Actor, storable
from seawall.core.errors import ConfigError
from seawall.core.wording import counted

KINDS = ("breaker", "queue", "job", "run", "schedule", "configuration")
RETENTION_SECONDS = 400 * 86_400
MAX_PAGE_SIZE = 1000
_MAX_DETAIL_LENGTH = 500
MAX_NUMBER = 2**63 - 1

# The level of an entry. `ROUTINE` is an application's own traffic, such as `job.cancel()`. A `PART`
# is one object's share of a bulk action, and is listed only when that object is asked for.
# Every other entry is `NOTABLE`.
NOTABLE, ROUTINE, PART = range(3)

_PAST_TENSE = {
    "force-open": "forced open",
    "metrics-only": "set to metrics only",
    "reset": "reset",
    "transition": "moved",
    "retry": "retried",
    "cancel": "cancelled",
    "signal": "signalled",
    "forget": "removed",
}


class NewEntry(NamedTuple):
    """An entry that is not stored yet. `AuditEntry` explains the fields."""

    actor: Actor
    action: str
    kind: str
    name: str
    id: str = ""
    details: Mapping[str, str] = {}

    @property
    def level(self) -> int:
        """`NOTABLE` or `ROUTINE`."""
        return ROUTINE if self.kind in ("job", "run") and not self.actor.is_operator else NOTABLE

    def group(self, level: int) -> str:
        """Return the entry's group. Many entries in one group do not push out those of another."""
        return f"{self.actor.source}:{self.kind}:{self.action}:{level}"

    def fields(self) -> "tuple[str, str, str, str, str, str, str, dict[str, str]]":
        """Return the fields of an `AuditEntry` from `action` to `details`."""
        details = {key: storable(text[:_MAX_DETAIL_LENGTH]) for key, text in self.details.items()}
        return self.action, self.kind, storable(self.name), self.id, *self.actor[:3], details


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One action in the audit trail. `time` is in seconds since the epoch, by the store's clock.

    `kind` is `breaker`, `queue`, `job`, `run`, `schedule` or `configuration`. `name` is that of the
    breaker, queue or workflow. `id` is the id of the job or run, or the name of the schedule. It is
    empty for a bulk action, which changed `count` jobs or runs.

    `source` is `dashboard`, `actuator`, `cli` or `code`. A later entry has a higher `number`.
    """

    number: int
    time: float
    action: str
    kind: str
    name: str
    id: str
    by: str
    reason: str
    source: str
    details: Mapping[str, str]
    count: int = 1

    @property
    def text(self) -> str:
        """The action in words, such as `paused queue 'emails'`. It has no control characters."""
        verb = _PAST_TENSE.get(self.action) or self.action.removesuffix("e") + "ed"
        if (subject := self.details.get("approval") or self.details.get("signal")) is not None:
            verb += f" {subject!r} {'to' if self.action == 'signal' else 'for'}"
        ending = "".join(f" {it} {self.details[it]}" for it in ("to", "for") if it in self.details)
        return f"{verb} {self._target()}{ending}"

    def _target(self) -> str:
        """Name what the action changed, such as `3 jobs of queue 'emails'`."""
        if self.kind == "configuration":
            return "the configuration"
        if self.kind in ("breaker", "queue"):
            return f"{'circuit breaker' if self.kind == 'breaker' else 'queue'} {self.name!r}"
        objects = f"{self.kind} {self.id!r}" if self.id else counted(self.count, self.kind)
        owner = {"job": "queue ", "run": "workflow "}.get(self.kind, "")
        return f"{objects} of {owner}{self.name!r}" if self.name else objects


class AuditQuery(NamedTuple):
    """Selects the newest `limit` entries whose number is below `before`. `None` matches all."""

    kind: str | None = None
    name: str | None = None
    id: str | None = None
    action: str | None = None
    source: str | None = None
    before: int = MAX_NUMBER
    limit: int = 50
    #: Whether to leave out `ROUTINE` entries.
    only_notable: bool = False

    def checked(self) -> Self:
        """Return this query, or raise `ConfigError`."""
        for label, value, known in (("kind", self.kind, KINDS), ("source", self.source, SOURCES)):
            if value is not None and value not in known:
                raise ConfigError(f"{label} must be one of {', '.join(known)}")
        for label, text in self.filters().items():
            if not isinstance(text, str) or storable(text) != text:
                raise ConfigError(f"{label} must be valid text")
        for label, number, highest in (
            ("limit", self.limit, MAX_PAGE_SIZE),
            ("before", self.before, MAX_NUMBER),
        ):
            if type(number) is not int or not 1 <= number <= highest:
                raise ConfigError(f"{label} must be a whole number from 1 to {highest}")
        return self

    def filters(self) -> dict[str, str]:
        """Return the values that an entry must have, by the name of the field."""
        given = zip(self._fields[:5], self[:5], strict=True)
        return {field: value for field, value in given if value is not None}

    def matches(self, entry: AuditEntry) -> bool:
        """Return whether `entry` passes the filters and `before`."""
        is_equal = (getattr(entry, field) == value for field, value in self.filters().items())
        return entry.number < self.before and all(is_equal)
