"""`audit_trail`: reads the list of operators' actions from a store of any kind.

An *action* is, for example, pausing a queue or forcing a circuit breaker open. Users call
`audit_trail`, and the dashboard calls `read`. A *durable* store (SQLite or PostgreSQL) has the
entries in a table. Redis has them beside its shared policies.
"""

from seawall.core.audit import AuditEntry, AuditQuery
from seawall.core.shared_state import shared_state
from seawall.stores import audit_sql
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore


def audit_trail(
    store: Store,
    *,
    kind: str | None = None,
    name: str | None = None,
    id: str | None = None,
    action: str | None = None,
    source: str | None = None,
    limit: int = 50,
    before: int | None = None,
) -> list[AuditEntry]:
    """List the actions in `store` that match every filter, newest first. See `AuditEntry`.

    For the next page, pass the last entry's `number` as `before`. This function blocks.
    """
    query = AuditQuery(kind, name, id, action, source, limit=limit)
    return read(store, (query if before is None else query._replace(before=before)).checked())


def read(store: Store, query: AuditQuery) -> list[AuditEntry]:
    """Return the entries that match `query`, newest first."""
    if isinstance(store, SqlStore) and store.is_durable:
        return audit_sql.read(store, query, TIMEOUT)
    return shared_state(store, "the audit trail").read_audit(query, TIMEOUT)
