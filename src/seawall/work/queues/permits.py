"""The rate limit of a queue or a workflow: each job needs a permit before it may start.

A worker takes permits before it claims jobs, so jobs that must wait stay in the store.
`QueuePermits` asks the user's `RateLimiter`. `PermitBuffer` keeps a few permits in the worker, to
save round trips. A clock is *manual* if a test moves it. Times are in nanoseconds.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.settings import declared
from seawall.core.waits import block
from seawall.policies import RateLimiter
from seawall.policies.limiter.permit_store import NO_KEY, Reservation
from seawall.policies.limiter.settings import RateLimiterSettings
from seawall.stores.base import Store
from seawall.work.storage.operations import WORKER_TIMEOUT

#: A worker refunds the permits that it has not used after this, plus a few round trips.
MAX_HOLD = 50 * MILLISECOND
# A job starts one round trip after its permit is taken, and must start within the same period. So
# the end of each period stays unused, up to this fraction of the period.
_MAX_MARGIN = 1 / 10
_START_DELAY = 10 * MILLISECOND
# A worker holds at most this part of a period's permits ahead, so that the others get their share.
_MAX_AHEAD = 1 / 8
# A partition asks again after this at the latest, because its limit may have been raised.
_MAX_PARTITION_WAIT = 60 * SECOND


class QueuePermits:
    """The permits of `limiter`, counted in `store` unless it has a store of its own.

    A limit that each worker counted for itself would grow with the number of workers.
    """

    def __init__(self, limiter: RateLimiter, store: Store) -> None:
        self.limiter = self._counter = limiter
        self._settings = limiter.settings
        self.is_manual = limiter.store is None and limiter.clock.is_manual
        if limiter.store is None and not self.is_manual:
            self._counter = RateLimiter(f"jobs:{limiter.name}", store=store, **self._keywords())

    @property
    def store_clock(self) -> Clock:
        """The clock of the store that counts the permits."""
        return getattr(self._counter.store, "clock", SYSTEM_CLOCK)

    def take(self, count: int, key: Hashable = NO_KEY) -> tuple[Reservation, int]:
        """Take up to `count` permits that are free now. Also returns how long they are valid."""
        if self._counter is not self.limiter and self.limiter.settings is not self._settings:
            self._settings = self.limiter.settings
            self._counter.update(**self._keywords())
        return block(self._counter.permit_store.take(key, count))

    def use(self, key: str, count: int) -> tuple[int, int]:
        """Use up to `count` permits of `key` now. Returns how many, and the wait for the rest."""
        used = 0
        while used < count:
            reservation, _ = self.take(count - used, key)
            if not reservation.granted:
                if self.is_manual:
                    self.limiter.clock.sleep(reservation.wait)
                return used, 0 if self.is_manual else min(reservation.wait, _MAX_PARTITION_WAIT)
            self.emit_acquired(reservation, reservation.permits)
            used += reservation.permits
        return used, 0

    def emit_acquired(self, reservation: Reservation, used: int) -> None:
        """Emit the limiter's event for each of `used` permits."""
        for _ in range(used if self.limiter.has_routine_listeners else 0):
            self.limiter.confirm(reservation._replace(permits=1))

    def refund(self, reservation: Reservation, unused: int) -> None:
        """Return `unused` permits of `reservation` to the limiter."""
        block(self._counter.permit_store.refund(reservation._replace(permits=unused)))

    def _keywords(self) -> dict[str, Any]:
        keywords = {name: getattr(self._settings, name) for name in declared(RateLimiterSettings)}
        # Jobs can wait for the store. A worker that had lost only its own connection, and used a
        # local share, would add that share to the full limit that the other workers still take.
        timeout = max(self._settings.store_timeout, WORKER_TIMEOUT / SECOND)
        return keywords | {"on_store_error": "reject", "store_timeout": timeout}


@dataclass(slots=True)
class _PermitBatch:
    reservation: Reservation
    left: int
    expires_at: int


