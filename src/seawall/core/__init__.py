"""What all other packages build on: time, errors, events, waiting and the base classes of policies.

Users import the names below from `seawall`. To see how a policy runs around a call, start reading
at `guard.py`.
"""

from seawall.core import gevent_patch as gevent_patch  # `gevent_plugin` looks for it.
from seawall.core.attempt_number import current_attempt
from seawall.core.audit import AuditEntry, StateChanged
from seawall.core.classify import is_transient, register_error
from seawall.core.clock import Clock
from seawall.core.deadline import remaining
from seawall.core.errors import (
    BulkheadFull,
    CallNotPermitted,
    ConfigError,
    Later,
    MaxRetriesExceeded,
    MissingExtra,
    PermanentError,
    ProcessDied,
    QueueFull,
    Rejected,
    RequestNotPermitted,
    SeawallError,
    StoreUnavailable,
    TimeLimitExceeded,
)
from seawall.core.guard import Guard
from seawall.core.matchers import TRANSIENT, ExceptionMatcher
from seawall.core.policy import Policy

__all__ = [
    "TRANSIENT",
    "AuditEntry",
    "BulkheadFull",
    "CallNotPermitted",
    "Clock",
    "ConfigError",
    "ExceptionMatcher",
    "Guard",
    "Later",
    "MaxRetriesExceeded",
    "MissingExtra",
    "PermanentError",
    "Policy",
    "ProcessDied",
    "QueueFull",
    "Rejected",
    "RequestNotPermitted",
    "SeawallError",
    "StateChanged",
    "StoreUnavailable",
    "TimeLimitExceeded",
    "current_attempt",
    "is_transient",
    "register_error",
    "remaining",
]
