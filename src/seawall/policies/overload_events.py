"""The events of hedges, budgets and the other overload controls."""

from dataclasses import dataclass

from seawall.core.events import Event

__all__ = [
    "AdaptiveBulkheadCallFinished",
    "AdaptiveBulkheadCallPermitted",
    "AdaptiveBulkheadCallRejected",
    "AdaptiveBulkheadLimitChanged",
    "ChaosErrorInjected",
    "ChaosLatencyInjected",
    "HedgeStarted",
    "HedgeSuppressed",
    "HedgeWon",
    "LastGoodMissed",
    "LastGoodServed",
    "RetryBudgetExhausted",
]


@dataclass(frozen=True)
class RetryBudgetExhausted(Event):
    """The retry or hedge named `spender` was denied an extra attempt."""

    kind, type = "retry_budget", "EXHAUSTED"
    spender: str


@dataclass(frozen=True)
class HedgeStarted(Event):
    """Hedge `number` of a call, counted from 1, started `elapsed` seconds into the call."""

    kind, type = "hedge", "STARTED"
    number: int
    elapsed: float


@dataclass(frozen=True)
class HedgeWon(Event):
    """Hedge `number` gave the answer, `elapsed` seconds into the call."""

    kind, type = "hedge", "WON"
    number: int
    elapsed: float


@dataclass(frozen=True)
class HedgeSuppressed(Event):
    """A hedge was due but did not start. `limit` names the setting that held it back."""

    kind, type = "hedge", "SUPPRESSED"
    limit: str


@dataclass(frozen=True)
class AdaptiveBulkheadCallPermitted(Event):
    """A call of this `priority` got a permit."""

    kind, type, routine = "adaptive_bulkhead", "CALL_PERMITTED", True
    priority: str


@dataclass(frozen=True)
class AdaptiveBulkheadCallRejected(Event):
    """A call of this `priority` was refused."""

    kind, type = "adaptive_bulkhead", "CALL_REJECTED"
    priority: str


@dataclass(frozen=True)
class AdaptiveBulkheadCallFinished(Event):
    """A permitted call ended, however it ended, after `duration` seconds."""

    kind, type, routine = "adaptive_bulkhead", "CALL_FINISHED", True
    duration: float


@dataclass(frozen=True)
class AdaptiveBulkheadLimitChanged(Event):
    """What the bulkhead measured moved its limit from `from_limit` to `to_limit`."""

    kind, type = "adaptive_bulkhead", "LIMIT_CHANGED"
    from_limit: int
    to_limit: int


@dataclass(frozen=True)
class ChaosErrorInjected(Event):
    """`error` was raised in place of a call."""

    kind, type = "chaos", "ERROR_INJECTED"
    error: Exception


@dataclass(frozen=True)
class ChaosLatencyInjected(Event):
    """A call is held back for `duration` seconds."""

    kind, type = "chaos", "LATENCY_INJECTED"
    duration: float


@dataclass(frozen=True)
class LastGoodServed(Event):
    """A result `age` seconds old stood in for `error`, which is `None` after a bad result."""

    kind, type = "last_good", "SERVED"
    age: float
    error: Exception | None


@dataclass(frozen=True)
class LastGoodMissed(Event):
    """A call failed, and no result was kept for its arguments."""

    kind, type = "last_good", "MISSED"
    error: Exception | None
