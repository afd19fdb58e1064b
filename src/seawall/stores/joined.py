"""Runs code that reads and then writes, such as an action on a job, in the caller's transaction.

That is the transaction of `conn=`, or Django's `atomic()`, which its store joins by itself.
`caller_transaction.py` sends a fixed list of statements there. Code that decides what to write from
what it reads needs more: it must see what the same transaction has written, such as a run that it
has just started. So it gets a store whose reads and writes use the caller's connection.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from seawall.core.audit import ActionKeywords, Author
from seawall.core.errors import ConfigError
from seawall.core.waits import Steps, block, ready
from seawall.stores.adapters import Adapter, adapt
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import (
    OnConnection,
    batch_in_transaction,
    commits_later,
    connection_to_join,
    query,
)
from seawall.stores.dialect import NO_PARAMETERS, Execute
from seawall.stores.lazy import LazyStore
from seawall.stores.migrations import stored_version
from seawall.stores.sql import Rows, Schema, SqlStore, Statement

T = TypeVar("T")

# For a call of `batch_in_transaction` that only checks the connection, or creates tables.
_NOTHING = (("SELECT 1", NO_PARAMETERS),)


class JoinedAuthor(Author, total=False):
    """The keywords of an action on many jobs."""

    #: The application's connection. The action commits or rolls back with its transaction.
    conn: Any


class JoinedKeywords(ActionKeywords, JoinedAuthor, total=False):
    """The keywords of an action on one job, run, queue or schedule."""


def call_joined(store: SqlStore, function: Callable[[SqlStore], T], conn: Any = None) -> Steps[T]:
    """Call the blocking `function` with a store that is in the caller's transaction, if any."""
    if conn is None:
        conn = yield from connection_to_join(store, None)
    elif not (yield from _must_join(store, conn)):
        conn = None
    result: T
    if conn is None or store.ignores_conn:
        result = yield store.call(partial(function, store))
    else:
        given = adapt(conn)
        result = yield OnConnection(
            store, conn, lambda inner: ready(function(JoinedStore(store, given, inner)))
        )
    return result


def run_joined(
    store: SqlStore, action: Callable[..., T], /, *args: Any, conn: Any = None, **kwargs: Any
) -> T:
    """Call `action(store, *args, **kwargs)` as `call_joined` does, and wait for it."""
    return block(call_joined(store, lambda joined: action(joined, *args, **kwargs), conn))


def after_commit(store: SqlStore, callback: Callable[[], object]) -> None:
    """Call `callback` once the writes that were made through `store` are committed.

    It is never called if they are rolled back, or if the caller's library does not report commits.
    """
    if isinstance(store, JoinedStore):
        store.adapter.after_commit(callback)
    else:
        callback()


def _must_join(store: SqlStore, conn: Any) -> Steps[bool]:
    """Check the user's `conn`, before anything is read through it. False for autocommit."""
    if not adapt(conn).runs_blocking_code:
        raise ConfigError(
            f"an action cannot use an asynchronous {type(conn).__name__} as conn. Use it through "
            "SQLAlchemy's AsyncSession or AsyncConnection, or use a blocking connection"
        )
    yield from batch_in_transaction(store, conn, (), _NOTHING)
    return (yield from commits_later(store, conn))


class JoinedStore(LazyStore):
    """Forwards to `store`, except that reads and writes use the caller's connection.

    `given` adapts what the caller passed, and `adapter` the blocking connection behind that.
    """

    read = SqlStore.read

    def __init__(self, store: SqlStore, given: Adapter, adapter: Adapter) -> None:
        super().__init__(store.resolve, store.namespace)
        self.adapter = adapter
        self._given = given

    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return [query(self.resolve(), self.adapter, *each).block() for each in statements]

    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return self._send((), statements)

    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        return body(lambda sql, parameters: self.batch([(sql, parameters)])[0])

    def ensure(self, schema: Schema, *, timeout: int = TIMEOUT) -> None:
        if schema.feature not in self.resolve()._current:
            self._send((schema,), _NOTHING)

    def has(self, schema: Schema, *, timeout: int = TIMEOUT) -> bool:
        if schema.feature in self.resolve()._current:
            return True
        if self.engine == "sqlite":  # The caller's transaction may have created the tables.
            return stored_version(self, schema, timeout) > 0
        return self.call_apart(lambda store: store.has(schema, timeout=timeout))

    def call_apart(self, function: Callable[[SqlStore], T]) -> T:
        """Call the blocking `function` with the store itself, outside the caller's transaction."""
        store = self.resolve()
        return self._given.run_nested(self.adapter, lambda _: store.steps(partial(function, store)))

    def _send(self, schemas: Sequence[Schema], statements: Sequence[Statement]) -> list[Rows]:
        return self._given.run_nested(
            self.adapter,
            lambda conn: batch_in_transaction(self.resolve(), conn, schemas, statements),
        )
