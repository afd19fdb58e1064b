"""`JobConnection`: the Django connection of a job that runs inside a test's transaction.

In production a job has a connection of its own, in autocommit mode. Here it must use the test's, so
savepoints take the place of its transactions. Django sees no `atomic()` block around the job, so it
runs `on_commit` callbacks, and rejects `select_for_update` outside a block, as it would there.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from copy import copy
from functools import cached_property
from typing import Any

_SAVEPOINT = "SAVEPOINT seawall_job"
_DEFERRED_CONSTRAINTS = """SELECT DISTINCT connamespace::regnamespace || '.' || quote_ident(conname)
    FROM pg_constraint WHERE condeferred"""


class JobConnection:
    """Builds `wrapper`, a Django connection on the same driver connection as the test's `shared`.

    `lock` keeps its statements apart from those of the test and of the store.
    """

    def __init__(self, shared: Any, lock: AbstractContextManager[Any]) -> None:
        self.thread = threading.get_ident()
        #: Whether the job has turned autocommit off, as `atomic()` does.
        self.in_transaction = False
        self._lock, self._is_postgres = lock, shared.vendor == "postgresql"
        # A copy keeps what the test has attached, such as the log that `assertNumQueries` reads.
        self.wrapper = copy(shared)
        vars(self.wrapper).update(
            autocommit=True,
            in_atomic_block=False,
            atomic_blocks=[],
            savepoint_ids=[],
            needs_rollback=False,
            run_on_commit=[],
            execute_wrappers=[*shared.execute_wrappers, self._execute],
            # `core/orm/django_db.py` reads this, to keep other threads off the database.
            in_test_transaction=shared.in_atomic_block,
            _set_autocommit=self._set_autocommit,
            _start_transaction_under_autocommit=lambda: self._set_autocommit(False),
            _commit=self._commit,
            _rollback=self._rollback,
            close=lambda: None,
        )

    def close(self) -> None:
        """Roll back a transaction that the job has left open."""
        self._rollback()
        self._set_autocommit(True)

    def _execute(self, execute: Callable[..., Any], *statement: Any) -> Any:
        """Run one of Django's statements. Outside a transaction, it commits or fails alone."""
        if self.in_transaction or not self._is_postgres:  # SQLite undoes only what has failed.
            return execute(*statement)
        self._run(_SAVEPOINT)
        try:
            result = execute(*statement)
            self._check_constraints()
            return result
        except BaseException:
            self._run(f"ROLLBACK TO {_SAVEPOINT}")
            raise
        finally:
            self._run(f"RELEASE {_SAVEPOINT}")

    def _set_autocommit(self, autocommit: bool) -> None:
        with self._lock:
            if autocommit == self.in_transaction:
                self._run(f"RELEASE {_SAVEPOINT}" if autocommit else _SAVEPOINT)
                self.in_transaction = not autocommit

    def _commit(self) -> None:
        with self._lock:
            if not self.in_transaction:
                return
            if is_aborted(self.wrapper):  # PostgreSQL answers such a commit with a rollback.
                self._rollback()
            self._check_constraints()
            self._run(f"RELEASE {_SAVEPOINT}")
            self._run(_SAVEPOINT)

    def _rollback(self) -> None:
        if self.in_transaction:
            self._run(f"ROLLBACK TO {_SAVEPOINT}")

    def _check_constraints(self) -> None:
        """Check the constraints that wait for a commit, such as Django's foreign keys."""
        if self._is_postgres and (names := self._deferred_constraints):
            self._run(f"SET CONSTRAINTS {names} IMMEDIATE")
            self._run(f"SET CONSTRAINTS {names} DEFERRED")

    @cached_property
    def _deferred_constraints(self) -> str:
        return ", ".join(name for (name,) in self._run(_DEFERRED_CONSTRAINTS))

    def _run(self, sql: str) -> list[Any]:
        """Run `sql` on the driver's connection, so that Django does not count it as a query."""
        wrapper = self.wrapper
        with self._lock, wrapper.wrap_database_errors, closing(wrapper.connection.cursor()) as on:
            on.execute(sql)
            return list(on.fetchall()) if on.description else []


def is_aborted(connection: Any) -> bool:
    """Whether PostgreSQL rejects every statement on Django's `connection` until a rollback."""
    in_error = 3  # libpq's `PQTRANS_INERROR`.
    return bool(
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status == in_error
    )
