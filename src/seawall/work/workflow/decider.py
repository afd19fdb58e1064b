"""`Decision`: works out what a workflow run does next, from its steps and its journal.

A worker makes one whenever something has happened to a run. It does no I/O and never waits. The
steps come from a `Plan` (`plan.py`), which defines stages, options and actions.

A `Decision` only writes entries. To start an attempt, it writes a `started` entry. The scheduler
calls the step's function only after the store has accepted that entry.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TypeAlias

from seawall.core.durations import MAX_DURATION, describe
from seawall.work.workflow import checkpoints, child_decider, commands, messages
from seawall.work.workflow.attempt_decider import NOT_STARTED, AttemptDecision
from seawall.work.workflow.children import ChildStatus
from seawall.work.workflow.entries import (
    CHILDREN,
    CONDITION,
    RUN,
    SIGNAL,
    STEP,
    TIMER,
    UNDO,
    EntryData,
    EntryEvent,
    Subject,
)
from seawall.work.workflow.plan import Action, PlanStep, StepOption
from seawall.work.workflow.step_state import StepState, StepStatus

#: Why a run cannot go on, by the subject, the name and the step of each thing that has failed.
_Failures: TypeAlias = dict[tuple[Subject, str, str], str]


_EXPIRED = {"approval": "expired", "signal": "did not come in time"}


class _StepPosition(Enum):
    """Where a step stands, if it has no function to run now."""

    DONE = auto()
    #: For a signal, an approval or the end of a delay.
    WAITING = auto()
    #: It has children that are still to start, or that have not ended.
    HAS_CHILDREN = auto()
    FAILED = auto()
    IN_DOUBT = auto()
    #: A value could not be stored or loaded, or a child needs attention. A person must decide.
    STUCK = auto()


class Decision(AttemptDecision):
    """The entries that the worker `by` adds to a run that it has claimed, at one moment.

    The caller first reports on the running attempts, with `record`, `set_due` and `await_start`.
    It passes on the run's messages with `receive`. Then it calls `advance` once. `wake_at` then
    says when the run needs its next decision.
    """

    #: To be stored with the entries, if not `None`.
    checkpoint: str | None = None
    #: Set if the run has messages that it has not received. No wait times out then.
    has_unread = False

    def receive(self, message: messages.Message) -> None:
        """Write the entries for a message to the run."""
        messages.receive(self, message)

    def advance(
        self, *, may_start: bool = True, has_slot: Callable[[int], bool] | None = None
    ) -> None:
        """Write every entry that does not have to wait for an outcome, a message or a timer.

        `has_slot(count)` says whether an attempt may start beside `count` running ones.
        """
        state, self._may_start, self._has_slot = self.state, may_start, has_slot
        for (subject, name), step_state in list(state.running.items()):
            if self._due_times.get(step_state.fence, step_state.due) <= self.now:
                self.time_out(subject, name)
        if state.parent_cause and not state.cause:
            # A pivot that gives up now must not be followed by its alternative.
            for name in state.pivots:
                self._step_state(self._plan.actions[STEP, name])
            if not (state.committed or self._in_doubt()):
                commands.cancel_for_parent(self, state.parent_cause)
        if state.ended is None:
            self._advance_run()
        if "parent" in state.start:
            child_decider.report(self)
        for step_state in state.running.values():
            self._wake_by(self._due_times.get(step_state.fence, step_state.due))
        if self.entries and not (state.running or state.ended) and checkpoints.is_due(state):
            self.checkpoint = checkpoints.save(state)

    def _advance_run(self) -> None:
        """Move the run forward or, if it has a `cause` to be undone, run its undos."""
        state = self.state
        if state.children:
            child_decider.follow_up(self, self._plan)
        if state.cause is None:
            self._advance_forward()
        elif not state.compensating:
            self.write(RUN, "compensating", cause=state.cause)
        if not state.compensating:
            return
        child_decider.cancel_unfinished(self)
        if all(subject == UNDO for subject, _ in state.running) and self._children_allow_undo():
            self._undo_then_end(lambda step: step.options, "compensated")

    def _advance_forward(self) -> None:
        """Advance the first stage that is not done, or complete the run if there is none."""
        state = self.state
        if self.now < state.begins_at:
            self._wake_by(state.begins_at)
            return
        if state.deadline is not None and not state.committed and not self._all_done():
            if self.now >= state.deadline and not self._in_doubt():
                cause = f"the run passed its deadline of {describe(state.start['deadline'])}"
                self.write(RUN, "compensating", cause=cause)
                return
            self._wake_by(state.deadline if self.now < state.deadline else None)
        for stage in self._plan.stages:
            if not all(map(self._is_done, stage)):
                self._advance_stage([(step, self._position(step)) for step in stage])
                return
        self._undo_then_end(self._replaced_options, "completed")

    def _all_done(self) -> bool:
        """Whether every step is done.

        Undos of options that an alternative replaced may be left. The deadline does not end those.
        """
        return all(self._is_done(step) for step in self._plan.steps)

    def _is_done(self, step: PlanStep) -> bool:
        step_states = self.state.step_states
        for option in step.options:
            if step_states.get((STEP, option.action.name), NOT_STARTED).status is StepStatus.DONE:
                return True
        return step.name in self.state.resolved or (
            step.condition is not None
            and step_states.get((CONDITION, step.name), NOT_STARTED).result is False
        )

    def _in_doubt(self) -> bool:
        """Whether a pivot that cannot be undone may have happened."""
        return any(
            step_state.doubt and (UNDO, name) not in self._plan.actions
            for name, step_state in self.state.pivots.items()
        )

    def _position(self, step: PlanStep) -> _StepPosition | Action:
        """Return the action that `step` has to run next, or its position if there is none."""
        if self._is_done(step):
            return _StepPosition.DONE
        if step.condition is not None:
            step_state = self._step_state(step.condition)
            if step_state.status is not StepStatus.DONE:
                return _unless_given_up(step.condition, step_state)
        for option in step.options:
            if (position := self._option_position(step, option)) is not _StepPosition.FAILED:
                return position
        return _StepPosition.FAILED

    def _option_position(self, step: PlanStep, option: StepOption) -> _StepPosition | Action:
        """Like `_position`, for one option of `step`."""
        step_state = self._step_state(option.action)
        if step_state.status is StepStatus.GAVE_UP:
            if step_state.ran:
                return _StepPosition.STUCK
            if step.pivot and step_state.doubt and option.undo is None:
                return _StepPosition.IN_DOUBT
            return _StepPosition.FAILED
        if option.delay is not None and (position := self._await_delay(option, option.delay)):
            return position
        if option.signal is not None and (position := self._await_signal(option, option.signal)):
            return position
        if option.children is None or step_state.status is not StepStatus.DONE:
            return option.action
        children = self.state.children[option.action.name]
        # An alternative has to wait until the child that it replaces is undone.
        if children.has_failed and option is step.options[-1] and not self.state.past_pivot:
            return _StepPosition.FAILED
        if children.unstarted or children.active:
            return _StepPosition.HAS_CHILDREN
        return _StepPosition.STUCK if children.stuck else _StepPosition.FAILED

    def _await_delay(
        self, option: StepOption, delay: int | Action
    ) -> _StepPosition | Action | None:
        """Start or end the option's timer. Returns `None` once the delay is over."""
        name, timers = option.action.name, self.state.waits.timers
        if name not in timers:
            if isinstance(delay, int):
                until = self.now + delay
            elif (step_state := self._step_state(delay)).status is StepStatus.DONE:
                until = step_state.result.get("at", self.now + step_state.result.get("after", 0))
            else:
                return _unless_given_up(delay, step_state)
            until = min(max(until, self.now), self.now + MAX_DURATION)
            self.write(TIMER, "started", name, until=until)
        if (ends_at := timers[name]) is not None:
            if ends_at > self.now:
                self._wake_by(ends_at)
                return _StepPosition.WAITING
            self.write(TIMER, "fired", name)
        return None

    def _await_signal(self, option: StepOption, signal: str) -> _StepPosition | None:
        """Request the option's signal, or let it time out. Returns `None` if the option may run."""
        name, kind, waits = option.action.name, option.signal_kind, self.state.waits
        named: EntryData = {"signal": signal} if kind == SIGNAL else {"approval": signal}
        if name not in waits.requests:
            data = named.copy()
            data["until"] = None if option.timeout is None else self.now + option.timeout
            data["answered"] = signal in waits.kept
            self.write(kind, "requested", name, **data)
        wait = waits.requests[name]
        if wait.answer is not None:
            return None if wait.answer.lets_step_run else _StepPosition.FAILED
        if wait.until is not None and wait.until <= self.now and not self.has_unread:
            self.write(kind, "expired", name, **named)
            return _StepPosition.FAILED
        self._wake_by(wait.until)
        return _StepPosition.WAITING

    def _advance_stage(self, positions: list[tuple[PlanStep, _StepPosition | Action]]) -> None:
        """Start the actions of one stage. If a step has failed, undo the run or ask a person."""
        failed = [step for step, position in positions if position is _StepPosition.FAILED]
        if failed and not self.state.moves_only_forward:
            self.write(RUN, "compensating", cause="; ".join(self._failures(failed).values()))
            return
        is_busy = False
        for step, position in positions:
            if isinstance(position, Action):
                self._start_attempt(position)
                is_busy = True
            elif position is _StepPosition.HAS_CHILDREN:
                child_decider.start(self, step.name, self._plan.child_specs[step.name])
                is_busy = True
        if is_busy:
            return
        stuck = [step for step, position in positions if position is _StepPosition.STUCK]
        if failed or stuck:
            # Of a step that is stuck, only the last option that was tried needs a person.
            last = dict([*self._failures([step]).items()][-1] for step in stuck)
            self._request_attention(self._failures(failed) | last)
        elif positions[0][1] is _StepPosition.IN_DOUBT:
            # Only the last option that was tried: the others are known to have failed.
            *_, (part, error) = self._failures([positions[0][0]]).items()
            self._request_attention({part: f"{error}; it is a pivot, and may have happened"})

    def _failures(self, steps: list[PlanStep]) -> _Failures:
        """Return the reason for each failure, refusal or timeout in `steps`."""
        found: _Failures = {}
        for step in steps:
            found |= self._action_failure(step.condition)
            for option in step.options:
                name = option.action.name
                found |= self._action_failure(option.delay) | self._action_failure(option.action)
                wait = self.state.waits.requests.get(name)
                if wait and wait.answer and not wait.answer.lets_step_run:
                    by = f" by {wait.answer.by}" if wait.answer.by else ""
                    how = (
                        f"was refused{by}"
                        if wait.answer.event == "refused"
                        else _EXPIRED[wait.subject]
                    )
                    found[wait.subject, name, step.name] = f"{wait.subject} {wait.signal!r} {how}"
                if (children := self.state.children.get(name)) is not None:
                    undone = children.having(ChildStatus.UNDOING, ChildStatus.UNDONE)
                    found |= self._child_failure(name, children.stuck + undone)
        return found

    def _action_failure(self, action: object) -> _Failures:
        if not isinstance(action, Action):
            return {}
        if (step_state := self._step_state(action)).status is not StepStatus.GAVE_UP:
            return {}
        return {(action.subject, action.name, action.step): _describe_failure(action, step_state)}

    def _child_failure(self, name: str, numbers: list[int]) -> _Failures:
        if not numbers:
            return {}
        spec = self._plan.child_specs[name]
        return {(CHILDREN, name, name): child_decider.describe(self.state, name, spec, numbers)}

    def _children_allow_undo(self) -> bool:
        """Whether every child has stopped going forward, and none has made an undo impossible.

        If one has, the run needs attention, and nothing more is undone.
        """
        groups = self.state.children
        if any(children.count(ChildStatus.RUNNING) for children in groups.values()):
            return False
        if not any(map(child_decider.forbids_undo, groups.values())):
            return True
        if not (self.state.running or any(children.active for children in groups.values())):
            stuck: _Failures = {}
            for name, children in groups.items():
                stuck |= self._child_failure(name, list({*children.stuck, *children.past_pivot}))
            self._request_attention(stuck)
        return False

    def _replaced_options(self, step: PlanStep) -> Sequence[StepOption]:
        """Return the options that were replaced by an alternative, and may have had an effect."""
        if len(step.options) == 1 or step.name in self.state.resolved:
            return ()
        done = StepStatus.DONE
        return [each for each in step.options if self._step_state(each.action).status is not done]

    def _undo_then_end(
        self, chosen: Callable[[PlanStep], Sequence[StepOption]], ending: EntryEvent
    ) -> None:
        """Undo every chosen option that was started, then write `ending`.

        An undo that gives up does not stop the others. The run then needs attention instead.
        """
        step_states, groups = self.state.step_states, self.state.children
        stuck: _Failures = {}
        for stage in self._plan.undo_stages:
            busy = False
            for step in stage:
                for option in reversed(chosen(step)):
                    undo, name = option.undo, option.action.name
                    if option.children is not None:
                        if name in groups and ending == "compensated":
                            child_decider.undo_completed(self, name, option.children)
                            busy |= groups[name].active > 0
                        continue
                    if undo is None or (STEP, name) not in step_states:
                        if reason := self._missing_undo(step, name):
                            stuck[UNDO, name, step.name] = reason
                        continue
                    step_state = self._step_state(undo)
                    if step_state.status is StepStatus.GAVE_UP:
                        stuck[UNDO, name, step.name] = _describe_failure(undo, step_state)
                    elif step_state.status is not StepStatus.DONE:
                        self._start_attempt(undo)
                        busy = True
                        break
            if busy:
                return
        if self.state.running or any(children.active for children in groups.values()):
            return
        for name, children in groups.items():
            stuck |= self._child_failure(name, children.stuck)
        if stuck:
            self._request_attention(stuck)
        elif unused := self.state.waits.unused_signals():
            self.write(RUN, ending, unused=unused)
        else:
            self.write(RUN, ending)

    def _missing_undo(self, step: PlanStep, name: str) -> str | None:
        """Return why the step `name` needs an undo although this worker has none for it, if so."""
        step_states = self.state.step_states
        done, undo = step_states.get((STEP, name), NOT_STARTED), step_states.get((UNDO, name))
        if undo is not None and undo.status is StepStatus.DONE:
            return None
        if undo is not None and step.pivot and not (undo.attempts or done.undoable):
            return f"the pivot {name!r} did happen, late, and has no undo"
        # A worker with other code has begun the undo, or had one when it started the step.
        return f"{self.by} has no undo for {name!r}" if undo or done.undoable else None

    def _request_attention(self, stuck: _Failures) -> None:
        """Stop the run until a person acts on the failures in `stuck`."""
        cause = [self.state.cause] if self.state.cause else []
        parts = [list(part) for part in stuck]
        self.write(RUN, "needs_attention", stuck=parts, errors=[*cause, *stuck.values()])


def _unless_given_up(action: Action, step_state: StepState) -> _StepPosition | Action:
    """Return `action` if it may still be tried, and else the position of its step."""
    if step_state.status is not StepStatus.GAVE_UP:
        return action
    return _StepPosition.STUCK if step_state.ran else _StepPosition.FAILED


def _describe_failure(action: Action, step_state: StepState) -> str:
    subject = "step" if action.subject == STEP else f"the {action.subject} of step"
    return f"{subject} {action.name!r} failed: {step_state.error}"
