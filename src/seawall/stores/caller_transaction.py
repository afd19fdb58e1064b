"""Runs seawall's statements inside the caller's own transaction, as for `enqueue(conn=...)`.

Errors from the caller's connection are raised unchanged, because the caller's code knows how to
roll back and when to retry.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from seawall.core.errors import ConfigError
from seawall.core.waits import Steps
from seawall.stores import leases, migrations
from seawall.stores.base import TIMEOUT
from seawall.stores.dialect import table_name
from seawall.stores.sql import Rows, Schema, SqlStore, Statement

if TYPE_CHECKING:
    from seawall.stores.postgres import PostgresStore
    from seawall.stores.sqlite import SqliteStore

# Addresses cannot be compared, because of poolers and aliases, and a copy of a database has the
# same names and contents. This tells apart the server, the database and the schema.
_DATABASE_IDENTITY = """SELECT current_database(),
    CAST(CAST(to_regclass(quote_ident(:name)) AS oid) AS BIGINT),
    CAST(date_part('epoch', pg_postmaster_start_time()) * 1000000 AS BIGINT)"""
_TAKE_WRITE_LOCK = "DELETE FROM {versions} WHERE 0"


def check_connection(store: SqlStore, conn: object) -> None:
    """Raise `ConfigError` unless `conn` comes from the driver of the store's engine."""
    if store.engine == "sqlite":
        driver, matches = "sqlite3", isinstance(conn, sys.modules["sqlite3"].Connection)
    else:
        driver, matches = "psycopg", isinstance(conn, sys.modules["psycopg"].BaseConnection)
    if not matches:
        raise ConfigError(
            f"conn is a {type(conn).__module__}.{type(conn).__name__}, but must be a {driver} "
            f"connection to {store.description}"
        )


def commits_later(store: SqlStore, conn: Any) -> bool:
    """Whether a write through `conn` waits for the caller's commit."""
    if store.engine == "sqlite":
        is_autocommit = conn.isolation_level is None or getattr(conn, "autocommit", None) is True
        return bool(conn.in_transaction or not is_autocommit)
    return bool(conn.info.transaction_status.name != "IDLE" or not conn.autocommit)


def batch_in_transaction(
    store: SqlStore, conn: Any, schemas: Sequence[Schema], statements: Sequence[Statement]
) -> Steps[list[Rows]]:
    """Like `store.ensure` and `store.batch`, but the caller commits `conn`, or rolls it back."""
    check_connection(store, conn)
    if store.engine == "sqlite":
        return (yield from _in_sqlite(cast("SqliteStore", store), conn, schemas, statements))
    if conn.pgconn.pipeline_status:
        raise ConfigError(
            "conn is in pipeline mode, where seawall cannot read its results. Make this call "
            "outside conn.pipeline(); it can stay in the same transaction"
        )
    for schema in schemas:
        if schema.feature not in store._current:
            yield store.call(partial(store.ensure, schema))
    yield from _require_same_database(cast("PostgresStore", store), conn)
    if not commits_later(store, conn):
        return (yield from store.steps(partial(store.batch, statements)))
    results: list[Rows] = yield _PostgresBatch(store, conn, leases.checked_at_commit(statements))
    return results[: len(statements)]


def _require_same_database(store: "PostgresStore", conn: Any) -> Steps[None]:
    query = (_DATABASE_IDENTITY, {"name": table_name(store.namespace, "versions")})
    [[identity]] = yield _PostgresBatch(store, conn, [query])
    if identity != store._database_identity:  # It also changes when the server restarts.
        [store._database_identity] = yield store.call(partial(store.read, *query))
    if identity != store._database_identity:
        raise ConfigError(
            f"conn is open on the database {identity[0]!r}, but the store is {store.description}. "
            "It reaches another server or database, or its search_path another schema"
        )


def _in_sqlite(
    store: "SqliteStore", conn: Any, schemas: Sequence[Schema], statements: Sequence[Statement]
) -> Steps[list[Rows]]:
    # A sqlite3 connection belongs to its thread, so even a coroutine uses it directly.
    cursor = conn.cursor()
    cursor.row_factory = None
    file = cursor.execute("PRAGMA database_list").fetchall()[0][2]
    if Path(file).resolve() != store.path:
        raise ConfigError(f"conn is open on {file or 'memory'}, but the store is {store.path}")
    store.read("SELECT 1")  # Raises if the files have been deleted or replaced.
    pending = []
    for schema in schemas:
        if schema.feature in store._current:
            continue
        # The caller may hold the write lock, for which another connection would wait in vain.
        if (
            conn.in_transaction
            and migrations.stored_version(store, schema, TIMEOUT) < schema.version
        ):
            pending.append(schema)
        else:
            yield store.call(partial(store.ensure, schema))
    if not commits_later(store, conn):
        return (yield from store.steps(partial(store.batch, statements)))
    execute = partial(store._run, cursor)
    # A transaction that has read cannot wait for the write lock, so the first statement writes.
    if not conn.in_transaction:
        cursor.execute("BEGIN IMMEDIATE")
    elif pending and not store.has_table("versions", store.read):
        execute(migrations.CREATE_VERSIONS, {})
    else:
        execute(_TAKE_WRITE_LOCK, {})
    # SQLite lets a transaction go on after an error, and its caller could commit half of these.
    cursor.execute("SAVEPOINT seawall")
    try:
        for schema in pending:
            migrations.apply(store, schema, execute)
        return [execute(*statement) for statement in statements]
    except BaseException:
        if conn.in_transaction:
            cursor.execute("ROLLBACK TO seawall")
        raise
    finally:
        if conn.in_transaction:
            cursor.execute("RELEASE seawall")


def _row(values: Sequence[Any]) -> tuple[Any, ...]:
    # From a SQL_ASCII database, psycopg returns text as bytes.
    return tuple(each.decode() if isinstance(each, bytes) else each for each in values)


class _PostgresBatch(NamedTuple):
    """Statements to run on the caller's psycopg connection, as a `Wait`."""

    store: SqlStore
    conn: Any
    statements: Sequence[Statement]

    def block(self) -> list[Rows]:
        import psycopg

        if isinstance(self.conn, psycopg.AsyncConnection):
            raise ConfigError("conn is an AsyncConnection: use the method that ends in _async")
        with psycopg.RawCursor(self.conn, row_factory=lambda _: _row) as cursor:
            return [
                cursor.fetchall() if cursor.execute(*command).description else []
                for command in self._commands()
            ]

    async def wait(self) -> Any:
        import psycopg

        if not isinstance(self.conn, psycopg.AsyncConnection):
            return await self.store.call(self.block).wait()
        async with psycopg.AsyncRawCursor(self.conn, row_factory=lambda _: _row) as cursor:
            return [
                await cursor.fetchall() if (await cursor.execute(*command)).description else []
                for command in self._commands()
            ]

    def _commands(self) -> list[tuple[bytes, list[Any]]]:
        from psycopg.types.numeric import Int8

        commands = []
        for sql, parameters in self.statements:
            compiled = self.store._compile(sql)
            # psycopg would send a small number as a smallint, whose arithmetic overflows.
            values = [Int8(v) if type(v) is int else v for v in compiled.values(parameters)]
            commands.append((compiled.text.encode(), values))
        return commands
