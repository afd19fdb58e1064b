"""One call's time limit, and the cancelling of its task when the time is up."""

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
    """A deadline that is in force between `resume` and `suspend`.

    A call does each once. A stream does both for every item, so that its consumer is neither bound
    by the deadline nor cancelled.
    """

    __slots__ = ("_cancellations", "_fired", "_timer", "_token", "task")

    _token: Token[Deadline | None]
    _timer: Timer | None
    _fired: Deadline | None
    task: "Task[Any] | None"

    def resume(self, task: "Task[Any] | None") -> None:
        """Put the deadline in force, and have it cancel `task`. Raises if it has passed."""
        self.task = self._timer = self._fired = None
        binding = self if self.outer is None else earliest(self) or self
        if binding.left() <= 0:
            raise binding.error()
        self._token = CURRENT.set(self)
        if task is not None:
            self.task = task
            self._cancellations = task.cancelling()
            self._arm(binding, task)

    def suspend(self, error: BaseException | None) -> TimeLimitExceeded | None:
        """Lift the deadline. If `error` is this countdown's own cancellation, give its cause."""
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
        """Whether `error` is this limit, or one around it, running out; not one further in."""
        deadline: Deadline | None = self
        while deadline is not None and deadline.policy != error.policy:
            deadline = deadline.outer
        return deadline is not None

    def _arm(self, binding: Deadline, task: "Task[Any]") -> None:
        # An earlier limit around this one, in the same task, does its own cancelling.
        if binding is self or not (isinstance(binding, Countdown) and binding.task is task):
            self._timer = binding.clock.call_at(
                task.get_loop(), binding.at, lambda: self._fire(binding, task)
            )

    def _fire(self, binding: Deadline, task: "Task[Any]", turns: int = 0) -> None:
        if not binding.active:
            self._arm(earliest(self) or self, task)
            return
        # An event loop may run a timer a little early. What is cancelled must see no time left.
        binding.at = min(binding.at, binding.clock.now())
        if turns < cancellation.MAX_TURNS and not cancellation.prepare_to_cancel(task):
            # As the timer, so that it is called off if the call ends first.
            self._timer = task.get_loop().call_soon(self._fire, binding, task, turns + 1)
            return
        self._fired, self.threads = binding, awaited_threads(task)
        for thread in self.threads:
            abandoned.track_early(thread)
        task.cancel()
