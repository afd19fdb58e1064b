"""Runs seawall's statements inside the caller's own transaction, as for `options(conn=...)`.

A job that is enqueued in this way exists only if the application commits. Queues and workflows call
`batch_in_transaction`, which first checks that `conn` reaches the same database as the store. If
`conn` is in autocommit mode, the store's own connection is used.

A `Schema` declares the tables that the statements need. They are created first, if missing.

This is written once, for every kind of connection in `adapters.py`. Errors from the caller's
connection are raised unchanged, because the caller's code knows how to roll back and when to retry.

See `core/waits.py` for `Steps`.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from seawall.core.errors import ConfigError
from seawall.core.waits import Steps
from seawall.stores import audit_sql, leases, migrations
from seawall.stores.adapters import Adapter, Query, Work, adapt
from seawall.stores.base import TIMEOUT
from seawall.stores.dialect import table_name
from seawall.stores.sql import Parameters, Rows, Schema, SqlStore, Statement

if TYPE_CHECKING:
    from seawall.stores.postgres import PostgresStore
    from seawall.stores.sqlite import SqliteStore

# Addresses cannot be compared, because of poolers and aliases, and a copy of a database has the
# same names and contents. This tells apart the server, the database and the schema.
_DATABASE_IDENTITY = """SELECT current_database(),
    CAST(CAST(to_regclass(quote_ident(:name)) AS oid) AS BIGINT),
    CAST(date_part('epoch', pg_postmaster_start_time()) * 1000000 AS BIGINT)"""
_TAKE_WRITE_LOCK = "DELETE FROM {versions} WHERE 0"


class _ConnectionState(NamedTuple):
    """What is known of the caller's connection. `commits_later` is false for autocommit."""

    #: SQLite's file, or PostgreSQL's `_DATABASE_IDENTITY`.
    database: tuple[Any, ...]
    in_transaction: bool
    commits_later: bool


class OnConnection(NamedTuple):
    """A `Wait` for work on the caller's connection, in the way that its library requires."""

    store: SqlStore
    conn: Any
    work: Work[Any]

    def block(self) -> Any:
        return adapt(self.conn).run(self.work)

    async def wait(self) -> Any:
        return await adapt(self.conn).run_async(self.work, self.store)


def connection_to_join(store: SqlStore, conn: Any) -> Steps[Any]:
    """Return `conn`, else the connection whose transaction the store joins by itself, or `None`."""
    if conn is None and store.joins_transactions:
        return (yield from store.open_transaction())
    return conn


def check_connection(store: SqlStore, conn: object) -> None:
    """Raise `ConfigError` unless `conn` is of a known kind, and could reach the store's engine."""
    adapter = adapt(conn)
    if adapter.engine is not None and not store.ignores_conn:
        _require_same_engine(store, adapter)


def commits_later(store: SqlStore, conn: Any) -> Steps[bool]:
    """Whether a write through `conn` waits for the caller's commit."""
    if store.ignores_conn:
        return False
    result: bool = yield OnConnection(store, conn, partial(_commits_later, store))
    return result


def batch_in_transaction(
    store: SqlStore, conn: Any, schemas: Sequence[Schema], statements: Sequence[Statement]
) -> Steps[list[Rows]]:
    """Like `store.ensure` and `store.batch`, but the caller commits `conn`, or rolls it back."""
    check_connection(store, conn)
    ignores_conn, store = store.ignores_conn, store.resolve()
    if store.engine == "sqlite" and not ignores_conn:
        return (yield from _in_sqlite(cast("SqliteStore", store), conn, schemas, statements))
    for schema in schemas:
        if schema.feature not in store._current:
            yield store.call(partial(store.ensure, schema))
    if not ignores_conn:
        state = yield OnConnection(store, conn, partial(_read_state, store))
        yield from _require_same_database(cast("PostgresStore", store), state.database)
        if state.commits_later:
            if audit_sql.has_entry(statements):
                statements = yield store.call(partial(audit_sql.without_reads, store, statements))
            work = partial(_execute_all, store, leases.checked_at_commit(statements))
            results: list[Rows] = yield OnConnection(store, conn, work)
            return results[: len(statements)]
    return (yield from store.steps(partial(store.batch, statements)))


def query(store: SqlStore, adapter: Adapter, sql: str, parameters: Parameters) -> Query:
    """Return the step that runs one of the store's statements on another connection."""
    compiled = store._compile(sql)
    return Query(adapter, compiled.text, compiled.values(parameters, store.clock.wall()))


