"""Runs a store's synchronous operations for coroutines, on threads that seawall owns.

The loop's default executor is never used: the application may have filled it.
"""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Lock, Thread, local
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.forking import renew_after_fork
from seawall.core.log import log
from seawall.core.waiting import Park, Signal, Steps, block, wait

_IDLE_SECONDS = 30


class _ThreadState(local):
    #: The nanoseconds that this thread's operation waited in line while no other succeeded.
    #: Engines take them off their timeouts, so a silent store costs each caller one timeout,
    #: while a long line that is moving fails nobody.
    waited = 0


this_thread = _ThreadState()


class Threads:
    """Daemon threads that start when needed and end when idle."""

    def __init__(self, name: str = "seawall-store", most: int = 8) -> None:
        self._name, self._most = name, most
        #: When a `Call` on these threads last succeeded.
        self.succeeded_at = 0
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
        "_submitted_at",
        "_threads",
        "_timeout",
        "_unless",
    )

    def __init__(
        self,
        threads: Threads,
        operation: Callable[[], Any],
        timeout: int | None,
        late: Callable[[int], Exception],
        abandoned: Callable[[Any], object] | None,
        unless: Signal | None = None,
    ) -> None:
        self._threads = threads
        self._operation = operation
        self._timeout = timeout
        self._late = late
        self._abandoned = abandoned
        self._unless = unless

    def block(self) -> Any:
        return self._operation() if self._unless is None else block(self._on_a_thread())

    async def wait(self) -> Any:
        return await wait(self._on_a_thread())

    def _on_a_thread(self) -> Steps[Any]:
        self._lock, self._done, self._left = Lock(), Signal(), False
        self._error: BaseException | None = None
        started_at = self._submitted_at = SYSTEM_CLOCK.now()
        deadline = None if self._timeout is None else started_at + self._timeout
        self._threads.submit(self._run)
        try:
            while not (yield Park(SYSTEM_CLOCK, self._done, self._next_look(deadline))):
                now = SYSTEM_CLOCK.now()
                if self._unless is None or (deadline is not None and now >= deadline):
                    raise self._late(self._timeout or 0)
                if self._unless.is_set:
                    raise self._late(now - started_at)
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

    def _next_look(self, deadline: int | None) -> int | None:
        if self._unless is None:
            return deadline
        soon = SYSTEM_CLOCK.now() + SECOND
        return min(soon, deadline or soon)

    def _run(self) -> None:
        if self._left:
            return
        threads = self._threads
        this_thread.waited = SYSTEM_CLOCK.now() - max(self._submitted_at, threads.succeeded_at)
        try:
            self._result = self._operation()
            threads.succeeded_at = SYSTEM_CLOCK.now()
        except BaseException as error:
            self._error = error
        this_thread.waited = 0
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