class PermitBuffer:
    """The permits that one worker has taken and not used. Times are on the system clock.

    While jobs wait, it takes twice as many each time that it runs out, so that few claims need a
    round trip for their permits.
    """

    def __init__(self, permits: QueuePermits) -> None:
        self._permits = permits
        self._batches: deque[_PermitBatch] = deque()
        self._ahead = self._asked_at = 0
        #: When the last rejection said to ask again.
        self.resume_at = 0
        #: The same time on the store's clock. It is set only if that clock is manual.
        self.limited_until = 0

    @classmethod
    def replacing(cls, old: Self | None, permits: QueuePermits | None) -> Self | None:
        """Return a buffer for `permits`, which is `old` if possible. Unused permits are dropped."""
        if old is not None and old._permits is permits:
            return old
        return None if permits is None else cls(permits)

    @property
    def expires_at(self) -> int | None:
        """When the oldest unused permits expire, if there are any."""
        return self._batches[0].expires_at if self._batches else None

    def available(self, wanted: int, backlog: int) -> int:
        """Returns how many of `wanted` permits it has, after taking more if need be."""
        self.refund_unused(SYSTEM_CLOCK.now())
        held = sum([batch.left for batch in self._batches])
        if held < wanted and SYSTEM_CLOCK.now() >= self.resume_at:
            held += self._take(wanted - held, backlog - wanted)
        return min(held, wanted)

    def spend(self, count: int) -> None:
        """Use `count` permits, oldest first, for jobs that were just claimed."""
        while count and self._batches:
            batch = self._batches[0]
            used = min(count, batch.left)
            self._permits.emit_acquired(batch.reservation, used)
            count, batch.left = count - used, batch.left - used
            if not batch.left:
                self._batches.popleft()

    def refund_unused(self, now: int | None = None) -> None:
        """Refunds the permits that have expired by `now`, or all."""
        while self._batches and (now is None or self._batches[0].expires_at <= now):
            batch = self._batches.popleft()
            self._ahead = max(self._ahead - batch.left, 0) // 2
            self._permits.refund(batch.reservation, batch.left)

    def _wait(self, wait: int, max_wait: int) -> None:
        """Ask for no permits during `wait`, or during `max_wait` if that is shorter."""
        if self._permits.store_clock.is_manual:
            self.limited_until, wait = self._asked_at + wait, MILLISECOND
        self.resume_at = SYSTEM_CLOCK.now() + min(wait, max_wait)

    def _take(self, needed: int, others_waiting: int) -> int:
        """Take `needed` permits, and some more if `others_waiting` jobs could use them.

        Returns how many.
        """
        permits, asked_at = self._permits, SYSTEM_CLOCK.now()
        settings = permits.limiter.settings
        max_ahead = 0 if permits.is_manual else int(settings.limit_for_period * _MAX_AHEAD)
        ahead = max(min(self._ahead, others_waiting, max_ahead), 0)
        self._asked_at = permits.store_clock.wall()
        reservation, valid_for = permits.take(needed + ahead)
        now = SYSTEM_CLOCK.now()
        if not reservation.granted:
            if permits.is_manual:
                permits.limiter.clock.sleep(reservation.wait)
                self.resume_at = now + MILLISECOND
            else:
                # The limit may be raised in the meantime.
                self._wait(reservation.wait, SECOND)
            return 0
        self._ahead = 2 * ahead + needed
        round_trip, period = now - asked_at, nanos(settings.limit_refresh_period)
        margin = min(2 * round_trip + _START_DELAY, int(period * _MAX_MARGIN))
        if valid_for <= margin and not permits.is_manual:
            self._wait(valid_for, valid_for)
            return 0
        lifetime = min(valid_for - margin, MAX_HOLD + 8 * round_trip)
        self._batches.append(_PermitBatch(reservation, reservation.permits, asked_at + lifetime))
        return reservation.permits
