"""The events of a retry budget.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class RetryBudgetExhausted(Event):
    """The retry or hedge named `spender` was denied an extra attempt."""

    kind, type = "retry_budget", "EXHAUSTED"
    spender: str
