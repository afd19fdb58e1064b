"""The events of a rate limiter."""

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
