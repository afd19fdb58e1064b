"""The time limiter: bounds how long a caller waits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.errors import BulkheadFull, TimeLimitExceeded
from seawall.core.guard import Guard, chain
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.streams import stands_for_manager
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import (
    FutureLike,
    OffloadedCall,
    await_within_deadline,
    block_within_deadline,
    outcome_of,
    start_task,
)
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import wait
from seawall.policies.timelimiter.blocks import TimedBlock, TimedStream
from seawall.policies.timelimiter.countdown import Countdown
from seawall.policies.timelimiter.events import (
    TimeLimiterError,
    TimeLimiterSuccess,
    TimeLimiterTimeout,
)
from seawall.policies.timelimiter.settings import (
    TimeLimiterKeywords,
    TimeLimiterMetrics,
    TimeLimiterSettings,
)


class TimeLimiter(Policy[TimeLimiterSettings]):
    """Raises `TimeLimitExceeded` in the caller once `timeout_duration` has passed.

    A coroutine is cancelled. A plain function runs on another thread, which cannot be stopped: it
    is abandoned, and `seawall.remaining()` tells it that its time is up.
    """

    __slots__ = ("_abandoned", "_failures", "_limit", "_successes", "_timeouts")

    kind = "time_limiter"
    settings_type = TimeLimiterSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[TimeLimiterKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._successes = atomics.counter()
        self._failures = atomics.counter()
        self._timeouts = atomics.counter()
        self._abandoned: set[FutureLike] = set()
        self.refresh_fast_path()

    @property
    def metrics(self) -> TimeLimiterMetrics:
        """Calls so far, by how they ended."""
        return TimeLimiterMetrics(
            successful_calls=atomics.count_of(self._successes),
            failed_calls=atomics.count_of(self._failures),
            timed_out_calls=atomics.count_of(self._timeouts),
            abandoned_calls=len(self._abandoned),
        )

    def guard(self) -> TimedBlock:
        """Limit a block: `async with limiter.guard():`. With `inline=True`, also a plain `with`."""
        return TimedBlock(self)

    def check_function(self, fn: Fn, shape: Shape) -> None:
        if shape is Shape.GENERATOR:
            raise TypeError(
                f"{self.title} cannot interrupt the generator {name_of(fn)}. "
                "Limit the calls inside it, or the function that consumes it."
            )

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)
        # A pool already runs the call elsewhere, and waits for it no longer than the deadline.
        pooled = bool(rest) and rest[0].offloads_calls
        if shape is Shape.COROUTINE:
            return self._async_link(inner, pooled)
        if shape is Shape.ASYNC_GENERATOR:
            return lambda fn, args, kwargs: TimedStream(
                self, inner(fn, args, kwargs), is_manager=stands_for_manager(fn)
            )
        if shape is Shape.GENERATOR:
            return lambda fn, args, kwargs: self.check_function(fn, shape)

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            countdown = self.start_countdown(None)
            try:
                if pooled or self._settings.inline:
                    result = inner(fn, args, kwargs)
                else:
                    result = self._call_on_thread(inner, fn, args, kwargs)
            except BaseException as error:
                self.end_countdown(countdown, error)
                raise
            self.end_countdown(countdown, None)
            return result

        return link

    def _call_on_thread(self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        job = OffloadedCall(partial(inner, fn, args, kwargs))
        try:
            block_within_deadline(job.future, partial(THREAD_CACHE.start, job), self.clock)
            return outcome_of(job.future)
        finally:
            del job  # An error's traceback holds this frame, which must not hold the error.

    def _async_link(self, inner: Link, pooled: bool) -> Link:
        import asyncio

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            cancels = self._settings.cancel_running_future
            countdown = self.start_countdown(
                asyncio.current_task() if cancels and not pooled else None
            )
            try:
                if cancels or pooled:
                    result = await inner(fn, args, kwargs)
                else:
                    task = start_task(inner(fn, args, kwargs))
                    try:
                        await wait(await_within_deadline(task, lambda: None, self.clock))
                        result = outcome_of(task)
                    finally:
                        del task
            except BaseException as error:
                self.end_countdown(countdown, error)
                raise
            self.end_countdown(countdown, None)
            return result

        return link

    def start_countdown(self, task: Any) -> Countdown:
        """Start the time limit of one call. `end_countdown` must follow."""
        settings = self._settings
        if len(self._abandoned) >= settings.max_abandoned_calls:
            raise BulkheadFull(
                f"{self.title} has {len(self._abandoned)} calls that timed out and still run",
                policy=self.name,
            )
        countdown = Countdown(self.name, self.clock, self._limit, settings.cancel_running_future)
        self._resume(countdown, task)
        return countdown

    def _resume(self, countdown: Countdown, task: Any) -> None:
        try:
            countdown.resume(task)
        except TimeLimitExceeded as error:
            self._record(countdown, error)
            raise

    def end_countdown(self, countdown: Countdown, error: BaseException | None) -> None:
        """Close the books on a call. Raises in place of a cancellation by its own deadline."""
        timeout = countdown.suspend(error)
        self._record(countdown, timeout or error)
        if timeout is not None:
            try:
                raise timeout from error
            finally:
                del timeout  # The traceback holds this frame, which must not hold the error.

    def _record(self, countdown: Countdown, error: BaseException | None) -> None:
        timeout = error if isinstance(error, TimeLimitExceeded) and countdown.owns(error) else None
        if timeout is not None and timeout.abandoned is not None:
            countdown.keep_active_until_done(timeout.abandoned)
            self._count_until_done(timeout.abandoned)
        countdown.deactivate()
        # A call that has opened a stream in time has succeeded, as far as the limit goes.
        if error is None or isinstance(error, UnfinishedResult):
            next(self._successes)
            if self.has_routine_listeners:
                self.emit(TimeLimiterSuccess)
        elif timeout is not None:
            next(self._timeouts)
            self.emit(TimeLimiterTimeout)
        elif isinstance(error, Exception):
            next(self._failures)
            self.emit(TimeLimiterError, error)

    def _count_until_done(self, running: FutureLike) -> None:
        abandoned = self._abandoned

        def ended(pending: Any) -> None:
            abandoned.discard(pending)
            if not pending.cancelled():
                pending.exception()  # Or asyncio reports it as never retrieved.

        abandoned.add(running)
        running.add_done_callback(ended)

    def refresh_fast_path(self) -> None:
        self._limit = nanos(self._settings.timeout_duration)

    def after_fork(self) -> None:
        super().after_fork()
        self._abandoned = set()
