"""A loop for background work, whose thread exists only while there is work to do.

Code that renews leases, polls a store or watches a file gives its periodic function to a
`BackgroundLoop`. The loop handles waking, stopping, errors, forks and gevent, so that its users do
not have to.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import RLock, Thread, current_thread
from weakref import WeakSet

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.fork import call_after_fork, register_after_fork
from seawall.core.gevent_patch import ThreadOwner, after_fork_completes
from seawall.core.log import log_failure
from seawall.core.threads.start import start_thread

_IDLE_TIMEOUT = 5 * SECOND
# Long enough for a forked child to have reset its locks, or to have called `exec`.
_DELAY_AFTER_FORK = 50 * MILLISECOND


class BackgroundLoop(ThreadOwner):
    """Calls `work` on a thread named `seawall-{name}`, one call at a time.

    `work` returns the nanoseconds until its next call, or `None` to wait for `wake`. If it raises,
    the error is logged and `work` is called again after a second. Times are on the system's clock.

    A forked child has no thread until the next `wake`. With `restart_after_fork`, the loop starts
    there by itself, unless it was stopped.
    """

    _is_woken: bool
    _is_running: bool
    _is_working: bool
    _thread: Thread | None
    _wakeups: "SimpleQueue[None]"

    def __init__(
        self, name: str, work: Callable[[], int | None], restart_after_fork: bool = False
    ) -> None:
        self._name = f"seawall-{name}"
        self._work = work
        self._is_stopped = False
        self.after_fork()
        register_after_fork(self)
        if restart_after_fork:
            _restarted_after_fork.add(self)

    def start(self, delay: int) -> None:
        """Call `work` after `delay`, unless the thread is running. Raises like `start_thread`."""
        with self._lock:
            self._start(delay)

    def wake(self) -> None:
        """Call `work` soon. Any number of wakes during a call lead to one more call.

        This never raises. If no thread can be started, the next wake tries again.
        """
        with self._lock:
            if not self._is_woken:
                self._is_woken = True
                self._wakeups.put(None)
            if not self._is_running:
                with suppress(RuntimeError):
                    self._start(None)

    def flush(self, until: int) -> None:
        """Wait for the calls that are due, up to the time `until`. An idle thread then ends."""
        while (
            self._is_running and (self._is_woken or self._is_working) and SYSTEM_CLOCK.now() < until
        ):
            SYSTEM_CLOCK.sleep(MILLISECOND)
        with self._lock:
            if self._is_running:
                self._wakeups.put(None)

    def stop(self, timeout: int = 0) -> None:
        """End the loop for good, and wait up to `timeout` for a call that is in progress.

        `work` itself may call this, and then does not wait.
        """
        with self._lock:
            self._is_stopped, thread = True, self._thread
            self._wakeups.put(None)
        if thread is not None and thread is not current_thread():
            thread.join(timeout / SECOND)

    def _start(self, delay: int | None) -> None:
        """Start the thread, unless it runs or the loop was stopped. The caller holds the lock."""
        if self._is_running or self._is_stopped:
            return
        # Set first, because starting a thread can run the garbage collector, which can call `wake`.
        self._is_running = True
        # A new queue, because gevent may have patched its class since the last thread ended.
        self._wakeups = SimpleQueue()
        if self._is_woken:
            self._wakeups.put(None)
        try:
            self._thread = start_thread(self._name, self._run, self._wakeups, delay)
        except RuntimeError:
            self._is_running = False
            raise

    def _run(self, wakeups: "SimpleQueue[None]", delay: int | None) -> None:
        """The thread's body: wait, call `work`, and repeat until stopped or idle."""
        while True:
            _wait(wakeups, _IDLE_TIMEOUT if delay is None else delay)
            with self._lock:
                if wakeups is not self._wakeups:  # A fork or a patch by gevent has replaced it.
                    return
                if self._is_stopped or (delay is None and not self._is_woken):
                    self._is_running = False
                    return
                self._is_working = True
                self._is_woken = False
            try:
                delay = self._work()
            except Exception as error:
                log_failure(error, "the thread %s failed, and will try again", self._name)
                delay = SECOND
            self._is_working = delay == 0

    def after_fork(self) -> None:
        # Reentrant, because the garbage collector can release a permit on any thread at any time.
        self._lock = RLock()
        self._wakeups = SimpleQueue()
        self._is_woken = self._is_running = self._is_working = False
        self._thread = None

    def end_native_threads(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._is_running or (thread := self._thread) is None:
                return None
            self._wakeups.put(None)
            self._wakeups = SimpleQueue()
        thread.join(_IDLE_TIMEOUT / SECOND)
        self._is_running = False
        return self.wake


def _wait(wakeups: "SimpleQueue[None]", timeout: int) -> None:
    """Take an item, or return after `timeout`. Only one thread may wait on the queue."""
    # CPython 3.11's `get` waits for ever if its timeout ends while it takes the queue's free lock.
    # A `get_nowait` that finds nothing has taken that lock.
    try:
        wakeups.get_nowait()
    except Empty:
        with suppress(Empty):
            wakeups.get(timeout=timeout / SECOND)


_restarted_after_fork: WeakSet[BackgroundLoop] = WeakSet()


def _restart_loops() -> None:
    for loop in list(_restarted_after_fork):
        with suppress(RuntimeError):
            loop.start(_DELAY_AFTER_FORK)


call_after_fork(partial(after_fork_completes, _restart_loops))
