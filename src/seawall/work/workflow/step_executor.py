"""Starts and stops the agents of a workflow's runs in a worker, and collects their outcomes.

An `Agent` makes one attempt at a step. The workflow's `Scheduler` has one `StepExecutor`, and one
`RunAgents` for each run that it holds. An outcome is *late* if it comes after its attempt was
recorded as timed out or lost. It is still written to the journal, because the step may have to be
undone again.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log, log_failure
from seawall.core.outage import OutageTracker
from seawall.core.threads.pool import BoundedThreadPool
from seawall.work.execution import WorkAttempt
from seawall.work.source import RunnerHost
from seawall.work.workflow import commands, journal
from seawall.work.workflow.agent import CANCELLED, Agent, StepOutcome
from seawall.work.workflow.attempt_decider import SLACK
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.context import Scope, StepContext
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import JournalEntry
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.failure_log import log_if_failed
from seawall.work.workflow.messages import Message
from seawall.work.workflow.state import JournalDraft, RunState

_MAX_REPORTERS = 4


class StepExecutor:
    """What the `RunAgents` of one workflow share in one worker: its limits, and late outcomes."""

    def __init__(self, workflow: BaseWorkflow, host: RunnerHost, events: EventDispatcher) -> None:
        self.events = events
        self.workflow, self.host, self.executor = workflow, host, host.executor
        self.plan = workflow.plan_version.plan
        max_abandoned = workflow.settings.max_abandoned_steps
        self.group = self.executor.group(
            workflow.kind, workflow.name, max_abandoned, wants_late_results=True
        )
        #: Guards the agents and the slots of every `RunAgents`.
        self.lock = Lock()
        #: The slots that parallel steps take, beyond the one that each claimed run has.
        self.extra_slots = 0
        self._reporting: set[object] = set()
        self._reporters = BoundedThreadPool("seawall-late-results", _MAX_REPORTERS)

    def report_late(self, agent: Agent, outcome: StepOutcome) -> None:
        """Write a late outcome to the journal on another thread, retrying through outages."""
        if not outcome.started or (outcome.event == CANCELLED and not agent.may_overlap):
            return
        nonce = agent.context._start["nonce"]
        self._submit(agent, partial(commands.record_late_outcome, outcome=outcome, nonce=nonce))

    def report_leftover(self, agent: Agent) -> None:
        """Like `report_late`, for the end of a call that a step has left running."""
        nonce = agent.context._start["nonce"]
        self._submit(agent, partial(commands.record_leftover_call, name=agent.name, nonce=nonce))

    def _submit(self, agent: Agent, decide: Callable[[JournalDraft], None]) -> None:
        self._reporting.add(decide)
        self._reporters.submit(partial(self._report, agent, decide))

    def await_reports(self, deadline: float) -> None:
        """Wait for late outcomes to be written, until `deadline` on `time.monotonic`."""
        while self._reporting and time.monotonic() < deadline:
            time.sleep(0.01)
        if not self._reporting:
            self._reporters.stop_idle_threads()

    def _report(self, agent: Agent, decide: Callable[[JournalDraft], None]) -> None:
        """Write the entries that `decide` adds to the agent's run. Retries through outages."""
        workflow, run_id = self.workflow, agent.context.run_id
        job = journal.job_of(workflow.name, agent.context._journal_id)
        outage = OutageTracker(
            f"{agent.title} waits to store its late result", f"{agent.title} stored its late result"
        )
        try:
            while True:
                try:
                    draft = journal.append_command(workflow.store, job, self.host.id, decide)
                except StoreUnavailable as error:
                    SYSTEM_CLOCK.sleep(outage.retry_delay(error))
                else:
                    outage.succeeded()
                    self.events.dispatch(run_id, draft.entries, draft.state.is_item)
                    return
        except RunNotFound:
            log.error("%s, run %r: a late result has no journal", workflow.title, run_id)
        except Exception as error:
            log_failure(error, "%s: its late result could not be stored", agent.title)
        finally:
            self._reporting.discard(decide)


