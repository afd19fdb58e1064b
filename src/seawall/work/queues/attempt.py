"""A worker's attempts at the jobs of one queue, and what becomes of each job. No store is used."""

from collections import deque
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import TimeLimitExceeded
from seawall.core.log import Throttle, log
from seawall.work.execution import WorkAttempt, retries
from seawall.work.execution.refusals import backoff
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import InvalidPayload, decode, describe_error, encode
from seawall.work.queues import events, last_lease
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.context import CURRENT_JOB, JobContext
from seawall.work.queues.task import Tasks
from seawall.work.source import RunnerHost

#: A worker takes none of a queue's jobs while its concurrency plus this many are abandoned.
MAX_ABANDONED = 32
_MISFIT_WAIT = 250 * MILLISECOND

_THROTTLE = Throttle(per_minute=1)


class PendingResult(NamedTuple):
    """A settlement that waits for its commit. `elapsed` is how long the function ran."""

    claim: Claim
    settlement: JobResult
    error: BaseException | None
    elapsed: int


class JobAttempts:
    """Runs claimed jobs, and puts exactly one settlement for each into `finished`.

    An abandoned job of a queue with `max_running` is settled only when its function has ended. It
    stays claimed until then, which is how it keeps its place. Any thread may call these methods.
    """

    def __init__(self, queue: BaseQueue, tasks: Tasks, host: RunnerHost) -> None:
        self.queue, self.host, self.executor = queue, host, host.executor
        self.finished: deque[PendingResult] = deque()
        self.group = self.executor.group(
            queue.kind,
            queue.name,
            MAX_ABANDONED + self.executor.concurrency,
            holds_places=queue.settings.max_running is not None,
        )
        self._tasks = {
            name: (task, retries.JOBS.unless(task.settings.retry), limit and nanos(limit))
            for name, task in tasks.items()
            for limit in (task.settings.complete_by,)
        }
        #: Whoever removes an attempt from here settles it.
        self._unsettled: dict[Claim, JobAttempt] = {}
        self._suspect: Claim | None = None

    @property
    def accepting(self) -> bool:
        """False while the worker should claim none of the queue's jobs."""
        return self.group.accepting

    def spare(self) -> int:
        """How many of the claims that are not released take up no place."""
        return len(self.finished) + (len(self.group.abandoned) if self.group.holds_places else 0)

    def start(self, claims: list[Claim]) -> None:
        attempts = []
        for claim in claims:
            attempt = self._unsettled[claim] = JobAttempt(self, claim, *self._tasks[claim.task])
            if claim.recovered and (settlement := self._check_crash_loop(attempt)):
                self.settle(attempt, settlement, None)
            else:
                attempts.append(attempt)
        self.executor.submit(self.group, attempts)

    def stop(self, claim: Claim) -> None:
        """Ask a job to stop, because it was cancelled or its lease is lost."""
        if attempt := self._unsettled.get(claim):
            attempt.context._stopped = True
            self.executor.interrupt(attempt)

    def abandon_all(self) -> None:
        """The grace period is over: hand back every job. This does not wait."""
        for attempt in list(self._unsettled.values()):
            attempt.context._stopped = True
            if not self.group.holds_places:
                self.settle(attempt, *attempt.cut_short())
            self.executor.abandon(attempt)

    def close(self) -> None:
        """Settle every job that is left. One that holds a place keeps it for a last lease."""
        self.abandon_all()
        lease = min(last_lease.LAST_LEASE, nanos(self.queue.settings.lease))
        running = {}
        for claim, attempt in list(self._unsettled.items()):
            settlement, error = attempt.cut_short()
            if attempt.started_at is not None and attempt.ended_at is None:
                running[claim] = attempt
                if settlement.state is JobState.DEAD:
                    # With all its attempts spent, the job dies when it is recovered.
                    unspent = max(attempt.rules.settings.max_attempts - attempt.spent, 0)
                    settlement = settlement._replace(refund=-unspent)
                settlement = settlement._replace(state=JobState.RUNNING, wait=lease, awaited="all")
            self.settle(attempt, settlement, error)
        if running:
            last_lease.renew_until_ended(self.queue.store, running, lease)

    def settle(
        self, attempt: "JobAttempt", settlement: JobResult, error: BaseException | None
    ) -> None:
        """Does nothing if the attempt is settled already."""
        if self._unsettled.pop(attempt.claim, None):
            started_at, ended_at = attempt.started_at, attempt.ended_at
            elapsed = 0 if started_at is None or ended_at is None else ended_at - started_at
            self.finished.append(PendingResult(attempt.claim, settlement, error, elapsed))
        self.host.wake()

    def announce(self, finished: PendingResult, state: str | None) -> None:
        """Log and emit a committed settlement. `state` is `None` if the store refused it."""
        claim, settlement, error, elapsed = finished
        emit, title, job = self.queue.emit, self.queue.title, (claim.id, claim.task)
        cause = "the loss of its worker" if error is None else type(error).__name__
        if state is None:
            log.warning("%s refused the outcome of job %s of %r: its lease had lapsed", title, *job)
            emit(events.JobLeaseLost, *job, claim.fence)
        elif state == "cancelled":
            emit(events.JobCancelled, *job)
        elif settlement.state is JobState.SUCCEEDED:
            emit(events.JobSucceeded, *job, claim.attempt, elapsed / SECOND)
        elif settlement.state is JobState.DEAD:
            attempts = claim.attempt - settlement.refund
            log.error(
                "%s: job %s of %r is dead after %s at attempt %d", title, *job, cause, attempts
            )
            emit(events.JobDead, *job, attempts, error)
        elif settlement.state is JobState.RUNNING:
            log.warning("%s: job %s of %r keeps its place until its function ends", title, *job)
        elif settlement.refund:
            emit(events.JobDeferred, *job, settlement.wait / SECOND, error)
        else:
            log.info("%s: job %s of %r will be retried after %s", title, *job, cause)
            emit(events.JobRetryScheduled, *job, claim.attempt, settlement.wait / SECOND, error)

    def _check_crash_loop(self, attempt: "JobAttempt") -> JobResult | None:
        """Decide about a job whose last attempt never reported back, unless it may just run."""
        claim, allowed = attempt.claim, attempt.rules.settings.max_attempts
        if attempt.spent > allowed:
            return JobResult(claim.id, claim.fence, JobState.DEAD, refund=1)
        # A job that kills its worker takes its neighbours with it, and they all come back together.
        # On their last attempt they run one at a time, so that only the culprit ends as dead.
        if attempt.spent == allowed > 1:
            if self._suspect in self._unsettled:
                return attempt.handed_back(200 * MILLISECOND)
            self._suspect = claim
        return None


