"""`EventLoop`: the asyncio loop on which a worker runs the jobs and steps that are coroutines.

The worker's `Executor` owns it. It is the application's loop if the worker was started on one.
Otherwise it is a new loop on its own thread.

asyncio lets a `SystemExit` in any task end the whole loop. Some libraries call `sys.exit`. If that
happens in a task that a job has started, only that job's attempt may fail.
"""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any

from seawall.core.clock import Clock
from seawall.core.log import log_failure
from seawall.core.threads.start import start_thread
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.thread_calls import CallTracker, DefaultExecutor

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task


class EventLoop:
    """The caller's loop, or else one that starts on a thread of its own at first use."""

    def __init__(self, callers_loop: "AbstractEventLoop | None", clock: Clock) -> None:
        self._loop, self._clock = callers_loop, clock
        self._lock = Lock()
        self._thread: Thread | None = None
        self._factory: _TaskFactory | None = None
        self._tracker: CallTracker | None = None
        self._closed = False
        self._pinged_at: int | None = None

    def call_soon(self, callback: Callable[..., object], *args: Any) -> None:
        """Run `callback` on the loop, in an empty context. Any thread may call this."""
        (self._loop or self._start()).call_soon_threadsafe(callback, *args, context=Context())

    def create_task(self, coroutine: Coroutine[Any, Any, None], name: str) -> "Task[None]":
        """Create an attempt's task. Call this on the loop."""
        loop: Any = self._loop
        if self._thread is None and self._factory is None:
            self._factory = _TaskFactory(loop.get_task_factory())
            loop.set_task_factory(self._factory)
        if self._tracker is None:
            self._tracker = loop.run_in_executor = CallTracker(loop)
        task: Task[None] = loop.create_task(coroutine, name=f"seawall-job-{name}")
        return task

    def blocked_for(self) -> int:
        """Return for how many nanoseconds the loop has not run a test callback.

        If the last callback has run, schedule a new one and return 0.
        """
        now, pinged_at = self._clock.now(), self._pinged_at
        if pinged_at is not None:
            return now - pinged_at
        if self._loop is not None:
            self._pinged_at = now
            with suppress(RuntimeError):  # The loop has closed.
                self.call_soon(setattr, self, "_pinged_at", None)
        return 0

    def close(self) -> None:
        """Stop the worker's own loop, or restore the caller's loop to its earlier state."""
        with self._lock:
            self._closed = True
        if self._loop is None:
            return
        with suppress(RuntimeError):  # The loop has closed.
            self.call_soon(self._restore if self._thread is None else self._loop.stop)
        if self._thread is not None:
            self._thread.join(1)  # A coroutine may be blocking it for ever.

    def _restore(self) -> None:
        loop: Any = self._loop
        if self._factory is not None and loop.get_task_factory() is self._factory:
            loop.set_task_factory(self._factory.previous)
        if self._tracker is not None and loop.run_in_executor is self._tracker:
            loop.run_in_executor = self._tracker.previous

    def _start(self) -> "AbstractEventLoop":
        """Start the worker's own loop on a thread, unless it runs already. Returns the loop."""
        import asyncio

        with self._lock:
            if self._closed:
                raise RuntimeError("the worker has ended")
            if self._loop is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(DefaultExecutor())
                try:
                    thread = start_thread("seawall-loop", self._run, loop)
                except RuntimeError:
                    loop.close()
                    raise
                self._thread, self._loop = thread, loop
            return self._loop

    def _run(self, loop: "AbstractEventLoop") -> None:
        import asyncio

        # The runner only cleans up: it cancels what is left, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: loop):
            asyncio.set_event_loop(loop)
            while not self._closed:  # A job may stop the loop, too.
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    # A task that raised this has it as its outcome, for whoever awaits it.
                    log_failure(error, "a job's task or callback tried to end the event loop")


class _TaskFactory:
    """For a loop that is not the worker's: turns `SystemExit` in attempts' tasks into an error."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, loop: "AbstractEventLoop", coroutine: Any, **options: Any) -> "Future[Any]":
        import asyncio

        create = partial(self.previous, loop) if self.previous else partial(asyncio.Task, loop=loop)
        task: Future[Any]
        if CURRENT.get() is None or not asyncio.iscoroutine(coroutine):
            task = create(coroutine, **options)
        else:
            task = create(_without_exit(coroutine), **options)
            # A task that is cancelled before its first step never awaits the coroutine.
            task.add_done_callback(lambda _: coroutine.close())
        return task


async def _without_exit(coroutine: Any) -> Any:
    try:
        return await coroutine
    except SystemExit as error:
        raise RuntimeError(f"a task raised SystemExit({error.code!r})") from error
