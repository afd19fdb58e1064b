"""A circuit breaker's metrics, and the running totals behind them.

Users get a `CircuitBreakerMetrics` from `breaker.metrics`, and the exporters read the same object.
The breaker keeps one `DurationRecorder` for each outcome: successful, failed and ignored.
"""

from dataclasses import dataclass

from seawall.core.durations import SECOND

_MAX_DURATION_WINDOW = 60 * SECOND


@dataclass(frozen=True, slots=True)
class CallTotals:
    """The calls with one outcome since the breaker was built.

    `seconds` is their total duration. `longest` covers only the last minute or two.
    """

    count: int
    seconds: float
    longest: float


@dataclass(frozen=True, slots=True)
class CircuitBreakerMetrics:
    """A snapshot of a breaker's current window, and totals that no transition clears.

    Rates are percentages, or `None` while the window has fewer calls than the minimum. `keys` is
    how many keys this process holds, and `open_keys` how many of those are not closed.
    """

    failure_rate: float | None
    slow_call_rate: float | None
    buffered_calls: int
    successful_calls: int
    failed_calls: int
    slow_calls: int
    slow_successful_calls: int
    slow_failed_calls: int
    not_permitted_calls: int
    total_successful: CallTotals
    total_failed: CallTotals
    total_ignored: CallTotals
    total_not_permitted: int
    keys: int = 0
    open_keys: int = 0


class DurationRecorder:
    """Adds up calls and their durations, in nanoseconds.

    `read` starts a new window for the longest duration once a minute, and reports the last two.
    """

    __slots__ = ("_previous_longest", "_rotates_at", "count", "longest", "total")

    def __init__(self) -> None:
        self.count = self.total = self.longest = self._previous_longest = self._rotates_at = 0

    def add(self, duration: int) -> None:
        self.count += 1
        self.total += duration
        self.longest = max(self.longest, duration)

    def read(self, now: int) -> CallTotals:
        if now >= self._rotates_at:
            self._previous_longest, self.longest = self.longest, 0
            self._rotates_at = now + _MAX_DURATION_WINDOW
        longest = max(self.longest, self._previous_longest)
        return CallTotals(self.count, self.total / SECOND, longest / SECOND)
