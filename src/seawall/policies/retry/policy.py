"""Retry: runs a call again after a failure that may pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.entry import Plan
from seawall.core.guard import Guard, chain
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, invoke
from seawall.core.streams import Tries, relay
from seawall.core.waiting import Sleep
from seawall.policies.budget import Credited
from seawall.policies.retry.attempts import Attempts, StreamAttempt
from seawall.policies.retry.series import Series
from seawall.policies.retry.settings import RetryKeywords, RetryMetrics, RetrySettings


class Retry(Policy[RetrySettings]):
    """Runs a call again, after a wait, when it raises a retryable error or gives a bad result.

    When the attempts run out, the caller gets the last error itself. Iterating over a retry gives
    the block form: `for attempt in retry:` (or `async for`), then `with attempt:`.
    """

    __slots__ = (
        "_failed_at_once",
        "_failed_later",
        "_shortcut",
        "_succeeded_at_once",
        "_succeeded_later",
    )

    kind = "retry"
    settings_type = RetrySettings
    _repeats = True

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[RetryKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._succeeded_at_once = atomics.counter()
        self._succeeded_later = atomics.counter()
        self._failed_at_once = atomics.counter()
        self._failed_later = atomics.counter()
        self._refresh()

    @property
    def metrics(self) -> RetryMetrics:
        """Calls so far, by how they ended."""
        return RetryMetrics(
            successful_calls_without_retry=atomics.count_of(self._succeeded_at_once),
            successful_calls_with_retry=atomics.count_of(self._succeeded_later),
            failed_calls_without_retry=atomics.count_of(self._failed_at_once),
            failed_calls_with_retry=atomics.count_of(self._failed_later),
        )

    def __iter__(self) -> Attempts:
        return Attempts(Series(self, None), self.clock)

    __aiter__ = __iter__

    def _refresh(self) -> None:
        settings = self._settings
        # These need a `Series` even for a call that succeeds at once.
        extras = settings.result_predicate, settings.budget, settings.max_total_duration
        self._shortcut = self._succeeded_at_once if all(each is None for each in extras) else None

    def _after_first(self, fn: Fn, error: Exception) -> Series | None:
        series = Series(self, fn)
        return None if series.after_error(error) is None else series

    def _plan(self, shape: Shape, rest: Sequence[Guard]) -> Plan:
        inner = chain(rest, shape)
        if shape is Shape.PLAIN:
            plan = Plan(partial(self._repeat, inner or invoke))
        elif shape is Shape.COROUTINE:
            plan = Plan(partial(self._repeat_async, inner or invoke))
        else:
            return Plan(relay(shape, partial(self._stream_tries, inner or invoke)))
        plan.retry, plan.inner = self, inner
        return plan

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        return self._plan(shape, rest).link

    def _repeat(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, series: Series | None = None
    ) -> Any:
        if series is None and self._shortcut is None:
            series = Series(self, fn)
            if series.budget is not None:
                with Credited(series.budget):
                    return self._repeat(inner, fn, args, kwargs, series)
        while True:
            if series is not None and series.pause is not None:
                self.clock.sleep(series.pause)
            try:
                result = inner(fn, args, kwargs)
            except Exception as error:
                series = series or Series(self, fn)
                if series.after_error(error) is None:
                    raise
            else:
                if series is None:
                    next(self._succeeded_at_once)
                if series is None or series.after_result(result) is None:
                    return result

    async def _repeat_async(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, series: Series | None = None
    ) -> Any:
        if series is None and self._shortcut is None:
            series = Series(self, fn)
            if series.budget is not None:
                with Credited(series.budget):
                    return await self._repeat_async(inner, fn, args, kwargs, series)
        while True:
            if series is not None and series.pause is not None:
                await self.clock.sleep_async(series.pause)
            try:
                result = await inner(fn, args, kwargs)
            except Exception as error:
                series = series or Series(self, fn)
                if series.after_error(error) is None:
                    raise
            else:
                if series is None:
                    next(self._succeeded_at_once)
                if series is None or series.after_result(result) is None:
                    return result

    def _stream_tries(self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Tries:
        series, sleep = Series(self, fn), None
        while True:
            attempt = StreamAttempt(series, sleep)
            yield attempt, partial(inner, fn, args, kwargs)
            if attempt._pause is None:
                return
            sleep = Sleep(self.clock, attempt._pause)
