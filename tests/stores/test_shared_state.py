"""The shared-state protocol, on every store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall.core.durations import SECOND
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode, SharedRecord
from seawall.stores.base import IncompatibleStore
from seawall.stores.sqlite import SqliteStore
from tests.support.servers import until
from tests.support.stores import on

TIMEOUT = 30 * SECOND
MINUTE = 60_000_000
EVERYWHERE = on("sqlite", "postgres", "pgbouncer", "redis")


def put(shared, name, text, lasts=MINUTE):
    shared.update_record(
        "things", name, lambda _, now: (SharedRecord(text, now + lasts), None), TIMEOUT
    )


def texts(shared, names=None):
    return {name: each.text for name, each in shared.read("things", names, TIMEOUT).records.items()}


@EVERYWHERE
def test_no_change_is_lost_in_a_race(site):
    def add_one(old, now):
        return SharedRecord(str(int(old.text if old else 0) + 1), now + MINUTE), None

    def count(shared):
        for _ in range(25):
            shared.update_record("things", "n", add_one, TIMEOUT)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, [site.connect().shared for _ in range(4)]))

    assert texts(site.connect().shared) == {"n": "100"}


@pytest.mark.parametrize("existed", [False, True])
def test_a_writer_that_came_second_loses(store, existed):
    shared = store.shared
    if existed:
        put(shared, "a", "old")
    seen = shared.read("things", ["a", "b"], TIMEOUT)
    put(shared, "a", "first")
    late = SharedRecord("second", seen.now + MINUTE)

    assert shared.compare_and_swap("things", seen, {"a": late, "b": late}, TIMEOUT) == {"b"}
    assert texts(shared) == {"a": "first", "b": "second"}


def test_records_keep_any_text_and_expire(store):
    odd = "'\"{x} :y ü\n"
    put(store.shared, odd, odd)
    put(store.shared, "brief", "x", lasts=20_000)

    until(lambda: texts(store.shared) == {odd: odd})
    assert texts(store.shared, [odd, "brief", "absent"]) == {odd: odd}


@EVERYWHERE
def test_members_are_counted_and_ranked_until_they_expire(store):
    def heartbeat(groups, lease):
        return [each[:2] for each in store.shared.heartbeat(groups, lease, TIMEOUT)]

    [first] = store.shared.heartbeat([("g", "b")], MINUTE, TIMEOUT)
    [second] = store.shared.heartbeat([("g", "c")], MINUTE, TIMEOUT)

    assert first.oldest == first.expires == second.oldest < second.expires
    assert heartbeat([("g", "c"), ("other", "x")], MINUTE) == [(2, 1), (1, 0)]
    assert heartbeat([("g", "a")], 1_000_000 // 10) == [(3, 0)]
    until(lambda: heartbeat([("g", "c")], MINUTE) == [(2, 1)])


def test_expired_rows_are_swept_faster_than_they_come(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        spec = LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 1, 1000, 10**6)
        for batch in range(20):
            ops = [LimiterOp(f"{batch}-{n}", OpCode.RESERVE, 1) for n in range(250)]
            store.shared.apply_limiter_ops(spec, ops, TIMEOUT)
            clock.advance("1m")

        assert store.read("SELECT count(*) FROM {shared}")[0][0] <= 500


def test_tables_of_a_newer_release_are_refused(sql_site):
    store = sql_site.connect()
    put(store.shared, "a", "x")
    store.execute("UPDATE {versions} SET version = 99 WHERE feature = 'shared'")

    with pytest.raises(IncompatibleStore, match="newer release"):
        texts(sql_site.connect().shared)


def test_a_key_beyond_max_keys_is_told_to_wait_longer_than_it_would(store):
    hour = 60 * MINUTE
    spec = LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 5, hour, 1)

    def apply(*ops):
        return [each[:2] for each in store.shared.apply_limiter_ops(spec, ops, TIMEOUT)]

    # The limiter's own permits, under the empty key, are not one of its keys.
    first = apply(*(LimiterOp(key, OpCode.RESERVE, 1) for key in ("", "a", "b", "a")))

    assert first == [(1, 0), (1, 0), (0, hour), (1, 0)]
    assert apply(LimiterOp("b", OpCode.TAKE, 1)) == [(0, hour)]
    for max_wait in (hour, 2 * hour):
        assert apply(LimiterOp("b", OpCode.RESERVE, 1, max_wait)) == [(0, max_wait + 1)]


def test_each_operation_of_a_long_batch_is_applied_once_and_in_order(store):
    spec = LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 150, 60 * MINUTE, 1)

    ops = [LimiterOp("", OpCode.RESERVE, 1)] * 201
    results = store.shared.apply_limiter_ops(spec, ops, TIMEOUT)

    assert [each.permits for each in results] == [1] * 150 + [0] * 51
    assert [each.available for each in results[:150]] == list(reversed(range(150)))
