"""Lines in which only the first may ask for permits."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from threading import RLock

from seawall.core.waits import Signal


class WaitQueue(OrderedDict[Signal, Sequence[int]]):
    """Callers in order of arrival, each with the permits that it wants of each limiter.

    A caller's signal is set when it becomes the first.
    """

    def __init__(self, limiters: int) -> None:
        super().__init__()
        self.wanted = [0] * limiters
        # When the top-up that the first in line waits for is due.
        self.top_up_at = 0

    def count(self, permits: Sequence[int], sign: int) -> None:
        self.wanted = [total + sign * n for total, n in zip(self.wanted, permits, strict=True)]


class KeyedWaitQueues(dict[Hashable, WaitQueue]):
    """The line of each key, for as long as anyone stands in it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = RLock()

    def join(
        self, key: Hashable, turn: Signal, permits: Sequence[int]
    ) -> tuple[WaitQueue, list[int]]:
        """Give the line, and the permits that the first and all others up to `turn` want."""
        with self._lock:
            line = self.setdefault(key, WaitQueue(len(permits)))
            if not line:
                turn.set()
            line[turn] = permits
            line.count(permits, 1)
            return line, line.wanted

    def first_of(self, line: WaitQueue) -> Sequence[int]:
        """The permits that the first in line wants."""
        with self._lock:
            return next(iter(line.values()))

    def leave(self, key: Hashable, line: WaitQueue, turn: Signal) -> None:
        with self._lock:
            if turn in line:
                line.count(line.pop(turn), -1)
            # Wake the new first in line, passing over any whose event loop has closed.
            while line and not (first := next(iter(line))).is_set and not first.set():
                line.count(line.pop(first), -1)
            if not line and self.get(key) is line:
                del self[key]
