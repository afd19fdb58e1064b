"""Runs and tracks the calls that async jobs and steps make on threads, as with `asyncio.to_thread`.

The worker's `EventLoop` installs both classes. Such a call goes on after its coroutine is
cancelled, so the worker must know about it to tell when the attempt has really ended.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

from seawall.core.orm import cleanup
from seawall.core.threads.pool import BoundedThreadPool
from seawall.work.execution.attempt import CURRENT

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

#: The same limit that asyncio sets for a whole loop.
MAX_THREADS_PER_ATTEMPT = min(32, (os.cpu_count() or 1) + 4)
# In effect no limit: each attempt has the limit above, and the worker limits its attempts.
_MAX_THREADS = 1_000_000


@dataclass(slots=True)
class _Calls:
    """One attempt's calls: how many threads run them, and those that have not started."""

    threads: int = 0
    waiting: deque[tuple[futures.Future[Any], Callable[[], Any]]] = field(default_factory=deque)


class DefaultExecutor(futures.ThreadPoolExecutor):
    """The default executor of a worker's own loop. It cleans up connections after each call.

    Each attempt has a limit of its own, so calls that hang or wait hold up no other attempt. The
    threads are daemons, like those of jobs that are not async, so they do not delay the exit.
    asyncio demands the base class, whose threads are not used.
    """

    def __init__(self) -> None:
        super().__init__()
        self._daemons = BoundedThreadPool("seawall-loop-call", _MAX_THREADS)
        self._lock = Lock()
        self._by_attempt: dict[object, _Calls] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future, state = futures.Future[Any](), CURRENT.get()
        with self._lock:
            calls = self._by_attempt.get(state) or _Calls()
            if calls.threads < MAX_THREADS_PER_ATTEMPT:
                self._daemons.submit(partial(self._serve, state, calls))
                calls.threads += 1
            calls.waiting.append((future, partial(fn, *args, **kwargs)))
            self._by_attempt[state] = calls
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._daemons.stop_idle_threads()

    def _serve(self, state: object, calls: _Calls) -> None:
        """Run the waiting calls of one attempt on this thread, until there are none."""
        while True:
            with self._lock:
                if not calls.waiting:
                    calls.threads -= 1
                    if not calls.threads:
                        del self._by_attempt[state]
                    return
                future, call = calls.waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    result = cleanup.run(call)
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)


class CallTracker:
    """Replaces a loop's `run_in_executor`, which `asyncio.to_thread` uses too.

    Cancelling a coroutine does not stop the call that it awaits, so the attempt keeps track of it.
    Calls from outside an attempt pass through unchanged.
    """

    def __init__(self, loop: "AbstractEventLoop") -> None:
        self._loop = loop
        self.previous: Callable[..., Future[Any]] = loop.run_in_executor

    def __call__(
        self, executor: futures.Executor | None, func: Callable[..., Any], *args: Any
    ) -> "Future[Any]":
        import asyncio

        if (state := CURRENT.get()) is None:
            return self.previous(executor, func, *args)
        if executor is not None:
            call = executor.submit(func, *args)
            awaited = asyncio.wrap_future(call, loop=self._loop)
        else:
            # A loop hides its default executor and that executor's futures, so track our own.
            call = futures.Future()
            awaited = self.previous(None, _run_as, call, partial(func, *args))
            awaited.add_done_callback(lambda _: call.cancel())
        if state.thread_calls is None:
            state.thread_calls = set()
        state.thread_calls.add(call)
        call.add_done_callback(state.thread_calls.discard)
        return awaited


def _run_as(call: futures.Future[None], function: Callable[[], Any]) -> Any:
    """Call `function` unless `call` is cancelled. The future `call` is running meanwhile."""
    if not call.set_running_or_notify_cancel():
        return None
    try:
        return function()
    finally:
        call.set_result(None)
