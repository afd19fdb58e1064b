"""A rate limiter whose permits are counted in a store."""

from collections.abc import Hashable, Sequence
from typing import Any

from seawall.core.durations import SECOND, nanos
from seawall.core.errors import RequestNotPermitted, StoreUnavailable
from seawall.core.shared_state import (
    MICROSECOND,
    AlgorithmCode,
    LimiterOp,
    LimiterResult,
    LimitSpec,
    OpCode,
)
from seawall.core.waits import Steps
from seawall.policies.limiter.events import RateLimiterFailedAcquire
from seawall.policies.limiter.permit_store import (
    NO_BATCH,
    NO_KEY,
    LocalPermitStore,
    PermitStatus,
    Reservation,
)
from seawall.policies.limiter.policy import RateLimiter
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings
from seawall.policies.shared.client import RETRY_AFTER, NoAnswer, StoreClient
from seawall.policies.shared.keys import digest
from seawall.policies.shared.local_share import LocalShare
from seawall.policies.shared.monitor import BEAT
from seawall.policies.shared.settings import OnStoreError

_KINDS = {
    Algorithm.ATOMIC: AlgorithmCode.CYCLES,
    Algorithm.SEMAPHORE: AlgorithmCode.CYCLES,
    Algorithm.TOKEN_BUCKET: AlgorithmCode.TOKEN_BUCKET,
    Algorithm.SLIDING_WINDOW: AlgorithmCode.SLIDING_LOG,
}


class _StoreReservation(Reservation):
    """Counted in the store, whose time `at` is. A plain booking was counted in the local share."""

    __slots__ = ()

    @property
    def made_at(self) -> int:
        return self.at - self.wait // MICROSECOND


class _UncountedReservation(Reservation):
    """Granted or refused for want of an answer."""

    __slots__ = ()


class _DirectReservation:
    """A booking on the caller's own thread, if the store can do that. Never on an event loop."""

    __slots__ = ("_ledger", "_order")

    def __init__(self, ledger: "SharedPermitStore", order: LimiterOp) -> None:
        self._ledger, self._order = ledger, order

    def block(self) -> LimiterResult | None:
        ledger = self._ledger
        try:
            return ledger.link.state.reserve_at_once(ledger._spec, self._order, ledger._timeout)
        except StoreUnavailable:
            ledger.link.pulse.timed_out(ledger._timeout)
            return None

    async def wait(self) -> None:
        return None


