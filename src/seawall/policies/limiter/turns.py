"""Queues in which a rate limiter's callers take turns: only the first may ask for permits.

The `semaphore` algorithm (`acquirer.py`) and groups of limiters (`group.py`) use them to serve
callers in order of arrival. A caller joins with a `Turn`, waits until that is *set* (woken), takes
its permits, and leaves. The totals of wanted permits let a new caller estimate its wait.
"""

from collections.abc import Hashable, Sequence
from threading import RLock

from seawall.policies.wait_queue import Waiter, WaitQueue


class Turn(Waiter):
    """A caller that wants these `permits` of each limiter. It is set when it becomes the first."""

    __slots__ = ("permits",)

    def __init__(self, permits: Sequence[int]) -> None:
        super().__init__()
        self.permits = permits


class TurnQueue(WaitQueue[Turn]):
    """The callers of one key, and the total of permits that they have `wanted` of each limiter."""

    def __init__(self, limiters: int) -> None:
        super().__init__()
        self.wanted = [0] * limiters
        #: When the permits that the first caller waits for are due, by the limiter's `clock.now()`.
        self.refill_at = 0

    def join(self, waiter: Turn) -> None:
        super().join(waiter)
        self._count(waiter, 1)

    def leave(self, waiter: Turn) -> None:
        if waiter in self:
            super().leave(waiter)
            self._count(waiter, -1)

    def _count(self, turn: Turn, sign: int) -> None:
        self.wanted = [total + sign * n for total, n in zip(self.wanted, turn.permits, strict=True)]


class TurnQueues(dict[Hashable, TurnQueue]):
    """The queue of each key, such as a tenant. A queue exists only while a caller is in it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = RLock()

    def join(self, key: Hashable, turn: Turn) -> tuple[TurnQueue, list[int]]:
        """Return the queue, and the permits that `turn` and all callers before it want."""
        with self._lock:
            queue = self.setdefault(key, TurnQueue(len(turn.permits)))
            if not queue:
                turn.set()
            queue.join(turn)
            return queue, queue.wanted

    def wanted_by_first(self, queue: TurnQueue) -> Sequence[int]:
        """Return the permits that the first caller wants. The queue must not be empty."""
        with self._lock:
            return next(iter(queue)).permits

    def leave(self, key: Hashable, queue: TurnQueue, turn: Turn) -> None:
        """Remove `turn`, and wake the caller that is then the first."""
        with self._lock:
            queue.leave(turn)
            if queue.wake_first() is None and self.get(key) is queue:
                del self[key]
