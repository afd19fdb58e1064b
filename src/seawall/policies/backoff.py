"""Growing and randomized waits, for a retry's pauses and a breaker's time in the open state."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from seawall.core.durations import MAX_DURATION, MILLISECOND, nanos
from seawall.core.settings import Number

MULTIPLIER = Number(0, 1000, above=True)
JITTER = Number(0, 1, below=True)

# Settings that do nothing while their flag is off.
_FLAGS = {
    "exponential_backoff_multiplier": "enable_exponential_backoff",
    "exponential_max_wait_duration": "enable_exponential_backoff",
    "exponential_max_wait_duration_in_open_state": "enable_exponential_backoff",
    "randomized_wait_factor": "enable_randomized_wait",
}


class BackoffSettings(Protocol):
    @property
    def enable_exponential_backoff(self) -> bool: ...
    @property
    def exponential_backoff_multiplier(self) -> float: ...
    @property
    def enable_randomized_wait(self) -> bool: ...
    @property
    def randomized_wait_factor(self) -> float: ...


def with_implied_flags(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn on backoff, or randomized waits, if `values` tunes them and does not set their flag."""
    tuned = (name for name, value in values.items() if value is not None)
    return {**{_FLAGS[name]: True for name in tuned if name in _FLAGS}, **values}


def backoff(
    settings: BackoffSettings,
    base: float,
    cap: float | None,
    number: int,
    random: Callable[[], float],
) -> int:
    """The nanoseconds of wait `number`, counted from 1: grow, then jitter, then cap.

    As in Resilience4j, every step is cut to whole milliseconds.
    """
    grows = settings.enable_exponential_backoff
    if not grows and not settings.enable_randomized_wait:
        return nanos(base)
    spread = settings.randomized_wait_factor if settings.enable_randomized_wait else 0.0
    ceiling = nanos(cap) if grows and cap is not None else MAX_DURATION
    millis = nanos(base) // MILLISECOND
    for _ in range(number - 1 if grows else 0):
        grown = int(millis * settings.exponential_backoff_multiplier)
        # Stop once further growth could not change the answer, so that nothing overflows.
        if grown == millis or (grown > millis and millis * (1 - spread) * MILLISECOND >= ceiling):
            break
        millis = grown
    if settings.enable_randomized_wait:
        millis = max(int(millis * (1 - spread) + random() * (2 * spread * millis + 1)), 1)
    return min(millis * MILLISECOND, ceiling)
