"""Runs one workflow in memory, with injected faults. `rehearse` calls it for each set of faults.

It plays the parts of the database, the worker and the people who approve steps. The decisions are
made by the real workflow code, so a rehearsal behaves as production does.

- A *run* is one execution of a workflow. Its *journal* is the list of entries that records what has
  happened, and gives its state. A child workflow, or one item of a list, is a run of its own.
- A `Decision` reads a run's state, and writes what happens next.
- An `Agent` makes one attempt at a step or at its *undo*, which reverses the step. A *fence* is the
  number that identifies the attempt.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from seawall.testing.clock import ManualClock
from seawall.work import RunConflict, RunRecord, RunStatus, StepContext, Workflow
from seawall.work.execution.retries import RetryRules
from seawall.work.workflow import commands, outbox
from seawall.work.workflow.agent import Agent, StepOutcome
from seawall.work.workflow.context import Scope
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import RUN, SIGNAL, TIMER, EntryEvent, JournalEntry
from seawall.work.workflow.messages import Message
from seawall.work.workflow.outbox import NewChild
from seawall.work.workflow.plan import Action, Plan
from seawall.work.workflow.records import record_of
from seawall.work.workflow.state import JournalDraft, RunState
from seawall.work.workflow.step_state import StepState

_MAX_DECISIONS = 10_000


class Site(NamedTuple):
    """Where a fault can happen: at an attempt or a wait, as `subject` says.

    `name` has the steps from the top-level run down, with their indexes: `ship[2]/label`.
    """

    subject: str
    name: str


class Answers(NamedTuple):
    """What the people and services outside say: approvals that are refused, and signals' data."""

    approvals: Mapping[str, bool]
    signals: Mapping[str, Any]


class _RehearsalDecision(Decision):
    """A decision without the long retries of transient errors.

    An injected fault lasts until the step gives up, so a day of retries would test nothing more.
    """

    def retry_rules(self, action: Action) -> RetryRules:
        return replace(action.rules, schedule=None)


@dataclass(eq=False)
class _SimulatedRun:
    """One run, with all that the database and a worker would hold for it."""

    workflow: Any
    id: str
    #: What comes before and after the name of a step, in a `Site`.
    prefix: str = ""
    suffix: str = ""
    #: The steps that lead to this run, without their indexes.
    path: tuple[str, ...] = ()
    scope: Scope | None = None
    state: RunState = field(default_factory=RunState)
    entries: list[JournalEntry] = field(default_factory=list)
    inbox: list[Message] = field(default_factory=list)
    outcomes: list[StepOutcome] = field(default_factory=list)
    launched: set[int] = field(default_factory=set)
    scopes: dict[str, Scope] = field(default_factory=dict)
    decisions: int = 0

    @property
    def plan(self) -> Plan:
        plan: Plan = self.workflow.plan_version.plan
        return plan.for_run(self.state)

    def site(self, subject: str, name: str) -> Site:
        return Site(subject, f"{self.prefix}{name}{self.suffix}")


