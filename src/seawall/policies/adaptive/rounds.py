"""Measures latency in rounds, each under one limit."""

import math
from enum import Enum, auto
from typing import NamedTuple

from seawall.core.durations import MILLISECOND

# Added to every latency, so that scheduling noise in a very quick call does not look like a queue.
_RESOLUTION = MILLISECOND
_FEWEST_CALLS = 10


class Verdict(Enum):
    ANSWERED = auto()
    OVERLOADED = auto()
    # A failure or a cancellation, whose speed says nothing about load.
    UNRELATED = auto()


class Call:
    """A permit. `crowd` is how many calls were running when it started, itself included."""

    __slots__ = ("crowd", "ended", "started", "verdict")

    def __init__(self, started: int, crowd: int) -> None:
        self.started, self.crowd = started, crowd
        self.ended: int | None = None
        self.verdict = Verdict.ANSWERED


class Reading(NamedTuple):
    """What a round found.

    `cost` is the logarithm of the nanoseconds that an answer took: the geometric mean of latency,
    which a few outliers hardly move, divided by the share of calls that were not lost to overload.
    It is infinite when most were lost. `spread` is its standard deviation over single calls, and
    `error` that of the mean. `crowd` is the typical number of calls in flight, and `used` the most
    of the limit that was ever needed. A `saturated` round held back many calls.
    """

    cost: float
    spread: float
    error: float
    crowd: float
    used: float
    saturated: bool


def seconds_of(cost: float | None) -> float | None:
    """The latency that a cost stands for."""
    if cost is None or cost == math.inf:
        return None
    return max(math.exp(cost) - _RESOLUTION, 0) / 1e9


class Round:
    """Follows the next `size` calls to start.

    Following the next ones to end would favour quick calls, and would mix in calls that were
    admitted under an earlier limit.
    """

    __slots__ = ("_calls", "_endings_due", "_size", "_used", "held_back")

    def __init__(self, size: int) -> None:
        self._size = size
        self._calls: list[Call] = []
        self._used = 0.0
        self._endings_due = 0
        self.held_back = 0

    def started(self, call: Call, share: float) -> None:
        """`share` is the part of the limit that the call's priority may use."""
        self._used = max(self._used, call.crowd / share)
        if len(self._calls) < self._size:
            self._calls.append(call)
            self._endings_due = call.crowd

    def ended(self) -> bool:
        """Note that a call has ended, and tell whether the round is over.

        It is over when as many calls have ended as were running when its last one started. They
        need not be its own, so a call that hangs cannot hold it up.
        """
        self._endings_due -= 1
        return len(self._calls) == self._size and self._endings_due <= 0

    def read(self, now: int) -> Reading | None:
        """Gives `None` if too few calls say anything about load."""
        logs = [
            math.log((now if call.ended is None else call.ended) - call.started + _RESOLUTION)
            for call in self._calls
            if call.verdict is Verdict.ANSWERED
        ]
        answers = len(logs)
        lost = sum(call.verdict is Verdict.OVERLOADED for call in self._calls)
        if answers + lost < _FEWEST_CALLS:
            return None
        crowd = math.exp(sum(math.log(call.crowd) for call in self._calls) / self._size)
        saturated = self.held_back * 10 > self._size
        if lost > answers:
            return Reading(math.inf, 0, 0, crowd, self._used, saturated)
        mean = sum(logs) / answers
        spread = math.sqrt(sum((each - mean) ** 2 for each in logs) / answers + lost / answers)
        cost = mean + math.log1p(lost / answers)
        return Reading(cost, spread, spread / math.sqrt(answers), crowd, self._used, saturated)
