"""Lets a Django test, seawall's worker and its jobs all use the test's one database connection.

A `TestCase` never commits, so only its own connection sees its rows. `under_test.py` creates a
`SharedConnection` for each such connection. It has two kinds of user:
- The *store*, through which the worker reads and writes jobs, runs its SQL on the connection.
- A running job *borrows* the connection, so that its ORM queries see the test's rows. It does so
  through a `JobConnection`.

A lock keeps their statements apart.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections
from django.db.transaction import TransactionManagementError

from seawall.core.durations import SECOND
from seawall.django.job_connection import JobConnection, is_aborted
from seawall.stores.borrowed import BorrowedStore

# How long the test's thread gets to leave an `atomic()` block in which a statement has failed.
_ROLLBACK_SECONDS = 1
_ABORTED = (
    "a statement has failed and aborted the test's transaction, in which seawall keeps the test's "
    "jobs. Put atomic() around that statement, or use TransactionTestCase or transactional_db"
)
_CLOSED = "the test's database connection, on which seawall keeps the test's jobs, is closed"
_LEFT_OPEN = (
    "a job or a step ended with autocommit off or in an open atomic() block, so what it had not "
    "committed was rolled back"
)


class SharedConnection:
    """Shares the test's connection between the test, the store's threads and one job at a time."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        # How often Django has emptied the test database. `under_test.py` counts that.
        self.flushes = 0
        # Held for each of Django's statements, and for each of the store's transactions.
        self._lock = threading.RLock()
        self._store: tuple[Any, BorrowedStore] | None = None
        self._borrower: JobConnection | None = None
        # The last test in which a job left a transaction open.
        self._left_open_in: object = None
        connection.execute_wrappers.insert(0, self._execute)

    @property
    def is_private(self) -> bool:
        """Whether no other connection can see what this one has written."""
        connection = self.connection
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        return connection.connection is not None and (is_in_memory or bool(self._test_blocks()))

    @property
    def is_in_atomic(self) -> bool:
        """Whether the test or its job is in an `atomic()` block other than those of `TestCase`."""
        if (job := self._borrower) is not None and job.in_transaction:
            return True
        return not all(each._from_testcase for each in self.connection.atomic_blocks)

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
        job = self._borrower = JobConnection(connection, self._lock)
        connections[alias] = job.wrapper
        try:
            yield
        finally:
            connections[alias] = own
            connection.dec_thread_sharing()
            with self._lock:
                self._borrower = before
                if job.in_transaction:
                    self._left_open_in = self.current_test()
                    job.close()

    def _test_blocks(self) -> list[Any]:
        return [each for each in self.connection.atomic_blocks if each._from_testcase]

    def _execute(self, execute: Callable[..., Any], *statement: Any) -> Any:
        with self._lock:
            return execute(*statement)

    @contextmanager
    def _exclusive(self, timeout: int) -> Iterator[Any]:
        """Give the connection to the store alone, once no other thread's job has a transaction.

        A rollback of that transaction would also undo the worker's writes.
        """
        began = time.monotonic()
        while (waited := time.monotonic() - began) < timeout / SECOND:
            with self._lock:
                if (job := self._borrower) is not None and job.in_transaction:
                    is_free = job.thread == threading.get_ident()
                else:
                    is_free = self._is_usable(may_wait=waited < _ROLLBACK_SECONDS)
                if is_free:
                    yield self.connection.connection
                    return
            time.sleep(0.001)
        raise TimeoutError

    def _is_usable(self, may_wait: bool) -> bool:
        """Whether the store can run a statement now. Raises if waiting would not help.

        The error is not `StoreUnavailable`, for which a worker would keep trying.
        """
        driver = self.connection.connection
        if driver is None or self.connection.closed_in_transaction or getattr(driver, "closed", 0):
            raise TransactionManagementError(_CLOSED)
        if self._left_open_in == self.current_test():
            raise TransactionManagementError(_LEFT_OPEN)
        if not is_aborted(self.connection):
            return True
        if may_wait and threading.current_thread() is not threading.main_thread():
            return False
        raise TransactionManagementError(_ABORTED)
