"""`JobAttempts`: starts the claimed jobs of one queue in a worker, and collects their results.

The queue's `QueueRunner` owns it, and stores the results. This class does not use the database.
After a result is stored, it writes the log line and emits the event.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.log import fields, log
from seawall.work import outcomes
from seawall.work.execution import log_failed_attempt, retries
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.queues import events, last_lease
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.job_attempt import JobAttempt
from seawall.work.queues.settings import Isolation
from seawall.work.queues.task import Tasks
from seawall.work.source import RunnerHost
from seawall.work.time_skipping import skipper_of

#: A worker takes none of a queue's jobs while its concurrency plus this many are abandoned.
MAX_ABANDONED = 32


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
        self._factories = {name: self._factory_for(task) for name, task in tasks.items()}
        self._declared = dict(tasks)
        self.apply_settings()
        #: Whoever removes an attempt from here completes it.
        self._incomplete: dict[Claim, JobAttempt] = {}
        self._suspect: Claim | None = None

    def apply_settings(self) -> None:
        """Use the current settings of the queue and its tasks, for the attempts that start next."""
        # Never back to false, or a job that is abandoned now would not get its result.
        self.group.holds_slots |= self.queue.settings.holds_slots
        self._tasks = {
            name: (task, retries.JOBS.unless(task.settings.retry), limit and nanos(limit))
            for name, task in self._declared.items()
            for limit in (task.settings.complete_by,)
        }

    def spare(self) -> int:
        """Return how many jobs are still claimed, but use none of the worker's concurrency."""
        if not (abandoned := self.group.abandoned):
            return len(self.finished)
        return len(self.finished) + len(abandoned.intersection(list(self._incomplete.values())))

    def start(self, claims: list[Claim]) -> None:
        """Submit an attempt for each claim to the executor."""
        attempts = []
        for claim in claims:
            attempt = self._factories[claim.task](self, claim, *self._tasks[claim.task])
            self._incomplete[claim] = attempt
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
        """Give every remaining job a result, because the worker is ending.

        A job that still runs, in a queue that limits running jobs, stays `running`. See
        `last_lease`.
        """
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

    def complete(self, attempt: JobAttempt, result: JobResult, error: BaseException | None) -> None:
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

    def _factory_for(self, task: Any) -> Callable[..., JobAttempt]:
        """Return the class of the task's attempts: on a thread, or in another process."""
        # Another process would not see a test's isolated store, and would use the real one.
        if task.settings.isolation is Isolation.THREAD or skipper_of(self.queue.store):
            return JobAttempt

        from seawall.work.queues.isolated_attempt import isolated_attempts

        return isolated_attempts(task, self.executor)

    def _check_crash_loop(self, attempt: JobAttempt) -> JobResult | None:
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
