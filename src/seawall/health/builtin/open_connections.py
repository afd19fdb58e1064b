"""Runs the query of the health check `checks.sql` on a connection that the application also uses.

`databases.py` calls `check_of` if the user passes an open connection. The function that it returns
raises if the database does not answer.

Most drivers begin a transaction with the first statement. If the check left it open, the
application's later writes would not be committed. If the check rolled it back in a second call,
that could undo a write that the application made in between. So each supported driver has its own
safe method, and other drivers raise `ConfigError`.
"""

import re
import select
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from math import ceil
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.introspection import class_names
from seawall.health.builtin import time_left
from seawall.health.results import CheckFailed

DEFAULT_QUERY = "SELECT 1"
_SAVEPOINT = "SAVEPOINT seawall_check"


def run_query(connection: Any, query: str) -> None:
    """Run `query` on a DB-API connection."""
    cursor = connection.cursor()
    if not hasattr(cursor, "fetchone") or hasattr(cursor, "__aenter__"):
        raise ConfigError("checks.sql needs a blocking driver; add an async function instead")
    with closing(cursor):
        cursor.execute(query)
        if cursor.description is not None:
            cursor.fetchone()


def check_of(connection: Any, query: str) -> Callable[[], None]:
    """Return a check that leaves `connection` as it finds it, or raise `ConfigError`."""
    classes = class_names(type(connection))
    if "psycopg.Connection" in classes:
        return partial(_check_psycopg, connection, query)
    if "psycopg2.connection" in classes:
        return partial(_check_psycopg2, connection, query)
    if "django.BaseDatabaseWrapper" in classes:
        # Django gives each thread its own connection.
        return lambda: run_query(sys.modules["django.db"].connections[connection.alias], query)
    if "sqlite3.Connection" in classes:
        # sqlite3 begins no transaction for a statement that only reads.
        if not re.match(r"\s*(SELECT|PRAGMA|VALUES)\b", query, re.IGNORECASE):
            raise ConfigError("with an open connection, checks.sql takes a SELECT or a PRAGMA")
    elif "django.ConnectionProxy" not in classes and not _is_autocommit(connection):
        raise ConfigError(
            f"checks.sql cannot share an open {type(connection).__qualname__} without disturbing "
            "its transactions. Pass a function that opens a connection of a blocking driver."
        )
    return partial(run_query, connection, query)


def _is_autocommit(connection: Any) -> bool:
    # The MySQL drivers have a method where others have an attribute.
    read = getattr(connection, "get_autocommit", lambda: getattr(connection, "autocommit", False))
    return read() is True


def _check_psycopg(connection: Any, query: str) -> None:
    """Use libpq directly, under the lock that psycopg takes for each of its own operations."""
    libpq, pq = connection.pgconn, sys.modules["psycopg"].pq
    with connection.lock:
        if connection.closed:
            raise CheckFailed("the connection is closed")
        status = libpq.transaction_status
        if libpq.pipeline_status or status == pq.TransactionStatus.ACTIVE:
            return  # A pipeline or a COPY is under way, and no statement can be put between.
        if query == DEFAULT_QUERY or status == pq.TransactionStatus.INERROR:
            # The server answers an empty statement in any state, and takes no snapshot for it.
            statements = [""]
        elif status == pq.TransactionStatus.IDLE:
            statements = ["BEGIN", query, "ROLLBACK"]
        else:
            statements = [_SAVEPOINT, query, f"ROLLBACK TO {_SAVEPOINT}; RELEASE {_SAVEPOINT}"]
        encoding = connection.info.encoding
        results = [libpq.exec_(each) for each in [text.encode(encoding) for text in statements]]
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise sys.modules["psycopg"].errors.error_from_result(result, encoding)


def _check_psycopg2(connection: Any, query: str) -> None:
    """psycopg2 has no lock to hold, so the query runs on a second connection like this one."""
    if connection.closed or _is_closed_by_peer(connection.fileno()):
        raise CheckFailed("the connection is closed")
    info = connection.info
    extra = {"password": info.password, "connect_timeout": ceil(time_left())}
    with closing(sys.modules["psycopg2"].connect(**info.dsn_parameters | extra)) as second:
        run_query(second, query)


def _is_closed_by_peer(descriptor: int) -> bool:
    """Whether the peer has closed a socket. Only Linux can tell without reading from it."""
    if not hasattr(select, "POLLRDHUP"):
        return False
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    return bool(poller.poll(0))
