"""`Maintenance`: the clean-up that a worker's poller does about twice a second.

It sweeps the queues that need it, and frees runs whose deadline passes while they wait in a
partition. It also hands back jobs that the database counts as this worker's, but that the worker
does not know of. That happens when the reply to a claim is lost. A `Service` is other periodic
work, such as that of workflows. Times are nanoseconds on the system clock.
"""

from collections import deque
from functools import partial

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores.sql import Rows
from seawall.work.jobs.claims import JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.poller.backlog import Backlog
from seawall.work.poller.sources import PolledSource, PolledSources
from seawall.work.storage import claims, sweeps
from seawall.work.storage.claims import QueueRange
from seawall.work.storage.operations import MAX_JOBS, Batch
from seawall.work.storage.sweeps import SWEEP_SIZE, SweepResult

INTERVAL = 500 * MILLISECOND
#: Every lease may run out during an outage. Their holders get this long to renew them after it.
RENEWAL_HEAD_START = SECOND
# A notification is not sent if another has just been sent, so each is followed by a second check.
_RECHECK_INTERVAL = 25 * MILLISECOND
_SWEEP_INTERVAL = 10 * MILLISECOND
# The queues that one batch sweeps, and those that one check asks about their old jobs.
_MAX_SWEPT = 10
_MAX_CHECKED = 50


class Maintenance:
    """Adds the periodic work to the poller's batches, and calls each `Service`.

    One query finds the queues that need a sweep, and only those are swept.
    """

    def __init__(self, sources: PolledSources, backlog: Backlog) -> None:
        self._sources, self._backlog = sources, backlog
        self._swept: dict[str, PolledSource] = {
            source.subscription.queue: source
            for source in sources.all
            if source.runner.retention is not None
        }
        self._to_check = deque(self._swept)
        self._to_sweep: dict[str, None] = {}
        self._unknown: list[JobResult] = []
        self._workflows = [source for source in sources.all if source.subscription.has_runs]
        self._with_late_runs: list[str] = []
        self._check_at = self._sweep_at = 0
        self._after_outage = self._is_hinted = False

    def start(self, after_outage: bool) -> None:
        """Called before the first round, and before the first after an outage."""
        self._after_outage, self._check_at = after_outage, 0
        if after_outage:
            self._sweep_at = SYSTEM_CLOCK.now() + RENEWAL_HEAD_START

    def check_soon(self) -> None:
        """On any thread: a service may have new work."""
        if self._sources.services:
            self._is_hinted = True
            self._sources.wakeup.set()

    def next_at(self) -> int:
        """Return when maintenance next needs a round."""
        if self._is_hinted:
            return 0
        return min(self._check_at, self._sweep_at) if self._to_sweep else self._check_at

    def is_done(self) -> bool:
        """Whether nothing is left to sweep or to hand back."""
        return not (self._to_sweep or self._unknown)

    def add_reads(self, batch: Batch, queue_range: QueueRange) -> None:
        """If a check is due, call the services and add the check's queries."""
        if self._is_hinted:
            self._is_hinted, interval = False, _RECHECK_INTERVAL
        elif SYSTEM_CLOCK.now() >= self._check_at:
            interval = INTERVAL
        else:
            return
        is_first, self._check_at = not self._check_at, SYSTEM_CLOCK.now() + interval
        for service in self._sources.services.values():
            service.maintain()
        if self._swept or self._after_outage:
            batch.add(claims.held_by(self._sources.worker.id, queue_range), self._compare_claims)
        if self._swept:
            queues = list(self._to_check)[:_MAX_CHECKED]
            self._to_check.rotate(-len(queues))
            checked = [(queue, self._swept[queue].runner.retention or 0) for queue in queues]
            batch.add(sweeps.find_queues_to_sweep(queue_range, checked), self._found)
        # The first check comes before the first poll.
        if waiting := [
            it for it in self._workflows if is_first or self._backlog.has_partitions(it)
        ]:
            search = sweeps.find_late_runs([source.subscription.queue for source in waiting])
            batch.add(search, self._with_late_runs.extend)

    def add_writes(self, batch: Batch) -> None:
        """Add the sweeps and the hand-backs that the last check found necessary."""
        if self._unknown:
            # If this fails, the next check finds them again.
            unknown, self._unknown = self._unknown[:MAX_JOBS], self._unknown[MAX_JOBS:]
            batch.merge(claims.complete, unknown, lambda _: None)
        if unreturned := self._sources.unreturned:
            batch.add(claims.hand_back(unreturned.copy()), self._still_locked)
        while self._with_late_runs:
            queue = self._with_late_runs.pop()
            batch.add(sweeps.release_late_runs(queue), partial(self._released, queue))
        if not self._to_sweep or SYSTEM_CLOCK.now() < self._sweep_at:
            return
        self._sweep_at = SYSTEM_CLOCK.now() + _SWEEP_INTERVAL
        queues, held = list(self._to_sweep)[:_MAX_SWEPT], self._sources.held
        for queue in queues:
            source = self._swept[queue]
            own = [claim.id for claim in held if held[claim].subscription.queue == queue]
            sweep = sweeps.sweep(
                queue, source.runner.retention or 0, own, SWEEP_SIZE // len(queues)
            )
            batch.add(sweep, partial(self._after_sweep, queue))

    def _compare_claims(self, stored: Rows) -> None:
        """Find the jobs in `stored` that this worker does not know that it has claimed."""
        sources = self._sources
        known = {(claim.id, claim.fence) for claim in sources.held}
        # Workflows' queues are compared only after an outage. At other times, an unknown run is one
        # that could not be read, and the supervisor recovers it.
        queues = sources.by_queue if self._after_outage else self._swept
        self._after_outage = False
        self._unknown = [
            JobResult(job, fence, JobState.READY, refund=1, front=1)
            for job, fence, queue in stored
            if queue in queues and (job, fence) not in known
        ]

    def _still_locked(self, results: list[JobResult]) -> None:
        self._sources.unreturned = results

    def _released(self, queue: str, count: int) -> None:
        if count:
            self._backlog.hint(queue)
        if count == SWEEP_SIZE:
            self._with_late_runs.append(queue)

    def _found(self, queues: list[str]) -> None:
        self._to_sweep.update(dict.fromkeys(queue for queue in queues if queue in self._swept))

    def _after_sweep(self, queue: str, swept: SweepResult) -> None:
        del self._to_sweep[queue]
        if swept.more:
            self._to_sweep[queue] = None
        if swept.recovered:
            self._backlog.hint(queue)
        self._swept[queue].runner.swept(swept)
