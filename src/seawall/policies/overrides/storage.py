"""Writes and reads an operator's overrides of circuit breakers in a store.

Every process that follows the store applies them: see `controller.py`. The functions here block
until the store has answered, and raise `StoreUnavailable` if it does not.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from seawall.core.durations import SECOND, DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Choice, Duration
from seawall.core.shared_state import FOREVER, MICROSECOND, SharedRecord, SharedState, shared_state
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
_PER_SECOND = SECOND // MICROSECOND


@dataclass(frozen=True, slots=True)
class Override:
    """An override that holds the breakers called `name` in `state`. `by` and `reason` say who and
    why.

    `since` and `until` are seconds since the epoch. `until` is `None` if it lasts until released.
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
        state, by, reason, since, until, *rest = json.loads(record.text)
        serial = rest[0] if rest else round(since * _PER_SECOND)
        return cls(Override(name, State(state), by, reason, since, until), serial)

    def record(self) -> SharedRecord:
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

    @classmethod
    def checked(
        cls, name: str, state: State | str, duration: DurationLike | None, by: str, reason: str
    ) -> Self:
        """Validate the arguments of `set_override`. Raises `ConfigError`."""
        for label, text in (("name", name), ("by", by), ("reason", reason)):
            if not isinstance(text, str) or len(text) > MAX_TEXT_LENGTH:
                raise ConfigError(f"{label} must be text of up to {MAX_TEXT_LENGTH} characters")
        if not (name and name.isprintable()):
            raise ConfigError(f"{name!r} is not the name of a circuit breaker")
        target: State = _STATE.check("state", state)
        length = None if duration is None else nanos(Duration(SECOND).check("duration", duration))
        return cls(name, target, by, reason, 0 if target is State.CLOSED else length)

    @classmethod
    def to_release(cls, name: str, by: str, reason: str) -> Self:
        """Return the command that ends the override of `name`."""
        return dataclasses.replace(
            cls.checked(name, State.FORCED_OPEN, None, by, reason), duration=0
        )

    def starting_at(self, now: float) -> Override:
        until = None if self.duration is None else now + self.duration / SECOND
        return Override(self.name, self.state, self.by, self.reason, now, until)


def set_override(
    store: object,
    name: str,
    state: State | str = State.FORCED_OPEN,
    *,
    duration: DurationLike | None = None,
    by: str = "",
    reason: str = "",
) -> Override:
    """Hold every breaker called `name` in `state`, for `duration` or until it is released.

    `state` is `FORCED_OPEN`, `DISABLED` or `METRICS_ONLY`. `CLOSED` holds nothing: it ends any
    override and closes each breaker once, even one that had opened by itself.

    The name need not be known yet. To catch a typing error, look in `fleet_status(store).names`.
    """
    request, shared = OverrideRequest.checked(name, state, duration, by, reason), _shared(store)
    existing = shared.read(OVERRIDES, None, TIMEOUT).records
    if name not in existing and len(existing) >= MAX_OVERRIDES:
        raise ConfigError(
            f"cannot override {name!r}: at most {MAX_OVERRIDES:,} names can be overridden in a week"
        )

    def replace(old: SharedRecord | None, now: int) -> tuple[SharedRecord, Override]:
        decision = OverrideDecision.after(old, request, now)
        return decision.record(), decision.override

    return shared.update_record(OVERRIDES, name, replace, TIMEOUT)


def release_override(
    store: object, name: str, *, by: str = "", reason: str = ""
) -> Override | None:
    """End the override of `name` and return it, or `None` if there was none.

    Local breakers start again closed, and shared ones return to the fleet's state.
    """
    request, shared = OverrideRequest.to_release(name, by, reason), _shared(store)
    has_room = len(shared.read(OVERRIDES, None, TIMEOUT).records) < MAX_OVERRIDES

    def end(old: SharedRecord | None, now: int) -> tuple[SharedRecord | None, Override | None]:
        override = None if old is None else OverrideDecision.read(name, old).override
        release = OverrideDecision.after(old, request, now).record()
        if override is None:
            # The store may have lost an override that a process will restore.
            return release if has_room else None, None
        return (release, override) if override.holds_at(now / _PER_SECOND) else (None, None)

    return shared.update_record(OVERRIDES, name, end, TIMEOUT)


def fleet_status(store: object) -> FleetStatus:
    """Return the active overrides, and the processes that have reported in the last 5 seconds."""
    shared = _shared(store)
    now, records = shared.read(OVERRIDES, None, TIMEOUT)
    overrides = (OverrideDecision.read(name, records[name]).override for name in sorted(records))
    processes: dict[tuple[str, int, str], dict[str, State]] = {}
    for record in shared.read(PROCESSES, None, TIMEOUT).records.values():
        run, host, pid, states = json.loads(record.text)
        breakers = processes.setdefault((host, pid, run), {})
        for name, state in states.items():
            breakers[name] = max(State(state), breakers.get(name, State(state)), key=_display_rank)
    return FleetStatus(
        now / _PER_SECOND,
        {each.name: each for each in overrides if each.holds_at(now / _PER_SECOND)},
        tuple(Process(*key[:2], processes[key]) for key in sorted(processes)),
    )


def _display_rank(state: State) -> tuple[bool, bool]:
    """Rank a process's breakers that have one name. The highest is shown.

    One that is not forced open ranks higher, and then one that is not closed.
    """
    return state is not State.FORCED_OPEN, state is not State.CLOSED


def _shared(store: object) -> SharedState:
    return shared_state(store, "overrides")
