"""The states of a circuit breaker, as `breaker.state`, its events and the database show them."""

from enum import StrEnum


class State(StrEnum):
    """The state of a circuit breaker.

    `CLOSED` admits calls, `OPEN` rejects them, and `HALF_OPEN` admits a few as a trial.
    `FORCED_OPEN` rejects every call. `DISABLED` and `METRICS_ONLY` admit every call and never open,
    but only the second has metrics.
    """

    CLOSED = "CLOSED"
    OPEN = "OPEN"
    HALF_OPEN = "HALF_OPEN"
    DISABLED = "DISABLED"
    FORCED_OPEN = "FORCED_OPEN"
    METRICS_ONLY = "METRICS_ONLY"


#: The states that a breaker enters and leaves by itself. The others are set by hand.
AUTOMATIC = (State.CLOSED, State.OPEN, State.HALF_OPEN)
