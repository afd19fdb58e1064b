"""The events of a retry budget."""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class RetryBudgetExhausted(Event):
    """The retry or hedge named `spender` was denied an extra attempt."""

    kind, type = "retry_budget", "EXHAUSTED"
    spender: str
