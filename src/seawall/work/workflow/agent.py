"""The agent: runs one attempt at one step, undo or condition, and says how it ended."""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from inspect import iscoroutine
from typing import Any, NamedTuple

from seawall.core.clock import Clock
from seawall.core.deadline import CURRENT, Deadline
from seawall.core.durations import MILLISECOND
from seawall.core.errors import MaxRetriesExceeded, PermanentError, Rejected
from seawall.core.shapes import name_of
from seawall.work import hooks
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.payloads import InvalidPayload, describe_error, encode
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import CONDITION, STEP, UNDO
from seawall.work.workflow.plan import Action
from seawall.work.workflow.progress import Effort

# A coroutine that takes longer than this to stop may have acted after its undo had begun.
_STOPS_WITHIN = 250 * MILLISECOND
# By name, because the errors of HTTP clients and drivers share no base class.
_NO_REPLY = re.compile("Timeout|Disconnected|RemoteProtocol")
_MOST_CAUSES = 10


class Outcome(NamedTuple):
    """How the attempt `fence` ended: `what` and `data` are those of the entry to write."""

    action: Action
    fence: int
    what: str
    data: dict[str, Any]
    #: The error, or the result that the retry policy objects to.
    fault: Any = None
    #: Whether it came after the attempt's time was up.
    overdue: bool = False


class _Execution(NamedTuple):
    id: str
    queue: str
    task: str
    attempt: int
    metadata: Mapping[str, str]


class Agent:
    """The running attempt of `effort`. `now` is the store's time, in which that is due."""

    def __init__(
        self, action: Action, effort: Effort, context: StepContext, clock: Clock, now: int
    ) -> None:
        self.action, self.context, self._clock = action, context, clock
        self._due = self._stop_at = clock.now() + effort.due - now
        self._last = effort.attempts - effort.forgiven >= action.retry.settings.max_attempts
        self._abandoned = False
        #: Whether it may have run on while the run went ahead without it.
        self.strayed = False
        self._cancel: Callable[[], object] | None = None

    def run(self) -> Outcome:
        try:
            with self._surroundings():
                result = self.action.fn(self.context)
        except BaseException as error:
            return self.failed(error)
        return self._returned(result)

    async def run_async(self) -> Outcome:
        import asyncio

        loop = asyncio.get_running_loop()
        task: Any = asyncio.current_task()
        self._cancel = partial(loop.call_soon_threadsafe, task.cancel)
        timer = self._clock.call_at(loop, self._due, self.abandon)
        try:
            if self._abandoned:
                raise asyncio.CancelledError
            with self._surroundings():
                pending: Awaitable[Any] = self.action.fn(self.context)
                result = await pending
        except BaseException as error:
            if self._abandoned and isinstance(error, asyncio.CancelledError):
                if self._clock.now() > self._stop_at + _STOPS_WITHIN:
                    self.strayed = True
                return Outcome(self.action, self.context.fence, "cancelled", {}, overdue=True)
            return self.failed(error)
        finally:
            self._cancel = None
            timer.cancel()
        return self._returned(result)

    def abandon(self) -> None:
        """Nobody waits for this attempt any more. A coroutine is cancelled; a thread runs on."""
        self._stop_at = min(self._stop_at, self._clock.now())
        repeated, self._abandoned = self._abandoned, True
        if not repeated and (cancel := self._cancel) is not None:
            cancel()

    def failed(self, error: BaseException) -> Outcome:
        summary, traceback = describe_error(error)
        if isinstance(error, Rejected):
            return self._outcome("postponed", {"error": summary}, error)
        data: dict[str, Any] = {"error": summary, "traceback": traceback}
        # A lost reply leaves open whether the call took effect; a permanent error settles it.
        if isinstance(error, PermanentError):
            data["doubt"] = False
        elif _lost_its_reply(error):
            data["doubt"] = True
        return self._outcome("failed", data, error)

    def _returned(self, result: Any) -> Outcome:
        action, settings = self.action, self.action.retry.settings
        try:
            if iscoroutine(result):
                result.close()
                raise InvalidPayload(
                    f"{name_of(action.fn)} returned a coroutine, which has not run. "
                    "Declare the function with `async def`, and await it"
                )
            if action.about == CONDITION:
                return self._outcome("succeeded", {"result": bool(result)})
            is_bad, consume = (
                settings.result_predicate,
                settings.consume_result_before_retry_attempt,
            )
            may_object = not self._last or settings.fail_after_max_attempts
            if may_object and is_bad is not None and is_bad(result):
                if consume is not None and not self._last:
                    consume(self.context.attempt, result)
                error = MaxRetriesExceeded("the retry policy rejects the result", result=result)
                return self.failed(error)
            if action.about == UNDO:
                return self._outcome("succeeded", {})
            # A copy, since the step may go on changing what it has returned.
            stored = json.loads(encode(result, f"the result of step {action.name!r}"))
            return self._outcome("succeeded", {"result": stored})
        except Exception as error:
            outcome = self.failed(error)
            outcome.data["doubt"] = True
            return outcome

    def _outcome(self, what: str, data: dict[str, Any], fault: Any = None) -> Outcome:
        overdue = self._clock.now() > self._due
        return Outcome(self.action, self.context.fence, what, data, fault, overdue)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        """Puts `complete_by` in force for `seawall.remaining` and the policies, and traces."""
        deadline = Deadline(self.action.name, self._clock, self._due - self._clock.now())
        token = CURRENT.set(deadline)
        try:
            with hooks.around(self._execution()) if hooks.installed else nullcontext():
                yield
        finally:
            deadline.active = False
            CURRENT.reset(token)

    def _execution(self) -> _Execution:
        action, context = self.action, self.context
        task = action.name if action.about == STEP else f"{action.about} {action.name}"
        metadata = dict(context._start.get("metadata", {}))
        queue = WORKFLOW_PREFIX + context.workflow
        return _Execution(context.run_id, queue, task, context.attempt, metadata)


def _lost_its_reply(error: BaseException) -> bool:
    """Whether `error`, or one that led to it, is a timeout or a dropped connection."""
    chain = [error]
    while len(chain) < _MOST_CAUSES and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    return any(
        isinstance(each, TimeoutError | ConnectionResetError)
        or _NO_REPLY.search(type(each).__name__)
        for each in chain
    )
