"""Learns how long to wait before a hedge."""

import math
from collections import deque

_REMEMBERED, BATCH = 1000, 25
# The bound on the delay starts from a percentile this much lower, and leaves this much margin.
_STEP, _MARGIN = 5, 1.5


class LatencyTracker:
    """The latencies of recent first attempts. Its owner holds a lock around every method.

    The time until a hedge wins includes the delay, so a delay learned from it would grow on itself.
    A first attempt that lost is only known to be slow, and ranks above all the others.
    """

    __slots__ = ("_recent", "count")

    def __init__(self) -> None:
        self._recent: deque[int | None] = deque(maxlen=_REMEMBERED)
        self.count = 0

    def add(self, latency: int | None) -> None:
        """Record a first attempt's latency, or `None` if a hedge answered before it."""
        self._recent.append(latency)
        self.count += 1

    def delay_at(self, percentile: float) -> int | None:
        """The latency at `percentile`, or `None` if too few are known.

        With one slow replica in fourteen, the 95th percentile is the slow replica's own latency,
        and a hedge at that time saves nothing. So the delay is bounded by what the lower
        percentiles predict, which changes nothing for a tail without such a jump.
        """
        known = sorted(each for each in self._recent if each is not None)
        if len(self._recent) < BATCH or not known:
            return None
        step = min(100 - percentile, _STEP)
        lower, lowest = (
            known[math.ceil(len(known) * (percentile - steps * step) / 100) - 1] for steps in (1, 4)
        )
        bound = int(_MARGIN * lower * (lower / lowest if lowest else 1))
        rank = math.ceil(len(self._recent) * percentile / 100)
        return min(known[rank - 1], bound) if rank <= len(known) else bound
