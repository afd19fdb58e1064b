"""The events of stores and shared policies."""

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
