"""`Completion`: the `done` and `add_done_callback` half of a future, with no lock.

It is the base class of seawall's own future-like objects: the result of a call on another thread,
a Trio task, and a call that still runs after a timeout. A `concurrent.futures.Future` would cost
ten times as much.
"""

from collections.abc import Callable
from typing import Any


class Completion:
    """Work that ends once. A subclass calls `mark_done` when that happens."""

    __slots__ = ("_callbacks", "_is_done")

    def __init__(self) -> None:
        self._callbacks: list[Callable[[Any], object]] = []
        self._is_done = False

    def done(self) -> bool:
        """Return whether the work has ended."""
        return self._is_done

    def add_done_callback(self, fn: Callable[[Any], object], /) -> None:
        """Call `fn(self)` on the thread that ends the work, or at once if it has ended."""
        self._callbacks.append(fn)
        if self._is_done:
            self.mark_done()

    def mark_done(self) -> None:
        """Record that the work has ended, and run the callbacks that have not run yet."""
        self._is_done = True
        # Two threads may be here at once. Whichever pops a callback runs it.
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback(self)
