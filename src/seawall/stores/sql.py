"""The interface that SQLite and PostgreSQL share.

A feature declares a `Schema` beside its SQL (see `dialect`), takes its store through
`require_durable`, and calls `store.ensure(SCHEMA)` before each operation. Timeouts are nanoseconds
of real time.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.errors import ConfigError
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

if TYPE_CHECKING:
    from seawall.core.shared_state import SharedState

__all__ = [
    "NO_PARAMETERS",
    "Execute",
    "Parameters",
    "Rows",
    "Schema",
    "SqlStore",
    "Statement",
    "require_durable",
]

T = TypeVar("T")


class SqlStore(Store):
    """A store that runs SQL. Whatever it has acknowledged is on disk."""

    #: The longest that an idle reader should leave between two looks.
    poll_interval: ClassVar[int]
    _dialect: ClassVar[Dialect]
    _clock: Clock = SYSTEM_CLOCK

    def __init__(
        self,
        description: str,
        namespace: str,
        parent: "SqlStore | None" = None,
        max_threads: int = DEFAULT_POOL_SIZE,
    ) -> None:
        """`parent` is the store of which this is a `dedicated` one."""
        super().__init__(description, namespace, max_threads)
        self._translator: Translator = (
            parent._translator if parent else Translator(self._dialect, namespace)
        )
        self._migrations: Migrations = parent._migrations if parent else Migrations()
        self._compile = self._translator.compile
        self._current = self._migrations.current

    @cached_property
    def shared(self) -> "SharedState":
        """For seawall's features: the state of shared policies."""
        from seawall.stores.shared_sql import SCHEMA, shared_state_of

        self.register_schemas(SCHEMA)
        return shared_state_of(self)

    def read(
        self, sql: str, parameters: Parameters = NO_PARAMETERS, *, timeout: int = TIMEOUT
    ) -> Rows:
        """Run a statement that changes nothing. It never waits for a writer."""
        return self.read_batch(((sql, parameters),), timeout=timeout)[0]

    def read_advisory(self, sql: str, parameters: Parameters, *, timeout: int = TIMEOUT) -> Rows:
        """Like `read`, for a caller that acknowledges no work on the strength of the answer.

        It may take 50 ms to notice that the store's file was deleted.
        """
        return self.read(sql, parameters, timeout=timeout)

    @abstractmethod
    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        """Like `read`, for several statements in one round trip. They share no snapshot."""

    def execute(
        self, sql: str, parameters: Parameters = NO_PARAMETERS, *, timeout: int = TIMEOUT
    ) -> Rows:
        """Run and commit one statement. Use `RETURNING` to learn what it changed."""
        return self.batch(((sql, parameters),), timeout=timeout)[0]

    @abstractmethod
    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        """Run statements as one transaction, in one round trip, and give the rows of each.

        Each statement sees what was committed before it began, so one can take a lock and the next
        can count. On PostgreSQL it is sent in one piece, up to 8 kB, so that a client that is
        paused meanwhile holds no lock. For larger batches and replies, there is `unblock`.
        """

    @abstractmethod
    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        """Run `body(execute)` as one transaction, which an error rolls back.

        Prefer `batch`: here a paused client keeps its locks, on PostgreSQL until `timeout` has
        passed. `body` runs again after a deadlock, and must not use the store in any other way.
        """

    @abstractmethod
    def dedicated(self) -> Self:
        """The same store through connections and threads of its own, which its taker closes.

        A lease is renewed through one, so that it never waits in line behind other work. If the
        server refuses it a connection, it borrows one, ahead of that other work.
        """

    def close(self) -> None:
        if "shared" in vars(self):
            self.shared.before_close()
        self.thread_pool.stop_idle_threads()

    def notify_statements(self, topic: str) -> list[Statement]:
        """Statements to add to a batch, so that listeners hear of `topic` when it commits.

        It is only a hint, and left out if one was given just now: a listener must also poll, and
        more often for a while after it has heard something.
        """
        return []

    def listen(self, heard: Callable[[str], None]) -> Callable[[], None]:
        """Have `heard(topic)` called for announcements. Returns the function that ends this."""
        return lambda: None

    def unblock(self) -> None:
        """Free the locks of a client that has frozen in a large batch. Call it now and then."""

    def ensure(self, schema: Schema, *, timeout: int = TIMEOUT) -> None:
        """Create or migrate the tables of `schema`. Free once it has succeeded."""
        if schema.feature not in self._current:
            self._migrations.ensure(self, schema, timeout)

    def protect_older_releases(self) -> None:
        """Have `ensure` refuse a migration that locks out the release which wrote the tables."""
        self._migrations.may_lock_out = False

    def register_schemas(self, *schemas: Schema) -> None:
        """Have `ping` fail unless these tables fit this release or can be made to. Does no I/O."""
        self._migrations.wanted.update((schema.feature, schema) for schema in schemas)

    def has(self, schema: Schema, *, timeout: int = TIMEOUT) -> bool:
        """Whether the feature was ever used here. A listing asks, so as to create nothing."""
        return schema.feature in self._current or stored_version(self, schema, timeout) > 0

    def sql_text(self, sql: str) -> str:
        """A statement that has no parameters, in the engine's own words."""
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
    """`store`, if it can keep fences and acknowledged work for `owner`, as in "queue 'emails'"."""
    if isinstance(store, SqlStore):
        return store
    if isinstance(store, Store):
        raise ConfigError(
            f"{owner} cannot be kept in {store.description}, because "
            f"{store._not_durable_because}. Use SQLite or PostgreSQL"
        )
    # The value is not shown: it is most likely the URL.
    raise ConfigError(
        f"{owner}: store is a {type(store).__name__}, but must come from seawall.connect(url)"
    )
