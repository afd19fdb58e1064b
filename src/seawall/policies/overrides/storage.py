"""Writes and reads operators' overrides of circuit breakers in a store.

Users and the command line call `set_override`, `release_override` and `fleet_status`. These block
until the store has answered, and raise `StoreUnavailable` if it does not. Every process polls the
same records and applies them (`controller.py`).

A *command* holds nothing: it closes a breaker once, or releases it. It is stored as an override
that ends when it starts.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from seawall.core.audit import (
    Actor,
    AuditEntry,
    AuditQuery,
    NewEntry,
    StateChanged,
    check_revision,
    with_last_action,
)
from seawall.core.durations import SECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Choice, Duration
from seawall.core.shared_state import (
    FOREVER,
    MICROSECOND,
    RecordWrite,
    SharedRecord,
    SharedState,
    shared_state,
)
from seawall.policies.breaker.state import State

OVERRIDES = "overrides"
PROCESSES = "processes"
TIMEOUT = 10 * SECOND
MAX_TEXT_LENGTH = 500
MAX_OVERRIDES = 1000
# A record is kept this long after its override ends. So a process that was cut off can tell an
# override that has ended from one that the store has lost.
_RETENTION_SECONDS = 7 * 86_400

_STATE = Choice(State.FORCED_OPEN, State.DISABLED, State.METRICS_ONLY, State.CLOSED)
_ACTIONS = {
    State.FORCED_OPEN: "force-open",
    State.DISABLED: "disable",
    State.METRICS_ONLY: "metrics-only",
    State.CLOSED: "close",
}
_PER_SECOND = SECOND // MICROSECOND


@dataclass(frozen=True, slots=True)
class Override:
    """An order to hold the breakers called `name` in `state`.

    `by` is who gave it, and `reason` is why. `since` and `until` are seconds since the epoch.
    `until` is `None` if the override lasts until it is released.
    """

    name: str
    state: State
    by: str
    reason: str
    since: float
    until: float | None

    def holds_at(self, now: float) -> bool:
        """Return whether it is active at `now`. A command to close or to release never is."""
        return self.until is None or max(now, self.since) < self.until


class OverrideDecision(NamedTuple):
    """An override or a release, as it is stored. Of two for one name, the higher `serial` wins.

    The serial is the store's time in microseconds, unless that would not be higher than the last.
    """

    override: Override
    serial: int

    @classmethod
    def after(cls, old: SharedRecord | None, request: "OverrideRequest", now: int) -> Self:
        """Return the decision that replaces the record `old`."""
        last = 0 if old is None else cls.read(request.name, old).serial
        return cls(request.starting_at(now / _PER_SECOND), max(now, last + 1))

    @classmethod
    def read(cls, name: str, record: SharedRecord) -> Self:
        """Decode a stored record."""
        state, by, reason, since, until, *rest = json.loads(record.text)
        serial = rest[0] if rest else round(since * _PER_SECOND)
        return cls(Override(name, State(state), by, reason, since, until), serial)

    def record(self) -> SharedRecord:
        """Encode this decision. The record expires a week after the override ends."""
        _, state, by, reason, since, until = dataclasses.astuple(self.override)
        text = json.dumps([state, by, reason, since, until, self.serial])
        length = FOREVER / _PER_SECOND if until is None else until - since
        return SharedRecord(text, round((since + length + _RETENTION_SECONDS) * _PER_SECOND))


@dataclass(frozen=True, slots=True)
class Process:
    """A live process, and the state of each of its breakers."""

    host: str
    pid: int
    breakers: Mapping[str, State]


@dataclass(frozen=True, slots=True)
class FleetStatus:
    """The `overrides` that are active at the time `now`, by name, and the live `processes`."""

    now: float
    overrides: Mapping[str, Override]
    processes: tuple[Process, ...]
    #: By name: a number that changes with each action on that breaker.
    serials: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)

    def revision_of(self, name: str) -> str:
        """Return the text that names the state of this breaker's override, for `if_revision`."""
        return _revision(self.overrides.get(name), self.serials.get(name, 0))

    @property
    def names(self) -> list[str]:
        """The sorted names of all breakers that are in a process or have an override."""
        return sorted({*self.overrides, *(n for each in self.processes for n in each.breakers)})


@dataclass(frozen=True, slots=True)
class OverrideRequest:
    """A validated request for an override. `duration` is in nanoseconds, and 0 for a command."""

    name: str
    state: State
    by: str
    reason: str
    duration: int | None
    if_revision: str | None = None

    @classmethod
    def checked(
        cls,
        name: str,
        state: State | str,
        duration: DurationLike | None,
        by: str,
        reason: str,
        if_revision: str | None = None,
    ) -> Self:
        """Validate the arguments of `set_override`. Raises `ConfigError`."""
        for label, text in (("name", name), ("by", by), ("reason", reason)):
            if not isinstance(text, str) or len(text) > MAX_TEXT_LENGTH:
                raise ConfigError(f"{label} must be text of up to {MAX_TEXT_LENGTH} characters")
        if not (name and name.isprintable()):
            raise ConfigError(f"{name!r} is not the name of a circuit breaker")
        target: State = _STATE.check("state", state)
        length = None if duration is None else nanos(Duration(SECOND).check("duration", duration))
        length = 0 if target is State.CLOSED else length
        return cls(name, target, by, reason, length, check_revision(if_revision))

    @classmethod
    def to_release(cls, name: str, by: str, reason: str, if_revision: str | None = None) -> Self:
        """Return the command that ends the override of `name`."""
        return dataclasses.replace(
            cls.checked(name, State.FORCED_OPEN, None, by, reason, if_revision), duration=0
        )

    def starting_at(self, now: float) -> Override:
        """Return the override that this request makes at `now`, in seconds since the epoch."""
        until = None if self.duration is None else now + self.duration / SECOND
        return Override(self.name, self.state, self.by, self.reason, now, until)

    @property
    def is_release(self) -> bool:
        return self.duration == 0 and self.state is not State.CLOSED

    def entry(self) -> NewEntry:
        """Return the request's entry in the audit trail."""
        action = "release" if self.is_release else _ACTIONS[self.state]
        details = {"for": describe(self.duration)} if self.duration else {}
        return NewEntry(
            Actor.checked(self.by, self.reason), action, "breaker", self.name, "", details
        )

    def would_change(
        self, held: Override | None, serial: int, read: Callable[[AuditQuery], list[AuditEntry]]
    ) -> bool:
        """Return whether the request changes a breaker that has the active override `held`.

        Raises `StateChanged` if the request has another revision. `read` reads the audit trail.
        """
        if self.if_revision not in (None, _revision(held, serial)):
            title = f"circuit breaker {self.name!r}"
            if held is not None:
                message = f"Already changed: {title} is now held {held.state}"
            else:
                verb = "released" if self.is_release else "changed"
                message = f"Already {verb}: {title} has no override now"
            latest = read(AuditQuery("breaker", self.name, limit=1))
            raise StateChanged(with_last_action(message, latest))
        if held is None:
            return not self.is_release
        return (self.state, self.duration, held.until) != (held.state, None, None)


