"""One attempt at a job: calling the function, and deciding what becomes of the job."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from seawall.core import deadline
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import LONGEST, MILLISECOND, SECOND, nanos
from seawall.core.errors import MaxRetriesExceeded, Rejected
from seawall.policies.retry.rules import is_retryable, wait_after
from seawall.policies.retry.settings import RetrySettings
from seawall.work import hooks
from seawall.work.jobs.claims import Claim, Settlement
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import InvalidPayload, decode, describe_error, encode
from seawall.work.queues.context import CURRENT_JOB, JobContext
from seawall.work.queues.settings import is_manual

if TYPE_CHECKING:
    import asyncio

    from seawall.work.queues.task import Task

_DEFAULT_RETRY = RetrySettings(
    max_attempts=5,
    enable_exponential_backoff=True,
    exponential_backoff_multiplier=2.0,
    enable_randomized_wait=True,
)
_UNTRACED = nullcontext()


class Attempt:
    """Calls `ended(attempt, settlement, error)` once, when the function has ended."""

    __slots__ = (
        "_coroutine",
        "_ended",
        "_loop",
        "claim",
        "context",
        "deadline",
        "elapsed",
        "retry",
        "started_at",
        "task",
    )

    def __init__(
        self,
        task: "Task[Any, Any, Any]",
        claim: Claim,
        ended: Callable[["Attempt", Settlement, BaseException | None], None],
    ) -> None:
        self.task = task
        self.claim = claim
        self.context = JobContext(task.queue.name, claim)
        retry, limit = task.settings.retry, task.settings.complete_by
        self.retry = _DEFAULT_RETRY if retry is None else retry.settings
        self.deadline = (
            None if limit is None else deadline.Deadline(task.name, SYSTEM_CLOCK, nanos(limit))
        )
        self.started_at = SYSTEM_CLOCK.now()
        self.elapsed = 0
        self._ended = ended
        self._loop: asyncio.AbstractEventLoop | None = None
        self._coroutine: asyncio.Task[None] | None = None

    def run(self) -> None:
        """Run a plain function on this thread, in a context that no other job has touched."""
        Context().run(self._call)

    def start_on(self, loop: "asyncio.AbstractEventLoop") -> None:
        self._loop = loop
        loop.call_soon_threadsafe(self._create_task, loop, context=Context())

    def stop(self) -> None:
        """Tell the function to stop, and cancel it if it is a coroutine."""
        if not self.context._stopped:
            self.context._stopped = True
            if self._loop is not None:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._cancel)

    def handed_back(self, wait: int = 0) -> Settlement:
        state = JobState.DELAYED if wait else JobState.READY
        return Settlement(self.claim.id, self.claim.fence, state, wait=wait, refund=1, front=1)

    def failed(self, error: BaseException) -> Settlement:
        """The settlement of an attempt that ended in `error`."""
        try:
            if isinstance(error, Rejected):
                asked = SECOND if error.retry_after is None else error.retry_after * SECOND
                # The jitter keeps jobs that were refused together from coming back together.
                wait = max(10 * MILLISECOND, asked) * (1 + SYSTEM_CLOCK.random() / 10)
                return self._settlement(error, round(min(wait, LONGEST)))._replace(refund=1)
            again = not isinstance(error, Exception) or is_retryable(self.retry, error)
            return self._settlement(error, self._next_wait(error) if again else None)
        except Exception as fault:  # In the user's code, such as a predicate of the retry.
            return self._settlement(fault, None)

    def _call(self) -> None:
        if not self._enter():
            return
        try:
            args, kwargs = decode(self.claim.payload or "")
            with hooks.around(self.context) if hooks.installed else _UNTRACED:
                result = self.task.fn(*args, **kwargs)
        except BaseException as error:
            self._end(self.failed(error), error)
        else:
            self._returned(result)

    async def _await(self) -> None:
        if not self._enter():
            return
        try:
            args, kwargs = decode(self.claim.payload or "")
            with hooks.around(self.context) if hooks.installed else _UNTRACED:
                result = await self.task.fn(*args, **kwargs)
        except BaseException as error:
            self._end(self.failed(error), error)
        else:
            self._returned(result)

    def _create_task(self, loop: "asyncio.AbstractEventLoop") -> None:
        self._coroutine = loop.create_task(self._await(), name=f"seawall-job-{self.claim.id}")

    def _cancel(self) -> None:
        # One that has not begun would never report back. It finds that it is stopped by itself.
        task = self._coroutine
        if task and inspect.getcoroutinestate(task.get_coro()) == inspect.CORO_SUSPENDED:  # type: ignore[arg-type]
            task.cancel()

    def _enter(self) -> bool:
        # After a pause of the process, another worker may have the job by now.
        if not self.context.active:
            self._end(self.handed_back(), None)
            return False
        CURRENT_JOB.set(self.context)
        if self.deadline is not None:
            deadline.CURRENT.set(self.deadline)
        return True

    def _returned(self, result: Any) -> None:
        claim, retry = self.claim, self.retry
        try:
            if inspect.iscoroutine(result):
                result.close()
                raise InvalidPayload(f"{self.task._title} returned a coroutine; make it async def")
            if retry.result_predicate is not None and retry.result_predicate(result):
                wait = self._next_wait(result)
                if wait is not None and retry.consume_result_before_retry_attempt is not None:
                    retry.consume_result_before_retry_attempt(claim.attempt, result)
                if wait is not None or retry.fail_after_max_attempts:
                    bad = MaxRetriesExceeded(
                        "the result matched the retry's result_predicate", attempts=claim.attempt
                    )
                    self._end(self._settlement(bad, wait), bad)
                    return
            text = None if result is None else encode(result, "the task ran, but its result")
        except Exception as error:
            # The work is done, so it must not be done again.
            self._end(self._settlement(error, None), error)
        else:
            self._end(Settlement(claim.id, claim.fence, JobState.SUCCEEDED, text), None)

    def _next_wait(self, outcome: Any) -> int | None:
        if self.claim.attempt >= self.retry.max_attempts:
            return None
        retry = self.task.settings.retry
        clock = SYSTEM_CLOCK if retry is None else retry.clock
        wait = wait_after(self.retry, self.claim.attempt, outcome, clock.random)
        if wait and is_manual(clock):
            clock.sleep(wait)
            return 0
        return wait

    def _settlement(self, error: BaseException, wait: int | None) -> Settlement:
        state = JobState.DEAD if wait is None else JobState.DELAYED
        summary, trace = describe_error(error)
        wait = min(wait or 0, LONGEST)
        return Settlement(self.claim.id, self.claim.fence, state, None, summary, trace, wait)

    def _end(self, settlement: Settlement, error: BaseException | None) -> None:
        self.elapsed = SYSTEM_CLOCK.now() - self.started_at
        self._coroutine = None
        if self.deadline is not None:
            self.deadline.active = False
        self._ended(self, settlement, error)
