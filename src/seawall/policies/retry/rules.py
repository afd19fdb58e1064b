"""Which errors a retry's settings retry, and how long they wait.

These are functions of the settings alone, so a queue can apply them to attempts that it counts in
a store.
"""

import time
from collections.abc import Callable
from typing import Any

from seawall.core.durations import SECOND, nanos
from seawall.core.errors import CallNotPermitted, PermanentError, Rejected
from seawall.core.log import log
from seawall.core.matching import matches, names_class_of
from seawall.core.settings import Duration
from seawall.policies.backoff import backoff
from seawall.policies.retry.settings import RetrySettings
from seawall.policies.retry_after import seconds_asked


def is_retryable(settings: RetrySettings, error: Exception) -> bool:
    """Whether `error` deserves another attempt, if any are left."""
    if isinstance(error, PermanentError) or matches(error, settings.ignore_exceptions):
        return False
    if isinstance(error, CallNotPermitted):
        return names_class_of(error, settings.retry_exceptions, Rejected)
    if not settings.retry_exceptions and settings.retry_exception_predicate is None:
        return True
    return matches(error, settings.retry_exceptions, settings.retry_exception_predicate)


def wait_after(
    settings: RetrySettings,
    attempt: int,
    outcome: Any,
    random: Callable[[], float],
    wall: Callable[[], int] = time.time_ns,
    asked: float = 0.0,
) -> int | None:
    """The nanoseconds to wait after `attempt` ended in `outcome`, an error or a bad result.

    `asked` is the seconds that the outcome is already known to ask for. Gives `None` if it asks
    for a longer wait than `max_retry_after`.
    """
    if isinstance(outcome, Rejected) and not isinstance(outcome, CallNotPermitted):
        asked = max(asked, outcome.retry_after or 0.0)
    elif settings.retry_after is not None:
        asked = max(asked, _asked_by(outcome, settings.retry_after, wall))
    if asked > settings.max_retry_after:
        return None
    if settings.interval_bi_function is None:
        cap = settings.exponential_max_wait_duration
        planned = backoff(settings, settings.wait_duration, cap, attempt, random)
    else:
        chosen = settings.interval_bi_function(attempt, outcome)
        planned = nanos(Duration().check("the result of interval_bi_function", chosen))
    if settings.enable_full_jitter:
        planned = int(planned * random())
    return max(planned, nanos(asked))


def _asked_by(outcome: Any, retry_after: Callable[[Any], object], wall: Callable[[], int]) -> float:
    try:
        return seconds_asked(retry_after(outcome), wall() / SECOND) or 0.0
    except Exception as error:
        # Usually an error with no response to read. That must not replace the caller's own error.
        log.warning("retry_after raised %s for a %s", type(error).__name__, type(outcome).__name__)
        return 0.0
