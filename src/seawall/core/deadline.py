"""The deadline of the current call: the time at which its time limiter gives up.

A time limiter puts a `Deadline` in the context variable `CURRENT`. The policies inside it read the
deadline, so that a retry or a rate limiter does not start a wait that would end too late. Users
read it with `seawall.remaining()`.

Time limiters can be nested. Each deadline points to the `outer` one, and the earliest applies.
*Abandoned* work is a call that still runs after its time limiter has given up.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import TimeLimitExceeded
from seawall.core.event_loops import is_cancellation
from seawall.core.fork import call_after_fork


class Deadline:
    """The time `at` which the `limit` of the time limiter named `policy` runs out.

    A task that starts inside a time limit inherits the context, and may run longer than the block.
    So when the block exits, the deadline is deactivated as well as unset.
    """

    __slots__ = (
        "_block_is_over",
        "_work",
        "active",
        "at",
        "cancels",
        "clock",
        "limit",
        "outer",
        "policy",
        "threads",
    )

    def __init__(self, policy: str, clock: Clock, limit: int, cancels: bool = True) -> None:
        self.policy = policy
        self.clock = clock
        self.limit = limit
        self.at = clock.now() + limit
        self.active = True
        self._block_is_over = False
        self._work: list[object] = []
        # Whether work that is still queued or suspended when time runs out is cancelled.
        self.cancels = cancels
        # The futures of the threads that a task was waiting for when this deadline cancelled it.
        self.threads: Sequence[Any] = ()
        outer = CURRENT.get()
        # Skipping inactive ones keeps the chain short in tasks that start their own successors.
        while outer is not None and not outer.active:
            outer = outer.outer
        self.outer: Deadline | None = outer

    def left(self) -> int:
        """Return the nanoseconds that remain. The number is negative after the deadline."""
        return self.at - self.clock.now()

    def deactivate(self) -> None:
        """Deactivate the deadline, as soon as no abandoned work runs under it."""
        self._block_is_over = True
        if not self._work:
            self.active = False

    def keep_active_until_done(self, work: Any) -> None:
        """Stay active until the future `work` is done, so that the work starts no retry or wait."""

        def ended(_: object) -> None:
            self._work.remove(work)
            if self._block_is_over:
                self.deactivate()

        self._work.append(work)
        work.add_done_callback(ended)

    def error(self) -> TimeLimitExceeded:
        """Return the error for a call that missed this deadline."""
        return TimeLimitExceeded(
            f"time limiter {self.policy!r} timed out after {describe(self.limit)}",
            policy=self.policy,
            limit=self.limit / SECOND,
        )


CURRENT: ContextVar[Deadline | None] = ContextVar("seawall.deadline", default=None)

# A pool's worker that is forked during a limited call never leaves that call's block.
call_after_fork(lambda: CURRENT.set(None))


def earliest(innermost: Deadline | None) -> Deadline | None:
    """Return the active deadline that runs out first, of `innermost` and those around it."""
    found, each = None, innermost
    while each is not None:
        if each.active and (
            found is None
            or (each.at <= found.at if each.clock is found.clock else each.left() <= found.left())
        ):
            found = each
        each = each.outer
    return found


def current() -> Deadline | None:
    """Return the deadline that applies to the running code, if there is one."""
    innermost = CURRENT.get()
    return None if innermost is None else earliest(innermost)


def within_deadline(max_wait: int) -> int:
    """Return `max_wait`, in nanoseconds, shortened to end before the current deadline."""
    deadline = current()
    return max_wait if deadline is None else min(max_wait, max(deadline.left() - 1, 0))


def timeout_that_cancelled(error: BaseException) -> TimeLimitExceeded | None:
    """Return the caller's `TimeLimitExceeded`, if `error` is a time limiter's cancellation."""
    deadline = current()
    if deadline is None or deadline.left() > 0:
        return None
    return deadline.error() if is_cancellation(error) else None


def remaining() -> float | None:
    """Return the seconds left of the current time limit, or `None` outside one. Never negative."""
    deadline = current()
    return None if deadline is None else max(deadline.left(), 0) / SECOND
