"""`AsyncGrpcInterceptor`: limits the incoming calls of a `grpc.aio` server.

Users pass it in the server's `interceptors`. It replaces each method's *behaviour* (gRPC's word for
the function that serves a call) with one that applies the policies first. A time limit applies only
until the first reply. `grpc_call.py` has the parts that the blocking server shares.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from seawall.core.cancellation import cancel
from seawall.core.waits import wait
from seawall.web.middleware.base import RequestLimits
from seawall.web.middleware.grpc_call import (
    ServerCall,
    WatchedContext,
    behaviour_of,
    with_behaviour,
)
from seawall.web.middleware.grpc_sync import guard_blocking
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.time_limit import TimedTask


class AsyncGrpcInterceptor(RequestLimits, grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Applies policies to the calls of a `grpc.aio.server`.

    A rejected call ends with `RESOURCE_EXHAUSTED` or `UNAVAILABLE`, and one that times out with
    `DEADLINE_EXCEEDED`. A call holds its permits until its handler returns.
    """

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        """Return the method's handler, with the policies around it."""
        if (handler := await continuation(details)) is None:
            return None
        own = behaviour_of(handler)
        # gRPC runs any other function on the server's thread pool.
        if not (inspect.iscoroutinefunction(own) or inspect.isasyncgenfunction(own)):
            return guard_blocking(self, details.method, handler)

        async def behaviour(request: Any, context: Any) -> Any:
            watched = _AsyncContext(context)
            call = ServerCall(self, details.method, watched)
            watched._permits = call.permits
            if handler.request_streaming:
                request = _requests(request, call.permits)
            try:
                with self._priority_of(call.request):
                    await wait(call.permits.acquire(call.request))
                    run = partial(_run, own, request, watched)
                    if call.plan.time_limiters:
                        watched._timed = TimedTask(call.plan.time_limiters, call.permits)
                        reply = await watched._timed.run(run, lambda task, _: cancel(task))
                    else:
                        reply = await run()
            except BaseException as error:
                await wait(call.release(error))
                if (status := call.status_for(error)) is not None:
                    await context.abort(*status)
                raise
            await wait(call.release(None))
            return reply

        return with_behaviour(handler, behaviour)


class _AsyncContext(WatchedContext):
    """The context that an async handler gets. Its first `write` ends the time limit.

    Reads and writes wait for the caller. `with self._permits` keeps that time out of the latency.
    """

    _permits: RequestPermits
    _timed: TimedTask | None = None

    async def read(self) -> Any:
        with self._permits:
            return await self._context.read()

    async def write(self, reply: Any) -> None:
        if self._timed is not None and not await self._timed.may_send(is_start=True):
            raise asyncio.CancelledError  # The caller has had `DEADLINE_EXCEEDED`.
        self._permits.end_time_limit()
        with self._permits:
            await self._context.write(reply)


async def _run(behaviour: Any, request: Any, context: _AsyncContext) -> Any:
    if not inspect.isasyncgenfunction(behaviour):
        return await behaviour(request, context)
    async with aclosing(behaviour(request, context)) as replies:
        async for reply in replies:
            await context.write(reply)
    return None


async def _requests(requests: AsyncIterator[Any], permits: RequestPermits) -> AsyncIterator[Any]:
    """Yield the caller's requests. The wait for each is not the service's latency."""
    requests = aiter(requests)
    while True:
        with permits:
            try:
                request = await anext(requests)
            except StopAsyncIteration:
                return
        yield request