class OverrideResult(NamedTuple):
    """What a request did. `before` was the active override, and `stored` is what replaced it."""

    changed: bool
    before: Override | None
    stored: Override | None

    @property
    def override(self) -> Override:
        """After a request to hold or close: the new override, or the equal one that stays."""
        override = self.stored or self.before
        assert override is not None
        return override


def set_override(
    store: object,
    name: str,
    state: State | str = State.FORCED_OPEN,
    *,
    duration: DurationLike | None = None,
    by: str = "",
    reason: str = "",
    if_revision: str | None = None,
) -> Override:
    """Hold every breaker called `name` in `state`, for `duration` or until it is released.

    `state` is `FORCED_OPEN`, `DISABLED` or `METRICS_ONLY`. `CLOSED` holds nothing: it ends any
    override and closes each breaker once, even one that had opened by itself.

    The name need not be known yet. To catch a typing error, look in `fleet_status(store).names`.
    Raises `StateChanged` unless `if_revision`, if given, is still `FleetStatus.revision_of(name)`.
    """
    request = OverrideRequest.checked(name, state, duration, by, reason, if_revision)
    return submit(store, request).override


def release_override(
    store: object, name: str, *, by: str = "", reason: str = "", if_revision: str | None = None
) -> Override | None:
    """End the override of `name` and return it, or `None` if there was none.

    Local breakers start again closed, and shared ones return to the fleet's state.
    """
    return submit(store, OverrideRequest.to_release(name, by, reason, if_revision)).before


def submit(store: object, request: OverrideRequest) -> OverrideResult:
    """Store `request` together with its audit entry, unless it would change nothing."""
    shared, name = _shared(store), request.name
    while True:
        seen = shared.read(OVERRIDES, None, TIMEOUT)
        old, held, serial = seen.records.get(name), None, 0
        if old is not None:
            last, serial = OverrideDecision.read(name, old)
            held = last if last.holds_at(seen.now / _PER_SECOND) else None
        changes = request.would_change(held, serial, lambda it: shared.read_audit(it, TIMEOUT))
        decision = OverrideDecision.after(old, request, seen.now)
        is_full = old is None and len(seen.records) >= MAX_OVERRIDES
        if changes and is_full:
            raise ConfigError(
                f"cannot override {name!r}: at most {MAX_OVERRIDES:,} names "
                "can be overridden in a week"
            )
        if changes:
            write = RecordWrite(OVERRIDES, seen, name, decision.record())
            if shared.add_audit(request.entry(), write, TIMEOUT):
                return OverrideResult(True, held, decision.override)
        elif old is not None:
            return OverrideResult(False, held, None)
        # The store may have lost an override that a process will restore, so the release is stored.
        elif is_full or shared.compare_and_swap(
            OVERRIDES, seen, {name: decision.record()}, TIMEOUT
        ):
            return OverrideResult(False, None, decision.override)


def fleet_status(store: object) -> FleetStatus:
    """Return the active overrides, and the processes that have reported in the last 5 seconds."""
    shared = _shared(store)
    now, records = shared.read(OVERRIDES, None, TIMEOUT)
    decisions = [OverrideDecision.read(name, records[name]) for name in sorted(records)]
    processes: dict[tuple[str, int, str], dict[str, State]] = {}
    for record in shared.read(PROCESSES, None, TIMEOUT).records.values():
        run, host, pid, states = json.loads(record.text)
        breakers = processes.setdefault((host, pid, run), {})
        for name, state in states.items():
            breakers[name] = max(State(state), breakers.get(name, State(state)), key=_display_rank)
    return FleetStatus(
        now / _PER_SECOND,
        {each.name: each for each, _ in decisions if each.holds_at(now / _PER_SECOND)},
        tuple(Process(*key[:2], processes[key]) for key in sorted(processes)),
        {each.name: serial for each, serial in decisions},
    )


def _revision(held: Override | None, serial: int) -> str:
    return f"{'free' if held is None else 'held'}-{serial}"


def _display_rank(state: State) -> tuple[bool, bool]:
    """Return a sort key, for a process that has several breakers of one name.

    The highest is shown. A breaker that is not forced open ranks highest, because an operator must
    see that it has not followed. Next comes one that is not closed.
    """
    return state is not State.FORCED_OPEN, state is not State.CLOSED


def _shared(store: object) -> SharedState:
    return shared_state(store, "overrides")
