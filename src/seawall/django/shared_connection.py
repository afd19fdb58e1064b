"""Lets a Django test, seawall's worker and its jobs all use the test's one database connection.

A `TestCase` never commits, so only its own connection sees its rows. `under_test.py` creates a
`SharedConnection` for each such connection. It has two kinds of user:
- The *store*, through which the worker reads and writes jobs, runs its SQL on the connection.
- A running job *borrows* the connection, so that its ORM queries see the test's rows.

A lock keeps their statements apart.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections

from seawall.core.durations import SECOND
from seawall.stores.borrowed import BorrowedStore


class SharedConnection:
    """Shares the test's connection between the test, the store's threads and one job at a time."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        # How often Django has emptied the test database. `under_test.py` counts that.
        self.flushes = 0
        # Held for each of Django's statements, and for each of the store's transactions.
        self._lock = threading.RLock()
        self._store: tuple[Any, BorrowedStore] | None = None
        # The thread of the job that has the connection, and the savepoints that it has open.
        self._borrower: int | None = None
        self._savepoints: set[str] = set()
        self._was_in_transaction = False
        connection.execute_wrappers.insert(0, self._execute)

    @property
    def is_private(self) -> bool:
        """Whether no other connection can see what this one has written."""
        connection = self.connection
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        return connection.connection is not None and (is_in_memory or bool(self._test_blocks()))

    def store(self, namespace: str) -> BorrowedStore:
        """Return the store of the current test. Each has its own, as a rollback empties it."""
        connection, test = self.connection, self.current_test()
        if (found := self._store) is None or found[0] != test:
            with self._lock:
                if (found := self._store) is None or found[0] != test:
                    name = f"the test database {connection.alias!r}"
                    store = BorrowedStore(connection.vendor, name, namespace, self._exclusive)
                    found = self._store = test, store
        return found[1]

    def current_test(self) -> object:
        """Return a value that changes whenever a rollback or a flush has ended a test."""
        return self.flushes, self._test_blocks()[-1:]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the test's connection to the job on this thread, until the block ends."""
        connection, alias = self.connection, self.connection.alias
        own, before = connections[alias], self._borrower
        connection.inc_thread_sharing()
        connections[alias] = connection
        with self._lock:
            self._borrower, self._was_in_transaction = threading.get_ident(), self._in_transaction()
        try:
            yield
        finally:
            self._borrower = before
            self._savepoints.clear()
            connections[alias] = own
            connection.dec_thread_sharing()

    def _test_blocks(self) -> list[Any]:
        return [each for each in self.connection.atomic_blocks if each._from_testcase]

    def _in_transaction(self) -> bool:
        return bool(getattr(self.connection.connection, "in_transaction", True))

    def _execute(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        with self._lock:
            result = execute(sql, *rest)
            if self._borrower is not None and isinstance(sql, str):
                command, _, name = sql.rpartition(" ")
                if command == "SAVEPOINT":
                    self._savepoints.add(name)
                elif command in ("RELEASE SAVEPOINT", "ROLLBACK TO SAVEPOINT"):
                    self._savepoints.discard(name)
            return result

    @contextmanager
    def _exclusive(self, timeout: int) -> Iterator[Any]:
        """Give the connection to the store alone, once no job is in an `atomic()` block.

        A rollback of that block would also undo the worker's writes.
        """
        give_up_at = time.monotonic() + timeout / SECOND
        while time.monotonic() < give_up_at:
            with self._lock:
                has_begun = self._in_transaction() and not self._was_in_transaction
                is_mine = self._borrower in (None, threading.get_ident())
                if is_mine or not (self._savepoints or has_begun):
                    yield self.connection.connection
                    return
            time.sleep(0.001)
        raise TimeoutError
