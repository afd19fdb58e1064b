"""A thread that exists only while there is something to do."""

import os
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import RLock, Thread
from weakref import WeakSet

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.fork import register_after_fork
from seawall.core.log import log

_IDLE_TIMEOUT = 5 * SECOND
# Long enough for a forked child to have renewed its locks, or to have become another program.
_AFTER_FORK = 50 * MILLISECOND


class BackgroundLoop:
    """Runs `work` after each `wake`, and again after the nanoseconds that it returns, if any.

    Kicks that come while it runs lead to one more run. A `restart_after_fork` courier also starts
    by itself in a forked child, where nothing else might kick it.
    """

    _is_woken: bool
    _running: bool
    _working: bool

    def __init__(
        self, name: str, work: Callable[[], int | None], restart_after_fork: bool = False
    ) -> None:
        self._name = f"seawall-{name}"
        self._work = work
        self.after_fork()
        register_after_fork(self)
        if restart_after_fork:
            _restarted_after_fork.add(self)

    def wake(self) -> None:
        with self._lock:
            if not self._is_woken:
                self._is_woken = True
                self._wakeups.put(None)
            self._start(None)

    def flush(self, until: int) -> None:
        """Wait, until that time at most, for the work that is due. An idle thread then ends."""
        while self._running and (self._is_woken or self._working) and SYSTEM_CLOCK.now() < until:
            SYSTEM_CLOCK.sleep(MILLISECOND)
        with self._lock:
            if self._running:
                self._wakeups.put(None)

    def _start(self, delay: int | None) -> None:
        if not self._running:
            self._running = True
            try:
                Thread(target=self._run, args=(delay,), name=self._name, daemon=True).start()
            except RuntimeError:  # The interpreter is ending, or has no thread to spare.
                self._running = False

    def _run(self, delay: int | None) -> None:
        while True:
            with suppress(Empty):
                self._wakeups.get(timeout=(_IDLE_TIMEOUT if delay is None else delay) / SECOND)
            with self._lock:
                if delay is None and not self._is_woken:
                    self._running = False
                    return
                self._working = True
                self._is_woken = False
            try:
                delay = self._work()
            except Exception:
                log.exception("the thread %s failed, and will try again", self._name)
                delay = SECOND
            self._working = delay == 0

    def after_fork(self) -> None:
        # Reentrant, because the garbage collector can return a permit on any thread at any time.
        self._lock = RLock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_woken = self._running = self._working = False


_restarted_after_fork: WeakSet[BackgroundLoop] = WeakSet()


def _resume_in_child() -> None:
    for background in list(_restarted_after_fork):
        with background._lock:
            background._start(_AFTER_FORK)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
