"""`BoundedThreadPool`: a queue of functions, and a limited number of threads that run them.

Coroutines use one for blocking calls to a store, and a worker uses one for its jobs. `cache.py` is
the other pool. `threads/__init__.py` explains why there are two.
"""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Lock

from seawall.core.fork import register_after_fork
from seawall.core.gevent_patch import ThreadOwner
from seawall.core.threads.start import start_thread

_IDLE_SECONDS = 30


class BoundedThreadPool(ThreadOwner):
    """Runs functions in order on up to `max_threads` threads, which end when they are idle.

    A function waits only if `max_threads` threads are busy. The threads share one queue, so one
    thread can run a whole batch of short functions. The threads of `cache.py` are not used here,
    because there each function wakes its own thread.
    """

    def __init__(self, name: str = "seawall-store", max_threads: int = 8) -> None:
        self._name, self._max_threads = name, max_threads
        #: When a call to the store last succeeded on these threads. `stores/calls.py` sets it.
        self.succeeded_at = 0
        self.after_fork()
        register_after_fork(self)

    def submit(self, work: Callable[[], None]) -> None:
        """Run `work`, which must not raise, on one of the threads.

        Raises `RuntimeError` if a new thread is needed and cannot be started.
        """
        with self._lock:
            if self._unfinished >= self._threads and self._threads < self._max_threads:
                start_thread(self._name, self._run, self._queue)
                self._threads += 1
            self._unfinished += 1
            self._queue.put(work)

    def stop_idle_threads(self) -> None:
        """End each thread as soon as it is idle. Later work starts new threads."""
        with self._lock:
            for _ in range(self._threads):
                self._queue.put(_end_if_idle)

    def _run(self, queue: "SimpleQueue[Callable[[], None]]") -> None:
        """One thread's body: run the queued functions, and end when idle for long."""
        # The queue is replaced at a fork, which a greenlet survives, and when gevent patches.
        while True:
            try:
                queue.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if queue is not self._queue:
                    return
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return
            else:
                if queue is self._queue:
                    with self._lock:
                        self._unfinished -= 1

    def after_fork(self) -> None:
        self._lock = Lock()
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = self._unfinished = 0

    def end_native_threads(self) -> None:
        self.after_fork()


def _end_if_idle() -> None:
    """Makes the thread act as if its wait for work had timed out."""
    raise Empty
