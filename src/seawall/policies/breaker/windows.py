"""The sliding window in which a circuit breaker counts the outcomes of its recent calls.

The breaker's `StateMachine` adds calls with `record`. It then compares the rates from `read` with
its thresholds. Times are in nanoseconds.

Every call takes the next number from the counter `numbers`, and only *bad* (failed or slow) calls
are stored. So a good call can skip the lock: it takes its number and is done (`gate.py`). It needs
the lock only in these cases:

- Its number is below `check_until`, so it may be the call that reaches the minimum number of calls.
- Its number is `all_successes_at`, so the last bad call has just left the window.
- The window counts seconds, and the time is past `fresh_until`, so a new second needs a bucket.

Everything else here runs under the breaker's lock.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from seawall.core import atomics
from seawall.core.durations import SECOND

_NEVER = 2**62


class WindowCounts(NamedTuple):
    """The calls in a window. `buffered` is all of them, and `slow_failed` were slow and failed.

    The rates are percentages, or `None` below the `minimum` number of calls.
    """

    buffered: int
    failed: int
    slow: int
    slow_failed: int
    minimum: int

    @property
    def failure_rate(self) -> float | None:
        return self._rate(self.failed)

    @property
    def slow_call_rate(self) -> float | None:
        return self._rate(self.slow)

    def _rate(self, count: int) -> float | None:
        return None if self.buffered < self.minimum else 100 * count / self.buffered


@dataclass(slots=True)
class _Bucket:
    """The bad calls from call number `first` on: one call, or those that ended in `second`."""

    first: int
    second: int = 0
    failed: int = 0
    slow: int = 0
    slow_failed: int = 0

    def add(self, failed: int, slow: int, slow_failed: int) -> None:
        self.failed += failed
        self.slow += slow
        self.slow_failed += slow_failed


class SlidingWindow:
    """The last `size` calls or, if `timed`, the calls of the last `size` whole seconds."""

    __slots__ = (
        "_buckets",
        "_minimum",
        "_oldest",
        "_size",
        "_sum",
        "all_successes",
        "all_successes_at",
        "check_until",
        "fresh_until",
        "numbers",
        "timed",
    )

    def __init__(self, size: int, minimum: int, *, timed: bool = False) -> None:
        self.timed = timed
        self.numbers = atomics.counter()
        self.fresh_until = -_NEVER
        self._oldest = 0
        self._sum = _Bucket(0)
        # An empty deque is 600 bytes, and most breakers never see a bad call.
        self._buckets: deque[_Bucket] | None = None
        self._set_size(size, minimum)

    def resize(self, size: int, minimum: int, now: int) -> None:
        """Keep the calls that fit both sizes. The next call checks the thresholds."""
        self.read(now)
        self._set_size(size, minimum)

    def record(self, now: int, failed: bool, slow: bool) -> None:
        """Add a call that ended at `now`."""
        if not (self.timed or failed or slow):
            next(self.numbers)
            return
        if self._buckets is None:
            self._buckets = deque()
        number, second = next(self.numbers), now // SECOND
        if not (self.timed and self._buckets and self._buckets[-1].second >= second):
            self._buckets.append(_Bucket(number, second))
            if self.timed:
                self.fresh_until = (second + 1) * SECOND
        for bucket in (self._buckets[-1], self._sum):
            bucket.add(failed, slow, failed and slow)

    def read(self, now: int) -> WindowCounts:
        """Drop the calls that have left the window, and count the rest."""
        buckets, total = self._buckets, atomics.count_of(self.numbers)
        if not self.timed:
            self._oldest = max(self._oldest, total - self._size)
        while buckets and self._has_expired(buckets[0], now):
            expired = buckets.popleft()
            self._sum.add(-expired.failed, -expired.slow, -expired.slow_failed)
        if self.timed:
            self._oldest = buckets[0].first if buckets else total
        bad = self._sum
        return WindowCounts(
            total - self._oldest, bad.failed, bad.slow, bad.slow_failed, self._minimum
        )

    def mark_checked(self, counts: WindowCounts) -> None:
        """Record that the thresholds were checked against `counts`.

        From here on, good calls only lower the rates. They need a check only up to the minimum.
        """
        self.check_until = self._oldest + self._minimum
        if not self.timed:
            after = self._buckets[-1].first if self._buckets else self._oldest - 1
            self.all_successes_at = after + self._size
            self.all_successes = not self._buckets and counts.buffered == self._size

    def _has_expired(self, bucket: _Bucket, now: int) -> bool:
        if self.timed:
            return now // SECOND - bucket.second >= self._size
        return bucket.first < self._oldest

    def _set_size(self, size: int, minimum: int) -> None:
        self._size = size
        self._minimum = minimum if self.timed else min(minimum, size)
        self.check_until = self.all_successes_at = _NEVER
        # True when a count window is full of good calls, so that one more changes nothing. That
        # happens at the call whose number is `all_successes_at`.
        self.all_successes = False
