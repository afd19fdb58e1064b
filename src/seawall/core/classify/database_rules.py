"""Rules for the errors of psycopg 2 and 3, asyncpg, sqlite3, redis-py, SQLAlchemy and Django.

`resolve.py` looks up `RULES` when a policy or a worker asks what an error means.

No rule here sets `no_effect`. A function may charge a card and then fail to connect to its
database, so a database error never proves that the function did nothing.

See `classification.py` for *rule*.
"""

import re
from typing import Any

from seawall.core.classify.classification import (
    CONNECTION_LOST,
    CONTROL_FLOW,
    DEFINITE,
    NEITHER,
    READ_TIMED_OUT,
    THROTTLED,
    TIMED_OUT,
    TRANSIENT,
    Classification,
    Rules,
    Wrapper,
    cause,
    wraps,
)

_NOT_CONNECTED = Classification(transient=True, network=True, connecting=True)
_POOL_TIMED_OUT = Classification(transient=True, timeout=True)

# PostgreSQL's error codes, and their classes of two characters.
_SQLSTATES = {
    "08": CONNECTION_LOST,
    "22": DEFINITE,  # A value does not fit.
    "23": DEFINITE,  # A constraint is violated.
    "25006": TRANSIENT,  # The server is read-only, as during a failover.
    "25P03": CONNECTION_LOST,  # idle_in_transaction_session_timeout
    "25P04": CONNECTION_LOST,  # transaction_timeout
    "28": DEFINITE,  # The login is refused.
    "3D000": DEFINITE,  # There is no such database.
    "40": TRANSIENT,  # A deadlock or a serialization failure.
    "40002": DEFINITE,  # A constraint is violated at commit.
    "42501": DEFINITE,  # The role lacks a privilege.
    "42601": DEFINITE,  # A syntax error.
    "53": THROTTLED,  # Out of connections, memory or disk.
    "55P03": TRANSIENT,  # A lock is not available.
    "57014": TIMED_OUT,  # statement_timeout
    "57P01": CONNECTION_LOST,  # The server is shutting down.
    "57P02": CONNECTION_LOST,  # It has crashed.
    "57P03": _NOT_CONNECTED,  # It is starting.
    "57P05": CONNECTION_LOST,  # idle_session_timeout
    "P0001": DEFINITE,  # A trigger or a function has raised an error.
}
# libpq gives no code for an error while it connects.
_LOGIN_REFUSED = (
    r"authentication failed|no password supplied|no pg_hba\.conf entry"
    r'|(role|database) ".*" does not exist|permission denied for database'
)
_CLOSED = r"connection (is|already|has been) closed|closed the connection|SSL SYSCALL"
_SQLITE_LOCKED = ("database is locked", "database table is locked", "database schema is locked")
_REDIS_BUSY = ("BUSY ", "MISCONF", "NOREPLICAS", "UNBLOCKED")
# From psycopg, asyncpg, Django and SQLAlchemy.
_FAILED_TRANSACTION = (
    "InFailedSqlTransaction",
    "InFailedSQLTransactionError",
    "TransactionManagementError",
    "PendingRollbackError",
)


def is_in_failed_transaction(error: BaseException) -> bool:
    """Whether a statement was refused because an earlier one had broken its transaction."""
    name, cause_name = type(error).__name__, type(error.__cause__).__name__
    return name in _FAILED_TRANSACTION or cause_name in _FAILED_TRANSACTION


def _postgres_error(error: Any) -> Classification:
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    if code:
        return _SQLSTATES.get(code) or _SQLSTATES.get(code[:2], NEITHER)
    return CONNECTION_LOST if re.search(_CLOSED, str(error)) else NEITHER


def _postgres_operational_error(error: Any) -> Classification:
    if getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return _postgres_error(error)
    text = str(error)
    if re.search(_LOGIN_REFUSED, text):
        return DEFINITE
    if re.match(r"connection (failed|to server|timeout)|failed to resolve|could not tr", text):
        return _NOT_CONNECTED._replace(timeout="timeout expired" in text)
    return CONNECTION_LOST


def _sqlalchemy_error(error: Any) -> Classification | Wrapper:
    lost = getattr(error, "connection_invalidated", False)
    return CONNECTION_LOST if lost else Wrapper(error.orig, NEITHER)


def _redis_connection_error(error: Any) -> Classification:
    return _NOT_CONNECTED if " connecting to " in str(error) else CONNECTION_LOST


RULES: Rules = {
    "psycopg.Error": _postgres_error,
    "psycopg.OperationalError": _postgres_operational_error,
    "psycopg.IntegrityError": DEFINITE,
    "psycopg.Rollback": CONTROL_FLOW,
    "psycopg_pool.PoolClosed": NEITHER,
    "psycopg_pool.PoolTimeout": _POOL_TIMED_OUT,
    "psycopg_pool.TooManyRequests": THROTTLED,
    "psycopg2.Error": _postgres_error,
    "psycopg2.OperationalError": _postgres_operational_error,
    "psycopg2.IntegrityError": DEFINITE,
    "psycopg2.PoolError": lambda error: THROTTLED if "exhausted" in str(error) else NEITHER,
    "asyncpg.PostgresError": _postgres_error,
    "asyncpg.InterfaceError": _postgres_error,
    "asyncpg.TargetServerAttributeNotMatched": _NOT_CONNECTED,
    "sqlite3.Error": lambda error: TRANSIENT if str(error).startswith(_SQLITE_LOCKED) else NEITHER,
    "sqlite3.IntegrityError": DEFINITE,
    "sqlalchemy.StatementError": _sqlalchemy_error,
    "sqlalchemy.IntegrityError": DEFINITE,
    "sqlalchemy.NoResultFound": DEFINITE,
    "sqlalchemy.DisconnectionError": CONNECTION_LOST,
    "sqlalchemy.TimeoutError": _POOL_TIMED_OUT,
    "django.Error": wraps(cause),
    "django.IntegrityError": DEFINITE,
    "django.ObjectDoesNotExist": DEFINITE,
    "redis.ConnectionError": _redis_connection_error,
    "redis.TimeoutError": READ_TIMED_OUT,
    "redis.InvalidResponse": CONNECTION_LOST,
    "redis.AuthenticationError": DEFINITE,
    "redis.AuthorizationError": DEFINITE,
    "redis.BusyLoadingError": TRANSIENT,
    "redis.MaxConnectionsError": THROTTLED,
    "redis.ResponseError": lambda error: (
        TRANSIENT if str(error).startswith(_REDIS_BUSY) else DEFINITE
    ),
    "redis.AskError": TRANSIENT,
    "redis.ClusterError": TRANSIENT,
    "redis.OutOfMemoryError": THROTTLED,
    "redis.ReadOnlyError": TRANSIENT,
    "redis.RedisClusterUnreachableError": _NOT_CONNECTED,
    "redis.SlotNotCoveredError": TRANSIENT,
    "redis.TryAgainError": TRANSIENT,
    "redis.WatchError": TRANSIENT,
}
