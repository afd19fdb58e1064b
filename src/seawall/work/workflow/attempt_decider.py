"""`AttemptDecision`: starts the attempts of a run's steps, records how they end, and retries them.

It is the base class of `Decision` (`decider.py`), which knows the order of the steps. It only adds
entries to a draft of the journal, and does no I/O. Times are nanoseconds on the database's clock.
"""

from collections.abc import Callable

from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, MILLISECOND
from seawall.core.errors import TimeLimitExceeded
from seawall.core.log import log_failure
from seawall.work.execution import MAX_AWAITED_LATER, later_wait, retries
from seawall.work.execution.rejections import RejectionBackoff, backoff
from seawall.work.execution.retries import RetryDecision, RetryRules
from seawall.work.payloads import StoredValueMismatch
from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.entries import STEP, UNDO, EntryData
from seawall.work.workflow.plan import Action, Plan
from seawall.work.workflow.state import JournalDraft, RunState
from seawall.work.workflow.step_state import StepState, StepStatus

#: The state of an action that has had no attempt. Nothing may change it.
NOT_STARTED = StepState()
#: An attempt may run this much longer than its entry says. The supervisor waits longer than this.
SLACK = 500 * MILLISECOND
# How soon a run asks again for a slot for one of its parallel steps.
_SLOT_RETRY_INTERVAL = 50 * MILLISECOND
# How often a step waits for a worker whose types fit a stored value. That takes about an hour.
_MAX_MISMATCHES = 25


class AttemptDecision(JournalDraft):
    """The entries about single attempts that the worker `by` writes at the time `now`."""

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
        event, data = outcome.event, outcome.data
        if step_state.postponements >= _MAX_MISMATCHES and isinstance(
            outcome.error, StoredValueMismatch
        ):
            event, data = "failed", {"error": data["error"], "doubt": True, "ran": True}
        elif event == "postponed":
            data, wait = data.copy(), self._postponement(step_state, outcome.error)
            data["until"] = self.now + wait
            if "later" in data:
                data["awaited"] = wait <= MAX_AWAITED_LATER
        self.write(action.subject, event, action.name, **data)
        self._step_state(action, outcome.error)
        return True

    def set_due(self, action: Action, fence: int, due: int) -> None:
        """Note that the attempt `fence` has started, and that its time limit ends at `due`."""
        if (step_state := self._running(action, fence)) is None:
            return
        if (cutoff := self.cutoff(action)) is not None:
            due = min(due, cutoff)
        if due > max(step_state.due + SLACK, self.now):
            self.write(action.subject, "extended", action.name, due=due)
        else:
            self._due_times[fence] = due

    def await_start(self, action: Action, fence: int) -> None:
        """Note that the attempt `fence` has not started yet, so that it does not time out now."""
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

    def _running(self, action: Action, fence: int) -> StepState | None:
        step_state = self.state.running.get((action.subject, action.name))
        return step_state if step_state is not None and step_state.fence == fence else None

    def _deadline(self, action: Action) -> int | None:
        """The run's deadline, if it applies to `action`."""
        state = self.state
        if state.deadline is None or action.pivot or action.subject == UNDO:
            return None
        return None if state.past_pivot else state.deadline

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
        data: EntryData = {"attempt": step_state.attempts + 1, "due": self.now + action.complete_by}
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
        step_state = self.state.step_states.get((action.subject, action.name), NOT_STARTED)
        if step_state.status is StepStatus.ENDED:
            wait, transient, awaited = self._decide_retry(action, step_state, error)
            if wait is None:
                self.write(action.subject, "gave_up", action.name)
            else:
                data: EntryData = {"until": self.now + min(wait, MAX_DURATION)}
                if transient:
                    data["transient"] = True
                if not awaited:
                    data["awaited"] = False
                self.write(action.subject, "retrying", action.name, **data)
        return step_state

    def _decide_retry(
        self, action: Action, step_state: StepState, error: BaseException | None
    ) -> RetryDecision:
        """Decide whether to retry an attempt that failed. `error` is `None` if it raised none."""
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
        if action.rules is retries.STEPS and self.state.moves_only_forward:
            return retries.STEPS_PAST_PIVOT
        return action.rules

    def _postponement(self, step_state: StepState, rejection: BaseException | None) -> int:
        """Return the wait before an attempt that did not count, as after `Later` or a rejection."""
        if rejection is None:
            return backoff(step_state.postponements, 0, self._clock.random())
        if (wait := later_wait(rejection, self.now)) is not None:
            return wait
        rejections = self._rejections or RejectionBackoff(self._clock)
        return rejections.wait(rejection, step_state.postponements)

    def _wake_by(self, time: int | None) -> None:
        """Make sure that the run gets another decision no later than `time`."""
        if time is not None and (self.wake_at is None or time < self.wake_at):
            self.wake_at = time
