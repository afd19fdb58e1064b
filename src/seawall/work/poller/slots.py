"""Divides a worker's concurrency among its databases, which are called *stores*.

A worker has one `SlotAllocator`. Before it claims jobs, each store's poller reserves slots there.
Most workers have one store, which then gets every free slot.
"""

from threading import Lock

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.work.execution import Executor
from seawall.work.poller.sources import PolledSources

#: A store that has not answered for this long keeps only the slots of attempts that run.
UNRESPONSIVE_AFTER = 250 * MILLISECOND


class SlotShare:
    """One store's use of the slots."""

    def __init__(self, sources: PolledSources) -> None:
        self.sources = sources
        #: The slots that a claim under way has asked for.
        self.reserved = 0
        #: Whether the store has jobs, and its poller waits for a slot.
        self.is_waiting = False
        self.served_at = 0
        #: Since when the poller has waited for the store. `None` between rounds.
        self.asked_at: int | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the poller would take a slot at once."""
        return self.is_waiting and self.asked_at is None

    def load(self, now: int) -> int:
        """Returns how many slots the store takes up."""
        held = list(self.sources.held.values())
        runners = [source.runner for source in set(held)]
        load = len(held) - sum([runner.spare() for runner in runners])
        if (asked_at := self.asked_at) is not None and now - asked_at >= UNRESPONSIVE_AFTER:
            return load - sum([runner.blocked() for runner in runners])
        return load + self.reserved


class SlotAllocator:
    """Decides how many jobs each store's poller may claim. Stores that have jobs take turns.

    If an unresponsive store answers after all, the worker holds more claims than it has slots. The
    executor then starts the extra jobs late, or hands them back.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._shares: list[SlotShare] = []
        self._lock = Lock()

    def add(self, sources: PolledSources) -> SlotShare:
        """Register a store, and return its share."""
        self._shares.append(share := SlotShare(sources))
        return share

    def free(self) -> int:
        """Return how many of the worker's slots are free."""
        executor, now = self._executor, SYSTEM_CLOCK.now()
        load = sum([share.load(now) for share in self._shares])
        return max(executor.capacity - load, 0)

    def has_turn(self, share: SlotShare) -> bool:
        """Returns whether `reserve` would give `share` a slot."""
        return not self._is_behind(share) and self.free() > 0

    def has_competitor(self, share: SlotShare) -> bool:
        """Returns whether another store waits for a slot."""
        return any(each.is_waiting for each in self._shares if each is not share)

    def reserve(self, share: SlotShare) -> int:
        """Gives `share` all the free slots, unless another store has waited for longer."""
        with self._lock:
            share.reserved = 0 if self._is_behind(share) else self.free()
            share.is_waiting = not share.reserved
            if share.reserved:
                share.served_at = SYSTEM_CLOCK.now()
            return share.reserved

    def offer(self, share: SlotShare) -> None:
        """If a slot is free, wake the poller that has waited longest, unless it is `share`'s."""
        if len(self._shares) > 1 and (waiting := [s for s in self._shares if s.is_ready]):
            first = min(waiting, key=lambda each: each.served_at)
            if first is not share and self.free():
                first.sources.wakeup.set()

    def _is_behind(self, share: SlotShare) -> bool:
        """Whether another store waits for a slot, and was last served before this one."""
        return any(each.is_ready and each.served_at < share.served_at for each in self._shares)
