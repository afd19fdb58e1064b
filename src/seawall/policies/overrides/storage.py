"""An operator's overrides of circuit breakers, as they are kept in a store.

Every process that follows that store obeys them: see `controller.py`. All functions here block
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
# A record outlasts its override by this many seconds. So a process that was cut off can tell an
# override that has ended from one that the store has lost.
_REMEMBERED = 7 * 86_400

_STATE = Choice(State.FORCED_OPEN, State.DISABLED, State.METRICS_ONLY, State.CLOSED)
_PER_SECOND = SECOND // MICROSECOND


@dataclass(frozen=True, slots=True)
class Override:
    """The breakers called `name` are held in `state`, by whom and why.

    `since` and `until` are seconds since the epoch; `until` is `None` for "until released".
    """

    name: str
    state: State
    by: str
    reason: str
    since: float
    until: float | None

    def holds_at(self, now: float) -> bool:
        """An order to close, or to release, ends as it begins, and so never holds."""
        return self.until is None or max(now, self.since) < self.until


class OverrideDecision(NamedTuple):
    """An override or a release, as it is stored. Of two for one name, the higher `serial` wins.

    The serial is the store's time in microseconds, unless that would not be higher than the last.
    """

    override: Override
    serial: int

    @classmethod
    def after(cls, old: SharedRecord | None, order: "OverrideRequest", now: int) -> Self:
        last = 0 if old is None else cls.read(order.name, old).serial
        return cls(order.given_at(now / _PER_SECOND), max(now, last + 1))

    @classmethod
    def read(cls, name: str, record: SharedRecord) -> Self:
        state, by, reason, since, until, *rest = json.loads(record.text)
        serial = rest[0] if rest else round(since * _PER_SECOND)
        return cls(Override(name, State(state), by, reason, since, until), serial)

    def record(self) -> SharedRecord:
        it = self.override
        text = json.dumps([it.state, it.by, it.reason, it.since, it.until, self.serial])
        kept = FOREVER / _PER_SECOND if it.until is None else it.until - it.since
        return SharedRecord(text, round((it.since + kept + _REMEMBERED) * _PER_SECOND))


@dataclass(frozen=True, slots=True)
class Process:
    """A live process, and the state of each of its breakers."""

    host: str
    pid: int
    breakers: Mapping[str, State]


@dataclass(frozen=True, slots=True)
class FleetStatus:
    """The `overrides` in force at the time `now`, by name, and the live `processes`."""

    now: float
    overrides: Mapping[str, Override]
    processes: tuple[Process, ...]

    @property
    def names(self) -> list[str]:
        """The names of all the breakers that a process has or an override is for, sorted."""
        return sorted({*self.overrides, *(n for each in self.processes for n in each.breakers)})


@dataclass(frozen=True, slots=True)
class OverrideRequest:
    """A checked request for an override, which is to last `duration` nanoseconds."""

    name: str
    state: State
    by: str
    reason: str
    duration: int | None

    @classmethod
    def checked(
        cls, name: str, state: State | str, duration: DurationLike | None, by: str, reason: str
    ) -> Self:
        for label, text in (("name", name), ("by", by), ("reason", reason)):
            if not isinstance(text, str) or len(text) > MAX_TEXT_LENGTH:
                raise ConfigError(f"{label} must be text of up to {MAX_TEXT_LENGTH} characters")
        if not (name and name.isprintable()):
            raise ConfigError(f"{name!r} is not the name of a circuit breaker")
        target: State = _STATE.check("state", state)
        lasts = None if duration is None else nanos(Duration(SECOND).check("duration", duration))
        return cls(name, target, by, reason, 0 if target is State.CLOSED else lasts)

    @classmethod
    def to_release(cls, name: str, by: str, reason: str) -> Self:
        return dataclasses.replace(
            cls.checked(name, State.FORCED_OPEN, None, by, reason), duration=0
        )

    def given_at(self, now: float) -> Override:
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
    order, shared = OverrideRequest.checked(name, state, duration, by, reason), _shared(store)
    standing = shared.read(OVERRIDES, None, TIMEOUT).records
    if name not in standing and len(standing) >= MAX_OVERRIDES:
        raise ConfigError(
            f"{MAX_OVERRIDES:,} names were overridden in the last week, which is the most"
        )

    def replace(old: SharedRecord | None, now: int) -> tuple[SharedRecord, Override]:
        decision = OverrideDecision.after(old, order, now)
        return decision.record(), decision.override

    return shared.update_record(OVERRIDES, name, replace, TIMEOUT)


def release_override(
    store: object, name: str, *, by: str = "", reason: str = ""
) -> Override | None:
    """End the override of `name`, and give it, or `None` if there was none.

    Local breakers start again closed, and shared ones return to the fleet's state.
    """
    order, shared = OverrideRequest.to_release(name, by, reason), _shared(store)
    has_room = len(shared.read(OVERRIDES, None, TIMEOUT).records) < MAX_OVERRIDES

    def end(old: SharedRecord | None, now: int) -> tuple[SharedRecord | None, Override | None]:
        override = None if old is None else OverrideDecision.read(name, old).override
        release = OverrideDecision.after(old, order, now).record()
        if override is None:
            # The store may have lost an override that a process will restore.
            return release if has_room else None, None
        return (release, override) if override.holds_at(now / _PER_SECOND) else (None, None)

    return shared.update_record(OVERRIDES, name, end, TIMEOUT)


def fleet_status(store: object) -> FleetStatus:
    """The overrides, and what each process that has reported in the last 5 s says of itself."""
    shared = _shared(store)
    now, records = shared.read(OVERRIDES, None, TIMEOUT)
    overrides = (OverrideDecision.read(name, records[name]).override for name in sorted(records))
    processes: dict[tuple[str, int, str], dict[str, State]] = {}
    for record in shared.read(PROCESSES, None, TIMEOUT).records.values():
        run, host, pid, states = json.loads(record.text)
        breakers = processes.setdefault((host, pid, run), {})
        for name, state in states.items():
            breakers[name] = max(State(state), breakers.get(name, State(state)), key=_is_news)
    return FleetStatus(
        now / _PER_SECOND,
        {each.name: each for each in overrides if each.holds_at(now / _PER_SECOND)},
        tuple(Process(*key[:2], processes[key]) for key in sorted(processes)),
    )


def _is_news(state: State) -> tuple[bool, bool]:
    """Of a process's breakers with one name, one that is not held is shown, above all if open."""
    return state is not State.FORCED_OPEN, state is not State.CLOSED


def _shared(store: object) -> SharedState:
    return shared_state(store, "overrides")
