"""Runs a store's synchronous operations for coroutines, on threads that seawall owns.

The loop's default executor is never used: the application may have filled it.
"""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.forking import renew_after_fork
from seawall.core.log import log
from seawall.core.waiting import Park, Signal

_IDLE_SECONDS = 30


class Threads:
    """Daemon threads that start when needed and end when idle."""

    def __init__(self, name: str = "seawall-store", most: int = 8) -> None:
        self._name, self._most = name, most
        self._after_fork()
        renew_after_fork(self)

    def submit(self, work: Callable[[], None]) -> None:
        """Have `work`, which must not raise, run soon."""
        with self._lock:
            if self._unfinished >= self._count and self._count < self._most:
                Thread(target=self._serve, name=self._name, daemon=True).start()
                self._count += 1
            self._unfinished += 1
            self._line.put(work)

    def retire(self) -> None:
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

    def _after_fork(self) -> None:
        self._lock = Lock()
        self._line: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._count = self._unfinished = 0


def _give_up() -> None:
    raise Empty


class Call:
    """One operation, as a `Wait`. See `Store.call`."""

    __slots__ = (
        "_abandoned",
        "_done",
        "_error",
        "_late",
        "_left",
        "_lock",
        "_operation",
        "_result",
        "_threads",
        "_timeout",
    )

    def __init__(
        self,
        threads: Threads,
        operation: Callable[[], Any],
        timeout: int | None,
        late: Callable[[int], Exception],
        abandoned: Callable[[Any], object] | None,
    ) -> None:
        self._threads = threads
        self._operation = operation
        self._timeout = timeout
        self._late = late
        self._abandoned = abandoned

    def block(self) -> Any:
        return self._operation()

    async def wait(self) -> Any:
        self._lock, self._done, self._left = Lock(), Signal(), False
        self._error: BaseException | None = None
        until = None if self._timeout is None else SYSTEM_CLOCK.now() + self._timeout
        self._threads.submit(self._run)
        try:
            if not await Park(SYSTEM_CLOCK, self._done, until).wait():
                raise self._late(self._timeout or 0)
        except BaseException:
            with self._lock:
                self._left = True
                finished = self._done.is_set
            if finished:
                self._threads.submit(self._give_back)
            raise
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None
        return self._result

    def _run(self) -> None:
        if self._left:
            return
        try:
            self._result = self._operation()
        except BaseException as error:
            self._error = error
        with self._lock:
            delivered = not self._left and self._done.set()
            if not delivered:
                self._done.is_set = False
        if not delivered:
            self._give_back()

    def _give_back(self) -> None:
        if self._error is None and self._abandoned is not None:
            try:
                self._abandoned(self._result)
            except Exception as error:
                log.warning("could not undo an abandoned store call: %s", type(error).__name__)
