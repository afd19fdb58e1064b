"""Runs the attempts at one queue's jobs, and decides the result of each.

It does not use a store.
"""

import logging
from collections import deque
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import TimeLimitExceeded
from seawall.core.log import Throttle, fields, log
from seawall.work import outcomes
from seawall.work.execution import WorkAttempt, later_wait, log_failed_attempt, retries
from seawall.work.execution.rejections import backoff
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import InvalidPayload, describe_error
from seawall.work.queues import events, last_lease
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.context import CURRENT_JOB, JobContext
from seawall.work.queues.task import Tasks
from seawall.work.source import RunnerHost

#: A worker takes none of a queue's jobs while its concurrency plus this many are abandoned.
MAX_ABANDONED = 32
_MISMATCH_WAIT = 250 * MILLISECOND

_THROTTLE = Throttle(per_minute=1)


class PendingResult(NamedTuple):
    """A job's result that waits for its commit. `elapsed` is how long the function ran."""

    claim: Claim
    result: JobResult
    error: BaseException | None
    elapsed: int


class JobAttempts:
    """Runs claimed jobs for a `QueueRunner`, and puts exactly one result for each into `finished`.

    In a queue that limits running jobs, an abandoned job gets its result only when its function has
    ended. It stays claimed until then, so it still counts toward that limit. Any thread may call
    these methods.
    """

    def __init__(self, queue: BaseQueue, tasks: Tasks, host: RunnerHost) -> None:
        self.queue, self.host, self.executor = queue, host, host.executor
        self.finished: deque[PendingResult] = deque()
        self.group = self.executor.group(
            queue.kind,
            queue.name,
            MAX_ABANDONED + self.executor.concurrency,
            holds_slots=queue.settings.holds_slots,
        )
        self._tasks = {
            name: (task, retries.JOBS.unless(task.settings.retry), limit and nanos(limit))
            for name, task in tasks.items()
            for limit in (task.settings.complete_by,)
        }
        #: Whoever removes an attempt from here completes it.
        self._incomplete: dict[Claim, JobAttempt] = {}
        self._suspect: Claim | None = None

    def spare(self) -> int:
        """Return how many of the claims that are not released take no slot."""
        return len(self.finished) + (len(self.group.abandoned) if self.group.holds_slots else 0)

    def start(self, claims: list[Claim]) -> None:
        """Submit an attempt for each claim to the executor."""
        attempts = []
        for claim in claims:
            attempt = self._incomplete[claim] = JobAttempt(self, claim, *self._tasks[claim.task])
            if claim.recovered and (result := self._check_crash_loop(attempt)):
                self.complete(attempt, result, None)
            else:
                attempts.append(attempt)
        self.executor.submit(self.group, attempts)

    def stop(self, claim: Claim) -> None:
        """Ask a job to stop, because it was cancelled or its lease is lost."""
        if attempt := self._incomplete.get(claim):
            attempt.context._stopped = True
            self.executor.interrupt(attempt)

    def abandon_all(self) -> None:
        """Hand back every job, because the grace period is over. This does not wait."""
        for attempt in list(self._incomplete.values()):
            attempt.context._stopped = True
            if not self.group.holds_slots:
                self.complete(attempt, *attempt.abandoned_result())
            self.executor.abandon(attempt)

    def close(self) -> None:
        """Complete every remaining job. One that holds a shared slot keeps it; see `last_lease`."""
        self.abandon_all()
        lease = min(last_lease.LAST_LEASE, nanos(self.queue.settings.lease))
        running = {}
        for claim, attempt in list(self._incomplete.items()):
            result, error = attempt.abandoned_result()
            if attempt.started_at is not None and attempt.ended_at is None:
                running[claim] = attempt
                if result.state is JobState.DEAD:
                    # With all its attempts spent, the job dies when it is recovered.
                    unspent = max(attempt.rules.settings.max_attempts - attempt.spent, 0)
                    result = result._replace(refund=-unspent)
                result = result._replace(state=JobState.RUNNING, wait=lease, awaited="all")
            self.complete(attempt, result, error)
        if running:
            last_lease.renew_until_ended(self.queue.store, running, lease)

    def complete(
        self, attempt: "JobAttempt", result: JobResult, error: BaseException | None
    ) -> None:
        """Queue the attempt's result for the next commit, unless it has a result already."""
        if self._incomplete.pop(attempt.claim, None):
            started_at, ended_at = attempt.started_at, attempt.ended_at
            elapsed = 0 if started_at is None or ended_at is None else ended_at - started_at
            self.finished.append(PendingResult(attempt.claim, result, error, elapsed))
        self.host.wake()

    def emit_result(self, finished: PendingResult, state: str | None) -> None:
        """Log and emit a committed result. `state` is `None` if the store rejected it."""
        claim, result, error, elapsed = finished
        emit, title, job = self.queue.emit, self.queue.title, (claim.id, claim.task)
        cause = "the loss of its worker" if error is None else type(error).__name__
        attempts = claim.attempt - result.refund
        values = dict[str, object](job=claim.id, task=claim.task, function=claim.task)
        values["attempt"] = attempts or None
        if state is None:
            message = "%s rejected the result of job %s of %r: its lease had expired"
            log.warning(message, title, *job, extra=fields(**values))
            emit(events.JobLeaseLost, *job, claim.fence)
        elif state == "cancelled":
            emit(events.JobCancelled, *job)
        elif result.state is JobState.SUCCEEDED:
            emit(events.JobSucceeded, *job, claim.attempt, elapsed / SECOND)
        elif result.state is JobState.DEAD:
            message = "%s: job %s of %r is dead after %s at attempt %d"
            log_failed_attempt(logging.ERROR, error, values, message, title, *job, cause, attempts)
            outcomes.count("queue", self.queue.name, "dead")
            emit(events.JobDead, *job, attempts, error)
        elif result.state is JobState.RUNNING:
            message = "%s: job %s of %r keeps its slot until its function ends"
            log.warning(message, title, *job, extra=fields(**values))
        elif result.refund:
            emit(events.JobDeferred, *job, result.wait / SECOND, error)
        else:
            message = "%s: job %s of %r will be retried after %s"
            values["wait"] = result.wait / SECOND
            log_failed_attempt(logging.INFO, error, values, message, title, *job, cause)
            emit(events.JobRetryScheduled, *job, claim.attempt, result.wait / SECOND, error)

    def _check_crash_loop(self, attempt: "JobAttempt") -> JobResult | None:
        """Check a job whose previous worker died. Returns its result, or `None` if it may run."""
        claim, allowed = attempt.claim, attempt.rules.settings.max_attempts
        if attempt.spent > allowed:
            return JobResult(claim.id, claim.fence, JobState.DEAD, refund=1)
        # A job that kills its worker interrupts the worker's other jobs, and all come back
        # together. Their last attempts run one at a time, so that only the job at fault ends as
        # dead.
        if attempt.spent == allowed > 1:
            if self._suspect in self._incomplete:
                return attempt.handed_back(200 * MILLISECOND)
            self._suspect = claim
        return None


