"""A rate limiter whose permits are counted in a store."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import RequestNotPermitted, StoreUnavailable
from seawall.core.events.policies import RateLimiterFailedAcquire
from seawall.core.sharing import MICROSECOND, Kind, Order, Receipt, Tariff, Verb
from seawall.core.waiting import Steps, block
from seawall.policies.limiter.ledger import NO_BATCH, WHOLE, Booking, LocalLedger, Reading
from seawall.policies.limiter.policy import RateLimiter
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings
from seawall.policies.shared.keys import digest
from seawall.policies.shared.link import RETRY_AFTER, Link, NoAnswer
from seawall.policies.shared.settings import OnStoreError

_KINDS = {
    Algorithm.ATOMIC: Kind.CYCLES,
    Algorithm.SEMAPHORE: Kind.CYCLES,
    Algorithm.TOKEN_BUCKET: Kind.TOKEN_BUCKET,
    Algorithm.SLIDING_WINDOW: Kind.SLIDING_LOG,
}


class _Stored(Booking):
    """Counted in the store, whose time `at` is. A plain booking was counted in the local share."""

    __slots__ = ()


class _Uncounted(Booking):
    """Granted or refused for want of an answer."""

    __slots__ = ()


class _AtOnce:
    """A booking on the caller's own thread, if the store can do that. Never on an event loop."""

    __slots__ = ("_ledger", "_order")

    def __init__(self, ledger: "SharedLedger", order: Order) -> None:
        self._ledger, self._order = ledger, order

    def block(self) -> Receipt | None:
        ledger = self._ledger
        try:
            return ledger.link.state.book_at_once(ledger._tariff, self._order, ledger._timeout)
        except StoreUnavailable:
            ledger.link.pulse.timed_out(ledger._timeout)
            return None

    async def wait(self) -> None:
        return None


