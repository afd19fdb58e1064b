"""The events of a circuit breaker, which users receive with `breaker.subscribe`.

Each class sets `kind`, the class of policy that emits it, and `type`, its name in the HTTP API for
operators. `routine` marks an event that every successful call emits. A *key* is a value such as a
tenant, for which the breaker keeps a separate state.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from seawall.core.events import Event
from seawall.policies.breaker.state import State


@dataclass(frozen=True)
class CircuitBreakerSuccess(Event):
    """A call that took `duration` seconds counted as a success."""

    kind, type, routine = "circuit_breaker", "SUCCESS", True
    duration: float


@dataclass(frozen=True)
class CircuitBreakerError(Event):
    """A call that took `duration` seconds counted as a failure.

    `error` is `None` if the call returned a result that counts as a failure.
    """

    kind, type = "circuit_breaker", "ERROR"
    duration: float
    error: Exception | None


@dataclass(frozen=True)
class CircuitBreakerIgnoredError(Event):
    """A call raised `error` after `duration` seconds. It is neither a success nor a failure."""

    kind, type = "circuit_breaker", "IGNORED_ERROR"
    duration: float
    error: Exception


@dataclass(frozen=True)
class CircuitBreakerNotPermitted(Event):
    """A call was rejected."""

    kind, type = "circuit_breaker", "NOT_PERMITTED"


@dataclass(frozen=True)
class CircuitBreakerStateTransition(Event):
    """The breaker moved from `from_state` to `to_state`."""

    kind, type = "circuit_breaker", "STATE_TRANSITION"
    from_state: State
    to_state: State


@dataclass(frozen=True)
class CircuitBreakerKeyStateTransition(Event):
    """The circuit of one `key` moved from `from_state` to `to_state`."""

    kind, type = "circuit_breaker", "KEY_STATE_TRANSITION"
    from_state: State
    to_state: State
    # Keys are often secrets, and events are often logged.
    key: Hashable = field(repr=False)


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
