"""Keeps a test's jobs in the test's database, and lets a worker see the test's rows.

`TestCase` and pytest-django's `db` keep each test in a transaction that never commits, and Django's
SQLite test database is in memory. In both cases only the test's own connection sees its data. So
the store runs on that connection, and each job borrows it, as `LiveServerTestCase` does.

Django has no public way to ask whether tests are running. The private names used here are the same
in every supported version.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakSet

from asgiref.sync import SyncToAsync
from django.db import connections
from django.db.backends.base.creation import BaseDatabaseCreation

from seawall.core.durations import SECOND
from seawall.core.waits import in_event_loop
from seawall.stores.base import DEFAULT_NAMESPACE, IncompatibleStore, Store
from seawall.stores.borrowed import BorrowedStore
from seawall.stores.lazy import LazyStore
from seawall.stores.sqlite import SqliteStore
from seawall.work import hooks

# By alias, the connections of the thread that runs the tests.
_test_connections: dict[str, "_TestConnection"] = {}
# The aliases whose settings name the development database again.
_destroyed: set[str] = set()
#: The stores that may have their own connections to a test database.
open_stores: WeakSet[LazyStore] = WeakSet()
# A connection has one stack of `atomic()` blocks, so the jobs that borrow it take turns.
_one_job = threading.RLock()


def is_active() -> bool:
    """Whether Django's test runner or pytest-django is or was at work in this process."""
    if _test_connections or store_for_policies.cache_info().currsize:
        return True  # Background threads outlive the tests, and must not reach the real database.
    # These two hold before the apps are loaded, which starts the first background thread.
    if "pytest_django.plugin" in sys.modules or _is_test_command():
        return True
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


@cache
def _is_test_command() -> bool:
    programs = ("manage.py", "django-admin", "__main__.py")
    return sys.argv[1:2] == ["test"] and sys.argv[0].endswith(programs)


def on_connection_created(connection: Any, **_: Any) -> None:
    """Receives Django's signal, to learn which connections the tests use."""
    if is_active() and threading.current_thread() is threading.main_thread():
        known = _test_connections.get(connection.alias)
        if known is None or known.connection is not connection:
            _test_connections[connection.alias] = _TestConnection(connection)
        _install_hooks()


def store_for(alias: str, namespace: str) -> Store | None:
    """Return a store on the test's connection, or `None` if other connections see the same data.

    Raises the test framework's own error if this test may not use the database. The settings may
    then still name the development database.
    """
    if alias in _destroyed:
        raise IncompatibleStore(f"the test database {alias!r} has been destroyed")
    known = _test_connections.get(alias)
    connection = connections[alias] if known is None else known.connection
    if getattr(connection.ensure_connection, "__name__", "") == "_blocking_wrapper":
        connection.ensure_connection()
    if type(connection.connect).__name__ == "_DatabaseFailure":
        connection.connect()
    return known.store(namespace) if known is not None and known.is_private else None


def is_in_atomic(alias: str) -> bool:
    """Whether the test's connection is in an `atomic()` block other than those of `TestCase`."""
    known = _test_connections.get(alias)
    blocks = [] if known is None else known.connection.atomic_blocks
    return not all(each._from_testcase for each in blocks)


@cache
def store_for_policies() -> Store:
    """Return a temporary store. Shared policies use their store between tests too."""
    folder = TemporaryDirectory(prefix="seawall-", ignore_cleanup_errors=True)
    store = SqliteStore(f"{folder.name}/policies.db", DEFAULT_NAMESPACE)
    vars(store)["folder"] = folder  # It is deleted when the process exits.
    return store


class _TestConnection:
    """Shares the test's connection between the test, the store's threads and one job at a time."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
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
        connection, test = self.connection, self._test_blocks()[-1:]
        if (found := self._store) is None or found[0] != test:
            with self._lock:
                if (found := self._store) is None or found[0] != test:
                    name = f"the test database {connection.alias!r}"
                    store = BorrowedStore(connection.vendor, name, namespace, self._exclusive)
                    found = self._store = test, store
        return found[1]

    def forget_store(self) -> None:
        """Start with a new store, because the database has been flushed."""
        self._store = None

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Make it the connection of this thread."""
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
        """Waits for a job's `atomic()` to end, whose rollback would undo the worker's writes."""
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


def after_migrate(alias: str) -> None:
    """Forget what was known about a test database that has just been created or flushed."""
    _destroyed.discard(alias)
    if (known := _test_connections.get(alias)) is not None:
        known.forget_store()
    for store in list(open_stores):
        store.forget_target()


@cache
def _install_hooks() -> None:
    hooks.install(lambda queue, task: {}, lambda execution: lend_connections())
    destroy = BaseDatabaseCreation.destroy_test_db

    @wraps(destroy)
    def destroy_test_db(creation: Any, *args: Any, **kwargs: Any) -> Any:
        _destroyed.add(creation.connection.alias)
        for store in list(open_stores):  # An open connection would prevent the drop.
            store.close()
        return destroy(creation, *args, **kwargs)

    BaseDatabaseCreation.destroy_test_db = destroy_test_db


@contextmanager
def lend_connections() -> Iterator[None]:
    """Give the test's connections, if there are any, to the job that runs in this block."""
    private = [each for each in _test_connections.values() if each.is_private]
    lent = ExitStack()

    def lend() -> None:
        lent.enter_context(_one_job)
        for each in private:
            lent.enter_context(each.lent())

    if not private:
        yield
    elif not in_event_loop():
        with lent:
            lend()
            yield
    else:
        # A coroutine's queries run on the one thread of its context, in order.
        context = SyncToAsync.thread_sensitive_context.get()
        thread = SyncToAsync.context_to_thread_executor.setdefault(context, ThreadPoolExecutor(1))
        thread.submit(lend)
        try:
            yield
        finally:
            thread.submit(lent.close)
