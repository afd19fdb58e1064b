"""The thread-pool bulkhead: calls run on a bounded pool with a bounded queue."""

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CoroutineType
from typing import Any, ParamSpec, Self, TypeVar, Unpack
from weakref import WeakSet, ref

from seawall.core import deadline
from seawall.core.abandoned import RUNNING
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import SECOND, DurationLike, nanos
from seawall.core.errors import BulkheadFull, ConfigError
from seawall.core.guard import Guard, chain
from seawall.core.log import log
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import Duration, Integer, setting
from seawall.core.shapes import (
    Args,
    Fn,
    Kwargs,
    Link,
    Shape,
    name_of,
    refuse_coroutine,
    shape_of,
)
from seawall.core.threads.offload import OffloadedCall, await_within_deadline, outcome_of
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.policies.bulkhead.events import (
    BulkheadCallFinished,
    BulkheadCallPermitted,
    BulkheadCallRejected,
)
from seawall.policies.keywords import PolicyKeywords

P = ParamSpec("P")
R = TypeVar("R")

_THREADS = Integer(1, 100_000)
# Core threads leave too, in the end, so that a pool that is no longer used holds nothing.
_CORE_KEEP_ALIVE = 60 * SECOND
_DRAIN_CHECK_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True, slots=True)
class ThreadPoolBulkheadSettings(PolicySettings):
    max_thread_pool_size: int | None = setting(
        None, _THREADS, "The most threads. Unset: the CPUs, or the core size if that is more."
    )
    core_thread_pool_size: int | None = setting(
        None,
        _THREADS,
        "Threads used before calls are queued. Unset: one less than the CPUs, within the most.",
    )
    queue_capacity: int = setting(100, Integer(0), "How many calls may wait for a thread.")
    keep_alive_duration: float = setting(
        0.02, Duration(), "How long an idle thread beyond the core size stays."
    )

    @property
    def sizes(self) -> tuple[int, int]:
        """The core size and the largest size that are in force."""
        cpus, core, most = (
            os.cpu_count() or 1,
            self.core_thread_pool_size,
            self.max_thread_pool_size,
        )
        most = most or max(cpus, core or 1)
        return core or min(max(cpus - 1, 1), most), most

    def check_consistency(self) -> None:
        core, most = self.sizes
        if core > most:
            raise ConfigError(
                f"core_thread_pool_size is {core}, but must be from 1 to {most}, "
                "the max_thread_pool_size"
            )


class ThreadPoolBulkheadKeywords(PolicyKeywords, total=False):
    max_thread_pool_size: int | None
    core_thread_pool_size: int | None
    queue_capacity: int
    keep_alive_duration: DurationLike


@dataclass(frozen=True, slots=True)
class ThreadPoolBulkheadMetrics:
    """`available_concurrent_calls` is how many more threads could be running a call."""

    available_concurrent_calls: int
    active_thread_count: int
    thread_pool_size: int
    core_thread_pool_size: int
    max_thread_pool_size: int
    queue_depth: int
    queue_capacity: int
    remaining_queue_capacity: int


class _IdleThread(Signal):
    job: OffloadedCall | None = None


