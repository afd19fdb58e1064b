"""Gives a forked child working copies of objects that hold locks, permits or threads.

Only the forking thread survives a fork, so whatever another thread held at that moment would stay
held for ever.
"""

import os
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before any other thread exists. It must not block or raise."""


_living: WeakValueDictionary[int, ForkAware] = WeakValueDictionary()


def register_after_fork(instance: ForkAware) -> None:
    """Call `instance.after_fork()` in every child forked while the instance lives."""
    _living[id(instance)] = instance


def _renew_all() -> None:
    for instance in list(_living.values()):
        # An object whose constructor failed, or was running on another thread, lacks attributes.
        # Nobody can use it, and it must not keep the others from being renewed.
        with suppress(AttributeError):
            instance.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
