"""`Agent`: makes one attempt at a workflow's step or undo, and reports how it ended.

The worker's `RunAgents` creates one for each attempt. `WorkAttempt` documents the methods that the
worker calls. An attempt is *postponed* if it must run again without counting as a failure, as when
a circuit breaker rejects its call.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from seawall.core import abandoned, classify
from seawall.core.durations import MILLISECOND
from seawall.core.effects import EffectWatch
from seawall.work.execution import WorkAttempt
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.failure_log import log_mismatch
from seawall.work.execution.later import is_later
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.payloads import StoredValueMismatch, describe_error
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import CONDITION, DELAY, ITEMS, STEP, UNDO, EntryData, EntryEvent
from seawall.work.workflow.plan import Action
from seawall.work.workflow.step_functions import delay_of
from seawall.work.workflow.step_state import StepState

# A coroutine that takes longer than this to stop may have acted after its undo had begun.
_STOPS_WITHIN = 250 * MILLISECOND

#: The `event` of a coroutine that stopped when it was abandoned. It normally needs no entry.
CANCELLED: EntryEvent = "cancelled"


class StepOutcome(NamedTuple):
    """How the attempt `fence` ended. `event` and `data` are those of the journal entry to write."""

    action: Action
    fence: int
    event: EntryEvent
    data: EntryData
    #: The error, if the function raised one or the retry policy objects to its result.
    error: BaseException | None = None
    #: Whether it came after the attempt's time was up.
    overdue: bool = False
    #: False if the function was never called.
    started: bool = True


class _StepExecution(NamedTuple):
    id: str
    queue: str
    task: str
    attempt: int
    metadata: Mapping[str, str]


class Agent(WorkAttempt):
    """One attempt at an `Action`, which the worker's executor runs. It does not use the store.

    It calls `report(agent, None)` if its time limit passes, and `report(agent, outcome)` exactly
    once when it ends. A step can leave a call running, as its own time limiter does. If the step
    has an undo, `on_leftover(agent)` is called when such calls have ended.
    """

    __slots__ = (
        "_effects",
        "_mismatch",
        "_on_leftover",
        "_report",
        "_spent",
        "action",
        "context",
        "may_overlap",
    )

    def __init__(
        self,
        action: Action,
        step_state: StepState,
        context: StepContext,
        report: Callable[["Agent", StepOutcome | None], object],
        on_leftover: Callable[["Agent"], object] | None = None,
    ) -> None:
        super().__init__(action.name, action.is_async, action.complete_by)
        self.action, self.context, self._report = action, context, report
        self._spent = step_state.spent
        self._mismatch: StoredValueMismatch | None = None
        self._on_leftover = on_leftover if step_state.undoable else None
        self._effects = EffectWatch() if action.pivot else None
        #: Whether it may still have been running when the run continued without it.
        self.may_overlap = False

    @property
    def title(self) -> str:
        context = self.context
        item = "" if context.index is None else f", item {context.index}"
        kind = "list of" if self.action.subject == ITEMS else self.action.subject
        subject = f"{kind} {self.name!r}{item}"
        return f"workflow {context.workflow!r}, run {context.run_id!r}: {subject}"

    def execution(self) -> _StepExecution:
        action, context = self.action, self.context
        task = action.name if action.subject == STEP else f"{action.subject} {action.name}"
        metadata = dict(context._start.get("metadata", {}))
        queue = WORKFLOW_PREFIX + context.workflow
        return _StepExecution(context.run_id, queue, task, context.attempt, metadata)

    def enter(self) -> bool:
        try:
            self.context._load_typed_values()
        except StoredValueMismatch as error:
            self._mismatch = error
        except Exception:  # The step meets the same error if it reads the value, and reports it.
            pass
        return self._mismatch is None

    def run(self) -> Any:
        try:
            result = super().run()
        except BaseException as error:
            self._watch_leftovers(error)
            raise
        self._watch_leftovers(None)
        return result

    async def run_async(self) -> Any:
        try:
            result = await super().run_async()
        except BaseException as error:
            self._watch_leftovers(error)
            raise
        self._watch_leftovers(None)
        return result

    def _watch_leftovers(self, error: BaseException | None) -> None:
        """Find the calls that the function has left running, and report when they end."""
        if (on_leftover := self._on_leftover) is None or (attempt := CURRENT.get()) is None:
            return
        if not (attempt.thread_calls or abandoned.RUNNING):
            return
        if not (calls := [each for each in attempt.leftover_calls(error) if not each.done()]):
            return
        if error is not None and self.abandoned_at is not None:
            # The executor holds the outcome back until these calls end, and it is then a late one.
            self.may_overlap = True
            return
        for each in calls:
            each.add_done_callback(lambda _: on_leftover(self))

    def call(self) -> Any:
        if self._effects is None:
            return self.action.fn(self.context)
        if self.is_async:
            return self._call_watched(self._effects)
        with self._effects:
            return self.action.fn(self.context)

    async def _call_watched(self, effects: EffectWatch) -> Any:
        """Await a pivot's function, while `effects` records whether any of its calls succeeded."""
        with effects:
            return await self.action.fn(self.context)

    def finished(self, result: Any, error: BaseException | None) -> None:
        self._report(self, self.returned(result) if error is None else self.failed(error))

    def not_started(self, reason: str) -> None:
        outcome = self._outcome("postponed", {"error": reason})
        if (error := self._mismatch) is not None:
            # During a deploy, another worker's types may fit the stored value.
            log_mismatch(self, error)
            outcome = self._outcome("postponed", {"error": str(error), "awaited": False}, error)
        self._report(self, outcome._replace(started=False))

    def overdue(self) -> None:
        self._report(self, None)

    def failed(self, error: BaseException) -> StepOutcome:
        """Return the outcome of a function that raised `error`."""
        if self._was_cancelled(error):
            return self._outcome(CANCELLED, {})._replace(overdue=True)
        if is_later(error):
            # A step that asks to come back has usually started something.
            return self._outcome("postponed", {"later": True, "doubt": True}, error)
        summary, traceback = describe_error(error)
        has_acted = self._effects is not None and self._effects.succeeded
        doubt = has_acted or classify.may_have_taken_effect(error)
        data: EntryData
        # A step can meet a mismatch too, in the result of a job or a run that it reads.
        if classify.is_rejection(error) or isinstance(error, StoredValueMismatch):
            data = {"error": summary, "doubt": True} if doubt else {"error": summary}
            return self._outcome("postponed", data, error)
        # If this attempt had no effect, an earlier one may have. A `PermanentError` means that none
        # had.
        stored_doubt = True if doubt else False if classify.is_permanent(error) else None
        data = {"error": summary, "traceback": traceback, "doubt": stored_doubt}
        return self._outcome("failed", data, error)

    def returned(self, result: Any) -> StepOutcome:
        """Return the outcome of a function that returned `result`."""
        action = self.action
        try:
            if action.subject == CONDITION:
                return self._outcome("succeeded", {"result": bool(result)})
            if action.subject == DELAY:
                return self._outcome("succeeded", {"result": delay_of(result)})
            if action.subject == ITEMS:
                return self._outcome("succeeded", {"result": result})
            if bad := action.rules.check_result(result, self.context.attempt, self._spent):
                return self.failed(bad)
            if action.subject == UNDO:
                return self._outcome("succeeded", {})
            # A copy, since the step may go on changing what it has returned.
            stored = action.result.dump(result, "the step ran, but its result")
            return self._outcome("succeeded", {"result": stored})
        except BaseException as error:
            summary, traceback = describe_error(error)
            data: EntryData = {"error": summary, "traceback": traceback, "doubt": True}
            if action.subject == STEP:
                data["ran"] = True
            return self._outcome("failed", data, error)

    def _was_cancelled(self, error: BaseException) -> bool:
        """Whether `error` is the cancellation of a coroutine that was abandoned."""
        if self.abandoned_at is None or not self.is_async:
            return False

        import asyncio

        if not isinstance(error, asyncio.CancelledError):
            return False
        stop_at = self.abandoned_at
        if self.deadline is not None:
            stop_at = min(stop_at, self.deadline.at)
        if (self.ended_at or 0) > stop_at + _STOPS_WITHIN:
            self.may_overlap = True
        return True

    def _outcome(
        self, event: EntryEvent, data: EntryData, error: BaseException | None = None
    ) -> StepOutcome:
        return StepOutcome(self.action, self.context.fence, event, data, error, self.timed_out)
