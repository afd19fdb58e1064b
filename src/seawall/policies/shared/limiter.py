"""A rate limiter whose permits are counted in a store."""

from collections.abc import Hashable, Sequence
from typing import Any

from seawall.core.durations import SECOND, nanos
from seawall.core.errors import RequestNotPermitted, StoreUnavailable
from seawall.core.events.policies import RateLimiterFailedAcquire
from seawall.core.sharing import MICROSECOND, Kind, Order, Receipt, Tariff, Verb
from seawall.core.waiting import Steps
from seawall.policies.limiter.ledger import NO_BATCH, WHOLE, Booking, LocalLedger, Reading
from seawall.policies.limiter.policy import RateLimiter
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings
from seawall.policies.shared.keys import digest
from seawall.policies.shared.link import RETRY_AFTER, Link, NoAnswer
from seawall.policies.shared.local_share import LocalShare
from seawall.policies.shared.pulse import BEAT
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

    @property
    def made_at(self) -> int:
        return self.at - self.wait // MICROSECOND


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
    poll_interval = BEAT

    def __init__(self, limiter: RateLimiter, store: object) -> None:
        self._limiter = limiter
        self.link = Link(limiter, store, self._work, self._store_changed)
        self.after_fork()
        self.retune(limiter.settings)
        self.link.refresher = self._refresh

    def take_now(self) -> bool:
        return False

    def book(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        link, share, reply = self.link, self._share, None
        order = Order(_spell(key), Verb.BOOK, permits, patience // MICROSECOND)
        if link.standing is not None and not (link.down or link.pulse.resting or share.unreported):
            reply = yield _AtOnce(self, order)
        if reply is None:
            reply = yield from link.ask(order, patience, lambda late: self._undo(order, late))
        if isinstance(reply, Receipt):
            share.has_booked = True
            share.note(order, reply)
            return _stored(key, permits, reply)
        if (local := self._stand_in(reply, key, permits)) is not None:
            booking = yield from local.book(key, permits, patience)
            share.count(order.key, permits * booking.granted)
            return booking
        if link.on_error is OnStoreError.ALLOW:
            return _Uncounted(key, permits, True, 0, 0)
        return _Uncounted(key, permits, False, max(nanos(RETRY_AFTER), patience + 1), 0)

    def take(self, key: Hashable, most: int) -> Steps[tuple[Booking, int]]:
        link, order = self.link, Order(_spell(key), Verb.TAKE, most)
        reply = yield from link.ask(order, 0, lambda late: self._undo(order, late))
        if isinstance(reply, Receipt):
            self._share.has_booked = True
            self._share.note(order, reply)
            time = reply.wait * MICROSECOND
            if reply.permits:
                return _Stored(key, reply.permits, True, 0, reply.now), time
            return _Stored(key, 0, False, time, reply.now + reply.wait), 0
        if (local := self._stand_in(reply, key)) is not None:
            booking, valid_for = yield from local.take(key, most)
            self._share.count(order.key, booking.permits)
            return booking, valid_for
        if link.on_error is OnStoreError.ALLOW:
            return _Uncounted(key, most, True, 0, 0), nanos(RETRY_AFTER)
        return _Uncounted(key, 0, False, nanos(RETRY_AFTER), 0), 0

    def advance(self, booking: Booking) -> Steps[Booking | None]:
        if type(booking) is not _Stored:
            local = self._share.ledger
            return None if local is None else (yield from local.advance(booking))
        order = Order(_spell(booking.key), Verb.ADVANCE, booking.permits, booking.at, booking.mark)
        reply = yield from self.link.ask(order, undo=lambda late: self._undo(order, late))
        if not isinstance(reply, Receipt):
            return None
        self._share.note(order, reply)
        return _stored(booking.key, booking.permits, reply)

    def refund(self, booking: Booking) -> Steps[None]:
        name = _spell(booking.key)
        if type(booking) is _Stored:
            yield from self._ask(Order(name, Verb.REFUND, booking.permits, booking.at))
        elif type(booking) is Booking and self._share.ledger is not None:
            self._share.count(name, -booking.permits)
            yield from self._share.ledger.refund(booking)

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        reply = yield from self._ask(order := Order(_spell(key), Verb.CHARGE, permits))
        if (local := self._stand_in(reply, key)) is not None:
            self._share.count(order.key, permits)
            yield from local.charge(key, permits)

    def drain(self, key: Hashable) -> Steps[int]:
        reply = yield from self._ask(Order(_spell(key), Verb.DRAIN))
        if (local := self._stand_in(reply, key)) is not None:
            return (yield from local.drain(key))
        return reply.permits if isinstance(reply, Receipt) else 0

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        reply = yield from self._ask(Order(_spell(key), Verb.PAUSE, 0, -(-duration // MICROSECOND)))
        if (local := self._stand_in(reply, key)) is not None:
            yield from local.pause(key, duration)

    def read(self, key: Hashable) -> Steps[Reading]:
        reply = yield from self._ask(Order(_spell(key), Verb.READ))
        if isinstance(reply, Receipt):
            return Reading(reply.available, reply.wait * MICROSECOND, self._keys)
        if (local := self._stand_in(reply, key)) is not None:
            return (yield from local.read(key))
        if self.link.on_error is OnStoreError.ALLOW:
            return Reading(self._tariff.limit, 0, self._keys)
        return Reading(0, nanos(RETRY_AFTER), self._keys)

    def retune(self, settings: RateLimiterSettings) -> None:
        period = -(-nanos(settings.limit_refresh_period) // MICROSECOND)
        kind, limit = _KINDS[settings.algorithm], settings.limit_for_period
        self._tariff = Tariff(self._limiter.name, kind, limit, period, settings.max_keys)
        self._timeout = nanos(settings.store_timeout)
        self._share.retune(settings)

    def after_fork(self) -> None:
        self._share = LocalShare(self._limiter.settings, self._limiter.clock, self.link.state.clock)
        self._keys = 0

    def _ask(self, order: Order) -> Steps[Receipt | NoAnswer]:
        reply: Receipt | NoAnswer = yield from self.link.ask(order)
        if isinstance(reply, Receipt):
            self._share.note(order, reply)
        return reply

    def _undo(self, order: Order, receipt: Receipt) -> None:
        """Put right an answer that came after its caller had left."""
        if order.verb is Verb.ADVANCE:
            # The caller may still use the permits at their old time, which has been given away.
            if receipt.permits:
                self.link.tell(Order(order.key, Verb.CHARGE, receipt.permits))
        elif receipt.permits:
            at = receipt.now + (0 if order.verb is Verb.TAKE else receipt.wait)
            self.link.tell(Order(order.key, Verb.REFUND, receipt.permits, at))

    def _work(self, orders: Sequence[Order], timeout: int) -> tuple[Sequence[Any], int | None]:
        link, share, verbs = self.link, self._share, {order.verb for order in orders}
        if Verb.BOOK in verbs or Verb.TAKE in verbs:
            link.join(timeout)
        if Verb.READ in verbs:
            self._keys = link.state.count_keys(link.name, timeout)
        owed = share.take_charges(order.key for order in orders) if share.unreported else []
        receipts: Sequence[Receipt | None] = [None] * len(owed)
        try:
            if owed or orders:
                receipts = link.state.meter(self._tariff, [*owed, *orders], timeout)
        finally:
            for charge, receipt in zip(owed, receipts, strict=False):
                if receipt is None:
                    share.count(charge.key, charge.permits)
        return receipts[len(owed) :], 0 if share.unreported else None

    def _refresh(self, timeout: int) -> None:
        """Hear what the others have spent, if a period is long enough for that to matter."""
        share, order = self._share, Order("", Verb.READ)
        if share.uses_whole and self._tariff.period * MICROSECOND > SECOND:
            [receipt] = self.link.state.meter(self._tariff, [order], timeout)
            if receipt is not None:
                share.note(order, receipt)

    def _store_changed(self) -> None:
        if self._share.unreported and not self.link.down:
            self.link.kick()

    def _stand_in(self, reply: object, key: Hashable, permits: int = 1) -> LocalLedger | None:
        """The ledger that answers in the store's place, if there is one that can hold `permits`.

        A process that was cut off before its first booking knows too little to have a share.
        """
        link, share, standing = self.link, self._share, self.link.share
        if reply is not NoAnswer.DOWN or link.on_error is not OnStoreError.LOCAL:
            return None
        if standing is None or not share.has_booked or permits > share.limit(standing):
            return None
        return share.ledger_for(key, _spell(key), standing)


def _stored(key: Hashable, permits: int, receipt: Receipt) -> Booking:
    done, wait, now, _, mark = receipt
    return _Stored(key, permits, done > 0, wait * MICROSECOND, now + wait, mark)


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
