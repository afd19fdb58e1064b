"""`Report`: the result of a simulation, which `simulate` returns to the user.

It has the totals, and the same figures over time. `terminal.py` and `image.py` display it.

- A *slice* is a short period of the simulated time, with the outcomes of the calls that arrived in
  it.
- *Offered* calls are those that arrived. The *load* is the requests that reached the dependency,
  retries included. Their ratio is the *amplification*.

See `scenario.py` for *scenario*.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from seawall.simulation.recovery import (
    CallCounts,
    Recovery,
    first_normal_slice,
    lowest_likely_share,
)
from seawall.simulation.scenario import Scenario

# The fewest calls, before the incidents and after them, that can tell a recovery from chance.
_MIN_CALLS_BEFORE, _MIN_CALLS_AFTER = 30, 50
# At this rate or more, too few calls before an incident means that it starts with the run.
_MIN_BUSY_RATE = 10
# If less of the traffic is answered in normal times, there is no normal to return to.
_MIN_NORMAL_SHARE = 0.5


class Outcome(StrEnum):
    """How a call ended, as its caller sees it.

    `STALE` is an earlier result from `LastGood`. `REFUSED` means that a policy rejected the call.
    `TIMED_OUT` comes from a time limiter. `LATE` means that the caller's own timeout passed first.
    """

    ANSWERED = "answered"
    STALE = "stale"
    FAILED = "failed"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    LATE = "late"


@dataclass
class Slice:
    """The calls that arrived from `start`, in seconds, until the next slice, whenever they ended.

    `load` is the number of calls that reached the dependency in that time. `open_share` is the
    share of breakers that were open at its end. `limit` is the sum of the adaptive bulkheads'
    limits. Those two are `None` if there is no such policy.
    """

    start: float
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    load: int = 0
    open_share: float | None = None
    limit: int | None = None

    @property
    def offered(self) -> int:
        """The number of calls that arrived."""
        return self.outcomes.total()

    def share(self, outcome: Outcome) -> float:
        """Return the share of the calls, from 0 to 1, that had this outcome."""
        return self.outcomes[outcome] / self.offered if self.offered else 0.0

    def latency(self, percentile: float) -> float | None:
        """Return this percentile of the fresh answers' latency in seconds, or `None` if none."""
        ranked = sorted(self.latencies)
        return ranked[math.ceil(len(ranked) * percentile / 100) - 1] if ranked else None


@dataclass
class Report:
    """The result of `simulate`. Times are in seconds, and `step` is the length of a slice."""

    scenario: Scenario
    processes: int
    seed: int
    policies: list[str]
    step: float
    timeline: list[Slice]
    opened_at: list[float]
    # All requests, with those that the last calls sent after the timeline's end.
    load: int

    @property
    def total(self) -> Slice:
        """The whole run as one slice."""
        return replace(merged(self.timeline), load=self.load)

    @property
    def during_incidents(self) -> Slice:
        """The slices during incidents, merged into one."""
        incidents = self.scenario.incidents
        return merged(
            [
                each
                for each in self.timeline
                if any(one.start <= each.start + self.step / 2 < one.end for one in incidents)
            ]
        )

    @property
    def time_to_trip(self) -> float | None:
        """Seconds from the start of the first incident until a breaker opened, or `None`."""
        start, _ = self.scenario.incident_span or (0.0, 0.0)
        return next((time - start for time in self.opened_at if time >= start), None)

    @property
    def before_incidents(self) -> Slice:
        """The first 75% of the time before the first incident, or the whole run if it has none."""
        # Calls that arrive just before an incident may already end in it.
        start, _ = self.scenario.incident_span or (math.inf, math.inf)
        return merged([each for each in self.timeline if each.start < start * 0.75])

    @property
    def time_to_recover(self) -> float | None:
        """Seconds from the end of the last incident until the service is back to normal.

        Normal is about 95% or more of the share of calls that got a fresh answer before the first
        incident. If the value is `None`, `recovery` says why.
        """
        return self._recovery()[1]

    @property
    def recovery(self) -> Recovery:
        """Whether the service recovered, or why that is unknown."""
        return self._recovery()[0]

    def _recovery(self) -> tuple[Recovery, float | None]:
        """Return `recovery` and `time_to_recover`, which are computed together."""
        if (span := self.scenario.incident_span) is None:
            return Recovery.NO_INCIDENT, None
        end, usual, before = span[1], self.scenario.normal, self.before_incidents
        after = [each for each in self.timeline if each.start + self.step / 2 >= end]
        if before.offered >= _MIN_CALLS_BEFORE:
            share, normal = before.share(Outcome.ANSWERED), lowest_likely_share(_calls(before))
        elif usual.rate >= _MIN_BUSY_RATE:
            share = normal = 1 - usual.error_rate / 100
        else:
            return Recovery.TOO_FEW_CALLS, None
        if share < _MIN_NORMAL_SHARE:
            if before.share(Outcome.REFUSED) > (1 - share) / 2:
                return Recovery.NORMAL_TRAFFIC_REFUSED, None
            return Recovery.NORMAL_TRAFFIC_FAILS, None
        if sum(each.offered for each in after) < _MIN_CALLS_AFTER:
            return Recovery.TOO_FEW_CALLS if after else Recovery.NOT_BY_THE_END, None
        if (index := first_normal_slice([_calls(each) for each in after], normal)) is None:
            return Recovery.NOT_BY_THE_END, None
        return Recovery.RECOVERED, max(after[index].start - end, 0.0) if index else 0.0

    def as_dict(self) -> dict[str, Any]:
        """Return the whole report in a form that `json.dumps` accepts."""
        return {
            "scenario": self.scenario.name,
            "processes": self.processes,
            "seed": self.seed,
            "policies": self.policies,
            **_summary(self.total),
            "before_incidents": _summary(self.before_incidents),
            "during_incidents": _summary(self.during_incidents),
            "time_to_trip": self.time_to_trip,
            "time_to_recover": self.time_to_recover,
            "recovery": self.recovery.value,
            "step": self.step,
            "timeline": [
                {"start": s.start, **_summary(s), "open_share": s.open_share, "limit": s.limit}
                for s in self.timeline
            ],
        }


def merged(slices: list[Slice]) -> Slice:
    """Merge slices into one, with the highest of their open shares and the lowest limit."""
    whole = Slice(slices[0].start if slices else 0.0)
    whole.open_share = max((s.open_share for s in slices if s.open_share is not None), default=None)
    whole.limit = min((s.limit for s in slices if s.limit is not None), default=None)
    for each in slices:
        whole.outcomes.update(each.outcomes)
        whole.latencies += each.latencies
        whole.load += each.load
    return whole


def _calls(part: Slice) -> CallCounts:
    return CallCounts(part.outcomes[Outcome.ANSWERED], part.offered)


def _summary(part: Slice) -> dict[str, Any]:
    return {
        "offered": part.offered,
        **{outcome.value: part.outcomes[outcome] for outcome in Outcome},
        **{f"p{percentile}": part.latency(percentile) for percentile in (50, 95, 99)},
        "load": part.load,
        "amplification": part.load / part.offered if part.offered else None,
    }
