"""The pool's connections, on a bad network and on a server that waits or is full."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psycopg
import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.waits import wait
from seawall.stores.postgres_connection import PostgresConnection
from seawall.stores.postgres_options import connection_options
from seawall.stores.postgres_pool import PostgresPool
from seawall.stores.schema import Schema
from tests.support.calls import Script
from tests.support.relay import Relay
from tests.support.servers import Postgres, Standby, until
from tests.support.stores import on

NOTES = Schema("notes", [["CREATE TABLE {notes} (n BIGINT)"]])
ADD = "INSERT INTO {notes} (n) VALUES (1)"
COUNT = "SELECT count(*) FROM {notes}"
SHORT = 100 * MILLISECOND


def open_connections(store, count):
    """Leaves `count` connections idle in the pool."""
    with ThreadPoolExecutor(count) as threads:
        pids = set()
        while len(pids) < count:
            ask = "SELECT pg_backend_pid() FROM pg_sleep(0.05)"
            pids.update(rows[0][0] for rows in threads.map(store.read, [ask] * count))


def time_out_writes(store, rounds):
    def write(_):
        with pytest.raises(seawall.StoreUnavailable, match="did not answer"):
            store.execute(ADD, timeout=SHORT)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(8 * rounds)))


def waiting(server, event):
    return len(server.sql(f"SELECT 1 FROM pg_stat_activity WHERE wait_event = '{event}'"))


@pytest.fixture
def relayed(postgres, site):
    with (
        Relay(postgres.port) as relay,
        seawall.connect(relay.url(site.url), namespace=site.namespace) as store,
    ):
        store.ensure(NOTES)
        yield relay, store


@on("postgres")
@pytest.mark.parametrize("size", [1, 3])
def test_the_size_of_the_pool_is_a_setting(site, size, monkeypatch):
    monkeypatch.setenv("SEAWALL_POOL_SIZE", str(size))

    with Relay(site.server.port) as relay, seawall.connect(relay.url(site.url)) as store:
        open_connections(store, size)
        with ThreadPoolExecutor(12) as threads:
            list(threads.map(store.read, ["SELECT pg_sleep(0.005)"] * 48))

        assert relay.counts().opened == size


@pytest.mark.parametrize("size", [0, -1, 1.5, "8", True, 10**6])
def test_a_bad_pool_size_is_refused(size):
    with pytest.raises(seawall.ConfigError, match="pool_size"):
        seawall.connect("postgresql://127.0.0.1:1/none", pool_size=size)


@on("postgres", "pgbouncer")
def test_a_statement_that_timed_out_behind_a_lock_is_cancelled(site, postgres):
    with (
        seawall.connect(site.url, namespace=site.namespace, pool_size=3) as store,
        psycopg.connect(postgres.url) as locker,
    ):
        store.ensure(NOTES)
        locker.execute(store.sql_text("LOCK TABLE {notes} IN SHARE MODE"))

        time_out_writes(store, rounds=6)

        assert waiting(postgres, "relation") <= 2
        until(lambda: not waiting(postgres, "relation"))
        locker.rollback()
        store.execute(ADD)
        assert store.read(COUNT) == [(1,)]


@on("postgres", "pgbouncer")
def test_commits_that_wait_for_a_standby_keep_their_connections(site, postgres):
    with seawall.connect(site.url, namespace=site.namespace, pool_size=3) as store:
        store.ensure(NOTES)
        postgres.require_standby()
        try:
            until(lambda: time_out_writes(store, rounds=1) or waiting(postgres, "SyncRep") >= 2)
            time_out_writes(store, rounds=12)

            assert waiting(postgres, "SyncRep") == 2
            # A cancelled commit would show its row, which the standby does not have.
            assert store.read(COUNT) == [(0,)]
        finally:
            postgres.require_standby(False)
        store.execute(ADD)
        until(lambda: store.read(COUNT) == [(3,)])


def test_a_writer_times_out_however_little_time_it_has_left(postgres):
    pool = PostgresPool(connection_options(postgres.url), size=2, max_writers=1)
    for left in range(0, 20_000, 250):
        connection = pool.acquire(time.monotonic_ns() + 60 * SECOND, writes=True)
        with pytest.raises(TimeoutError):
            pool.acquire(time.monotonic_ns() + left, writes=True)
        pool.release(connection)
    pool.close()


@on("postgres")
def test_a_commit_is_not_cancelled_if_the_standby_was_only_just_required(store, postgres):
    store.ensure(NOTES)
    [connection] = store._pool._idle
    store.read(COUNT)
    connection._refresh_at, connection._has_standby = time.monotonic_ns() + 3600 * SECOND, False
    postgres.require_standby()

    try:
        with pytest.raises(seawall.StoreUnavailable):
            store.execute(ADD, timeout=5 * SHORT)
        until(lambda: connection.is_committing)
        assert (waiting(postgres, "SyncRep"), store.read(COUNT)) == (1, [(0,)])
    finally:
        postgres.require_standby(False)


@on("postgres")
def test_a_commit_that_the_standby_lacks_is_not_acknowledged(store, postgres):
    store.ensure(NOTES)
    cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    postgres.require_standby()

    with ThreadPoolExecutor(1) as threads:
        try:
            write = threads.submit(store.execute, ADD, timeout=60 * SECOND)
            until(lambda: postgres.sql(cancel))
        finally:
            postgres.require_standby(False)

    with pytest.raises(seawall.StoreUnavailable, match="did not reach the synchronous standby"):
        write.result()


@on("postgres")
def test_dead_idle_connections_cost_one_failure_in_all(relayed):
    relay, store = relayed
    open_connections(store, 8)
    relay.strand()

    with pytest.raises(seawall.StoreUnavailable):
        store.execute(ADD, timeout=SHORT)

    for _ in range(10):
        store.execute(ADD)
    until(lambda: relay.counts().open <= 2)


@on("postgres")
def test_a_connection_that_died_in_a_long_idle_time_costs_no_failure(relayed, monkeypatch):
    relay, store = relayed
    relay.strand()
    monkeypatch.setattr("seawall.stores.postgres_pool._MAX_UNTESTED_IDLE", 0)

    store.execute(ADD)

    assert store.read(COUNT) == [(1,)]


@on("postgres")
def test_a_pool_whose_busy_connections_all_stopped_answering_recovers(relayed):
    relay, store = relayed
    open_connections(store, 8)
    relay.strand()
    time_out_writes(store, rounds=1)

    store.execute(ADD, timeout=30 * SECOND)


@on("postgres")
def test_queued_coroutines_wait_one_timeout_for_an_unresponsive_server(relayed):
    relay, store = relayed
    relay.black_hole()

    async def main():
        write = partial(store.execute, ADD, timeout=SECOND // 2)
        calls = [wait(store.steps(write)) for _ in range(400)]
        return await asyncio.gather(*calls, return_exceptions=True)

    started = time.monotonic()
    outcomes = asyncio.run(main())

    assert {type(each) for each in outcomes} == {seawall.StoreUnavailable}
    # A timeout for each turn of the eight threads would take 25 seconds.
    assert time.monotonic() - started < 10


@on("postgres")
def test_a_long_queue_that_moves_fails_nobody(store):
    async def main():
        read = partial(store.read, "SELECT pg_sleep(0.1)", timeout=SECOND)
        await asyncio.gather(*[wait(store.steps(read)) for _ in range(8 * 13)])

    open_connections(store, 8)
    asyncio.run(main())


@on("postgres")
def test_closing_does_not_wait_for_a_call_to_an_unresponsive_server(relayed):
    relay, store = relayed
    relay.black_hole()
    sent = relay.counts().sent

    with ThreadPoolExecutor(1) as threads:
        read = threads.submit(store.read, COUNT, timeout=60 * SECOND)
        until(lambda: relay.counts().sent > sent)
        store.close()
        relay.heal()

    assert read.result() == [(0,)]
    until(lambda: relay.counts().open == 0)


def test_at_the_connection_limit_callers_and_leases_share_what_is_open(role):
    role.let_create()
    role.limit_connections(3)

    with seawall.connect(role.url) as store, ExitStack() as application:
        store.ensure(NOTES)
        with suppress(psycopg.OperationalError):
            while True:
                application.enter_context(psycopg.connect(role.url))

        with ThreadPoolExecutor(8) as threads, store.dedicated() as dedicated:
            list(threads.map(lambda each: each.execute(ADD), [store, store, dedicated] * 10))
        with seawall.LeaderElection("e", store).lead(timeout=30) as term:
            assert term.active

        assert store.read(COUNT) == [(30,)]


@pytest.mark.parametrize("first", ["store", "dedicated", "listener"])
def test_one_connection_serves_the_whole_process_whoever_opened_it(role, first):
    role.let_create()
    sessions = f"SELECT 1 FROM pg_stat_activity WHERE usename = '{role.name}'"

    def adds(store):
        with suppress(seawall.StoreUnavailable):
            return store.execute(ADD) == []

    with seawall.connect(role.url) as store, store.dedicated() as dedicated, ExitStack() as stack:
        store.ensure(NOTES)
        store.close()
        until(lambda: not role.server.sql(sessions))
        role.limit_connections(1)
        if first == "listener":
            stack.callback(store.listen(print))
            until(lambda: role.server.sql(f"{sessions} AND query ~ 'LISTEN|SHOW'"))
            until(lambda: adds(dedicated), 20)
        else:
            (store if first == "store" else dedicated).execute(ADD)

        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(adds, [store, store, dedicated] * 10))


def test_a_lease_that_must_borrow_goes_ahead_of_other_work(role):
    role.limit_connections(1)

    with seawall.connect(role.url) as store, store.dedicated() as dedicated:
        store.read("SELECT 1")
        with ThreadPoolExecutor(40) as threads:
            busy = [threads.submit(store.read, "SELECT pg_sleep(0.02)") for _ in range(40)]
            dedicated.read("SELECT 1")
            before = sum(each.done() for each in busy)
            dedicated.read("SELECT 1")
            assert sum(each.done() for each in busy) < min(before + 10, 40)


def test_a_url_with_several_hosts_finds_the_primary_and_follows_a_failover():
    with Postgres(fsync="off") as primary, Standby(primary, synchronous=True) as standby:
        hosts = f":{standby.port},127.0.0.1:{primary.port}/"
        with seawall.connect(primary.url.replace(f":{primary.port}/", hosts)) as store:
            store.ensure(NOTES)
            store.execute(ADD)
            with seawall.connect(standby.url) as reader, pytest.raises(match="read-only"):
                reader.ping()

            primary.kill()
            with pytest.raises(seawall.StoreUnavailable):
                store.execute(ADD)
            standby.promote()

            store.execute(ADD)
            assert store.read(COUNT) == [(2,)]


@pytest.fixture
def single(site):
    """A store with one connection, so that a connection which the pool loses stops it."""
    with seawall.connect(site.url, namespace=site.namespace, pool_size=1) as store:
        store.ensure(NOTES)
        yield store


@contextmanager
def locked(site, store):
    with psycopg.connect(site.url) as locker:
        locker.execute(store.sql_text("LOCK TABLE {notes}"))
        yield


@on("postgres")
def test_an_interrupt_during_the_test_of_a_connection_reaches_the_caller(single, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("seawall.stores.postgres_pool._MAX_UNTESTED_IDLE", 0)
    monkeypatch.setattr(PostgresConnection, "exchange", interrupt)

    with pytest.raises(KeyboardInterrupt):
        single.execute(ADD)

    single.execute(ADD)
    assert single.read(COUNT) == [(1,)]


@on("postgres")
def test_the_pool_recovers_from_a_time_when_no_thread_could_start(site, single, monkeypatch):
    monkeypatch.setattr("seawall.stores.postgres_pool.start_thread", Script(RuntimeError()))
    with locked(site, single), pytest.raises(seawall.StoreUnavailable, match="did not answer"):
        single.read(COUNT, timeout=SHORT)
    with pytest.raises((RuntimeError, seawall.StoreUnavailable)):
        single.execute(ADD)
    monkeypatch.undo()

    single.execute(ADD)

    assert single.read(COUNT) == [(1,)]


@on("postgres")
def test_a_late_reply_costs_the_connection_only_in_a_transaction(site, single, monkeypatch):
    monkeypatch.setattr("seawall.stores.postgres_pool._CANCEL_AFTER", 60 * SECOND)
    monkeypatch.setattr("seawall.stores.postgres_pool._MIN_TEST_TIMEOUT", 60 * SECOND)
    session = single.read("SELECT pg_backend_pid()")

    with locked(site, single), pytest.raises(seawall.StoreUnavailable, match="did not answer"):
        single.read(COUNT, timeout=SHORT)
    assert single.read("SELECT pg_backend_pid()") == session

    with locked(site, single), pytest.raises(seawall.StoreUnavailable, match="did not answer"):
        single.transaction(lambda execute: execute(ADD, {}), timeout=SHORT)
    assert single.read(COUNT) == [(0,)]
    assert single.read("SELECT pg_backend_pid()") != session
