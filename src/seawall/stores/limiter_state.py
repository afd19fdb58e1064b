"""The stored state of one key of a shared rate limiter, and how an operation changes it.

SQLite stores run this code. `redis/limiter.lua` and `plpgsql/limiter.sql` do the same inside their
servers, and tests compare them with it.

A shared limiter has one limit for all processes, or one for each *key*, such as a customer.
`apply_op` loads a key's `LimiterRecord` into an algorithm of `core/rate_algorithms.py`, runs one
operation, and returns the record to write back. It does no I/O. Times are the store's, in
microseconds.
"""

from typing import NamedTuple

from seawall.core.rate_algorithms import FixedWindow, Rate, RateAlgorithm, SlidingLog, TokenBucket
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimiterResult, LimitSpec, OpCode

_SLOTS = 100
#: The operations that are rejected for a new key while a limiter has `max_keys`.
RESERVING_OPS = (OpCode.RESERVE, OpCode.TAKE)
_ALWAYS_WRITE = (OpCode.REFUND, OpCode.CHARGE, OpCode.DRAIN, OpCode.PAUSE)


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


_ALGORITHMS: dict[AlgorithmCode, type[RateAlgorithm]] = {
    AlgorithmCode.FIXED_WINDOW: FixedWindow,
    AlgorithmCode.TOKEN_BUCKET: TokenBucket,
    AlgorithmCode.SLIDING_LOG: _BoundedLog,
}


class LimiterRecord(NamedTuple):
    """A rate algorithm's state at the time `written`, with the writer's settings.

    From `idle_at` on it is the same as a new state, so the store may delete it.
    """

    kind: AlgorithmCode
    limit: int
    period: int
    written: int
    idle_at: int
    paused_until: int
    spare: list[tuple[int, int]]
    numbers: list[int]


def apply_op(
    op: LimiterOp, spec: LimitSpec, stored: LimiterRecord | None, now: int, is_full: bool
) -> tuple[LimiterRecord | None, LimiterResult]:
    """Return the record to write, if any, and the result of `op`.

    `is_full` says that the limiter has `max_keys` keys, so a new key gets no permits. `now` must
    have been read after `stored` was.
    """
    clock_went_back = stored is not None and now < stored.written
    if stored is not None and clock_went_back:
        stored = _shifted(stored, now - stored.written)
    rate = Rate(spec.limit, spec.period, now)
    if stored is not None and now < stored.idle_at:
        changed = stored[:3] != (spec.kind, spec.limit, spec.period)
        algorithm = _converted(stored, spec.kind, rate) if changed else _from_record(stored, rate)
    elif is_full and op.key and op.code in RESERVING_OPS:
        return None, LimiterResult(0, max(spec.period, op.time + 1), now, 0)
    else:
        changed, algorithm = False, _ALGORITHMS[spec.kind](rate)
    permits = wait = mark = 0
    match op.code:
        case OpCode.RESERVE:
            wait, granted = algorithm.reserve(rate, now, op.permits, op.time)
            permits = op.permits * granted
        case OpCode.ADVANCE:
            wait, moved = algorithm.advance(rate, now, op.time, op.permits, op.mark)
            permits = op.permits * moved
        case OpCode.TAKE:
            permits, wait = algorithm.take(rate, now, op.permits)
        case OpCode.READ:
            wait, _ = algorithm.reserve(rate, now, 1, -1)
        case OpCode.REFUND:
            algorithm.refund(rate, now, op.time, op.permits)
        case OpCode.CHARGE:
            algorithm.charge(rate, now, op.permits)
        case OpCode.DRAIN:
            permits = algorithm.drain(rate, now, op.permits)
        case OpCode.PAUSE:
            algorithm.pause(now + op.time)
    if permits and wait and op.code is not OpCode.TAKE:
        mark = algorithm.mark(rate, now, now + wait, permits)
    result = LimiterResult(permits, wait, now, algorithm.available(rate, now), mark)
    if changed or clock_went_back or permits or op.code in _ALWAYS_WRITE:
        return _to_record(algorithm, spec.kind, rate), result
    return None, result


def _shifted(stored: LimiterRecord, step: int) -> LimiterRecord:
    """Move the record's times by `step`, after the store's clock was set back by that much."""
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


def _converted(stored: LimiterRecord, kind: AlgorithmCode, rate: Rate) -> RateAlgorithm:
    """Load a record that was written with another algorithm, limit or period."""
    old = Rate(stored.limit, stored.period, rate.origin)
    return _from_record(stored, old).converted(_ALGORITHMS[kind], old, rate, rate.origin)


def _from_record(stored: LimiterRecord, rate: Rate) -> RateAlgorithm:
    """Load a stored record into an algorithm of the record's own kind."""
    algorithm = _ALGORITHMS[stored.kind](rate)
    algorithm.paused_until = stored.paused_until
    algorithm.spare = [(at, permits) for at, permits in stored.spare]
    match algorithm:
        case FixedWindow():
            algorithm.ends, algorithm.permits = stored.numbers
        case TokenBucket():
            algorithm.filled, algorithm.level, algorithm.credit = [*stored.numbers, 0][:3]
        case SlidingLog():
            algorithm.gone, *algorithm.log = stored.numbers
    return algorithm


def _to_record(algorithm: RateAlgorithm, kind: AlgorithmCode, rate: Rate) -> LimiterRecord:
    """Return the record to store for `algorithm`. `rate.origin` is the current time."""
    limit, period, now = rate
    idle_at = algorithm.idle_at(rate, now)
    match algorithm:
        case FixedWindow():
            numbers = [algorithm.ends, algorithm.permits]
        case TokenBucket():
            numbers = [algorithm.filled, algorithm.level, algorithm.credit]
        case SlidingLog():
            numbers = [algorithm.gone, *algorithm.log[algorithm.head :]]
    return LimiterRecord(
        kind, limit, period, now, idle_at, algorithm.paused_until, algorithm.spare or [], numbers
    )
