"""`WorkAttempt`: one call of a user's function, for a job or for a workflow's step.

Queues and workflows each have a subclass, and give its instances to the executor. This class sets
the call's deadline, and wraps the call in the tracing hooks and in the user's `around` context
manager.
"""

import os
import sys
import traceback
from abc import ABC, abstractmethod
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import iscoroutine
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from seawall.core import deadline as deadlines
from seawall.core.clock import Clock
from seawall.core.log import add_field_source
from seawall.work import hooks
from seawall.work.execution.around import Around
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.payloads import InvalidPayload


@dataclass(slots=True, eq=False, repr=False)
class WorkAttempt(ABC):
    """The base class of an attempt at a job or a step, which an `Executor` runs.

    A subclass says what to call, and is told how the call ended. The executor calls either
    `finished` or `not_started`, exactly once, on any thread. Times are nanoseconds on the worker's
    clock.
    """

    name: str
    is_async: bool
    #: The time limit, counted from the moment at which its function is called.
    limit: int | None
    #: If set, the call does not start after `start_by`, and times out at `not_after` at the latest.
    start_by: int | None = None
    not_after: int | None = None
    deadline: deadlines.Deadline | None = None
    started_at: int | None = None
    ended_at: int | None = None
    abandoned_at: int | None = None
    timed_out: bool = False
    #: What the function raised, if it was abandoned only because it left a call running.
    early_error: BaseException | None = None
    around: Around | None = None

    @property
    @abstractmethod
    def title(self) -> str:
        """Names the attempt in a log line."""

    @property
    def can_be_stopped(self) -> bool:
        """Whether it normally ends a moment after it is abandoned. A thread does not."""
        return self.is_async

    @abstractmethod
    def call(self) -> Any:
        """Call the user's function, and return its result or its coroutine."""

    @abstractmethod
    def execution(self) -> hooks.Execution:
        """Return the description of the attempt that `around` and tracing hooks get."""

    def log_fields(self) -> dict[str, object]:
        """Return the fields that identify the attempt in a log record."""
        execution = self.execution()
        source, common = execution.queue, {"function": self.name, "attempt": execution.attempt}
        if source.startswith(WORKFLOW_PREFIX):
            workflow = source.removeprefix(WORKFLOW_PREFIX)
            return {"workflow": workflow, "run": execution.id, "step": self.name, **common}
        return {"queue": source, "job": execution.id, "task": self.name, **common}

    def enter(self) -> bool:
        """Set up the attempt's context, just before the call. Return false to skip the call."""
        return True

    def leave(self) -> None:  # noqa: B027
        """Give back what `enter` has taken, because the function will not be called."""

    @abstractmethod
    def finished(self, result: Any, error: BaseException | None) -> None:
        """The function has ended. It may have been abandoned before, or have `timed_out`."""

    @abstractmethod
    def not_started(self, reason: str) -> None:
        """The function was not called, and never will be."""

    @abstractmethod
    def overdue(self) -> None:
        """The time limit has passed while the function runs. `finished` may be called first."""

    def kill(self) -> None:  # noqa: B027
        """The attempt is abandoned. End it by force, if that is possible."""

    def begin(self, clock: Clock) -> None:
        """Record the start time, and set the deadline."""
        now = clock.now()
        if self.limit is not None:
            limit = self.limit if self.not_after is None else min(self.limit, self.not_after - now)
            self.deadline = deadlines.Deadline(self.name, clock, limit)
        self.started_at = now

    def end(self, clock: Clock) -> None:
        """Record the end time, and whether the deadline had passed."""
        self.ended_at = clock.now()
        if self.deadline is not None:
            self.deadline.active = False
            self.timed_out = self.timed_out or self.ended_at >= self.deadline.at

    def run(self) -> Any:
        """Call a plain function. The caller provides a context that nothing else uses."""
        if self.deadline is not None:
            deadlines.CURRENT.set(self.deadline)
        if self.around is None and not hooks.installed:
            return self._call_checked()
        execution = self.execution()
        with hooks.around(execution):
            if self.around is None:
                return self._call_checked()
            return self.around.run(execution, self._call_checked)

    async def run_async(self) -> Any:
        """Like `run`, for a coroutine function."""
        if self.deadline is not None:
            deadlines.CURRENT.set(self.deadline)
        if self.around is None and not hooks.installed:
            return await self._await_checked()
        execution = self.execution()
        with hooks.around(execution):
            if self.around is None:
                return await self._await_checked()
            return await self.around.run_async(execution, self._await_checked)

    def _call_checked(self) -> Any:
        pid = os.getpid()
        try:
            result = self.call()
        except BaseException as error:
            _exit_if_forked(pid, error)
            raise
        _exit_if_forked(pid, None)
        return result if result is None else self._reject_unfinished(result)

    async def _await_checked(self) -> Any:
        pid = os.getpid()
        try:
            result = await self.call()
        except BaseException as error:
            _exit_if_forked(pid, error)
            raise
        _exit_if_forked(pid, None)
        return result if result is None else self._reject_unfinished(result)

    def _reject_unfinished(self, result: Any) -> Any:
        """Raise if `result` is a coroutine or a generator, whose code has not run.

        Nothing reads the result of an undo, so without this check such an undo would count as done.
        """
        if iscoroutine(result):
            result.close()
            raise InvalidPayload(
                f"{self.name!r} returned a coroutine, which has not run. "
                "Declare the function with `async def`, and await it"
            )
        if isinstance(result, (GeneratorType, AsyncGeneratorType)):
            raise InvalidPayload(
                f"{self.name!r} returned a generator, which has not run. Remove its `yield`"
            )
        return result


def _exit_if_forked(pid: int, error: BaseException | None) -> None:
    """End a child that the function has forked, as if the function were its whole program.

    It must not go on as a copy of the worker, nor close the connections of its parent.
    """
    if os.getpid() == pid:
        return
    status = 1
    try:
        code = error.code if isinstance(error, SystemExit) else error
        if code is None or isinstance(code, int):
            status = (code or 0) & 0xFF
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


#: The `AttemptState` of the attempt that the calling code runs in.
CURRENT: ContextVar[Any] = ContextVar("seawall.attempt", default=None)

add_field_source(lambda: {} if (state := CURRENT.get()) is None else state.attempt.log_fields())
