"""Hooks that reset locks, permits and threads in a forked child.

Only the thread that calls `fork` exists in the child. A lock or permit that another thread held at
that moment would never be released.

Servers such as gunicorn and Celery fork after the application is imported. So each object that has
a lock or a thread calls `register_after_fork(self)`, and resets itself in its `after_fork` method.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary


class ForkAware(Protocol):
    """An object that has state to reset in a forked child."""

    def after_fork(self) -> None:
        """Runs in the child, before any other thread exists. It must not block or raise."""


_instances: WeakValueDictionary[int, ForkAware] = WeakValueDictionary()


def register_after_fork(instance: ForkAware) -> None:
    """Call `instance.after_fork()` in every child that is forked while the instance exists."""
    _instances[id(instance)] = instance


def fork_aware_instances() -> list[ForkAware]:
    """Return the registered instances that still exist."""
    return list(_instances.values())


def call_after_fork(function: Callable[[], object]) -> Callable[[], object]:
    """Call `function` in every forked child, after the `after_fork` methods. Also a decorator.

    It is for a module's own state, because the registration cannot be undone.
    """
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(after_in_child=function)
    return function


@call_after_fork
def _reset_instances() -> None:
    for instance in fork_aware_instances():
        # An object lacks attributes if its constructor failed, or was running on another thread.
        # Nobody can use that object, and the others must still be reset.
        with suppress(AttributeError):
            instance.after_fork()
