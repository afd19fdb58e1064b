"""Cancels a leader's asyncio task when the process stops being the leader.

`async with election.lead()` and a campaign's async `on_elected` use it, so that the leader's work
stops before another process takes over. A *term* is one period of leadership. It ends when the
leader resigns, or is *lost* when its lease in the database is not renewed in time.
"""

from contextlib import suppress
from typing import Any, cast

from seawall.election.term import RESIGNED, Term


class Canceller:
    """Cancels the task that created it when `term` is lost, at most once and until `disarm`.

    With `on_resigning`, it also cancels the task when the leader resigns.
    """

    def __init__(self, term: Term, *, on_resigning: bool = False) -> None:
        import asyncio

        self._term, self._on_resigning = term, on_resigning
        self._loop = asyncio.get_running_loop()
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._cancellations = self._task.cancelling()
        self._armed, self._fired = True, False
        self._set_timer()
        self._unsubscribe = term._on_end(self._notify)

    def disarm(self, error: BaseException | None) -> bool:
        """Stop watching the term. Returns whether only this object caused the `error`."""
        import asyncio

        self._armed = False
        self._timer.cancel()
        self._unsubscribe()
        only_ours = self._fired and self._task.uncancel() <= self._cancellations
        return only_ours and isinstance(error, asyncio.CancelledError)

    def _set_timer(self) -> None:
        # The renewer's thread may be stuck in a store call, so the loop watches the deadline too.
        clock = self._term._clock
        self._timer = clock.call_at(
            self._loop, clock.now() + self._term._remaining_ns(), self._check
        )

    def _notify(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._check)

    def _check(self) -> None:
        if not self._armed or self._fired:
            return
        if self._term.active:
            self._set_timer()
        elif self._on_resigning or self._term.ended_because != RESIGNED:
            self._fired = True
            self._task.cancel()
