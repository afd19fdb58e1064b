"""The number of the running attempt of a `Retry`, which `seawall.current_attempt()` returns.

A retry creates an `AttemptNumber` for its second and later attempts. A first attempt normally
records nothing, so a call that succeeds pays nothing for this.

Nested retries are the exception. If the outer retry is in attempt 3, the first attempt of the inner
retry must record 1, or the function would see 3. The set `NEEDS_STATE` is not empty while any
number is active, which tells retries to check for that case.
"""

from contextvars import ContextVar

from seawall.core.abandoned import NEEDS_STATE, AbandonedWork
from seawall.core.fork import call_after_fork


class AttemptNumber:
    """Applies `number` to the current context, from its creation until `end`.

    It is ended and not unset, because a generator may end in another context.
    """

    __slots__ = ("is_active", "number", "outer")

    def __init__(self, number: int) -> None:
        self.number, self.is_active = number, True
        self.outer = innermost()
        NEEDS_STATE.add(self)
        _CURRENT.set(self)

    def end(self) -> None:
        """Stop applying the number."""
        self.is_active = False
        NEEDS_STATE.discard(self)

    def end_after(self, work: AbandonedWork) -> None:
        """End the number for the caller now, but keep it for `work` until that ends.

        `work` is an attempt that timed out and still runs on another thread.
        """
        if _CURRENT.get() is self:
            _CURRENT.set(self.outer)
        work.add_done_callback(lambda _: self.end())


_CURRENT: ContextVar[AttemptNumber | None] = ContextVar("seawall.attempt", default=None)

call_after_fork(lambda: _CURRENT.set(None))


def innermost() -> AttemptNumber | None:
    """Return the number that applies to the running code, if one was recorded."""
    found = _CURRENT.get()
    while found is not None and not found.is_active:
        found = found.outer
    return found


def current_attempt() -> int:
    """Return the number of the innermost `Retry`'s attempt, from 1. Outside a retry, it is 1."""
    found = innermost()
    return 1 if found is None else found.number
