"""The deadline of the current call, which time limiters set and every wait respects."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import TimeLimitExceeded


class Deadline:
    """The time `at` which the `limit` of the policy named `policy` runs out.

    A task that is started inside a time limit inherits the context and may outlive the block, so a
    deadline is switched off when its block exits instead of only being unset.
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
        # Skipping lapsed ones keeps the chain short in tasks that start their own successors.
        while outer is not None and not outer.active:
            outer = outer.outer
        self.outer: Deadline | None = outer

    def left(self) -> int:
        return self.at - self.clock.now()

    def deactivate(self) -> None:
        """Switch the deadline off, as soon as no abandoned work runs under it."""
        self._block_is_over = True
        if not self._work:
            self.active = False

    def keep_active_until_done(self, work: Any) -> None:
        """Stay in force until the future `work` is done, so that it starts no retry or wait."""

        def ended(_: object) -> None:
            self._work.remove(work)
            if self._block_is_over:
                self.deactivate()

        self._work.append(work)
        work.add_done_callback(ended)

    def error(self) -> TimeLimitExceeded:
        return TimeLimitExceeded(
            f"time limiter {self.policy!r} timed out after {describe(self.limit)}",
            policy=self.policy,
            limit=self.limit / SECOND,
        )


CURRENT: ContextVar[Deadline | None] = ContextVar("seawall.deadline", default=None)

if hasattr(os, "register_at_fork"):
    # A pool's worker that is forked during a limited call never leaves that call's block.
    os.register_at_fork(after_in_child=lambda: CURRENT.set(None))


def earliest(innermost: Deadline | None) -> Deadline | None:
    """Of a deadline and those around it, the active one that runs out first."""
    found = None
    while innermost is not None:
        if innermost.active and (found is None or innermost.left() <= found.left()):
            found = innermost
        innermost = innermost.outer
    return found


def current() -> Deadline | None:
    """The deadline that binds the running code."""
    return earliest(CURRENT.get())


def within_deadline(max_wait: int) -> int:
    """Shorten a wait, in nanoseconds, so that it ends before the current deadline."""
    deadline = current()
    return max_wait if deadline is None else min(max_wait, max(deadline.left() - 1, 0))


def timeout_that_cancelled(error: BaseException) -> TimeLimitExceeded | None:
    """If `error` is a time limiter cancelling the task, the error that the caller will get."""
    deadline = current()
    if deadline is None or deadline.left() > 0:
        return None

    import asyncio

    return deadline.error() if isinstance(error, asyncio.CancelledError) else None


def remaining() -> float | None:
    """The seconds left of the current time limit, or `None` outside one. Never negative."""
    deadline = current()
    return None if deadline is None else max(deadline.left(), 0) / SECOND
