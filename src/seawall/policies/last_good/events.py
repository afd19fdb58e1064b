"""The events of a last-good fallback.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class LastGoodServed(Event):
    """A result `age` seconds old replaced `error`, which is `None` after a bad result."""

    kind, type = "last_good", "SERVED"
    age: float
    error: Exception | None


@dataclass(frozen=True)
class LastGoodMissed(Event):
    """A call failed, and no result was kept for its arguments."""

    kind, type = "last_good", "MISSED"
    error: Exception | None
