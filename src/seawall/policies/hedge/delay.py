"""Learns how long a `Hedge` should wait before it starts a second attempt of a slow call.

If the user sets no fixed delay, `HedgeBase` records the latency of first attempts here. After every
`BATCH_SIZE` calls it asks for a percentile, such as the 95th, and uses that as the delay.
"""

import math
from collections import deque

_MAX_SAMPLES, BATCH_SIZE = 1000, 25
# The cap on the delay is computed from a percentile this much lower, times this margin.
_STEP, _MARGIN = 5, 1.5


class LatencyTracker:
    """The latencies of recent first attempts. Its owner holds a lock around every method.

    The latency of a winning hedge includes the delay, so learning from it would make the delay grow
    without end. A first attempt that lost has no known latency, and ranks as slower than all the
    others.
    """

    __slots__ = ("_recent", "count")

    def __init__(self) -> None:
        self._recent: deque[int | None] = deque(maxlen=_MAX_SAMPLES)
        self.count = 0

    def add(self, latency: int | None) -> None:
        """Record a first attempt's latency, or `None` if a hedge answered before it."""
        self._recent.append(latency)
        self.count += 1

    def delay_at(self, percentile: float) -> int | None:
        """Return the latency at `percentile`, or `None` if there are too few samples.

        The result is capped at what the lower percentiles predict. For example, if one replica in
        fourteen is slow, the 95th percentile is that replica's own latency, and a hedge so late
        saves nothing. The cap has no effect on latencies without such a jump.
        """
        known = sorted(each for each in self._recent if each is not None)
        if len(self._recent) < BATCH_SIZE or not known:
            return None
        step = min(100 - percentile, _STEP)
        lower, lowest = (
            known[math.ceil(len(known) * (percentile - steps * step) / 100) - 1] for steps in (1, 4)
        )
        bound = int(_MARGIN * lower * (lower / lowest if lowest else 1))
        rank = math.ceil(len(self._recent) * percentile / 100)
        return min(known[rank - 1], bound) if rank <= len(known) else bound
