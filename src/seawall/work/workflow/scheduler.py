"""`Scheduler`: the part of a worker that moves the runs of one workflow forward.

The `Poller`, the worker's one thread for a store, calls its methods in rounds. `Runner` in
`work/source.py` documents them. An `Agent` makes one attempt at a step.

In each round, the scheduler reads the journals that it lacks and makes a `Decision` for every
run that needs one. It commits all their entries at once, and only then starts agents. So a
`started` entry is on disk before its call, and a result is on disk before the next step.

The same commit takes the run's messages, starts its child runs and sends its own messages. After a
write that was rejected or not answered, the scheduler discards the run's state and reads the
journal again. If the run was locked, it first waits for the lock to end, and uses no slot meanwhile
unless an attempt still runs.

While last steps are short, the next run is prefetched: it is claimed when a last step starts. Its
first `started` entry then shares the commit that ends the earlier run, which saves a round. Nothing
is written for a prefetched run until it has a slot. If it gets none soon, it is handed back.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, nanos
from seawall.core.log import log_failure
from seawall.work.jobs.claims import Claim
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.locked_claims import LockedClaims
from seawall.work.source import Runner, RunnerHost
from seawall.work.storage import locks, messages, runs
from seawall.work.storage.claims import Subscription
from seawall.work.storage.messages import StoredMessage
from seawall.work.storage.operations import Batch, Operation, last_rows, size_of
from seawall.work.storage.runs import Append, Written
from seawall.work.time_skipping import skipper_of
from seawall.work.workflow import journal, outbox
from seawall.work.workflow.announcer import Announcer
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import STEP, RunStatus
from seawall.work.workflow.held_slots import HeldSlots
from seawall.work.workflow.reader import ClaimedRun, RunReader
from seawall.work.workflow.service import WorkflowService
from seawall.work.workflow.state import RunState
from seawall.work.workflow.step_executor import RunAgents, StepExecutor

# How soon a run with a long step notices a cancellation.
_CHECK_INTERVAL = 500 * MILLISECOND
# How soon it notices a signal or a child's report that another of its steps waits for.
_LISTEN_INTERVAL = 25 * MILLISECOND
# How soon a timer is noticed after a test has moved the clock.
_MANUAL_INTERVAL = 5 * MILLISECOND
# The longest last step that counts as short, and the longest that a claimed run waits for a slot.
_SHORT_STEP = 5 * MILLISECOND
_MAX_WAIT_FOR_SLOT = 20 * MILLISECOND


class Scheduler(Runner):
    """The `Runner` of a workflow. It holds a run's claim only while an attempt of the run is open.

    A run that waits, for a time, a signal or its children, is parked: its job is delayed.
    """

    def __init__(self, workflow: BaseWorkflow, host: RunnerHost) -> None:
        self._host = host
        # An isolated store's time stands still while a step runs, so it cannot be estimated.
        self._clock = workflow.store.clock if skipper_of(workflow.store) else host.executor.clock
        self._lease = nanos(workflow.settings.lease)
        tasks = (workflow.plan_version.plan.task,)
        self.subscription = Subscription(
            WORKFLOW_PREFIX + workflow.name, tasks, host.id, self._lease
        )
        self._events = EventDispatcher(workflow)
        self._steps = StepExecutor(workflow, host, self._events)
        self._store, self._plan, self._name = workflow.store, self._steps.plan, workflow.name
        self._reader = RunReader(self._plan, self._release, self._set_time)
        self._held_slots = HeldSlots(host.executor, self._steps.group)
        self._runs: dict[str, ClaimedRun] = {}
        #: From other threads: the claims whose agents have reported, and those that may be lost.
        self._notified: deque[Claim] = deque()
        self._maybe_lost: deque[Claim] = deque()
        #: The runs that need a decision, in order.
        self._pending: dict[ClaimedRun, None] = {}
        #: The runs whose write was rejected, until the store has said whether they are locked.
        self._rejected: list[ClaimedRun] = []
        self._locked = LockedClaims(self._invalidate)
        #: The claims that were found locked in this round. The supervisor must learn of that.
        self._to_extend: dict[Claim, int] = {}
        self._announcer = Announcer(self._store)
        #: How many runs the batch under way parks or ends.
        self._ending = 0
        #: For how many runs it starts a last step, and whether the latest such step was short.
        self._finishing, self._ends_quickly = 0, False
        self._last_steps = {(STEP, step.name) for step in self._steps.plan.stages[-1]}
        #: The runs that have no slot yet, each with the system time at which it is handed back.
        self._prefetched: dict[ClaimedRun, int] = {}
        #: The store's time minus the worker's. It may be too small, and is never too large.
        self._offset = 0
        self._check_at = self._listen_at = 0
        #: The runs that have a running attempt, while another step waits for a message.
        self._listening: set[ClaimedRun] = set()
        self._is_abandoned = self._is_closing = False
        self.apply_settings()
        host.service(WorkflowService).add(workflow, self, self._runs)

    def apply_settings(self) -> None:
        workflow = self._steps.workflow
        settings = workflow.settings
        self.apply_limits(settings.max_running, settings.partition_limits, workflow.permits)
        self._steps.group.max_abandoned = settings.max_abandoned_steps

    def spare(self) -> int:
        idle = sum([run.agents.idle_slots() for run in self._locked.items.copy().values()])
        return self._ending + idle - self._steps.extra_slots

    def blocked(self) -> int:
        waiting = {run.claim for run in self._pending.copy()}.union(self._notified.copy())
        return max(len(waiting) - self._ending, 0)

    def has_runs_to_wake(self) -> bool:
        return bool(self._announcer)

    def allowance(self, wanted: int, backlog: int) -> int:
        if self.error is not None or not self._steps.group.accepting:
            return 0
        return super().allowance(wanted, backlog)

    def due_in(self) -> int | None:
        return self.or_refund_in(
            self._locked.or_check_in(self._announcer.or_due_in(self._runs_due_in()))
        )

    def _runs_due_in(self) -> int | None:
        if self._pending or self._notified or self._maybe_lost:
            return 0
        if not self._runs:
            return self._held_slots.due_in()
        delay = _MANUAL_INTERVAL if self._clock.is_manual else self._check_at - SYSTEM_CLOCK.now()
        if self._listening:
            delay = min(delay, self._listen_at - SYSTEM_CLOCK.now())
        if self._prefetched:
            delay = min(delay, min(self._prefetched.values()) - SYSTEM_CLOCK.now())
        times = [run.wake_at for run in self._runs.values() if run.wake_at is not None]
        return min(delay, min(times) - self._now()) if times else delay

    def take(self, claims: list[Claim]) -> None:
        if not self._runs:
            self._schedule_check()
        self._set_time(claims[0].times[1])
        if self.permit_buffer is not None:
            self.permit_buffer.spend(sum(claim.fence == 1 for claim in claims))
        for claim in claims:
            if earlier := self._runs.get(claim.id):
                self._release(earlier)
            agents = RunAgents(
                self._steps, journal.run_of(claim.id)[1], partial(self._notify, claim)
            )
            run = self._runs[claim.id] = ClaimedRun(claim, agents)
            self._pending[run] = None
            self._reader.take(run)

    def slots_soon_free(self) -> int:
        capacity = max(self._host.executor.concurrency - len(self._prefetched), 0)
        return (
            min(self._finishing, capacity) if self._ends_quickly and not self.permit_buffer else 0
        )

    def prefetch(self, claims: list[Claim]) -> None:
        self.take(claims)
        for claim in claims:
            if run := self._find(claim):
                del self._pending[run]
                self._prefetched[run] = SYSTEM_CLOCK.now() + _MAX_WAIT_FOR_SLOT

    def lost(self, claim: Claim) -> None:
        self._maybe_lost.append(claim)
        self._host.wake()

    def add_reads(self, batch: Batch) -> None:
        self._collect_pending()
        if SYSTEM_CLOCK.now() >= self._check_at:
            self._schedule_check()
            self._add_checks(batch, self._runs.values())
        elif self._listening and SYSTEM_CLOCK.now() >= self._listen_at:
            self._add_checks(batch, self._listening)
        self._locked.add_reads(batch)
        if self._rejected:
            batch.merge(
                locks.find_locked, [it.claim.id for it in self._rejected], self._found_locked
            )
        self._reader.add_reads(batch, self._pending)

    def add_writes(self, batch: Batch) -> int:
        self._collect_pending()
        if self.permit_buffer is not None:
            self.permit_buffer.refund_unused(None if self._is_closing else SYSTEM_CLOCK.now())
        decisions, appends = {}, []
        began, self._finishing = SYSTEM_CLOCK.now(), 0
        lease_ends_at = began + self._lease
        # A run that gives up its slot adds its successor to the end.
        queue = deque(self._pending)
        while queue:
            run = queue.popleft()
            if run.state is None or not self._reader.is_ready(run):
                continue
            if not batch.admit(1):
                break
            inbox = run.inbox or []
            # A signal can wake a run during its start delay, so its first claim may not begin it.
            if self.permit_buffer and run.claim.fence > 1 and run.state.status is RunStatus.PENDING:
                self.permit_buffer.spend(1)
            if (decision := self._decide(run, run.state, inbox)) is None:
                continue
            if decision.state.running and not (decision.entries or inbox):
                self._apply(run, decision)
                continue
            # Most commits find the lease nearly whole, and can leave the job's row alone.
            renew = run.claim.trusted_until < lease_ends_at - self._lease // 4
            run.renewed_until = lease_ends_at if renew else 0
            append = journal.claimed_write(run.claim, decision, self._lease, renew=renew)
            if self._takes_messages(decision.state):
                append = self._with_messages(batch, run, decision, inbox, append)
            appends.append(append)
            batch.size += size_of(append.entries, append.checkpoint)
            decisions[run] = decision
            if not decision.state.running and (attempts := run.agents.unfinished()):
                self._held_slots.hold(self.subscription, run.claim, attempts)
            if decision.state.running:
                self._finishing += decision.state.running.keys() <= self._last_steps
            elif successor := self._pass_slot_on(run, began):
                queue.append(successor)
        if decisions:
            batch.merge(runs.append_claimed, appends, partial(self._written, decisions))
            self._add_notifications(batch, appends)
        if self._to_extend:
            batch.add(locks.extend_leases(self._to_extend))
            self._to_extend = {}
        self._announcer.add_writes(batch)
        self._held_slots.add_writes(batch, self.subscription)
        return self._ending

    def round_failed(self) -> None:
        self._ending = self._finishing = 0

    def abandon(self) -> None:
        self._is_abandoned = True

    def close(self) -> None:
        self._is_closing = True
        self._pending.update(dict.fromkeys(self._runs.values()))

    def join(self, deadline: float) -> None:
        # What could not be handed back is taken back by the supervisor, when its lease expires.
        for run in list(self._runs.values()):
            run.agents.release()
        self._steps.await_reports(deadline)
        self._events.flush(deadline)

    def _notify(self, claim: Claim) -> None:
        self._notified.append(claim)
        self._host.wake()

    def _collect_pending(self) -> None:
        """Add to `_pending` each run that needs a decision: it has news, or its timer is due."""
        while self._maybe_lost:
            if run := self._find(self._maybe_lost.popleft()):
                self._invalidate(run)
        while self._notified:
            if run := self._find(self._notified.popleft()):
                self._pending[run] = None
        for run, hand_back_at in self._prefetched.items():
            if hand_back_at <= SYSTEM_CLOCK.now():
                self._pending[run] = None
        now = self._now()
        for run in self._runs.values():
            if run.wake_at is not None and run.wake_at <= now:
                self._pending[run] = None
        for run in self._locked.items.values():
            self._pending.pop(run, None)

    def _pass_slot_on(self, run: ClaimedRun, now: int) -> ClaimedRun | None:
        """The batch parks or ends `run`. Returns the prefetched run that gets its slot, if any."""
        self._ending += 1
        if run in self._prefetched:  # It never got a slot, so prefetching has not paid off.
            self._ends_quickly = False
            return None
        self._ends_quickly = now - run.applied_at < _SHORT_STEP
        successor = next((each for each in self._prefetched if each not in self._pending), None)
        if successor is not None:
            del self._prefetched[successor]
            self._pending[successor] = None
        return successor

    def _find(self, claim: Claim) -> ClaimedRun | None:
        run = self._runs.get(claim.id)
        return run if run is not None and run.claim is claim else None

    def _invalidate(self, run: ClaimedRun) -> None:
        """Discard the run's state, so that its journal is read again."""
        run.state = self._pending[run] = None

    def _schedule_check(self) -> None:
        # At the same moments for every workflow, so that they share a round trip.
        self._check_at = (SYSTEM_CLOCK.now() // _CHECK_INTERVAL + 1) * _CHECK_INTERVAL

    def _takes_messages(self, state: RunState) -> bool:
        return self._plan.takes_messages or "parent" in state.start

    def _add_checks(self, batch: Batch, claimed: Iterable[ClaimedRun]) -> None:
        """Add the reads that notice the entries and the messages that others have written."""
        self._listen_at = SYSTEM_CLOCK.now() + _LISTEN_INTERVAL
        if not (quiet := [run for run in claimed if self._is_quiet(run)]):
            return
        jobs = [run.claim.id for run in quiet]
        batch.merge(runs.lengths, jobs, partial(self._compare_lengths, quiet))
        if jobs := [run.claim.id for run in quiet if run.state and self._takes_messages(run.state)]:
            batch.merge(messages.waiting, jobs, partial(self._found_messages, quiet))

    def _is_quiet(self, run: ClaimedRun) -> bool:
        return run not in self._pending and run.claim not in self._locked.items

    def _compare_lengths(self, quiet: list[ClaimedRun], lengths: dict[str, int | None]) -> None:
        for run in quiet:
            if run.state is None or lengths[run.claim.id] != run.state.length:
                self._invalidate(run)

    def _found_messages(self, quiet: list[ClaimedRun], jobs: set[str]) -> None:
        for run in quiet:
            if run.claim.id in jobs:
                run.inbox = self._pending[run] = None

    def _decide(
        self, run: ClaimedRun, state: RunState, inbox: list[StoredMessage]
    ) -> Decision | None:
        """Return the run's next decision, or `None` if that raised and the run was released."""
        run.state = None
        try:
            received = journal.messages_in(inbox) if inbox else ()
            run.unconfirmed = run.agents.decide(
                state,
                self._time_of_decision(run),
                received,
                has_unread=len(received) < len(inbox),
                draining=run in self._prefetched,
                closing=self._is_closing,
            )
        except Exception as error:
            self._release(run, error)
            return None
        return run.unconfirmed

    def _with_messages(
        self,
        batch: Batch,
        run: ClaimedRun,
        decision: Decision,
        inbox: list[StoredMessage],
        append: Append,
    ) -> Append:
        """Return `append` with the messages that the run takes and sends, and its new children."""
        plan = self._plan.for_run(decision.state)
        sent = outbox.collect(plan, self._name, run.agents.run_id, decision)
        append = journal.with_messages(append, inbox, sent)
        if decision.state.is_item:
            append = append._replace(takes_signals=False)
        batch.size += size_of(*[each.data for each in append.messages])
        batch.size += size_of(*[each.entries for each in append.children])
        return append

    def _add_notifications(self, batch: Batch, appends: list[Append]) -> None:
        """Tell other workers about the runs that `appends` start or wake."""
        queues = {child.queue for each in appends for child in each.children}
        queues |= {journal.queue_of(sent.job) for each in appends for sent in each.messages}
        if statements := [it for queue in queues for it in self._store.notify_statements(queue)]:
            batch.add(Operation(statements, last_rows))

    def _written(self, decisions: dict[ClaimedRun, Decision], written: Written) -> None:
        """Apply the accepted decisions, and release the runs that are parked or have ended."""
        released = []
        for run, decision in decisions.items():
            if run.claim.id in written.accepted:
                self._apply(run, decision)
                if not decision.state.running:
                    released.append(self._runs.pop(run.claim.id).claim)
            else:
                self._rejected.append(run)
        self._announcer.add(written.unannounced)
        self._host.release(released)
        self._ending = self._finishing = 0

    def _found_locked(self, locked: set[str]) -> None:
        rejected, self._rejected = self._rejected, []
        for run in rejected:
            if run.claim.id in locked and self._find(run.claim):
                run.wake_at = None
                self._prefetched.pop(run, None)
                self._listening.discard(run)
                self._locked.add(run.claim, run)
                self._to_extend[run.claim] = self._lease

    def _apply(self, run: ClaimedRun, decision: Decision) -> None:
        """Act on a decision that the store has accepted."""
        state, now = decision.state, self._now()
        run.state, run.unconfirmed, run.wake_at, run.inbox = state, None, decision.wake_at, []
        if decision.wake_at is not None and decision.wake_at <= decision.now:
            # The run wants to start an attempt, and may not yet.
            run.wake_at = decision.now + _CHECK_INTERVAL
        del self._pending[run]
        self._prefetched.pop(run, None)
        run.applied_at = SYSTEM_CLOCK.now()
        if state.children:
            self._reader.accepted(run, decision)
        if state.running and (state.children or state.waits.requests) and _is_listening(state):
            self._listening.add(run)
        else:
            self._listening.discard(run)
        run.agents.dispatch(state, decision.entries)
        starts = bool(state.running and decision.entries)
        # After a pause of the process, another worker may have undone these steps by now.
        paused = starts and SYSTEM_CLOCK.now() >= max(run.claim.trusted_until, run.renewed_until)
        self._host.expect(starts)
        run.agents.apply_decision(decision, now, may_launch=not (paused or self._is_abandoned))
        if paused:
            self._invalidate(run)

    def _release(self, run: ClaimedRun, error: Exception | None = None) -> None:
        """Forget a run that this worker no longer holds, or cannot read because of `error`."""
        if error is not None:
            log_failure(error, "workflow %r, run %r: cannot be read", self._name, run.agents.run_id)
        self._listening.discard(run)
        run.agents.release()
        self._runs.pop(run.claim.id, None)
        self._pending.pop(run, None)
        self._prefetched.pop(run, None)
        self._locked.items.pop(run.claim, None)
        self._host.release([run.claim])

    def _time_of_decision(self, run: ClaimedRun) -> int:
        """Return the store's time, exactly if a test moves it, so that "1h" ends after one hour."""
        now, clock = self._now(), self._store.clock
        if not clock.is_manual:
            return now
        # A test's clock stands still while a run is claimed, but that run's timers must not.
        return max(clock.wall(), run.wake_at if run.wake_at and run.wake_at <= now else 0)

    def _set_time(self, now: int) -> None:
        self._offset = now - self._clock.now()

    def _now(self) -> int:
        """Return an estimate of the store's time."""
        return self._clock.now() + self._offset


def _is_listening(state: RunState) -> bool:
    """Whether a step waits for a signal, an approval or its children."""
    return bool(state.awaiting) or any(each.active for each in state.children.values())
