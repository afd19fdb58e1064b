"""Keeps a test's jobs in the test's database, and lets a worker see the test's rows.

The rest of the app asks `is_active()`, and under tests gets its store from here.

`TestCase` and pytest-django's `db` keep each test in a transaction that never commits, and Django's
SQLite test database is in memory. In both cases only the test's own connection sees its data. So
the store runs on that connection, and each job borrows it, as `LiveServerTestCase` does.

Django has no public way to ask whether tests are running. The private names used here are the same
in every supported version.
"""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakSet

from asgiref.sync import SyncToAsync
from django.db import connections
from django.db.backends.base.creation import BaseDatabaseCreation

from seawall.core.waits import in_event_loop
from seawall.django.shared_connection import SharedConnection
from seawall.stores import shared_sql
from seawall.stores.base import DEFAULT_NAMESPACE, IncompatibleStore, Store
from seawall.stores.lazy import LazyStore
from seawall.stores.sqlite import SqliteStore
from seawall.work import hooks

# By alias, the connections of the thread that runs the tests.
_test_connections: dict[str, SharedConnection] = {}
# The aliases whose settings name the development database again.
_destroyed: set[str] = set()
#: The stores that may have their own connections to a test database.
open_stores: WeakSet[LazyStore] = WeakSet()
# A connection has one stack of savepoints, so the jobs that borrow it take turns.
_one_job = threading.RLock()


def is_active() -> bool:
    """Whether Django's test runner or pytest-django is or was at work in this process."""
    if _test_connections or _policy_store.cache_info().currsize:
        return True  # Background threads outlive the tests, and must not reach the real database.
    # These two tests work before the apps are loaded, and so before any background thread starts.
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
            _test_connections[connection.alias] = SharedConnection(connection)
        _install_hooks()
    elif is_active():
        # With `CONN_MAX_AGE`, an idle thread's connection would prevent the drop of the database.
        connection.close_at = time.monotonic()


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
    """Whether the test or its job is in an `atomic()` block other than those of `TestCase`."""
    return (known := _test_connections.get(alias)) is not None and known.is_in_atomic


def store_for_policies() -> Store:
    """Return a temporary store, which each test with a database finds empty.

    Shared policies use their store between tests too, when the test database must not be used.
    """
    with _PolicyStore.lock:
        test = [each.current_test() for each in list(_test_connections.values())]
        return _policy_store().for_test(test)


class _PolicyStore:
    """A temporary SQLite store for shared policies, which is emptied for each new test."""

    lock = threading.Lock()

    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="seawall-", ignore_cleanup_errors=True)
        self._store = SqliteStore(f"{self._folder.name}/policies.db", DEFAULT_NAMESPACE)
        self._test: object = None

    def for_test(self, test: object) -> Store:
        if test != self._test and self._store.has(shared_sql.SCHEMA):
            self._store.execute("DELETE FROM {shared}")
        self._test = test
        return self._store


_policy_store = cache(_PolicyStore)


def after_migrate(alias: str) -> None:
    """Forget what was known about a test database that has just been created or flushed."""
    _destroyed.discard(alias)
    if (known := _test_connections.get(alias)) is not None:
        known.flushes += 1
    for store in list(open_stores):
        store.forget_target()


@cache
def _install_hooks() -> None:
    """Lend each job the test's connections, and close stores before a database is dropped."""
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
