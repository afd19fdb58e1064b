"""`checks.sql` on a connection that the application is using."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import psycopg2
import pytest
import sqlalchemy

from seawall import ConfigError, Health, checks
from tests.support.calls import eventually

QUERIES = {"SELECT 1": "UP", "SELECT 1 FROM pg_class": "UP", "SELECT 1 FROM missing": "DOWN"}


def status_of(check):
    health = Health()
    health.add("db", check, timeout="20s")
    return health.run().status


def execute(connection, statement):
    with closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchall()


@pytest.fixture
def other(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def table(other):
    name = f"orders_{os.urandom(4).hex()}"
    other.execute(f"CREATE TABLE {name} (n int)")
    yield name
    other.execute(f"DROP TABLE {name}")


@pytest.fixture(params=[psycopg, psycopg2], ids=["psycopg", "psycopg2"])
def connection(request, postgres, table):
    with closing(request.param.connect(postgres.url)) as connection:
        yield connection


@pytest.mark.parametrize(("query", "status"), QUERIES.items())
@pytest.mark.parametrize("autocommit", [False, True])
def test_an_idle_connection_stays_idle(connection, autocommit, query, status):
    connection.autocommit = autocommit

    assert status_of(checks.sql(connection, query)) == status
    assert (connection.info.transaction_status, connection.autocommit) == (0, autocommit)


@pytest.mark.parametrize(("query", "status"), QUERIES.items())
def test_a_transaction_goes_on(connection, other, table, query, status):
    execute(connection, f"INSERT INTO {table} VALUES (1)")

    assert status_of(checks.sql(connection, query)) == status
    assert execute(other, f"SELECT n FROM {table}") == []
    connection.commit()
    assert execute(other, f"SELECT n FROM {table}") == [(1,)]


def test_a_transaction_that_has_failed_is_no_outage(connection):
    with suppress(psycopg.Error, psycopg2.Error):
        execute(connection, "SELECT 1 / 0")

    assert status_of(checks.sql(connection)) == "UP"
    assert connection.info.transaction_status == psycopg.pq.TransactionStatus.INERROR


def test_no_write_is_lost_beside_a_running_check(connection, other, table):
    check, stop = checks.sql(connection, "SELECT 1 FROM pg_class"), threading.Event()

    def keep_checking():
        while not stop.is_set():
            check()

    with ThreadPoolExecutor() as pool:
        checking = pool.submit(keep_checking)
        try:
            for number in range(100):
                execute(connection, f"INSERT INTO {table} VALUES ({number})")
                (connection.rollback if number % 2 else connection.commit)()
        finally:
            stop.set()
        checking.result()

    assert execute(other, f"SELECT n FROM {table} ORDER BY n") == [(n,) for n in range(0, 100, 2)]


def test_a_connection_that_the_server_has_dropped_is_down(connection, other):
    other.execute("SELECT pg_terminate_backend(%s)", [connection.info.backend_pid])

    eventually(lambda: status_of(checks.sql(connection)) == "DOWN")


def test_what_could_leave_a_transaction_open_is_refused():
    with closing(sqlite3.connect(":memory:")) as own, pytest.raises(ConfigError, match="a SELECT"):
        checks.sql(own, "UPDATE heartbeat SET at = 1")
    engine = sqlalchemy.create_engine("sqlite://")
    with closing(engine.raw_connection()) as pooled, pytest.raises(ConfigError, match="a function"):
        checks.sql(pooled)
    engine.dispose()
