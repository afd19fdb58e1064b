"""Decides what a run does next, from its plan and its journal. It does no I/O and never waits.

A `Decision` only writes entries. To start an attempt, it writes a `started` entry. The scheduler
calls the step's function only after the store has accepted that entry.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, MILLISECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.core.log import log_failure
from seawall.work.execution import retries
from seawall.work.execution.rejections import RejectionBackoff, backoff
from seawall.work.execution.retries import RetryDecision, RetryRules
from seawall.work.workflow import checkpoints
from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.entries import APPROVAL, CONDITION, RUN, STEP, UNDO, EntryEvent
from seawall.work.workflow.plan import Action, Plan, PlanStep, StepOption
from seawall.work.workflow.state import JournalDraft, RunState, StepState, StepStatus

_NOT_STARTED = StepState()
#: How much longer than the journal says an attempt may run. It is within the supervisor's leeway.
SLACK = 500 * MILLISECOND
# How soon a run asks again for a slot for one of its parallel steps.
_SLOT_RETRY_INTERVAL = 50 * MILLISECOND


class _StepPosition(Enum):
    """The position of a step that has no action to run."""

    DONE = auto()
    AWAITING_APPROVAL = auto()
    FAILED = auto()
    IN_DOUBT = auto()
    RESULT_LOST = auto()


class Decision(JournalDraft):
    """The entries that the worker `by` adds to a run that it has claimed, at one moment.

    The caller first reports on the running attempts, with `record`, `set_due` and `await_start`.
    Then it calls `advance` once. `wake_at` then says when the run needs its next decision.
    """

    def __init__(
        self,
        plan: Plan,
        state: RunState,
        now: int,
        by: str,
        clock: Clock,
        rejections: RejectionBackoff | None = None,
    ) -> None:
        super().__init__(state, now, by)
        self._plan, self._clock, self._rejections = plan, clock, rejections
        self._may_start = True
        self._has_slot: Callable[[int], bool] | None = None
        #: By fence: when attempts are really due, where that is not what the journal says.
        self._due_times: dict[int, int] = {}
        #: To be stored with the entries, if not `None`.
        self.checkpoint: str | None = None
        #: When the run needs another decision even if nothing happens, and whether
        #: `run_until_idle` waits for the attempt that starts then.
        self.wake_at: int | None = None
        self.retries = False

    def record(self, outcome: StepOutcome) -> bool:
        """Write an agent's outcome.

        Returns false if it is too late, because the attempt is over.
        """
        action = outcome.action
        if (step_state := self._running(action, outcome.fence)) is None:
            return False
        if outcome.overdue:
            self.time_out(action.subject, action.name)
            return False
        data = outcome.data
        if outcome.event == "postponed":
            data = {**data, "until": self.now + self._postponement(step_state, outcome.error)}
        self.write(action.subject, outcome.event, action.name, **data)
        self._step_state(action, outcome.error)
        return True

    def set_due(self, action: Action, fence: int, due: int) -> None:
        """The attempt `fence` has started, and its time is up at `due`."""
        if (step_state := self._running(action, fence)) is None:
            return
        if (cutoff := self.cutoff(action)) is not None:
            due = min(due, cutoff)
        if due > max(step_state.due + SLACK, self.now):
            self.write(action.subject, "extended", action.name, due=due)
        else:
            self._due_times[fence] = due

    def await_start(self, action: Action, fence: int) -> None:
        """The attempt `fence` has not started. It soon will, or is withdrawn with an outcome."""
        if (step_state := self._running(action, fence)) is not None and step_state.due <= self.now:
            self._due_times[fence] = self.now + SLACK // 4

    def cutoff(self, action: Action) -> int | None:
        """Return when a cancellation or the run's deadline ends the running attempt at `action`."""
        times = self.state.running[action.subject, action.name].cutoff, self._deadline(action)
        return min((time for time in times if time is not None), default=None)

    def interrupt(self) -> None:
        """Close the running attempts without counting them, because the worker is stopping."""
        for subject, name in list(self.state.running):
            self.write(subject, "interrupted", name)

    def advance(
        self, *, may_start: bool = True, has_slot: Callable[[int], bool] | None = None
    ) -> None:
        """Write every entry that does not have to wait for an outcome, an approval or a timer.

        `has_slot(count)` says whether an attempt may start beside `count` running ones.
        """
        state, self._may_start, self._has_slot = self.state, may_start, has_slot
        for (subject, name), step_state in list(state.running.items()):
            if self._due_times.get(step_state.fence, step_state.due) <= self.now:
                self.time_out(subject, name)
        if state.ended is not None:
            return
        if state.cause is None:
            self._advance_forward()
        elif not state.compensating:
            self.write(RUN, "compensating", cause=state.cause)
        if state.compensating and all(subject == UNDO for subject, _ in state.running):
            self._undo_then_end(lambda step: step.options, "compensated")
        for step_state in state.running.values():
            self._wake_by(self._due_times.get(step_state.fence, step_state.due))
        if self.entries and not (state.running or state.ended) and checkpoints.is_due(state):
            self.checkpoint = checkpoints.save(state)

    def _running(self, action: Action, fence: int) -> StepState | None:
        step_state = self.state.running.get((action.subject, action.name))
        return step_state if step_state is not None and step_state.fence == fence else None

    def _deadline(self, action: Action) -> int | None:
        """The run's deadline, if it applies to `action`."""
        state = self.state
        if state.deadline is None or action.pivot or action.subject == UNDO:
            return None
        return None if state.past_pivot else state.deadline

    def _advance_forward(self) -> None:
        """Advance the first stage that is not done, or complete the run if there is none."""
        state = self.state
        if state.deadline is not None and not state.committed and not self._all_done():
            if self.now >= state.deadline and not self._in_doubt():
                cause = f"the run passed its deadline of {describe(state.start['deadline'])}"
                self.write(RUN, "compensating", cause=cause)
                return
            self._wake_by(state.deadline if self.now < state.deadline else None)
        for stage in self._plan.stages:
            positions = [(step, self._position(step)) for step in stage]
            if any(position is not _StepPosition.DONE for _, position in positions):
                self._advance_stage(positions)
                return
        self._undo_then_end(self._replaced_options, "completed")

    def _all_done(self) -> bool:
        """Whether only undos of replaced options are left.

        The run's deadline does not end those.
        """
        return all(self._is_done(step) for step in self._plan.steps)

    def _is_done(self, step: PlanStep) -> bool:
        step_states = self.state.step_states
        return (
            step.name in self.state.resolved
            or step_states.get((CONDITION, step.name), _NOT_STARTED).result is False
            or any(
                step_states.get((STEP, option.action.name), _NOT_STARTED).status is StepStatus.DONE
                for option in step.options
            )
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
            status = self._step_state(step.condition).status
            if status is not StepStatus.DONE:
                return _StepPosition.FAILED if status is StepStatus.GAVE_UP else step.condition
        for option in step.options:
            step_state = self._step_state(option.action)
            if step_state.status is StepStatus.GAVE_UP:
                if step_state.ran:
                    return _StepPosition.RESULT_LOST
                if step.pivot and step_state.doubt and option.undo is None:
                    return _StepPosition.IN_DOUBT
                continue
            answer = self._approval_answer(option)
            if answer is None:
                return _StepPosition.AWAITING_APPROVAL
            if answer == "granted":
                return option.action
        return _StepPosition.FAILED

    def _approval_answer(self, option: StepOption) -> str | None:
        """Return the answer to the option's approval, if any. Requests it, or lets it expire."""
        if option.approval is None:
            return "granted"
        name, requests = option.action.name, self.state.requests
        if name not in requests:
            until = None if option.timeout is None else self.now + option.timeout
            data = {"until": until, "answered": option.approval in self.state.early_answers}
            self.write(APPROVAL, "requested", name, approval=option.approval, **data)
        request = requests[name]
        if request.answer is None:
            if request.until is not None and request.until <= self.now:
                self.write(APPROVAL, "expired", name, approval=option.approval)
            else:
                self._wake_by(request.until)
        return request.answer

    def _advance_stage(self, positions: list[tuple[PlanStep, _StepPosition | Action]]) -> None:
        """Start the actions of one stage. If a step has failed, undo the run or ask a person."""
        failed = [step for step, position in positions if position is _StepPosition.FAILED]
        if failed and not self.state.past_pivot:
            self.write(RUN, "compensating", cause="; ".join(self._failures(failed).values()))
            return
        actions = [position for _, position in positions if isinstance(position, Action)]
        for action in actions:
            self._start_attempt(action)
        if actions:
            return
        lost = [step for step, position in positions if position is _StepPosition.RESULT_LOST]
        if failed or lost:
            # Of a step that ran, only the last option that was tried is stuck.
            ran = dict([*self._failures([step]).items()][-1] for step in lost)
            self._request_attention(self._failures(failed) | ran)
        elif positions[0][1] is _StepPosition.IN_DOUBT:
            # Only the last option that was tried: the others are known to have failed.
            *_, (part, error) = self._failures([positions[0][0]]).items()
            self._request_attention({part: f"{error}; it is a pivot, and may have happened"})

    def _failures(self, steps: list[PlanStep]) -> dict[tuple[str, str, str], str]:
        """Return the reason for each failure or refusal in `steps`, by subject, name and step."""
        found = {}
        for step in steps:
            for action in (step.condition, *(option.action for option in step.options)):
                if action is None:
                    continue
                step_state, request = self._step_state(action), self.state.requests.get(action.name)
                if step_state.status is StepStatus.GAVE_UP:
                    reason = _describe_failure(action, step_state)
                    found[action.subject, action.name, step.name] = reason
                elif (
                    action.subject == STEP and request and request.answer in ("refused", "expired")
                ):
                    by = f" by {request.by}" if request.by else ""
                    how = "expired" if request.answer == "expired" else f"was refused{by}"
                    found[APPROVAL, action.name, step.name] = f"approval {request.approval!r} {how}"
        return found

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
        step_states, stuck = self.state.step_states, {}
        for stage in self._plan.undo_stages:
            busy = False
            for step in stage:
                for option in reversed(chosen(step)):
                    undo, name = option.undo, option.action.name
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
        if self.state.running:
            return
        if stuck:
            self._request_attention(stuck)
        else:
            self.write(RUN, ending)

    def _missing_undo(self, step: PlanStep, name: str) -> str | None:
        """Return why the step `name` needs an undo although this worker has none for it, if so."""
        step_states = self.state.step_states
        done, undo = step_states.get((STEP, name), _NOT_STARTED), step_states.get((UNDO, name))
        if undo is not None and undo.status is StepStatus.DONE:
            return None
        if undo is not None and step.pivot and not (undo.attempts or done.undoable):
            return f"the pivot {name!r} did happen, late, and has no undo"
        # A worker with other code has begun the undo, or had one when it started the step.
        return f"{self.by} has no undo for {name!r}" if undo or done.undoable else None

    def _request_attention(self, stuck: dict[tuple[str, str, str], str]) -> None:
        cause = [self.state.cause] if self.state.cause else []
        parts = [list(part) for part in stuck]
        self.write(RUN, "needs_attention", stuck=parts, errors=[*cause, *stuck.values()])

    def _start_attempt(self, action: Action) -> None:
        """Write the `started` entry of `action` if it may start now, or else set `wake_at`."""
        state, step_state = self.state, self._step_state(action)
        if step_state.status is StepStatus.RUNNING:
            return
        if step_state.until > self.now or not self._may_start:
            self.retries |= step_state.awaited
            self._wake_by(max(step_state.until, self.now))
            return
        if state.running and self._has_slot and not self._has_slot(len(state.running)):
            self._wake_by(self.now + _SLOT_RETRY_INTERVAL)
            return
        data: dict[str, Any] = {"attempt": step_state.attempts + 1}
        data["due"] = self.now + action.complete_by
        if action.subject == STEP and (UNDO, action.name) in self._plan.actions:
            data["undoable"] = True
        if action.pivot:
            data["pivot"] = True
        elif (deadline := self._deadline(action)) is not None:
            data["due"] = min(data["due"], deadline)
        self.write(action.subject, "started", action.name, **data)

    def _step_state(self, action: Action, error: BaseException | None = None) -> StepState:
        """Return the state of `action`.

        If an attempt has just failed, retry it or give up first.
        """
        step_state = self.state.step_states.get((action.subject, action.name), _NOT_STARTED)
        if step_state.status is StepStatus.ENDED:
            wait, transient, awaited = self._decide_retry(action, step_state, error)
            if wait is None:
                self.write(action.subject, "gave_up", action.name)
            else:
                data = {"until": self.now + min(wait, MAX_DURATION)}
                data |= {"transient": True} if transient else {}
                data |= {} if awaited else {"awaited": False}
                self.write(action.subject, "retrying", action.name, **data)
        return step_state

    def _decide_retry(
        self, action: Action, step_state: StepState, error: BaseException | None
    ) -> RetryDecision:
        rules = self.retry_rules(action)
        if step_state.ran:
            return retries.GIVE_UP
        if step_state.ending == "lost":
            has_attempts = step_state.spent < rules.settings.max_attempts
            return RetryDecision(0) if has_attempts else retries.GIVE_UP
        try:
            if error is None:
                timeout = TimeLimitExceeded(step_state.error or "", policy=action.name)
                return rules.after(timeout, step_state.spent, self._clock.random)
            attempts = step_state.attempts - step_state.attempts_before_retry
            return rules.after_error(error, attempts, step_state.transient, self._clock)
        except BaseException as failure:  # In the user's code, such as a predicate of the retry.
            log_failure(failure, "the retry of %s %r failed", action.subject, action.name)
            return retries.GIVE_UP

    def retry_rules(self, action: Action) -> RetryRules:
        """Return the rules for `action`. After a pivot, the default rules retry for longer."""
        if action.rules is retries.STEPS and self.state.past_pivot:
            return retries.STEPS_PAST_PIVOT
        return action.rules

    def _postponement(self, step_state: StepState, rejection: BaseException | None) -> int:
        if rejection is None:
            return backoff(step_state.postponements, 0, self._clock.random())
        rejections = self._rejections or RejectionBackoff(self._clock)
        return rejections.wait(rejection, step_state.postponements)

    def _wake_by(self, time: int | None) -> None:
        if time is not None and (self.wake_at is None or time < self.wake_at):
            self.wake_at = time


def _describe_failure(action: Action, step_state: StepState) -> str:
    subject = "step" if action.subject == STEP else f"the {action.subject} of step"
    return f"{subject} {action.name!r} failed: {step_state.error}"
