"""Runs code that reads and then writes inside the transaction that a store joins by itself.

Django's store joins `atomic()`. `caller_transaction.py` sends a fixed list of statements there.
Code that decides what to write from what it reads needs more: it must see what the same transaction
has written, such as a run that it has just started.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from seawall.core.waits import Steps, block, ready
from seawall.stores.adapters import Adapter
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import (
    OnConnection,
    batch_in_transaction,
    connection_to_join,
    query,
)
from seawall.stores.dialect import Execute
from seawall.stores.lazy import LazyStore
from seawall.stores.sql import Rows, SqlStore, Statement

T = TypeVar("T")


def call_joined(store: SqlStore, function: Callable[[SqlStore], T]) -> Steps[T]:
    """Call the blocking `function` with a store that is in the caller's transaction, if any."""
    conn = yield from connection_to_join(store, None)
    result: T
    if conn is None or store.ignores_conn:
        result = yield store.call(partial(function, store))
    else:
        result = yield OnConnection(store, conn, lambda on: ready(function(_Joined(store, on))))
    return result


def run_joined(store: SqlStore, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `action(store, *args, **kwargs)` as `call_joined` does, and wait for it."""
    return block(call_joined(store, lambda joined: action(joined, *args, **kwargs)))


class _Joined(LazyStore):
    """Forwards to `store`, except that reads and writes use the caller's connection."""

    read = SqlStore.read

    def __init__(self, store: SqlStore, adapter: Adapter) -> None:
        super().__init__(store.resolve, store.namespace)
        self._adapter = adapter

    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return [query(self.resolve(), self._adapter, *each).block() for each in statements]

    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return block(batch_in_transaction(self.resolve(), self._adapter.conn, (), statements))

    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        return body(lambda sql, parameters: self.batch([(sql, parameters)])[0])
