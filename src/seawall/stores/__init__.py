"""Stores: the databases that processes share, which are SQLite, PostgreSQL and Redis.

Users get one from `connect(url)`, and pass it as `store=`. Policies keep shared state in any of the
three. Queues, workflows and elections need SQLite or PostgreSQL. To read this package, start with
`base.py` and `sql.py`.
"""

from seawall.stores.audit import audit_trail
from seawall.stores.base import IncompatibleStore, Store
from seawall.stores.factory import connect

__all__ = ["IncompatibleStore", "Store", "audit_trail", "connect"]
