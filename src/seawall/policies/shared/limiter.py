"""`SharedPermitStore`: counts a rate limiter's permits in a database that processes share.

`RateLimiter(store=...)` uses it in place of `LocalPermitStore`. Each method sends one `LimiterOp`,
and the store does the arithmetic. If the store does not answer, the setting `on_store_error`
decides. The store's times are in microseconds, and all others in nanoseconds.

See `core/rate_algorithms.py` for *reservation*, `client.py` for *client*, and `local_share.py` for
*share*.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from seawall.core.durations import SECOND, nanos
from seawall.core.errors import RequestNotPermitted, StoreUnavailable
from seawall.core.policy import Policy
from seawall.core.shared_state import (
    MICROSECOND,
    AlgorithmCode,
    LimiterOp,
    LimiterResult,
    LimitSpec,
    OpCode,
)
from seawall.core.waits import Steps
from seawall.policies.limiter.permit_store import (
    NO_BATCH,
    NO_KEY,
    LocalPermitStore,
    PermitStatus,
    Reservation,
)
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings
from seawall.policies.shared.client import RETRY_AFTER, NoAnswer, StoreClient, Undo
from seawall.policies.shared.keys import digest
from seawall.policies.shared.local_share import LocalShare
from seawall.policies.shared.monitor import TICK
from seawall.policies.shared.settings import OnStoreError

_ALGORITHM_CODES = {
    Algorithm.ATOMIC: AlgorithmCode.FIXED_WINDOW,
    Algorithm.SEMAPHORE: AlgorithmCode.FIXED_WINDOW,
    Algorithm.TOKEN_BUCKET: AlgorithmCode.TOKEN_BUCKET,
    Algorithm.SLIDING_WINDOW: AlgorithmCode.SLIDING_LOG,
}


class _StoreReservation(Reservation):
    """A reservation that the store has counted. `at` is the store's time, in microseconds.

    A plain `Reservation` was counted in the local share.
    """

    __slots__ = ()

    @property
    def made_at(self) -> int:
        return self.at - self.wait // MICROSECOND


class _UncountedReservation(Reservation):
    """A request that was granted or rejected because the store did not answer."""

    __slots__ = ()


class _DirectReservation(NamedTuple):
    """A step that reserves on the caller's own thread, which saves two thread switches.

    Its result is `None` on an event loop, or if the store cannot do that. The request then goes
    through the client.
    """

    client: StoreClient
    spec: LimitSpec
    op: LimiterOp
    timeout: int

    def block(self) -> LimiterResult | None:
        try:
            return self.client.state.reserve_at_once(self.spec, self.op, self.timeout)
        except StoreUnavailable:
            self.client.monitor.report_timeout(self.timeout)
            return None

    async def wait(self) -> None:
        return None


class SharedPermitStore:
    """Counts a limiter's permits in a store, so that one limit holds for the whole fleet.

    During an outage it follows `on_store_error`. With `local`, it counts in this process's
    `LocalShare`, and charges the store for those permits afterwards. `PermitStore` describes the
    methods.
    """

    batch = NO_BATCH
    poll_interval = TICK

    def __init__(self, limiter: Policy[RateLimiterSettings], store: object) -> None:
        self._limiter, self.store = limiter, store
        self.client = StoreClient(limiter, store, self._send_batch, self._on_outage_changed)
        self.after_fork()
        self.apply_settings(limiter.settings)
        self.client.on_refresh = self._refresh
        self.client.monitor.add(self.client)

    def take_now(self) -> bool:
        return False

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Ask the store for `permits` that are due within `max_wait`."""
        client, share, reply = self.client, self._share, None
        op = LimiterOp(_name_of(key), OpCode.RESERVE, permits, max_wait // MICROSECOND)
        is_connected = not (client.is_down or client.monitor.is_suspended)
        if is_connected and client.membership is not None and not share.unreported:
            reply = yield _DirectReservation(client, self._spec, op, self._timeout)
        if reply is None:
            reply = yield from client.request(op, max_wait, partial(self._undo, op))
        if isinstance(reply, LimiterResult):
            share.has_reserved = True
            share.remember(op, reply)
            return _to_reservation(key, permits, reply)
        if (local := self._fallback(reply, key, permits)) is not None:
            reservation = yield from local.reserve(key, permits, max_wait)
            share.count(op.key, permits * reservation.granted)
            return reservation
        if client.on_store_error is OnStoreError.ALLOW:
            return _UncountedReservation(key, permits, True, 0, 0)
        wait, error = max(nanos(RETRY_AFTER), max_wait + 1), client.rejection(RequestNotPermitted)
        return _UncountedReservation(key, permits, False, wait, 0, outage_error=error)

    def take(self, key: Hashable, max_permits: int) -> Steps[tuple[Reservation, int]]:
        """Take up to `max_permits` that are free now. Also returns how long they are valid."""
        op = LimiterOp(_name_of(key), OpCode.TAKE, max_permits)
        reply = yield from self._request(op, undo=partial(self._undo, op))
        if isinstance(reply, LimiterResult):
            self._share.has_reserved = True
            time = reply.wait * MICROSECOND
            if reply.permits:
                return _StoreReservation(key, reply.permits, True, 0, reply.now), time
            return _StoreReservation(key, 0, False, time, reply.now + reply.wait), 0
        if (local := self._fallback(reply, key)) is not None:
            reservation, valid_for = yield from local.take(key, max_permits)
            self._share.count(op.key, reservation.permits)
            return reservation, valid_for
        if self.client.on_store_error is OnStoreError.ALLOW:
            return _UncountedReservation(key, max_permits, True, 0, 0), nanos(RETRY_AFTER)
        return _UncountedReservation(key, 0, False, nanos(RETRY_AFTER), 0), 0

    def advance(self, reservation: Reservation) -> Steps[Reservation | None]:
        if type(reservation) is not _StoreReservation:
            local = self._share.permit_store
            return None if local is None else (yield from local.advance(reservation))
        key, permits = reservation.key, reservation.permits
        op = LimiterOp(_name_of(key), OpCode.ADVANCE, permits, reservation.at, reservation.mark)
        reply = yield from self._request(op, undo=partial(self._undo, op))
        return _to_reservation(key, permits, reply) if isinstance(reply, LimiterResult) else None

    def refund(self, reservation: Reservation) -> Steps[None]:
        name, permits = _name_of(reservation.key), reservation.permits
        if type(reservation) is _StoreReservation:
            yield from self._request(LimiterOp(name, OpCode.REFUND, permits, reservation.at))
        elif type(reservation) is Reservation and self._share.permit_store is not None:
            self._share.count(name, -permits)
            yield from self._share.permit_store.refund(reservation)

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        reply = yield from self._request(op := LimiterOp(_name_of(key), OpCode.CHARGE, permits))
        if (local := self._fallback(reply, key)) is not None:
            self._share.count(op.key, permits)
            yield from local.charge(key, permits)

    def drain(self, key: Hashable, keep: int = 0) -> Steps[int]:
        reply = yield from self._request(LimiterOp(_name_of(key), OpCode.DRAIN, keep))
        if (local := self._fallback(reply, key)) is not None:
            return (yield from local.drain(key, keep))
        return reply.permits if isinstance(reply, LimiterResult) else 0

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        op = LimiterOp(_name_of(key), OpCode.PAUSE, 0, -(-duration // MICROSECOND))
        reply = yield from self._request(op)
        if (local := self._fallback(reply, key)) is not None:
            yield from local.pause(key, duration)

    def read(self, key: Hashable) -> Steps[PermitStatus]:
        reply = yield from self._request(LimiterOp(_name_of(key), OpCode.READ))
        if isinstance(reply, LimiterResult):
            return PermitStatus(reply.available, reply.wait * MICROSECOND, self._keys)
        if (local := self._fallback(reply, key)) is not None:
            return (yield from local.read(key))
        if self.client.on_store_error is OnStoreError.ALLOW:
            return PermitStatus(self._spec.limit, 0, self._keys)
        return PermitStatus(0, nanos(RETRY_AFTER), self._keys)

    def apply_settings(self, settings: RateLimiterSettings) -> None:
        period = -(-nanos(settings.limit_refresh_period) // MICROSECOND)
        kind, limit = _ALGORITHM_CODES[settings.algorithm], settings.limit_for_period
        self._spec = LimitSpec(self._limiter.name, kind, limit, period, settings.max_keys)
        self._timeout = nanos(settings.store_timeout)
        self._share.apply_settings(settings)

    def after_fork(self) -> None:
        limiter = self._limiter
        self._share = LocalShare(limiter.settings, limiter.clock, self.client.state.clock)
        self._keys = 0

    def _request(self, op: LimiterOp, undo: Undo | None = None) -> Steps[LimiterResult | NoAnswer]:
        reply: LimiterResult | NoAnswer = yield from self.client.request(op, undo=undo)
        if isinstance(reply, LimiterResult):
            self._share.remember(op, reply)
        return reply

    def _undo(self, op: LimiterOp, result: LimiterResult) -> None:
        """Undo an operation whose reply came after its caller had stopped waiting."""
        if op.code is OpCode.ADVANCE:
            # The caller may still use the permits at their old time, which is free for others.
            if result.permits:
                self.client.send(LimiterOp(op.key, OpCode.CHARGE, result.permits))
        elif result.permits:
            at = result.now + (0 if op.code is OpCode.TAKE else result.wait)
            self.client.send(LimiterOp(op.key, OpCode.REFUND, result.permits, at))

    def _send_batch(
        self, ops: Sequence[LimiterOp], timeout: int
    ) -> tuple[Sequence[Any], int | None]:
        """Send `ops`, after charging the store for permits that were spent during an outage."""
        client, share, codes = self.client, self._share, {op.code for op in ops}
        if OpCode.RESERVE in codes or OpCode.TAKE in codes:
            client.join(timeout)
        if OpCode.READ in codes:
            self._keys = client.state.count_keys(client.name, timeout)
        charges = share.take_charges(op.key for op in ops) if share.unreported else []
        results: Sequence[LimiterResult | None] = [None] * len(charges)
        try:
            if charges or ops:
                results = client.state.apply_limiter_ops(self._spec, [*charges, *ops], timeout)
        finally:
            for charge, result in zip(charges, results, strict=False):
                if result is None:
                    share.count(charge.key, charge.permits)
        return results[len(charges) :], 0 if share.unreported else None

    def _refresh(self, timeout: int) -> None:
        """Read what the peers have spent, if a period is long enough for that to matter."""
        share, op = self._share, LimiterOp("", OpCode.READ)
        if share.uses_unkeyed and self._spec.period * MICROSECOND > SECOND:
            [result] = self.client.state.apply_limiter_ops(self._spec, [op], timeout)
            if result is not None:
                share.remember(op, result)

    def _on_outage_changed(self) -> None:
        if self._share.unreported and not self.client.is_down:
            self.client.wake()

    def _fallback(self, reply: object, key: Hashable, permits: int = 1) -> LocalPermitStore | None:
        """Return the local share, if it should answer for the store and can hold `permits`.

        A process that lost the store before its first reservation knows too little to have a share.
        """
        client, share, membership = self.client, self._share, self.client.confirmed_membership
        if reply is not NoAnswer.DOWN or client.on_store_error is not OnStoreError.LOCAL:
            return None
        if membership is None or not share.has_reserved or permits > share.limit(membership):
            return None
        return share.permit_store_for(key, _name_of(key), membership)


def _to_reservation(key: Hashable, permits: int, result: LimiterResult) -> Reservation:
    done, wait, now, available, mark = result
    return _StoreReservation(
        key, permits, done > 0, wait * MICROSECOND, now + wait, mark, available=available
    )


def _name_of(key: Hashable) -> str:
    return "" if key is NO_KEY else digest(key)
