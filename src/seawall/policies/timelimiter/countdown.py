"""The deadline of one time-limited call, which cancels the call's task when it passes.

`TimeLimiter` creates one `Countdown` for each call. Time limiters can be nested, so the *effective*
deadline is the earliest of this one and those around it. Cancelling a task does not stop the
threads that it waits for, so those are reported as abandoned work (`core/abandoned.py`).
"""

import sys
from contextvars import Token
from typing import TYPE_CHECKING, Any

from seawall.core import abandoned, cancellation
from seawall.core.clock import Timer
from seawall.core.deadline import CURRENT, Deadline, earliest
from seawall.core.errors import TimeLimitExceeded
from seawall.policies.timelimiter.executors import awaited_threads

if TYPE_CHECKING:
    from asyncio import Task


class Countdown(Deadline):
    """A deadline that applies between `resume` and `suspend`.

    A call uses each method once. A stream uses both for every item, so that the deadline neither
    limits nor cancels the stream's consumer.
    """

    __slots__ = ("_cancellations", "_fired", "_timer", "_token", "task")

    _token: Token[Deadline | None]
    _timer: Timer | None
    _fired: Deadline | None
    task: "Task[Any] | None"

    def resume(self, task: "Task[Any] | None") -> None:
        """Apply the deadline, and cancel `task` when it passes. Raises if it already has."""
        self.task = self._timer = self._fired = None
        effective = self if self.outer is None else earliest(self) or self
        if effective.at <= effective.clock.now():
            raise effective.error()
        self._token = CURRENT.set(self)
        if task is not None:
            self.task = task
            self._cancellations = task.cancelling()
            self._arm(effective, task)

    def suspend(self, error: BaseException | None) -> TimeLimitExceeded | None:
        """Stop applying the deadline. If it caused `error`, a cancellation, return the timeout."""
        task, self.task = self.task, None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        # A coroutine that the garbage collector closes is no longer in its own context.
        if not isinstance(error, GeneratorExit) or CURRENT.get() is self:
            CURRENT.reset(self._token)
        if self._fired is None or task is None:
            return None
        fired, self._fired = self._fired, None
        threads, self.threads = self.threads, ()
        for thread in threads:
            abandoned.abandon(thread)
        only_ours = task.uncancel() <= self._cancellations
        cancelled = isinstance(error, sys.modules["asyncio"].CancelledError)
        return fired.error() if only_ours and cancelled else None

    def owns(self, error: TimeLimitExceeded) -> bool:
        """Whether `error` comes from this deadline or an outer one, and not from an inner one."""
        deadline: Deadline | None = self
        while deadline is not None and deadline.policy != error.policy:
            deadline = deadline.outer
        return deadline is not None

    def _arm(self, effective: Deadline, task: "Task[Any]") -> None:
        """Set a timer that cancels `task` at the `effective` deadline."""
        # An outer countdown that ends earlier cancels the same task by itself.
        if effective is self or not (isinstance(effective, Countdown) and effective.task is task):
            self._timer = effective.clock.call_at(
                task.get_loop(), effective.at, lambda: self._fire(effective, task)
            )

    def _fire(self, effective: Deadline, task: "Task[Any]", turns: int = 0) -> None:
        """Cancel `task`, or try again on the loop's next iteration if that is not safe yet."""
        if not effective.active:
            self._arm(earliest(self) or self, task)
            return
        # An event loop may run a timer a little early. The cancelled code must see no time left.
        effective.at = min(effective.at, effective.clock.now())
        if turns < cancellation.MAX_ITERATIONS and not cancellation.prepare_to_cancel(task):
            # Stored as the timer, so that `suspend` cancels it if the call ends first.
            self._timer = task.get_loop().call_soon(self._fire, effective, task, turns + 1)
            return
        self._fired, self.threads = effective, awaited_threads(task)
        for thread in self.threads:
            abandoned.track_early(thread)
        task.cancel()
