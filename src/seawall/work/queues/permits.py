"""A queue's rate limit. Permits are taken before jobs are claimed, so jobs wait in the store."""

from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.settings import declared
from seawall.core.waiting import block
from seawall.policies import RateLimiter
from seawall.policies.limiter.ledger import WHOLE, Booking
from seawall.policies.limiter.settings import RateLimiterSettings
from seawall.stores.base import Store
from seawall.work.queues.settings import is_manual


class Permits:
    """The permits of `limiter`, counted in `store` unless it has a store of its own.

    A limit that each worker counted for itself would grow with the number of workers.
    """

    def __init__(self, limiter: RateLimiter, store: Store) -> None:
        self._limiter = self._counter = limiter
        self._settings = limiter.settings
        self._is_manual = limiter.store is None and is_manual(limiter.clock)
        if limiter.store is None and not self._is_manual:
            self._counter = RateLimiter(f"jobs:{limiter.name}", store=store, **self._keywords())
        #: When the last refusal said to ask again.
        self.next_at = 0

    def take(self, most: int) -> list[Booking]:
        """As many as there are now, up to `most`."""
        if self._counter is not self._limiter and self._limiter.settings is not self._settings:
            self._settings = self._limiter.settings
            self._counter.update(**self._keywords())
        taken: list[Booking] = []
        while len(taken) < most:
            booking = block(self._counter._ledger.book(WHOLE, 1, 0))
            if not booking.granted:
                if not self._is_manual:
                    # The limit may be raised in the meantime.
                    self.next_at = SYSTEM_CLOCK.now() + min(booking.wait, SECOND)
                elif not taken:
                    self._limiter.clock.sleep(booking.wait)
                break
            taken.append(booking)
        return taken

    def spend(self, taken: list[Booking], used: int) -> None:
        """Announce the first `used` permits, and give the others back."""
        for booking in taken[:used]:
            self._limiter._conclude(booking)
        for booking in taken[used:]:
            block(self._counter._ledger.refund(booking))

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self._settings, name) for name in declared(RateLimiterSettings)}
