"""Starts daemon threads that have a name.

The rest of seawall starts its threads through these functions. So no thread keeps the process from
exiting, and each is easy to find in a thread dump.
"""

from collections.abc import Callable
from threading import Thread, Timer, current_thread
from typing import TypeVarTuple

Args = TypeVarTuple("Args")


def start_thread(name: str, target: Callable[[*Args], object], *args: *Args) -> Thread:
    """Run `target(*args)` on a new daemon thread, and return the thread.

    `name` begins with `seawall-`, so that a thread dump shows whose thread it is. Raises
    `RuntimeError` if the process has no thread to spare, or the interpreter is exiting.
    """
    thread = Thread(target=_run, args=(target, args), name=name, daemon=True)
    thread.start()
    return thread


def _run(target: Callable[..., object], args: tuple[object, ...]) -> None:
    try:
        target(*args)
    finally:
        # Under gevent a thread survives a fork, but `threading` forgets it and would raise
        # `KeyError` when it ends. This registers it again.
        current_thread()


def start_timer(name: str, seconds: float, target: Callable[[], object]) -> Timer:
    """Like `start_thread`, but `target` runs after `seconds`, unless the timer is cancelled."""
    timer = Timer(seconds, target)
    timer.name, timer.daemon = name, True
    timer.start()
    return timer
