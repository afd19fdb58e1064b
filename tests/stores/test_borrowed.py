"""A store that runs on somebody else's connection, inside that connection's transaction."""

import sqlite3
from contextlib import closing, nullcontext

import psycopg
import pytest

import seawall
from seawall.stores.borrowed import BorrowedStore
from seawall.stores.schema import Schema
from tests.support.calls import Script

NOTES = Schema("notes", [["CREATE TABLE {notes} (n BIGINT UNIQUE)"]])
ADD = "INSERT INTO {notes} (n) VALUES (:n) RETURNING n"


@pytest.fixture
def conn(sql_site):
    if sql_site.kind == "sqlite":
        conn = sqlite3.connect(":memory:", isolation_level=None)
        conn.execute("BEGIN")
    else:
        conn = psycopg.connect(sql_site.url)
    with closing(conn):
        yield conn


@pytest.fixture
def store(sql_site, conn):
    engine = "sqlite" if sql_site.kind == "sqlite" else "postgresql"
    return BorrowedStore(engine, "of the test", sql_site.namespace, lambda _: nullcontext(conn))


def test_its_work_is_part_of_the_owners_transaction(store, conn):
    assert not store.has(NOTES)
    store.ensure(NOTES)
    store.ping()
    assert store.dedicated().execute(ADD, {"n": 1}) == [(1,)]
    assert store.ignores_conn
    with pytest.raises(conn.Error, match="savepoint"):
        conn.execute("RELEASE seawall")

    conn.rollback()

    with pytest.raises(
        seawall.StoreUnavailable, match=r"of the test is unavailable: .*notes[^\n]*$"
    ):
        store.execute(ADD, {"n": 1})
    store.ensure(NOTES)
    assert store.read("SELECT n FROM {notes}") == []


def test_an_error_undoes_only_its_own_statements(store):
    def fail(execute):
        execute(ADD, {"n": 3})
        raise KeyError

    store.ensure(NOTES)
    store.execute(ADD, {"n": 1})

    with pytest.raises(seawall.StoreUnavailable, match=r"(?i)unique"):
        store.batch([(ADD, {"n": 2}), (ADD, {"n": 1})])
    with pytest.raises(KeyError):
        store.transaction(fail)

    assert store.read("SELECT n FROM {notes}") == [(1,)]


@pytest.mark.parametrize("sql_site", ["postgres"], indirect=True)
def test_its_own_deferred_checks_run_at_the_end_of_each_write_and_the_owners_do_not(store, conn):
    deferred = "(n BIGINT UNIQUE DEFERRABLE INITIALLY DEFERRED)"
    conn.execute(f"CREATE TABLE own {deferred}; INSERT INTO own VALUES (1), (1)")
    store.ensure(Schema("notes", [[f"CREATE TABLE {{notes}} {deferred}"]]))
    one = ADD, {"n": 1}

    store.batch([one, one, ("DELETE FROM {notes}", {})])
    with pytest.raises(seawall.StoreUnavailable, match=r"unique.*notes"):
        store.batch([one, one])


def test_a_connection_that_is_not_free_in_time_is_an_outage():
    store = BorrowedStore("sqlite", "of the test", "default", Script(TimeoutError()))

    with pytest.raises(seawall.StoreUnavailable, match="did not answer within 10s"):
        store.ping()
