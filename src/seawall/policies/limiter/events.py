"""The events of a rate limiter.

Users receive them with `limiter.subscribe`. Each class sets `kind`, the class of policy that emits
it, and `type`, its name in the HTTP API for operators. `routine` marks an event that every
successful call emits. A *permit* is the right to make one call.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class RateLimiterSuccessfulAcquire(Event):
    """`permits` were granted."""

    kind, type, routine = "rate_limiter", "SUCCESSFUL_ACQUIRE", True
    permits: int


@dataclass(frozen=True)
class RateLimiterFailedAcquire(Event):
    """A request for `permits` was rejected."""

    kind, type = "rate_limiter", "FAILED_ACQUIRE"
    permits: int


@dataclass(frozen=True)
class RateLimiterDrained(Event):
    """`permits` unused permits were discarded."""

    kind, type = "rate_limiter", "DRAINED"
    permits: int
