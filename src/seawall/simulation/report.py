"""What a run found: totals, and the same figures for each slice of time."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from seawall.simulation.scenario import Scenario

# Service counts as restored from the time when it stays this close to normal.
_RESTORED = 0.95
_CALLS_TO_JUDGE = 50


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
    def time_to_recover(self) -> float | None:
        """From the end of the last incident until fresh answers stay within 95% of normal.

        Normal is the share of calls answered before the first incident. `None` if that never holds.
        """
        if self.scenario.trouble is None:
            return None
        start, end = self.scenario.trouble
        # Calls that arrive just before an incident may already end in it.
        before = merged([each for each in self.timeline if each.start < start * 0.75])
        normal = before.outcomes[Outcome.ANSWERED] / before.offered if before.offered else 1.0
        after = [each for each in self.timeline if each.start + self.step / 2 >= end]
        recovered_at, answered, offered = None, 0, 0
        for each in reversed(after):
            answered, offered = answered + each.outcomes[Outcome.ANSWERED], offered + each.offered
            # Three standard deviations, so that a dependency's usual errors are not a relapse.
            chance = 3 * math.sqrt(offered * normal * (1 - normal))
            if answered < offered * normal * _RESTORED - chance:
                break
            if offered >= _CALLS_TO_JUDGE or each is after[0]:
                recovered_at, answered, offered = each.start, 0, 0
        return None if recovered_at is None else max(recovered_at - end, 0.0)

    def as_dict(self) -> dict[str, Any]:
        """Everything, in a form that `json.dumps` takes."""
        return {
            "scenario": self.scenario.name,
            "processes": self.processes,
            "seed": self.seed,
            "policies": self.policies,
            **_figures(self.total),
            "during_incidents": _figures(self.during_incidents),
            "time_to_trip": self.time_to_trip,
            "time_to_recover": self.time_to_recover,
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


def _figures(part: Slice) -> dict[str, Any]:
    return {
        "offered": part.offered,
        **{outcome.value: part.outcomes[outcome] for outcome in Outcome},
        **{f"p{percentile}": part.latency(percentile) for percentile in (50, 95, 99)},
        "load": part.load,
        "amplification": part.load / part.offered if part.offered else None,
    }
