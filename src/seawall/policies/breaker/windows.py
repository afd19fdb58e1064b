"""Sliding windows of call outcomes.

Every call takes the next number from a counter, and only bad calls are stored. A good call can
therefore skip the lock: it takes its number and is done, unless the window says that it might
change the verdict (a number below `watch_until`, or a time past `fresh_until`). All else here runs
under the breaker's lock.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from seawall.core import atomics
from seawall.core.durations import SECOND

_NEVER = 2**62


class WindowCounts(NamedTuple):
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
        "fresh_until",
        "numbers",
        "spotless_at",
        "timed",
        "watch_until",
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
        """Keep the calls that both sizes hold, and have the next call checked."""
        self.read(now)
        self._set_size(size, minimum)

    def record(self, now: int, failed: bool, slow: bool) -> None:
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
        buckets, total = self._buckets, atomics.count_of(self.numbers)
        if not self.timed:
            self._oldest = max(self._oldest, total - self._size)
        while buckets and self._has_left(buckets[0], now):
            gone = buckets.popleft()
            self._sum.add(-gone.failed, -gone.slow, -gone.slow_failed)
        if self.timed:
            self._oldest = buckets[0].first if buckets else total
        bad = self._sum
        return WindowCounts(
            total - self._oldest, bad.failed, bad.slow, bad.slow_failed, self._minimum
        )

    def judged(self, tally: WindowCounts) -> None:
        """From here good calls only lower the rates, so they matter only up to the minimum."""
        self.watch_until = self._oldest + self._minimum
        if not self.timed:
            after = self._buckets[-1].first if self._buckets else self._oldest - 1
            self.spotless_at = after + self._size
            self.all_successes = not self._buckets and tally.buffered == self._size

    def _has_left(self, bucket: _Bucket, now: int) -> bool:
        if self.timed:
            return now // SECOND - bucket.second >= self._size
        return bucket.first < self._oldest

    def _set_size(self, size: int, minimum: int) -> None:
        self._size = size
        self._minimum = minimum if self.timed else min(minimum, size)
        self.watch_until = self.spotless_at = _NEVER
        # A count window that is full of good calls is not changed by one more. The call whose
        # number is `spotless_at` makes it so.
        self.all_successes = False
