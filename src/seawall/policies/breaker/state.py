"""The states of a circuit breaker. Events and stores use them too."""

from enum import StrEnum


class State(StrEnum):
    """The state of a circuit breaker."""

    CLOSED = "CLOSED"
    OPEN = "OPEN"
    HALF_OPEN = "HALF_OPEN"
    DISABLED = "DISABLED"
    FORCED_OPEN = "FORCED_OPEN"
    METRICS_ONLY = "METRICS_ONLY"


#: The states that a breaker enters and leaves by itself. The others are set by hand.
AUTOMATIC = (State.CLOSED, State.OPEN, State.HALF_OPEN)
