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
from seawall.work.execution.retries import RetryRules
from seawall.work.workflow import RunConflict, RunRecord, RunStatus, StepContext, Workflow
from seawall.work.workflow import commands as outside
from seawall.work.workflow.agent import Agent, StepOutcome
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import CONDITION, RUN, STEP, JournalEntry
from seawall.work.workflow.plan import Action, approvals_in
from seawall.work.workflow.records import record_of
from seawall.work.workflow.state import JournalDraft, RunState, StepState

_FAULTS = ("failure", "lost reply", "crash", "hang", "cancel")
_MAX_ITERATIONS = 10_000


class Fault(NamedTuple):
    """A fault of some `kind` at the step `name` or, as `about` says, at its undo."""

    kind: str
    about: str
    name: str

    def __str__(self) -> str:
        place = self.name if self.about == STEP else f"the {self.about} of {self.name}"
        return f"{self.kind} at {place}"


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
        """Different for each run."""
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

    `setup()` comes before each run, and `invariant(rehearsal)` after it. An invariant objects by
    raising or by returning `False`; the `AssertionError` then has the run's timeline. Approvals
    are granted, except those that `approvals` maps to false.
    """
    known = approvals_in(workflow.plan_version.plan.outline).values()
    for name in approvals or ():
        if name not in known:
            raise ConfigError(f"{workflow.title} has no approval {name!r}")
    done: list[Rehearsal] = []
    objections: list[tuple[Rehearsal, Exception]] = []
    waiting: deque[tuple[Fault, ...]] = deque([()])
    reached: set[Action] = set()
    # The runner makes its loop on first use.
    with closing(asyncio.Runner()) as loop:
        while waiting:
            faults = waiting.popleft()
            if setup is not None:
                setup()
            stage = _RunSimulator(
                workflow, f"rehearsal-{len(done) + 1}", faults, approvals or {}, loop
            )
            done.append(Rehearsal(faults, stage.play(input)))
            if (objection := _objection(done[-1], invariant, loop)) is not None:
                objections.append((done[-1], objection))
            # An undo or an alternative is tried under the first faults that lead to it.
            for action in [each for each in stage.attempted if each not in reached]:
                reached.add(action)
                waiting += [(*faults, fault) for fault in _faults_at(action)]
    if objections:
        first, cause = objections[0]
        raise AssertionError(
            f"{workflow.title} broke in {len(objections)} of {len(done)} rehearsals: "
            + "; ".join(str(rehearsal) for rehearsal, _ in objections)
            + f"\n\nWith {first}: {cause}\n{first.record.timeline()}"
        ) from cause
    return done


def _faults_at(action: Action) -> list[Fault]:
    if action.subject == CONDITION:
        return [Fault("failure", action.subject, action.name)]
    kinds = _FAULTS if action.subject == STEP else _FAULTS[:-1]
    return [Fault(kind, action.subject, action.name) for kind in kinds]


def _objection(
    rehearsal: Rehearsal, invariant: Callable[[Rehearsal], object], loop: asyncio.Runner
) -> Exception | None:
    if rehearsal.status not in (RunStatus.COMPLETED, RunStatus.COMPENSATED):
        errors = "; ".join(rehearsal.record.errors)
        return AssertionError(f"the run is still {rehearsal.status} with no fault left: {errors}")
    try:
        verdict = invariant(rehearsal)
        if asyncio.iscoroutine(verdict):
            verdict = loop.run(verdict)
    except Exception as error:
        return error
    return AssertionError("the invariant is false") if verdict is False else None


def _ignore(agent: Agent, outcome: StepOutcome | None) -> None:
    """A rehearsal takes an outcome from the agent, and needs no report."""


class _RehearsalDecision(Decision):
    """An injected fault lasts until the step gives up, so a day of retries would show nothing."""

    def retry_rules(self, action: Action) -> RetryRules:
        return replace(action.rules, schedule=None)


class _RunSimulator:
    """Plays the store, the worker, the supervisor and the people around one run."""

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
        self._progress = RunState()
        self._entries: list[JournalEntry] = []
        self._hanging: dict[Action, StepContext] = {}
        self._launched: set[int] = set()
        self.attempted: dict[Action, None] = {}

    def play(self, input: Any) -> RunRecord:
        opening = self._workflow.start_data(input)
        self._write(None, lambda draft: draft.write(RUN, "started", **opening))
        self._settle()
        if self._progress.ended is RunStatus.NEEDS_ATTENTION:
            self._faults.clear()
            self._write("an operator", lambda draft: outside.retry(draft, "the fault is mended"))
            self._settle()
        self._faults.clear()
        for action, context in self._hanging.items():
            outcome = self._perform(Agent(action, StepState(), context, _ignore))
            self._write(
                "a late agent",
                partial(outside.record_late_outcome, outcome=outcome, nonce=opening["nonce"]),
            )
            self._settle()
        version = self._workflow.settings.version
        return record_of(
            self._workflow.name, self._run_id, version, self._plan.outline, self._entries
        )

    def _settle(self) -> None:
        outcomes: list[StepOutcome] = []
        for _ in range(_MAX_ITERATIONS):
            turn = _RehearsalDecision(
                self._plan, self._progress, self._clock.now(), "worker", self._clock
            )
            for outcome in outcomes:
                turn.record(outcome)
            turn.advance()
            self._entries += turn.entries
            if self._progress.ended is not None:
                return
            length, outcomes = self._progress.length, self._launch(turn)
            for approval in dict.fromkeys(self._progress.awaiting):
                self._answer(approval)
            if not outcomes and self._progress.length == length and turn.wake_at is not None:
                self._clock._move(max(turn.wake_at - self._clock.now(), 0))

    def _launch(self, turn: Decision) -> list[StepOutcome]:
        outcomes, progress = [], self._progress
        for key, effort in list(progress.running.items()):
            if effort.fence in self._launched:
                continue
            self._launched.add(effort.fence)
            action, fault = self._plan.actions[key], self._faults.get(key)
            self.attempted[action] = None
            context = StepContext(self._workflow.name, self._run_id, self._plan, progress, action)
            agent = Agent(action, effort, context, _ignore)
            if (cutoff := turn.cutoff(action)) is not None:
                agent.not_after = cutoff
            if fault == "hang":
                self._hanging.setdefault(action, context)
                continue
            if fault == "failure":
                outcome = agent.failed(ConnectionRefusedError("injected: the call was not made"))
            else:
                outcome = self._perform(agent)
            if fault == "lost reply":
                outcome = agent.failed(TimeoutError("injected: the call was made, the reply lost"))
            elif fault == "cancel":
                del self._faults[key]
                with suppress(RunConflict):  # Past the pivot.
                    self._write(
                        "a customer", partial(outside.cancel, reason=None, even_if_completed=False)
                    )
            elif fault == "crash":
                del self._faults[key]
                self._clock.advance(self._workflow.settings.lease)
                self._write("supervisor", lambda draft: outside.revoke_claim(draft, "worker", True))
                return []
            outcomes.append(outcome)
        return outcomes

    def _perform(self, agent: Agent) -> StepOutcome:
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
        what = "granted" if self._approvals.get(approval, True) else "refused"
        known = approvals_in(self._plan.outline)
        self._write("an approver", lambda d: outside.answer(d, known, approval, what, None))

    def _write(self, by: str | None, decide: Callable[[JournalDraft], object]) -> None:
        draft = JournalDraft(self._progress, self._clock.now(), by)
        decide(draft)
        self._entries += draft.entries
