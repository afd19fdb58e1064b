"""Statements in a transaction of the caller's: they wait as its own do, and hold up nobody."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest
import sqlalchemy

import seawall
from seawall.core.audit import Actor, NewEntry
from seawall.core.waits import block
from seawall.stores import audit_sql
from seawall.stores.caller_transaction import batch_in_transaction, commits_later
from seawall.testing import isolated_store
from seawall.work.storage.schema import JOBS
from tests.support.servers import until
from tests.support.stores import on


def task_of(store):
    return seawall.Queue("q", store).task(name="t")(lambda: None)


@on("sqlite")
@pytest.mark.parametrize("tables", ["missing", "unknown to this process", "known"])
@pytest.mark.parametrize("options", [{}, {"key": "k"}])
@pytest.mark.parametrize("begun", [True, False])
def test_sqlite_waits_for_another_writer(site, store, tables, options, begun):
    task = task_of(store)
    if tables != "missing":
        (store if tables == "known" else site.connect()).ensure(JOBS)

    with (
        closing(sqlite3.connect(store.path, timeout=60)) as conn,
        closing(sqlite3.connect(store.path, check_same_thread=False)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        other.execute("CREATE TABLE users (name TEXT)")
        commit = threading.Timer(0.05, other.commit)
        commit.start()
        if begun:
            conn.execute("BEGIN")
        task.options(conn=conn, **options).enqueue()
        conn.commit()
        commit.join()

    assert task.queue.stats().ready == 1


@on("postgres")
def test_a_pipeline_is_refused_and_its_transaction_goes_on(site, store):
    task = task_of(store)

    with psycopg.connect(site.url) as conn:
        with conn.pipeline(), pytest.raises(seawall.ConfigError, match="pipeline"):
            task.options(conn=conn).enqueue()
        task.options(conn=conn).enqueue()

    assert task.queue.stats().ready == 1


@on("postgres", "pgbouncer")
@pytest.mark.parametrize("isolation", ["READ_COMMITTED", "REPEATABLE_READ", "SERIALIZABLE"])
def test_an_open_transaction_with_a_term_does_not_hold_up_renewals(site, store, isolation):
    task, election = task_of(store), seawall.LeaderElection("e", store, lease="1h")
    renew = "UPDATE {leases} SET expires_at = expires_at + 1 RETURNING 1"
    task.queue.stats()

    with election.lead() as term, psycopg.connect(site.url, prepare_threshold=None) as conn:
        conn.isolation_level = psycopg.IsolationLevel[isolation]
        conn.execute("SELECT 1")
        assert store.execute(renew)
        task.options(term=term, conn=conn).enqueue()
        assert store.execute(renew)

    assert task.queue.stats().ready == 1


@on("postgres", "pgbouncer")
@pytest.mark.parametrize("isolation", ["READ_COMMITTED", "REPEATABLE_READ"])
def test_it_does_not_hold_up_a_successor_and_cannot_commit_after_one(site, store, isolation):
    task, election = task_of(store), seawall.LeaderElection("e", store)

    with psycopg.connect(site.url, prepare_threshold=None) as conn:
        conn.isolation_level = psycopg.IsolationLevel[isolation]
        with election.lead() as term:
            task.options(term=term, conn=conn).enqueue()
        with election.lead(timeout=30), pytest.raises(psycopg.Error, match=r"successor|serialize"):
            conn.commit()

    assert task.queue.stats().ready == 0
    assert store.read("SELECT count(*) FROM {term_checks}") == [(0,)]


@on("postgres")
def test_a_transaction_longer_than_the_lease_keeps_the_leader(site, store):
    task, election = task_of(store), seawall.LeaderElection("e", store, lease="2s")
    expiry = "SELECT expires_at FROM {leases}"

    with election.lead() as term, psycopg.connect(site.url) as conn:
        task.options(term=term, conn=conn).enqueue()
        [(first,)] = store.read(expiry)
        until(lambda: store.read("SELECT {now}")[0][0] > first)
        assert term.active

    assert task.queue.stats().ready == 1


@on("postgres")
@pytest.mark.parametrize("isolation", ["REPEATABLE_READ", "SERIALIZABLE"])
def test_audit_entries_do_not_make_unrelated_transactions_conflict(
    site, store, isolation, monkeypatch
):
    monkeypatch.setattr(audit_sql, "MAX_PER_GROUP", 1)
    entry = NewEntry(Actor.checked("bank", None), "signal", "run", "order", "17")

    def record(conn):
        statements = audit_sql.record(entry).statements
        block(batch_in_transaction(store, conn, [audit_sql.SCHEMA], statements))

    with psycopg.connect(site.url) as first, psycopg.connect(site.url) as second:
        first.isolation_level = second.isolation_level = psycopg.IsolationLevel[isolation]
        for _ in range(5):
            second.execute("SELECT 1")
            record(first)
            first.commit()
            record(second)
            second.commit()

    assert store.read("SELECT count(*) FROM {audit}") == [(2,)]


@on("sqlite")
def test_a_caller_cannot_commit_half_of_the_statements(store):
    store.ensure(JOBS)
    insert = "INSERT INTO {queues} (name) VALUES ('twice')", {}

    with closing(sqlite3.connect(store.path)) as conn:
        conn.execute("BEGIN")
        with pytest.raises((sqlite3.IntegrityError, seawall.StoreUnavailable)):
            block(batch_in_transaction(store, conn, [], [insert, insert]))
        conn.commit()

    assert store.read("SELECT 1 FROM {queues} WHERE name = 'twice'") == []


@on("sqlite")
def test_an_error_that_ends_the_whole_transaction_reaches_the_caller(store):
    store.ensure(JOBS)
    insert = "INSERT OR ROLLBACK INTO {queues} (name) VALUES ('twice')", {}

    with closing(sqlite3.connect(store.path)) as conn, pytest.raises(sqlite3.IntegrityError):
        block(batch_in_transaction(store, conn, [], [insert, insert]))


@on("sqlite")
def test_the_callers_transaction_is_left_with_no_savepoint_and_no_row_is_lost(store):
    store.ensure(JOBS)

    with closing(sqlite3.connect(store.path)) as conn:
        conn.execute("BEGIN")
        task_of(store).options(conn=conn).enqueue()
        with pytest.raises(sqlite3.OperationalError, match="no such savepoint"):
            conn.execute("RELEASE seawall")
        conn.commit()

    assert store.read("SELECT feature FROM {versions}") == [(JOBS.feature,)]


@on("sqlite")
@pytest.mark.parametrize(
    ("isolation", "begun", "is_later"),
    [("", False, True), (None, False, False), (None, True, True)],
)
def test_a_write_waits_for_a_commit_unless_sqlite_is_in_autocommit_mode(
    store, isolation, begun, is_later
):
    with closing(sqlite3.connect(store.path, isolation_level=isolation)) as conn:
        conn.execute("BEGIN" if begun else "SELECT 1")

        assert block(commits_later(store, conn)) is is_later
        with isolated_store():
            assert block(commits_later(store, conn)) is False


@on("postgres")
def test_the_database_of_a_connection_is_checked_without_the_stores_help_after_once(
    site, store, monkeypatch
):
    store.ensure(JOBS)
    flags = "SELECT :flag + 1, :share, :none", {"flag": True, "share": 0.5, "none": None}

    with psycopg.connect(site.url) as conn:
        for _ in range(7):
            assert block(batch_in_transaction(store, conn, [JOBS], [flags])) == [[(2, 0.5, None)]]
            monkeypatch.setattr(store, "call", None)

        # There may be a pooler.
        assert conn.execute("SELECT count(*) FROM pg_prepared_statements").fetchone() == (0,)


@on("postgres")
def test_an_async_connection_of_psycopg_gets_no_prepared_statement_and_no_pipeline(site, store):
    task = task_of(store)

    async def main():
        async with await psycopg.AsyncConnection.connect(site.url, prepare_threshold=0) as conn:
            async with conn.pipeline():
                with pytest.raises(seawall.ConfigError, match="pipeline"):
                    await task.options(conn=conn).enqueue_async()
            await task.options(conn=conn).enqueue_async()
            count = "SELECT count(*) FROM pg_prepared_statements"
            return await (await conn.execute(count, prepare=False)).fetchone()

    assert asyncio.run(main()) == (0,)


@on("sqlite")
@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        ({"name": "postgresql", "driver": "pg8000"}, "uses pg8000, but must use psycopg or"),
        ({"paramstyle": "named"}, "has the paramstyle 'named'"),
    ],
)
def test_a_driver_that_seawall_cannot_use_is_named(store, dialect, message):
    engine = sqlalchemy.create_engine(store.description, poolclass=sqlalchemy.NullPool)

    with engine.connect() as conn:
        vars(engine.dialect).update(dialect)
        with pytest.raises(seawall.ConfigError, match=message):
            task_of(store).options(conn=conn)
