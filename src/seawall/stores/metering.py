"""A limiter's meter as a record, and an order carried out on it. `redis/meter.lua` is its twin."""

import struct
from typing import NamedTuple

from seawall.core.meters import Cycles, Meter, Rate, SlidingLog, TokenBucket
from seawall.core.sharing import Kind, Order, Receipt, Tariff, Verb

_SLOTS = 100
#: The verbs that are refused for a new key while a limiter has `max_keys`.
BOOKING_VERBS = (Verb.BOOK, Verb.TAKE)

_ORDER, _RECEIPT = struct.Struct("<7d"), struct.Struct("<4q")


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

    def _take(self, rate: Rate, at: int, permits: int) -> None:
        if self.log and self.log[-2] < at <= _slot_end(rate, self.log[-2]):
            self.log[-2] = at
        super()._take(rate, at, permits)

    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        super()._undo(rate, _slot_end(rate, at), permits)


def _slot_end(rate: Rate, at: int) -> int:
    slot = rate.period // _SLOTS + 1 if rate.limit > _SLOTS else 1
    return at - at % slot + slot - 1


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
    """The meter to write, if any, and the answer. A `crowded` limiter books for no new key."""
    # Another process may have read the clock after this one, and still have written first.
    now = now if stored is None else max(now, stored.written)
    rate = Rate(tariff.limit, tariff.period, now)
    if stored is not None and now < stored.idle_at:
        changed = stored[:3] != (tariff.kind, tariff.limit, tariff.period)
        meter = _retuned(stored, tariff.kind, rate) if changed else _load(stored, rate)
    elif crowded and order.key and order.verb in BOOKING_VERBS:
        return None, Receipt(0, max(tariff.period, order.time + 1), now, 0)
    else:
        changed, meter = False, _METERS[tariff.kind](rate)
    permits = wait = 0
    match order.verb:
        case Verb.BOOK:
            wait, granted = meter.book(rate, now, order.permits, order.time)
            permits = order.permits * granted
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
    receipt = Receipt(permits, wait, now, meter.available(rate, now))
    if changed or permits or order.verb not in (Verb.BOOK, Verb.TAKE, Verb.READ):
        return _store(meter, tariff.kind, rate), receipt
    return None, receipt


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
            meter.filled, meter.level = stored.numbers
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
            numbers = [meter.filled, meter.level]
        case SlidingLog():
            numbers = [meter.gone, *meter.log[meter.head :]]
    return Stored(kind, limit, period, now, idle_at, meter.paused_until, meter.spare or [], numbers)
