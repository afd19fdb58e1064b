"""`PermitAcquirer`: makes the callers of a rate limiter wait for their permits.

Each `RateLimiter` has one. Most algorithms reserve permits for a time in the future, and the caller
sleeps until then (`by_reservation`). The `semaphore` algorithm reserves nothing ahead, so its
callers queue and take turns (`in_turn`). Times are in nanoseconds.

See `core/rate_algorithms.py` for *reservation*, `permit_store.py` for *permit store*, and
`core/waits.py` for `Steps`.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from threading import RLock

from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.waits import Park, Sleep, Steps, Wait
from seawall.policies.limiter.permit_store import PermitStore, Reservation
from seawall.policies.limiter.settings import RateLimiterSettings
from seawall.policies.limiter.turns import Turn, TurnQueues
from seawall.policies.wait_queue import Waiter, WaitQueue


class _RefundWaiter(Waiter):
    """A sleeping caller. It is woken early if a refund may let it have its permits sooner."""

    __slots__ = ("may_advance", "rank")

    def __init__(self, reservation: Reservation) -> None:
        super().__init__()
        # Reservations that were made at the same moment are due in the order they were made.
        self.rank = reservation.made_at, reservation.at
        self.may_advance = False


class _KeyWaiters(WaitQueue[_RefundWaiter]):
    """The callers that sleep until their permits of one key are due.

    Only the first looks for refunded permits. So callers are served in order, and a refund costs
    one operation however many wait. `pauses` and `refunds` count those events. `callers` also
    counts those that were dropped from the queue, because their event loop has closed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.callers = self.pauses = self.refunds = 0

    def join(self, waiter: _RefundWaiter) -> None:
        """Keep the order of the reservations. Threads can arrive here in another order."""
        later = list(takewhile(lambda other: other.rank > waiter.rank, reversed(self)))
        super().join(waiter)
        for other in reversed(later):
            self.move_to_end(other)

    def offer_refund(self, may_advance: bool) -> None:
        """Wake the first caller. `may_advance` tells it to look for refunded permits."""
        if (first := self.wake_first()) is not None:
            first.may_advance |= may_advance


