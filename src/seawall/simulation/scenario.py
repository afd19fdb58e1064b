"""`Scenario`: the input of a simulation, which tests policies against a modelled dependency.

A scenario has the normal `Conditions` (the rate of calls, and the dependency's capacity, latency
and errors), and `Incident`s, which change some conditions for a time. For example,
`Incident(start=30, end=90, error_rate=100)` is an outage of one minute. Users build one in code,
load one from a file, or take one from `built_in`.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import REQUIRED, Duration, Integer, Number, Settings, declared, setting

MAX_CALLS = 3_000_000
_MAX_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True, slots=True)
class Conditions(Settings):
    """The traffic and the dependency at one time. An incident changes some of these values."""

    rate: float = setting(100.0, Number(0, 1e6), "Calls per second, summed over all processes.")
    capacity: int = setting(
        10, Integer(0, 10**6), "How many calls the dependency works on at once."
    )
    backlog: int = setting(
        1000, Integer(0, 10**6), "How many more calls wait in its queue. The rest fail at once."
    )
    latency: float = setting(0.05, Duration(1000), "The median time that the work on a call takes.")
    latency_spread: float = setting(
        2.0, Number(1, 1000), "The 99th percentile of that time, as a multiple of the median."
    )
    error_rate: float = setting(0.0, Number(0, 100), "The percentage of calls that fail.")


@dataclass(frozen=True, kw_only=True, slots=True)
class ScenarioSettings(Settings):
    """The settings that apply to a whole run."""

    duration: float = setting(180.0, Duration(SECOND), "For how long calls arrive, up to a day.")
    patience: float = setting(
        5.0, Duration(MILLISECOND), "The caller's timeout. A slower answer counts as late."
    )
    keys: int = setting(100, Integer(1), "How many different arguments the calls have.")


@dataclass(frozen=True, kw_only=True, slots=True)
class IncidentPeriod(Settings):
    """When an incident starts and ends, in seconds from the start of the run."""

    start: float = setting(REQUIRED, Duration(), "When the incident starts.")
    end: float = setting(REQUIRED, Duration(), "When it ends.")

    def check_consistency(self) -> None:
        if self.end <= self.start:
            raise ConfigError(
                f"end is {describe(nanos(self.end))}, but must be later than start, "
                f"{describe(nanos(self.start))}"
            )


class Incident:
    """From `start` until `end`, the given conditions replace the normal ones."""

    def __init__(self, **changes: Any) -> None:
        times = {key: changes.pop(key) for key in declared(IncidentPeriod) if key in changes}
        span = IncidentPeriod.build("incident", times)
        self.start, self.end = span.start, span.end
        if not changes:
            raise ConfigError(
                f"incident: this incident changes none of {', '.join(declared(Conditions))}"
            )
        checked = Conditions.build("incident", changes)
        self.changes = {name: getattr(checked, name) for name in changes}

    def check_within(self, duration: float) -> None:
        """Raise `ConfigError` unless the incident starts within `duration` seconds."""
        if self.start >= duration:
            raise ConfigError(
                f"incident: start is {describe(nanos(self.start))}, but must be before the end "
                f"of the run, at {describe(nanos(duration))}"
            )


class Interval(NamedTuple):
    """A period, in nanoseconds, in which the conditions do not change."""

    start: int
    end: int
    conditions: Conditions


class Scenario:
    """The input of `simulate`: normal conditions, and incidents that change them for a time.

    The keywords are the keys of a scenario file. If two incidents overlap, the one listed later
    wins.
    """

    def __init__(self, name: str, *incidents: Incident, **settings: Any) -> None:
        self.name, self.incidents = name, incidents
        run_settings = {
            key: settings.pop(key) for key in declared(ScenarioSettings) if key in settings
        }
        self.frame = ScenarioSettings.build("scenario", run_settings)
        self.normal = Conditions.build("scenario", settings)
        self._check()

    def stages(self) -> list[Interval]:
        """Return the run as intervals, split wherever an incident starts or ends."""
        duration = self.frame.duration
        cuts = {min(time, duration) for each in self.incidents for time in (each.start, each.end)}
        stages = []
        for start, end in itertools.pairwise(sorted({0.0, duration, *cuts})):
            changes: dict[str, Any] = {}
            for incident in self.incidents:
                if incident.start <= start < incident.end:
                    changes |= incident.changes
            conditions = dataclasses.replace(self.normal, **changes)
            stages.append(Interval(nanos(start), nanos(end), conditions))
        return stages

    @property
    def incident_span(self) -> tuple[float, float] | None:
        """When the first incident starts and the last one ends, in seconds."""
        if not self.incidents:
            return None
        end = min(max(each.end for each in self.incidents), self.frame.duration)
        return min(each.start for each in self.incidents), end

    def _check(self) -> None:
        """Raise `ConfigError` if the run is too long or too large, or misses an incident."""
        duration = self.frame.duration
        for name in ("duration", "patience"):
            if getattr(self.frame, name) > _MAX_SECONDS:
                raise ConfigError(f"scenario: {name} must be at most 1d")
        for incident in self.incidents:
            incident.check_within(duration)
        calls = sum(each.conditions.rate * (each.end - each.start) for each in self.stages())
        if not 1 <= calls / SECOND <= MAX_CALLS:
            raise ConfigError(
                f"scenario: rate and duration come to {calls / SECOND:,.0f} calls, but a run "
                f"takes from 1 to {MAX_CALLS:,}"
            )


def built_in(name: str, **settings: Any) -> Scenario:
    """Return the scenario "outage", "slowdown", "flaky" or "spike".

    Its incident lasts from a sixth of the duration to a half. `settings` are those of `Scenario`.
    """
    plain = Scenario(name, **settings)
    normal, duration = plain.normal, plain.frame.duration
    changes: dict[str, dict[str, Any]] = {
        "outage": {"error_rate": 100},
        "slowdown": {"latency": normal.latency * 10},
        "flaky": {"error_rate": 30},
        "spike": {"rate": max(3 * normal.capacity / normal.latency, 2 * normal.rate)},
    }
    if name not in changes:
        raise ConfigError(f"the built-in scenarios are {', '.join(BUILT_IN)}, not {name!r}")
    return Scenario(
        name, Incident(start=duration / 6, end=duration / 2, **changes[name]), **settings
    )


BUILT_IN = ("outage", "slowdown", "flaky", "spike")
