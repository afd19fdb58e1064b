"""`ThreadPoolBulkhead`: runs calls on a bounded pool of threads with a bounded queue.

Users give a slow dependency its own pool, so that it cannot occupy the application's threads. It
follows Resilience4j's policy of the same name. *Core* threads stay for at least a minute when they
are idle. Extra threads start only when the queue is full, and end soon.

An `OffloadedCall` is a function with its caller's context and its future
(`core/threads/offload.py`).

See `core/shapes.py` for *link* and `Shape`, and `core/abandoned.py` for *abandoned*.
"""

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
    reject_awaitable,
    shape_of,
)
from seawall.core.threads.offload import OffloadedCall, await_within_deadline, outcome_of
from seawall.core.threads.start import start_thread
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
# Idle core threads also exit after this time, so that an unused pool holds no threads.
_CORE_KEEP_ALIVE = 60 * SECOND
_DRAIN_CHECK_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True, slots=True)
class ThreadPoolBulkheadSettings(PolicySettings):
    """The settings of a `ThreadPoolBulkhead`. Durations are in seconds."""

    max_thread_pool_size: int | None = setting(
        None, _THREADS, "The maximum threads. Unset: the CPU count, or the core size if more."
    )
    core_thread_pool_size: int | None = setting(
        None,
        _THREADS,
        "Threads used before calls are queued. Unset: the CPU count minus 1, up to the maximum.",
    )
    queue_capacity: int = setting(100, Integer(0), "How many calls may wait for a thread.")
    keep_alive_duration: float = setting(
        0.02, Duration(), "How long an idle thread beyond the core size stays."
    )

    @property
    def sizes(self) -> tuple[int, int]:
        """The core size and the maximum size, with defaults filled in."""
        cpus, core = os.cpu_count() or 1, self.core_thread_pool_size
        max_size = self.max_thread_pool_size or max(cpus, core or 1)
        return core or min(max(cpus - 1, 1), max_size), max_size

    def check_consistency(self) -> None:
        core, max_size = self.sizes
        if core > max_size:
            raise ConfigError(
                f"core_thread_pool_size is {core}, but must be from 1 to {max_size}, "
                "the max_thread_pool_size"
            )


class ThreadPoolBulkheadKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `ThreadPoolBulkhead`, for type checkers."""

    max_thread_pool_size: int | None
    core_thread_pool_size: int | None
    queue_capacity: int
    keep_alive_duration: DurationLike


@dataclass(frozen=True, slots=True)
class ThreadPoolBulkheadMetrics:
    """A snapshot of a pool. `available_concurrent_calls` is how many more threads could be busy."""

    available_concurrent_calls: int
    active_thread_count: int
    thread_pool_size: int
    core_thread_pool_size: int
    max_thread_pool_size: int
    queue_depth: int
    queue_capacity: int
    remaining_queue_capacity: int


class _IdleThread(Signal):
    """The signal that an idle thread waits on, and the call that it is given."""

    call: OffloadedCall | None = None


class ThreadPoolBulkhead(Policy[ThreadPoolBulkheadSettings]):
    """Runs plain functions on its own bounded pool of threads.

    As in Java's `ThreadPoolExecutor`, a call takes a core thread, or else waits in the queue, or
    else starts an extra thread. If all are full, it gets `BulkheadFull` at once. The process does
    not exit before the accepted calls have run, except for those that a time limiter has abandoned.
    """

    __slots__ = ("_accepted", "_closed", "_core_size", "_idle", "_max_size", "_queue", "_threads")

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
        self._core_size, self._max_size = self.current_settings.sizes
        self._reset()

    @property
    def metrics(self) -> ThreadPoolBulkheadMetrics:
        """The current use of the threads and the queue."""
        with self.lock:
            active = len(self._threads) - len(self._idle)
            capacity = self.current_settings.queue_capacity
            return ThreadPoolBulkheadMetrics(
                available_concurrent_calls=max(self._max_size - active, 0),
                active_thread_count=active,
                thread_pool_size=len(self._threads),
                core_thread_pool_size=self._core_size,
                max_thread_pool_size=self._max_size,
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
                reject_awaitable(fn, result)
            return result

        future: Future[R] = Future()
        self._start(OffloadedCall(call, future))
        return future

    def close(self, timeout: DurationLike | None = None) -> None:
        """Reject new calls, and wait for the accepted ones that have not been abandoned.

        If `timeout` is given, calls that are still queued after that time are cancelled.
        """
        seconds = None if timeout is None else Duration().check("timeout", timeout)
        with self.lock:
            self._closed = True
            for idle in self._idle:
                idle.set()
            # A call cannot wait for the pool that it runs on.
            if threading.current_thread() in self._threads:
                return
            threads = list(self._threads)
        until = None if seconds is None else SYSTEM_CLOCK.now() + nanos(seconds)
        if self._drain(until):
            for thread in () if self._unfinished() else threads:
                thread.join(_seconds_until(until))
            return
        with self.lock:
            queued = list(self._queue)
        if cancelled := sum(call.future.cancel() for call in queued):
            log.warning("%s closed, and cancelled %d queued calls", self.title, cancelled)

    def _drain(self, until: int | None) -> bool:
        """Wait until only abandoned calls are left. Returns false if time runs out first."""
        while awaited := [each for each in self._unfinished() if each not in RUNNING]:
            if (left := _seconds_until(until)) == 0:
                return False
            # Poll, because nothing signals that a call has been abandoned.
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
        """Return the link that runs a call on the pool, and waits for its result."""
        inner = chain(rest, Shape.PLAIN)

        def run_on_pool(fn: Fn, args: Args, kwargs: Kwargs) -> Steps[Future[Any]]:
            self.check_function(fn, shape_of(fn))
            future: Future[Any] = Future()
            call = OffloadedCall(partial(_unless_late, inner, fn, args, kwargs), future)
            yield from await_within_deadline(future, partial(self._start, call), self.clock)
            if future.cancelled():
                raise BulkheadFull(f"{self.title} closed before the call began", policy=self.name)
            return future

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            return outcome_of(block(run_on_pool(fn, args, kwargs)))

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            return outcome_of(await wait(run_on_pool(fn, args, kwargs)))

        return async_link if shape is Shape.COROUTINE else link

    def _start(self, call: OffloadedCall) -> None:
        """Accept the call, or raise `BulkheadFull`."""
        with self.lock:
            is_accepted = not self._closed and self._assign(call)
            if is_accepted:
                self._accepted.add(call.future)
        if is_accepted:
            call.future.add_done_callback(self._accepted.discard)
            return
        self.emit(BulkheadCallRejected)
        state = "closed" if self._closed else "full: its threads are busy and its queue has no room"
        raise BulkheadFull(f"{self.title} is {state}", policy=self.name)

    def _assign(self, call: OffloadedCall) -> bool:
        """Give the call to a thread or the queue, under the lock. Returns false if all are full."""
        if len(self._threads) - len(self._idle) >= self._max_size and self._idle:
            # The pool was made smaller, and its idle threads have not exited yet.
            return self._enqueue(call)
        if self._idle:
            idle = self._idle.pop()
            idle.call = call
            idle.set()
        elif len(self._threads) < self._core_size:
            self._spawn(call)
        elif not self._enqueue(call):
            if len(self._threads) >= self._max_size:
                return False
            self._spawn(call)
        return True

    def _enqueue(self, call: OffloadedCall) -> bool:
        if len(self._queue) >= self.current_settings.queue_capacity:
            return False
        self._queue[call] = None
        # A weak reference avoids a cycle: the call holds the future, which keeps its callbacks.
        call.future.add_done_callback(partial(self._dequeue, ref(call)))
        return True

    def _dequeue(self, reference: ref[OffloadedCall], _: object) -> None:
        """Remove a cancelled call from the queue at once, to make room."""
        if (call := reference()) is None:
            return
        with self.lock:
            was_queued = self._queue.pop(call, True) is None
        if was_queued:
            call.future.set_running_or_notify_cancel()

    def _spawn(self, call: OffloadedCall) -> None:
        self._threads.add(start_thread(f"seawall-pool-{self.name}", self._thread_main, [call]))
        _POOLS.add(self)
        _drain_pools_at_exit()

    def _thread_main(self, first: list[OffloadedCall]) -> None:
        # The call comes in a list, because a thread keeps its arguments alive until it ends.
        task: OffloadedCall | _IdleThread | None = first.pop()
        while task is not None:
            task = self._run(task) if isinstance(task, OffloadedCall) else self._wait_for_call(task)

    def _run(self, call: OffloadedCall) -> OffloadedCall | _IdleThread | None:
        """Run one call on this thread, and return what `_next_task` gives it to do next."""
        if not call.future.set_running_or_notify_cancel():
            return self._next_task()
        self.emit(BulkheadCallPermitted)
        publish = call.run()
        self.emit(BulkheadCallFinished)
        task = self._next_task()
        # The thread's frames are reachable from an error's traceback.
        del call
        publish()
        del publish
        return task

    def _next_task(self) -> OffloadedCall | _IdleThread | None:
        """Return a queued call, or a signal to wait on while idle, or `None` to end the thread."""
        with self.lock:
            if len(self._threads) - len(self._idle) <= self._max_size:
                if self._queue:
                    return self._queue.popitem(last=False)[0]
                if not self._closed:
                    self._idle.append(_IdleThread())
                    return self._idle[-1]
            self._threads.discard(threading.current_thread())
            return None

    def _wait_for_call(self, idle: _IdleThread) -> OffloadedCall | _IdleThread | None:
        """Wait while idle. Returns a call, or `idle` to wait again, or `None` to end the thread."""
        keep_alive = nanos(self.current_settings.keep_alive_duration)
        is_spare = len(self._threads) > self._core_size
        until = SYSTEM_CLOCK.now() + (keep_alive if is_spare else max(keep_alive, _CORE_KEEP_ALIVE))
        # Callers cannot observe the keep-alive, so it uses real time under any clock.
        Park(SYSTEM_CLOCK, idle, until).block()
        with self.lock:
            if idle.call is not None:
                return idle.call
            if not idle.is_set and is_spare and len(self._threads) <= self._core_size:
                return idle
            self._idle.remove(idle)
            self._threads.discard(threading.current_thread())
            return None

    def on_settings_changed(self, before: ThreadPoolBulkheadSettings) -> None:
        self._core_size, self._max_size = self.current_settings.sizes
        while self._queue and len(self._threads) < self._core_size:
            self._spawn(self._queue.popitem(last=False)[0])

    def _reset(self) -> None:
        self._threads: set[threading.Thread] = set()
        self._idle: list[_IdleThread] = []
        # The futures of the calls that are queued or running. Only atomic methods touch it.
        self._accepted: set[Future[Any]] = set()
        self._queue: OrderedDict[OffloadedCall, None] = OrderedDict()

    def after_fork(self) -> None:
        super().after_fork()
        self._reset()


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
    """Make the call, unless its caller has already received a timeout."""
    limit = deadline.current()
    if limit is not None and limit.cancels and limit.left() <= 0:
        raise limit.error()
    return inner(fn, args, kwargs)
