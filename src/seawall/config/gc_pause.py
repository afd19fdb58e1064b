"""Keeps the garbage collector from slowing a large load."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core.fork import register_after_fork


class _GcPause:
    def __init__(self) -> None:
        self.is_on = gc.isenabled()
        register_after_fork(self)

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            gc.enable()

    # The thread that would have ended the pause does not exist in a child.
    after_fork = end


@contextmanager
def collector_paused() -> Iterator[None]:
    """For the first load only: a reload runs beside calls, whose garbage must not wait for it.

    Almost all that a load makes is still in use at its end. The collector would walk it again and
    again and free nothing, which makes each instance of a large file dearer than one of a small.
    """
    pause = _GcPause()
    try:
        if pause.is_on:
            gc.disable()
        yield
    finally:
        pause.end()
