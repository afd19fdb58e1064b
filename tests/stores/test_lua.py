"""The Lua scripts and the PL/pgSQL functions give the same answers as the Python arithmetic."""

import random

import pytest
import redis as redis_py

from seawall.core.durations import SECOND
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode, PermitClaim
from seawall.stores import shared_sql
from seawall.stores.limiter_state import apply_op
from seawall.stores.redis import store
from seawall.stores.schema import Schema
from seawall.stores.semaphore import apply_claim
from tests.support.stores import on

TIMEOUT = 30 * SECOND
EPOCH = 1_800_000_000_000_000
MS = 1000
IN_SERVERS = on("redis", "postgres")


class Frozen:
    """Shared state whose server reads a time that the test sets."""

    def __init__(self, store, set_time):
        self.store, self._set_time = store, set_time
        self.now = 0
        self.advance(EPOCH)

    def advance(self, duration):
        if duration:
            self.now += duration
            self._set_time(self.now)


def frozen_redis(site, monkeypatch):
    for name, source in store.SCRIPTS.items():
        assert b"redis.call('TIME')" in source and b"+ 1000\n" in source
        source = source.replace(b"redis.call('TIME')", b"{0, redis.call('GET', 'frozen-time')}")
        monkeypatch.setitem(store.SCRIPTS, name, source.replace(b"+ 1000\n", b"+ 600000\n"))
    client = redis_py.Redis.from_url(site.url)
    return Frozen(site.connect(), lambda now: client.set("frozen-time", now))


def frozen_postgres(site, monkeypatch):
    real, fake = "date_part('epoch', clock_timestamp()) * 1000000", "(SELECT t FROM {frozen})"
    tables, functions = shared_sql.SCHEMA.migrations
    functions = [each._replace(sql=each.sql.replace(real, fake)) for each in functions]
    monkeypatch.setattr(shared_sql, "SCHEMA", Schema("shared", [tables, functions]))
    monkeypatch.setattr(shared_sql.SqlSharedState, "_sweep_if_due", lambda *_: None)
    sql = site.connect()
    sql.execute("CREATE TABLE {frozen} AS SELECT CAST(0 AS BIGINT) AS t")
    shared = sql.shared
    return Frozen(shared, lambda now: sql.execute("UPDATE {frozen} SET t = :t", {"t": now}))


@pytest.fixture
def frozen(site, monkeypatch):
    return (frozen_redis if site.kind == "redis" else frozen_postgres)(site, monkeypatch)


