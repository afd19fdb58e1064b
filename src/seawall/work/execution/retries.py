"""Decides whether a failed attempt is retried, and when. Jobs and steps share these rules.

A worker asks a `RetryRules` after each failure. The default rules are at the end of this file. If
the user gave a `retry=`, its settings decide. Otherwise a transient error is retried for a long
time, and does not count toward `max_attempts`. So an outage does not use up the attempts that a job
needs to survive the death of its worker.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.clock import Clock
from seawall.core.durations import DAY, MILLISECOND, SECOND
from seawall.core.errors import MaxRetriesExceeded
from seawall.policies.retry.policy import Retry
from seawall.policies.retry.rules import is_retryable, wait_after
from seawall.policies.retry.settings import RetrySettings
from seawall.work.execution.later import without_later

_FIRST_WAIT = 500 * MILLISECOND
_JITTER = 0.25


class RetrySchedule:
    """The waits after transient errors. They double up to `max_wait`, and last at least `span`."""

    def __init__(self, span: int, max_wait: int) -> None:
        self.waits = [_FIRST_WAIT]
        total = _FIRST_WAIT
        while total * (1 - _JITTER) < span:
            self.waits.append(min(self.waits[-1] * 2, max_wait))
            total += self.waits[-1]


class RetryDecision(NamedTuple):
    """The `wait` before the next attempt, or `None` to give up.

    A `transient` failure spends none of `max_attempts`. `run_until_idle` waits for the next attempt
    only if it is `awaited`.
    """

    wait: int | None
    transient: bool = False
    awaited: bool = True


GIVE_UP = RetryDecision(None)


@dataclass(frozen=True, slots=True)
class RetryRules:
    """The retry rules of a task or a step: the user's `retry`, or else `default` and `schedule`.

    `attempts` counts all attempts, including the current one. `transient` counts the earlier
    attempts that got a transient `RetryDecision`. The methods raise what the user's predicates
    raise.
    """

    default: RetrySettings
    schedule: RetrySchedule | None
    retry: Retry | None = None

    def unless(self, retry: Retry | None) -> "RetryRules":
        """Return these default rules, or the rules of `retry` if the user has given one."""
        return self if retry is None else replace(self, schedule=None, retry=retry)

    @property
    def settings(self) -> RetrySettings:
        """The settings that apply: the user's, or the default ones."""
        return self.default if self.retry is None else self.retry.settings

    def check_result(self, result: Any, attempt: int, spent: int) -> MaxRetriesExceeded | None:
        """Return an error if the retry's `result_predicate` says that `result` is a failure."""
        settings = self.settings
        if settings.result_predicate is None:
            return None
        is_last = spent >= settings.max_attempts
        if is_last and not settings.fail_after_max_attempts:
            return None
        if not settings.result_predicate(result):
            return None
        if not is_last and settings.consume_result_before_retry_attempt is not None:
            settings.consume_result_before_retry_attempt(attempt, result)
        message = "the result matched the retry's result_predicate"
        return _BadResult(message, attempts=attempt, result=result)

    def after_error(
        self, error: BaseException, attempts: int, transient: int, clock: Clock
    ) -> RetryDecision:
        """Decide about an attempt that raised `error`, or got it from `check_result`."""
        if isinstance(error, _BadResult):
            return self.after(error.result, attempts - transient, clock.random)
        error = without_later(error)
        if classify.forbids_retry(error):
            return GIVE_UP
        if self.schedule is not None and _is_outage(error):
            if transient >= len(self.schedule.waits):
                return GIVE_UP
            wait = self.schedule.waits[transient] * (1 + _JITTER * (2 * clock.random() - 1))
            wait = max(wait, min(_requested_wait(error, clock) * SECOND, DAY))
            return RetryDecision(int(wait), True, attempts < self.default.max_attempts)
        if not self.allows(error):
            return GIVE_UP
        return self.after(error, attempts - transient, clock.random)

    def allows(self, error: BaseException) -> bool:
        """Whether the lists and predicates of the retry accept `error`."""
        if self.retry is None or not isinstance(error, Exception):
            return True
        return is_retryable(self.retry.settings, error)

    def after(self, outcome: Any, spent: int, random: Callable[[], float]) -> RetryDecision:
        """Decide about the error or result `outcome`, after `spent` of `max_attempts` attempts."""
        if spent >= self.settings.max_attempts:
            return GIVE_UP
        if self.retry is None or not self.retry.clock.is_manual:
            return RetryDecision(wait_after(self.settings, spent, outcome, random))
        # In a test, the wait passes on the retry's own clock and not in the store.
        wait = wait_after(self.settings, spent, outcome, self.retry.clock.random)
        if wait:
            self.retry.clock.sleep(wait)
        return RetryDecision(wait and 0)


def _requested_wait(error: BaseException, clock: Clock) -> float:
    """The seconds that `error` asks for. A limiter's are left out: its permits may come sooner."""
    leaves = (each for each in classify.leaves(error) if not classify.is_limiter_rejection(each))
    now = clock.wall() / SECOND
    return max((classify.requested_wait(each, now) or 0 for each in leaves), default=0)


def _is_outage(error: BaseException) -> bool:
    """Whether `error` is transient, or a group of transient errors and rejections.

    A group of calls gets both kinds when a breaker opens halfway through it.
    """
    return classify.is_transient(error) or all(
        classify.is_transient(leaf) or classify.is_rejection(leaf)
        for leaf in classify.leaves(error)
    )


class _BadResult(MaxRetriesExceeded):
    """The attempt's result matched `result_predicate`.

    It has its own class to differ from a `MaxRetriesExceeded` that the function itself raised.
    """


# Stored errors show the name that users import.
_BadResult.__module__, _BadResult.__qualname__ = "seawall", "MaxRetriesExceeded"

_A_DAY = RetrySchedule(DAY, 600 * SECOND)
_DOUBLING = RetrySettings(
    max_attempts=5, enable_exponential_backoff=True, exponential_backoff_multiplier=2.0
)

JOBS = RetryRules(replace(_DOUBLING, enable_randomized_wait=True), _A_DAY)
UNDOS = RetryRules(_DOUBLING, _A_DAY)
STEPS = RetryRules(RetrySettings(), RetrySchedule(900 * SECOND, 60 * SECOND))
STEPS_PAST_PIVOT = RetryRules(RetrySettings(), _A_DAY)
