"""Exponential backoff and jitter, for a retry's waits and a breaker's time in the open state.

*Backoff* makes each wait longer than the one before: with a base of 1 s and a multiplier of 2, the
waits are 1, 2 and 4 s. *Jitter* changes each wait by a random share, so that clients do not all
retry at the same moment.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from seawall.core.durations import MAX_DURATION, MILLISECOND, nanos
from seawall.core.settings import Number

MULTIPLIER = Number(0, 1000, above=True)
JITTER = Number(0, 1, below=True)

#: For each setting that does nothing while a flag is off, that flag.
FLAG_OF = {
    "exponential_backoff_multiplier": "enable_exponential_backoff",
    "exponential_max_wait_duration": "enable_exponential_backoff",
    "exponential_max_wait_duration_in_open_state": "enable_exponential_backoff",
    "randomized_wait_factor": "enable_randomized_wait",
}


class BackoffSettings(Protocol):
    """The settings that `backoff` reads. Both the retry and the breaker have them."""

    @property
    def enable_exponential_backoff(self) -> bool: ...
    @property
    def exponential_backoff_multiplier(self) -> float: ...
    @property
    def enable_randomized_wait(self) -> bool: ...
    @property
    def randomized_wait_factor(self) -> float: ...


def with_implied_flags(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `values`, with backoff or jitter turned on if they configure it and omit its flag."""
    tuned = (name for name, value in values.items() if value is not None)
    return {**{FLAG_OF[name]: True for name in tuned if name in FLAG_OF}, **values}


def backoff(
    settings: BackoffSettings,
    base: float,
    cap: float | None,
    number: int,
    random: Callable[[], float],
) -> int:
    """Return the nanoseconds of wait `number`, counted from 1. `base` and `cap` are in seconds.

    The wait is multiplied, then randomized, then capped. As in Resilience4j, each step rounds down
    to whole milliseconds.
    """
    grows = settings.enable_exponential_backoff
    if not grows and not settings.enable_randomized_wait:
        return nanos(base)
    jitter = settings.randomized_wait_factor if settings.enable_randomized_wait else 0.0
    max_wait = nanos(cap) if grows and cap is not None else MAX_DURATION
    millis = nanos(base) // MILLISECOND
    for _ in range(number - 1 if grows else 0):
        grown = int(millis * settings.exponential_backoff_multiplier)
        # Stop once further growth could not change the answer, so that nothing overflows.
        if grown == millis or (grown > millis and millis * (1 - jitter) * MILLISECOND >= max_wait):
            break
        millis = grown
    if settings.enable_randomized_wait:
        millis = max(int(millis * (1 - jitter) + random() * (2 * jitter * millis + 1)), 1)
    return min(millis * MILLISECOND, max_wait)
