"""What a PostgreSQL store sets in its sessions, and what it does about the sessions of others."""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores import postgres_pool
from tests.support.relay import Relay
from tests.support.servers import free_port, until
from tests.support.stores import on

PLANNER = ["enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"]
LIMITS = ["lock_timeout", *(f"tcp_keepalives_{it}" for it in ("idle", "interval", "count"))]
SESSION = "SELECT pg_backend_pid()"
READ_ONLY = "options=-cdefault_transaction_read_only%3Don"


@pytest.fixture
def single(postgres):
    with seawall.connect(postgres.url, pool_size=1) as store:
        yield store


@pytest.fixture
def still(clock, monkeypatch):
    """Returns a function that gives a module a clock which the test moves."""

    def still(module):
        start = time.monotonic_ns()
        now = SimpleNamespace(monotonic_ns=lambda: start + clock.now())
        monkeypatch.setattr(f"seawall.stores.{module}.time", now)

    return still


def settings(store, names):
    return list(store.read("SELECT " + ", ".join(f"current_setting('{it}')" for it in names))[0])


def test_a_session_gets_limits_and_plans_that_suit_a_table_of_any_size(single):
    assert settings(single, [*PLANNER, "plan_cache_mode"]) == ["off"] * 5 + ["force_generic_plan"]
    assert settings(single, LIMITS) == ["1min", "30", "10", "3"]


def test_the_role_overrides_the_limits_and_only_the_url_overrides_the_plans(role):
    values = {**dict.fromkeys(PLANNER, "on"), **dict.fromkeys(LIMITS, 7), "plan_cache_mode": "auto"}
    role.server.sql(";".join(f"ALTER ROLE {role.name} SET {k} = {v}" for k, v in values.items()))

    with seawall.connect(role.url) as store:
        assert settings(store, values) == [*["off"] * 5, "7ms", "7", "7", "7", "force_generic_plan"]
    with seawall.connect(f"{role.url}?options=-cjit%3Don") as store:
        assert settings(store, ["jit"]) == ["on"]


@on("postgres", "pgbouncer")
def test_only_a_session_of_its_own_is_configured_and_gets_prepared_statements(site, store):
    for value in (1, 2, "3"):
        store.read("SELECT :value", {"value": value})

    [found] = store.read(
        "SELECT current_setting('enable_seqscan'), count(*) FROM pg_prepared_statements"
    )

    assert found == (("off", 2) if site.kind == "postgres" else ("on", 0))


def test_plans_are_discarded_once_a_second(single, still, clock):
    def planned_at():
        return single.read("SELECT pg_temp.planned_at(), :n", {"n": 1})

    still("postgres_connection")
    single.execute("""CREATE FUNCTION pg_temp.planned_at() RETURNS text IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN clock_timestamp(); END'""")
    first = planned_at()

    clock.advance("1s")
    assert planned_at() == planned_at() == first
    clock.advance("1ms")
    assert planned_at() == first != planned_at() == planned_at()


@pytest.mark.parametrize(("timeout", "limit"), [(9 * SECOND, "9001ms"), (60 * SECOND, "10001ms")])
def test_a_transaction_may_idle_for_its_timeout_and_10_seconds_at_most(single, timeout, limit):
    show = "SHOW idle_in_transaction_session_timeout"

    assert single.transaction(lambda execute: execute(show, {}), timeout=timeout) == [(limit,)]
    assert single.read(show) == [("0",)]


@pytest.mark.parametrize(
    ("size", "writers", "reads"), [(2, 1, True), (3, 2, True), (None, 2, False)]
)
def test_writes_leave_one_connection_for_reads_except_in_a_dedicated_store(
    postgres, size, writers, reads
):
    def nest(depth):
        if depth:
            return store.transaction(lambda _: nest(depth - 1))
        rows = []
        with suppress(seawall.StoreUnavailable):
            rows = store.read("SELECT 1", timeout=30 * SECOND if reads else 50 * MILLISECOND)
        for write in (partial(store.transaction, print), partial(store.execute, "SELECT 1")):
            with pytest.raises(seawall.StoreUnavailable, match="did not answer"):
                write(timeout=30 * MILLISECOND)
        return rows

    parent = seawall.connect(postgres.url, pool_size=size)
    with parent if size else parent.dedicated() as store:
        assert bool(nest(writers)) == reads


@pytest.mark.parametrize("use", ["ping", "write"])
def test_a_session_that_has_become_read_only_is_replaced(single, use):
    action = single.ping if use == "ping" else lambda: single.execute("CREATE TEMP TABLE t ()")
    single.read("SET default_transaction_read_only = on")

    with pytest.raises(seawall.StoreUnavailable, match="read-only"):
        action()

    action()


def test_another_error_costs_only_the_connection_that_had_it(postgres):
    with seawall.connect(postgres.url) as store:
        session = store.transaction(lambda _: store.read(SESSION))
        with pytest.raises(seawall.StoreUnavailable, match="division"):
            store.read("SELECT 1 / 0")

        assert store.read(SESSION) == session


@pytest.mark.parametrize("size", [1, 10])
def test_coroutines_get_a_thread_for_each_connection_and_at_least_8(size):
    barrier = threading.Barrier(max(size, 8), timeout=20)

    async def main():
        await asyncio.gather(*(store.call(barrier.wait).wait() for _ in range(barrier.parties)))

    with seawall.connect(f"postgresql://127.0.0.1:{free_port()}/none", pool_size=size) as store:
        asyncio.run(main())


