"""Decides which errors a retry repeats, and how long it waits.

`Retry` calls these functions after a failed attempt. They need only the settings, so queued jobs
and workflow steps use them too.

- An *outcome* is an attempt's error, or a *bad result*: one for which `result_predicate` is true.
- `wall()` returns the Unix time in nanoseconds.
"""

import time
from collections.abc import Callable
from typing import Any

from seawall.core import classify
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import CallNotPermitted, Rejected
from seawall.core.log import log
from seawall.core.matchers import matches, matches_all, names_class_of
from seawall.core.settings import Duration
from seawall.policies.backoff import backoff
from seawall.policies.retry.settings import RetrySettings

_MAY_BE_OPEN_BREAKERS = (CallNotPermitted, BaseExceptionGroup)


def is_retryable(settings: RetrySettings, error: Exception) -> bool:
    """Whether the settings retry `error`, provided that attempts are left."""
    meaning, ignored = classify.meaning_of(error), settings.ignore_exceptions
    if meaning.permanent or meaning.control_flow or (ignored and matches_all(error, ignored)):
        return False
    listed, predicate = settings.retry_exceptions, settings.retry_exception_predicate
    is_definite = meaning.definite
    if isinstance(error, _MAY_BE_OPEN_BREAKERS):
        if not (failures := _without_open_breakers(error)):
            return names_class_of(error, listed, Rejected)
        is_definite = all(map(classify.is_definite, failures))
    if listed or predicate is not None:
        return matches(error, listed, predicate)
    return not is_definite


def wait_after(
    settings: RetrySettings,
    attempt: int,
    outcome: Any,
    random: Callable[[], float],
    wall: Callable[[], int] = time.time_ns,
    asked: float = 0.0,
) -> int | None:
    """Return the nanoseconds to wait after `attempt` ended in `outcome`, an error or a bad result.

    `asked` is a `Retry-After`, in seconds, that the caller has already read. Returns `None` if the
    outcome asks for a longer wait than `max_retry_after`.
    """
    asked = asked_wait(settings, outcome, wall, asked)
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
    return max(planned, nanos(asked)) if asked else planned


def asked_wait(
    settings: RetrySettings, outcome: Any, wall: Callable[[], int], known: float = 0.0
) -> float:
    """Return the seconds that an error or a bad result asks to wait, and at least `known`."""
    now = wall() / SECOND
    if settings.retry_after is not None and not _has_own_wait(outcome):
        try:
            if (chosen := classify.seconds_asked(settings.retry_after(outcome), now)) is not None:
                return max(chosen, known)
        except Exception as error:
            # Usually an error with no response to read. That must not replace the caller's error.
            names = type(error).__name__, type(outcome).__name__
            log.warning("retry_after raised %s for a %s", *names)
    if known:
        return known
    if not isinstance(outcome, BaseException):
        return _asked_by_response(outcome, now)
    if not isinstance(outcome, _MAY_BE_OPEN_BREAKERS):
        return classify.requested_wait(outcome, now) or 0.0
    waits = (classify.requested_wait(each, now) for each in _without_open_breakers(outcome))
    return max((wait or 0.0 for wait in waits), default=0.0)


def _has_own_wait(outcome: Any) -> bool:
    """Whether `outcome` is a policy's rejection, which the user's `retry_after` does not read."""
    return isinstance(outcome, Rejected) and not isinstance(outcome, CallNotPermitted)


def _asked_by_response(response: Any, now: float) -> float:
    try:
        return classify.wait_in_headers(response.headers, now) or 0.0
    except Exception:  # Most results are not responses.
        return 0.0


def _without_open_breakers(error: BaseException) -> list[BaseException]:
    """Return the leaves of `error`, except `CallNotPermitted`. An open breaker must fail fast."""
    return [each for each in classify.leaves(error) if not isinstance(each, CallNotPermitted)]
