"""`QueueRunner`: starts the jobs that a worker has claimed from a queue, and stores their results.

The `Poller`, the worker's one thread for a store, calls its methods, which `Runner` in
`work/source.py` documents. The commit that records finished jobs also claims the next ones. So a
busy worker makes one commit for many jobs.
"""

from collections import deque

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MAX_DURATION, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.locked_claims import LockedClaims
from seawall.work.queues import events
from seawall.work.queues.attempt import JobAttempts, PendingResult
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.progress import ProgressReports
from seawall.work.queues.task import Tasks
from seawall.work.source import Runner, RunnerHost
from seawall.work.storage import claims
from seawall.work.storage.claims import States, Subscription
from seawall.work.storage.operations import Batch, size_of
from seawall.work.storage.sweeps import SweepResult
from seawall.work.time_skipping import skipper_of

_MAX_REPORTED = 1000


class QueueRunner(Runner):
    """The `Runner` of a queue: it starts the claimed jobs, and records their results.

    A result moves from `_finished` to `_sent`. If the store rejects it, it moves to `_rejected`,
    and a read finds out whether an earlier commit, whose reply was lost, had stored it. If its
    job is locked, it moves to `_locked`, and from there back to `_finished`.
    """

    def __init__(self, queue: BaseQueue, tasks: Tasks, host: RunnerHost) -> None:
        lease = nanos(queue.settings.lease)
        self.subscription = Subscription(queue.name, list(tasks), host.id, lease)
        self._queue, self._host = queue, host
        self._attempts = JobAttempts(queue, tasks, host)
        self._finished = self._attempts.finished
        self._progress = ProgressReports(host.wake)
        #: Claims whose arguments were too large to come with them.
        self._unread: deque[Claim] = deque()
        #: Results that have been sent, and those that the store did not accept.
        self._sent: list[PendingResult] = []
        self._rejected: list[PendingResult] = []
        self._locked = LockedClaims(self._finished.append)
        self._reported: set[str] = set()
        self._is_abandoned = self._is_closed = False
        self.apply_settings()

    def apply_settings(self) -> None:
        queue, settings = self._queue, self._queue.settings
        self.apply_limits(settings.max_running, settings.partition_limits, queue.permits)
        # A test that has skipped some days must still find its jobs.
        self.retention = MAX_DURATION if skipper_of(queue.store) else nanos(settings.retention)
        self._attempts.apply_settings()

    def spare(self) -> int:
        unstored = len(self._sent) + len(self._rejected) + len(self._locked.items)
        return self._attempts.spare() + unstored

    def blocked(self) -> int:
        return len(self._unread)

    def due_in(self) -> int | None:
        if self._is_paused():
            return None
        if self._finished or self._unread or self._rejected:
            return 0
        return self.or_refund_in(self._locked.or_check_in(self._progress.due_in()))

    def allowance(self, wanted: int, backlog: int) -> int:
        return super().allowance(wanted, backlog) if self._attempts.group.accepting else 0

    def take(self, claims: list[Claim]) -> None:
        if self.permit_buffer is not None:
            self.permit_buffer.spend(len(claims))
        report = self._progress.report
        for claim in claims:
            claim.on_progress = report
        # Jobs start in order, so a job whose arguments must still be read holds up later ones.
        self._unread.extend(claims)
        self._start_those_read()

    def add_reads(self, batch: Batch) -> None:
        if self._rejected:
            rejected = [each.result for each in self._rejected]
            batch.merge(claims.completed_earlier, rejected, self._confirm, self._host.id)
        self._locked.add_reads(batch)
        wanted = []
        for claim in self._unread:
            if claim.payload is None:
                if not batch.admit(claim.size):
                    break
                wanted.append(claim.id)
        if wanted:
            batch.merge(claims.read_payloads, wanted, self._received)

    def add_writes(self, batch: Batch) -> int:
        if self._is_paused():
            return 0
        if self.permit_buffer is not None:
            self.permit_buffer.refund_unused(SYSTEM_CLOCK.now())
        finished, sent = self._finished, self._sent
        while finished:
            result = finished[0].result
            if not batch.admit(size_of(result.result, result.error, result.traceback)):
                break
            sent.append(finished.popleft())
        self._progress.add_writes(batch, (each.claim for each in sent))
        if sent:
            batch.merge(claims.complete, [each.result for each in sent], self._completed)
            if keys := [(e.claim.task, e.claim.key) for e in sent if e.claim.is_debounced]:
                batch.add(claims.release_debounced(self.subscription.queue, keys))
        return len(sent)

    def round_failed(self) -> None:
        self._progress.round_failed()
        sent, self._sent = self._sent, []
        self._finished.extendleft(reversed(sent))

    def lost(self, claim: Claim) -> None:
        self._attempts.stop(claim)

    cancel = lost

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if error is None:
            self._queue.emit(events.QueueStoreRestored)
        else:
            self._queue.emit(events.QueueStoreLost, error)

    def swept(self, swept: SweepResult) -> None:
        queue = self._queue
        for job, task in swept.recovered:
            log.warning("%s recovered job %s of task %r: its lease expired", queue.title, job, task)
            queue.emit(events.JobRecovered, job, task)
        for job, task in swept.expired:
            queue.emit(events.JobExpired, job, task)

    def found_unknown(self, task: str) -> None:
        if task not in self._reported and len(self._reported) < _MAX_REPORTED:
            self._reported.add(task)
            log.warning("%s has jobs of task %r, unknown to this worker", self._queue.title, task)
            self._queue.emit(events.QueueUnknownTask, task)

    def abandon(self) -> None:
        self._is_abandoned = True
        self._attempts.abandon_all()

    def close(self) -> None:
        self._is_closed = True
        self._attempts.close()
        while self._unread:
            claim = self._unread.popleft()
            result = JobResult(claim.id, claim.fence, JobState.READY, refund=1, front=1)
            self._finished.append(PendingResult(claim, result, None, 0))
        if self.permit_buffer is not None:
            self.permit_buffer.refund_unused()

    def _is_paused(self) -> bool:
        """Whether results are held back, because the worker has just cancelled its jobs.

        A cancelled coroutine gets a moment to clean up before another worker starts its job.
        """
        return self._is_abandoned and not self._is_closed

    def _received(self, payloads: dict[str, str | None]) -> None:
        """Give large arguments, which are read after the claim, to their jobs."""
        for claim in self._unread:
            if claim.id in payloads:
                claim.payload, claim.size = payloads[claim.id] or "", 0
        self._start_those_read()

    def _start_those_read(self) -> None:
        """Start the jobs at the front of the line whose arguments have been read."""
        unread, ready = self._unread, []
        while unread and not self._is_abandoned and (unread[0].payload is not None):
            ready.append(unread.popleft())
        if ready:
            self._host.expect(len(ready))
            self._attempts.start(ready)

    def _completed(self, states: States) -> None:
        """Handle the reply to the results that were sent. `states` has those that were stored."""
        sent, self._sent = self._sent, []
        self._rejected += [each for each in sent if each.result[:2] not in states]
        self._finish([each for each in sent if each.result[:2] in states], states)

    def _confirm(self, states: States) -> None:
        """Finish the rejected results. `states` has those that an earlier commit had stored."""
        rejected, self._rejected = self._rejected, []
        for each in rejected:
            if states.get(each.result[:2]) == JobState.RUNNING:
                self._locked.add(each.claim, each)
        self._finish([each for each in rejected if each.claim not in self._locked.items], states)

    def _finish(self, completed: list[PendingResult], states: States) -> None:
        self._host.release([each.claim for each in completed])
        for each in completed:
            state = states.get(each.result[:2])
            if state != "succeeded" or self._queue.has_routine_listeners:
                self._attempts.emit_result(each, state)
