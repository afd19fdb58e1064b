"""A limiter's meter as a record, and an order carried out on it.

`redis/meter.lua` and `plpgsql/meter.sql` do the same inside their servers.
"""

import struct
from typing import NamedTuple

from seawall.core.meters import Cycles, Meter, Rate, SlidingLog, TokenBucket
from seawall.core.sharing import Kind, Order, Receipt, Tariff, Verb

_SLOTS = 100
#: The verbs that are refused for a new key while a limiter has `max_keys`.
BOOKING_VERBS = (Verb.BOOK, Verb.TAKE)
_ALWAYS_WRITE = (Verb.REFUND, Verb.CHARGE, Verb.DRAIN, Verb.PAUSE)

_ORDER, _RECEIPT = struct.Struct("<8d"), struct.Struct("<5q")


def pack_order(tariff: Tariff, order: Order) -> bytes:
    """The argument of `redis/meter.lua`."""
    return _ORDER.pack(*tariff[1:], *order[1:])


def unpack_receipt(reply: bytes) -> Receipt:
    """The reply of `redis/meter.lua`."""
    return Receipt(*_RECEIPT.unpack(reply))


class _BoundedLog(SlidingLog):
    """A log that stays small enough to store at every call, whatever the limit.

    Above a limit of `_SLOTS`, the permits of each hundredth of a period share an entry, at the
    time of the latest. They come back that much late, and never early.
    """

    __slots__ = ()

    def _slot(self, rate: Rate, at: int) -> tuple[int, int]:
        length = rate.period // _SLOTS + 1 if rate.limit > _SLOTS else 1
        first = at - at % length
        return first, first + length - 1


_METERS: dict[Kind, type[Meter]] = {
    Kind.CYCLES: Cycles,
    Kind.TOKEN_BUCKET: TokenBucket,
    Kind.SLIDING_LOG: _BoundedLog,
}


class Stored(NamedTuple):
    """A meter as it was `written`, under the rate of its writer. It is dropped at `idle_at`."""

    kind: Kind
    limit: int
    period: int
    written: int
    idle_at: int
    paused_until: int
    spare: list[tuple[int, int]]
    numbers: list[int]


def carry_out(
    order: Order, tariff: Tariff, stored: Stored | None, now: int, crowded: bool
) -> tuple[Stored | None, Receipt]:
    """The meter to write, if any, and the answer. A `crowded` limiter books for no new key.

    `now` must have been read after `stored` was.
    """
    stepped = stored is not None and now < stored.written
    if stored is not None and stepped:
        stored = _shifted(stored, now - stored.written)
    rate = Rate(tariff.limit, tariff.period, now)
    if stored is not None and now < stored.idle_at:
        changed = stored[:3] != (tariff.kind, tariff.limit, tariff.period)
        meter = _retuned(stored, tariff.kind, rate) if changed else _load(stored, rate)
    elif crowded and order.key and order.verb in BOOKING_VERBS:
        return None, Receipt(0, max(tariff.period, order.time + 1), now, 0)
    else:
        changed, meter = False, _METERS[tariff.kind](rate)
    permits = wait = mark = 0
    match order.verb:
        case Verb.BOOK:
            wait, granted = meter.book(rate, now, order.permits, order.time)
            permits = order.permits * granted
        case Verb.ADVANCE:
            wait, moved = meter.advance(rate, now, order.time, order.permits, order.mark)
            permits = order.permits * moved
        case Verb.TAKE:
            permits, wait = meter.take(rate, now, order.permits)
        case Verb.READ:
            wait, _ = meter.book(rate, now, 1, -1)
        case Verb.REFUND:
            meter.refund(rate, now, order.time, order.permits)
        case Verb.CHARGE:
            meter.charge(rate, now, order.permits)
        case Verb.DRAIN:
            permits = meter.drain(rate, now)
        case Verb.PAUSE:
            meter.pause(now + order.time)
    if permits and wait and order.verb is not Verb.TAKE:
        mark = meter.mark(rate, now, now + wait, permits)
    receipt = Receipt(permits, wait, now, meter.available(rate, now), mark)
    if changed or stepped or permits or order.verb in _ALWAYS_WRITE:
        return _store(meter, tariff.kind, rate), receipt
    return None, receipt


def _shifted(stored: Stored, step: int) -> Stored:
    """The meter after the store's clock was set back: no time has passed since it was written."""
    numbers = list(stored.numbers)
    for index in range(1, len(numbers), 2) if stored.kind == Kind.SLIDING_LOG else (0,):
        numbers[index] += step
    return stored._replace(
        written=stored.written + step,
        idle_at=stored.idle_at + step,
        paused_until=stored.paused_until + step,
        spare=[(at + step, permits) for at, permits in stored.spare],
        numbers=numbers,
    )


def _retuned(stored: Stored, kind: Kind, rate: Rate) -> Meter:
    old = Rate(stored.limit, stored.period, rate.origin)
    return _load(stored, old).converted(_METERS[kind], old, rate, rate.origin)


def _load(stored: Stored, rate: Rate) -> Meter:
    meter = _METERS[stored.kind](rate)
    meter.paused_until = stored.paused_until
    meter.spare = [(at, permits) for at, permits in stored.spare]
    match meter:
        case Cycles():
            meter.ends, meter.permits = stored.numbers
        case TokenBucket():
            meter.filled, meter.level, meter.credit = [*stored.numbers, 0][:3]
        case SlidingLog():
            meter.gone, *meter.log = stored.numbers
    return meter


def _store(meter: Meter, kind: Kind, rate: Rate) -> Stored:
    limit, period, now = rate
    idle_at = meter.idle_at(rate, now)
    match meter:
        case Cycles():
            numbers = [meter.ends, meter.permits]
        case TokenBucket():
            numbers = [meter.filled, meter.level, meter.credit]
        case SlidingLog():
            numbers = [meter.gone, *meter.log[meter.head :]]
    return Stored(kind, limit, period, now, idle_at, meter.paused_until, meter.spare or [], numbers)
