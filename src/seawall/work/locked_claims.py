"""`LockedClaims`: the claims of a runner whose writes wait, because their jobs are locked.

`storage/locks.py` explains the locks. Nothing reports a rollback, so the runner asks the store
which jobs are still locked: often at first, because most locks are brief, and then ten times a
second. One small query covers them all.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.work.jobs.claims import Claim
from seawall.work.poll import interval_after
from seawall.work.storage import locks
from seawall.work.storage.operations import Batch

T = TypeVar("T")


class LockedClaims(Generic[T]):
    """Keeps an item for each claim, and passes it to `on_free` when the lock has ended.

    Only the poller's thread changes it.
    """

    def __init__(self, on_free: Callable[[T], object]) -> None:
        self.items: dict[Claim, T] = {}
        self._on_free = on_free
        self._since = self._check_at = 0

    def add(self, claim: Claim, item: T) -> None:
        """Keep `item` until the job of `claim` is no longer locked."""
        self._since = now = SYSTEM_CLOCK.now()
        soon = now + interval_after(0)
        self._check_at = min(self._check_at, soon) if self.items else soon
        self.items[claim] = item

    def or_check_in(self, delay: int | None) -> int | None:
        """Return `delay`, or the time until the next query if that is shorter."""
        if not self.items:
            return delay
        check_in = self._check_at - SYSTEM_CLOCK.now()
        return check_in if delay is None else min(delay, check_in)

    def add_reads(self, batch: Batch) -> None:
        """Add the query, if it is due."""
        if self.items and (now := SYSTEM_CLOCK.now()) >= self._check_at:
            self._check_at = now + interval_after(now - self._since)
            asked = list(self.items)
            batch.merge(locks.find_locked, [each.id for each in asked], partial(self._found, asked))

    def _found(self, asked: Iterable[Claim], locked: set[str]) -> None:
        for claim in asked:
            if claim.id not in locked and claim in self.items:
                self._on_free(self.items.pop(claim))
