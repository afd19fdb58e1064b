"""`seawall.django.store()`: keeps seawall's data in one of the project's `DATABASES`.

Users pass this store as `store=`. It is lazy: it forwards to a real store, its *target*, which it
opens on first use. So it can be created at import, and it follows Django's switch to a test
database.

The target has its own connections. Only work that is enqueued inside `atomic()` goes through
Django's connection, so that it commits with that transaction.
"""

from functools import cached_property
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections

from seawall.core.errors import ConfigError
from seawall.core.orm import django_db
from seawall.core.waits import Steps
from seawall.django import conf, under_test
from seawall.django.database_urls import url_of, why_unusable
from seawall.stores.base import Store
from seawall.stores.factory import checked_namespace, checked_pool_size, open_store
from seawall.stores.lazy import LazyStore
from seawall.stores.sql import SqlStore


def store(using: str | None = None) -> SqlStore:
    """Return the store in the database `using`. The default is `SEAWALL["DATABASE"]`.

    Inside `atomic()`, its jobs, runs and signals commit or roll back with the block. In a test, it
    is in the test database. Nothing is read or opened until the store is used.
    """
    return _stores.get(using) or _stores.setdefault(using, DjangoStore(using))


def store_if_usable() -> SqlStore | None:
    """Return the default store, or `None` for a project whose database cannot be one."""
    default = store()
    return default if under_test.is_active() or _stores[None].is_usable else None


def store_in(alias: str) -> "DjangoStore | None":
    """Return the default store or one that the project has declared, if it is in `alias`."""
    store()
    return next((each for each in list(_stores.values()) if each.alias == alias), None)


_stores: dict[str | None, "DjangoStore"] = {}


class DjangoStore(LazyStore):
    """Forwards to a store for what `DATABASES` says now, which a test run changes."""

    joins_transactions = True

    def __init__(self, using: str | None) -> None:
        super().__init__(self.open_new, "")
        del self.namespace  # The settings may not be loaded yet.
        self._using = using
        self._address: tuple[Any, ...] = ()

    @cached_property
    def namespace(self) -> str:  # type: ignore[override]
        return checked_namespace(conf.option("NAMESPACE"))

    @cached_property
    def alias(self) -> str:
        """The store's key in `DATABASES`."""
        alias: str = self._using or conf.option("DATABASE")
        if alias not in connections.settings:
            raise ConfigError(f"DATABASES has no database {alias!r} for seawall's store")
        return alias

    @property
    def is_usable(self) -> bool:
        """Whether the database can be a store."""
        return why_unusable(connections.create_connection(self.alias)) is None

    def open_new(self) -> Store:
        """Open a store with connections of its own. The caller closes it."""
        pool_size = checked_pool_size(conf.option("POOL_SIZE"))
        return open_store(
            url_of(connections.create_connection(self.alias)), self.namespace, True, pool_size
        )

    def own_target(self) -> Store:
        """Return the test's store, or else one for the database that the settings name now."""
        if under_test.is_active():
            if not apps.is_installed("seawall.django"):
                raise ConfigError("for tests, add 'seawall.django' to INSTALLED_APPS")
            if (borrowed := under_test.store_for(self.alias, self.namespace)) is not None:
                return borrowed
            under_test.open_stores.add(self)
        database = connections.settings[self.alias]
        address = database["NAME"], database["HOST"], database["PORT"], database["PASSWORD"]
        if address != self._address:
            self.forget_target()
            self._address = address
        return super().own_target()

    def shared_target(self) -> Store:
        if under_test.is_active() and not self.is_redirected:
            return under_test.store_for_policies()
        return self.target()

    def open_transaction(self) -> Steps[object]:
        if self.is_redirected:
            return None
        return (yield _OpenTransaction(self.alias))


class _OpenTransaction(NamedTuple):
    """A `Wait` for the caller's connection to `alias`, or `None` if it has no transaction."""

    alias: str

    def block(self) -> Any:
        if self.alias not in django_db.open_transactions():
            return None
        connection = connections[self.alias]
        if under_test.is_in_atomic(self.alias):
            # A test's store does not use it, but must raise `OutsideTransaction` all the same.
            connection.ensure_connection()
        return connection

    async def wait(self) -> Any:
        # A coroutine is in a transaction if `async_to_sync` called it inside `atomic()`.
        return await sync_to_async(self.block)()
