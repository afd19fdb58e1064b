"""`TimeLimiter`: limits how long a caller waits for a call.

This file chooses how each kind of function is run and interrupted. `base.py` has the counters, and
`countdown.py` has the deadline of one call.

See `core/shapes.py` for *link* and `Shape`, and `core/guard.py` for *layer*.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.guard import Guard, chain
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.streams import wraps_manager
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import (
    OffloadedCall,
    await_within_deadline,
    block_within_deadline,
    outcome_of,
    start_task,
)
from seawall.core.waits import wait
from seawall.policies.repeatable import repeatable
from seawall.policies.timelimiter.base import TimeLimiterBase
from seawall.policies.timelimiter.blocks import TimedBlock, TimedStream
from seawall.policies.timelimiter.settings import (
    TimeLimiterSettings,
)
from seawall.policies.timelimiter.trio_countdown import current_task


class TimeLimiter(TimeLimiterBase):
    """Raises `TimeLimitExceeded` in the caller once `timeout_duration` has passed.

    A coroutine is cancelled. A plain function runs on another thread, which Python cannot stop, so
    the function is abandoned and keeps running. It can read `seawall.remaining()` to stop by
    itself.
    """

    __slots__ = ()

    kind = "time_limiter"
    settings_type = TimeLimiterSettings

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
        """Return the link that runs a function of this shape under the time limit."""
        inner = chain(rest, shape)
        # A pool already runs the call elsewhere, and waits for it no longer than the deadline.
        pooled = bool(rest) and rest[0].offloads_calls
        if shape is Shape.COROUTINE:
            return self._async_link(inner, pooled)
        if shape is Shape.ASYNC_GENERATOR:
            return lambda fn, args, kwargs: TimedStream(
                self, inner(fn, args, kwargs), is_manager=wraps_manager(fn)
            )
        if shape is Shape.GENERATOR:
            return lambda fn, args, kwargs: self.check_function(fn, shape)

        # A call that promises to end by the deadline needs no thread. That does not hold if a layer
        # further in can wait, or under a test's clock, which an HTTP client does not follow.
        can_trust_call = not rest and self.clock is SYSTEM_CLOCK

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            countdown = self.start_countdown(None)
            try:
                if (
                    pooled
                    or self.current_settings.inline
                    or (can_trust_call and repeatable(fn).ends_at_deadline)
                ):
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
        call = OffloadedCall(partial(inner, fn, args, kwargs))
        try:
            block_within_deadline(call.future, partial(THREAD_CACHE.start, call), self.clock)
            return outcome_of(call.future)
        finally:
            del call  # An error's traceback holds this frame, which must not hold the error.

    def _async_link(self, inner: Link, pooled: bool) -> Link:
        """Return the link for coroutines. One that may not be cancelled gets its own task."""

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            cancels = self.current_settings.cancel_running_future
            countdown = self.start_countdown(current_task() if cancels and not pooled else None)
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
