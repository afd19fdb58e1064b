"""`BorrowedStore`: a store for tests, which runs on the test framework's own connection.

Django's `TestCase` keeps each test in a transaction that it rolls back, or in a database that is
only in memory. No other connection could see that test's jobs. So seawall's Django support uses
this store in tests. Each operation runs in a savepoint of the open transaction, and never commits.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from seawall.core.durations import MILLISECOND
from seawall.stores.adapters import Query, adapt
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import query
from seawall.stores.dialect import Execute, quoted, table_name
from seawall.stores.sql import Parameters, Rows, SqlStore, Statement

T = TypeVar("T")

_FIND_TABLE = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = :name",
    "postgresql": "SELECT 1 WHERE to_regclass(quote_ident(:name)) IS NOT NULL",
}
_DEFERRED_TRIGGERS = """SELECT DISTINCT conname
    FROM pg_constraint JOIN pg_class t ON t.oid = conrelid
    WHERE condeferred AND starts_with(relname, :prefix) AND pg_table_is_visible(t.oid)"""


class BorrowedStore(SqlStore):
    """A SQL store whose connection belongs to somebody else.

    `borrow(timeout)` returns a context manager that gives sole use of the driver's connection. It
    raises `TimeoutError` if the connection is not free in time.
    """

    poll_interval = 5 * MILLISECOND

    def __init__(
        self,
        engine: str,
        description: str,
        namespace: str,
        borrow: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        if engine == "sqlite":
            from seawall.stores.sqlite import SqliteStore as Model
        else:
            from seawall.stores.postgres import PostgresStore as Model  # type: ignore[assignment]
        vars(self).update(engine=engine, _dialect=Model._dialect)
        super().__init__(description, namespace)
        self._borrow = borrow

    @property
    def ignores_conn(self) -> bool:
        return True

    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return self._use(lambda run: [run(*each) for each in statements], timeout)

    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return self.transaction(lambda run: [run(*each) for each in statements], timeout=timeout)

    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        def with_triggers(execute: Execute) -> T:
            result = body(execute)
            # The triggers that wait for the commit run now, since there will be none.
            prefix = {"prefix": table_name(self.namespace, "")}
            if names := ", ".join(quoted(name) for (name,) in execute(_DEFERRED_TRIGGERS, prefix)):
                execute(f"SET CONSTRAINTS {names} IMMEDIATE", {})
                execute(f"SET CONSTRAINTS {names} DEFERRED", {})
            return result

        return self._use(body if self.engine == "sqlite" else with_triggers, timeout)

    def _use(self, body: Callable[[Execute], T], timeout: int) -> T:
        try:
            with self._borrow(timeout) as conn:
                return self._in_savepoint(conn, body)
        except TimeoutError:
            raise self.timeout_error(timeout) from None

    def _in_savepoint(self, conn: Any, body: Callable[[Execute], T]) -> T:
        """Run `body` in a savepoint, so that an error undoes only its own statements."""
        adapter = adapt(conn)

        def execute(sql: str, parameters: Parameters) -> Rows:
            return query(self, adapter, sql, parameters).block()

        try:
            Query(adapter, "SAVEPOINT seawall").block()
            try:
                return body(execute)
            except BaseException:
                Query(adapter, "ROLLBACK TO seawall").block()
                raise
            finally:
                Query(adapter, "RELEASE seawall").block()
        except conn.Error as error:
            # The tables may have been created in a savepoint that was rolled back.
            self._current.clear()
            raise self.unavailable_error(str(error).strip().partition("\n")[0]) from None

    def dedicated(self) -> Self:
        return self

    def has_table(self, name: str, execute: Execute) -> bool:
        return bool(execute(_FIND_TABLE[self.engine], {"name": table_name(self.namespace, name)}))

    def _require_writable(self, timeout: int, pending: Mapping[str, int]) -> None:
        self.read("SELECT 1", timeout=timeout)
