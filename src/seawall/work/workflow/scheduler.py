"""The scheduler: drives the runs that a worker has claimed.

In each of the poller's rounds it reads the journals that it lacks, gives every run with news a
`Decision`, commits all their entries at once, and only then starts agents. So an intent is on disk
before its call, and a result before the next step.

After a write that was refused or not answered, it trusts nothing that it remembers, and reads the
journal again.

While last steps are short, a run's successor is claimed as its last step starts. The successor's
first intent then shares the commit that ends the run, which saves a round. Until it has that place,
nothing is written for it, and if it gets none soon, it is handed back.
"""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, nanos
from seawall.core.log import log_failure
from seawall.work.jobs.claims import Claim
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.source import Runner, RunnerHost
from seawall.work.storage import runs
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import MAX_JOBS, Batch, size_of
from seawall.work.storage.runs import CHECKPOINT, JournalPage
from seawall.work.workflow import checkpoints, journal
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import STEP
from seawall.work.workflow.journal import StoredRun
from seawall.work.workflow.service import WorkflowService
from seawall.work.workflow.state import RunState
from seawall.work.workflow.step_executor import RunAgents, StepExecutor

# How soon a run with a long step hears of a cancellation, or of an approval for another step.
_CHECK_INTERVAL = 500 * MILLISECOND
# How soon a timer is noticed after a test has moved the clock.
_MANUAL_INTERVAL = 5 * MILLISECOND
# The longest last step that counts as short, and the longest that a claimed run waits for a place.
_SHORT_STEP = 5 * MILLISECOND
_MAX_WAIT_FOR_PLACE = 20 * MILLISECOND


@dataclass(slots=True, eq=False)
class _ClaimedRun:
    """A claimed run. `progress` is `None` while the journal has to be read, or is being written."""

    claim: Claim
    agents: RunAgents
    progress: RunState | None = None
    wake_at: int | None = None
    #: The last turn, while it is not known whether the store accepted it.
    unconfirmed: Decision | None = None
    #: What has been read, while there is more.
    reading: StoredRun | None = None
    read_before: bool = False
    #: On the system's clock, the end of the lease that the last turn's commit gave it, if any.
    renewed_until: int = 0
    #: On the system's clock, when the store last accepted a turn.
    followed_at: int = 0


