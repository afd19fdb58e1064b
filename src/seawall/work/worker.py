"""The worker, which claims as many jobs as it has room for."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError, SeawallError, TimeLimitExceeded
from seawall.core.forking import renew_after_fork
from seawall.core.log import log
from seawall.core.settings import Duration, Settings, Whole, setting
from seawall.core.waiting import Park, Signal, release
from seawall.work.execution import Executor
from seawall.work.jobs.claims import Claim
from seawall.work.lane import Lane, Renewer
from seawall.work.source import Source

if TYPE_CHECKING:
    from asyncio import Task

# Also how late an overdue job may be noticed.
_LONGEST_NAP = 50 * MILLISECOND


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerSettings(Settings):
    concurrency: int = setting(8, Whole(1, 10_000), "The most jobs that the worker runs at once.")
    grace: float = setting(
        25.0, Duration(), "Once told to stop, how long it lets running jobs finish."
    )


class Worker:
    """Runs the jobs of queues and workflows.

    Plain functions run on threads and coroutine functions on one event loop. `with Worker(...):`
    runs it in the background until the block ends.
    """

    def __init__(self, *sources: Source, concurrency: int = 8, grace: DurationLike = 25.0) -> None:
        if not sources:
            raise ConfigError("a worker needs at least one queue or workflow")
        for source in sources:
            if not isinstance(source, Source):
                raise ConfigError(f"a worker takes queues and workflows, not {source!r:.80}")
        self.sources = tuple(dict.fromkeys(sources))
        self.settings = WorkerSettings.build("worker", {"concurrency": concurrency, "grace": grace})
        self._shift: _Shift | None = None
        # Reentrant, because a signal handler may call `stop`.
        self._starting = threading.RLock()
        self._has_begun = self._stopped_early = False

    @property
    def running(self) -> bool:
        """Whether the worker has started and not yet ended."""
        return self._shift is not None

    @property
    def _executor(self) -> Executor | None:
        shift = self._shift
        return None if shift is None else shift.executor

    def run(self) -> None:
        """Work until `stop` is called or, on the main thread, until SIGTERM or SIGINT."""
        self._work(self._begin())

    def run_until_idle(self, timeout: DurationLike | None = None) -> None:
        """Work until none of its jobs is ready, running anywhere, or retried within a minute.

        After `timeout`, it hands back what it holds and raises `TimeoutError`.
        """
        limit = None if timeout is None else nanos(Duration().check("timeout", timeout))
        self._work(self._begin(), until_idle=True, limit=limit)

    async def run_async(self) -> None:
        """Like `run`, with coroutine functions on the caller's loop. Cancelling it is `stop`."""
        import asyncio

        ended = Signal()
        join = self._in_background(self._begin(asyncio.current_task()), ended.set)
        try:
            await Park(SYSTEM_CLOCK, ended).wait()
        finally:
            if not ended.is_set:
                self.stop()
                await Park(SYSTEM_CLOCK, ended).wait()
        join()

    def stop(self) -> None:
        """Claim no more, and end when the running jobs have, or the grace period has.

        It returns at once. A second call ends the grace period. If it comes before the worker's
        first run has begun, as on a thread that was only just started, that run ends at once.
        """
        with self._starting:
            shift, self._stopped_early = self._shift, not self._has_begun
        if shift is not None:
            shift.stop(nanos(self.settings.grace))

    def __enter__(self) -> Self:
        self._join = self._in_background(self._begin(), lambda: None)
        return self

    def __exit__(self, *_: object) -> None:
        shift = self._shift
        if shift is not None and not shift.stopping:
            self.stop()
        self._join()

    def _begin(self, caller: "Task[Any] | None" = None) -> "_Shift":
        with self._starting:
            if self._shift is not None:
                raise SeawallError("this worker is running already")
            shift = self._shift = _Shift(
                self.settings.concurrency, nanos(self.settings.grace), caller
            )
            if self._stopped_early:
                shift.stop(0)
            self._has_begun, self._stopped_early = True, False
        try:
            shift.attach(self.sources)
        except BaseException:
            shift.executor.close()
            self._shift = None
            raise
        return shift

    def _work(self, shift: "_Shift", until_idle: bool = False, limit: int | None = None) -> None:
        try:
            with _stopping_on_signals(shift, nanos(self.settings.grace)):
                shift.work(until_idle, limit)
        finally:
            self._shift = None

    def _in_background(self, shift: "_Shift", ended: Callable[[], object]) -> Callable[[], None]:
        """Returns the function that waits for the end, and raises what the worker raised."""
        errors: list[BaseException] = []

        def work() -> None:
            try:
                self._work(shift)
            except BaseException as error:
                log.error("a worker ended with %s", type(error).__name__)
                errors.append(error)
            ended()

        def join() -> None:
            thread.join()
            if errors:
                raise errors.pop()

        thread = threading.Thread(target=work, name="seawall-worker", daemon=True)
        thread.start()
        return join


