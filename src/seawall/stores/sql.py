"""The interface that SQLite and PostgreSQL share, and the migration of schemas.

A feature declares a `Schema` beside its SQL (see `dialect`), takes its store through `durable`, and
calls `store.ensure(SCHEMA)` before each operation. Timeouts are nanoseconds of real time.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.errors import ConfigError
from seawall.stores.base import TIMEOUT, IncompatibleStore, Store
from seawall.stores.dialect import Compiled, Dialect, table_name, translate
from seawall.stores.schema import Schema as Schema

if TYPE_CHECKING:
    from seawall.core.sharing import SharedState

T = TypeVar("T")

Parameters: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = list[tuple[Any, ...]]
Statement: TypeAlias = tuple[str, Parameters]
#: Runs one statement inside a transaction.
Execute: TypeAlias = Callable[[str, Parameters], Rows]

NO_PARAMETERS: Parameters = {}

_CREATE_VERSIONS = """CREATE TABLE IF NOT EXISTS {versions} (
    feature TEXT PRIMARY KEY, version BIGINT NOT NULL) {without_rowid}"""
_VERSION = "SELECT version FROM {versions} WHERE feature = :feature"
_SET_VERSION = """INSERT INTO {versions} VALUES (:feature, :version)
    ON CONFLICT (feature) DO UPDATE SET version = excluded.version"""


class SqlStore(Store):
    """A store that runs SQL. Whatever it has acknowledged is on disk."""

    #: The longest that an idle reader should leave between two looks.
    poll_interval: ClassVar[int]
    _dialect: ClassVar[Dialect]
    _clock: Clock = SYSTEM_CLOCK
    # Gives a row if the table `:name` exists.
    _FIND_TABLE: ClassVar[str]
    # Makes other migrations wait until this transaction ends.
    _LOCK_SCHEMAS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, description: str, namespace: str) -> None:
        super().__init__(description, namespace)
        self._compiled: dict[str, Compiled] = {}
        self._current: set[str] = set()

    @cached_property
    def shared(self) -> "SharedState":
        """For seawall's features: the state of shared policies."""
        from seawall.stores.shared_sql import SqlSharedState

        return SqlSharedState(self)

    def read(
        self, sql: str, parameters: Parameters = NO_PARAMETERS, *, timeout: int = TIMEOUT
    ) -> Rows:
        """Run a statement that changes nothing. It never waits for a writer."""
        return self.read_batch(((sql, parameters),), timeout=timeout)[0]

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

        A lease is renewed through one, so that it never waits in line behind other work.
        """

    def close(self) -> None:
        if "shared" in vars(self):
            self.shared.closing()
        self._threads.retire()

    def announcement(self, topic: str) -> list[Statement]:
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
        if schema.feature in self._current:
            return
        if self._stored_version(schema, timeout) < len(schema.migrations):
            self.transaction(lambda execute: self._migrate(schema, execute), timeout=timeout)
        self._current.add(schema.feature)

    def has(self, schema: Schema, *, timeout: int = TIMEOUT) -> bool:
        """Whether the feature was ever used here. A listing asks, so as to create nothing."""
        return schema.feature in self._current or self._stored_version(schema, timeout) > 0

    def _stored_version(self, schema: Schema, timeout: int) -> int:
        name = table_name(self.namespace, "versions")
        if not self.read(self._FIND_TABLE, {"name": name}, timeout=timeout):
            return 0
        return self._known(
            schema, self.read(_VERSION, {"feature": schema.feature}, timeout=timeout)
        )

    def _migrate(self, schema: Schema, execute: Execute) -> None:
        for sql in (*self._LOCK_SCHEMAS, _CREATE_VERSIONS):
            execute(sql, NO_PARAMETERS)
        version = self._known(schema, execute(_VERSION, {"feature": schema.feature}))
        for sql in schema.statements(self.engine, version):
            execute(sql, NO_PARAMETERS)
        execute(_SET_VERSION, {"feature": schema.feature, "version": len(schema.migrations)})

    def _known(self, schema: Schema, rows: Rows) -> int:
        version: int = rows[0][0] if rows else 0
        if version > len(schema.migrations):
            raise IncompatibleStore(
                f"the store {self.description} was written by a newer release of seawall: its "
                f"{schema.feature} tables have version {version}, and this release knows up to "
                f"{len(schema.migrations)}. Nothing was changed. Upgrade seawall"
            )
        return version

    def _compile(self, sql: str) -> Compiled:
        # Bounded by the source code: values go in parameters, never in the text.
        compiled = self._compiled.get(sql)
        if compiled is None:
            compiled = self._compiled[sql] = translate(sql, self._dialect, self.namespace)
        return compiled


def durable(store: object, owner: str) -> SqlStore:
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
