"""Runs a store's synchronous operations for coroutines, on threads that seawall owns.

The loop's default executor is never used: the application may have filled it.

A store's operations are written once, with blocking calls. `Store.call` wraps one in a `StoreCall`,
which has two ways to run: `block()` for a thread and `await wait()` for a coroutine. That pair of
methods is the `Wait` protocol of `core/waits.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock, local
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.log import log
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Park, Signal, Steps, block, wait


class _ThreadState(local):
    """What the engines need to know about the operation that runs on this thread."""

    #: The nanoseconds that this thread's operation was queued while no other operation succeeded.
    #: Engines subtract them from their timeouts. So each caller waits for one timeout if the store
    #: does not answer, but nobody times out in a long queue that is moving.
    waited = 0


this_thread = _ThreadState()


@dataclass(slots=True, eq=False, repr=False)
class StoreCall:
    """One operation on a store. `Store.call` explains the arguments.

    If the caller gives up and the operation then succeeds, the result goes to `abandoned`, which
    can release what was acquired. Exactly one of the two gets the result.
    """

    _threads: BoundedThreadPool
    _operation: Callable[[], Any]
    _timeout: int | None
    _timeout_error: Callable[[int], Exception]
    _abandoned: Callable[[Any], object] | None
    _unless: Signal | None = None
    # These are set only if the operation runs on the pool.
    _lock: Lock = field(init=False)
    _done: Signal = field(init=False)
    _submitted_at: int = field(init=False)
    _caller_gave_up: bool = field(init=False)
    _result: Any = field(init=False)
    _error: BaseException | None = field(init=False)

    def block(self) -> Any:
        return self._operation() if self._unless is None else block(self._run_on_pool())

    async def wait(self) -> Any:
        return await wait(self._run_on_pool())

    def _run_on_pool(self) -> Steps[Any]:
        """The caller's side: queue the operation, and wait for its outcome or the timeout."""
        self._lock, self._done, self._caller_gave_up = Lock(), Signal(), False
        self._error = None
        started_at = self._submitted_at = SYSTEM_CLOCK.now()
        deadline = None if self._timeout is None else started_at + self._timeout
        self._threads.submit(self._run)
        try:
            while not (yield Park(SYSTEM_CLOCK, self._done, self._next_check(deadline))):
                now = SYSTEM_CLOCK.now()
                if self._unless is None or (deadline is not None and now >= deadline):
                    raise self._timeout_error(self._timeout or 0)
                if self._unless.is_set:
                    raise self._timeout_error(now - started_at)
        except BaseException:
            with self._lock:
                self._caller_gave_up = True
                finished = self._done.is_set
            if finished:
                self._threads.submit(self._undo)
            raise
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None
        return self._result

    def _next_check(self, deadline: int | None) -> int | None:
        if self._unless is None:
            return deadline
        soon = SYSTEM_CLOCK.now() + SECOND
        return min(soon, deadline or soon)

    def _run(self) -> None:
        """The pool's side: run the operation, and give the outcome to the caller or to `_undo`."""
        if self._caller_gave_up:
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
            delivered = not self._caller_gave_up and self._done.set()
            if not delivered:
                self._done.is_set = False
        if not delivered:
            self._undo()

    def _undo(self) -> None:
        if self._error is None and self._abandoned is not None:
            try:
                self._abandoned(self._result)
            except Exception as error:
                log.warning("could not undo an abandoned store call: %s", type(error).__name__)