class RunAgents:
    """The open attempts of one claimed run. No method waits or uses the store.

    The scheduler calls `decide`, and then `apply_decision` when the store has accepted the
    decision. `notify()` is called, on any thread, when the run needs another decision. An outcome
    is kept until a decision that contains it is accepted. Recording it twice does nothing.
    """

    __slots__ = (
        "_abandoned",
        "_agents",
        "_notify",
        "_outcomes",
        "_owner",
        "_slots",
        "run_id",
        "scope",
    )

    def __init__(self, owner: StepExecutor, run_id: str, notify: Callable[[], object]) -> None:
        self._owner, self.run_id, self._notify = owner, run_id, notify
        #: Both by fence.
        self._agents: dict[int, Agent] = {}
        self._outcomes: dict[int, StepOutcome] = {}
        self._abandoned: list[WorkAttempt] = []
        self._slots = 1
        #: If the run is an item of a fan-out: what it sees of its parent.
        self.scope: Scope | None = None

    def decide(
        self,
        state: RunState,
        now: int,
        messages: Sequence[Message],
        *,
        has_unread: bool,
        draining: bool,
        closing: bool,
    ) -> Decision:
        """Decide what happens next, at the database's time `now`.

        With `draining`, no attempt starts. With `closing`, the running ones are also interrupted.
        """
        owner, clock = self._owner, self._owner.executor.clock
        plan = owner.plan.for_run(state)
        decision = Decision(plan, state, now, owner.host.id, clock, owner.group.rejections)
        decision.has_unread = has_unread
        if self._agents:
            with owner.lock:
                agents, outcomes = self._agents.copy(), self._outcomes.copy()
            for outcome in outcomes.values():
                decision.record(outcome)
            for fence in agents.keys() - outcomes.keys():
                self._report_due(decision, agents[fence], now - clock.now())
        for message in messages:
            decision.receive(message)
        if closing:
            decision.interrupt()
        draining = draining or owner.executor.is_retiring
        may_start = owner.group.accepting and not (draining or closing or owner.host.is_ending())
        decision.advance(may_start=may_start, has_slot=self._has_slot)
        return decision

    def apply_decision(self, decision: Decision, now: int, *, may_launch: bool) -> None:
        """Start and stop agents to match a decision that the store has accepted."""
        owner, state = self._owner, decision.state
        running = {step_state.fence: key for key, step_state in state.running.items()}
        for fence in self._agents.keys() - running.keys():
            if (closed := self._agents.get(fence)) is not None:
                log_if_failed(closed, self._outcomes.get(fence), decision.entries)
            self._close_attempt(fence, state)
        self._set_slots(len(running))
        if not may_launch:
            return
        plan, offset, launched = owner.plan.for_run(state), now - owner.executor.clock.now(), []
        for fence in sorted(running.keys() - self._agents.keys()):
            action, step_state = plan.actions[running[fence]], state.running[running[fence]]
            context = StepContext(owner.workflow.name, self.run_id, plan, state, action, self.scope)
            agent = Agent(action, step_state, context, self._on_report, owner.report_leftover)
            self._agents[fence] = agent
            # Any later, and the supervisor might take the run back before it learns of the delay.
            agent.start_by = step_state.due + SLACK // 2 - offset
            if (cutoff := decision.cutoff(action)) is not None:
                agent.not_after = cutoff - offset
                agent.start_by = min(agent.start_by, agent.not_after)
            launched.append(agent)
        if launched:
            owner.executor.submit(owner.group, launched)

    def dispatch(self, state: RunState, entries: Sequence[JournalEntry]) -> None:
        """Emit the events of `entries`, which the store has accepted."""
        if state.is_item:
            self._owner.events.dispatch(state.start["parent"]["id"], entries, is_item=True)
        else:
            self._owner.events.dispatch(self.run_id, entries)

    def idle_slots(self) -> int:
        """On any thread: return how many of the run's slots have no attempt that still runs."""
        agents = self._agents.copy().items()
        return self._slots - sum(
            [not (fence in self._outcomes or it.timed_out) for fence, it in agents]
        )

    def unfinished(self) -> list[WorkAttempt]:
        """Return the attempts whose functions may still run."""
        agents = self._agents.copy()
        return self._abandoned + [agents[fence] for fence in agents if fence not in self._outcomes]

    def release(self) -> None:
        """Close every attempt, because this worker has lost the run. Any thread may call this."""
        for fence in list(self._agents):
            self._close_attempt(fence, None)
        self._set_slots(1)

    def _report_due(self, decision: Decision, agent: Agent, offset: int) -> None:
        """Tell `decision` the real time limit. It counts from the call, not from the entry."""
        if agent.timed_out:
            decision.set_due(agent.action, agent.context.fence, decision.now)
        elif agent.deadline is not None:
            decision.set_due(agent.action, agent.context.fence, agent.deadline.at + offset)
        else:
            decision.await_start(agent.action, agent.context.fence)

    def _has_slot(self, running: int) -> bool:
        """Whether the run may start an attempt beside `running` others."""
        if running < self._slots:
            return True
        if self._owner.host.free() <= 0:
            return False
        self._set_slots(running + 1)
        return True

    def _set_slots(self, count: int) -> None:
        count, owner = max(count, 1), self._owner
        if count == self._slots:
            return
        with owner.lock:
            change, self._slots = count - self._slots, count
            owner.extra_slots += change
        if change < 0:
            owner.host.wake()

    def _on_report(self, agent: Agent, outcome: StepOutcome | None) -> None:
        """Keep an agent's outcome for the next decision, or report it as late."""
        owner, fence = self._owner, agent.context.fence
        if outcome is not None:
            if _is_shutdown(outcome) and owner.host.is_ending():
                outcome = outcome._replace(event="interrupted", data={}, error=None)
            with owner.lock:
                if is_open := fence in self._agents:
                    self._outcomes[fence] = outcome
            if not is_open:
                owner.report_late(agent, outcome)
                return
        self._notify()

    def _close_attempt(self, fence: int, state: RunState | None) -> None:
        """Forget the attempt `fence`. Abandon it if it still runs, or report a late outcome."""
        owner = self._owner
        with owner.lock:
            agent, outcome = self._agents.pop(fence, None), self._outcomes.pop(fence, None)
            if agent is None:
                return
            agent.may_overlap |= state is None
        if outcome is None:
            self._abandoned = [*filter(owner.group.abandoned.__contains__, self._abandoned), agent]
            owner.executor.abandon(agent)
        elif state is None or (
            outcome.event != "interrupted"
            and state.gave_up_on(agent.action.subject, agent.action.name, fence)
        ):
            owner.report_late(agent, outcome)


def _is_shutdown(outcome: StepOutcome) -> bool:
    """A loop that shuts down cancels all its tasks, which is no fault of the step's."""
    return outcome.error is not None and not isinstance(outcome.error, Exception)
