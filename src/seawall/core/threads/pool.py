"""A bounded pool of daemon threads."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Lock, Thread

from seawall.core.fork import register_after_fork

_IDLE_SECONDS = 30


class BoundedThreadPool:
    """Daemon threads that start when needed and end when idle."""

    def __init__(self, name: str = "seawall-store", most: int = 8) -> None:
        self._name, self._most = name, most
        #: When a store call on these threads last succeeded.
        self.succeeded_at = 0
        self.after_fork()
        register_after_fork(self)

    def submit(self, work: Callable[[], None]) -> None:
        """Have `work`, which must not raise, run soon."""
        with self._lock:
            if self._unfinished >= self._count and self._count < self._most:
                Thread(target=self._serve, name=self._name, daemon=True).start()
                self._count += 1
            self._unfinished += 1
            self._line.put(work)

    def stop_idle_threads(self) -> None:
        """End the threads, each as soon as it is idle. More work starts new ones."""
        with self._lock:
            for _ in range(self._count):
                self._line.put(_give_up)

    def _serve(self) -> None:
        while True:
            try:
                self._line.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if self._unfinished < self._count:
                        self._count -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1

    def after_fork(self) -> None:
        self._lock = Lock()
        self._line: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._count = self._unfinished = 0


def _give_up() -> None:
    raise Empty