class SharedPermitStore:
    """Counts permits in the store and, while that is down, in this process's share."""

    batch = NO_BATCH
    poll_interval = BEAT

    def __init__(self, limiter: RateLimiter, store: object) -> None:
        self._limiter = limiter
        self.link = StoreClient(limiter, store, self._work, self._store_changed)
        self.after_fork()
        self.apply_settings(limiter.settings)
        self.link.refresher = self._refresh

    def take_now(self) -> bool:
        return False

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        link, share, reply = self.link, self._share, None
        order = LimiterOp(_spell(key), OpCode.BOOK, permits, max_wait // MICROSECOND)
        if link.standing is not None and not (link.down or link.pulse.resting or share.unreported):
            reply = yield _DirectReservation(self, order)
        if reply is None:
            reply = yield from link.ask(order, max_wait, lambda late: self._undo(order, late))
        if isinstance(reply, LimiterResult):
            share.has_booked = True
            share.note(order, reply)
            return _stored(key, permits, reply)
        if (local := self._stand_in(reply, key, permits)) is not None:
            booking = yield from local.reserve(key, permits, max_wait)
            share.count(order.key, permits * booking.granted)
            return booking
        if link.on_error is OnStoreError.ALLOW:
            return _UncountedReservation(key, permits, True, 0, 0)
        return _UncountedReservation(key, permits, False, max(nanos(RETRY_AFTER), max_wait + 1), 0)

    def take(self, key: Hashable, most: int) -> Steps[tuple[Reservation, int]]:
        link, order = self.link, LimiterOp(_spell(key), OpCode.TAKE, most)
        reply = yield from link.ask(order, 0, lambda late: self._undo(order, late))
        if isinstance(reply, LimiterResult):
            self._share.has_booked = True
            self._share.note(order, reply)
            time = reply.wait * MICROSECOND
            if reply.permits:
                return _StoreReservation(key, reply.permits, True, 0, reply.now), time
            return _StoreReservation(key, 0, False, time, reply.now + reply.wait), 0
        if (local := self._stand_in(reply, key)) is not None:
            booking, valid_for = yield from local.take(key, most)
            self._share.count(order.key, booking.permits)
            return booking, valid_for
        if link.on_error is OnStoreError.ALLOW:
            return _UncountedReservation(key, most, True, 0, 0), nanos(RETRY_AFTER)
        return _UncountedReservation(key, 0, False, nanos(RETRY_AFTER), 0), 0

    def advance(self, booking: Reservation) -> Steps[Reservation | None]:
        if type(booking) is not _StoreReservation:
            local = self._share.ledger
            return None if local is None else (yield from local.advance(booking))
        order = LimiterOp(
            _spell(booking.key), OpCode.ADVANCE, booking.permits, booking.at, booking.mark
        )
        reply = yield from self.link.ask(order, undo=lambda late: self._undo(order, late))
        if not isinstance(reply, LimiterResult):
            return None
        self._share.note(order, reply)
        return _stored(booking.key, booking.permits, reply)

    def refund(self, booking: Reservation) -> Steps[None]:
        name = _spell(booking.key)
        if type(booking) is _StoreReservation:
            yield from self._ask(LimiterOp(name, OpCode.REFUND, booking.permits, booking.at))
        elif type(booking) is Reservation and self._share.ledger is not None:
            self._share.count(name, -booking.permits)
            yield from self._share.ledger.refund(booking)

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        reply = yield from self._ask(order := LimiterOp(_spell(key), OpCode.CHARGE, permits))
        if (local := self._stand_in(reply, key)) is not None:
            self._share.count(order.key, permits)
            yield from local.charge(key, permits)

    def drain(self, key: Hashable) -> Steps[int]:
        reply = yield from self._ask(LimiterOp(_spell(key), OpCode.DRAIN))
        if (local := self._stand_in(reply, key)) is not None:
            return (yield from local.drain(key))
        return reply.permits if isinstance(reply, LimiterResult) else 0

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        reply = yield from self._ask(
            LimiterOp(_spell(key), OpCode.PAUSE, 0, -(-duration // MICROSECOND))
        )
        if (local := self._stand_in(reply, key)) is not None:
            yield from local.pause(key, duration)

    def read(self, key: Hashable) -> Steps[PermitStatus]:
        reply = yield from self._ask(LimiterOp(_spell(key), OpCode.READ))
        if isinstance(reply, LimiterResult):
            return PermitStatus(reply.available, reply.wait * MICROSECOND, self._keys)
        if (local := self._stand_in(reply, key)) is not None:
            return (yield from local.read(key))
        if self.link.on_error is OnStoreError.ALLOW:
            return PermitStatus(self._spec.limit, 0, self._keys)
        return PermitStatus(0, nanos(RETRY_AFTER), self._keys)

    def apply_settings(self, settings: RateLimiterSettings) -> None:
        period = -(-nanos(settings.limit_refresh_period) // MICROSECOND)
        kind, limit = _KINDS[settings.algorithm], settings.limit_for_period
        self._spec = LimitSpec(self._limiter.name, kind, limit, period, settings.max_keys)
        self._timeout = nanos(settings.store_timeout)
        self._share.apply_settings(settings)

    def after_fork(self) -> None:
        self._share = LocalShare(self._limiter.settings, self._limiter.clock, self.link.state.clock)
        self._keys = 0

    def _ask(self, order: LimiterOp) -> Steps[LimiterResult | NoAnswer]:
        reply: LimiterResult | NoAnswer = yield from self.link.ask(order)
        if isinstance(reply, LimiterResult):
            self._share.note(order, reply)
        return reply

    def _undo(self, order: LimiterOp, receipt: LimiterResult) -> None:
        """Put right an answer that came after its caller had left."""
        if order.code is OpCode.ADVANCE:
            # The caller may still use the permits at their old time, which has been given away.
            if receipt.permits:
                self.link.tell(LimiterOp(order.key, OpCode.CHARGE, receipt.permits))
        elif receipt.permits:
            at = receipt.now + (0 if order.code is OpCode.TAKE else receipt.wait)
            self.link.tell(LimiterOp(order.key, OpCode.REFUND, receipt.permits, at))

    def _work(self, orders: Sequence[LimiterOp], timeout: int) -> tuple[Sequence[Any], int | None]:
        link, share, verbs = self.link, self._share, {order.code for order in orders}
        if OpCode.BOOK in verbs or OpCode.TAKE in verbs:
            link.join(timeout)
        if OpCode.READ in verbs:
            self._keys = link.state.count_keys(link.name, timeout)
        owed = share.take_charges(order.key for order in orders) if share.unreported else []
        receipts: Sequence[LimiterResult | None] = [None] * len(owed)
        try:
            if owed or orders:
                receipts = link.state.apply_limiter_ops(self._spec, [*owed, *orders], timeout)
        finally:
            for charge, receipt in zip(owed, receipts, strict=False):
                if receipt is None:
                    share.count(charge.key, charge.permits)
        return receipts[len(owed) :], 0 if share.unreported else None

    def _refresh(self, timeout: int) -> None:
        """Hear what the others have spent, if a period is long enough for that to matter."""
        share, order = self._share, LimiterOp("", OpCode.READ)
        if share.uses_whole and self._spec.period * MICROSECOND > SECOND:
            [receipt] = self.link.state.apply_limiter_ops(self._spec, [order], timeout)
            if receipt is not None:
                share.note(order, receipt)

    def _store_changed(self) -> None:
        if self._share.unreported and not self.link.down:
            self.link.wake()

    def _stand_in(self, reply: object, key: Hashable, permits: int = 1) -> LocalPermitStore | None:
        """The ledger that answers in the store's place, if there is one that can hold `permits`.

        A process that was cut off before its first booking knows too little to have a share.
        """
        link, share, standing = self.link, self._share, self.link.share
        if reply is not NoAnswer.DOWN or link.on_error is not OnStoreError.LOCAL:
            return None
        if standing is None or not share.has_booked or permits > share.limit(standing):
            return None
        return share.ledger_for(key, _spell(key), standing)


def _stored(key: Hashable, permits: int, receipt: LimiterResult) -> Reservation:
    done, wait, now, _, mark = receipt
    return _StoreReservation(key, permits, done > 0, wait * MICROSECOND, now + wait, mark)


def _spell(key: Hashable) -> str:
    return "" if key is NO_KEY else digest(key)


class SharedRateLimiter(RateLimiter):
    """What `RateLimiter(..., store=store)` builds."""

    __slots__ = ()

    permit_store: SharedPermitStore

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._use(SharedPermitStore(self, store))
        self.permit_store.link.pulse.add(self.permit_store.link)

    @property
    def store(self) -> Any:
        """The store that holds the permits."""
        return self.permit_store.link.store

    def try_admit(self) -> None:
        return None

    def _conclude(self, booking: Reservation) -> Reservation:
        if type(booking) is _UncountedReservation and not booking.granted:
            self.emit(RateLimiterFailedAcquire, booking.permits)
            excuse = self.permit_store.link.excuse
            raise RequestNotPermitted(excuse, policy=self.name, retry_after=RETRY_AFTER)
        return super()._conclude(booking)
