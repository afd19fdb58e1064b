"""The events of the six policies: one class for each of Resilience4j's event types."""

from dataclasses import dataclass
from typing import Any

from seawall.core.events import Event
from seawall.policies.breaker.state import State

__all__ = [
    "BulkheadCallFinished",
    "BulkheadCallPermitted",
    "BulkheadCallRejected",
    "CircuitBreakerError",
    "CircuitBreakerFailureRateExceeded",
    "CircuitBreakerIgnoredError",
    "CircuitBreakerNotPermitted",
    "CircuitBreakerReset",
    "CircuitBreakerSlowCallRateExceeded",
    "CircuitBreakerStateTransition",
    "CircuitBreakerSuccess",
    "RateLimiterDrained",
    "RateLimiterFailedAcquire",
    "RateLimiterSuccessfulAcquire",
    "RetryError",
    "RetryIgnoredError",
    "RetryScheduled",
    "RetrySuccess",
    "TimeLimiterError",
    "TimeLimiterSuccess",
    "TimeLimiterTimeout",
]


@dataclass(frozen=True)
class RetryScheduled(Event):
    """Attempt `attempts` failed with `error` or `result`. The next is in `wait` seconds."""

    kind, type = "retry", "RETRY"
    attempts: int
    wait: float
    error: Exception | None
    result: Any


@dataclass(frozen=True)
class RetrySuccess(Event):
    """A call succeeded after `attempts` failed ones, the last of them with `error`."""

    kind, type = "retry", "SUCCESS"
    attempts: int
    error: Exception | None


@dataclass(frozen=True)
class RetryError(Event):
    """The retry gave up after `attempts` attempts. `error` is `None` after a bad result."""

    kind, type = "retry", "ERROR"
    attempts: int
    error: Exception | None


@dataclass(frozen=True)
class RetryIgnoredError(Event):
    """A call raised an `error` that is not retried."""

    kind, type = "retry", "IGNORED_ERROR"
    error: Exception


@dataclass(frozen=True)
class CircuitBreakerSuccess(Event):
    """A call that took `duration` seconds counted as a success."""

    kind, type, routine = "circuit_breaker", "SUCCESS", True
    duration: float


@dataclass(frozen=True)
class CircuitBreakerError(Event):
    """A call that took `duration` seconds counted as a failure. `error` is `None` for a result."""

    kind, type = "circuit_breaker", "ERROR"
    duration: float
    error: Exception | None


@dataclass(frozen=True)
class CircuitBreakerIgnoredError(Event):
    """A call raised, after `duration` seconds, an `error` that counts neither way."""

    kind, type = "circuit_breaker", "IGNORED_ERROR"
    duration: float
    error: Exception


@dataclass(frozen=True)
class CircuitBreakerNotPermitted(Event):
    """A call was refused."""

    kind, type = "circuit_breaker", "NOT_PERMITTED"


@dataclass(frozen=True)
class CircuitBreakerStateTransition(Event):
    """The breaker moved from `from_state` to `to_state`."""

    kind, type = "circuit_breaker", "STATE_TRANSITION"
    from_state: State
    to_state: State


@dataclass(frozen=True)
class CircuitBreakerReset(Event):
    """`reset()` was called."""

    kind, type = "circuit_breaker", "RESET"


@dataclass(frozen=True)
class CircuitBreakerFailureRateExceeded(Event):
    """The failure `rate`, a percentage, reached its threshold."""

    kind, type = "circuit_breaker", "FAILURE_RATE_EXCEEDED"
    rate: float


@dataclass(frozen=True)
class CircuitBreakerSlowCallRateExceeded(Event):
    """The slow-call `rate`, a percentage, reached its threshold."""

    kind, type = "circuit_breaker", "SLOW_CALL_RATE_EXCEEDED"
    rate: float


@dataclass(frozen=True)
class RateLimiterSuccessfulAcquire(Event):
    """`permits` were granted."""

    kind, type, routine = "rate_limiter", "SUCCESSFUL_ACQUIRE", True
    permits: int


@dataclass(frozen=True)
class RateLimiterFailedAcquire(Event):
    """A request for `permits` was refused."""

    kind, type = "rate_limiter", "FAILED_ACQUIRE"
    permits: int


@dataclass(frozen=True)
class RateLimiterDrained(Event):
    """`permits` unused permits were thrown away."""

    kind, type = "rate_limiter", "DRAINED"
    permits: int


@dataclass(frozen=True)
class BulkheadCallPermitted(Event):
    """A call got a permit or, in a pool, started to run."""

    kind, type, routine = "bulkhead", "CALL_PERMITTED", True


@dataclass(frozen=True)
class BulkheadCallRejected(Event):
    """A call was refused."""

    kind, type = "bulkhead", "CALL_REJECTED"


@dataclass(frozen=True)
class BulkheadCallFinished(Event):
    """A permitted call ended, however it ended."""

    kind, type, routine = "bulkhead", "CALL_FINISHED", True


@dataclass(frozen=True)
class TimeLimiterSuccess(Event):
    """A call returned in time."""

    kind, type, routine = "time_limiter", "SUCCESS", True


@dataclass(frozen=True)
class TimeLimiterTimeout(Event):
    """A call ran out of time."""

    kind, type = "time_limiter", "TIMEOUT"


@dataclass(frozen=True)
class TimeLimiterError(Event):
    """A call raised `error` in time."""

    kind, type = "time_limiter", "ERROR"
    error: Exception