@pytest.mark.parametrize(("choice", "opened"), [("", 3), ("&target_session_attrs=any", 1)])
def test_a_primary_is_looked_for_unless_the_url_accepts_any_server(postgres, choice, opened):
    with Relay(postgres.port) as relay:
        url = f"{relay.url(postgres.url)}?{READ_ONLY}{choice}&sslmode=disable&gssencmode=disable"
        with seawall.connect(url) as store:
            store.read("SELECT 1")

            assert relay.counts().opened == opened
            until(lambda: relay.counts().open == 1, 10)


def test_a_connection_stays_in_use_after_a_request_that_filled_its_buffer(postgres, single):
    session = single.read(SESSION)
    postgres.pause()
    (resume := threading.Timer(0.1, postgres.resume)).start()

    single.read("SELECT :text IS NULL", {"text": "x" * 16_000_000}, timeout=60 * SECOND)

    resume.join()
    assert single.read(SESSION) == session


def test_a_topic_is_notified_at_most_every_20_ms(single, still, clock):
    still("postgres")

    for passed, topic, count in [(0, "a", 1), (0, "b", 1), (0.019, "a", 0), (0.001, "a", 1)]:
        clock.advance(passed)
        assert len(single.notify_statements(topic)) == count


@pytest.fixture
def pauses(monkeypatch):
    """The pauses of a listener, which stops at its first."""

    class Stopped(threading.Event):
        def wait(self, seconds):
            pauses.append(seconds)
            self.set()

    pauses = []
    monkeypatch.setattr("seawall.stores.postgres.Event", Stopped)
    return pauses


def test_a_listener_tries_a_server_that_is_down_again_after_a_second(pauses):
    seawall.connect(f"postgresql://127.0.0.1:{free_port()}/none").listen(print)

    assert until(lambda: pauses) == [1]


def test_behind_a_pooler_nobody_listens(pgbouncer, pauses):
    before = set(threading.enumerate())

    seawall.connect(pgbouncer.url).listen(print)

    until(
        lambda: not any("listen" in each.name for each in set(threading.enumerate()) - before), 20
    )
    assert pauses == []


def test_a_listener_gives_up_its_connection_for_30_seconds_if_work_needs_it(role, pauses):
    role.limit_connections(1)
    listening = (
        f"SELECT 1 FROM pg_stat_activity WHERE usename = '{role.name}' AND query ~ 'LISTEN|SHOW'"
    )

    with seawall.connect(role.url) as store:
        store.listen(print)
        until(lambda: role.server.sql(listening))
        assert pauses == []

        def reads():
            with suppress(seawall.StoreUnavailable):
                return store.read("SELECT 1")

        until(reads)
        assert until(lambda: pauses) == [30]


def show_one_session(store, **differences):
    """Hides `pg_stat_activity` behind a view of one made-up session, which cannot be ended."""
    columns = {
        "pid": "CAST(NULL AS integer)",
        "datname": "current_database()",
        "usename": "session_user",
        "application_name": "current_setting('application_name')",
        "state": "'active'",
        "query": """'UPDATE "seawall_jobs"'""",
        "backend_xid": "1",
        "wait_event_type": "'Client'",
        "wait_event": "''",
        **dict.fromkeys(["query_start", "xact_start"], "statement_timestamp() - interval '10.5s'"),
        **differences,
    }
    row = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    store.execute("DROP VIEW IF EXISTS pg_temp.pg_stat_activity")
    store.execute(f"CREATE TEMP VIEW pg_stat_activity AS SELECT {row}")


OTHERS = [{name: "'other'"} for name in ("datname", "usename", "application_name", "state")]
TEN_SECONDS_AGO = "statement_timestamp() - interval '10s'"


def test_only_a_session_like_ours_that_has_waited_10_seconds_for_its_client_is_ended(
    single, still, clock, caplog
):
    def is_ended(after=2, **differences):
        show_one_session(single, **differences)
        caplog.clear()
        clock.advance(after)
        single.unblock()
        return any("whose client froze with locks" in each for each in caplog.messages)

    still("postgres")
    clock.advance("1m")  # A slow machine does not make a call time out.
    spared = [*OTHERS, {"query": "'UPDATE orders'"}, {"backend_xid": "CAST(NULL AS integer)"}]
    spared += [{"wait_event_type": "'Lock'"}, {"query_start": TEN_SECONDS_AGO}]

    assert [each for each in spared if is_ended(**each)] == []
    assert [is_ended(after) for after in (2, 1.999, 0.001)] == [True, False, True]


def test_an_abandoned_statement_counts_while_a_session_like_it_waits_on_the_server(single):
    def counts(**differences):
        show_one_session(single, **{"wait_event_type": "'Lock'", **differences})
        return single.read(postgres_pool._STILL_WAITING.replace("$1", "10"))

    assert counts()
    assert not any(counts(**each) for each in [*OTHERS, {"xact_start": TEN_SECONDS_AGO}])
    for event, is_counted in [("SyncRep", True), ("WALWrite", True), ("ClientRead", False)]:
        assert bool(counts(wait_event_type="'other'", wait_event=f"'{event}'")) == is_counted
