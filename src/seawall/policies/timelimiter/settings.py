"""The settings and metrics of a time limiter.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `TimeLimiter`, or write them in a configuration file. `policy.py` explains
what the policy does.
"""

from dataclasses import dataclass

from seawall.core.durations import DurationLike
from seawall.core.policy import PolicySettings
from seawall.core.settings import Boolean, Duration, Integer, setting
from seawall.policies.keywords import PolicyKeywords


@dataclass(frozen=True, kw_only=True, slots=True)
class TimeLimiterSettings(PolicySettings):
    """The settings of a `TimeLimiter`. Durations are in seconds."""

    timeout_duration: float = setting(1.0, Duration(), "How long the caller waits.")
    cancel_running_future: bool = setting(
        True, Boolean(), "Whether a timeout cancels a coroutine, or a call still queued in a pool."
    )
    inline: bool = setting(
        False, Boolean(), "Keep a plain function on the caller's thread, and only set the deadline."
    )
    max_abandoned_calls: int = setting(
        64, Integer(1), "While this many timed-out calls still run, new calls get `BulkheadFull`."
    )


class TimeLimiterKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `TimeLimiter`, for type checkers."""

    timeout_duration: DurationLike
    cancel_running_future: bool
    inline: bool
    max_abandoned_calls: int


@dataclass(frozen=True, slots=True)
class TimeLimiterMetrics:
    """The number of calls by outcome. `abandoned_calls` timed out and are still running."""

    successful_calls: int
    failed_calls: int
    timed_out_calls: int
    abandoned_calls: int
