"""The events of a time limiter.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators. A `routine` event is one
that every successful call emits.
"""

from dataclasses import dataclass

from seawall.core.events import Event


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
