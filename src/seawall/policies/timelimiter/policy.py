"""The time limiter: bounds how long a caller waits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.errors import BulkheadFull, TimeLimitExceeded
from seawall.core.events.policies import TimeLimiterError, TimeLimiterSuccess, TimeLimiterTimeout
from seawall.core.guard import Guard, chain
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.streams import stands_for_manager
from seawall.core.unfinished import Unfinished
from seawall.core.waiting import wait
from seawall.policies.offloading import (
    Job,
    Pending,
    await_within_deadline,
    block_within_deadline,
    outcome_of,
    start_task,
)
from seawall.policies.timelimiter.blocks import TimedBlock, TimedStream
from seawall.policies.timelimiter.countdown import Countdown
from seawall.policies.timelimiter.settings import (
    TimeLimiterKeywords,
    TimeLimiterMetrics,
    TimeLimiterSettings,
)
from seawall.policies.timelimiter.threads import THREADS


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
        self._abandoned: set[Pending] = set()
        self._refresh()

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

    def _accept(self, fn: Fn, shape: Shape) -> None:
        if shape is Shape.GENERATOR:
            raise TypeError(
                f"{self._title} cannot interrupt the generator {name_of(fn)}. "
                "Limit the calls inside it, or the function that consumes it."
            )

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)
        # A pool already runs the call elsewhere, and waits for it no longer than the deadline.
        pooled = bool(rest) and rest[0]._offloads
        if shape is Shape.COROUTINE:
            return self._async_link(inner, pooled)
        if shape is Shape.ASYNC_GENERATOR:
            return lambda fn, args, kwargs: TimedStream(
                self, inner(fn, args, kwargs), is_manager=stands_for_manager(fn)
            )
        if shape is Shape.GENERATOR:
            return lambda fn, args, kwargs: self._accept(fn, shape)

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            countdown = self._begin(None)
            try:
                if pooled or self._settings.inline:
                    result = inner(fn, args, kwargs)
                else:
                    result = self._call_on_thread(inner, fn, args, kwargs)
            except BaseException as error:
                self._end(countdown, error)
                raise
            self._end(countdown, None)
            return result

        return link

    def _call_on_thread(self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        job = Job(partial(inner, fn, args, kwargs))
        try:
            block_within_deadline(job.future, partial(THREADS.start, job), self.clock)
            return outcome_of(job.future)
        finally:
            del job  # An error's traceback holds this frame, which must not hold the error.

    def _async_link(self, inner: Link, pooled: bool) -> Link:
        import asyncio

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            cancels = self._settings.cancel_running_future
            countdown = self._begin(asyncio.current_task() if cancels and not pooled else None)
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
                self._end(countdown, error)
                raise
            self._end(countdown, None)
            return result

        return link

    def _begin(self, task: Any) -> Countdown:
        settings = self._settings
        if len(self._abandoned) >= settings.max_abandoned_calls:
            raise BulkheadFull(
                f"{self._title} has {len(self._abandoned)} calls that timed out and still run",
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

    def _end(self, countdown: Countdown, error: BaseException | None) -> None:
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
            countdown.outlast(timeout.abandoned)
            self._count_until_done(timeout.abandoned)
        countdown.lapse()
        # A call that has opened a stream in time has succeeded, as far as the limit goes.
        if error is None or isinstance(error, Unfinished):
            next(self._successes)
            if self._observed:
                self._emit(TimeLimiterSuccess)
        elif timeout is not None:
            next(self._timeouts)
            self._emit(TimeLimiterTimeout)
        elif isinstance(error, Exception):
            next(self._failures)
            self._emit(TimeLimiterError, error)

    def _count_until_done(self, running: Pending) -> None:
        abandoned = self._abandoned

        def ended(pending: Any) -> None:
            abandoned.discard(pending)
            if not pending.cancelled():
                pending.exception()  # Or asyncio reports it as never retrieved.

        abandoned.add(running)
        running.add_done_callback(ended)

    def _refresh(self) -> None:
        self._limit = nanos(self._settings.timeout_duration)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._abandoned = set()
