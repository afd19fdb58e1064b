"""The audit trail: who did what to a breaker, queue, job, workflow run or schedule, when and why.

The function that carries out an action also writes its entry, in the same database transaction. The
dashboard, the HTTP API and the command line write no entries. They only say where the action came
from, with `acting_from`.
"""

from seawall.core.audit.actors import (
    ActionKeywords,
    Actor,
    Author,
    acting_from,
    bulk_action,
    is_operator,
    user_at_host,
)
from seawall.core.audit.conditions import StateChanged, check_revision, with_last_action
from seawall.core.audit.entries import AuditEntry, AuditQuery, NewEntry

__all__ = [
    "ActionKeywords",
    "Actor",
    "AuditEntry",
    "AuditQuery",
    "Author",
    "NewEntry",
    "StateChanged",
    "acting_from",
    "bulk_action",
    "check_revision",
    "is_operator",
    "user_at_host",
    "with_last_action",
]
