"""The events of a chaos policy.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class ChaosErrorInjected(Event):
    """`error` was raised in place of a call."""

    kind, type = "chaos", "ERROR_INJECTED"
    error: Exception


@dataclass(frozen=True)
class ChaosLatencyInjected(Event):
    """A call is delayed by `duration` seconds."""

    kind, type = "chaos", "LATENCY_INJECTED"
    duration: float
