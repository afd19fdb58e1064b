"""Keeps the state of shared rate limiters and bulkheads in PostgreSQL.

`PostgresStore.shared` is an instance of this class, and policies with `store=` call it. The base
class, in `shared_sql.py`, reads a record and then writes it if nobody else has. Over a network,
such writers would keep losing races. So here the server runs the arithmetic itself, in the
functions of `plpgsql/`.

- An *op* is one operation on a limiter's *key*, such as reserving a permit for one customer.
- A *stripe* is one of a limiter's advisory locks. Each key hashes to one of them.
- `board` is the column that says which limiter a row belongs to.

See `dialect.py` for the SQL's `{macros}`.
"""

from collections.abc import Sequence
from zlib import crc32

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.shared_state import (
    LimiterOp,
    LimiterResult,
    LimitSpec,
    OpCode,
    PermitClaim,
    PermitGrant,
)
from seawall.stores.shared_sql import NEW_ROWS_PER_SWEEP, KeyCount, SqlSharedState, encode_json

_APPLY_OPS = """SELECT {limiter_apply}(:board, CAST(:lock AS INTEGER), CAST(:stripes AS INTEGER[]),
    :kind, :limit, :period, :max_keys, CAST(:free_keys AS BIGINT), CAST(:ops AS jsonb))"""
# Reservations for one key. The general function runs only if the fast path returns null.
_RESERVE = """SELECT coalesce(
    {limiter_reserve_now}(:board, CAST(:lock AS INTEGER), CAST(:stripe AS INTEGER),
        :kind, :limit, :period, :key, :amount, :may_add = 1),
    {limiter_apply}(:board, CAST(:lock AS INTEGER), ARRAY[CAST(:stripe AS INTEGER)],
        :kind, :limit, :period, :max_keys, CAST(:free_keys AS BIGINT), CAST(:ops AS jsonb)))"""
_LEASE_PERMITS = """SELECT granted, taken FROM {lease_permits}(
    :name, CAST(:lock AS INTEGER), :holder, :held, :wanted, :waits, :limit, :lease)"""
# The keys of a limiter share this many advisory locks, since the server has room for only so many.
_STRIPES = 16
# Keeps a statement under 8 kB, which is sent in one piece: a paused client then holds no lock.
_MAX_OPS_PER_STATEMENT = 100


class PostgresSharedState(SqlSharedState):
    """Decides for limiters and bulkheads in one round trip, which never loses a race."""

    def apply_limiter_ops(
        self, spec: LimitSpec, ops: Sequence[LimiterOp], timeout: int
    ) -> list[LimiterResult]:
        results: list[LimiterResult] = []
        for first in range(0, len(ops), _MAX_OPS_PER_STATEMENT):
            batch = ops[first : first + _MAX_OPS_PER_STATEMENT]
            results += self._apply_batch(spec, batch, timeout)
        return results

    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant:
        parameters = {**claim._asdict(), "lock": self._lock_id(f"bulkheads:{claim.name}")}
        [row] = self._ready(timeout).execute(_LEASE_PERMITS, parameters, timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        return PermitGrant(*row)

    def _apply_batch(
        self, spec: LimitSpec, ops: Sequence[LimiterOp], timeout: int
    ) -> list[LimiterResult]:
        """Run `ops` in one statement. The server answers with a list of numbers, as text."""
        store = self._ready(timeout)
        if self._new_rows >= NEW_ROWS_PER_SWEEP:
            self._sweep_if_due(timeout)
        by_key: dict[str, list[int]] = {}
        for index, op in enumerate(ops):
            by_key.setdefault(op.key, []).append(index)
        amount = _permits_to_reserve(ops) if len(by_key) == 1 else 0
        parameters = self._parameters(spec, ops, by_key, amount)
        is_fast_path = 0 < amount <= spec.limit
        [(reply,)] = store.execute(
            _RESERVE if is_fast_path else _APPLY_OPS, parameters, timeout=timeout
        )
        self.answered_at = SYSTEM_CLOCK.now()
        numbers = [*map(int, reply.split(","))]
        if len(numbers) == 3:  # The fast path answered.
            now, left, added = numbers
            self._update_key_count(spec.name, -1, added)
            left += amount
            return [
                LimiterResult(each.permits, 0, now, left := left - each.permits) for each in ops
            ]
        counted, added, *numbers = numbers
        self._update_key_count(spec.name, counted, added)
        indexes = (index for group in by_key.values() for index in group)
        results = {
            index: LimiterResult(*numbers[5 * n : 5 * n + 5]) for n, index in enumerate(indexes)
        }
        return [results[index] for index in range(len(ops))]

    def _parameters(
        self,
        spec: LimitSpec,
        ops: Sequence[LimiterOp],
        by_key: dict[str, list[int]],
        amount: int,
    ) -> dict[str, object]:
        """The parameters of `_APPLY_OPS` and `_RESERVE`. `by_key` has each key's op indexes."""
        collection, key = f"meters:{spec.name}", ops[0].key
        stripes = sorted({crc32(each.encode()) % _STRIPES for each in by_key})
        key_count, free_keys = self._key_counts.get(spec.name), None
        if key_count and (
            key_count.is_fresh or not key_count.is_used_up(spec.max_keys, len(by_key))
        ):
            free_keys = spec.max_keys - key_count.keys - key_count.added
        return {
            "board": collection,
            "lock": self._lock_id(collection),
            "stripe": stripes[0],
            "stripes": "{" + ",".join(map(str, stripes)) + "}",
            "kind": int(spec.kind),
            "limit": spec.limit,
            "period": spec.period,
            "max_keys": spec.max_keys,
            "free_keys": free_keys,
            "ops": encode_json([(each, [ops[n][1:] for n in at]) for each, at in by_key.items()]),
            "key": key,
            "amount": amount,
            "may_add": int(not key or (free_keys or 0) > 0),
        }

    def _update_key_count(self, limiter: str, counted: int, added: int) -> None:
        """Record the server's count of keys. `counted` is -1 if the server did not count."""
        if counted >= 0:
            self._key_counts[limiter] = KeyCount(counted, self.answered_at)
        if added and limiter in self._key_counts:
            self._key_counts[limiter].added += added
        self._new_rows += added

    def _lock_id(self, name: str) -> int:
        """The first half of an advisory lock's key. A collision only makes two names take turns."""
        return crc32(f"{self._store.namespace}:{name}".encode()) - 2**31


def _permits_to_reserve(ops: Sequence[LimiterOp]) -> int:
    """Return the total permits if every op is a reservation that may be granted, or else 0."""
    if all(each.code is OpCode.RESERVE and each.time >= 0 for each in ops):
        return sum([each.permits for each in ops])
    return 0
