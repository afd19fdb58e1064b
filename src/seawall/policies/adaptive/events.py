"""The events of an adaptive bulkhead.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators. A `routine` event is one
that every successful call emits.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class AdaptiveBulkheadCallPermitted(Event):
    """A call of this `priority` got a permit."""

    kind, type, routine = "adaptive_bulkhead", "CALL_PERMITTED", True
    priority: str


@dataclass(frozen=True)
class AdaptiveBulkheadCallRejected(Event):
    """A call of this `priority` was rejected."""

    kind, type = "adaptive_bulkhead", "CALL_REJECTED"
    priority: str


@dataclass(frozen=True)
class AdaptiveBulkheadCallFinished(Event):
    """A permitted call ended, however it ended, after `duration` seconds."""

    kind, type, routine = "adaptive_bulkhead", "CALL_FINISHED", True
    duration: float


@dataclass(frozen=True)
class AdaptiveBulkheadLimitChanged(Event):
    """The bulkhead changed its limit from `from_limit` to `to_limit`."""

    kind, type = "adaptive_bulkhead", "LIMIT_CHANGED"
    from_limit: int
    to_limit: int
