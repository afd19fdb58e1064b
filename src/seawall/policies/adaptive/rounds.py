"""Measures latency in rounds, each under one limit."""

import math
from enum import Enum, auto
from typing import NamedTuple

from seawall.core.abandoned import AbandonScope
from seawall.core.durations import MILLISECOND

# Added to every latency, so that scheduling noise in a very quick call does not look like a queue.
_RESOLUTION = MILLISECOND
_MIN_CALLS = 10
# A round stops replacing unrelated failures once this many times its size have started.
_MAX_STARTS_PER_PLACE = 50


class LoadSignal(Enum):
    ANSWERED = auto()
    OVERLOADED = auto()
    # A failure or a cancellation, whose speed says nothing about load.
    UNRELATED = auto()


class CallSample:
    """A permit. `crowd` is how many calls were running when it started, itself included."""

    __slots__ = ("crowd", "ended", "is_paused", "scope", "started", "verdict")

    def __init__(self, started: int, crowd: int) -> None:
        self.started, self.crowd = started, crowd
        self.ended: int | None = None
        self.verdict = LoadSignal.ANSWERED
        # While the call waits for its own client, its age is not the dependency's latency.
        self.is_paused = False
        self.scope: AbandonScope | None = None


class RoundResult(NamedTuple):
    """What a round found.

    `cost` is the logarithm of the nanoseconds that an answer took: the geometric mean of latency,
    which a few outliers hardly move, divided by the share of calls that were not lost to overload.
    It is infinite when most were lost. `spread` is its standard deviation over single calls, and
    `error` that of the mean. `crowd` is the typical number of calls in flight, and `used` the most
    of the limit that was ever needed. A `saturated` round held back many calls. `lost` is the
    share of calls that were lost to overload.
    """

    cost: float
    spread: float
    error: float
    crowd: float
    used: float
    saturated: bool
    lost: float


def cost_of(call: CallSample, now: int) -> float:
    """The cost of one call, or of its time so far."""
    return math.log((now if call.ended is None else call.ended) - call.started + _RESOLUTION)


def seconds_of(cost: float | None) -> float | None:
    """The latency that a cost stands for."""
    if cost is None or cost == math.inf:
        return None
    return max(math.exp(cost) - _RESOLUTION, 0) / 1e9


class Round:
    """Follows the next `size` calls to start.

    Following the next ones to end would favour quick calls, and would mix in calls that were
    admitted under an earlier limit. A call that says nothing about load gives its place to the
    next, or many quick failures would leave too few to measure.
    """

    __slots__ = ("_calls", "_endings_due", "_size", "_starts", "_used", "held_back")

    def __init__(self, size: int) -> None:
        self._size = size
        self._calls: dict[CallSample, None] = {}
        self._starts = 0
        self._used = 0.0
        self._endings_due = 0
        self.held_back = 0

    def started(self, call: CallSample, share: float) -> None:
        """`share` is the part of the limit that the call's priority may use."""
        self._used = max(self._used, call.crowd / share)
        if len(self._calls) < self._size:
            self._calls[call] = None
            self._starts += 1
            self._endings_due = call.crowd

    def ended(self, call: CallSample) -> bool:
        """Note that a call has ended, and tell whether the round is over.

        It is over when as many calls have ended as were running when its last one started. They
        need not be its own, so a call that hangs cannot hold it up.
        """
        self._endings_due -= 1
        if (
            call.verdict is LoadSignal.UNRELATED
            and self._starts < _MAX_STARTS_PER_PLACE * self._size
        ):
            self._calls.pop(call, None)
        return len(self._calls) == self._size and self._endings_due <= 0

    def read(self, now: int) -> RoundResult | None:
        """Gives `None` if too few calls say anything about load."""
        logs = [
            cost_of(call, now)
            for call in self._calls
            if call.verdict is LoadSignal.ANSWERED and not call.is_paused
        ]
        answers = len(logs)
        lost = sum(call.verdict is LoadSignal.OVERLOADED for call in self._calls)
        if answers + lost < _MIN_CALLS:
            return None
        crowd = math.exp(sum(math.log(call.crowd) for call in self._calls) / self._size)
        saturated, share = self.held_back * 10 > self._starts, lost / (answers + lost)
        if lost > answers:
            return RoundResult(math.inf, 0, 0, crowd, self._used, saturated, share)
        mean = sum(logs) / answers
        spread = math.sqrt(sum((each - mean) ** 2 for each in logs) / answers + lost / answers)
        cost = mean + math.log1p(lost / answers)
        error = spread / math.sqrt(answers)
        return RoundResult(cost, spread, error, crowd, self._used, saturated, share)
