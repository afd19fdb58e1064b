"""Shared state ends exactly when it expires, and the store then gets rid of it."""

import pytest
import redis as redis_py

from seawall.core.audit import Actor, AuditQuery, NewEntry
from seawall.core.durations import SECOND
from seawall.core.shared_state import (
    AlgorithmCode,
    LimiterOp,
    LimitSpec,
    OpCode,
    PermitClaim,
    RecordSnapshot,
    RecordWrite,
    SharedRecord,
)
from tests.support.stores import on

TIMEOUT = 30 * SECOND
HOUR = 3_600_000_000
DAY = 24 * HOUR
ENTRY = NewEntry(Actor("ada", "", "cli", None), "reset", "breaker", "pay")
# SQLite stands for PostgreSQL, which has the same SQL.
EACH_KIND = on("sqlite", "redis")


def write(shared, now, **lasts):
    """Writes records that do not exist at `now`, and returns the names of those written."""
    records = {name: SharedRecord(name, now + each) for name, each in lasts.items()}
    return shared.compare_and_swap("things", RecordSnapshot(now, {}), records, TIMEOUT)


@EACH_KIND
def test_a_record_can_be_read_until_it_expires(frozen):
    def read(*names):
        now, records = frozen.shared.read("things", names or None, TIMEOUT)
        assert now == frozen.now
        return {name: each.expires - now for name, each in records.items()}

    write(frozen.shared, frozen.now, a=10, b=20, c=30)

    frozen.advance(9)
    assert read() == {"a": 1, "b": 11, "c": 21}
    assert (read("a"), read("a", "b")) == ({"a": 1}, {"a": 1, "b": 11})
    frozen.advance(1)
    assert read() == {"b": 10, "c": 20}
    assert (read("a"), read("a", "b")) == ({}, {"b": 10})


@EACH_KIND
def test_a_name_is_free_once_its_record_has_expired(frozen):
    # More than Redis deletes in one call.
    write(frozen.shared, frozen.now, z=10, **{f"r{n}": 10 for n in range(150)})

    frozen.advance(9)
    assert write(frozen.shared, frozen.now, z=10) == set()
    frozen.advance(1)
    assert write(frozen.shared, frozen.now, z=10) == {"z"}


@EACH_KIND
def test_an_audited_write_that_lost_a_race_leaves_no_entry(frozen):
    def add(text):
        seen = frozen.shared.read("things", ["another"], TIMEOUT)
        record = SharedRecord(text, frozen.now + 10)
        return frozen.shared.add_audit(ENTRY, RecordWrite("things", seen, "a", record), TIMEOUT)

    def stored():
        [record] = frozen.shared.read("things", None, TIMEOUT).records.values()
        return record.text, len(frozen.shared.read_audit(AuditQuery(), TIMEOUT))

    assert add("first") is True
    frozen.advance(9)
    assert (add("second"), stored()) == (False, ("first", 1))
    frozen.advance(1)
    assert (add("third"), stored()) == (True, ("third", 2))


@EACH_KIND
def test_an_audit_entry_is_listed_for_exactly_400_days(frozen):
    def times():
        return [each.time for each in frozen.shared.read_audit(AuditQuery(), TIMEOUT)]

    start = frozen.now / 1e6
    frozen.shared.add_audit(ENTRY, None, TIMEOUT)
    frozen.advance(400 * DAY - 1)
    frozen.shared.add_audit(ENTRY, None, TIMEOUT)

    assert times() == [frozen.now / 1e6, start]
    frozen.advance(1)
    assert len(times()) == 1


@on("redis")
def test_redis_numbers_entries_by_its_time_and_deletes_the_old_ones(frozen):
    def numbers_after_one_more():
        frozen.shared.add_audit(ENTRY, None, TIMEOUT)
        return sorted(score for _, score in frozen.client.zscan_iter(f"{frozen.prefix}audit"))

    start = frozen.now
    assert numbers_after_one_more() == [start]
    assert numbers_after_one_more() == [start, start + 1]
    frozen.advance(400 * DAY)
    assert numbers_after_one_more() == [start + 1, frozen.now]


@EACH_KIND
def test_a_member_counts_until_its_lease_ends(frozen):
    def heartbeat(member, lease):
        return frozen.shared.heartbeat([("g", member)], lease, TIMEOUT)[0]

    start = frozen.now
    assert heartbeat("b", 10) == (1, 0, start + 10, start + 10)
    frozen.advance(9)
    assert heartbeat("a", 20) == (2, 0, start + 29, start + 10)
    assert heartbeat("c", 5) == (3, 2, start + 14, start + 10)
    frozen.advance(1)
    assert heartbeat("c", 30) == (2, 1, start + 40, start + 29)


