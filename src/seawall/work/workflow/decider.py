"""The scheduler's decisions: given a plan and a journal, what happens next. No I/O, no waiting.

A `Decision` only writes entries. Starting an attempt is an entry too, its intent, and whoever
drives the turn calls the function only after the store has accepted it.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, MILLISECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.core.log import log_failure
from seawall.work.execution import retries
from seawall.work.execution.refusals import RefusalBackoff, backoff
from seawall.work.execution.retries import RetryDecision, RetryRules
from seawall.work.workflow import checkpoints
from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.entries import APPROVAL, CONDITION, RUN, STEP, UNDO
from seawall.work.workflow.plan import Action, Plan, PlanStep, StepOption
from seawall.work.workflow.state import JournalDraft, RunState, StepState, StepStatus

_UNTRIED = StepState()
#: How much longer than the journal says an attempt may run. It is within the supervisor's leeway.
SLACK = 500 * MILLISECOND
# How soon a run asks again for the place that one of its parallel steps lacks.
_ASK_FOR_PLACE_EVERY = 50 * MILLISECOND


class _StepPosition(Enum):
    """Where a step stands, unless it has an action to run."""

    DONE = auto()
    ASKING = auto()
    FAILED = auto()
    IN_DOUBT = auto()
    RESULT_LOST = auto()


class Decision(JournalDraft):
    """One look at a run by the worker `by`, which holds its claim."""

    __slots__ = (
        "_clock",
        "_dues",
        "_has_place",
        "_may_start",
        "_plan",
        "_refusals",
        "checkpoint",
        "retries",
        "wake_at",
    )

    def __init__(
        self,
        plan: Plan,
        progress: RunState,
        now: int,
        by: str,
        clock: Clock,
        refusals: RefusalBackoff | None = None,
    ) -> None:
        super().__init__(progress, now, by)
        self._plan, self._clock, self._refusals = plan, clock, refusals
        self._may_start = True
        self._has_place: Callable[[int], bool] | None = None
        #: By fence: when attempts are really due, where that is not what the journal says.
        self._dues: dict[int, int] = {}
        #: To be stored with the entries, if not `None`.
        self.checkpoint: str | None = None
        #: When the run needs another turn even if nothing is heard, and whether
        #: `run_until_idle` is to wait for the attempt that it makes then.
        self.wake_at: int | None = None
        self.retries = False

    def record(self, outcome: StepOutcome) -> bool:
        """Take an agent's outcome. False if it is refused, because its attempt is over."""
        action = outcome.action
        if (effort := self._running(action, outcome.fence)) is None:
            return False
        if outcome.overdue:
            self.time_out(action.subject, action.name)
            return False
        data = outcome.data
        if outcome.event == "postponed":
            data = {**data, "until": self.now + self._postponement(effort, outcome.fault)}
        self.write(action.subject, outcome.event, action.name, **data)
        self._effort(action, outcome.fault)
        return True

    def set_due(self, action: Action, fence: int, due: int) -> None:
        """The attempt `fence` has started, and its time is up at `due`."""
        if (effort := self._running(action, fence)) is None:
            return
        if (cutoff := self.cutoff(action)) is not None:
            due = min(due, cutoff)
        if due > max(effort.due + SLACK, self.now):
            self.write(action.subject, "extended", action.name, due=due)
        else:
            self._dues[fence] = due

    def await_start(self, action: Action, fence: int) -> None:
        """The attempt `fence` has not started. It soon will, or is withdrawn with an outcome."""
        if (effort := self._running(action, fence)) is not None and effort.due <= self.now:
            self._dues[fence] = self.now + SLACK // 4

    def cutoff(self, action: Action) -> int | None:
        """When a cancellation or the run's deadline ends the running attempt at `action`."""
        times = self.progress.running[action.subject, action.name].cutoff, self._deadline(action)
        return min((time for time in times if time is not None), default=None)

    def interrupt(self) -> None:
        """The worker is stopping: give up on the running attempts, without counting them."""
        for subject, name in list(self.progress.running):
            self.write(subject, "interrupted", name)

    def advance(
        self, *, may_start: bool = True, has_place: Callable[[int], bool] | None = None
    ) -> None:
        """Go as far as is possible without hearing from anybody.

        `has_place(count)` says whether an attempt may start beside `count` running ones.
        """
        progress, self._may_start, self._has_place = self.progress, may_start, has_place
        for (subject, name), effort in list(progress.running.items()):
            if self._dues.get(effort.fence, effort.due) <= self.now:
                self.time_out(subject, name)
        if progress.ended is not None:
            return
        if progress.cause is None:
            self._go_forward()
        elif not progress.compensating:
            self.write(RUN, "compensating", cause=progress.cause)
        if progress.compensating and all(subject == UNDO for subject, _ in progress.running):
            self._undo_then(lambda slot: slot.options, "compensated")
        for effort in progress.running.values():
            self._wake_by(self._dues.get(effort.fence, effort.due))
        if (
            self.entries
            and not (progress.running or progress.ended)
            and checkpoints.is_due(progress)
        ):
            self.checkpoint = checkpoints.save(progress)

    def _running(self, action: Action, fence: int) -> StepState | None:
        effort = self.progress.running.get((action.subject, action.name))
        return effort if effort is not None and effort.fence == fence else None

    def _deadline(self, action: Action) -> int | None:
        """The run's deadline, if it applies to `action`."""
        progress = self.progress
        if progress.deadline is None or action.pivot or action.subject == UNDO:
            return None
        return None if progress.past_pivot else progress.deadline

    def _go_forward(self) -> None:
        progress = self.progress
        if progress.deadline is not None and not progress.committed and not self._all_done():
            if self.now >= progress.deadline and not self._in_doubt():
                cause = f"the run passed its deadline of {describe(progress.start['deadline'])}"
                self.write(RUN, "compensating", cause=cause)
                return
            self._wake_by(progress.deadline if self.now < progress.deadline else None)
        for stage in self._plan.stages:
            standings = [(slot, self._standing(slot)) for slot in stage]
            if any(standing is not _StepPosition.DONE for _, standing in standings):
                self._work_on(standings)
                return
        self._undo_then(self._replaced, "completed")

    def _all_done(self) -> bool:
        """Only undos of replaced options are left, which a deadline does not cut short."""
        return all(self._is_done(slot) for slot in self._plan.slots)

    def _is_done(self, slot: PlanStep) -> bool:
        efforts = self.progress.efforts
        return (
            slot.name in self.progress.resolved
            or efforts.get((CONDITION, slot.name), _UNTRIED).result is False
            or any(
                efforts.get((STEP, option.action.name), _UNTRIED).stage is StepStatus.DONE
                for option in slot.options
            )
        )

    def _in_doubt(self) -> bool:
        """Whether a pivot that cannot be undone may have happened."""
        return any(
            effort.doubt and (UNDO, name) not in self._plan.actions
            for name, effort in self.progress.pivots.items()
        )

    def _standing(self, slot: PlanStep) -> _StepPosition | Action:
        if self._is_done(slot):
            return _StepPosition.DONE
        if slot.condition is not None:
            stage = self._effort(slot.condition).stage
            if stage is not StepStatus.DONE:
                return _StepPosition.FAILED if stage is StepStatus.GAVE_UP else slot.condition
        for option in slot.options:
            effort = self._effort(option.action)
            if effort.stage is StepStatus.GAVE_UP:
                if effort.ran:
                    return _StepPosition.RESULT_LOST
                if slot.pivot and effort.doubt and option.undo is None:
                    return _StepPosition.IN_DOUBT
                continue
            answer = self._answer(option)
            if answer is None:
                return _StepPosition.ASKING
            if answer == "granted":
                return option.action
        return _StepPosition.FAILED

    def _answer(self, option: StepOption) -> str | None:
        if option.approval is None:
            return "granted"
        name, requests = option.action.name, self.progress.requests
        if name not in requests:
            until = None if option.timeout is None else self.now + option.timeout
            data = {"until": until, "answered": option.approval in self.progress.early}
            self.write(APPROVAL, "requested", name, approval=option.approval, **data)
        request = requests[name]
        if request.answer is None:
            if request.until is not None and request.until <= self.now:
                self.write(APPROVAL, "expired", name, approval=option.approval)
            else:
                self._wake_by(request.until)
        return request.answer

    def _work_on(self, standings: list[tuple[PlanStep, _StepPosition | Action]]) -> None:
        failed = [slot for slot, standing in standings if standing is _StepPosition.FAILED]
        if failed and not self.progress.past_pivot:
            self.write(RUN, "compensating", cause="; ".join(self._obstacles(failed).values()))
            return
        actions = [standing for _, standing in standings if isinstance(standing, Action)]
        for action in actions:
            self._attempt(action)
        if actions:
            return
        lost = [slot for slot, standing in standings if standing is _StepPosition.RESULT_LOST]
        if failed or lost:
            # Of a step that ran, only the last option that was tried is stuck.
            ran = dict([*self._obstacles([slot]).items()][-1] for slot in lost)
            self._call_for_attention(self._obstacles(failed) | ran)
        elif standings[0][1] is _StepPosition.IN_DOUBT:
            # Only the last option that was tried: the others are known to have failed.
            *_, (part, error) = self._obstacles([standings[0][0]]).items()
            self._call_for_attention({part: f"{error}; it is a pivot, and may have happened"})

    def _obstacles(self, slots: list[PlanStep]) -> dict[tuple[str, str, str], str]:
        """What has failed or was refused among the options of `slots`, with the reasons."""
        found = {}
        for slot in slots:
            for action in (slot.condition, *(option.action for option in slot.options)):
                if action is None:
                    continue
                effort, request = self._effort(action), self.progress.requests.get(action.name)
                if effort.stage is StepStatus.GAVE_UP:
                    found[action.subject, action.name, slot.name] = _failure(action, effort)
                elif (
                    action.subject == STEP and request and request.answer in ("refused", "expired")
                ):
                    by = f" by {request.by}" if request.by else ""
                    how = "expired" if request.answer == "expired" else f"was refused{by}"
                    found[APPROVAL, action.name, slot.name] = f"approval {request.approval!r} {how}"
        return found

    def _replaced(self, slot: PlanStep) -> Sequence[StepOption]:
        """The options that gave up in favour of another, and may have left something behind."""
        if len(slot.options) == 1 or slot.name in self.progress.resolved:
            return ()
        return [
            each for each in slot.options if self._effort(each.action).stage is not StepStatus.DONE
        ]

    def _undo_then(self, chosen: Callable[[PlanStep], Sequence[StepOption]], ending: str) -> None:
        """Undo every chosen option that was started. One that gives up holds up no other."""
        efforts, stuck = self.progress.efforts, {}
        for wave in self._plan.waves:
            busy = False
            for slot in wave:
                for option in reversed(chosen(slot)):
                    undo, name = option.undo, option.action.name
                    if undo is None or (STEP, name) not in efforts:
                        if reason := self._missing_undo(slot, name):
                            stuck[UNDO, name, slot.name] = reason
                        continue
                    effort = self._effort(undo)
                    if effort.stage is StepStatus.GAVE_UP:
                        stuck[UNDO, name, slot.name] = _failure(undo, effort)
                    elif effort.stage is not StepStatus.DONE:
                        self._attempt(undo)
                        busy = True
                        break
            if busy:
                return
        if self.progress.running:
            return
        if stuck:
            self._call_for_attention(stuck)
        else:
            self.write(RUN, ending)

    def _missing_undo(self, slot: PlanStep, name: str) -> str | None:
        """Why the step `name` needs an undo, although this worker has none for it."""
        efforts = self.progress.efforts
        step, undo = efforts.get((STEP, name), _UNTRIED), efforts.get((UNDO, name))
        if undo is not None and undo.stage is StepStatus.DONE:
            return None
        if undo is not None and slot.pivot and not (undo.attempts or step.undoable):
            return f"the pivot {name!r} did happen, late, and has no undo"
        # A worker with other code has begun the undo, or had one when it started the step.
        return f"{self.by} has no undo for {name!r}" if undo or step.undoable else None

    def _call_for_attention(self, stuck: dict[tuple[str, str, str], str]) -> None:
        cause = [self.progress.cause] if self.progress.cause else []
        parts = [list(part) for part in stuck]
        self.write(RUN, "needs_attention", stuck=parts, errors=[*cause, *stuck.values()])

    def _attempt(self, action: Action) -> None:
        progress, effort = self.progress, self._effort(action)
        if effort.stage is StepStatus.RUNNING:
            return
        if effort.until > self.now or not self._may_start:
            self.retries |= effort.awaited
            self._wake_by(max(effort.until, self.now))
            return
        if progress.running and self._has_place and not self._has_place(len(progress.running)):
            self._wake_by(self.now + _ASK_FOR_PLACE_EVERY)
            return
        data: dict[str, Any] = {"attempt": effort.attempts + 1}
        data["due"] = self.now + action.complete_by
        if action.subject == STEP and (UNDO, action.name) in self._plan.actions:
            data["undoable"] = True
        if action.pivot:
            data["pivot"] = True
        elif (deadline := self._deadline(action)) is not None:
            data["due"] = min(data["due"], deadline)
        self.write(action.subject, "started", action.name, **data)

    def _effort(self, action: Action, fault: BaseException | None = None) -> StepState:
        """The effort at `action`, with a failed attempt judged: it is retried, or gives up."""
        effort = self.progress.efforts.get((action.subject, action.name), _UNTRIED)
        if effort.stage is StepStatus.ENDED:
            wait, transient, awaited = self._decide(action, effort, fault)
            if wait is None:
                self.write(action.subject, "gave_up", action.name)
            else:
                data = {"until": self.now + min(wait, MAX_DURATION)}
                data |= {"transient": True} if transient else {}
                data |= {} if awaited else {"awaited": False}
                self.write(action.subject, "retrying", action.name, **data)
        return effort

    def _decide(
        self, action: Action, effort: StepState, fault: BaseException | None
    ) -> RetryDecision:
        rules = self.retry_rules(action)
        if effort.ran:
            return retries.GIVE_UP
        if effort.ending == "lost":
            return (
                RetryDecision(0) if effort.spent < rules.settings.max_attempts else retries.GIVE_UP
            )
        try:
            if fault is None:
                timeout = TimeLimitExceeded(effort.error or "", policy=action.name)
                return rules.after(timeout, effort.spent, self._clock.random)
            attempts = effort.attempts - effort.forgiven
            return rules.after_error(fault, attempts, effort.transient, self._clock)
        except BaseException as error:  # In the user's code, such as a predicate of the retry.
            log_failure(error, "the retry of %s %r could not judge it", action.subject, action.name)
            return retries.GIVE_UP

    def retry_rules(self, action: Action) -> RetryRules:
        if action.rules is retries.STEPS and self.progress.past_pivot:
            return retries.STEPS_PAST_PIVOT
        return action.rules

    def _postponement(self, effort: StepState, refusal: BaseException | None) -> int:
        if refusal is None:
            return backoff(effort.postponements, 0, self._clock.random())
        refusals = self._refusals or RefusalBackoff(self._clock)
        return refusals.wait(refusal, effort.postponements)

    def _wake_by(self, time: int | None) -> None:
        if time is not None and (self.wake_at is None or time < self.wake_at):
            self.wake_at = time


def _failure(action: Action, effort: StepState) -> str:
    subject = "step" if action.subject == STEP else f"the {action.subject} of step"
    return f"{subject} {action.name!r} failed: {effort.error}"
