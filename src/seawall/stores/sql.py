"""`SqlStore`: the base class of the SQLite and PostgreSQL stores.

Queues, workflows and elections run all their SQL through this interface: `read` for queries, and
`execute`, `batch` or `transaction` for writes.

A *feature* is a part of seawall that has its own tables, such as queues or elections. It declares
the tables in a `Schema`, and writes its SQL as `dialect.py` describes. It checks its store with
`require_durable`, and calls `store.ensure(SCHEMA)` before each operation.

Timeouts are nanoseconds of real time.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self, TypeVar

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.errors import ConfigError
from seawall.core.shared_state import SharedState
from seawall.core.waits import Steps, ready
from seawall.stores.base import DEFAULT_POOL_SIZE, TIMEOUT, Store
from seawall.stores.dialect import (
    NO_PARAMETERS,
    Dialect,
    Execute,
    Parameters,
    Rows,
    Statement,
    Translator,
)
from seawall.stores.migrations import Migrations, stored_version
from seawall.stores.schema import Schema

__all__ = ["Parameters", "Rows", "Schema", "SqlStore", "Statement", "require_durable"]

T = TypeVar("T")


class SqlStore(Store):
    """A store that runs SQL. Whatever it has acknowledged is on disk."""

    #: The longest that an idle reader should wait between two polls.
    poll_interval: ClassVar[int]
    #: Whether work that is given no `conn=` must ask `open_transaction` for one.
    joins_transactions = False
    _dialect: ClassVar[Dialect]
    _shared_state_class: Callable[["SqlStore"], SharedState]
    _clock: Clock = SYSTEM_CLOCK

    def __init__(
        self,
        description: str,
        namespace: str,
        parent: "SqlStore | None" = None,
        max_threads: int = DEFAULT_POOL_SIZE,
    ) -> None:
        """`parent` is set only by `dedicated()`, to the store on which it was called."""
        super().__init__(description, namespace, max_threads)
        self._translator: Translator = (
            parent._translator if parent else Translator(self._dialect, namespace)
        )
        self._migrations: Migrations = parent._migrations if parent else Migrations()
        self._compile = self._translator.compile
        self._current = self._migrations.current

    @cached_property
    def shared(self) -> SharedState:
        """For seawall's features: the state of shared policies."""
        return self._shared_state_class(self)

    def resolve(self) -> "SqlStore":
        """Return the store that does this one's work now, which is itself unless it is lazy.

        The result can change between tests. So a cache of the database's contents must be kept for
        each result, and not for this store.
        """
        return self

    @property
    def clock(self) -> Clock:
        """The clock of this process that the store's time follows. A test may replace it."""
        return self._clock

    @property
    def is_durable(self) -> bool:
        return True

    @property
    def ignores_conn(self) -> bool:
        """Whether a test has replaced the database, so that no `conn=` can be joined."""
        return False

    def open_transaction(self) -> Steps[object]:
        """Return the application's connection, if the caller is in a transaction on it."""
        return ready(None)

    def read(
        self, sql: str, parameters: Parameters = NO_PARAMETERS, *, timeout: int = TIMEOUT
    ) -> Rows:
        """Run a statement that changes nothing. It never waits for a writer."""
        return self.read_batch(((sql, parameters),), timeout=timeout)[0]

    def read_advisory(self, sql: str, parameters: Parameters, *, timeout: int = TIMEOUT) -> Rows:
        """Like `read`, but it may take 50 ms to notice that the store's file was deleted.

        So never use its result to tell a caller that work is stored.
        """
        return self.read(sql, parameters, timeout=timeout)

    @abstractmethod
    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        """Like `read`, for several statements in one round trip. Each has its own snapshot."""

    def execute(
        self, sql: str, parameters: Parameters = NO_PARAMETERS, *, timeout: int = TIMEOUT
    ) -> Rows:
        """Run and commit one statement. Use `RETURNING` to learn what it changed."""
        return self.batch(((sql, parameters),), timeout=timeout)[0]

    @abstractmethod
    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        """Run statements as one transaction, in one round trip, and return the rows of each.

        Each statement sees what was committed before it began, so one can take a lock and the next
        can count.

        On PostgreSQL, a batch of up to 8 kB is sent in one piece, so a client that is paused holds
        no lock. A client that is paused during a larger batch or reply does, until `unblock` runs.
        """

    @abstractmethod
    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        """Run `body(execute)` as one transaction, which an error rolls back.

        Prefer `batch`: here a paused client keeps its locks, on PostgreSQL until `timeout` has
        passed. `body` runs again after a deadlock, and must not use the store in any other way.
        """

    @abstractmethod
    def dedicated(self) -> Self:
        """Return a store for the same database, with its own connections and threads.

        The caller must close it. Lease renewals use it, so that they never wait behind other work.
        If the server refuses a new connection, it borrows one from this store, with priority.
        """

    def close(self) -> None:
        if "shared" in vars(self):
            self.shared.before_close()
        self.thread_pool.stop_idle_threads()

    def notify_statements(self, topic: str) -> list[Statement]:
        """Return statements to add to a batch, which notify listeners of `topic` at its commit.

        A notification is only a hint: it is not sent if another was sent a moment ago. So a
        listener must also poll, and poll more often for a while after each notification.
        """
        return []

    def listen(self, on_notification: Callable[[str], None]) -> Callable[[], None]:
        """Call `on_notification(topic)` for each notification. Returns a function to stop."""
        return lambda: None

    def unblock(self) -> None:
        """Release the locks of a client that has frozen in a large batch. Call it periodically."""

    def ensure(self, schema: Schema, *, timeout: int = TIMEOUT) -> None:
        """Create or migrate the tables of `schema`. After one success, it does no I/O."""
        if schema.feature not in self._current:
            self._migrations.ensure(self, schema, timeout)

    def protect_older_releases(self) -> None:
        """Make `ensure` raise if older releases could not use the tables after its migration."""
        self._migrations.may_lock_out = False

    def register_schemas(self, *schemas: Schema) -> None:
        """Make `ping` fail unless these tables are usable or can be migrated. Does no I/O."""
        self._migrations.registered.update((schema.feature, schema) for schema in schemas)

    def has(self, schema: Schema, *, timeout: int = TIMEOUT) -> bool:
        """Return whether the feature's tables exist. Unlike `ensure`, it never creates them."""
        return schema.feature in self._current or stored_version(self, schema, timeout) > 0

    def sql_text(self, sql: str) -> str:
        """Translate a statement that has no parameters into the engine's own SQL."""
        return self._compile(sql).text

    @abstractmethod
    def has_table(self, name: str, execute: Execute) -> bool:
        """For migrations: whether the namespace has the table `{name}`."""

    def migration_lock(self) -> list[str]:
        """For migrations: statements that make other migrations wait for this transaction."""
        return []

    def before_migration(self) -> list[str]:
        """For migrations: statements that prepare this transaction to change tables."""
        return []

    def after_migration(self) -> list[str]:
        """For migrations: statements that follow the changes, in the same transaction."""
        return []

    def send_ping(self, timeout: int) -> None:
        self._require_writable(timeout, self._migrations.pending(self, timeout))

    @abstractmethod
    def _require_writable(self, timeout: int, pending: Mapping[str, int]) -> None:
        """Raise unless this process may write, and migrate the `pending` features' versions."""


def require_durable(store: object, owner: str) -> SqlStore:
    """Return `store` if it is a SQL store, and so durable. Otherwise raise `ConfigError`.

    `owner` is for the message, as in "queue 'emails'".
    """
    if isinstance(store, SqlStore):
        return store
    if isinstance(store, Store):
        raise ConfigError(
            f"{owner} cannot be kept in {store.description}, because a failover or an eviction "
            "can repeat a fence and lose acknowledged work. Use SQLite or PostgreSQL"
        )
    # The value is not shown: it is most likely the URL.
    raise ConfigError(
        f"{owner}: store is a {type(store).__name__}, but must come from seawall.connect(url)"
        + " or seawall.django.store()" * ("seawall.django" in sys.modules)
    )
