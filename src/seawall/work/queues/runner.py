"""Runs one queue's jobs for a worker.

Jobs that have finished are settled in the commit that claims their successors, so a busy worker
makes one commit for a whole round of jobs.
"""

from typing import TYPE_CHECKING

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.events import queue as events
from seawall.core.log import log
from seawall.work.jobs.claims import MOST_AT_ONCE, Claim, Claimer, Settlement
from seawall.work.jobs.schema import JobState
from seawall.work.queues.attempt import JobAttempts
from seawall.work.source import Host, Runner

if TYPE_CHECKING:
    from seawall.work.queues.queue import Queue

_SURVEY_EVERY = 5 * SECOND
_MOST_REPORTED = 1000


class QueueRunner(Runner):
    """Claims a queue's jobs, and commits their settlements."""

    most_claims = MOST_AT_ONCE

    def __init__(self, queue: "Queue", host: Host) -> None:
        settings = queue.settings
        self.queue = queue.name
        self.lease = nanos(settings.lease)
        self.max_running = settings.max_running
        self.tasks = list(queue.tasks)
        self._queue, self._host = queue, host
        self._permits = queue._permits
        self._attempts = JobAttempts(queue, host)
        self._finished = self._attempts.finished
        self._reported: set[str] = set()
        self._survey_at = 0
        self._claimer: Claimer | None = None

    def spare(self) -> int:
        return self._attempts.spare()

    def exchange(self, claimer: Claimer, wanted: int, expected: bool) -> list[Claim]:
        self._claimer = claimer
        if not self._attempts.accepting:
            wanted = 0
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
        self._attempts.start(claims)

    def lost(self, claim: Claim) -> None:
        self._attempts.stop(claim)

    cancel = lost

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if error is None:
            self._queue._emit(events.QueueStoreRestored)
        else:
            self._queue._emit(events.QueueStoreLost, error)

    def upkeep(self, claimer: Claimer) -> bool:
        queue = self._queue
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
        self._attempts.abandon_all()
        # A cancelled coroutine gets a moment to clean up before another worker starts its job.
        self._host.executor.await_cancelled()
        self._attempts.close()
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
        self._host.release([each.claim for each in batch])
        for each in batch:
            state = states.get(each.settlement[:2])
            if state != "succeeded" or self._queue._observed:
                self._attempts.announce(each, state)
        return claims
