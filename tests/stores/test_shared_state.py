"""The shared-state protocol, on every store."""

import os
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from seawall import StoreUnavailable
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.shared_state import (
    AlgorithmCode,
    LimiterOp,
    LimitSpec,
    OpCode,
    PermitClaim,
    SharedRecord,
)
from seawall.stores.base import IncompatibleStore
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import Script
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


SPEC = LimitSpec("m", AlgorithmCode.SLIDING_LOG, 2, 60 * MINUTE, 1000)
ONE = LimiterOp("a", OpCode.RESERVE, 1)
CLAIM = PermitClaim("db", "me", 0, 1, False, 1, MINUTE)


def test_each_write_shows_that_the_store_answers(store):
    shared = store.shared
    writes = [
        lambda: shared.apply_limiter_ops(SPEC, [ONE], TIMEOUT),
        lambda: shared.reserve_at_once(SPEC, ONE, TIMEOUT) or put(shared, "a", "x"),
        lambda: shared.lease_permits(CLAIM, TIMEOUT),
        lambda: shared.heartbeat([("g", "me")], MINUTE, TIMEOUT),
    ]
    assert shared.answered_at == 0

    for write in [lambda: texts(shared), *writes]:
        before = SYSTEM_CLOCK.now()
        write()
        assert before < shared.answered_at <= shared.active_at() <= SYSTEM_CLOCK.now()


@on("sqlite")
@pytest.mark.parametrize(("written", "active"), [(-1, 0), (0, 0), (4, 4), (10, 10), (11, 0)])
def test_sqlite_is_active_when_any_process_last_wrote_to_it(store, local_clock, written, active):
    put(store.shared, "a", "x")
    start = local_clock.now()
    local_clock.advance(10)

    os.utime(f"{store.path}-wal", ns=(start + written * SECOND,) * 2)

    assert store.shared.active_at() == start + active * SECOND


@on("sqlite")
def test_in_sql_a_decision_is_one_read_and_one_write_and_a_rejection_only_reads(trace, frozen):
    def statements_of(method, *arguments):
        trace.statements.clear()
        method(*arguments, TIMEOUT)
        return [each.split()[0] for each in trace.statements]

    apply, lease = frozen.shared.apply_limiter_ops, frozen.shared.lease_permits
    assert frozen.shared.clock is frozen.store.clock
    apply(SPEC, [ONE], TIMEOUT)

    assert statements_of(apply, SPEC, [ONE]) == ["SELECT", "INSERT"]
    assert statements_of(apply, SPEC, [ONE]) == ["SELECT"]
    assert statements_of(apply, SPEC, [ONE._replace(key="b")]) == ["SELECT", "INSERT"]
    # Neither of these can add a key to a full limiter, so they need no count.
    full = SPEC._replace(max_keys=1)
    assert statements_of(apply, full, [ONE._replace(key="")]) == ["SELECT", "INSERT"]
    assert statements_of(apply, full, [LimiterOp("c", OpCode.READ)]) == ["SELECT"]
    assert statements_of(lease, CLAIM) == ["SELECT", "INSERT"]
    assert statements_of(lease, CLAIM._replace(held=1, wanted=0)) == ["SELECT"]
    assert statements_of(lease, CLAIM._replace(holder="other")) == ["SELECT"]


@on("sqlite")
def test_a_record_written_just_after_a_reader_took_the_time_is_no_clock_step(frozen):
    start = frozen.now
    frozen.shared.apply_limiter_ops(SPEC, [ONE._replace(key="older")], TIMEOUT)
    frozen.advance(2)
    frozen.shared.apply_limiter_ops(SPEC, [ONE], TIMEOUT)
    times = iter([start + 1])
    frozen.store.clock.wall = lambda: next(times, start + 3) * 1000

    results = frozen.shared.apply_limiter_ops(SPEC, [ONE, ONE._replace(key="older")], TIMEOUT)

    assert [each.now for each in results] == [start + 3] * 2


@on("sqlite")
def test_an_op_or_a_claim_that_lost_a_race_has_no_result(site, store, monkeypatch):
    rival, swap = site.connect().shared, store.shared.compare_and_swap

    def after_the_rival(*arguments):
        rival.apply_limiter_ops(SPEC, [ONE], TIMEOUT)
        if arguments[0] == "bulkheads":
            assert rival.lease_permits(CLAIM._replace(holder="rival"), TIMEOUT) == (1, 1)
        return swap(*arguments)

    monkeypatch.setattr(store.shared, "compare_and_swap", after_the_rival)

    lost, won = store.shared.apply_limiter_ops(SPEC, [ONE, ONE._replace(key="b")], TIMEOUT)
    assert (lost, won.permits, store.shared.lease_permits(CLAIM, TIMEOUT)) == (None, 1, None)


def test_a_record_can_be_the_first_use_of_a_store(store):
    store.shared.put("things", "a", SharedRecord("first", 2**52), TIMEOUT)

    assert texts(store.shared) == {"a": "first"}


@on("sqlite")
def test_a_claim_cannot_overwrite_holders_that_came_and_went_after_it_read(store):
    store.shared.lease_permits(CLAIM, TIMEOUT)
    seen = store.shared.read("bulkheads", None, TIMEOUT)
    store.shared.lease_permits(CLAIM._replace(wanted=0), TIMEOUT)

    assert store.shared.compare_and_swap("bulkheads", seen, seen.records, TIMEOUT) == set()
    assert list(store.shared.read("bulkheads", None, TIMEOUT).records) == ["db"]


@on("postgres")
@pytest.mark.parametrize("asked", ["one key", "two keys", "bulkhead"])
def test_postgresql_lets_one_caller_at_a_time_decide(site, store, asked):
    def ask(holder):
        if asked == "bulkhead":
            claim = CLAIM._replace(holder=holder, limit=2)
            return store.shared.lease_permits(claim, TIMEOUT).permits
        ops = [ONE, ONE._replace(key="b")][: 1 + (asked == "two keys")]
        return store.shared.apply_limiter_ops(SPEC, ops, TIMEOUT)[0].permits

    assert ask("first") == 1
    with ThreadPoolExecutor(2) as threads, psycopg.connect(site.url) as conn:
        # Neither can write until both have started.
        conn.execute(store.sql_text("SELECT FROM {shared} FOR UPDATE"))
        answers = threads.map(ask, ["second", "third"])
        until(
            lambda: conn.execute("SELECT count(*) > 1 FROM pg_locks WHERE NOT granted").fetchone()[
                0
            ]
        )

    assert sorted(answers) == [0, 1]


@on("sqlite")
def test_the_tables_get_10_seconds_to_be_made_once_the_store_has_answered(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(store, "read", Script(StoreUnavailable("it is down")))
        texts(store.shared)
    assert store.shared.answered_at == 0

    timeouts, transaction = [], store.transaction
    monkeypatch.setattr(
        store, "transaction", lambda body, timeout: timeouts.append(timeout) or transaction(body)
    )
    store.shared.read("things", None, SECOND)

    assert timeouts == [10 * SECOND]