class PermitAcquirer:
    """Gets permits from a permit store, and makes the caller wait until they are due.

    When a method returns a granted reservation, the caller may use it at once. `waiting` counts the
    callers that are waiting now.
    """

    __slots__ = ("_clock", "_lock", "_permit_store", "_refunds", "_sleepers", "turns", "waiting")

    def __init__(self, permit_store: PermitStore, clock: Clock) -> None:
        self._permit_store = permit_store
        self._clock = clock
        self._lock = RLock()
        self._sleepers: dict[Hashable, _KeyWaiters] = {}
        # Counted over all keys. It reveals a refund between a reservation and the wait for it.
        self._refunds = 0
        self.turns = TurnQueues()
        self.waiting = 0

    def by_reservation(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Reserve permits and sleep until they are due. After a pause, reserve again."""
        give_up_at = self._clock.now() + max_wait
        while True:
            refunds = self._refunds
            reservation = yield from self._permit_store.reserve(key, permits, max_wait)
            if not (reservation.granted and reservation.wait):
                return reservation
            with self._waiting_for(reservation, refunds) as (sleepers, waiter):
                pauses = sleepers.pauses
                reservation = yield from self._wait_until_due(sleepers, waiter, reservation)
            if sleepers.pauses == pauses:
                return reservation
            yield from self._permit_store.refund(reservation)
            max_wait = max(give_up_at - self._clock.now(), 0)

    def in_turn(
        self, key: Hashable, permits: int, max_wait: int, settings: RateLimiterSettings
    ) -> Steps[Reservation]:
        """Queue for permits. Only the first caller asks, and only for permits that are free."""
        clock, turn = self._clock, Turn([permits])
        give_up_at, refill_at = clock.now() + max_wait, 0
        if key not in self.turns:
            reservation = yield from self._permit_store.reserve(key, permits, 0)
            if reservation.granted or reservation.wait > max_wait:
                return reservation
            refill_at = clock.now() + reservation.wait
        queue, (wanted,) = self.turns.join(key, turn)
        try:
            queue.refill_at = max(queue.refill_at, refill_at)
            period = nanos(settings.limit_refresh_period)
            served_at = queue.refill_at + (wanted - 1) // settings.limit_for_period * period
            if not turn.is_set and served_at <= give_up_at:
                yield from self.counted(Park(clock, turn, give_up_at + 1))
            if not turn.is_set:
                wait = served_at - clock.now()
                return Reservation(key, permits, False, wait if wait > 0 else period, 0)
            while True:
                refunds = self._refunds
                reservation = yield from self._permit_store.reserve(key, permits, 0)
                refill_at = clock.now() + reservation.wait
                if reservation.granted or refill_at > give_up_at:
                    return reservation
                queue.refill_at = refill_at
                with self._waiting_for(reservation, refunds) as (sleepers, waiter):
                    yield from self._sleep(sleepers, waiter, refill_at)
        finally:
            self.turns.leave(key, queue, turn)

    def refund(self, reservation: Reservation) -> Steps[None]:
        """Give permits back, and offer them to the callers that wait for their key."""
        yield from self._permit_store.refund(reservation)
        self.offer_refund(reservation.key)

    def offer_refund(self, key: Hashable) -> None:
        """Tell the callers that wait for `key` that permits have come back."""
        with self._lock:
            self._refunds += 1
            if (sleepers := self._sleepers.get(key)) is not None:
                sleepers.refunds += 1
                sleepers.offer_refund(may_advance=True)

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        """Pause a key. Callers that sleep on a reservation will reserve again when they wake."""
        yield from self._permit_store.pause(key, duration)
        with self._lock:
            if key in self._sleepers:
                self._sleepers[key].pauses += 1

    def counted(self, step: Wait) -> Steps[None]:
        """Wait for `step`, and count the caller in `waiting` meanwhile."""
        with self._lock:
            self.waiting += 1
        try:
            yield step
        finally:
            with self._lock:
                self.waiting -= 1

    def _wait_until_due(
        self, sleepers: _KeyWaiters, waiter: _RefundWaiter, reservation: Reservation
    ) -> Steps[Reservation]:
        """Return `reservation` when it is due. Refunds may have moved it to an earlier time."""
        now = self._clock.now
        check_at = due = now() + reservation.wait
        while True:
            try:
                woke_early = yield from self._sleep(sleepers, waiter, check_at)
            except BaseException:
                yield from self.refund(reservation)
                raise
            if check_at == due and not woke_early:
                return reservation
            # If this is interrupted, the time of the permits is unknown, so they are not refunded.
            answer = yield from self._permit_store.advance(reservation)
            if answer is None:
                check_at = due
            elif answer.granted:
                sleepers.refunds += 1
                reservation = answer
                check_at = due = min(now() + answer.wait, due)
            else:
                check_at = due if answer.at >= reservation.at else min(now() + answer.wait, due)
            if now() >= due:
                return reservation

    def _sleep(self, sleepers: _KeyWaiters, waiter: _RefundWaiter, until: int) -> Steps[bool]:
        """Wait until that time. Returns true if it ends early, because permits may be back."""
        clock, poll = self._clock, self._permit_store.poll_interval
        if _has_own_sleep(type(clock)):
            yield Sleep(clock, max(until - clock.now(), 0))
            return False
        while True:
            with self._lock:
                is_first = sleepers.first() is waiter
                if is_first and waiter.may_advance:
                    waiter.may_advance = False
                    return True
                waiter.reset()
            end = min(clock.now() + poll, until) if poll and is_first else until
            if not (yield Park(clock, waiter, end)):
                return end < until

    @contextmanager
    def _waiting_for(
        self, reservation: Reservation, refunds: int
    ) -> Iterator[tuple[_KeyWaiters, _RefundWaiter]]:
        """Join the sleepers of a key. `refunds` is `_refunds` from before the reservation."""
        key, waiter = reservation.key, _RefundWaiter(reservation)
        with self._lock:
            if (sleepers := self._sleepers.get(key)) is None:
                sleepers = self._sleepers[key] = _KeyWaiters()
            waiter.may_advance, refunds = self._refunds != refunds, sleepers.refunds
            sleepers.join(waiter)
            if sleepers.refunds and sleepers.callers and sleepers.first() is waiter:
                # It replaces a first waiter that may have been about to look for a refund.
                waiter.may_advance, refunds = True, -1
            sleepers.callers += 1
            self.waiting += 1
        try:
            yield sleepers, waiter
        finally:
            with self._lock:
                was_first = sleepers.first() is waiter
                sleepers.leave(waiter)
                sleepers.callers -= 1
                self.waiting -= 1
                may_advance = sleepers.refunds != refunds
                if not sleepers.callers:
                    del self._sleepers[key]
                elif was_first and (may_advance or self._permit_store.poll_interval):
                    sleepers.offer_refund(may_advance)


def _has_own_sleep(kind: type[Clock]) -> bool:
    """Return whether a clock overrides sleeping, as a manual clock does to move itself.

    A timed wait for a signal would bypass that.
    """
    if kind.sleep is not Clock.sleep:
        return True
    return kind.sleep_async is not Clock.sleep_async and kind.call_at is Clock.call_at
