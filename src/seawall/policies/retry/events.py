"""The events of a retry.

Users receive them with `subscribe` on the policy. Each event also has `policy`, the policy's name,
and `time`. `kind` and `type` name the event in the HTTP API for operators.
"""

from dataclasses import dataclass
from typing import Any

from seawall.core.events import Event


@dataclass(frozen=True)
class RetryScheduled(Event):
    """Attempt `attempts` failed with `error` or `result`. The next is in `wait` seconds."""

    kind, type = "retry", "RETRY"
    attempts: int
    wait: float
    error: Exception | None
    result: Any


@dataclass(frozen=True)
class RetrySuccess(Event):
    """A call succeeded after `attempts` failed ones, the last of them with `error`."""

    kind, type = "retry", "SUCCESS"
    attempts: int
    error: Exception | None


@dataclass(frozen=True)
class RetryError(Event):
    """The retry gave up after `attempts` attempts. `error` is `None` after a bad result."""

    kind, type = "retry", "ERROR"
    attempts: int
    error: Exception | None


@dataclass(frozen=True)
class RetryIgnoredError(Event):
    """A call raised an `error` that is not retried."""

    kind, type = "retry", "IGNORED_ERROR"
    error: Exception
