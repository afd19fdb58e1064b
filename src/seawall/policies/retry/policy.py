"""Retry: runs a call again after a failure that may pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.guard import Guard, chain
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, invoke
from seawall.core.streams import Tries, relay
from seawall.core.waiting import Sleep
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
        "_succeeded_at_once",
        "_succeeded_later",
        "_trusts_results",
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
        return Attempts(Series(self), self.clock)

    __aiter__ = __iter__

    def _refresh(self) -> None:
        # While this holds, a first attempt that returns needs no `Series`.
        self._trusts_results = self._settings.result_predicate is None

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)
        if shape is Shape.PLAIN:
            return self._plain_link(inner)
        if shape is Shape.COROUTINE:
            return self._async_link(inner)
        return relay(shape, partial(self._stream_tries, inner or invoke))

    def _plain_link(self, inner: Link | None) -> Link:
        succeeded_at_once = self._succeeded_at_once

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            series = None
            while True:
                try:
                    if inner is not None:
                        result = inner(fn, args, kwargs)
                    else:
                        result = fn(*args, **kwargs) if kwargs else fn(*args)
                except Exception as error:
                    series = series or Series(self)
                    if (pause := series.after_error(error)) is None:
                        raise
                else:
                    if series is None and self._trusts_results:
                        next(succeeded_at_once)
                        return result
                    series = series or Series(self)
                    if (pause := series.after_result(result)) is None:
                        return result
                self.clock.sleep(pause)

        return link

    def _async_link(self, inner: Link | None) -> Link:
        succeeded_at_once = self._succeeded_at_once

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            series = None
            while True:
                try:
                    if inner is not None:
                        result = await inner(fn, args, kwargs)
                    else:
                        result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                except Exception as error:
                    series = series or Series(self)
                    if (pause := series.after_error(error)) is None:
                        raise
                else:
                    if series is None and self._trusts_results:
                        next(succeeded_at_once)
                        return result
                    series = series or Series(self)
                    if (pause := series.after_result(result)) is None:
                        return result
                await self.clock.sleep_async(pause)

        return link

    def _stream_tries(self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Tries:
        series, sleep = Series(self), None
        while True:
            attempt = StreamAttempt(series, sleep)
            yield attempt, partial(inner, fn, args, kwargs)
            if attempt._pause is None:
                return
            sleep = Sleep(self.clock, attempt._pause)
