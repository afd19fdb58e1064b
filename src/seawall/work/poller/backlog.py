"""`Backlog`: estimates how many jobs wait in each queue, and chooses which to claim next.

The poller uses it in each round. One query, a *poll*, finds the ready jobs of all queues. A claim
is sent only for a queue that has some. Polls are frequent after any activity, and then slow down to
the database's `poll_interval`. A *hint* is a notification that a queue may have new jobs. To
*prefetch* is to claim a job just before a slot becomes free. Times are nanoseconds on the system
clock.
"""

from functools import partial
from operator import attrgetter

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.work.jobs.claims import Claim
from seawall.work.poller.partitions import PartitionClaimer
from seawall.work.poller.sources import PolledSource, PolledSources
from seawall.work.storage import claims, partitions
from seawall.work.storage.claims import QueueRange, WaitingJobs
from seawall.work.storage.operations import MAX_JOBS, Batch
from seawall.work.storage.partitions import PartitionClaims

MIN_INTERVAL = 2 * MILLISECOND
# A poll counts a task's ready jobs up to this. A backlog that reaches it counts as _MANY.
_MAX_COUNTED = 32
_MANY = 2**62
# The estimate for partitions, whose jobs are not counted. It is too low for a prefetch.
_SOME = 2**30
# The queues that one batch claims from, and those whose delayed jobs it makes ready.
_MAX_QUEUES = 32


