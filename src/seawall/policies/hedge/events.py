"""The events of a hedge.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class HedgeStarted(Event):
    """Hedge `number` of a call, counted from 1, started `elapsed` seconds into the call."""

    kind, type = "hedge", "STARTED"
    number: int
    elapsed: float


@dataclass(frozen=True)
class HedgeWon(Event):
    """Hedge `number` returned the result, `elapsed` seconds into the call."""

    kind, type = "hedge", "WON"
    number: int
    elapsed: float


@dataclass(frozen=True)
class HedgeSuppressed(Event):
    """A hedge was due but did not start. `limit` names the setting that prevented it.

    It is "arguments" if two attempts could not share an argument, such as a file or a cursor.
    """

    kind, type = "hedge", "SUPPRESSED"
    limit: str
