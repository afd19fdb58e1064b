"""The events of a shared policy that loses its store, or gets it back.

A circuit breaker, a rate limiter or a bulkhead is *shared* if it has a *store*: a database through
which processes keep one common state. Users receive these events with `subscribe` on the policy.
The setting `on_store_error` says what happens to calls in between.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class StoreLost(Event):
    """A shared policy's store is down, for `reason`. The policy now follows `on_store_error`."""

    kind, type = "store", "STORE_LOST"
    reason: str
    on_store_error: str


@dataclass(frozen=True)
class StoreRecovered(Event):
    """A shared policy uses its store again. `outage` is how many seconds it was down."""

    kind, type = "store", "STORE_RECOVERED"
    outage: float
