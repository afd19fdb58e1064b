"""`JobAttempt`: calls a job's function once, and decides the job's next state.

A worker creates one for each claimed job. `WorkAttempt` documents the methods that the worker
calls. The outcome is a `JobResult`: the job has succeeded, is retried after a wait, or is *dead*
because it has failed for the last time. A result with `refund=1` does not count the attempt.
"""

from typing import Any, Protocol

from seawall.core import classify
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.work.execution import (
    MAX_AWAITED_LATER,
    AttemptGroup,
    Executor,
    WorkAttempt,
    later_wait,
    retries,
)
from seawall.work.execution.failure_log import log_mismatch
from seawall.work.execution.rejections import backoff
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import InvalidPayload, describe_error
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.context import CURRENT_JOB, JobContext
from seawall.work.source import RunnerHost

_MISMATCH_WAIT = 250 * MILLISECOND


class AttemptOwner(Protocol):
    """What an attempt needs of its queue's `JobAttempts`."""

    queue: BaseQueue
    host: RunnerHost
    executor: Executor
    group: AttemptGroup

    def complete(
        self, attempt: "JobAttempt", result: JobResult, error: BaseException | None
    ) -> None: ...


class JobAttempt(WorkAttempt):
    """One attempt at a job. It turns the function's outcome into a `JobResult`."""

    __slots__ = ("_arguments", "_mismatch", "_owner", "_task", "claim", "context", "rules")

    def __init__(
        self, owner: AttemptOwner, claim: Claim, task: Any, rules: retries.RetryRules, limit: Any
    ) -> None:
        super().__init__(task.name, task._is_async, limit)
        self._owner, self._task, self.claim, self.rules = owner, task, claim, rules
        self.context = JobContext(owner.queue.name, claim)
        self._arguments: Any = None
        self._mismatch: InvalidPayload | None = None

    @property
    def title(self) -> str:
        return f"{self._owner.group.title}: job {self.claim.id} of {self.name!r}"

    @property
    def spent(self) -> int:
        """The attempts that count toward `max_attempts`, this one included."""
        return self.claim.attempt - self.claim.transient_failures

    def execution(self) -> JobContext:
        return self.context

    def enter(self) -> bool:
        # After a pause of the process, another worker may have the job by now.
        if not self.context.active:
            return False
        CURRENT_JOB.set(self.context)
        try:
            self._arguments = self._task._arguments.decode(self.claim.payload or "")
        except InvalidPayload as error:
            self._mismatch = error
            return False
        except Exception:  # The row is damaged. `call` meets the same error, and reports it.
            pass
        return True

    def call(self) -> Any:
        args, kwargs = self._arguments or self._load_arguments()
        return self._task.fn(*args, **kwargs)

    def finished(self, result: Any, error: BaseException | None) -> None:
        owner = self._owner
        if self.timed_out or self.abandoned_at is not None:
            if owner.group.holds_slots or self.abandoned_at is None:
                owner.complete(self, *self.abandoned_result())
        elif error is None:
            owner.complete(self, *self._returned(result))
        else:
            owner.complete(self, self._raised(error), error)

    def not_started(self, reason: str) -> None:
        owner, error = self._owner, self._mismatch
        if error is not None:
            log_mismatch(self, error)
            wait = backoff(self.claim.deferrals, _MISMATCH_WAIT, owner.executor.clock.random())
            result = self._deferred(error, wait)._replace(awaited="others")
        elif self.context.active:
            wait = backoff(self.claim.deferrals, 0, owner.executor.clock.random())
            result = self._deferred(None, wait)
        else:
            result = self.handed_back()
        owner.complete(self, result, error)

    def overdue(self) -> None:
        self.context._stopped = True
        if self._owner.group.holds_slots:
            self._owner.host.wake()
        else:
            self._owner.complete(self, *self.abandoned_result())

    def abandoned_result(self) -> tuple[JobResult, BaseException | None]:
        """Return the result and the error of an attempt that was told to stop.

        A value that the function returned after that is ignored, because the function may have
        returned before its work was done.
        """
        if self.early_error is not None:
            return self._raised(self.early_error), self.early_error
        if not self.timed_out:
            return self.handed_back(), None
        limit = self.limit or 0
        error = TimeLimitExceeded(
            f"{self._task._title} passed its complete_by of {describe(limit)}",
            policy=self.context.queue,
            limit=limit / SECOND,
        )
        return self._failed(error, timed_out=True), error

    def handed_back(self, wait: int = 0) -> JobResult:
        """Return a result that puts the job at the front of the queue and spends no attempt."""
        state = JobState.DELAYED if wait else JobState.READY
        return JobResult(self.claim.id, self.claim.fence, state, wait=wait, refund=1, front=1)

    def _load_arguments(self) -> Any:
        return self._arguments or self._task._arguments.decode(self.claim.payload or "")

    def _returned(self, value: Any) -> tuple[JobResult, BaseException | None]:
        """Return the result and the error, if any, of a function that returned `value`."""
        claim = self.claim
        try:
            if bad := self.rules.check_result(value, claim.attempt, self.spent):
                return self._failed(bad), bad
            converter, text = self._task._result, None
            if value is not None or not converter.is_plain:
                text = converter.encode(value, "the task ran, but its result")
        except BaseException as error:
            # The function has returned, so its work is done. The job ends as dead, because a retry
            # would do that work again.
            return self._error_result(error, None), error
        return JobResult(claim.id, claim.fence, JobState.SUCCEEDED, text), None

    def _raised(self, error: BaseException) -> JobResult:
        """Return the result of a function that raised `error`."""
        # A loop that shuts down cancels all its tasks, which is no fault of the job's.
        if not isinstance(error, Exception) and self._owner.host.is_ending():
            return self.handed_back()
        if (wait := later_wait(error, self._owner.queue.store.clock.wall())) is not None:
            # Unlike a job that is handed back, it goes behind the jobs that wait.
            claim = self.claim
            result = JobResult(claim.id, claim.fence, JobState.DELAYED, wait=wait, refund=1)
            return result._replace(awaited="all" if wait <= MAX_AWAITED_LATER else "none")
        return self._failed(error)

    def _failed(self, error: BaseException, timed_out: bool = False) -> JobResult:
        """Return the result of a failure: the job waits, is retried, or is dead."""
        claim = self.claim
        if classify.is_rejection(error):
            wait = self._owner.group.rejections.wait(error, claim.deferrals)
            if self._passes_next_tick(wait):
                return self._error_result(error, None)
            return self._deferred(error, wait)
        try:
            decision = self._decide(error, timed_out)
        except BaseException as failure:  # In the user's code, such as a predicate of the retry.
            return self._error_result(failure, None)
        if decision.wait is not None and self._passes_next_tick(decision.wait):
            decision = retries.GIVE_UP
        return self._error_result(error, decision.wait)._replace(
            transient_failures=claim.transient_failures + decision.transient,
            deferrals=0,
            awaited="all" if decision.awaited else "none",
        )

    def _decide(self, error: BaseException, timed_out: bool) -> retries.RetryDecision:
        claim, rules, clock = self.claim, self.rules, self._owner.executor.clock
        if not timed_out:
            return rules.after_error(error, claim.attempt, claim.transient_failures, clock)
        if rules.allows(error):
            return rules.after(error, self.spent, clock.random)
        return retries.GIVE_UP

    def _passes_next_tick(self, wait: int) -> bool:
        """Whether a retry of a scheduled job after `wait` would reach its schedule's next time."""
        window, now = self.claim.retry_window, self._owner.executor.clock.now()
        elapsed = 0 if self.started_at is None else now - self.started_at
        return window is not None and elapsed + wait >= window

    def _describe(self, error: BaseException) -> tuple[str, str]:
        return describe_error(error)

    def _deferred(self, error: BaseException | None, wait: int) -> JobResult:
        """Return a result that runs the job again after `wait`, and does not count this attempt."""
        claim = self.claim
        if error is None:
            result = self.handed_back(wait)._replace(front=int(claim.recovered))
        else:
            result = self._error_result(error, wait)
        return result._replace(refund=1, deferrals=claim.deferrals + 1)

    def _error_result(self, error: BaseException, wait: int | None) -> JobResult:
        """Return a result that stores `error`. With no `wait` for a retry, the job is dead."""
        state = JobState.DEAD if wait is None else JobState.DELAYED
        summary, trace = self._describe(error)
        wait = min(wait or 0, MAX_DURATION)
        return JobResult(self.claim.id, self.claim.fence, state, None, summary, trace, wait)
