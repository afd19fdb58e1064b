"""What a poller knows about the jobs that wait, and which of them it claims next.

One query, a look, finds the ready jobs of all the queues. Only queues that have some are claimed
from. Looks come quickly after anything has happened, and then less often, down to the store's
`poll_interval`. Times are on the system's clock.
"""

from functools import partial
from operator import attrgetter

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.work.jobs.claims import Claim
from seawall.work.poller.sources import PolledSource, PolledSources
from seawall.work.storage import claims
from seawall.work.storage.claims import QueueRange, WaitingJobs
from seawall.work.storage.operations import MAX_JOBS, Batch

MIN_INTERVAL = 2 * MILLISECOND
# A look counts a task's ready jobs up to this. A backlog that reaches it counts as _MANY.
_MAX_COUNTED = 32
_MANY = 2**62
# The queues that one batch claims from, and those whose delayed jobs it makes ready.
_MAX_QUEUES = 32


class Backlog:
    """Only the poller's thread uses this, except for `hint`."""

    def __init__(self, lanes: PolledSources) -> None:
        self._lanes = lanes
        self._max_interval = lanes.store.poll_interval
        #: About how many jobs each lane could claim now. A lane with none is left out.
        self._ready: dict[PolledSource, int] = {}
        #: Lanes with more ready jobs than their `max_running` has room for.
        self._capped: set[PolledSource] = set()
        #: Lanes that may have new jobs, and have not been looked at.
        self._hinted: set[PolledSource] = set()
        #: Queues with delayed jobs that are due, and those that had some at the last look.
        self._due: list[str] = []
        self._was_due: list[str] = []
        self._interval = MIN_INTERVAL
        self._look_at = self._looked_at = 0
        self._counts_running = any(lane.subscription.max_running for lane in lanes.all)

    def hint(self, queue: str) -> None:
        """On any thread: `queue` may have new jobs."""
        if lanes := self._lanes.by_queue.get(queue):
            self._hinted.update(lanes)
            self._lanes.wakeup.set()

    def next_at(self, may_claim: bool) -> int:
        """Returns when the next look is due, or the next claim."""
        if self._hinted:
            return 0
        return min([self._look_at, *map(_resume_at, self._ready if may_claim else ())])

    def ended(self, lane: PolledSource, count: int) -> None:
        """The batch that is being filled ends `count` of `lane`'s claims."""
        if lane in self._capped:
            self._ready[lane] = self._ready.get(lane, 0) + count
        elif self._ready.get(lane, 0) < _MANY // 2:
            self._expect_news()

    def candidates(self, batch: Batch) -> list[tuple[PolledSource, int]]:
        """Returns the lanes to claim for, in their turn, each with its backlog or 0 if unknown."""
        for queue in self._due[:_MAX_QUEUES]:
            batch.add(claims.promote(queue))
            self._hinted.update(self._lanes.by_queue[queue])
        del self._due[:_MAX_QUEUES]
        now = SYSTEM_CLOCK.now()
        found = [lane for lane in self._ready if _resume_at(lane) <= now]
        hinted = [self._hinted.pop() for _ in range(len(self._hinted))]
        if hinted:
            self._expect_news()
            if found or len(hinted) > 1 or hinted[0].runner.must_look_first:
                self._look_at = 0
            elif hinted[0].runner.resume_at <= now:
                # With no rival for the places, a claim that may find nothing saves a round trip.
                self._looked_at = now
                return [(hinted[0], 0)]
        found.sort(key=attrgetter("served_at"))
        return [(lane, self._ready[lane]) for lane in found[:_MAX_QUEUES]]

    def add_claims(
        self, batch: Batch, candidates: list[tuple[PolledSource, int]], places: int, ahead: int
    ) -> int:
        """Divides `places` among `candidates`. Returns how many jobs the batch asks for.

        `ahead` is from `claimable_ahead`.
        """
        left = total = min(places + ahead, MAX_JOBS)
        shares = []
        for lane, backlog in candidates:
            wanted = lane.runner.allowance(min(left, backlog or left), backlog)
            if wanted:
                shares.append((lane, wanted))
                left -= wanted
            elif lane.runner.resume_at <= SYSTEM_CLOCK.now():
                lane.retry_at = SYSTEM_CLOCK.now() + self._max_interval
            if not left:
                break
        # In order of name, because a claim under `max_running` locks its queue.
        for lane, wanted in sorted(shares, key=lambda share: share[0].subscription.queue):
            claim = claims.claim(lane.subscription, wanted, batch.max_bytes // (total - left))
            batch.add(claim, partial(self._claimed, lane, wanted, places))
        return total - left

    def add_look(self, batch: Batch, span: QueueRange, forced: bool) -> bool:
        """Adds a look if one is due. Returns whether it did."""
        now = SYSTEM_CLOCK.now()
        # One that shares a round trip need not wait for a pause after the last.
        due_at = min(self._look_at, self._looked_at + self._interval) if batch else self._look_at
        if now < due_at and not forced:
            return False
        self._looked_at = now
        batch.add(claims.find_waiting(span, _MAX_COUNTED, self._counts_running), self._looked)
        return True

    def start(self) -> None:
        """Forgets what it knew, as after an outage."""
        self._ready, self._capped, self._look_at = {}, set(), 0
        self._hinted.clear()

    def _expect_news(self) -> None:
        self._interval = MIN_INTERVAL
        self._look_at = min(self._look_at, SYSTEM_CLOCK.now() + MIN_INTERVAL)

    def _claimed(self, lane: PolledSource, wanted: int, places: int, taken: list[Claim]) -> None:
        now, expected = SYSTEM_CLOCK.now(), self._ready.pop(lane, None)
        if len(taken) < wanted:
            self._capped.discard(lane)
        elif expected is None:
            self._ready[lane] = wanted
        elif expected > wanted:
            self._ready[lane] = expected - wanted
        if taken:
            lane.served_at = now
            if lane not in self._ready and lane not in self._capped:
                self._expect_news()
            self._lanes.held.update(dict.fromkeys(taken, lane))
            if places:
                lane.runner.take(taken[:places])
            if len(taken) > places:
                lane.runner.take_ahead(taken[places:])
        elif expected is not None:
            # A look also counts jobs that have expired, or that somebody has locked.
            lane.retry_at = now + self._interval

    def _looked(self, waiting: WaitingJobs) -> None:
        by_queue, ready, running = self._lanes.by_queue, dict[PolledSource, int](), {}
        for backlog in waiting.backlogs:
            lanes = by_queue.get(backlog.queue, ())
            owners = [lane for lane in lanes if backlog.task in lane.tasks]
            count = _MANY if backlog.ready >= _MAX_COUNTED else backlog.ready
            for lane in owners:
                ready[lane], running[lane] = ready.get(lane, 0) + count, backlog.running
            if lanes and not owners:
                lanes[0].runner.found_unknown(backlog.task)
        self._ready, self._capped = {}, set()
        for lane, count in ready.items():
            limit = lane.subscription.max_running
            room = count if limit is None else limit - running[lane]
            if count > room:
                self._capped.add(lane)
            if room > 0 and lane.runner.error is None:
                self._ready[lane] = min(count, room)
        self._look_at = SYSTEM_CLOCK.now() + self._interval
        self._interval = min(self._interval * 2, self._max_interval)
        due = [queue for queue in waiting.due if queue in by_queue]
        # The same jobs may stay due while somebody has them locked, and must not keep this busy.
        if due and due != self._was_due:
            self._lanes.wakeup.set()
        self._due, self._was_due = due, due.copy()


def claimable_ahead(candidates: list[tuple[PolledSource, int]]) -> int:
    """Returns how many jobs to claim before their places are free.

    Only a lane with no rival and a long backlog does that, so no other lane or worker goes short.
    """
    lane, backlog = candidates[0]
    return lane.runner.places_soon_free() if len(candidates) == 1 and backlog > _MANY // 2 else 0


def _resume_at(lane: PolledSource) -> int:
    return max(lane.retry_at, lane.runner.resume_at)
