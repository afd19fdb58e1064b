"""A worker's attempts at the steps of one workflow, and what becomes of those that end too late."""

import time
from collections.abc import Callable
from functools import partial
from threading import Lock

from seawall.core import classify
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log, log_failure
from seawall.core.threads.pool import BoundedThreadPool
from seawall.work.source import RunnerHost
from seawall.work.workflow import commands, journal
from seawall.work.workflow.agent import CANCELLED, Agent, StepOutcome
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.decider import SLACK, Decision
from seawall.work.workflow.dispatcher import announce
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.state import RunState

_RETRY_SECONDS = 0.25
_REPORTERS = 4


class StepExecutor:
    """The agents of one workflow in one worker."""

    def __init__(self, workflow: BaseWorkflow, host: RunnerHost) -> None:
        self.workflow, self.host, self.executor = workflow, host, host.executor
        self.plan = workflow.plan_version.plan
        most = workflow.settings.max_abandoned_steps
        self.group = self.executor.group(
            workflow.kind, workflow.name, most, wants_late_results=True
        )
        #: Guards the agents and the places of every `RunAgents`.
        self.lock = Lock()
        #: The places that parallel steps take, beyond the one that each claimed run has.
        self.extra_places = 0
        self._reporting: set[Agent] = set()
        self._reporters = BoundedThreadPool("seawall-late-results", _REPORTERS)

    @property
    def accepting(self) -> bool:
        """False while the worker should claim none of the workflow's runs."""
        return self.group.accepting

    def spare(self) -> int:
        """What to add to the worker's count of free places. Never above 0."""
        return -self.extra_places

    def report_late(self, agent: Agent, outcome: StepOutcome) -> None:
        """Put a refused outcome in the journal, for as long as that takes. This does not wait."""
        if not outcome.started or (outcome.event == CANCELLED and not agent.strayed):
            return
        self._reporting.add(agent)
        self._reporters.submit(partial(self._report, agent, outcome))

    def await_reports(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self._reporting and time.monotonic() < give_up_at:
            time.sleep(0.01)
        if not self._reporting:
            self._reporters.stop_idle_threads()

    def _report(self, agent: Agent, outcome: StepOutcome) -> None:
        workflow, run_id = self.workflow, agent.context.run_id
        job = journal.job_of(workflow.name, run_id)
        decide = partial(
            commands.record_late_outcome, outcome=outcome, nonce=agent.context._start["nonce"]
        )
        try:
            while True:
                try:
                    draft = journal.revise(workflow.store, job, self.host.id, decide)
                except StoreUnavailable as error:
                    if not classify.is_transient(error):
                        raise
                    time.sleep(_RETRY_SECONDS)
                else:
                    announce(workflow, run_id, draft.entries)
                    return
        except RunNotFound:
            log.error("%s, run %r: a late result has no journal", workflow.title, run_id)
        except Exception as error:
            log_failure(error, "%s: its late result could not be stored", agent.title)
        finally:
            self._reporting.discard(agent)


class RunAgents:
    """The open attempts of one claimed run. No method waits or uses the store.

    The scheduler calls `turn`, and `follow` when the store has accepted that turn. `notify()` is
    called on any thread when the run needs another turn. Outcomes are kept until a turn that has
    them is accepted, and recording one twice does nothing.
    """

    __slots__ = ("_agents", "_crew", "_notify", "_outcomes", "_places", "_run_id")

    def __init__(self, crew: StepExecutor, run_id: str, notify: Callable[[], object]) -> None:
        self._crew, self._run_id, self._notify = crew, run_id, notify
        #: Both by fence.
        self._agents: dict[int, Agent] = {}
        self._outcomes: dict[int, StepOutcome] = {}
        self._places = 1

    def turn(
        self, progress: RunState, now: int, *, draining: bool = False, closing: bool = False
    ) -> Decision:
        """Decide what happens next, at the store's time `now`."""
        crew, clock = self._crew, self._crew.executor.clock
        turn = Decision(crew.plan, progress, now, crew.host.id, clock, crew.group.refusals)
        if self._agents:
            with crew.lock:
                agents, outcomes = self._agents.copy(), self._outcomes.copy()
            for outcome in outcomes.values():
                turn.record(outcome)
            for fence in agents.keys() - outcomes.keys():
                self._tell_due(turn, agents[fence], now - clock.now())
        if closing:
            turn.interrupt()
        may_start = crew.accepting and not (draining or closing or crew.host.is_ending())
        turn.advance(may_start=may_start, has_place=self._has_place)
        return turn

    def follow(self, turn: Decision, now: int, *, may_launch: bool = True) -> None:
        """Make the agents match a turn that the store has accepted, at the store's time `now`."""
        crew, progress = self._crew, turn.progress
        running = {effort.fence: key for key, effort in progress.running.items()}
        for fence in self._agents.keys() - running.keys():
            self._dismiss(fence, progress)
        self._set_places(len(running))
        if not may_launch:
            return
        offset, launched = now - crew.executor.clock.now(), []
        for fence in sorted(running.keys() - self._agents.keys()):
            action, effort = crew.plan.actions[running[fence]], progress.running[running[fence]]
            context = StepContext(crew.workflow.name, self._run_id, crew.plan, progress, action)
            agent = self._agents[fence] = Agent(action, effort, context, self._heard)
            # Any later, and the supervisor might take the run back before it hears of the delay.
            agent.start_by = effort.due + SLACK // 2 - offset
            if (cutoff := turn.cutoff(action)) is not None:
                agent.not_after = cutoff - offset
                agent.start_by = min(agent.start_by, agent.not_after)
            launched.append(agent)
        if launched:
            crew.executor.submit(crew.group, launched)

    def let_go(self) -> None:
        """The run is no longer this worker's. Any thread may call this."""
        for fence in list(self._agents):
            self._dismiss(fence, None)
        self._set_places(1)

    def _tell_due(self, turn: Decision, agent: Agent, offset: int) -> None:
        """An attempt's time starts when it does, which is after its `started` entry."""
        if agent.timed_out:
            turn.set_due(agent.action, agent.context.fence, turn.now)
        elif agent.deadline is not None:
            turn.set_due(agent.action, agent.context.fence, agent.deadline.at + offset)
        else:
            turn.await_start(agent.action, agent.context.fence)

    def _has_place(self, running: int) -> bool:
        """Whether the run may start an attempt beside `running` others."""
        if running < self._places:
            return True
        if self._crew.host.free() <= 0:
            return False
        self._set_places(running + 1)
        return True

    def _set_places(self, count: int) -> None:
        count, crew = max(count, 1), self._crew
        if count == self._places:
            return
        with crew.lock:
            change, self._places = count - self._places, count
            crew.extra_places += change
        if change < 0:
            crew.host.wake()

    def _heard(self, agent: Agent, outcome: StepOutcome | None) -> None:
        crew, fence = self._crew, agent.context.fence
        if outcome is not None:
            if _is_shutdown(outcome) and crew.host.is_ending():
                outcome = outcome._replace(event="interrupted", data={}, fault=None)
            with crew.lock:
                if is_open := fence in self._agents:
                    self._outcomes[fence] = outcome
            if not is_open:
                crew.report_late(agent, outcome)
                return
        self._notify()

    def _dismiss(self, fence: int, progress: RunState | None) -> None:
        crew = self._crew
        with crew.lock:
            agent, outcome = self._agents.pop(fence, None), self._outcomes.pop(fence, None)
            if agent is None:
                return
            agent.strayed |= progress is None
        if outcome is None:
            crew.executor.abandon(agent)
        elif progress is None or (
            outcome.event != "interrupted"
            and progress.gave_up_on(agent.action.subject, agent.action.name, fence)
        ):
            crew.report_late(agent, outcome)


def _is_shutdown(outcome: StepOutcome) -> bool:
    """A loop that shuts down cancels all its tasks, which is no fault of the step's."""
    return outcome.fault is not None and not isinstance(outcome.fault, Exception)
