"""The time limit of one call under Trio.

A `Countdown` is the deadline of one call of a `TimeLimiter`. Under asyncio it cancels the task when
time is up. Trio cancels scopes and not tasks, so `TimeLimiterBase` uses this subclass there.
"""

import sys
from typing import Any

from seawall.core.deadline import Deadline, earliest
from seawall.core.errors import TimeLimitExceeded
from seawall.core.event_loops import async_library, in_trio, running_loop
from seawall.policies.timelimiter.countdown import Countdown

#: Stands for the current task under Trio.
TRIO_TASK: Any = object()


def current_task() -> Any:
    """Return the task that a countdown must cancel: asyncio's, or `TRIO_TASK`."""
    try:
        if (task := sys.modules["asyncio"].current_task()) is not None:
            return task
    except (KeyError, RuntimeError):
        pass
    return TRIO_TASK if in_trio() else async_library().current_task()


class TrioCountdown(Countdown):
    """Holds a cancel scope open between `resume` and `suspend`."""

    __slots__ = ("_scope",)

    def resume(self, task: Any) -> None:
        super().resume(None)
        self._scope = async_library().CancelScope().__enter__()
        self._set_timer(running_loop())

    def suspend(self, error: BaseException | None) -> TimeLimitExceeded | None:
        fired = self._fired
        super().suspend(error)
        # Only the scope can tell its own cancellation from that of a scope further out.
        is_ours = self._scope.__exit__(None if error is None else type(error), error, None)
        return fired.error() if is_ours and fired is not None else None

    def _set_timer(self, loop: Any) -> None:
        effective = earliest(self) or self
        self._timer = effective.clock.call_at(
            loop, effective.at, lambda: self._expire(effective, loop)
        )

    def _expire(self, effective: Deadline, loop: Any) -> None:
        if not effective.active:
            self._set_timer(loop)
            return
        # The cancelled code must see no time left, even if the timer ran a little early.
        effective.at = min(effective.at, effective.clock.now())
        self._fired = effective
        self._scope.cancel()
