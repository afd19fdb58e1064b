"""Retry: runs a call again after a failure."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from seawall.core.abandoned import RUNNING
from seawall.core.guard import Guard, chain
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape
from seawall.core.streams import StreamAttempts, wrap_stream
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import block, wait
from seawall.core.wrappers import CompiledChain
from seawall.policies.budget.policy import CreditScope
from seawall.policies.retry.attempts import Attempts, StreamAttempt
from seawall.policies.retry.base import RetryBase
from seawall.policies.retry.settings import RetrySettings
from seawall.policies.retry.state import RetryState


class Retry(RetryBase):
    """Runs a call again, after a wait, when it raises a retryable error or gives a bad result.

    When the attempts run out, the caller gets the last error itself. Iterating over a retry gives
    the block form: `for attempt in retry:` (or `async for`), then `with attempt:`.
    """

    __slots__ = ()

    kind = "retry"
    settings_type = RetrySettings
    repeats_calls = True

    def __iter__(self) -> Attempts:
        return Attempts(RetryState(self, None, (), {}, returns=False))

    __aiter__ = __iter__

    def after_first_error(
        self, fn: Fn, error: Exception, args: Args, kwargs: Kwargs
    ) -> RetryState | None:
        series = RetryState(self, fn, args, kwargs, has_started=True)
        return series if series.after_error(error) else None

    def compile_chain(self, shape: Shape, rest: Sequence[Guard]) -> CompiledChain:
        inner = chain(rest, shape)
        if shape is Shape.PLAIN:
            plan = CompiledChain(partial(self._repeat, inner))
        elif shape is Shape.COROUTINE:
            plan = CompiledChain(partial(self._repeat_async, inner))
        else:
            return CompiledChain(wrap_stream(shape, partial(self._stream_tries, inner)))
        plan.retry, plan.inner = self, inner
        return plan

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        return self.compile_chain(shape, rest).link

    def _repeat(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, series: RetryState | None = None
    ) -> Any:
        if series is None and (self.success_counter is None or RUNNING):
            series = RetryState(self, fn, args, kwargs)
            if series.budget is not None:
                with CreditScope(series.budget):
                    return self._repeat(inner, fn, args, kwargs, series)
        while True:
            if series is not None:
                if series.failures and not block(series.wait()):
                    return series.conclude()
                series.start_attempt()
            try:
                result = inner(fn, args, kwargs)
            except Exception as error:
                series = series or RetryState(self, fn, args, kwargs, has_started=True)
                if series.after_error(error):
                    continue
                if not series.has_replacement:
                    raise
            except BaseException as interruption:
                if series is not None:
                    series.interrupt(interruption)
                raise
            else:
                if series is None:
                    next(self._succeeded_at_once)
                if series is None or not series.after_result(result):
                    return result
                continue
            return series.conclude()

    async def _repeat_async(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, series: RetryState | None = None
    ) -> Any:
        if series is None and (self.success_counter is None or RUNNING):
            series = RetryState(self, fn, args, kwargs)
            if series.budget is not None:
                with CreditScope(series.budget):
                    return await self._repeat_async(inner, fn, args, kwargs, series)
        while True:
            if series is not None:
                if series.failures and not await wait(series.wait()):
                    return series.conclude()
                series.start_attempt()
            try:
                result = await inner(fn, args, kwargs)
            except Exception as error:
                series = series or RetryState(self, fn, args, kwargs, has_started=True)
                if series.after_error(error):
                    continue
                if not series.has_replacement:
                    raise
            except BaseException as interruption:
                if series is not None:
                    series.interrupt(interruption)
                raise
            else:
                if series is None:
                    next(self._succeeded_at_once)
                if series is None or not series.after_result(result):
                    return result
                continue
            return series.conclude()

    def _stream_tries(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, series: RetryState | None = None
    ) -> StreamAttempts:
        series = series or RetryState(self, fn, args, kwargs, returns=False)
        is_first = True
        while True:
            attempt = StreamAttempt(series, waits=not is_first)
            yield attempt, partial(inner, fn, args, kwargs)
            if not attempt._again:
                return
            is_first = False

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Guard]
    ) -> tuple[Guard | None, Sequence[Guard]]:
        return _Continued(self, unfinished.states.pop(self, None)), rest


class _Continued(Guard):
    """A retry around a stream that one of its attempts has opened."""

    __slots__ = ("_retry", "_series")

    def __init__(self, retry: Retry, series: RetryState | None) -> None:
        self._retry, self._series = retry, series

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)

        def tries(fn: Fn, args: Args, kwargs: Kwargs) -> StreamAttempts:
            series = self._series or RetryState(
                self._retry, fn, args, kwargs, returns=False, has_started=True
            )
            return self._retry._stream_tries(inner, fn, args, kwargs, series)

        return wrap_stream(shape, tries)
