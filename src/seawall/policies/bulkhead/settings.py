"""The settings and metrics of a bulkhead.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `Bulkhead`, or write them in a configuration file. `policy.py` explains what
the policy does.
"""

from dataclasses import dataclass

from seawall.core.durations import DurationLike
from seawall.core.settings import Duration, Integer, setting
from seawall.policies.keywords import PolicyKeywords
from seawall.policies.shared.settings import LEASE, SharedKeywords, SharedSettings


@dataclass(frozen=True, kw_only=True, slots=True)
class BulkheadSettings(SharedSettings):
    """The settings of a `Bulkhead`. Durations are seconds."""

    max_concurrent_calls: int = setting(25, Integer(0), "How many calls may run at once.")
    max_wait_duration: float = setting(0.0, Duration(), "How long a call waits for a permit.")
    lease: float = setting(10.0, LEASE, "With a store, how long a dead process keeps its permits.")


class BulkheadKeywords(PolicyKeywords, SharedKeywords, total=False):
    """The keyword arguments of `Bulkhead`, for type checkers."""

    max_concurrent_calls: int
    max_wait_duration: DurationLike
    lease: DurationLike


@dataclass(frozen=True, slots=True)
class BulkheadMetrics:
    """A bulkhead's free permits, its limit, its waiting calls and its keys in use."""

    available_concurrent_calls: int
    max_allowed_concurrent_calls: int
    waiting_calls: int
    keys: int = 0
