"""`Retry`: runs a call again after a failure.

This file has the loops: one for functions, one for coroutines and one for generators. `RetryState`
decides after each attempt whether another follows, and how long to wait.

For speed, a decorated function's wrapper usually makes the first attempt itself
(`core/wrappers.py`). If that fails, it calls `after_first_error`, and passes the state to the loop.

See `core/shapes.py` for *link* and `Shape`, and `core/abandoned.py` for *abandoned*.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from seawall.core import attempt_number
from seawall.core.abandoned import NEEDS_STATE, RUNNING
from seawall.core.guard import Guard, chain
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape
from seawall.core.streams import StreamAttempts, wrap_stream
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import block
from seawall.core.wrappers import CompiledChain
from seawall.policies.budget.policy import CreditScope
from seawall.policies.retry.attempts import Attempts, StreamAttempt
from seawall.policies.retry.base import RetryBase
from seawall.policies.retry.settings import RetrySettings
from seawall.policies.retry.state import RetryState


class Retry(RetryBase):
    """Runs a call again, after a wait, when it raises a retryable error or returns a bad result.

    When no attempts are left, the caller gets the last error itself.

    To retry a block, write `for attempt in retry:` (or `async for`), and inside it `with attempt:`.
    """

    __slots__ = ()

    kind = "retry"
    settings_type = RetrySettings
    repeats_calls = True

    def __iter__(self) -> Attempts:
        return Attempts(RetryState(self, None, (), {}, can_return=False))

    __aiter__ = __iter__

    def after_first_error(
        self, fn: Fn, error: Exception, args: Args, kwargs: Kwargs
    ) -> RetryState | None:
        """Record the first attempt's error. Returns the state to continue with, or `None`."""
        state = RetryState(self, fn, args, kwargs, has_started=True)
        return state if state.after_error(error) else None

    def compile_chain(self, shape: Shape, rest: Sequence[Guard]) -> CompiledChain:
        inner = chain(rest, shape)
        if shape is Shape.PLAIN:
            compiled = CompiledChain(partial(self._repeat, inner))
        elif shape is Shape.COROUTINE:
            compiled = CompiledChain(partial(self._repeat_async, inner))
        else:
            return CompiledChain(wrap_stream(shape, partial(self._stream_attempts, inner)))
        compiled.retry, compiled.inner = self, inner
        return compiled

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        return self.compile_chain(shape, rest).link

    def _repeat(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, state: RetryState | None = None
    ) -> Any:
        """Make attempts until `RetryState` stops them. `inner` is the link that makes one."""
        # For speed, `state` is usually created only after a failure. It is needed from the start if
        # a success has to be examined (`success_counter` is `None`), or if `_needs_state` says so.
        if state is None and (self.success_counter is None or (NEEDS_STATE and _needs_state())):
            state = RetryState(self, fn, args, kwargs)
            if state.budget is not None:
                with CreditScope(state.budget):
                    return self._repeat(inner, fn, args, kwargs, state)
        while True:
            if state is not None:
                if state.failures and not block(state.wait()):
                    return state.final_outcome()
                state.start_attempt()
            try:
                result = inner(fn, args, kwargs)
            except Exception as error:
                state = state or RetryState(self, fn, args, kwargs, has_started=True)
                if state.after_error(error):
                    continue
                if not state.has_replacement:  # Else the caller gets another attempt's outcome.
                    raise
            except BaseException as interruption:
                if state is not None:
                    state.interrupt(interruption)
                raise
            else:
                if state is None:
                    next(self._successes_without_retry)  # Adds one to the counter.
                if state is None or not state.after_result(result):
                    return result
                continue
            return state.final_outcome()

    async def _repeat_async(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, state: RetryState | None = None
    ) -> Any:
        """The same loop as `_repeat`, for coroutines."""
        if state is None and (self.success_counter is None or (NEEDS_STATE and _needs_state())):
            state = RetryState(self, fn, args, kwargs)
            if state.budget is not None:
                with CreditScope(state.budget):
                    return await self._repeat_async(inner, fn, args, kwargs, state)
        while True:
            if state is not None:
                if state.failures and not await state.wait_async():
                    return state.final_outcome()
                state.start_attempt()
            try:
                result = await inner(fn, args, kwargs)
            except Exception as error:
                state = state or RetryState(self, fn, args, kwargs, has_started=True)
                if state.after_error(error):
                    continue
                if not state.has_replacement:
                    raise
            except BaseException as interruption:
                if state is not None:
                    state.interrupt(interruption)
                raise
            else:
                if state is None:
                    next(self._successes_without_retry)
                if state is None or not state.after_result(result):
                    return result
                continue
            return state.final_outcome()

    def _stream_attempts(
        self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs, state: RetryState | None = None
    ) -> StreamAttempts:
        """Yield the attempts at a generator, for as long as the last one is to be retried."""
        state = state or RetryState(self, fn, args, kwargs, can_return=False)
        is_first = True
        while True:
            attempt = StreamAttempt(state, waits=not is_first)
            yield attempt, partial(inner, fn, args, kwargs)
            if not attempt.should_retry:
                return
            is_first = False

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Guard]
    ) -> tuple[Guard | None, Sequence[Guard]]:
        return _StreamRetry(self, unfinished.states.pop(self, None)), rest


def _needs_state() -> bool:
    """Whether abandoned work runs in this process, or the caller is inside a later attempt."""
    return bool(RUNNING) or attempt_number.innermost() is not None


class _StreamRetry(Guard):
    """Continues a call's retry around the stream that one of its attempts has returned."""

    __slots__ = ("_retry", "_state")

    def __init__(self, retry: Retry, state: RetryState | None) -> None:
        self._retry, self._state = retry, state

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)

        def attempts(fn: Fn, args: Args, kwargs: Kwargs) -> StreamAttempts:
            state = self._state or RetryState(
                self._retry, fn, args, kwargs, can_return=False, has_started=True
            )
            return self._retry._stream_attempts(inner, fn, args, kwargs, state)

        return wrap_stream(shape, attempts)
