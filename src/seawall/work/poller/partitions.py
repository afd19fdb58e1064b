"""`PartitionClaimer`: claims jobs from a queue's partitions, and applies their rate limit.

The worker's `Backlog` has one for each queue or workflow that has had jobs in partitions. A
`Subscription` names the queue, its tasks and its limits. The SQL is in `storage/partitions.py`.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import JobState
from seawall.work.poller.sources import PolledSources
from seawall.work.queues.permits import QueuePermits
from seawall.work.storage import claims, partitions
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import MAX_JOBS, Batch
from seawall.work.storage.partitions import PartitionClaims


class PartitionClaimer:
    """Claims from the partitions of one queue or workflow. Only the poller's thread uses it.

    The worker learns whose turn it is only from the claim, so it takes a partition's permits
    afterwards. Jobs that get no permit are handed back. Their partition then has no turn until its
    next permit is due.
    """

    def __init__(self, sources: PolledSources, subscription: Subscription) -> None:
        self._sources, self._store, self._subscription = sources, sources.store, subscription
        #: The turns that the last batch found stale. More are likely, as after a purge.
        self._stale = 0
        #: The most jobs to claim from one partition. It follows the permits that are granted.
        self._depth = MAX_JOBS if subscription.partitions.rate_limiter is None else 2

    def add_claim(
        self, batch: Batch, wanted: int, inline: int, then: Callable[[PartitionClaims], None]
    ) -> None:
        """Add a claim of up to `wanted` jobs to `batch`. `then` gets the jobs that may start.

        Arguments of up to `inline` bytes come with the claim.
        """
        stale, self._stale = self._stale, 0
        if stale:
            batch.add(partitions.delete_stale_turns(self._subscription, 4 * stale), self._add_stale)

        def claimed(result: PartitionClaims) -> None:
            self._add_stale(result.turns - len({claim.partition for claim in result.claims}))
            granted, rejected, waits = self._take_permits(result.claims)
            then(result._replace(claims=granted, deleted=result.deleted + len(waits)))
            if rejected:
                self._hand_back(rejected, waits)

        engine = self._store.engine
        batch.add(
            partitions.claim(engine, self._subscription, wanted, inline, self._depth), claimed
        )

    def _add_stale(self, count: int) -> None:
        self._stale += count

    @cached_property
    def _permits(self) -> QueuePermits | None:
        limiter = self._subscription.partitions.rate_limiter
        return None if limiter is None else QueuePermits(limiter, self._store)

    def _take_permits(self, taken: list[Claim]) -> tuple[list[Claim], list[Claim], dict[str, int]]:
        """Returns the claims that may start, the others, and the waits of their partitions."""
        if self._permits is None:
            return taken, [], {}
        left, waits = Counter[str](), {}
        for name, count in Counter(c.partition for c in taken if self._needs_permit(c)).items():
            left[name], wait = self._permits.use(name, count)
            if left[name] < count:
                waits[name] = wait
        if left:
            self._depth = min(2 * max(left.values()) + 1, MAX_JOBS)
        granted, rejected = [], []
        for claim in taken:
            if not self._needs_permit(claim):
                granted.append(claim)
            elif left[claim.partition]:
                left[claim.partition] -= 1
                granted.append(claim)
            else:
                rejected.append(claim)
        return granted, rejected, waits

    def _needs_permit(self, claim: Claim) -> bool:
        """Each attempt at a job needs a permit. A run needs one to begin."""
        return bool(claim.partition) and (claim.attempt == 1 or not self._subscription.has_runs)

    def _hand_back(self, rejected: list[Claim], waits: dict[str, int]) -> None:
        """Hand back the jobs that got no permit, and postpone their partitions by `waits`.

        If this fails, the poller's maintenance hands the jobs back after the outage.
        """
        results = [
            JobResult(each.id, each.fence, JobState.READY, refund=1, front=int(each.recovered))
            for each in rejected
        ]
        batch = Batch()
        batch.add(claims.hand_back(results), self._sources.unreturned.extend)
        batch.add(partitions.postpone(self._subscription.queue, waits))
        batch.send(self._store)()