class JobAttempt(WorkAttempt):
    """One attempt at a job."""

    __slots__ = ("_arguments", "_misfit", "_owner", "_task", "claim", "context", "rules")

    def __init__(
        self, owner: JobAttempts, claim: Claim, task: Any, rules: retries.RetryRules, limit: Any
    ) -> None:
        super().__init__(task.name, task._is_async, limit)
        self._owner, self._task, self.claim, self.rules = owner, task, claim, rules
        self.context = JobContext(owner.queue.name, claim)
        self._arguments: Any = None
        self._misfit: InvalidPayload | None = None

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
            args, kwargs = decode(self.claim.payload or "")
            self._task._check_fit(args, kwargs)
        except InvalidPayload as error:
            self._misfit = error
            return False
        except Exception:  # The row is damaged. `call` meets the same error, and reports it.
            return True
        self._arguments = args, kwargs
        return True

    def call(self) -> Any:
        args, kwargs = self._arguments or decode(self.claim.payload or "")
        return self._task.fn(*args, **kwargs)

    def finished(self, result: Any, error: BaseException | None) -> None:
        owner = self._owner
        if self.timed_out or self.abandoned_at is not None:
            if owner.group.holds_places or self.abandoned_at is None:
                owner.settle(self, *self.cut_short())
        elif error is None:
            owner.settle(self, *self._returned(result))
        else:
            owner.settle(self, self._raised(error), error)

    def not_started(self, reason: str) -> None:
        owner, error = self._owner, self._misfit
        if error is not None:
            if (suffix := _THROTTLE.admit((owner.group.title, self.name))) is not None:
                log.warning("%s waits for a worker that takes its arguments%s", self.title, suffix)
            wait = backoff(self.claim.deferrals, _MISFIT_WAIT, owner.executor.clock.random())
            settlement = self._deferred(error, wait)._replace(awaited="others")
        elif self.context.active:
            wait = backoff(self.claim.deferrals, 0, owner.executor.clock.random())
            settlement = self._deferred(None, wait)
        else:
            settlement = self.handed_back()
        owner.settle(self, settlement, error)

    def overdue(self) -> None:
        self.context._stopped = True
        if self._owner.group.holds_places:
            self._owner.host.wake()
        else:
            self._owner.settle(self, *self.cut_short())

    def cut_short(self) -> tuple[JobResult, BaseException | None]:
        """How an abandoned attempt ends. A result that came after it was told to stop is ignored.

        The function may have returned early because it was told to.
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
        state = JobState.DELAYED if wait else JobState.READY
        return JobResult(self.claim.id, self.claim.fence, state, wait=wait, refund=1, front=1)

    def _returned(self, result: Any) -> tuple[JobResult, BaseException | None]:
        claim = self.claim
        try:
            if bad := self.rules.check_result(result, claim.attempt, self.spent):
                return self._failed(bad), bad
            text = None if result is None else encode(result, "the task ran, but its result")
        except BaseException as error:
            # The work is done, so it must not be done again.
            return self._settlement(error, None), error
        return JobResult(claim.id, claim.fence, JobState.SUCCEEDED, text), None

    def _raised(self, error: BaseException) -> JobResult:
        # A loop that shuts down cancels all its tasks, which is no fault of the job's.
        if not isinstance(error, Exception) and self._owner.host.is_ending():
            return self.handed_back()
        return self._failed(error)

    def _failed(self, error: BaseException, timed_out: bool = False) -> JobResult:
        claim, rules, clock = self.claim, self.rules, self._owner.executor.clock
        if classify.is_refusal(error):
            return self._deferred(error, self._owner.group.refusals.wait(error, claim.deferrals))
        try:
            if not timed_out:
                decision = rules.after_error(error, claim.attempt, claim.transient_failures, clock)
            elif rules.allows(error):
                decision = rules.after(error, self.spent, clock.random)
            else:
                decision = retries.GIVE_UP
        except BaseException as fault:  # In the user's code, such as a predicate of the retry.
            return self._settlement(fault, None)
        return self._settlement(error, decision.wait)._replace(
            transient_failures=claim.transient_failures + decision.transient,
            deferrals=0,
            awaited="all" if decision.awaited else "none",
        )

    def _deferred(self, error: BaseException | None, wait: int) -> JobResult:
        """The job comes back after `wait`, and has spent no attempt."""
        claim = self.claim
        if error is None:
            settlement = self.handed_back(wait)._replace(front=int(claim.recovered))
        else:
            settlement = self._settlement(error, wait)
        return settlement._replace(refund=1, deferrals=claim.deferrals + 1)

    def _settlement(self, error: BaseException, wait: int | None) -> JobResult:
        state = JobState.DEAD if wait is None else JobState.DELAYED
        summary, trace = describe_error(error)
        wait = min(wait or 0, MAX_DURATION)
        return JobResult(self.claim.id, self.claim.fence, state, None, summary, trace, wait)