class JobAttempt(WorkAttempt):
    """One attempt at a job. It turns the function's outcome into a `JobResult`."""

    __slots__ = ("_arguments", "_mismatch", "_owner", "_task", "claim", "context", "rules")

    def __init__(
        self, owner: JobAttempts, claim: Claim, task: Any, rules: retries.RetryRules, limit: Any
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
        args, kwargs = self._arguments or self._task._arguments.decode(self.claim.payload or "")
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
            if (suffix := _THROTTLE.admit((owner.group.title, self.name))) is not None:
                message = "%s waits for a worker that takes its arguments: %s%s"
                log.warning(message, self.title, error, suffix, extra=fields(**self.log_fields()))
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

    def _returned(self, value: Any) -> tuple[JobResult, BaseException | None]:
        claim = self.claim
        try:
            if bad := self.rules.check_result(value, claim.attempt, self.spent):
                return self._failed(bad), bad
            converter, text = self._task._result, None
            if value is not None or not converter.is_plain:
                text = converter.encode(value, "the task ran, but its result")
        except BaseException as error:
            # The work is done, so it must not be done again.
            return self._error_result(error, None), error
        return JobResult(claim.id, claim.fence, JobState.SUCCEEDED, text), None

    def _raised(self, error: BaseException) -> JobResult:
        # A loop that shuts down cancels all its tasks, which is no fault of the job's.
        if not isinstance(error, Exception) and self._owner.host.is_ending():
            return self.handed_back()
        if (wait := later_wait(error, self._owner.executor.clock)) is not None:
            # Unlike a job that is handed back, it goes behind the jobs that wait.
            claim = self.claim
            return JobResult(claim.id, claim.fence, JobState.DELAYED, wait=wait, refund=1)
        return self._failed(error)

    def _failed(self, error: BaseException, timed_out: bool = False) -> JobResult:
        claim, rules, clock = self.claim, self.rules, self._owner.executor.clock
        if classify.is_rejection(error):
            wait = self._owner.group.rejections.wait(error, claim.deferrals)
            if self._passes_next_tick(wait):
                return self._error_result(error, None)
            return self._deferred(error, wait)
        try:
            if not timed_out:
                decision = rules.after_error(error, claim.attempt, claim.transient_failures, clock)
            elif rules.allows(error):
                decision = rules.after(error, self.spent, clock.random)
            else:
                decision = retries.GIVE_UP
        except BaseException as failure:  # In the user's code, such as a predicate of the retry.
            return self._error_result(failure, None)
        if decision.wait is not None and self._passes_next_tick(decision.wait):
            decision = retries.GIVE_UP
        return self._error_result(error, decision.wait)._replace(
            transient_failures=claim.transient_failures + decision.transient,
            deferrals=0,
            awaited="all" if decision.awaited else "none",
        )

    def _passes_next_tick(self, wait: int) -> bool:
        """Whether a retry after `wait` would start at or after its schedule's next tick."""
        window, now = self.claim.retry_window, self._owner.executor.clock.now()
        elapsed = 0 if self.started_at is None else now - self.started_at
        return window is not None and elapsed + wait >= window

    def _deferred(self, error: BaseException | None, wait: int) -> JobResult:
        """The job comes back after `wait`, and has spent no attempt."""
        claim = self.claim
        if error is None:
            result = self.handed_back(wait)._replace(front=int(claim.recovered))
        else:
            result = self._error_result(error, wait)
        return result._replace(refund=1, deferrals=claim.deferrals + 1)

    def _error_result(self, error: BaseException, wait: int | None) -> JobResult:
        state = JobState.DEAD if wait is None else JobState.DELAYED
        summary, trace = describe_error(error)
        wait = min(wait or 0, MAX_DURATION)
        return JobResult(self.claim.id, self.claim.fence, state, None, summary, trace, wait)
