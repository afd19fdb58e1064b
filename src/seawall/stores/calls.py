"""Runs a store's synchronous operations for coroutines, on threads that seawall owns.

The loop's default executor is never used: the application may have filled it.
"""

from collections.abc import Callable
from threading import Lock, local
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.log import log
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Park, Signal, Steps, block, wait


class _ThreadState(local):
    #: The nanoseconds that this thread's operation waited in line while no other succeeded.
    #: Engines take them off their timeouts, so a silent store costs each caller one timeout,
    #: while a long line that is moving fails nobody.
    waited = 0


this_thread = _ThreadState()


class StoreCall:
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
        threads: BoundedThreadPool,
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
