"""The events of a bulkhead or a thread-pool bulkhead.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators. A `routine` event is one
that every successful call emits.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class BulkheadCallPermitted(Event):
    """A call got a permit or, in a pool, started to run."""

    kind, type, routine = "bulkhead", "CALL_PERMITTED", True


@dataclass(frozen=True)
class BulkheadCallRejected(Event):
    """A call was rejected."""

    kind, type = "bulkhead", "CALL_REJECTED"


@dataclass(frozen=True)
class BulkheadCallFinished(Event):
    """A permitted call ended, however it ended."""

    kind, type, routine = "bulkhead", "CALL_FINISHED", True
