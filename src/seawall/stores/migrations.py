"""Creates a store's tables, and upgrades them when a new release of seawall needs that.

`SqlStore.ensure` runs this before a feature first uses its tables, and `seawall migrate` runs it on
demand. A *feature* is a part of seawall that has its own tables, such as queues. Its `Schema` lists
its migrations, and its *version* is the number of them that have run.

Two tables hold the state:
- `versions` has the current version of each feature.
- `migrations` has one row for each version that a release has migrated to. The row gives the oldest
  version that a release must know to use those tables. For example, if version 3 only adds a
  column, a release that knows version 2 keeps working during a deploy. A version with no such row
  is incompatible with every older release.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from threading import Lock
from typing import Any, ClassVar, Protocol

from seawall.core.durations import DAY, SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.threads.start import start_thread
from seawall.core.version import installed_version
from seawall.stores.base import IncompatibleStore, LockTimeout
from seawall.stores.dialect import NO_PARAMETERS, Execute, Parameters, Rows
from seawall.stores.schema import Schema

# For a migration that starts by itself. `seawall migrate` has no such limit.
_UPGRADE_TIMEOUT = 600 * SECOND
#: For one that an operator has started, and can interrupt. In effect there is no limit.
COMMAND_TIMEOUT = 7 * DAY
_PAUSE_AFTER_LOCK_TIMEOUT = SECOND

CREATE_VERSIONS = """CREATE TABLE IF NOT EXISTS {versions} (
    feature TEXT PRIMARY KEY, version BIGINT NOT NULL) {without_rowid}"""
_CREATE_MIGRATIONS = """CREATE TABLE IF NOT EXISTS {migrations} (
    feature TEXT NOT NULL, version BIGINT NOT NULL, oldest_compatible BIGINT NOT NULL,
    migrated_by TEXT NOT NULL, PRIMARY KEY (feature, version)) {without_rowid}"""
_VERSIONS = "SELECT feature, version FROM {versions}"
_VERSION = "SELECT version FROM {versions} WHERE feature = :feature"
_RECORD = """SELECT oldest_compatible, migrated_by FROM {migrations}
    WHERE feature = :feature AND version = :version"""
# The statements below hold their values as text, so that they can be printed as a script.
_REQUIRE_VERSION = """-- Fails with a duplicate key unless the stored version is %(stored)d.
INSERT INTO {versions} (feature, version) SELECT feature, version FROM {versions}
    WHERE feature = '%(feature)s' AND version <> %(stored)d"""
_WRITE_RECORDS = (
    """INSERT INTO {versions} (feature, version) VALUES ('%(feature)s', %(version)d)
    ON CONFLICT (feature) DO UPDATE SET version = excluded.version""",
    """INSERT INTO {migrations} (feature, version, oldest_compatible, migrated_by)
    VALUES ('%(feature)s', %(version)d, %(oldest)d, '%(release)s') ON CONFLICT DO NOTHING""",
)


class Engine(Protocol):
    """What migrations need of a store."""

    engine: ClassVar[str]
    description: str

    def read(self, sql: str, parameters: Parameters, *, timeout: int) -> Rows: ...

    def transaction(self, body: Callable[[Execute], Any], *, timeout: int) -> Any: ...

    def has_table(self, name: str, execute: Execute) -> bool: ...

    def migration_lock(self) -> list[str]: ...

    def before_migration(self) -> list[str]: ...

    def after_migration(self) -> list[str]: ...


class Migrations:
    """What one process knows about a store's tables. Its `dedicated` stores share this."""

    def __init__(self) -> None:
        #: The features whose tables are known to be compatible with this release.
        self.current: set[str] = set()
        #: The schemas that this process has used or is going to, by feature.
        self.registered: dict[str, Schema] = {}
        #: Whether `ensure` may run a migration after which the stored release cannot work.
        self.may_lock_out = True
        self.after_fork()
        register_after_fork(self)

    def ensure(self, store: Engine, schema: Schema, timeout: int) -> None:
        """Create or migrate the tables of `schema`. Raises `IncompatibleStore` if it may not."""
        self.registered[schema.feature] = schema
        stored = stored_version(store, schema, timeout)
        if stored == 0:
            store.transaction(partial(apply, store, schema), timeout=timeout)
            # Also tells the store where its new tables are.
            stored_version(store, schema, timeout)
        elif stored < schema.oldest_compatible and not self.may_lock_out:
            raise IncompatibleStore(
                f"the store {store.description} has the {schema.feature} tables of an older "
                "release, which cannot use them after a migration. Nothing was changed. Use that "
                "release's command, or stop its processes and run `seawall migrate`"
            )
        elif stored < schema.version:
            self._await_upgrade(store, schema, timeout)
        self.current.add(schema.feature)

    def pending(self, store: Engine, timeout: int) -> dict[str, int]:
        """Returns the stored version of each registered feature that needs a migration.

        It also notices a migration by another release since this process began to use the tables.
        """
        if self.current:
            rows = store.read(_VERSIONS, NO_PARAMETERS, timeout=timeout)
            versions = {row[0]: row[1] for row in rows}
            for feature, schema in list(self.registered.items()):
                if versions.get(feature) != schema.version and feature in self.current:
                    self._recheck(store, schema, timeout)
        found = {}
        for feature, schema in list(self.registered.items()):
            if feature in self.current:
                continue
            if (stored := stored_version(store, schema, timeout)) < schema.version:
                found[feature] = stored
            else:
                self.current.add(feature)
        return found

    def _recheck(self, store: Engine, schema: Schema, timeout: int) -> None:
        try:
            is_compatible = stored_version(store, schema, timeout) >= schema.version
        except IncompatibleStore:
            is_compatible = False
        if not is_compatible:
            self.current.discard(schema.feature)

    def _await_upgrade(self, store: Engine, schema: Schema, timeout: int) -> None:
        """Large tables can take longer than any caller waits, so a thread migrates them."""
        with self._lock:
            upgrade = self._upgrades.get(schema.feature)
            if upgrade is None or upgrade.done():
                upgrade = Future()
                start_thread("seawall-migrate", _upgrade, store, schema, upgrade)
                self._upgrades[schema.feature] = upgrade
        if not wait([upgrade], timeout / SECOND).done:
            raise StoreUnavailable(
                f"the store {store.description} is unavailable: its {schema.feature} tables are "
                f"being migrated, which has taken more than {describe(timeout)}"
            )
        upgrade.result()

    def after_fork(self) -> None:
        self._lock = Lock()
        self._upgrades: dict[str, Future[None]] = {}