class _Shift:
    """One run of a worker, and the `Host` of its runners."""

    def __init__(self, concurrency: int, grace: int, caller: "Task[Any] | None") -> None:
        import socket

        self.id = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self.concurrency = concurrency
        self._lanes: deque[Lane] = deque()
        self._held: dict[Claim, Lane] = {}
        self._end_at: int | None = None
        self._caller = caller
        loop = None if caller is None else caller.get_loop()
        self.executor = Executor(concurrency, SYSTEM_CLOCK, grace, self.wake, loop)
        self._thread: int | None = None
        # A bare lock, because a signal handler may ring it.
        self._bell = threading.Lock()

    @property
    def stopping(self) -> bool:
        return self._end_at is not None

    def attach(self, sources: Iterable[Source]) -> None:
        with ExitStack() as undo:
            for source in sources:
                runner = source._attach(self)
                undo.callback(runner.close)
                self._lanes.append(Lane(runner, source.store, self.id))
            self._runners = undo.pop_all()

    def claims(self) -> list[Claim]:
        return list(self._held.copy())

    def release(self, claims: Iterable[Claim]) -> None:
        lanes = {self._held.pop(claim, None) for claim in claims}
        if threading.get_ident() != self._thread:
            for lane in filter(None, lanes):
                lane.nudge()
            self.wake()

    def is_ending(self) -> bool:
        return self.stopping or (self._caller is not None and self._caller.cancelling() > 0)

    def wake(self) -> None:
        if self._bell.locked():
            release(self._bell)

    def stop(self, grace: int) -> None:
        self._end_at = 0 if self.stopping else SYSTEM_CLOCK.now() + grace
        self.wake()

    def work(self, until_idle: bool, limit: int | None) -> None:
        self._thread = threading.get_ident()
        with ExitStack() as ending:
            ending.callback(self.executor.close)
            # Leases are renewed until the runners have handed everything back.
            services = ending.enter_context(ExitStack())
            ending.enter_context(self._runners)
            for store in {lane.store for lane in self._lanes}:
                lanes = [lane for lane in self._lanes if lane.store is store]
                services.callback(Renewer(lanes, self._held).stop)
                services.callback(store.listen(partial(self._heard, lanes)))
            self._claim(until_idle, limit)
            self._drain()

    def _claim(self, until_idle: bool, limit: int | None) -> None:
        started_at, lanes = SYSTEM_CLOCK.now(), self._lanes
        while self._end_at is None:
            self.executor.check()
            # Each lane in turn gets the first pick of the free places.
            first = None
            for lane in lanes:
                if claims := lane.turn(0 if self.stopping else self.free()):
                    first = first or lane
                    self._held.update(dict.fromkeys(claims, lane))
                    lane.runner.take(claims)
            if first is not None:
                lanes.rotate(-1 - lanes.index(first))
            if until_idle and not self._held and all(lane.is_idle() for lane in lanes):
                return
            now = SYSTEM_CLOCK.now()
            if limit is not None and now - started_at >= limit:
                raise TimeLimitExceeded(
                    f"the worker still had work after {describe(limit)}", limit=limit / SECOND
                )
            self._nap(min(lane.next_look for lane in lanes) - now if self.free() else _LONGEST_NAP)

    def _drain(self) -> None:
        for lane in self._lanes:
            lane.runner.drain()
        while self._held and SYSTEM_CLOCK.now() < (self._end_at or 0):
            self._nap(_LONGEST_NAP)
            for lane in self._lanes:
                lane.turn(0)

    def free(self) -> int:
        spare = sum([lane.runner.spare() for lane in self._lanes.copy()]) + self.executor.waiting
        return max(self.concurrency - len(self._held) + spare, 0)

    def _nap(self, duration: int) -> None:
        self._bell.acquire(True, min(max(duration, 0), _LONGEST_NAP) / SECOND)

    def _heard(self, lanes: list[Lane], queue: str) -> None:
        for lane in lanes:
            if lane.runner.queue == queue:
                lane.nudge()
                self.wake()


class _Handlers(dict[int, Any]):
    """The signal handlers that a worker has replaced."""

    def restore(self) -> None:
        while self:
            signal.signal(*self.popitem())

    # When a job forks, its child must still be able to die.
    _after_fork = restore


@contextmanager
def _stopping_on_signals(shift: _Shift, grace: int) -> Iterator[None]:
    before = _Handlers()
    renew_after_fork(before)

    def handle(number: int, _: object) -> None:
        # SIGTERM often comes twice: from the platform, and from a parent that passes it on.
        if number == signal.SIGINT or not shift.stopping:
            shift.stop(grace)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                before[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        before.restore()
