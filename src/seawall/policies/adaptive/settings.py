"""The settings and metrics of an adaptive bulkhead.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `AdaptiveBulkhead`, or write them in a configuration file. `policy.py`
explains what the policy does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seawall.core.durations import SECOND, DurationLike
from seawall.core.errors import ConfigError
from seawall.core.matchers import ExceptionEntry, ExceptionList
from seawall.core.policy import PolicySettings
from seawall.core.settings import Duration, Exceptions, Function, Integer, Number, setting
from seawall.policies.keywords import PolicyKeywords

_LIMIT = Integer(1, 100_000)


@dataclass(frozen=True, kw_only=True, slots=True)
class AdaptiveBulkheadSettings(PolicySettings):
    """The settings of an `AdaptiveBulkhead`. Durations are in seconds."""

    initial_limit: int = setting(
        20, _LIMIT, "The limit until there are measurements, within the two bounds."
    )
    min_limit: int = setting(1, _LIMIT, "The limit never falls below this.")
    max_limit: int = setting(1000, _LIMIT, "No more calls than this ever run at once.")
    latency_tolerance: float = setting(
        1.5, Number(1.1, 10), "The limit settles where calls take this many times their baseline."
    )
    probe_interval: float = setting(
        30.0, Duration(SECOND), "How often the baseline is measured while calls are rejected."
    )
    max_wait_duration: float = setting(0.0, Duration(), "How long a call waits for a permit.")
    overload_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "Errors that mean overload, besides timeouts, throttling and HTTP 503."
    )
    overload_predicate: Callable[[Any], object] | None = setting(
        None, Function("error_or_result"), "If it returns true, the outcome means overload too."
    )

    def check_consistency(self) -> None:
        if self.min_limit > self.max_limit:
            raise ConfigError(
                f"min_limit is {self.min_limit}, but must be from 1 to {self.max_limit}, "
                "the max_limit"
            )


class AdaptiveBulkheadKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `AdaptiveBulkhead`, for type checkers."""

    initial_limit: int
    min_limit: int
    max_limit: int
    latency_tolerance: float
    probe_interval: DurationLike
    max_wait_duration: DurationLike
    overload_exceptions: ExceptionList
    overload_predicate: Callable[[Any], object] | None


@dataclass(frozen=True, slots=True)
class AdaptiveBulkheadMetrics:
    """A snapshot of an `AdaptiveBulkhead`.

    `limit` and `available_concurrent_calls` are those for calls of normal priority. The latencies
    are in seconds, and `None` until they have been measured.
    """

    limit: int
    available_concurrent_calls: int
    running_calls: int
    waiting_calls: int
    rejected_calls: int
    baseline_latency: float | None
    recent_latency: float | None
