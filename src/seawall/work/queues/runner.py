"""Runs one queue's jobs for a worker.

Jobs that have finished are settled in the commit that claims their successors, so a busy worker
makes one commit for a whole round of jobs.
"""

import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import SeawallError, StoreUnavailable, TimeLimitExceeded
from seawall.core.events import queue as events
from seawall.core.log import log
from seawall.stores.calls import Threads
from seawall.work.jobs.claims import MOST_AT_ONCE, Claim, Claimer, Settlement
from seawall.work.jobs.schema import JobState
from seawall.work.queues.attempt import Attempt
from seawall.work.source import Host, Runner

if TYPE_CHECKING:
    from seawall.work.queues.queue import Queue

#: Overdue jobs that may go on running without taking up a place.
MOST_ABANDONED = 32
_SURVEY_EVERY = 5 * SECOND
_MOST_REPORTED = 1000


class _Finished(NamedTuple):
    attempt: Attempt
    settlement: Settlement
    error: BaseException | None


class QueueRunner(Runner):
    """Whoever removes an attempt from `_running` settles it, so none is settled twice."""

    most_claims = MOST_AT_ONCE

    def __init__(self, queue: "Queue", host: Host) -> None:
        settings = queue.settings
        self.queue = queue.name
        self.lease = nanos(settings.lease)
        self.max_running = settings.max_running
        self._tasks = dict(queue.tasks)
        self.tasks = list(self._tasks)
        self._queue, self._host = queue, host
        self._permits = queue._permits
        self._threads = Threads("seawall-job", host.concurrency + MOST_ABANDONED)
        self._running: dict[Claim, Attempt] = {}
        self._finished: deque[_Finished] = deque()
        self._abandoned: set[Attempt] = set()
        self._has_deadlines = any(task.settings.complete_by for task in self._tasks.values())
        self._suspect: Claim | None = None
        self._reported: set[str] = set()
        self._survey_at = 0
        self._claimer: Claimer | None = None

    def spare(self) -> int:
        return len(self._finished) - max(len(self._abandoned) - MOST_ABANDONED, 0)

    def exchange(self, claimer: Claimer, wanted: int, expected: bool) -> list[Claim]:
        self._claimer = claimer
        if self._has_deadlines:
            self._abandon_overdue()
        if self._permits is None:
            if wanted and not expected and not self._finished:
                wanted = claimer.available(wanted)
            return self._commit(claimer, wanted)
        self._commit(claimer, 0)
        if not wanted or SYSTEM_CLOCK.now() < self._permits.next_at:
            return []
        taken = self._permits.take(claimer.available(wanted))
        self.resume_at = self._permits.next_at
        claims = self._commit(claimer, len(taken))
        self._permits.spend(taken, len(claims))
        return claims

    def take(self, claims: list[Claim]) -> None:
        for claim in claims:
            task = self._tasks[claim.task]
            attempt = self._running[claim] = Attempt(task, claim, self._ended)
            if claim.recovered and (settlement := self._triage(attempt)):
                self._ended(attempt, settlement, None)
            elif task._is_async:
                attempt.start_on(self._host.loop())
            else:
                self._threads.submit(attempt.run)

    def lost(self, claim: Claim) -> None:
        if attempt := self._running.get(claim):
            attempt.stop()

    cancel = lost

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if error is None:
            self._queue._emit(events.QueueStoreRestored)
        else:
            self._queue._emit(events.QueueStoreLost, error)

    def upkeep(self, claimer: Claimer) -> bool:
        queue = self._queue
        if len(self._abandoned) >= MOST_ABANDONED + self._host.concurrency:
            raise SeawallError(
                f"{len(self._abandoned)} jobs of {queue._title} are stuck past their complete_by "
                "and cannot be stopped. Restart the worker, and give their calls timeouts"
            )
        self._hand_back_unknown(claimer)
        swept = claimer.sweep(nanos(queue.settings.retention))
        for job, task in swept.recovered:
            log.warning("%s recovered job %s of task %r: its lease lapsed", queue._title, job, task)
            queue._emit(events.JobRecovered, job, task)
        for job, task in swept.expired:
            queue._emit(events.JobExpired, job, task)
        if SYSTEM_CLOCK.now() >= self._survey_at:
            self._survey_at = SYSTEM_CLOCK.now() + _SURVEY_EVERY
            for task in claimer.unknown_tasks():
                if task not in self._reported and len(self._reported) < _MOST_REPORTED:
                    self._reported.add(task)
                    log.warning(
                        "%s has jobs of task %r, unknown to this worker", queue._title, task
                    )
                    queue._emit(events.QueueUnknownTask, task)
        return swept.more

    def close(self) -> None:
        for attempt in list(self._running.values()):
            self._abandon(attempt, attempt.handed_back(), None)
        # A cancelled coroutine gets a moment to clean up before another worker starts its job.
        give_up_at = SYSTEM_CLOCK.now() + SECOND
        while SYSTEM_CLOCK.now() < give_up_at and any(
            attempt.task._is_async for attempt in tuple(self._abandoned)
        ):
            time.sleep(0.005)
        self._threads.retire()
        try:
            if self._claimer is not None:
                self._commit(self._claimer, 0)
        except StoreUnavailable as error:
            log.warning(
                "%s: %d jobs will run again when their leases lapse, because %s",
                self._queue._title,
                len(self._finished),
                error,
            )

    def _triage(self, attempt: Attempt) -> Settlement | None:
        """Decide about a job whose last attempt never reported back, unless it may just run."""
        claim = attempt.claim
        if claim.attempt > attempt.retry.max_attempts:
            return Settlement(claim.id, claim.fence, JobState.DEAD, refund=1)
        # A job that kills its worker takes its neighbours with it, and they all come back together.
        # On their last attempt they run one at a time, so that only the culprit ends as dead.
        if claim.attempt == attempt.retry.max_attempts > 1:
            if self._suspect in self._running:
                return attempt.handed_back(200 * MILLISECOND)
            self._suspect = claim
        return None

    def _ended(self, attempt: Attempt, settlement: Settlement, error: BaseException | None) -> None:
        # A loop that shuts down cancels all its tasks, which is no fault of the job's.
        if error is not None and not isinstance(error, Exception) and self._host.is_ending():
            settlement = attempt.handed_back()
        if self._running.pop(attempt.claim, None):
            self._finished.append(_Finished(attempt, settlement, error))
        else:
            self._abandoned.discard(attempt)
        self._host.wake()

    def _abandon(
        self, attempt: Attempt, settlement: Settlement, error: BaseException | None
    ) -> None:
        """Settle an attempt that is still running. Whatever it does from now on is ignored."""
        self._abandoned.add(attempt)
        if self._running.pop(attempt.claim, None):
            self._finished.append(_Finished(attempt, settlement, error))
            attempt.stop()
        else:
            self._abandoned.discard(attempt)

    def _abandon_overdue(self) -> None:
        for attempt in list(self._running.values()):
            limit = attempt.deadline
            if limit is not None and limit.left() <= 0:
                error = TimeLimitExceeded(
                    f"{attempt.task._title} passed its complete_by of {describe(limit.limit)}",
                    policy=self.queue,
                    limit=limit.limit / SECOND,
                )
                self._abandon(attempt, attempt.failed(error), error)

    def _hand_back_unknown(self, claimer: Claimer) -> None:
        """Return jobs claimed by a commit whose reply was lost, or that ran after its timeout."""
        known = {(claim.id, claim.fence) for claim in self._host.claims()}
        unknown = [
            Settlement(job, fence, JobState.READY, refund=1, front=1)
            for job, fence in claimer.held()
            if (job, fence) not in known
        ]
        claimer.exchange(0, unknown)

    def _commit(self, claimer: Claimer, wanted: int) -> list[Claim]:
        while len(self._finished) > MOST_AT_ONCE:
            self._commit_some(claimer, 0)
        return self._commit_some(claimer, wanted)

    def _commit_some(self, claimer: Claimer, wanted: int) -> list[Claim]:
        batch = [self._finished.popleft() for _ in range(min(len(self._finished), MOST_AT_ONCE))]
        if not batch and not wanted:
            return []
        try:
            claims, states = claimer.exchange(wanted, [each.settlement for each in batch])
            if refused := [each.settlement for each in batch if each.settlement[:2] not in states]:
                states.update(claimer.settled_earlier(refused))
        except BaseException:
            self._finished.extend(batch)
            raise
        self._host.release([each.attempt.claim for each in batch])
        for each in batch:
            state = states.get(each.settlement[:2])
            if state != "succeeded" or self._queue._observed:
                self._announce(each, state)
        return claims

    def _announce(self, finished: _Finished, state: str | None) -> None:
        attempt, settlement, error = finished
        claim, emit, title = attempt.claim, self._queue._emit, self._queue._title
        job = (claim.id, claim.task)
        cause = "the loss of its worker" if error is None else type(error).__name__
        if state is None:
            log.warning("%s refused the outcome of job %s of %r: its lease had lapsed", title, *job)
            emit(events.JobLeaseLost, *job, claim.fence)
        elif state == "cancelled":
            emit(events.JobCancelled, *job)
        elif settlement.state is JobState.SUCCEEDED:
            emit(events.JobSucceeded, *job, claim.attempt, attempt.elapsed / SECOND)
        elif settlement.state is JobState.DEAD:
            attempts = claim.attempt - settlement.refund
            log.error(
                "%s: job %s of %r is dead after %s at attempt %d", title, *job, cause, attempts
            )
            emit(events.JobDead, *job, attempts, error)
        elif settlement.refund:
            emit(events.JobDeferred, *job, settlement.wait / SECOND, error)
        else:
            log.info("%s: job %s of %r will be retried after %s", title, *job, cause)
            emit(events.JobRetryScheduled, *job, claim.attempt, settlement.wait / SECOND, error)
