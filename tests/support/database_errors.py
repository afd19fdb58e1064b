"""Ways to make real database drivers and ORMs fail against a real server.

A driver here is a function of a URL that returns an object with `execute(sql)` and `close()`.
"""

import asyncio
import threading
import uuid
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psycopg


class _Cursors:
    def __init__(self, connection):
        self._connection, self.close = connection, connection.close

    def execute(self, sql):
        with self._connection.cursor() as cursor:
            cursor.execute(sql)


def _psycopg2(url):
    import psycopg2

    connection = psycopg2.connect(url)
    connection.autocommit = True
    return _Cursors(connection)


class _Asyncpg:
    def __init__(self, url):
        import asyncpg

        self._run = (runner := asyncio.Runner()).run
        self.close = lambda: (self._connection.terminate(), runner.close())
        try:
            self._connection = self._run(asyncpg.connect(url))
        except BaseException:
            runner.close()
            raise

    def execute(self, sql):
        self._run(self._connection.execute(sql))


class _SQLAlchemy:
    def __init__(self, driver, url):
        import sqlalchemy

        url = url.replace("postgresql:", f"postgresql+{driver}:")
        options = {"isolation_level": "AUTOCOMMIT", "poolclass": sqlalchemy.NullPool}
        if driver == "asyncpg":
            from sqlalchemy.ext.asyncio import create_async_engine

            runner = asyncio.Runner()
            self._run = lambda step: runner.run(_awaited(step))
            engine = create_async_engine(url, **options)
        else:
            self._run, engine = lambda result: result, sqlalchemy.create_engine(url, **options)
        self._connection = self._run(engine.connect())

    def execute(self, sql):
        self._run(self._connection.exec_driver_sql(sql))

    def close(self):
        self._run(self._connection.invalidate())


async def _awaited(step):
    return await step


def django_connection(url):
    """Django's connection object. It needs configured settings, so use it in a child process."""
    from django.db.utils import ConnectionHandler

    parts = urlsplit(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }
    connection = ConnectionHandler({"default": database})["default"]
    connection.inc_thread_sharing()
    connection.ensure_connection()
    return _Cursors(connection)


DRIVERS = {
    "psycopg": lambda url: psycopg.connect(url, autocommit=True),
    "psycopg2": _psycopg2,
    "asyncpg": _Asyncpg,
    "SQLAlchemy on psycopg": lambda url: _SQLAlchemy("psycopg", url),
    "SQLAlchemy on psycopg2": lambda url: _SQLAlchemy("psycopg2", url),
    "SQLAlchemy on asyncpg": lambda url: _SQLAlchemy("asyncpg", url),
}


@contextmanager
def _two_sessions(connect, url):
    """The driver's session, another one, and a table that has the rows 1 and 2."""
    table = f"t{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as other, closing(connect(url)) as ours:
        other.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, n int)")
        other.execute(f"INSERT INTO {table} VALUES (1, 0), (2, 0)")
        ours.execute(f"SET application_name = {table}")
        yield ours, other, table


def deadlock(connect, url):
    with _two_sessions(connect, url) as (ours, other, table):
        ours.execute("SET deadlock_timeout = '10ms'")
        ours.execute("BEGIN")
        ours.execute(f"UPDATE {table} SET n = 1 WHERE id = 1")
        other.execute(
            f"SET deadlock_timeout = '1min'; BEGIN; UPDATE {table} SET n = 2 WHERE id = 2"
        )
        waiter = threading.Thread(target=other.execute, args=(f"UPDATE {table} SET n = 2",))
        waiter.start()
        try:
            # Whoever waits second finds the deadlock.
            ours.execute(
                "DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pid = "
                f"{other.info.backend_pid}) LOOP PERFORM pg_sleep(0.005); END LOOP; END $$"
            )
            ours.execute(f"UPDATE {table} SET n = 1 WHERE id = 2")
        finally:
            waiter.join()


def serialization_failure(connect, url):
    with _two_sessions(connect, url) as (ours, other, table):
        ours.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        ours.execute(f"SELECT * FROM {table}")
        other.execute(f"UPDATE {table} SET n = 2")
        ours.execute(f"UPDATE {table} SET n = 1")


def locked(connect, url):
    with _two_sessions(connect, url) as (ours, other, table):
        other.execute(f"BEGIN; LOCK {table}")
        ours.execute("SET lock_timeout = 1")
        ours.execute(f"SELECT * FROM {table}")


def terminated(connect, url):
    with _two_sessions(connect, url) as (ours, other, table):
        other.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
            f"WHERE application_name = '{table}'"
        )
        ours.execute("SELECT 1")


def running(*statements):
    def run(connect, url):
        with _two_sessions(connect, url) as (ours, _, table):
            for sql in statements:
                ours.execute(sql.format(table=table))

    return run
