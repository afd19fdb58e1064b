"""`Worker`, which runs the jobs of queues and the steps of workflows.

Users create one in code, or start one with `seawall worker`. This class checks the arguments,
handles signals, and offers the ways to run: blocking, in the background, or on an event loop. Each
start creates a `WorkerRun`, which does the work.

After `stop`, running jobs get a *grace period* to finish. Jobs that need longer go back to their
queue.
"""

import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Self

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.event_loops import require_asyncio
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.settings import Duration, Instance
from seawall.core.threads.start import start_thread
from seawall.core.waits import Park, Signal
from seawall.work.execution import Around, AroundFunction, Executor
from seawall.work.source import Source
from seawall.work.worker_run import WorkerRun, WorkerSettings

if TYPE_CHECKING:
    from asyncio import Task


class Worker:
    """Runs the jobs of queues and workflows, up to `concurrency` at a time.

    Plain functions run on threads, and coroutine functions on one event loop. `with Worker(...):`
    runs the worker in the background until the block ends. `clock` times the attempts and the grace
    period. The store's clock decides when a job is due and when a lease expires.

    `around` returns a context manager, plain or async, which is entered around each attempt at a
    job, a step or an undo. If it needs an argument, it gets the attempt's `Execution`.
    """

    def __init__(
        self,
        *sources: Source,
        concurrency: int = 8,
        grace: DurationLike = 25.0,
        max_jobs: int | None = None,
        around: AroundFunction | None = None,
        release: str | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        if not sources:
            raise ConfigError("a worker needs at least one queue or workflow")
        for source in sources:
            if not isinstance(source, Source):
                raise ConfigError(f"a worker takes queues and workflows, not {source!r:.80}")
        self.sources = tuple(dict.fromkeys(sources))
        if release is None:
            release = os.environ.get("SEAWALL_RELEASE", "").strip() or None
        self.settings = WorkerSettings.build(
            "worker",
            {"concurrency": concurrency, "grace": grace, "max_jobs": max_jobs, "release": release},
        )
        self.clock: Clock = Instance(Clock).check("clock", clock)
        self._around = None if around is None else Around(around)
        self._run: WorkerRun | None = None
        # Reentrant, because a signal handler may call `stop`.
        self._starting = threading.RLock()
        self._has_begun = self._stopped_early = False

    @property
    def running(self) -> bool:
        """Whether the worker has started and not yet ended."""
        return self._run is not None

    @property
    def executor(self) -> Executor | None:
        """The executor of the current run, or `None` if the worker is not running."""
        run = self._run
        return None if run is None else run.executor

    def run(self) -> None:
        """Work until `stop` is called or, on the main thread, until SIGTERM or SIGINT."""
        self._run_to_end(self._begin())

    def run_until_idle(self, timeout: DurationLike | None = None) -> None:
        """Work until none of its jobs is ready, running anywhere, or retried within a minute.

        After `timeout`, it hands back what it holds and raises `TimeoutError`.
        """
        limit = None if timeout is None else nanos(Duration().check("timeout", timeout))
        self._run_to_end(self._begin(), until_idle=True, limit=limit)

    async def run_async(self) -> None:
        """Like `run`, with coroutine functions on the caller's loop. Cancelling it is `stop`."""
        import asyncio

        require_asyncio("a worker")
        ended = Signal()
        join = self._run_in_background(self._begin(asyncio.current_task()), ended.set)
        try:
            await Park(SYSTEM_CLOCK, ended).wait()
        finally:
            if not ended.is_set:
                self.stop()
                await Park(SYSTEM_CLOCK, ended).wait()
        join()

    def stop(self) -> None:
        """Stop claiming jobs, and end when the running jobs finish or the grace period is over.

        This returns at once. A second call ends the grace period. If the worker's first run has not
        begun yet, for example on a thread that was only just started, that run ends at once.
        """
        with self._starting:
            run, self._stopped_early = self._run, not self._has_begun
        if run is not None:
            run.stop()

    def __enter__(self) -> Self:
        self._join = self._run_in_background(self._begin(), lambda: None)
        return self

    def __exit__(self, *_: object) -> None:
        run = self._run
        if run is not None and not run.stopping:
            self.stop()
        self._join()

    async def __aenter__(self) -> Self:
        import asyncio

        ended = Signal()
        # A task of its own, so that a timeout inside the block does not look like the end.
        waiter = require_asyncio("a worker").create_task(asyncio.Event().wait())
        try:
            self._join = self._run_in_background(self._begin(waiter), ended.set)
        except BaseException:
            waiter.cancel()
            raise
        self._waiter, self._ended = waiter, ended
        return self

    async def __aexit__(self, *_: object) -> None:
        run = self._run
        if run is not None and not run.stopping:
            self.stop()
        await Park(SYSTEM_CLOCK, self._ended).wait()
        self._waiter.cancel()
        self._join()

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Work for as long as an ASGI application runs: `FastAPI(lifespan=worker.lifespan)`."""
        async with self:
            yield

    def _begin(self, caller: "Task[Any] | None" = None) -> WorkerRun:
        """Create the `WorkerRun`. If `caller` is a task, coroutines run on its loop."""
        with self._starting:
            if self._run is not None:
                raise SeawallError("this worker is running already")
            run = self._run = WorkerRun(self.settings, self.clock, caller, self._around)
            if self._stopped_early:
                run.stop()
            self._has_begun, self._stopped_early = True, False
        try:
            run.attach(self.sources)
        except BaseException:
            run.executor.close()
            self._run = None
            raise
        return run

    def _run_to_end(
        self, run: WorkerRun, until_idle: bool = False, limit: int | None = None
    ) -> None:
        try:
            with _stopping_on_signals(run):
                run.work(until_idle, limit)
        finally:
            self._run = None

    def _run_in_background(self, run: WorkerRun, ended: Callable[[], object]) -> Callable[[], None]:
        """Returns the function that waits for the end, and raises what the worker raised."""
        errors: list[BaseException] = []

        def work() -> None:
            try:
                self._run_to_end(run)
            except BaseException as error:
                log.error("a worker ended with %s", type(error).__name__)
                errors.append(error)
            ended()

        def join() -> None:
            thread.join()
            if errors:
                raise errors.pop()

        try:
            thread = start_thread("seawall-worker", work)
        except RuntimeError:
            # A run that is stopped first starts nothing, and only cleans up.
            run.stop()
            self._run_to_end(run)
            raise
        return join


class _SavedHandlers(dict[int, Any]):
    """The signal handlers that a worker has replaced."""

    def restore(self) -> None:
        while self:
            signal.signal(*self.popitem())

    # When a job forks, a signal must still be able to end the child.
    after_fork = restore


@contextmanager
def _stopping_on_signals(run: WorkerRun) -> Iterator[None]:
    """On the main thread, make SIGTERM and SIGINT stop `run` within a block."""
    saved = _SavedHandlers()
    register_after_fork(saved)

    def handle(number: int, _: object) -> None:
        # SIGTERM often comes twice: from the platform, and from a parent that passes it on.
        if number == signal.SIGINT or not run.stopping:
            run.stop()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                saved[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        saved.restore()
