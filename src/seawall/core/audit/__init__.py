"""The audit trail: who did what to a breaker, queue, job, run or schedule, when and why.

The function that carries out an action writes its entry, in the action's own transaction. The
dashboard, the actuator and the command line only say where the action came from: `acting_from`.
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