class Scheduler(Runner):
    """Runs one workflow for one worker."""

    def __init__(self, workflow: BaseWorkflow, host: RunnerHost) -> None:
        self._host, self._clock = host, host.clock
        self._lease = nanos(workflow.settings.lease)
        tasks = (workflow.plan_version.plan.task,)
        self.subscription = Subscription(
            WORKFLOW_PREFIX + workflow.name, tasks, host.id, self._lease
        )
        self._crew, self._announcer = StepExecutor(workflow, host), EventDispatcher(workflow)
        self._held: dict[str, _ClaimedRun] = {}
        #: From other threads: the claims whose agents have news, and those that may be lost.
        self._heard: deque[Claim] = deque()
        self._doubted: deque[Claim] = deque()
        #: The runs that need a turn, in order.
        self._news: dict[_ClaimedRun, None] = {}
        #: How many runs the batch under way parks or ends.
        self._ending = 0
        #: How many it starts a last step of, and whether the latest such step was short.
        self._finishing, self._ends_quickly = 0, False
        self._last_steps = {(STEP, slot.name) for slot in self._crew.plan.stages[-1]}
        #: The runs that have no place yet, each with the system's time at which it is handed back.
        self._ahead: dict[_ClaimedRun, int] = {}
        #: The store's time less the worker's. It errs toward early.
        self._offset = 0
        self._check_at = 0
        self._is_abandoned = self._is_closing = False
        host.service(WorkflowService).add(workflow, self, self._held)

    def spare(self) -> int:
        return self._crew.spare() + self._ending

    def blocked(self) -> int:
        waiting = {held.claim for held in self._news.copy()}.union(self._heard.copy())
        return max(len(waiting) - self._ending, 0)

    def allowance(self, wanted: int, backlog: int) -> int:
        return wanted if self.error is None and self._crew.accepting else 0

    def due_in(self) -> int | None:
        if self._news or self._heard or self._doubted:
            return 0
        if not self._held:
            return None
        delay = _MANUAL_INTERVAL if self._clock.is_manual else self._check_at - SYSTEM_CLOCK.now()
        if self._ahead:
            delay = min(delay, min(self._ahead.values()) - SYSTEM_CLOCK.now())
        times = [held.wake_at for held in self._held.values() if held.wake_at is not None]
        return min(delay, min(times) - self._now()) if times else delay

    def take(self, claims: list[Claim]) -> None:
        if not self._held:
            self._schedule_check()
        self._offset = claims[0].times[1] - self._clock.now()
        for claim in claims:
            if earlier := self._held.get(claim.id):
                self._let_go(earlier)
            agents = RunAgents(self._crew, journal.run_of(claim.id)[1], partial(self._hear, claim))
            held = self._held[claim.id] = _ClaimedRun(claim, agents)
            self._news[held] = None
            if claim.payload is not None:
                stored = StoredRun(claim=claim.fence)
                page = JournalPage(claim.id, 0, *claim.times, claim.fence, claim.payload)
                claim.payload = None
                self._absorb(held, stored, [page])

    def places_soon_free(self) -> int:
        room = max(self._host.concurrency - len(self._ahead), 0)
        return min(self._finishing, room) if self._ends_quickly else 0

    def take_ahead(self, claims: list[Claim]) -> None:
        self.take(claims)
        for claim in claims:
            if held := self._find(claim):
                del self._news[held]
                self._ahead[held] = SYSTEM_CLOCK.now() + _MAX_WAIT_FOR_PLACE

    def lost(self, claim: Claim) -> None:
        self._doubted.append(claim)
        self._host.wake()

    def add_reads(self, batch: Batch) -> None:
        self._collect_news()
        if SYSTEM_CLOCK.now() >= self._check_at:
            self._schedule_check()
            if quiet := [held for held in self._held.values() if held not in self._news]:
                jobs = [held.claim.id for held in quiet]
                batch.merge(runs.lengths, jobs, partial(self._compare_lengths, quiet))
        unread = [held for held in self._news if held.progress is None][:MAX_JOBS]
        for held in unread:
            # A checkpoint could hide whether the last turn was accepted.
            held.reading = held.reading or StoredRun(0 if held.unconfirmed else CHECKPOINT)
        if unread:
            wanted = [(held.claim.id, held.reading.next_base) for held in unread if held.reading]
            batch.may_be_large = True
            batch.merge(runs.read, wanted, partial(self._read, unread), batch.max_bytes)

    def add_writes(self, batch: Batch) -> int:
        self._collect_news()
        turns, appends = {}, []
        began, self._finishing = SYSTEM_CLOCK.now(), 0
        lease_ends_at = began + self._lease
        # A run that gives up its place adds its successor to the end.
        pending = deque(self._news)
        while pending:
            held = pending.popleft()
            if held.progress is None:
                continue
            if not batch.admit(1):
                break
            if (turn := self._turn(held, held.progress)) is None:
                continue
            if turn.progress.running and not turn.entries:
                self._follow(held, turn)
                continue
            change = journal.Change(
                held.claim.id, turn, held.claim.fence, turn.wake_at, turn.retries, turn.checkpoint
            )
            # Most commits find the lease nearly whole, and can leave the job's row alone.
            renew = held.claim.trusted_until < lease_ends_at - self._lease // 4
            held.renewed_until = lease_ends_at if renew else 0
            appends.append(append := journal.claimed_write(change, self._lease, renew=renew))
            batch.size += size_of(append.entries, append.checkpoint)
            turns[held] = turn
            if turn.progress.running:
                self._finishing += turn.progress.running.keys() <= self._last_steps
                continue
            self._ending += 1
            if held in self._ahead:
                self._ends_quickly = False
                continue
            self._ends_quickly = began - held.followed_at < _SHORT_STEP
            if successor := next((each for each in self._ahead if each not in self._news), None):
                del self._ahead[successor]
                self._news[successor] = None
                pending.append(successor)
        if turns:
            batch.merge(runs.append_claimed, appends, partial(self._written, turns))
        return self._ending

    def round_failed(self) -> None:
        self._ending = self._finishing = 0

    def abandon(self) -> None:
        self._is_abandoned = True

    def close(self) -> None:
        self._is_closing = True
        self._news.update(dict.fromkeys(self._held.values()))

    def join(self, deadline: float) -> None:
        # What could not be handed back is taken back by the supervisor, when its lease lapses.
        for held in list(self._held.values()):
            held.agents.let_go()
        self._crew.await_reports(deadline - time.monotonic())
        self._announcer.close(max(deadline - time.monotonic(), 0))

    def _hear(self, claim: Claim) -> None:
        self._heard.append(claim)
        self._host.wake()

    def _collect_news(self) -> None:
        while self._doubted:
            if held := self._find(self._doubted.popleft()):
                self._doubt(held)
        while self._heard:
            if held := self._find(self._heard.popleft()):
                self._news[held] = None
        for held, hand_back_at in self._ahead.items():
            if hand_back_at <= SYSTEM_CLOCK.now():
                self._news[held] = None
        now = self._now()
        for held in self._held.values():
            if held.wake_at is not None and held.wake_at <= now:
                self._news[held] = None

    def _find(self, claim: Claim) -> _ClaimedRun | None:
        held = self._held.get(claim.id)
        return held if held is not None and held.claim is claim else None

    def _doubt(self, held: _ClaimedRun) -> None:
        held.progress = self._news[held] = None

    def _schedule_check(self) -> None:
        # At the same moments for every workflow, so that they share a round trip.
        self._check_at = (SYSTEM_CLOCK.now() // _CHECK_INTERVAL + 1) * _CHECK_INTERVAL

    def _compare_lengths(self, quiet: list[_ClaimedRun], lengths: dict[str, int | None]) -> None:
        """Notices entries that others have written."""
        for held in quiet:
            if held.progress is None or lengths[held.claim.id] != held.progress.length:
                self._doubt(held)

    def _read(self, unread: list[_ClaimedRun], pages: list[JournalPage]) -> None:
        if pages:
            self._offset = pages[0].now - self._clock.now()
        by_job = journal.by_job(pages)
        for held in unread:
            if held.reading is not None:
                self._absorb(held, held.reading, by_job.get(held.claim.id, []))

    def _absorb(self, held: _ClaimedRun, stored: StoredRun, pages: list[JournalPage]) -> None:
        """Takes in `pages`. If they complete the journal, the run is ready for its turn."""
        try:
            stored.extend(pages)
            if not stored.complete:
                return
            turn, entries, run_id = held.unconfirmed, stored.entries, _run_id(held)
            held.reading = held.unconfirmed = None
            if turn and entries[turn.base : turn.base + len(turn.entries)] == turn.entries:
                self._announcer.tell(run_id, turn.entries)
            if stored.claim != held.claim.fence:
                self._let_go(held)
                return
            held.progress = checkpoints.restore(stored.checkpoint, entries)
        except Exception as error:
            self._set_aside(held, error)
            return
        if held.progress is None:
            held.reading = StoredRun(0)
            return
        if not held.read_before and entries and entries[-1].event == "recovered":
            self._announcer.tell(run_id, entries[-1:])
        held.read_before = True

    def _turn(self, held: _ClaimedRun, progress: RunState) -> Decision | None:
        held.progress = None
        try:
            held.unconfirmed = held.agents.turn(
                progress, self._now(), draining=held in self._ahead, closing=self._is_closing
            )
        except Exception as error:
            self._set_aside(held, error)
            return None
        return held.unconfirmed

    def _written(self, turns: dict[_ClaimedRun, Decision], accepted: set[str]) -> None:
        released = []
        for held, turn in turns.items():
            if held.claim.id in accepted:
                self._follow(held, turn)
                if not turn.progress.running:
                    released.append(self._held.pop(held.claim.id).claim)
        self._host.release(released)
        self._ending = self._finishing = 0

    def _follow(self, held: _ClaimedRun, turn: Decision) -> None:
        """Acts on a turn that the store has accepted."""
        progress, now = turn.progress, self._now()
        held.progress, held.unconfirmed, held.wake_at = progress, None, turn.wake_at
        if turn.wake_at is not None and turn.wake_at <= turn.now:
            held.wake_at = turn.now + _CHECK_INTERVAL  # It wants to start an attempt, and may not.
        del self._news[held]
        self._ahead.pop(held, None)
        held.followed_at = SYSTEM_CLOCK.now()
        self._announcer.tell(_run_id(held), turn.entries)
        starts = bool(progress.running and turn.entries)
        # After a pause of the process, another worker may have undone these steps by now.
        paused = starts and SYSTEM_CLOCK.now() >= max(held.claim.trusted_until, held.renewed_until)
        self._host.expect(starts)
        held.agents.follow(turn, now, may_launch=not (paused or self._is_abandoned))
        if paused:
            self._doubt(held)

    def _set_aside(self, held: _ClaimedRun, error: Exception) -> None:
        """A run whose journal makes no sense here must not hold up the others."""
        log_failure(error, "workflow %r, run %r: cannot be read", *journal.run_of(held.claim.id))
        self._let_go(held)

    def _let_go(self, held: _ClaimedRun) -> None:
        """The run is no longer this worker's."""
        held.agents.let_go()
        self._held.pop(held.claim.id, None)
        self._news.pop(held, None)
        self._ahead.pop(held, None)
        self._host.release([held.claim])

    def _now(self) -> int:
        return self._clock.now() + self._offset


def _run_id(held: _ClaimedRun) -> str:
    return journal.run_of(held.claim.id)[1]
