"""What a protected `grpc.aio` stub returns for a method with one request and one reply.

gRPC's interceptors run each call in one more task, which costs more than all the policies. So a
call that is awaited at once runs in the caller's task. Any other call gets a task on the next
iteration of the loop, because gRPC sends a call even if nobody awaits it.
"""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import grpc

from seawall.clients.attempts import UsageError
from seawall.clients.sdk.call import AsyncSdkCall
from seawall.clients.sdk.grpc_calls import GrpcCall, Method
from seawall.clients.sdk.request import Usage
from seawall.core.shapes import Shape
from seawall.core.unfinished import start_in_background

_COROUTINE = Shape.COROUTINE  # Reading an enum's member is slow.
_CANCELLED = "Locally cancelled by application!"  # gRPC's own details for this case.


class UnaryMethod(Method, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[misc]
    """One method of a stub."""

    loop: asyncio.AbstractEventLoop
    #: The calls of the whole channel that have not ended.
    open_calls: set["UnaryCall"]

    def __call__(self, request: Any, **options: Any) -> "UnaryCall":
        return UnaryCall(self, _Attempts(self, request, options))


class _Attempts(AsyncSdkCall, GrpcCall):
    #: gRPC's own call object for each attempt.
    rpcs: list[Any]

    def send(self, seconds: float | None, usage: Usage) -> Any:
        is_timed = seconds is not None or self._ends_at is not None
        options = self._timed_options(seconds) if is_timed else self.options
        self.rpcs.append(rpc := self.inner(self.request.params, **options))
        return rpc


class UnaryCall(grpc.aio.UnaryUnaryCall):  # type: ignore[misc]
    """The call object that the caller gets. It covers all attempts, with gRPC's interface."""

    __slots__ = (
        *("_attempts", "_callbacks", "_context", "_error", "_is_cancelled", "_is_done"),
        *("_method", "_reply", "_start", "_task"),
    )

    def __init__(self, method: UnaryMethod, attempts: _Attempts) -> None:
        self._method, self._attempts, self._context = method, attempts, copy_context()
        attempts.rpcs = []
        # The task that runs the policies. It may be the caller's.
        self._task: asyncio.Task[Any] | None = None
        self._is_done = self._is_cancelled = False
        self._reply: Any = None
        self._error: BaseException | None = None
        self._callbacks: Sequence[Callable[[Any], object]] = ()
        self._start = method.loop.call_soon(self._start_task, context=self._context)
        method.open_calls.add(self)

    def __await__(self) -> Generator[Any, None, Any]:
        # A call keeps the deadline and the trace of the code that made it.
        if self._task is not None or self._is_done or copy_context() != self._context:
            return (yield from self._join().__await__())
        self._start.cancel()
        self._task = task = asyncio.current_task(self._method.loop)
        attempts = self._attempts
        # This is `attempts.run()`, without its coroutine.
        try:
            guarded = attempts.guard.wrap_unchecked(attempts, _COROUTINE)
            self._reply = yield from guarded(attempts.request).__await__()
            return self._reply
        except UsageError as carrier:
            self._error = carrier.args[0]
        except BaseException as error:
            self._error = error
            raise
        finally:
            attempts.has_returned = True
            if self._is_cancelled and task is not None:
                task.uncancel()  # `cancel` meant this call, and not the task that awaits it.
            self._finish()
        raise self._error

    def cancel(self) -> bool:
        if self._is_done or self._is_cancelled:
            return False
        self._is_cancelled = True
        if self._task is not None:
            return self._task.cancel()
        self._start.cancel()
        self._error = asyncio.CancelledError()
        self._finish()
        return True

    def cancelled(self) -> bool:
        if isinstance(self._error, grpc.aio.AioRpcError):
            return self._error.code() is grpc.StatusCode.CANCELLED
        return self._is_cancelled or isinstance(self._error, asyncio.CancelledError)

    def done(self) -> bool:
        return self._is_done or self._is_cancelled

    def time_remaining(self) -> float | None:
        return self._attempts.timeout(None)

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        if self._is_done:
            callback(self)
        else:
            self._callbacks = [*self._callbacks, callback]

    async def code(self) -> Any:
        return await self._status("code", grpc.StatusCode.OK, grpc.StatusCode.CANCELLED)

    async def details(self) -> Any:
        return await self._status("details", "", _CANCELLED)

    async def debug_error_string(self) -> Any:
        return await self._status("debug_error_string", "", "")

    async def initial_metadata(self) -> Any:
        return await self._status("initial_metadata", empty := grpc.aio.Metadata(), empty)

    async def trailing_metadata(self) -> Any:
        return await self._status("trailing_metadata", empty := grpc.aio.Metadata(), empty)

    async def wait_for_connection(self) -> None:
        await self

    def ended(self) -> "asyncio.Future[None]":
        """Return a future that is done when the call is."""
        future = self._method.loop.create_future()
        self.add_done_callback(lambda _: None if future.done() else future.set_result(None))
        return future

    async def _status(self, name: str, if_fallback: Any, if_cancelled: Any) -> Any:
        """Wait for the end, and return what gRPC's method `name` says about the last attempt."""
        await self.ended()
        if isinstance(self._error, asyncio.CancelledError):
            return if_cancelled
        if isinstance(self._error, grpc.aio.AioRpcError):
            value = getattr(self._error, name)()
            return if_cancelled if value is None else value
        if self._error is not None:
            raise self._error
        for rpc in reversed(self._attempts.rpcs):
            has_replied = rpc.done() and await rpc.code() is grpc.StatusCode.OK
            if has_replied and await rpc is self._reply:
                return await getattr(rpc, name)()
        return if_fallback

    async def _join(self) -> Any:
        """Return the outcome of a call that runs in another task."""
        try:
            await self.ended()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._error is not None:
            raise self._error
        return self._reply

    def _start_task(self) -> None:
        start_in_background(self._run_alone())

    async def _run_alone(self) -> None:
        self._context = copy_context()
        with suppress(Exception, asyncio.CancelledError):  # The caller gets it from `_join`.
            await self

    def _finish(self) -> None:
        self._is_done, self._task = True, None
        self._method.open_calls.discard(self)
        for callback in self._callbacks:
            self._method.loop.call_soon(callback, self)
        self._callbacks = ()