def test_a_bulkhead_keeps_each_holder_for_its_own_lease(frozen):
    def claim(holder, held, wanted, lease):
        claim = PermitClaim("db", holder, held, wanted, False, 5, lease)
        return frozen.shared.lease_permits(claim, TIMEOUT)

    assert (claim("long", 0, 2, 100), claim("short", 0, 1, 10)) == ((2, 2), (1, 3))

    for passed, taken in [(9, 3), (1, 2), (89, 2), (1, 0)]:
        frozen.advance(passed)
        assert claim("watcher", 0, 0, 10) == (0, taken)


@on("redis")
def test_redis_deletes_100_expired_records_at_each_write(frozen):
    write(frozen.shared, frozen.now, **{f"r{n}": 10 for n in range(150)})
    frozen.advance(10)

    for name, left in [("a", 51), ("b", 2)]:
        write(frozen.shared, frozen.now, **{name: 10})
        assert frozen.client.hlen(f"{frozen.prefix}board:things") == left
        assert frozen.client.zcard(f"{frozen.prefix}expiries:things") == left


@on("redis")
def test_a_redis_key_lives_as_long_as_the_last_thing_in_it(site, store):
    seen = store.read("things", None, TIMEOUT)
    for name, hours in [("short", 1), ("long", 2), ("later", 1)]:
        lasts = hours * HOUR
        write(store, seen.now, **{name: lasts})
        record = SharedRecord("", seen.now + lasts)
        store.add_audit(ENTRY, RecordWrite("audited", seen, name, record), TIMEOUT)
        store.heartbeat([("g", name)], lasts, TIMEOUT)
        store.lease_permits(PermitClaim("db", name, 0, 1, False, 5, lasts), TIMEOUT)
        spec = LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 1, lasts, 10)
        store.apply_limiter_ops(spec, [LimiterOp(name, OpCode.RESERVE, 1)], TIMEOUT)
    store.apply_limiter_ops(spec, [LimiterOp("", OpCode.PAUSE, 0, 2**52)], TIMEOUT)

    with redis_py.Redis.from_url(site.url, decode_responses=True) as client:
        keys = client.keys(f"*{store.namespace}*")
        hours = {key.partition("}:")[2]: client.pttl(key) / 3_600_000 for key in keys}

    expected = {
        **dict.fromkeys(["board:things", "expiries:things", "board:audited"], 2),
        **dict.fromkeys(["expiries:audited", "members:g", "bulkhead:db", "keys:m"], 2),
        "key:m:short": 1,
        "key:m:long": 2,
        "key:m:later": 1,
        "limiter:m": 100 * 365 * 24,
        **dict.fromkeys(["audit", "audit:cli:breaker:reset:0"], 400 * 24),
        "version": 30 * 24,
    }
    assert hours == pytest.approx(expected, abs=0.02)
    assert all(hours[key] < expected[key] + 2 / 3600 for key in expected)


def add_expired(store, count, expires):
    add = """INSERT INTO {shared} (board, name, text, expires, revision)
        SELECT 'old', name, '', :expires, 0 FROM {each names(name TEXT)} AS n"""
    store.execute(add, {"names": [(f"{expires}-{n}",) for n in range(count)], "expires": expires})


def count_expired(store):
    return store.read("SELECT count(*) FROM {shared} WHERE board = 'old'")[0][0]


@on("sqlite")
@pytest.mark.parametrize("by", ["heartbeat", "write"])
def test_every_10_seconds_1000_rows_that_expired_over_10_seconds_ago_go(frozen, local_clock, by):
    def left_after_use():
        if by == "write":
            write(frozen.shared, frozen.now, a=10)
        else:
            frozen.shared.heartbeat([("g", "a")], 10, TIMEOUT)
        return count_expired(frozen.store)

    frozen.shared.read("things", None, TIMEOUT)
    add_expired(frozen.store, 1500, frozen.now - 10_000_001)
    add_expired(frozen.store, 1, frozen.now - 10_000_000)

    assert left_after_use() == 501
    local_clock.advance("9999ms")
    assert left_after_use() == 501
    local_clock.advance("1ms")
    assert left_after_use() == 1


@on("sqlite", "postgres")
def test_500_new_keys_bring_the_next_sweep_forward(store, local_clock):
    def use(*keys):
        spec = LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 10, HOUR, 10**6)
        ops = [LimiterOp(str(key), OpCode.RESERVE, 1) for key in keys]
        store.shared.apply_limiter_ops(spec, ops, TIMEOUT)

    store.shared.heartbeat([("g", "a")], 10, TIMEOUT)
    add_expired(store, 1, 0)

    use(*range(499))
    use(0)
    assert count_expired(store) == 1
    use(499)
    use(0)
    assert count_expired(store) == 0
