"""The attempts of one call: after each, decides whether to go again, and keeps the books."""

from typing import TYPE_CHECKING, Any

from seawall.core import deadline
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import MaxRetriesExceeded
from seawall.core.events.policies import (
    RetryError,
    RetryIgnoredError,
    RetryScheduled,
    RetrySuccess,
)
from seawall.core.gate import NO_RESULT
from seawall.core.log import log
from seawall.core.shapes import Fn
from seawall.policies.repeating import repeatable
from seawall.policies.retry.rules import is_retryable, wait_after

if TYPE_CHECKING:
    from seawall.policies.retry.policy import Retry


class Series:
    """`after_error` and `after_result` give the nanoseconds to wait, or `None` to stop."""

    __slots__ = (
        "_call",
        "_ends",
        "_last_error",
        "_retry",
        "_settings",
        "budget",
        "failures",
        "pause",
    )

    def __init__(self, retry: "Retry", fn: Fn | None) -> None:
        self._call = repeatable(fn)
        self._retry = retry
        self._settings = settings = retry.settings
        total = settings.max_total_duration
        self._ends = None if total is None else retry.clock.now() + nanos(total)
        self.budget = settings.budget
        if self.budget is not None:
            self.budget._credit()
        self._last_error: Exception | None = None
        self.failures = 0
        # The wait before the next attempt, once one has failed.
        self.pause: int | None = None

    def after_error(self, error: Exception, *, repeatable: bool = True) -> int | None:
        if not (repeatable and is_retryable(self._settings, error) and self._call.may_repeat()):
            # Resilience4j files such a call under "without retry", however many attempts it had.
            next(self._retry._failed_at_once)
            self._retry._emit(RetryIgnoredError, error)
            self._last_error = None
            return None
        return self._after_failure(error, None)

    def after_result(self, result: Any) -> int | None:
        settings = self._settings
        is_bad = settings.result_predicate
        if result is NO_RESULT or is_bad is None or not is_bad(result):
            self._succeed()
            return None
        pause = self._after_failure(None, result)
        if pause is None and settings.fail_after_max_attempts:
            raise MaxRetriesExceeded(
                f"{self._retry._title} got no good result in {self.failures} attempts",
                policy=self._retry.name,
                attempts=self.failures,
                result=result,
            )
        if pause is not None and settings.consume_result_before_retry_attempt is not None:
            settings.consume_result_before_retry_attempt(self.failures, result)
        return pause

    def _succeed(self) -> None:
        if self.failures:
            next(self._retry._succeeded_later)
            self._retry._emit(RetrySuccess, self.failures, self._last_error)
            self._last_error = None
        else:
            next(self._retry._succeeded_at_once)

    def _after_failure(self, error: Exception | None, result: Any) -> int | None:
        self.failures += 1
        retry = self._retry
        plan = self._plan(result if error is None else error)
        if isinstance(plan, int):
            self._last_error, self.pause = error, plan
            retry._emit(RetryScheduled, self.failures, plan / SECOND, error, result)
            return plan
        # The error's traceback holds the frame that holds this object: do not close the cycle.
        self._last_error = None
        next(retry._failed_later)
        cause = "a bad result" if error is None else type(error).__name__
        log.warning("%s gave up on %s at attempt %d: %s", retry._title, cause, self.failures, plan)
        retry._emit(RetryError, self.failures, error)
        return None

    def _plan(self, outcome: Any) -> int | str:
        """The wait before the next attempt, or the reason why there is none."""
        if self.failures >= self._settings.max_attempts:
            return "no attempts are left"
        if not self._call.may_repeat():
            return "the call cannot be repeated"
        clock, asked = self._retry.clock, self._call.asked_wait(outcome) or 0.0
        pause = wait_after(self._settings, self.failures, outcome, clock.random, clock.wall, asked)
        if pause is None:
            return "it was asked to wait longer than max_retry_after"
        limit = deadline.current()
        if limit is not None and pause >= limit.left():
            return "the wait would pass the deadline"
        if self._ends is not None and clock.now() + pause >= self._ends:
            return "the wait would pass max_total_duration"
        # Last, so that the budget pays only for attempts that will be made.
        if self.budget is not None and not self.budget._spend(self._retry.name):
            return f"{self.budget._title} is spent"
        return pause
