"""Restores the limit of an `AdaptiveBulkhead` quickly after an outage, like TCP's slow start.

An outage of timeouts or 503s takes the concurrency limit to its minimum, usually 1. Normally the
limit changes only after a *round* of at least twenty calls. With one call at a time, rounds are so
slow that calls would be rejected long after the outage had ended. So `LimitController` also reports
each single call to a `SlowStart`. A *climb* is a period in which it raises the limit.
"""

# How many answers in a row start a climb. Each climb that fails doubles the number.
_MIN_STREAK, _MAX_STREAK = 3, 24


class SlowStart:
    """Raises the limit back to `target`, its value before calls were lost to overload.

    While it climbs, each answer of normal latency adds one permit. That doubles the limit in the
    time that one call takes.
    """

    __slots__ = ("_climbed_from", "_required", "_streak", "target")

    def __init__(self, target: float) -> None:
        self.target = target
        self._streak, self._required = 0, _MIN_STREAK
        self._climbed_from: float | None = None

    @property
    def is_climbing(self) -> bool:
        return self._climbed_from is not None

    def after_answer(self, limit: float, *, timely: bool) -> float:
        """Return the limit after a call was answered."""
        self._streak += 1
        if not timely or self._streak < self._required or limit >= self.target:
            return limit
        if self._climbed_from is None:
            self._climbed_from = limit
        return min(limit + 1, self.target)

    def after_loss(self, limit: float) -> float:
        """Return the limit after a call was lost to overload."""
        start, self._climbed_from, self._streak = self._climbed_from, None, 0
        if start is None:
            return limit
        self._required = min(2 * self._required, _MAX_STREAK)
        return min(max(start, limit / 2), limit)
