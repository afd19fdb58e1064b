"""What a run found: totals, and the same figures for each slice of time."""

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

# The least calls before the incidents, and after them, to tell a recovery from chance.
_MIN_CALLS_BEFORE, _MIN_CALLS_AFTER = 30, 50
# At this rate, too few calls before an incident means that it starts with the run.
_BRISK_RATE = 10
# If less of the traffic is answered in normal times, there is no normal to return to.
_MIN_NORMAL_SHARE = 0.5


class Outcome(StrEnum):
    """How a call ended, as its caller sees it."""

    ANSWERED = "answered"
    STALE = "stale"
    FAILED = "failed"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    LATE = "late"


@dataclass
class Slice:
    """The calls that arrived from `start`, in seconds, until the next slice, however late they end.

    `load` is the calls that reached the dependency in that time. `open_share` is the share of
    breakers that were open at its end and `limit` the sum of adaptive limits, where there are any.
    """

    start: float
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    load: int = 0
    open_share: float | None = None
    limit: int | None = None

    @property
    def offered(self) -> int:
        return self.outcomes.total()

    def share(self, outcome: Outcome) -> float:
        """The part of the calls, from 0 to 1, that ended so."""
        return self.outcomes[outcome] / self.offered if self.offered else 0.0

    def latency(self, percentile: float) -> float | None:
        """The seconds within which this percentage of the fresh answers came."""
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
        """The slices in which an incident is on, as one."""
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
        """From the start of the first incident until a breaker opened. `None` if none did."""
        start, _ = self.scenario.trouble or (0.0, 0.0)
        return next((time - start for time in self.opened_at if time >= start), None)

    @property
    def before_incidents(self) -> Slice:
        """The slices of normal traffic at the start, as one. Without an incident, the whole run."""
        # Calls that arrive just before an incident may already end in it.
        end = math.inf if self.scenario.trouble is None else self.scenario.trouble[0] * 0.75
        return merged([each for each in self.timeline if each.start < end])

    @property
    def time_to_recover(self) -> float | None:
        """From the end of the last incident until fresh answers stay within about 95% of normal.

        Normal is the share of calls answered before the first incident. If it is `None`, `recovery`
        says why.
        """
        return self._recovery()[1]

    @property
    def recovery(self) -> Recovery:
        """Whether service recovered, or why that cannot be told."""
        return self._recovery()[0]

    def _recovery(self) -> tuple[Recovery, float | None]:
        if self.scenario.trouble is None:
            return Recovery.NO_INCIDENT, None
        end, usual, before = self.scenario.trouble[1], self.scenario.normal, self.before_incidents
        after = [each for each in self.timeline if each.start + self.step / 2 >= end]
        if before.offered >= _MIN_CALLS_BEFORE:
            share, normal = before.share(Outcome.ANSWERED), lowest_likely_share(_calls(before))
        elif usual.rate >= _BRISK_RATE:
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
        """Everything, in a form that `json.dumps` takes."""
        return {
            "scenario": self.scenario.name,
            "processes": self.processes,
            "seed": self.seed,
            "policies": self.policies,
            **_figures(self.total),
            "before_incidents": _figures(self.before_incidents),
            "during_incidents": _figures(self.during_incidents),
            "time_to_trip": self.time_to_trip,
            "time_to_recover": self.time_to_recover,
            "recovery": self.recovery.value,
            "step": self.step,
            "timeline": [
                {"start": s.start, **_figures(s), "open_share": s.open_share, "limit": s.limit}
                for s in self.timeline
            ],
        }


def merged(slices: list[Slice]) -> Slice:
    """Several slices as one, with the highest of their open shares and the lowest limit."""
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


def _figures(part: Slice) -> dict[str, Any]:
    return {
        "offered": part.offered,
        **{outcome.value: part.outcomes[outcome] for outcome in Outcome},
        **{f"p{percentile}": part.latency(percentile) for percentile in (50, 95, 99)},
        "load": part.load,
        "amplification": part.load / part.offered if part.offered else None,
    }
