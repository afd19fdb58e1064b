"""Adapters for the application's own database connection, which it passes as `conn=`.

With `task.options(conn=session).enqueue()`, a job is stored in the application's transaction. The
connection may come from SQLAlchemy, Django, psycopg, psycopg2, asyncpg or sqlite3. `adapt` gives
them all one interface.

An adapter knows how its library runs a statement, and on which thread. What to run is decided in
`caller_transaction.py`. No library is imported here unless the caller's object comes from it.

*Work* is a generator that yields `Query` objects and gets their rows back. The same generator
therefore runs on a blocking connection and on an async one (`Steps`, in `core/waits.py`).
"""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from seawall.core.errors import ConfigError
from seawall.core.waits import Steps, block, wait
from seawall.stores.base import Store
from seawall.stores.dialect import Rows

T = TypeVar("T")

KINDS = (
    "a SQLAlchemy session or connection, Django's connection, or a connection of psycopg, "
    "psycopg2, asyncpg or sqlite3"
)
# A driver would guess other types than seawall's own connections send, or none at all.
_POSTGRES_TYPES = {int: "BIGINT", bool: "BIGINT", float: "DOUBLE PRECISION"}
_PARAMETER = re.compile(r"""'[^']*'|"[^"]*"|[$?](\d+)""")
# The paramstyles of PEP 249, and SQLAlchemy's name for that of asyncpg.
_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric_dollar": "${}"}


class Query(NamedTuple):
    """A step of the work on a connection: one statement, in the engine's own SQL."""

    adapter: "Adapter"
    text: str
    values: Sequence[Any] = ()

    def block(self) -> Rows:
        return _rows(self.adapter.execute(*self._bound()))

    async def wait(self) -> Rows:
        return _rows(await self.adapter.execute(*self._bound()))

    def _bound(self) -> tuple[str, list[Any]]:
        adapter, values = self.adapter, self.values
        text, order = _rewrite(
            self.text, adapter.paramstyle, adapter.engine, tuple(map(type, values))
        )
        return text, [int(values[n]) if type(values[n]) is bool else values[n] for n in order]


#: Work on a connection. It yields only `Query` steps.
Work = Callable[["Adapter"], Steps[T]]


