"""Ties a task to a term."""

from contextlib import suppress
from typing import Any, cast

from seawall.election.term import RESIGNED, Term


class Canceller:
    """Cancels the running task when a term is lost, or `on_resigning` however it ends."""

    def __init__(self, term: Term, *, on_resigning: bool = False) -> None:
        import asyncio

        self._term, self._on_resigning = term, on_resigning
        self._loop = asyncio.get_running_loop()
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._cancellations = self._task.cancelling()
        self._armed, self._fired = True, False
        self._set_timer()
        self._unwatch = term._watch(self._notify)

    def disarm(self, error: BaseException | None) -> bool:
        """Whether `error` is this object's cancellation, and nobody else's."""
        import asyncio

        self._armed = False
        self._timer.cancel()
        self._unwatch()
        only_ours = self._fired and self._task.uncancel() <= self._cancellations
        return only_ours and isinstance(error, asyncio.CancelledError)

    def _set_timer(self) -> None:
        # The keeper's thread may be stuck in a call, so the loop watches the deadline too.
        clock = self._term._clock
        self._timer = clock.call_at(self._loop, clock.now() + self._term._left(), self._check)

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
