"""Where shared state and durable work are kept: SQLite, PostgreSQL and Redis."""

from seawall.stores.base import IncompatibleStore, Store
from seawall.stores.factory import connect

__all__ = ["IncompatibleStore", "Store", "connect"]