def compare_limiters(frozen, seed, unit=MS):
    chance = random.Random(seed)

    def random_spec(kind):
        limit = chance.choice([1, 2, 3, 7, 50, 101, 250, 10_000])
        return LimitSpec(f"m{seed}", kind, limit, chance.choice([7, 1000, 1001, 60_000]) * unit, 10)

    spec, stored, reservations = random_spec(AlgorithmCode(seed % 3 + 1)), None, []
    for step in range(60):
        period, few = spec.period, chance.randint(1, max(spec.limit // 2, 2))
        frozen.advance(chance.choice([0, 0, 0, 1, period // 150, period // 7, period // 2, period]))
        if chance.random() < 0.03:
            frozen.advance(-chance.choice([1, period // 3, 100 * period]))
        roll = chance.random()
        if roll < 0.03:
            spec = random_spec(chance.choice([spec.kind, *AlgorithmCode]))
        if roll < 0.5 or (roll < 0.85 and not reservations):
            op = LimiterOp(
                "", OpCode.RESERVE, few, chance.choice([0, period, 20 * period, 20 * period])
            )
        elif roll < 0.7:
            permits, at, _ = reservations.pop(chance.randrange(-min(len(reservations), 5), 0))
            op = LimiterOp("", OpCode.REFUND, chance.choice([permits, 1]), at)
        elif roll < 0.85:
            waiting = [each for each in reservations if each[1] > frozen.now]
            op = LimiterOp("", OpCode.ADVANCE, *(waiting or reservations)[0])
        else:
            code = chance.choice(
                [OpCode.CHARGE, OpCode.DRAIN, OpCode.PAUSE, OpCode.READ, OpCode.TAKE]
            )
            op = LimiterOp("", code, few, chance.randrange(2 * period))
            if code is OpCode.DRAIN and op.time % 2:
                op = op._replace(permits=0)

        written, expected = apply_op(op, spec, stored, frozen.now, is_full=False)
        stored = written or stored

        assert frozen.store.apply_limiter_ops(spec, [op], TIMEOUT) == [expected], (
            seed,
            step,
            op,
        )
        if op.code is OpCode.ADVANCE and expected.permits:
            reservations.remove(op[2:])
        if op.code in (OpCode.RESERVE, OpCode.ADVANCE) and expected.permits:
            reservations.append((expected.permits, expected.now + expected.wait, expected.mark))


@IN_SERVERS
def test_limiters_agree(frozen):
    for seed in range(75):
        compare_limiters(frozen, seed)


@IN_SERVERS
def test_limiters_agree_when_periods_are_so_short_that_times_often_coincide(frozen):
    for seed in range(100, 115):
        compare_limiters(frozen, seed, unit=1)


@IN_SERVERS
def test_a_sliding_log_rounds_a_wait_up_only_to_spare_an_earlier_reservation(frozen):
    period, slot = 999_900, 10_000
    # Each step is the time that passes, the permits to reserve, and the wait for them.
    cases = {
        "after permits that are used now": [(0, 100, 0), (period - 1, 100, 0), (0, 1, 1)],
        "with a reservation": [(0, 200, 0), (0, 1, period), (0, 1, period)],
        "just after a reservation": [
            *((slot - 1, 100, 0), (1, 100, 0)),
            *((0, 100, period - 1), (0, 100, 100 * slot)),
        ],
    }
    for name, steps in cases.items():
        spec, stored = LimitSpec(name, AlgorithmCode.SLIDING_LOG, 200, period, 10), None
        frozen.advance(-frozen.now % slot)
        for passed, permits, wait in steps:
            frozen.advance(passed)
            op = LimiterOp("", OpCode.RESERVE, permits, 2 * period)
            stored, expected = apply_op(op, spec, stored, frozen.now, is_full=False)

            assert (expected.permits, expected.wait) == (permits, wait), name
            assert frozen.store.apply_limiter_ops(spec, [op], TIMEOUT) == [expected], name


@IN_SERVERS
@pytest.mark.parametrize("kind", list(AlgorithmCode))
def test_batches_of_reservations_agree(frozen, kind):
    chance, spec, stored = random.Random(kind), LimitSpec("m", kind, 250, 1000 * MS, 10), {}
    for step in range(150):
        frozen.advance(chance.choice([0, 1, 3 * MS, 20 * MS, 20 * MS, 150 * MS]))
        keys = chance.choice([[""], ["a"], ["a"], ["", "a", "b"]])
        ops = [
            LimiterOp(
                chance.choice(keys),
                OpCode.RESERVE,
                chance.randint(1, 15),
                chance.choice([0, 50 * MS]),
            )
            for _ in range(chance.randint(1, 6))
        ]
        expected = []
        for op in ops:
            written, result = apply_op(op, spec, stored.get(op.key), frozen.now, False)
            stored[op.key] = written or stored.get(op.key)
            expected.append(result)

        assert frozen.store.apply_limiter_ops(spec, ops, TIMEOUT) == expected, step


@IN_SERVERS
@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_limiters_agree_at_length(frozen):
    first = random.randrange(10**9)
    for seed in range(first, first + 3000):
        compare_limiters(frozen, seed)


@IN_SERVERS
def test_bulkheads_agree(frozen):
    for seed in range(30):
        chance, holders, held = random.Random(seed), {}, dict.fromkeys("abcd", 0)
        for step in range(50):
            frozen.advance(chance.choice([0, 1, 20 * MS, 100 * MS, 400 * MS, 400 * MS, -700 * MS]))
            holder = chance.choice("abcd")
            held[holder] -= chance.randint(0, held[holder])
            wanted, waits = chance.randint(0, 3), chance.random() < 0.7
            claim = PermitClaim(f"b{seed}", holder, held[holder], wanted, waits, 4, 1000 * MS)

            written, expected = apply_claim(claim, holders, frozen.now)
            holders = holders if written is None else written

            assert frozen.store.lease_permits(claim, TIMEOUT) == expected, (seed, step)
            held[holder] += expected.permits


@pytest.mark.parametrize("limit", [5, 100, 101, 5000])
def test_a_stored_sliding_log_stays_small_and_no_window_passes_the_limit(limit):
    chance, spec = (
        random.Random(limit),
        LimitSpec("m", AlgorithmCode.SLIDING_LOG, limit, 1000 * MS, 1),
    )
    stored, now, used = None, EPOCH, []
    while now < EPOCH + 3 * spec.period:
        now += chance.randrange(spec.period // limit)
        written, result = apply_op(
            LimiterOp("", OpCode.RESERVE, 1), spec, stored, now, is_full=False
        )
        stored = written or stored
        used += [now] * result.permits
        assert len(stored.numbers) <= 2 * 102

    assert len(used) > 2.8 * limit
    assert min(b - a for a, b in zip(used, used[limit:], strict=False)) >= spec.period