class SharedLedger:
    """Counts permits in the store and, while that is down, in this process's share."""

    batch = NO_BATCH
    # The fleet's free permits as last heard, and when.
    _last: tuple[int, int] | None

    def __init__(self, limiter: RateLimiter, store: object) -> None:
        self._limiter = limiter
        self.link = Link(limiter, store, self._work, self._store_changed)
        self.retune(limiter.settings)
        self.after_fork()

    def take_now(self) -> bool:
        return False

    def book(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        link, reply = self.link, None
        order = Order(_spell(key), Verb.BOOK, permits, patience // MICROSECOND)
        if link.standing is not None and not (link.down or link.pulse.resting):
            reply = yield _AtOnce(self, order)
        if reply is None:
            reply = yield from link.ask(order, patience, lambda late: self._undo(order, late))
        if isinstance(reply, Receipt):
            self._has_booked = True
            if key is WHOLE:
                self._last = (reply.available, SYSTEM_CLOCK.now())
            wait = reply.wait
            return _Stored(key, permits, reply.permits > 0, wait * MICROSECOND, reply.now + wait)
        if reply is NoAnswer.DOWN and (share := self._local_share()) is not None:
            return (yield from share.book(key, permits, patience))
        if link.on_error is OnStoreError.ALLOW:
            return _Uncounted(key, permits, True, 0, 0)
        return _Uncounted(key, permits, False, max(nanos(RETRY_AFTER), patience + 1), 0)

    def take(self, key: Hashable, most: int) -> Steps[tuple[Booking, int]]:
        link, order = self.link, Order(_spell(key), Verb.TAKE, most)
        reply = yield from link.ask(order, 0, lambda late: self._undo(order, late))
        if isinstance(reply, Receipt):
            self._has_booked = True
            if key is WHOLE:
                self._last = (reply.available, SYSTEM_CLOCK.now())
            time = reply.wait * MICROSECOND
            if reply.permits:
                return _Stored(key, reply.permits, True, 0, reply.now), time
            return _Stored(key, 0, False, time, reply.now + reply.wait), 0
        if reply is NoAnswer.DOWN and (share := self._local_share()) is not None:
            return (yield from share.take(key, most))
        if link.on_error is OnStoreError.ALLOW:
            return _Uncounted(key, most, True, 0, 0), nanos(RETRY_AFTER)
        return _Uncounted(key, 0, False, nanos(RETRY_AFTER), 0), 0

    def refund(self, booking: Booking) -> Steps[None]:
        if type(booking) is _Stored:
            yield from self.link.ask(
                Order(_spell(booking.key), Verb.REFUND, booking.permits, booking.at)
            )
        elif type(booking) is Booking and self._share is not None:
            yield from self._share.refund(booking)

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        reply = yield from self._order(key, Verb.CHARGE, permits)
        if isinstance(reply, LocalLedger):
            yield from reply.charge(key, permits)

    def drain(self, key: Hashable) -> Steps[int]:
        reply = yield from self._order(key, Verb.DRAIN)
        if isinstance(reply, LocalLedger):
            return (yield from reply.drain(key))
        return 0 if reply is None else reply.permits

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        reply = yield from self._order(key, Verb.PAUSE, time=-(-duration // MICROSECOND))
        if isinstance(reply, LocalLedger):
            yield from reply.pause(key, duration)

    def read(self, key: Hashable) -> Steps[Reading]:
        reply = yield from self._order(key, Verb.READ)
        if isinstance(reply, LocalLedger):
            return (yield from reply.read(key))
        if reply is not None:
            return Reading(reply.available, reply.wait * MICROSECOND, self._keys)
        if self.link.on_error is OnStoreError.ALLOW:
            return Reading(self._tariff.limit, 0, self._keys)
        return Reading(0, nanos(RETRY_AFTER), self._keys)

    def retune(self, settings: RateLimiterSettings) -> None:
        period = -(-nanos(settings.limit_refresh_period) // MICROSECOND)
        kind, limit = _KINDS[settings.algorithm], settings.limit_for_period
        self._tariff = Tariff(self._limiter.name, kind, limit, period, settings.max_keys)
        self._timeout = nanos(settings.store_timeout)
        self._share_is_due = True

    def after_fork(self) -> None:
        self._share: LocalLedger | None = None
        self._share_settings: RateLimiterSettings | None = None
        self._share_is_due = True
        self._last = None
        self._has_booked = False
        self._keys = 0

    def _order(
        self, key: Hashable, verb: Verb, permits: int = 0, time: int = 0
    ) -> Steps[Receipt | LocalLedger | None]:
        """The store's receipt, or else the ledger that stands in for it, if any does."""
        reply = yield from self.link.ask(Order(_spell(key), verb, permits, time))
        if isinstance(reply, Receipt):
            if key is WHOLE:
                self._last = (reply.available, SYSTEM_CLOCK.now())
            return reply
        return self._local_share() if reply is NoAnswer.DOWN else None

    def _undo(self, order: Order, receipt: Receipt) -> None:
        if receipt.permits:
            at = receipt.now + (0 if order.verb is Verb.TAKE else receipt.wait)
            self.link.tell(Order(order.key, Verb.REFUND, receipt.permits, at))

    def _work(self, orders: Sequence[Order], timeout: int) -> tuple[Sequence[Any], None]:
        if not orders:
            return (), None
        link, verbs = self.link, {order.verb for order in orders}
        if Verb.BOOK in verbs or Verb.TAKE in verbs:
            link.join(timeout)
        if Verb.READ in verbs:
            self._keys = link.state.count_keys(link.name, timeout)
        return link.state.meter(self._tariff, orders, timeout), None

    def _store_changed(self) -> None:
        self._share_is_due = True

    def _local_share(self) -> LocalLedger | None:
        """A process that was cut off before its first booking knows too little to have a share."""
        standing = self.link.standing
        if standing is None or not self._has_booked or self.link.on_error is not OnStoreError.LOCAL:
            return None
        with self._limiter._lock:
            if self._share_is_due:
                self._share_is_due = False
                self._share = self._divide(standing.members)
            return self._share

    def _divide(self, members: int) -> LocalLedger:
        settings = self._limiter.settings
        limit, period = settings.limit_for_period, nanos(settings.limit_refresh_period)
        # Under one permit each, the period stretches instead.
        stretched = max(period, period * members // limit)
        divided = dataclasses.replace(
            settings,
            limit_for_period=max(limit // members, 1),
            limit_refresh_period=stretched / SECOND,
        )
        # A store that comes and goes must not bring a new share each time.
        share = self._share
        if share is None or divided != self._share_settings:
            share, self._share_settings = LocalLedger(divided, self._limiter.clock), divided
        if self._last is not None and SYSTEM_CLOCK.now() < self._last[1] + period:
            spent = block(share.read(WHOLE)).available - max(self._last[0], 0) // members
            if spent > 0:
                block(share.charge(WHOLE, spent))
        return share


def _spell(key: Hashable) -> str:
    return "" if key is WHOLE else digest(key)


class SharedRateLimiter(RateLimiter):
    """What `RateLimiter(..., store=store)` builds."""

    __slots__ = ()

    _ledger: SharedLedger

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._use(SharedLedger(self, store))
        self._ledger.link.pulse.add(self._ledger.link)

    @property
    def store(self) -> Any:
        """The store that holds the permits."""
        return self._ledger.link.store

    def _enter(self) -> None:
        return None

    def _conclude(self, booking: Booking) -> Booking:
        if type(booking) is _Uncounted and not booking.granted:
            self._emit(RateLimiterFailedAcquire, booking.permits)
            excuse = self._ledger.link.excuse
            raise RequestNotPermitted(excuse, policy=self.name, retry_after=RETRY_AFTER)
        return super()._conclude(booking)