class Simulator:
    """One run of `workflow`, with the kind of fault that `faults` has for each site."""

    def __init__(
        self,
        workflow: Workflow,
        run_id: str,
        faults: Mapping[Site, str],
        answers: Answers,
        loop: asyncio.Runner,
    ) -> None:
        self._root = _SimulatedRun(workflow, run_id)
        self._runs = {run_id: self._root}
        self._faults, self._answers, self._loop = dict(faults), answers, loop
        # It starts at today's date, because a delay may be a datetime.
        self._clock, self._epoch = ManualClock(), time.time_ns()
        #: The runs that need a decision now, and when the others do.
        self._ready: dict[_SimulatedRun, None] = {}
        self._wake_at: dict[_SimulatedRun, int] = {}
        self._hanging: dict[Site, tuple[_SimulatedRun, Action, StepContext]] = {}
        #: The sites that were reached, by their path, subject and name. A fan-out has many of each.
        self.reached: dict[tuple[str, ...], dict[Site, None]] = {}
        #: The waits for a signal that can time out.
        self.timed: set[Site] = set()

    def run(self, input: Any) -> RunRecord:
        """Run to the end, repair what is stuck, let hung attempts return, and return the record."""
        root, opening = self._root, self._root.workflow.start_data(input)
        self._write(root, None, lambda draft: draft.write(RUN, "started", **opening))
        self._run_to_end()
        self._faults.clear()
        if root.state.ended is RunStatus.NEEDS_ATTENTION:
            self._write(root, "an operator", lambda it: commands.retry(it, "the fault is fixed"))
            self._run_to_end()
        for run, action, context in self._hanging.values():
            outcome = self._run_agent(Agent(action, StepState(), context, report=lambda *_: None))
            nonce = run.state.start["nonce"]
            late = partial(commands.record_late_outcome, outcome=outcome, nonce=nonce)
            self._write(run, "a late agent", late)
            self._run_to_end()
        workflow, outline = root.workflow, root.plan.outline
        return record_of(workflow.name, root.id, workflow.settings.version, outline, root.entries)

    def _now(self) -> int:
        return self._epoch + self._clock.now()

    def _run_to_end(self) -> None:
        """Make decisions until no run has any left. The clock jumps over each wait."""
        while self._ready or self._wake_at:
            if not self._ready:
                self._clock._move(max(min(self._wake_at.values()) - self._now(), 0))
                due = [run for run, at in self._wake_at.items() if at <= self._now()]
                self._ready = dict.fromkeys(due)
            run = next(iter(self._ready))
            del self._ready[run]
            self._wake_at.pop(run, None)
            # A step that raises `Later` for ever must not hang the test.
            run.decisions += not run.inbox
            if run.decisions <= _MAX_DECISIONS:
                self._decide(run)

    def _decide(self, run: _SimulatedRun) -> None:
        """Give a run its finished attempts and messages, and carry out what it decides."""
        decision = _RehearsalDecision(run.plan, run.state, self._now(), "worker", self._clock)
        outcomes, inbox, run.outcomes, run.inbox = run.outcomes, run.inbox, [], []
        for outcome in outcomes:
            decision.record(outcome)
        for message in inbox:
            decision.receive(message)
        decision.advance()
        run.entries += decision.entries
        if decision.wake_at is not None and run.state.ended is None:
            self._wake_at[run] = decision.wake_at
        sent = outbox.collect(run.plan, run.workflow.name, run.id, decision)
        for child in sent.children:
            self._start_child(run, child)
        for _, target, message in sent.messages:
            self._send(self._runs[target], message)
        self._launch(run, decision)
        for entry in decision.entries:
            if entry.event == "requested" or (entry.subject, entry.event) == (TIMER, "started"):
                self._on_wait(run, entry)

    def _start_child(self, parent: _SimulatedRun, child: NewChild) -> None:
        """Start a child workflow, or the run for one item of a list."""
        link = child.start["parent"]
        step, spec = link["step"], parent.plan.child_specs[link["step"]]
        index = f"[{link['index']}]" if spec.each else ""
        run = _SimulatedRun(spec.workflow or parent.workflow, child.id, path=(*parent.path, step))
        if spec.workflow is not None:
            run.prefix = f"{parent.prefix}{step}{index}/"
        else:
            if step not in parent.scopes:
                parent.scopes[step] = Scope(parent.plan, parent.state, step)
            run.prefix, run.suffix, run.scope = parent.prefix, index, parent.scopes[step]
        self._runs[child.id] = run
        self._write(run, None, lambda draft: draft.write(RUN, "started", **child.start))

    def _launch(self, run: _SimulatedRun, decision: Decision) -> None:
        """Make each attempt that the run has started, with the fault of its site, if any."""
        state, outcomes = run.state, []
        for key, step_state in list(state.running.items()):
            if step_state.fence in run.launched:
                continue
            run.launched.add(step_state.fence)
            action, site = run.plan.actions[key], self._reach(run, *key)
            fault = self._faults.get(site)
            context = StepContext(run.workflow.name, run.id, run.plan, state, action, run.scope)
            agent = Agent(action, step_state, context, report=lambda *_: None)
            if (cutoff := decision.cutoff(action)) is not None:
                agent.not_after = cutoff - self._epoch
            if fault == "hang":
                self._hanging.setdefault(site, (run, action, context))
                continue
            if fault == "failure":
                outcome = agent.failed(ConnectionRefusedError("injected: the call was not made"))
            else:
                outcome = self._run_agent(agent)
            if fault == "lost reply":
                outcome = agent.failed(TimeoutError("injected: the call was made, the reply lost"))
            elif fault == "cancel":
                self._cancel(site)
            elif fault == "crash":
                del self._faults[site]
                self._clock.advance(run.workflow.settings.lease)
                self._write(run, "supervisor", lambda it: commands.revoke_claim(it, "worker", True))
                return
            outcomes.append(outcome)
        if outcomes:
            run.outcomes, self._ready[run] = outcomes, None

    def _run_agent(self, agent: Agent) -> StepOutcome:
        """Call the user's step or undo function, and return the outcome."""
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

    def _on_wait(self, run: _SimulatedRun, entry: JournalEntry) -> None:
        """Answer a run that waits for an approval or a signal, or inject the wait's fault."""
        if entry.data.get("answered"):
            return
        if (approval := entry.data.get("approval")) is not None:
            if approval in run.state.awaiting:
                self._answer(run, approval)
            return
        site = self._reach(run, entry.subject, entry.name or "")
        if self._faults.get(site) == "cancel" and self._cancel(site):
            return
        if entry.subject == SIGNAL:
            if entry.data["until"] is not None:
                self.timed.add(site)
            if self._faults.get(site) != "timeout":
                name = entry.data["signal"]
                self._send(run, Message(SIGNAL, name, self._data(run, name), "a service"))

    def _answer(self, run: _SimulatedRun, approval: str) -> None:
        event: EntryEvent = "granted" if self._answers.approvals.get(approval, True) else "refused"
        steps = run.plan.outline
        data = self._data(run, approval) if approval in self._answers.signals else None
        self._write(
            run, "an approver", lambda it: commands.answer(it, steps, approval, event, None, data)
        )

    def _data(self, run: _SimulatedRun, signal: str) -> Any:
        converter = run.workflow.signal_converter(signal)
        return converter.dump(self._answers.signals.get(signal), f"signals[{signal!r}]")

    def _cancel(self, site: Site) -> bool:
        """Cancel the top-level run, and return true, unless it or a child has reached a pivot.

        A pivot is a step after which a run is never undone.
        """
        del self._faults[site]
        if any(run.state.committed for run in self._runs.values()):
            return False
        with suppress(RunConflict):  # It has completed.
            cancel = partial(commands.cancel, reason=None, even_if_completed=False)
            self._write(self._root, "a customer", cancel)
        return True

    def _reach(self, run: _SimulatedRun, subject: str, name: str) -> Site:
        """Record that a run has reached a site, and return the site."""
        site = run.site(subject, name)
        self.reached.setdefault((*run.path, subject, name), {})[site] = None
        return site

    def _send(self, run: _SimulatedRun, message: Message) -> None:
        run.inbox.append(message)
        self._ready[run] = None

    def _write(
        self, run: _SimulatedRun, by: str | None, decide: Callable[[JournalDraft], object]
    ) -> None:
        """Let `decide` add entries to a run's journal, in the name of `by`."""
        draft = JournalDraft(run.state, self._now(), by)
        decide(draft)
        run.entries += draft.entries
        self._ready[run] = None
