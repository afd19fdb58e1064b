"""Runs a workflow through every fault at every step, with no store, no worker and no waiting.

The scheduler's and the supervisor's real decisions are used, on a journal in memory.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from seawall.core.errors import ConfigError
from seawall.testing.clock import ManualClock
from seawall.work import RunConflict, RunRecord, RunStatus, StepContext, Workflow
from seawall.work.execution.retries import RetryRules
from seawall.work.workflow import commands
from seawall.work.workflow.agent import Agent, StepOutcome
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import CONDITION, RUN, STEP, EntryEvent, JournalEntry
from seawall.work.workflow.plan import Action, approvals_in
from seawall.work.workflow.records import record_of
from seawall.work.workflow.state import JournalDraft, RunState
from seawall.work.workflow.step_state import StepState

_FAULTS = ("failure", "lost reply", "crash", "hang", "cancel")
_MAX_DECISIONS = 10_000


class Fault(NamedTuple):
    """A fault of some `kind` at the step `name` or, as `about` says, at its undo."""

    kind: str
    about: str
    name: str

    def __str__(self) -> str:
        where = self.name if self.about == STEP else f"the {self.about} of {self.name}"
        return f"{self.kind} at {where}"


@dataclass(frozen=True, slots=True)
class Rehearsal:
    """One rehearsed run: the faults that it met, and how it ended."""

    faults: tuple[Fault, ...]
    record: RunRecord

    @property
    def status(self) -> RunStatus:
        """`completed` or `compensated`, for every run that reaches the invariant."""
        return self.record.status

    @property
    def run_id(self) -> str:
        """The id of the run, which is different for each rehearsal."""
        return self.record.id

    def __str__(self) -> str:
        return ", then ".join(map(str, self.faults)) or "no fault"


def rehearse(
    workflow: Workflow,
    input: Any = None,
    *,
    invariant: Callable[[Rehearsal], object],
    setup: Callable[[], object] | None = None,
    approvals: Mapping[str, bool] | None = None,
) -> list[Rehearsal]:
    """Run `workflow` once for each fault at each step, alternative and undo that can be reached.

    `setup()` comes before each run, and `invariant(rehearsal)` after it. An invariant fails by
    raising or by returning `False`; the `AssertionError` then has the run's timeline. Approvals
    are granted, except those that `approvals` maps to false.
    """
    known = approvals_in(workflow.plan_version.plan.outline).values()
    for name in approvals or ():
        if name not in known:
            raise ConfigError(f"{workflow.title} has no approval {name!r}")
    done: list[Rehearsal] = []
    violations: list[tuple[Rehearsal, Exception]] = []
    waiting: deque[tuple[Fault, ...]] = deque([()])
    reached: set[Action] = set()
    # The runner makes its loop on first use.
    with closing(asyncio.Runner()) as loop:
        while waiting:
            faults = waiting.popleft()
            if setup is not None:
                setup()
            simulator = _RunSimulator(
                workflow, f"rehearsal-{len(done) + 1}", faults, approvals or {}, loop
            )
            done.append(Rehearsal(faults, simulator.run(input)))
            if (violation := _check_invariant(done[-1], invariant, loop)) is not None:
                violations.append((done[-1], violation))
            # An undo or an alternative is tried under the first faults that lead to it.
            for action in [each for each in simulator.attempted if each not in reached]:
                reached.add(action)
                waiting += [(*faults, fault) for fault in _faults_at(action)]
    if violations:
        first, cause = violations[0]
        raise AssertionError(
            f"{workflow.title} broke in {len(violations)} of {len(done)} rehearsals: "
            + "; ".join(str(rehearsal) for rehearsal, _ in violations)
            + f"\n\nWith {first}: {cause}\n{first.record.timeline()}"
        ) from cause
    return done


def _faults_at(action: Action) -> list[Fault]:
    if action.subject == CONDITION:
        return [Fault("failure", action.subject, action.name)]
    kinds = _FAULTS if action.subject == STEP else _FAULTS[:-1]
    return [Fault(kind, action.subject, action.name) for kind in kinds]


def _check_invariant(
    rehearsal: Rehearsal, invariant: Callable[[Rehearsal], object], loop: asyncio.Runner
) -> Exception | None:
    if rehearsal.status not in (RunStatus.COMPLETED, RunStatus.COMPENSATED):
        errors = "; ".join(rehearsal.record.errors)
        return AssertionError(f"the run is still {rehearsal.status} with no fault left: {errors}")
    try:
        holds = invariant(rehearsal)
        if asyncio.iscoroutine(holds):
            holds = loop.run(holds)
    except Exception as error:
        return error
    return AssertionError("the invariant is false") if holds is False else None


class _RehearsalDecision(Decision):
    """A decision without the long retries of transient errors.

    An injected fault lasts until the step gives up, so a day of retries would test nothing more.
    """

    def retry_rules(self, action: Action) -> RetryRules:
        return replace(action.rules, schedule=None)


class _RunSimulator:
    """Simulates the store, the worker, the supervisor and the people for one run."""

    def __init__(
        self,
        workflow: Workflow,
        run_id: str,
        faults: tuple[Fault, ...],
        approvals: Mapping[str, bool],
        loop: asyncio.Runner,
    ) -> None:
        self._workflow, self._run_id, self._plan = workflow, run_id, workflow.plan_version.plan
        self._faults = {(fault.about, fault.name): fault.kind for fault in faults}
        self._approvals, self._loop = approvals, loop
        self._clock = ManualClock()
        self._state = RunState()
        self._entries: list[JournalEntry] = []
        self._hanging: dict[Action, StepContext] = {}
        self._launched: set[int] = set()
        self.attempted: dict[Action, None] = {}

    def run(self, input: Any) -> RunRecord:
        opening = self._workflow.start_data(input)
        self._write(None, lambda draft: draft.write(RUN, "started", **opening))
        self._run_to_end()
        if self._state.ended is RunStatus.NEEDS_ATTENTION:
            self._faults.clear()
            self._write("an operator", lambda draft: commands.retry(draft, "the fault is fixed"))
            self._run_to_end()
        self._faults.clear()
        for action, context in self._hanging.items():
            outcome = self._run_agent(Agent(action, StepState(), context, report=lambda *_: None))
            late = partial(commands.record_late_outcome, outcome=outcome, nonce=opening["nonce"])
            self._write("a late agent", late)
            self._run_to_end()
        version, outline = self._workflow.settings.version, self._plan.outline
        return record_of(self._workflow.name, self._run_id, version, outline, self._entries)

    def _run_to_end(self) -> None:
        outcomes: list[StepOutcome] = []
        for _ in range(_MAX_DECISIONS):
            decision = _RehearsalDecision(
                self._plan, self._state, self._clock.now(), "worker", self._clock
            )
            for outcome in outcomes:
                decision.record(outcome)
            decision.advance()
            self._entries += decision.entries
            if self._state.ended is not None:
                return
            length, outcomes = self._state.length, self._launch(decision)
            for approval in dict.fromkeys(self._state.awaiting):
                self._answer(approval)
            if not outcomes and self._state.length == length and decision.wake_at is not None:
                self._clock._move(max(decision.wake_at - self._clock.now(), 0))

    def _launch(self, decision: Decision) -> list[StepOutcome]:
        outcomes, state = [], self._state
        for key, step_state in list(state.running.items()):
            if step_state.fence in self._launched:
                continue
            self._launched.add(step_state.fence)
            action, fault = self._plan.actions[key], self._faults.get(key)
            self.attempted[action] = None
            context = StepContext(self._workflow.name, self._run_id, self._plan, state, action)
            agent = Agent(action, step_state, context, report=lambda *_: None)
            if (cutoff := decision.cutoff(action)) is not None:
                agent.not_after = cutoff
            if fault == "hang":
                self._hanging.setdefault(action, context)
                continue
            if fault == "failure":
                outcome = agent.failed(ConnectionRefusedError("injected: the call was not made"))
            else:
                outcome = self._run_agent(agent)
            if fault == "lost reply":
                outcome = agent.failed(TimeoutError("injected: the call was made, the reply lost"))
            elif fault == "cancel":
                del self._faults[key]
                cancel = partial(commands.cancel, reason=None, even_if_completed=False)
                with suppress(RunConflict):  # The run has reached its pivot.
                    self._write("a customer", cancel)
            elif fault == "crash":
                del self._faults[key]
                self._clock.advance(self._workflow.settings.lease)
                self._write(
                    "supervisor", lambda draft: commands.revoke_claim(draft, "worker", True)
                )
                return []
            outcomes.append(outcome)
        return outcomes

    def _run_agent(self, agent: Agent) -> StepOutcome:
        agent.begin(self._clock)
        context = copy_context()
        try:
            if agent.is_async:
                result = self._loop.run(agent.run_async(), context=context)
            else:
                result = context.run(agent.run)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return agent.failed(error)
        finally:
            agent.end(self._clock)
        return agent.returned(result)

    def _answer(self, approval: str) -> None:
        event: EntryEvent = "granted" if self._approvals.get(approval, True) else "refused"
        known = approvals_in(self._plan.outline)
        self._write("an approver", lambda d: commands.answer(d, known, approval, event, None))

    def _write(self, by: str | None, decide: Callable[[JournalDraft], object]) -> None:
        draft = JournalDraft(self._state, self._clock.now(), by)
        decide(draft)
        self._entries += draft.entries
