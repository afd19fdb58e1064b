"""Measures a dependency's latency for `AdaptiveBulkhead`, which adjusts its concurrency limit.

A *round* is a sample of calls that started under the same limit. `LimitController` starts a
`Round`, reports each call's start and end to it, and computes the next limit from its
`RoundResult`. A call is *lost* if it ended in a sign of overload, such as a timeout or a 503.
Latencies are stored as logarithms of nanoseconds.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

from seawall.core.abandoned import AbandonScope
from seawall.core.durations import MILLISECOND

# Added to every latency, so that scheduling noise in a very quick call does not look like a queue.
_RESOLUTION = MILLISECOND
_MIN_CALLS = 10
# A round stops replacing unrelated failures once this many times its size have started.
_MAX_STARTS_PER_SAMPLE = 50


class LoadSignal(Enum):
    """What the outcome of a call says about the dependency's load."""

    ANSWERED = auto()
    OVERLOADED = auto()
    # A failure or a cancellation, whose speed says nothing about load.
    UNRELATED = auto()


class CallSample:
    """One admitted call. The bulkhead keeps this object until the call ends.

    `in_flight` is how many calls were running when it started, itself included. `scope` collects
    the work that the call leaves running after a timeout.
    """

    __slots__ = ("ended", "in_flight", "is_paused", "scope", "signal", "started")

    def __init__(self, started: int, in_flight: int) -> None:
        self.started, self.in_flight = started, in_flight
        self.ended: int | None = None
        self.signal = LoadSignal.ANSWERED
        # While the call waits for its own client, its age is not the dependency's latency.
        self.is_paused = False
        self.scope: AbandonScope | None = None


class RoundResult(NamedTuple):
    """The measurements of one round.

    - `log_latency`: the logarithm of the nanoseconds per answer. It is the geometric mean of
      latency, which a few outliers hardly move, divided by the share of calls that were not lost to
      overload. It is infinite if most calls were lost.

    - `spread`, `error`: its standard deviation over single calls, and the standard error of its
      mean.

    - `in_flight`: the typical number of calls in flight.

    - `used`: the largest part of the limit that was needed.

    - `saturated`: whether many calls found no free permit.

    - `lost`: the share of calls that were lost to overload.
    """

    log_latency: float
    spread: float
    error: float
    in_flight: float
    used: float
    saturated: bool
    lost: float


def log_latency_of(call: CallSample, now: int) -> float:
    """Return the logarithm of a call's latency, or of its age if it is still running."""
    return math.log((now if call.ended is None else call.ended) - call.started + _RESOLUTION)


def seconds_of(log_latency: float | None) -> float | None:
    """Convert a logarithmic latency to seconds."""
    if log_latency is None or log_latency == math.inf:
        return None
    return max(math.exp(log_latency) - _RESOLUTION, 0) / 1e9


class Round:
    """Measures the next `size` calls to start.

    Measuring the next calls to end would favour quick calls, and would include calls that were
    admitted under an earlier limit. A call that says nothing about load is replaced by the next
    one. Otherwise many quick failures would leave too few calls to measure.
    """

    __slots__ = ("_calls", "_endings_due", "_size", "_starts", "_used", "denied")

    def __init__(self, size: int) -> None:
        self._size = size
        self._calls: dict[CallSample, None] = {}
        self._starts = 0
        self._used = 0.0
        self._endings_due = 0
        self.denied = 0

    def started(self, call: CallSample, share: float) -> None:
        """Record a call's start. `share` is the part of the limit that its priority may use."""
        self._used = max(self._used, call.in_flight / share)
        if len(self._calls) < self._size:
            self._calls[call] = None
            self._starts += 1
            self._endings_due = call.in_flight

    def ended(self, call: CallSample) -> bool:
        """Record a call's end, and return whether the round is over.

        It is over when as many calls have ended as were running when its last call started. Any
        calls count, so one that hangs cannot delay the round.
        """
        self._endings_due -= 1
        if (
            call.signal is LoadSignal.UNRELATED
            and self._starts < _MAX_STARTS_PER_SAMPLE * self._size
        ):
            self._calls.pop(call, None)
        return len(self._calls) == self._size and self._endings_due <= 0

    def read(self, now: int) -> RoundResult | None:
        """Return the measurements, or `None` if too few calls say anything about load."""
        logs = [
            log_latency_of(call, now)
            for call in self._calls
            if call.signal is LoadSignal.ANSWERED and not call.is_paused
        ]
        answers = len(logs)
        lost = sum(call.signal is LoadSignal.OVERLOADED for call in self._calls)
        if answers + lost < _MIN_CALLS:
            return None
        in_flight = math.exp(sum(math.log(call.in_flight) for call in self._calls) / self._size)
        saturated, share = self.denied * 10 > self._starts, lost / (answers + lost)
        if lost > answers:
            return RoundResult(math.inf, 0, 0, in_flight, self._used, saturated, share)
        mean = sum(logs) / answers
        spread = math.sqrt(sum((each - mean) ** 2 for each in logs) / answers + lost / answers)
        log_latency = mean + math.log1p(lost / answers)
        error = spread / math.sqrt(answers)
        return RoundResult(log_latency, spread, error, in_flight, self._used, saturated, share)