class ThreadPoolBulkhead(Policy[ThreadPoolBulkheadSettings]):
    """Runs plain functions on its own threads: core threads, then the queue, then more threads.

    When all are taken, a call gets `BulkheadFull` at once. The process does not exit before the
    accepted calls have run, except for those that a time limiter has abandoned.
    """

    __slots__ = (
        "_accepted",
        "_closed",
        "_core",
        "_idle",
        "_most",
        "_queue",
        "_threads",
    )

    kind = "thread_pool_bulkhead"
    settings_type = ThreadPoolBulkheadSettings
    offloads_calls = True

    def __init__(
        self,
        name: str,
        *,
        clock: Clock | None = None,
        **settings: Unpack[ThreadPoolBulkheadKeywords],
    ) -> None:
        super().__init__(name, clock, settings)
        self._closed = False
        self._core, self._most = self._settings.sizes
        self._start_afresh()

    @property
    def metrics(self) -> ThreadPoolBulkheadMetrics:
        """The threads and the queue."""
        with self.lock:
            active, capacity = len(self._threads) - len(self._idle), self._settings.queue_capacity
            return ThreadPoolBulkheadMetrics(
                available_concurrent_calls=max(self._most - active, 0),
                active_thread_count=active,
                thread_pool_size=len(self._threads),
                core_thread_pool_size=self._core,
                max_thread_pool_size=self._most,
                queue_depth=len(self._queue),
                queue_capacity=capacity,
                remaining_queue_capacity=max(capacity - len(self._queue), 0),
            )

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Start a call on the pool and return its future. May raise `BulkheadFull`."""
        self.check_function(fn, shape_of(fn))

        def call() -> R:
            result = fn(*args, **kwargs)
            if type(result) is CoroutineType:
                refuse_coroutine(fn, result)
            return result

        job = OffloadedCall(call, Future())
        self._start(job)
        future: Future[R] = job.future
        return future

    def close(self, timeout: DurationLike | None = None) -> None:
        """Refuse new calls, and wait for the accepted ones that have not been abandoned.

        Calls that are still queued after `timeout`, if one is given, are cancelled.
        """
        seconds = None if timeout is None else Duration().check("timeout", timeout)
        with self.lock:
            self._closed = True
            for idler in self._idle:
                idler.set()
            # A call cannot wait for the pool that it runs on.
            if threading.current_thread() in self._threads:
                return
            threads = list(self._threads)
        give_up_at = None if seconds is None else SYSTEM_CLOCK.now() + nanos(seconds)
        if self._drain(give_up_at):
            for thread in () if self._unfinished() else threads:
                thread.join(_seconds_until(give_up_at))
            return
        with self.lock:
            queued = list(self._queue)
        if cancelled := sum(job.future.cancel() for job in queued):
            log.warning("%s closed, and cancelled %d queued calls", self.title, cancelled)

    def _drain(self, give_up_at: int | None) -> bool:
        """Wait until only abandoned calls are left. Returns false if time runs out first."""
        while awaited := [each for each in self._unfinished() if each not in RUNNING]:
            if (left := _seconds_until(give_up_at)) == 0:
                return False
            # Nothing tells of a call that is abandoned meanwhile.
            futures.wait(awaited, min(left or _DRAIN_CHECK_SECONDS, _DRAIN_CHECK_SECONDS))
        return True

    def _unfinished(self) -> list[Future[Any]]:
        return [each for each in self._accepted.copy() if not each.done()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def check_function(self, fn: Fn, shape: Shape) -> None:
        if shape is not Shape.PLAIN:
            raise TypeError(
                f"{self.title} runs plain functions on threads, so it cannot guard the "
                f"{shape.value} {name_of(fn)}. Use a Bulkhead."
            )

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, Shape.PLAIN)

        def begin(fn: Fn, args: Args, kwargs: Kwargs) -> tuple[Future[Any], Steps[None]]:
            self.check_function(fn, shape_of(fn))
            job = OffloadedCall(partial(_unless_late, inner, fn, args, kwargs), Future())
            start = partial(self._start, job)
            return job.future, await_within_deadline(job.future, start, self.clock)

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            future, steps = begin(fn, args, kwargs)
            try:
                block(steps)
                return outcome_of(self._unless_cancelled(future))
            finally:
                del future  # An error's traceback holds this frame, which must not hold the error.

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            future, steps = begin(fn, args, kwargs)
            try:
                await wait(steps)
                return outcome_of(self._unless_cancelled(future))
            finally:
                del future

        return async_link if shape is Shape.COROUTINE else link

    def _unless_cancelled(self, future: Future[Any]) -> Future[Any]:
        if future.cancelled():
            raise BulkheadFull(f"{self.title} closed before the call began", policy=self.name)
        return future

    def _start(self, job: OffloadedCall) -> None:
        with self.lock:
            is_placed = not self._closed and self._place(job)
            if is_placed:
                self._accepted.add(job.future)
        if is_placed:
            job.future.add_done_callback(self._accepted.discard)
            return
        self.emit(BulkheadCallRejected)
        state = "closed" if self._closed else "full: its threads are busy and its queue has no room"
        raise BulkheadFull(f"{self.title} is {state}", policy=self.name)

    def _place(self, job: OffloadedCall) -> bool:
        if len(self._threads) - len(self._idle) >= self._most and self._idle:
            # The pool was made smaller, and its idle threads have yet to leave.
            return self._enqueue(job)
        if self._idle:
            idler = self._idle.pop()
            idler.job = job
            idler.set()
        elif len(self._threads) < self._core:
            self._spawn(job)
        elif not self._enqueue(job):
            if len(self._threads) >= self._most:
                return False
            self._spawn(job)
        return True

    def _enqueue(self, job: OffloadedCall) -> bool:
        if len(self._queue) >= self._settings.queue_capacity:
            return False
        self._queue[job] = None
        # Weakly, because a future keeps its callbacks, and the job holds the future.
        job.future.add_done_callback(partial(self._unqueue, ref(job)))
        return True

    def _unqueue(self, reference: ref[OffloadedCall], _: object) -> None:
        """A job that is cancelled frees its place at once."""
        if (job := reference()) is None:
            return
        with self.lock:
            was_queued = self._queue.pop(job, True) is None
        if was_queued:
            job.future.set_running_or_notify_cancel()

    def _spawn(self, job: OffloadedCall) -> None:
        name = f"seawall-pool-{self.name}"
        thread = threading.Thread(target=self._work, args=([job],), name=name, daemon=True)
        thread.start()
        self._threads.add(thread)
        _POOLS.add(self)
        _drain_pools_at_exit()

    def _work(self, first: list[OffloadedCall]) -> None:
        # The job comes in a list, because a thread keeps its arguments alive until it ends.
        task: OffloadedCall | _IdleThread | None = first.pop()
        while task is not None:
            task = self._run(task) if isinstance(task, OffloadedCall) else self._rest(task)

    def _run(self, job: OffloadedCall) -> OffloadedCall | _IdleThread | None:
        if not job.future.set_running_or_notify_cancel():
            return self._next_task()
        self.emit(BulkheadCallPermitted)
        publish = job.run()
        self.emit(BulkheadCallFinished)
        task = self._next_task()
        # The thread's frames are reachable from an error's traceback.
        del job
        publish()
        del publish
        return task

    def _next_task(self) -> OffloadedCall | _IdleThread | None:
        with self.lock:
            if len(self._threads) - len(self._idle) <= self._most:
                if self._queue:
                    return self._queue.popitem(last=False)[0]
                if not self._closed:
                    self._idle.append(_IdleThread())
                    return self._idle[-1]
            self._threads.discard(threading.current_thread())
            return None

    def _rest(self, idler: _IdleThread) -> OffloadedCall | _IdleThread | None:
        stay, is_spare = nanos(self._settings.keep_alive_duration), len(self._threads) > self._core
        until = SYSTEM_CLOCK.now() + (stay if is_spare else max(stay, _CORE_KEEP_ALIVE))
        # Idle threads are housekeeping, not behaviour, so they follow real time under any clock.
        Park(SYSTEM_CLOCK, idler, until).block()
        with self.lock:
            if idler.job is not None:
                return idler.job
            if not idler.is_set and is_spare and len(self._threads) <= self._core:
                return idler
            self._idle.remove(idler)
            self._threads.discard(threading.current_thread())
            return None

    def on_settings_changed(self, before: ThreadPoolBulkheadSettings) -> None:
        self._core, self._most = self._settings.sizes
        while self._queue and len(self._threads) < self._core:
            self._spawn(self._queue.popitem(last=False)[0])

    def _start_afresh(self) -> None:
        self._threads: set[threading.Thread] = set()
        self._idle: list[_IdleThread] = []
        # The futures of the calls that are queued or running. Only atomic methods touch it.
        self._accepted: set[Future[Any]] = set()
        self._queue: OrderedDict[OffloadedCall, None] = OrderedDict()

    def after_fork(self) -> None:
        super().after_fork()
        self._start_afresh()


# The pools that have started a thread.
_POOLS: WeakSet[ThreadPoolBulkhead] = WeakSet()


@cache
def _drain_pools_at_exit() -> None:
    atexit.register(_drain_pools)
    # A `multiprocessing` child runs only this hook, as it does for the standard executor.
    with suppress(RuntimeError):  # The process is already exiting.
        threading._register_atexit(_drain_pools)  # type: ignore[attr-defined]


def _drain_pools() -> None:
    # A call on one pool may submit to another that has already been drained.
    while busy := [each for each in list(_POOLS) if not each._drain(SYSTEM_CLOCK.now())]:
        busy[0]._drain(None)


def _seconds_until(time: int | None) -> float | None:
    return None if time is None else max(time - SYSTEM_CLOCK.now(), 0) / SECOND


def _unless_late(inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """Work whose caller has been told of a timeout must not start afterwards."""
    limit = deadline.current()
    if limit is not None and limit.cancels and limit.left() <= 0:
        raise limit.error()
    return inner(fn, args, kwargs)