class Adapter:
    """The caller's connection. `engine` is `None` if it is only known once work runs on it."""

    engine: str | None
    paramstyle: str
    #: Whether work may call `Query.block` on the adapter that it is given.
    runs_blocking_code = True
    #: Whether `after_commit` works.
    reports_commits = False

    def __init__(self, conn: Any) -> None:
        self.conn = conn

    def execute(self, text: str, values: list[Any]) -> Any:
        """Run a statement and return its rows, or an awaitable of them. This is PEP 249's way."""
        with closing(self._cursor()) as cursor:
            cursor.execute(text, values)
            return cursor.fetchall() if cursor.description else []

    def _cursor(self) -> Any:
        """Return a cursor whose rows are tuples, whatever the connection's own setting."""
        return self.conn.cursor()

    @property
    def driver_connection(self) -> Any:
        """The connection of the database driver, below any ORM."""
        return self.conn

    @property
    def in_transaction(self) -> bool:
        """Whether the database has a transaction open on this connection."""
        conn = self.driver_connection
        if self.engine == "sqlite":
            return bool(conn.in_transaction)
        if hasattr(conn, "is_in_transaction"):
            return bool(conn.is_in_transaction())
        return bool(conn.info.transaction_status)

    @property
    def begins_transactions(self) -> bool:
        """On SQLite: whether the driver would begin a transaction before the caller's write."""
        conn = self.driver_connection
        return conn.isolation_level is not None and getattr(conn, "autocommit", None) is not True

    def run(self, work: Work[T]) -> T:
        """Do `work` for a caller that is not a coroutine."""
        return block(work(self))

    async def run_async(self, work: Work[T], store: Store) -> T:
        """Do `work` for a coroutine."""
        result: T = await store.call(lambda: self.run(work)).wait()
        return result

    def run_nested(self, inner: "Adapter", steps: Callable[[Any], Steps[T]]) -> T:
        """Finish `steps(conn)` from blocking code, within work that was given `inner`."""
        return block(steps(inner.conn))

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` if the open transaction commits. Most libraries cannot, and never do."""


class _AsyncAdapter(Adapter):
    """The base for connections that only a coroutine can use."""

    runs_blocking_code = False

    def run(self, work: Work[T]) -> T:
        raise ConfigError(
            f"conn is an asynchronous {type(self.conn).__name__}: use the method that ends in "
            "_async"
        )

    async def run_async(self, work: Work[T], store: Store) -> T:
        return await wait(work(self))


class _OnCallersThread(Adapter):
    """A connection that no other thread may use, so that even a coroutine uses it directly."""

    async def run_async(self, work: Work[T], store: Store) -> T:
        return self.run(work)


class _Sqlite3(_OnCallersThread):
    """A `sqlite3.Connection`."""

    engine, paramstyle = "sqlite", "qmark"

    def _cursor(self) -> Any:
        cursor = self.conn.cursor()
        cursor.row_factory = None
        return cursor


class _Psycopg(Adapter):
    """A blocking connection of psycopg 3."""

    engine, paramstyle = "postgresql", "numeric_dollar"

    def execute(self, text: str, values: list[Any]) -> Any:
        import psycopg

        _reject_pipeline(self.conn)
        with psycopg.RawCursor(self.conn, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.execute(text.encode(), values, prepare=False)  # There may be a pooler.
            return cursor.fetchall() if cursor.description else []


class _AsyncPsycopg(_AsyncAdapter):
    """An `AsyncConnection` of psycopg 3."""

    engine, paramstyle = "postgresql", "numeric_dollar"

    async def execute(self, text: str, values: list[Any]) -> Any:
        import psycopg

        _reject_pipeline(self.conn)
        async with psycopg.AsyncRawCursor(self.conn, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(text.encode(), values, prepare=False)
            return await cursor.fetchall() if cursor.description else []


class _Psycopg2(Adapter):
    """A connection of psycopg2."""

    engine, paramstyle = "postgresql", "format"

    def _cursor(self) -> Any:
        return self.conn.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor)


class _Asyncpg(_AsyncAdapter):
    """A connection of asyncpg."""

    engine, paramstyle = "postgresql", "numeric_dollar"

    def execute(self, text: str, values: list[Any]) -> Any:
        return self.conn.fetch(text, *values)


class _Django(Adapter):
    """Uses Django's cursor, so errors are Django's and its query log has the statements."""

    paramstyle = "format"
    reports_commits = True

    def __init__(self, conn: Any) -> None:
        super().__init__(conn)
        self.engine = conn.vendor

    @property
    def driver_connection(self) -> Any:
        return self.conn.connection

    def after_commit(self, callback: Callable[[], object]) -> None:
        # Django rejects the hook under manual transaction management.
        if self.conn.in_atomic_block or self.conn.get_autocommit():
            self.conn.on_commit(callback)

    async def run_async(self, work: Work[T], store: Store) -> T:
        from asgiref.sync import sync_to_async
        from django.db import connections

        # A coroutine's queries run on another thread, which has its own connection.
        alias = self.conn.alias
        return await sync_to_async(lambda: _Django(connections[alias]).run(work))()


class _SqlAlchemyConnection(_OnCallersThread):
    """Goes through SQLAlchemy, which then begins its transaction and wraps the errors."""

    def __init__(self, conn: Any) -> None:
        super().__init__(conn)
        dialect = conn.dialect
        self.engine, self.paramstyle = dialect.name, dialect.paramstyle
        drivers = ("psycopg", "psycopg2", "asyncpg")
        if self.engine == "postgresql" and dialect.driver not in drivers:
            raise ConfigError(f"conn uses {dialect.driver}, but must use {' or '.join(drivers)}")
        if self.paramstyle not in _PLACEHOLDERS:
            raise ConfigError(f"conn has the paramstyle {self.paramstyle!r}; use the default")

    def execute(self, text: str, values: list[Any]) -> Any:
        result = self.conn.exec_driver_sql(text, tuple(values), {"no_parameters": False})
        return result.fetchall() if result.returns_rows else []

    @property
    def driver_connection(self) -> Any:
        return self.conn.connection.driver_connection


class _SqlAlchemySession(_OnCallersThread):
    """A SQLAlchemy session. The work runs on the session's current connection."""

    engine = None

    def run(self, work: Work[T]) -> T:
        return _SqlAlchemyConnection(self.conn.connection()).run(work)


class _AsyncSqlAlchemy(_AsyncAdapter):
    """SQLAlchemy's async session or connection. The work runs through its `run_sync`."""

    engine = None
    runs_blocking_code = True

    async def run_async(self, work: Work[T], store: Store) -> T:
        result: T = await self.conn.run_sync(lambda conn: adapt(conn).run(work))
        return result

    def run_nested(self, inner: Adapter, steps: Callable[[Any], Steps[T]]) -> T:
        from sqlalchemy.util import await_only

        # Work runs on the event loop's thread, which must not wait for the store's own calls.
        return await_only(wait(steps(self.conn)))


# A module, one of its classes, and what adapts an instance.
_ADAPTERS: tuple[tuple[str, str, Callable[[Any], Adapter]], ...] = (
    ("sqlite3", "Connection", _Sqlite3),
    ("psycopg", "Connection", _Psycopg),
    ("psycopg", "AsyncConnection", _AsyncPsycopg),
    ("psycopg2.extensions", "connection", _Psycopg2),
    ("asyncpg", "Connection", _Asyncpg),
    ("django.db.backends.base.base", "BaseDatabaseWrapper", _Django),
    ("sqlalchemy.engine", "Connection", _SqlAlchemyConnection),
    ("sqlalchemy.orm", "Session", _SqlAlchemySession),
    ("sqlalchemy.orm", "scoped_session", _SqlAlchemySession),
    ("sqlalchemy.ext.asyncio", "AsyncConnection", _AsyncSqlAlchemy),
    ("sqlalchemy.ext.asyncio", "AsyncSession", _AsyncSqlAlchemy),
    ("sqlalchemy.ext.asyncio", "async_scoped_session", lambda scoped: _AsyncSqlAlchemy(scoped())),
)


def adapt(conn: object) -> Adapter:
    """Return the adapter for `conn`, or raise `ConfigError`. This does no I/O."""
    if conn is getattr(sys.modules.get("django.db"), "connection", adapt):
        return _Django(sys.modules["django.db"].connections["default"])
    for module, name, adapter in _ADAPTERS:
        if isinstance(conn, getattr(sys.modules.get(module), name, ())):
            return adapter(conn)
    raise ConfigError(
        f"conn is a {type(conn).__module__}.{type(conn).__name__}, but must be {KINDS}"
    )


def _reject_pipeline(conn: Any) -> None:
    if not conn.closed and conn.pgconn.pipeline_status:
        raise ConfigError(
            "conn is in pipeline mode, where seawall cannot read its results. Make this call "
            "outside conn.pipeline(); it can stay in the same transaction"
        )


def _rows(rows: Sequence[Sequence[Any]]) -> Rows:
    # Text arrives as bytes from a SQL_ASCII database, or with sqlite3's `text_factory`.
    return [tuple(v.decode() if isinstance(v, bytes) else v for v in row) for row in rows]


@lru_cache(maxsize=512)
def _rewrite(
    text: str, paramstyle: str, engine: str | None, types: tuple[type, ...]
) -> tuple[str, tuple[int, ...]]:
    """Returns `text` with the driver's placeholders, and the indexes of the values for them."""
    placeholder = _PLACEHOLDERS[paramstyle]
    is_numbered = "{}" in placeholder
    order: list[int] = []

    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        index = int(match[1]) - 1
        if types[index] is type(None):
            return "NULL"
        if not (is_numbered and index in order):
            order.append(index)
        written = placeholder.format(order.index(index) + 1)
        if engine == "sqlite":
            return written
        return f"CAST({written} AS {_POSTGRES_TYPES.get(types[index], 'TEXT')})"

    text = text.replace("%", "%%") if placeholder == "%s" else text
    return _PARAMETER.sub(replace, text), tuple(order)