class Backlog:
    """The poller's estimate of each source's ready jobs. It schedules the polls and the claims.

    Only the poller's thread uses this, except for `hint`.
    """

    def __init__(self, sources: PolledSources) -> None:
        self._sources = sources
        self._max_interval = sources.store.poll_interval
        #: About how many jobs each source could claim now. A source with none is left out.
        self._ready: dict[PolledSource, int] = {}
        #: Sources with more ready jobs than their `max_running` allows to start.
        self._capped: set[PolledSource] = set()
        #: Sources that have ready jobs in partitions, each with whether a partition has a turn.
        self._partitioned: dict[PolledSource, bool] = {}
        #: A claimer for each source that has ever had ready jobs in partitions.
        self._claimers: dict[PolledSource, PartitionClaimer] = {}
        #: Sources that may have new jobs, and have not been polled.
        self._hinted: set[PolledSource] = set()
        #: Queues with delayed jobs that are due, and those that had some at the last poll.
        self._due: list[str] = []
        self._was_due: list[str] = []
        self._interval = MIN_INTERVAL
        self._poll_at = self._polled_at = 0
        self._counts_running = any(source.subscription.max_running for source in sources.all)

    def hint(self, queue: str) -> None:
        """On any thread: `queue` may have new jobs."""
        if sources := self._sources.by_queue.get(queue):
            self._hinted.update(sources)
            self._sources.wakeup.set()

    def next_at(self, may_claim: bool) -> int:
        """Returns when the next poll is due, or the next claim."""
        if self._hinted:
            return 0
        return min([self._poll_at, *map(_resume_at, self._ready if may_claim else ())])

    def has_partitions(self, source: PolledSource) -> bool:
        """Whether the last poll found ready jobs of `source` in partitions."""
        return source in self._partitioned

    def ended(self, source: PolledSource, count: int) -> None:
        """Note that the current batch ends `count` of `source`'s jobs, so that others may start."""
        if source in self._capped or source in self._partitioned:
            self._ready[source] = self._ready.get(source, 0) + count
        elif self._ready.get(source, 0) < _MANY // 2:
            self._poll_soon()

    def candidates(self, batch: Batch) -> list[tuple[PolledSource, int]]:
        """Return the sources to claim for, least recently served first.

        Each comes with its number of ready jobs, or 0 if that is unknown.
        """
        for queue in self._due[:_MAX_QUEUES]:
            batch.add(claims.promote(queue))
            self._hinted.update(self._sources.by_queue[queue])
        del self._due[:_MAX_QUEUES]
        now = SYSTEM_CLOCK.now()
        found = [source for source in self._ready if _resume_at(source) <= now]
        hinted = [self._hinted.pop() for _ in range(len(self._hinted))]
        if hinted:
            self._poll_soon()
            if found or len(hinted) > 1 or self._must_poll_first(hinted[0]):
                self._poll_at = 0
            elif hinted[0].runner.resume_at <= now:
                # No other source needs the slots, so a claim without a poll saves a round trip.
                self._polled_at = now
                return [(hinted[0], 0)]
        found.sort(key=attrgetter("served_at"))
        return [(source, self._ready[source]) for source in found[:_MAX_QUEUES]]

    def add_claims(
        self, batch: Batch, candidates: list[tuple[PolledSource, int]], slots: int, prefetch: int
    ) -> int:
        """Divides `slots` among `candidates`. Returns how many jobs the batch asks for.

        `prefetch` is from `prefetch_count`.
        """
        unpolled = {source for source, backlog in candidates if not backlog}
        left = total = min(slots + prefetch, MAX_JOBS)
        shares = []
        for source, backlog in candidates:
            wanted = source.runner.allowance(min(left, backlog or left), backlog)
            if wanted:
                shares.append((source, wanted))
                left -= wanted
            elif source.runner.resume_at <= SYSTEM_CLOCK.now():
                source.retry_at = SYSTEM_CLOCK.now() + self._max_interval
            if not left:
                break
        # In order of name, because a claim under `max_running` or from partitions locks its queue.
        for source, wanted in sorted(shares, key=lambda share: share[0].subscription.queue):
            inline = batch.max_bytes // (total - left)
            if source in self._partitioned or (source in unpolled and source in self._claimers):
                then = partial(self._claimed_in_turn, source, wanted, slots)
                self._claimers[source].add_claim(batch, wanted, inline, then)
            else:
                claim = claims.claim(source.subscription, wanted, inline)
                batch.add(claim, partial(self._claimed, source, wanted, slots))
        return total - left

    def add_poll(self, batch: Batch, queue_range: QueueRange, forced: bool) -> bool:
        """Adds a poll if one is due. Returns whether it did."""
        now = SYSTEM_CLOCK.now()
        # A poll that shares a round trip is cheap, so its interval counts from the last one's
        # start.
        due_at = min(self._poll_at, self._polled_at + self._interval) if batch else self._poll_at
        if now < due_at and not forced:
            return False
        self._polled_at = now
        for source in self._partitioned:
            found = partial(self._partitioned.__setitem__, source)
            batch.add(partitions.has_turn(source.subscription), found)
        poll = claims.find_waiting(queue_range, _MAX_COUNTED, self._counts_running)
        batch.add(poll, self._polled)
        return True

    def start(self) -> None:
        """Forget all estimates. Called before the first round, and after an outage."""
        self._ready, self._capped, self._poll_at = {}, set(), 0
        self._hinted.clear()
        self._partitioned = {}

    def apply_settings(self) -> None:
        """Use the sources' new subscriptions."""
        self._counts_running = any(source.subscription.max_running for source in self._sources.all)
        self._claimers = {
            each: PartitionClaimer(self._sources, each.subscription) for each in self._claimers
        }
        self.start()

    def _must_poll_first(self, source: PolledSource) -> bool:
        # The new job may be in a partition that is at its limit.
        return source.runner.must_poll_first or source in self._partitioned

    def _poll_soon(self) -> None:
        self._interval = MIN_INTERVAL
        self._poll_at = min(self._poll_at, SYSTEM_CLOCK.now() + MIN_INTERVAL)

    def _claimed(self, source: PolledSource, wanted: int, slots: int, taken: list[Claim]) -> None:
        """Update the estimate after a claim for `wanted` jobs, and start those that it got."""
        now, expected = SYSTEM_CLOCK.now(), self._ready.pop(source, None)
        if len(taken) < wanted:
            self._capped.discard(source)
        elif expected is None:
            self._ready[source] = wanted
        elif expected > wanted:
            self._ready[source] = expected - wanted
        if taken:
            if source not in self._ready and source not in self._capped:
                self._poll_soon()
            self._start(source, slots, taken)
        elif expected is not None:
            # The claim got nothing, so wait before the next one. A poll also counts jobs that
            # cannot be claimed, because they have expired or are locked.
            source.retry_at = now + self._interval

    def _claimed_in_turn(
        self, source: PolledSource, wanted: int, slots: int, result: PartitionClaims
    ) -> None:
        """Like `_claimed`, for a claim from partitions."""
        taken, expected = result.claims, self._ready.pop(source, 0)
        if len(taken) == wanted and expected > wanted:
            self._ready[source] = expected - wanted
        elif taken or result.deleted:
            self._poll_soon()
            if len(taken) < wanted:
                # A partition may have more jobs than its share, or wait behind empty partitions.
                self._poll_at = 0
        elif result.turns:  # Somebody has locked the jobs.
            source.retry_at = SYSTEM_CLOCK.now() + self._interval
        if taken:
            self._start(source, slots, taken)

    def _start(self, source: PolledSource, slots: int, taken: list[Claim]) -> None:
        source.served_at = SYSTEM_CLOCK.now()
        self._sources.held.update(dict.fromkeys(taken, source))
        if slots:
            source.runner.take(taken[:slots])
        if len(taken) > slots:
            source.runner.prefetch(taken[slots:])

    def _polled(self, waiting: WaitingJobs) -> None:
        """Replace all estimates with the result of a poll, and schedule the next poll."""
        by_queue, ready, running = self._sources.by_queue, dict[PolledSource, int](), {}
        had_turn, self._partitioned = self._partitioned, {}
        for backlog in waiting.backlogs:
            sources = by_queue.get(backlog.queue, ())
            owners = [source for source in sources if backlog.task in source.tasks]
            count = _MANY if backlog.ready >= _MAX_COUNTED else backlog.ready
            for source in owners:
                ready[source], running[source] = ready.get(source, 0) + count, backlog.running
                if backlog.partitioned:
                    self._partitioned[source] = had_turn.get(source, True)
            if sources and not owners:
                sources[0].runner.found_unknown(backlog.task)
        for source, has_turn in self._partitioned.items():
            ready[source] = _SOME if has_turn or ready[source] else 0
            if source not in self._claimers:
                self._claimers[source] = PartitionClaimer(self._sources, source.subscription)
        self._ready, self._capped = {}, set()
        for source, count in ready.items():
            limit = source.subscription.max_running
            free = count if limit is None else limit - running[source]
            if count > free:
                self._capped.add(source)
            if count and free > 0 and source.runner.error is None:
                self._ready[source] = min(count, free)
        self._poll_at = SYSTEM_CLOCK.now() + self._interval
        self._interval = min(self._interval * 2, self._max_interval)
        due = [queue for queue in waiting.due if queue in by_queue]
        # The same jobs may stay due while somebody has them locked, and must not keep this busy.
        if due and due != self._was_due:
            self._sources.wakeup.set()
        self._due, self._was_due = due, due.copy()


def prefetch_count(candidates: list[tuple[PolledSource, int]]) -> int:
    """Return how many jobs to claim before their slots are free.

    Only a source with a long backlog and no competitor prefetches, so that it takes no job or slot
    that another source or worker could use.
    """
    source, backlog = candidates[0]
    return source.runner.slots_soon_free() if len(candidates) == 1 and backlog > _MANY // 2 else 0


def _resume_at(source: PolledSource) -> int:
    return max(source.retry_at, source.runner.resume_at)