def stored_version(store: Engine, schema: Schema, timeout: int) -> int:
    """Returns the version in the store, or 0. Raises `IncompatibleStore` if that is too new."""
    return _version(store, schema, partial(store.read, timeout=timeout))


def migrate(store: Engine, schema: Schema, timeout: int) -> None:
    """Bring the tables up to date in one transaction, which may take `timeout`."""
    deadline = time.monotonic_ns() + timeout
    warned = False
    while True:
        try:
            store.transaction(partial(apply, store, schema), timeout=deadline - time.monotonic_ns())
            return
        except LockTimeout:
            if time.monotonic_ns() + _PAUSE_AFTER_LOCK_TIMEOUT >= deadline:
                raise
        if not warned:
            warned = True
            log.warning("the migration of %s waits for an open transaction", store.description)
        time.sleep(_PAUSE_AFTER_LOCK_TIMEOUT / SECOND)


def apply(store: Engine, schema: Schema, execute: Execute) -> None:
    """Run the pending migrations in the transaction of `execute`. Other migrations wait for it."""
    for sql in store.migration_lock():
        execute(sql, NO_PARAMETERS)
    stored = _version(store, schema, execute)
    if stored < schema.version:
        changes = statements(store.engine, schema, stored)
        for sql in (*store.before_migration(), *changes, *store.after_migration()):
            execute(sql, NO_PARAMETERS)


def statements(engine: str, schema: Schema, stored: int) -> list[str]:
    """The statements that migrate from the version `stored`, and record it. None has parameters."""
    values = {
        "feature": schema.feature,
        "stored": stored,
        "version": schema.version,
        "oldest": schema.oldest_compatible,
        "release": installed_version(),
    }
    return [
        CREATE_VERSIONS,
        _CREATE_MIGRATIONS,
        _REQUIRE_VERSION % values,
        *schema.statements(engine, stored),
        *(sql % values for sql in _WRITE_RECORDS),
    ]


def _version(store: Engine, schema: Schema, execute: Execute) -> int:
    """Read the stored version. Raises `IncompatibleStore` if this release cannot use it."""
    if not store.has_table("versions", execute):
        return 0
    rows = execute(_VERSION, {"feature": schema.feature})
    stored: int = rows[0][0] if rows else 0
    if stored <= schema.version:
        return stored
    oldest, release = stored, "a newer release of seawall"
    if store.has_table("migrations", execute):
        for row in execute(_RECORD, {"feature": schema.feature, "version": stored}):
            oldest, release = row[0], f"{release} ({row[1]})"
    if oldest > schema.version:
        raise IncompatibleStore(
            f"the store {store.description} was written by {release}: its {schema.feature} tables "
            f"need a release that knows their version {oldest}, and this one knows up to "
            f"{schema.version}. Nothing was changed. Upgrade seawall"
        )
    return stored


def _upgrade(store: Engine, schema: Schema, outcome: Future[None]) -> None:
    try:
        migrate(store, schema, _UPGRADE_TIMEOUT)
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
