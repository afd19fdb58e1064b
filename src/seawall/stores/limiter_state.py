"""A limiter's meter as a record, and an order carried out on it.

`redis/limiter.lua` and `plpgsql/limiter.sql` do the same inside their servers.
"""

import struct
from typing import NamedTuple

from seawall.core.rate_algorithms import FixedWindow, Rate, RateAlgorithm, SlidingLog, TokenBucket
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimiterResult, LimitSpec, OpCode

_SLOTS = 100
#: The verbs that are refused for a new key while a limiter has `max_keys`.
BOOKING_VERBS = (OpCode.BOOK, OpCode.TAKE)
_ALWAYS_WRITE = (OpCode.REFUND, OpCode.CHARGE, OpCode.DRAIN, OpCode.PAUSE)

_ORDER, _RECEIPT = struct.Struct("<8d"), struct.Struct("<5q")


def pack_order(spec: LimitSpec, order: LimiterOp) -> bytes:
    """The argument of `redis/limiter.lua`."""
    return _ORDER.pack(*spec[1:], *order[1:])


def unpack_receipt(reply: bytes) -> LimiterResult:
    """The reply of `redis/limiter.lua`."""
    return LimiterResult(*_RECEIPT.unpack(reply))


class _BoundedLog(SlidingLog):
    """A log that stays small enough to store at every call, whatever the limit.

    Above a limit of `_SLOTS`, the permits of each hundredth of a period share an entry, at the
    time of the latest. They come back that much late, and never early.
    """

    __slots__ = ()

    def slot_bounds(self, rate: Rate, at: int) -> tuple[int, int]:
        length = rate.period // _SLOTS + 1 if rate.limit > _SLOTS else 1
        first = at - at % length
        return first, first + length - 1


_METERS: dict[AlgorithmCode, type[RateAlgorithm]] = {
    AlgorithmCode.CYCLES: FixedWindow,
    AlgorithmCode.TOKEN_BUCKET: TokenBucket,
    AlgorithmCode.SLIDING_LOG: _BoundedLog,
}


class LimiterRecord(NamedTuple):
    """A meter as it was `written`, under the rate of its writer. It is dropped at `idle_at`."""

    kind: AlgorithmCode
    limit: int
    period: int
    written: int
    idle_at: int
    paused_until: int
    spare: list[tuple[int, int]]
    numbers: list[int]


def carry_out(
    order: LimiterOp, spec: LimitSpec, stored: LimiterRecord | None, now: int, crowded: bool
) -> tuple[LimiterRecord | None, LimiterResult]:
    """The meter to write, if any, and the answer. A `crowded` limiter books for no new key.

    `now` must have been read after `stored` was.
    """
    stepped = stored is not None and now < stored.written
    if stored is not None and stepped:
        stored = _shifted(stored, now - stored.written)
    rate = Rate(spec.limit, spec.period, now)
    if stored is not None and now < stored.idle_at:
        changed = stored[:3] != (spec.kind, spec.limit, spec.period)
        meter = _retuned(stored, spec.kind, rate) if changed else _load(stored, rate)
    elif crowded and order.key and order.code in BOOKING_VERBS:
        return None, LimiterResult(0, max(spec.period, order.time + 1), now, 0)
    else:
        changed, meter = False, _METERS[spec.kind](rate)
    permits = wait = mark = 0
    match order.code:
        case OpCode.BOOK:
            wait, granted = meter.reserve(rate, now, order.permits, order.time)
            permits = order.permits * granted
        case OpCode.ADVANCE:
            wait, moved = meter.advance(rate, now, order.time, order.permits, order.mark)
            permits = order.permits * moved
        case OpCode.TAKE:
            permits, wait = meter.take(rate, now, order.permits)
        case OpCode.READ:
            wait, _ = meter.reserve(rate, now, 1, -1)
        case OpCode.REFUND:
            meter.refund(rate, now, order.time, order.permits)
        case OpCode.CHARGE:
            meter.charge(rate, now, order.permits)
        case OpCode.DRAIN:
            permits = meter.drain(rate, now)
        case OpCode.PAUSE:
            meter.pause(now + order.time)
    if permits and wait and order.code is not OpCode.TAKE:
        mark = meter.mark(rate, now, now + wait, permits)
    receipt = LimiterResult(permits, wait, now, meter.available(rate, now), mark)
    if changed or stepped or permits or order.code in _ALWAYS_WRITE:
        return _store(meter, spec.kind, rate), receipt
    return None, receipt


def _shifted(stored: LimiterRecord, step: int) -> LimiterRecord:
    """The meter after the store's clock was set back: no time has passed since it was written."""
    numbers = list(stored.numbers)
    for index in range(1, len(numbers), 2) if stored.kind == AlgorithmCode.SLIDING_LOG else (0,):
        numbers[index] += step
    return stored._replace(
        written=stored.written + step,
        idle_at=stored.idle_at + step,
        paused_until=stored.paused_until + step,
        spare=[(at + step, permits) for at, permits in stored.spare],
        numbers=numbers,
    )


def _retuned(stored: LimiterRecord, kind: AlgorithmCode, rate: Rate) -> RateAlgorithm:
    old = Rate(stored.limit, stored.period, rate.origin)
    return _load(stored, old).converted(_METERS[kind], old, rate, rate.origin)


def _load(stored: LimiterRecord, rate: Rate) -> RateAlgorithm:
    meter = _METERS[stored.kind](rate)
    meter.paused_until = stored.paused_until
    meter.spare = [(at, permits) for at, permits in stored.spare]
    match meter:
        case FixedWindow():
            meter.ends, meter.permits = stored.numbers
        case TokenBucket():
            meter.filled, meter.level, meter.credit = [*stored.numbers, 0][:3]
        case SlidingLog():
            meter.gone, *meter.log = stored.numbers
    return meter


def _store(meter: RateAlgorithm, kind: AlgorithmCode, rate: Rate) -> LimiterRecord:
    limit, period, now = rate
    idle_at = meter.idle_at(rate, now)
    match meter:
        case FixedWindow():
            numbers = [meter.ends, meter.permits]
        case TokenBucket():
            numbers = [meter.filled, meter.level, meter.credit]
        case SlidingLog():
            numbers = [meter.gone, *meter.log[meter.head :]]
    return LimiterRecord(
        kind, limit, period, now, idle_at, meter.paused_until, meter.spare or [], numbers
    )
