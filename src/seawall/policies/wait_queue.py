"""The queue in which callers wait for a permit. The bulkheads and the rate limiter use it.

Threads and asyncio tasks wait in the same queue, in order of arrival. The queue has no lock: its
owner calls every method under the lock that also protects the permits.

A task whose event loop has closed can never wake. The queue drops such a waiter and goes on to the
next, so that no permit is lost and nobody is stuck behind it.

A *ticket* is any object by which the owner tells a waiter that it has a permit. A waiter sleeps
with `Park` (`core/waits.py`) until it gets one, or until its timeout.
"""

from collections import OrderedDict
from typing import Any, TypeVar

from seawall.core.waits import Signal


class Waiter(Signal):
    """One caller in a `WaitQueue`. It waits with `Park`, and then calls `WaitQueue.leave`."""

    __slots__ = ("ticket",)

    def __init__(self) -> None:
        super().__init__()
        #: What `WaitQueue.grant` gave to this waiter, or `None`.
        self.ticket: Any = None

    def reset(self) -> None:
        """Clear the signal, so that the waiter can wait again."""
        super().__init__()


W = TypeVar("W", bound=Waiter)


class WaitQueue(OrderedDict[W, None]):
    """Waiters in order of arrival. Joining and leaving take constant time."""

    __slots__ = ()

    def join(self, waiter: W) -> None:
        """Add `waiter` at the end."""
        self[waiter] = None

    def leave(self, waiter: W) -> Any:
        """Remove `waiter`, if it is still here, and return its ticket or `None`.

        A grant can arrive just after the wait has timed out or was cancelled. The caller must then
        use the ticket or release it.
        """
        self.pop(waiter, None)
        return waiter.ticket

    def first(self) -> W | None:
        """Return the waiter at the front, or `None` if the queue is empty."""
        return next(iter(self), None)

    def grant(self, ticket: Any) -> bool:
        """Give `ticket` to the first waiter, wake it and remove it.

        Returns false if nobody could take the ticket, which then still belongs to the caller.
        A ticket of `None` rejects the waiter.
        """
        while (waiter := self.first()) is not None:
            self.leave(waiter)
            waiter.ticket = ticket
            if waiter.set():
                return True
            waiter.ticket = None
        return False

    def wake_first(self) -> W | None:
        """Wake the first waiter and return it. It stays in the queue until it leaves."""
        while (waiter := self.first()) is not None and not waiter.set():
            self.leave(waiter)
        return waiter