def _execute_all(
    store: SqlStore, statements: Sequence[Statement], adapter: Adapter
) -> Steps[list[Rows]]:
    results = []
    for statement in statements:
        results.append((yield query(store, adapter, *statement)))
    return results


def _require_same_engine(store: SqlStore, adapter: Adapter) -> None:
    if adapter.engine != store.engine:
        raise ConfigError(
            f"conn is a connection to {adapter.engine}, but must be one to {store.description}"
        )


def _identity_query(store: SqlStore) -> Statement:
    return _DATABASE_IDENTITY, {"name": table_name(store.namespace, "versions")}


def _commits_later(store: SqlStore, adapter: Adapter) -> Steps[bool]:
    _require_same_engine(store, adapter)
    # It names no table: the transaction would remember that one is missing, after its creation.
    yield Query(adapter, "SELECT 1")
    return adapter.in_transaction or (store.engine == "sqlite" and adapter.begins_transactions)


def _read_state(store: SqlStore, adapter: Adapter) -> Steps[_ConnectionState]:
    """Find out which database the connection reaches, and whether it is in a transaction."""
    _require_same_engine(store, adapter)
    if store.engine == "sqlite":
        [(_, _, file), *_] = yield Query(adapter, "PRAGMA database_list")
        is_open = adapter.in_transaction
        return _ConnectionState((file,), is_open, is_open or adapter.begins_transactions)
    [identity] = yield query(store, adapter, *_identity_query(store))
    # Unless it is in autocommit mode, the driver has begun a transaction for that statement.
    return _ConnectionState(identity, adapter.in_transaction, adapter.in_transaction)


def _require_same_database(store: "PostgresStore", identity: tuple[Any, ...]) -> Steps[None]:
    if identity != store._database_identity:  # It also changes when the server restarts.
        [store._database_identity] = yield store.call(partial(store.read, *_identity_query(store)))
    if identity != store._database_identity:
        raise ConfigError(
            f"conn is open on the database {identity[0]!r}, but the store is {store.description}. "
            "It reaches another server or database, or its search_path another schema"
        )


def _in_sqlite(
    store: "SqliteStore", conn: Any, schemas: Sequence[Schema], statements: Sequence[Statement]
) -> Steps[list[Rows]]:
    """The SQLite part of `batch_in_transaction`. The caller may hold the only write lock."""
    state: _ConnectionState = yield OnConnection(store, conn, partial(_read_state, store))
    [file] = state.database
    if Path(file).resolve() != store.path:
        raise ConfigError(f"conn is open on {file or 'memory'}, but the store is {store.path}")
    store.read("SELECT 1")  # Raises if the files have been deleted or replaced.
    pending = []
    for schema in schemas:
        if schema.feature in store._current:
            continue
        # The caller may hold the write lock, for which another connection would wait in vain.
        if (
            state.in_transaction
            and migrations.stored_version(store, schema, TIMEOUT) < schema.version
        ):
            pending.append(schema)
        else:
            yield store.call(partial(store.ensure, schema))
    if not state.commits_later:
        return (yield from store.steps(partial(store.batch, statements)))
    work = partial(_write_to_sqlite, store, pending, statements)
    results: list[Rows] = yield OnConnection(store, conn, work)
    return results


def _write_to_sqlite(
    store: SqlStore, pending: Sequence[Schema], statements: Sequence[Statement], adapter: Adapter
) -> Steps[list[Rows]]:
    """Create the `pending` tables and run `statements`, in the caller's transaction."""
    # A transaction that has read cannot wait for the write lock, so the first statement writes.
    if not adapter.in_transaction:
        yield Query(adapter, "BEGIN IMMEDIATE")
    elif pending and not store.has_table("versions", store.read):
        yield query(store, adapter, migrations.CREATE_VERSIONS, {})
    else:
        yield query(store, adapter, _TAKE_WRITE_LOCK, {})
    # SQLite lets a transaction go on after an error, and its caller could commit half of these.
    yield Query(adapter, "SAVEPOINT seawall")
    try:
        for schema in pending:  # Every adapter for SQLite can block.
            migrations.apply(store, schema, lambda *each: query(store, adapter, *each).block())
        return (yield from _execute_all(store, statements, adapter))
    except BaseException:
        if adapter.in_transaction:
            yield Query(adapter, "ROLLBACK TO seawall")
        raise
    finally:
        if adapter.in_transaction:
            yield Query(adapter, "RELEASE seawall")
