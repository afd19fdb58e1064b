"""Which errors a retry's settings retry, and how long they wait.

These are functions of the settings alone, so a queue can apply them to attempts that it counts in
a store.
"""

from collections.abc import Callable
from typing import Any

from seawall.core.durations import nanos
from seawall.core.errors import CallNotPermitted, PermanentError, Rejected
from seawall.core.matching import matches, names_class_of
from seawall.core.settings import Duration
from seawall.policies.backoff import backoff
from seawall.policies.retry.settings import RetrySettings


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
    settings: RetrySettings, attempt: int, outcome: Any, random: Callable[[], float]
) -> int | None:
    """The nanoseconds to wait after `attempt` ended in `outcome`, an error or a bad result.

    Gives `None` if the outcome asks for a longer wait than `max_retry_after`.
    """
    asked = 0.0
    if isinstance(outcome, Rejected) and not isinstance(outcome, CallNotPermitted):
        asked = outcome.retry_after or 0.0
    if asked > settings.max_retry_after:
        return None
    if settings.interval_bi_function is None:
        cap = settings.exponential_max_wait_duration
        planned = backoff(settings, settings.wait_duration, cap, attempt, random)
    else:
        chosen = settings.interval_bi_function(attempt, outcome)
        planned = nanos(Duration().check("the result of interval_bi_function", chosen))
    return max(planned, nanos(asked))
