"""Pauses the garbage collector while a `Registry` first loads its configuration files.

This only makes the start of an application faster. `registry.py` uses `collector_paused`.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core.fork import register_after_fork


class _GcPause:
    """One pause. It turns the collector on again only if it was on before, also after a fork."""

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
    """Pause the garbage collector during a registry's first load.

    Almost every object that a load creates is still in use at its end. The collector would scan
    them repeatedly and free nothing, so a large file would take longer per instance than a small
    one. A reload must not use this: calls run at the same time, and their garbage must be freed.
    """
    pause = _GcPause()
    try:
        if pause.is_on:
            gc.disable()
        yield
    finally:
        pause.end()
