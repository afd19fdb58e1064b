"""`AsyncGrpcInterceptor`: limits the incoming calls of a `grpc.aio` server.

Users pass it in the server's `interceptors`. It replaces each method's *behaviour* (gRPC's word for
the function that serves a call) with one that applies the policies first. A time limit applies only
until the first reply. `grpc_call.py` has the parts that the blocking server shares.

- `RequestPermits` holds a request's admission by its rate limiters, bulkheads and breakers, and
  reports its outcome to them. Inside `with permits:`, the request waits for its client, and that
  time does not count as latency.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from seawall.core.cancellation import cancel
from seawall.core.errors import TimeLimitExceeded
from seawall.core.waits import wait
from seawall.web.middleware.grpc_call import (
    GrpcLimits,
    ServerCall,
    WatchedContext,
    behaviour_of,
    with_behaviour,
)
from seawall.web.middleware.grpc_sync import guard_blocking
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.time_limit import await_start, deadline_of


class AsyncGrpcInterceptor(GrpcLimits, grpc.aio.ServerInterceptor):  # type: ignore[misc]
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
                    reply = await _run_timed(call, watched, lambda: _run(own, request, watched))
            except BaseException as error:
                await wait(call.release(error))
                if (status := call.status_for(error)) is not None:
                    await context.abort(*status)
                raise
            await wait(call.release(None))
            return reply

        return with_behaviour(handler, behaviour)


class _AsyncContext(WatchedContext):
    """It also watches the handler's reads and writes."""

    _permits: RequestPermits
    # Under a time limit: set by the first reply, and set when that reply may be sent.
    _started: "asyncio.Future[None] | None" = None
    _in_time: "asyncio.Future[bool] | None" = None

    async def read(self) -> Any:
        with self._permits:
            return await self._context.read()

    async def write(self, reply: Any) -> None:
        if self._in_time is not None:
            self._mark_started()
            if not await asyncio.shield(self._in_time):
                raise asyncio.CancelledError  # The caller has had `DEADLINE_EXCEEDED`.
            self._in_time = None
        self._permits.end_time_limit()
        with self._permits:
            await self._context.write(reply)

    def _mark_started(self, _: object = None) -> None:
        if self._started is not None and not self._started.done():
            self._started.set_result(None)


async def _run(behaviour: Any, request: Any, context: _AsyncContext) -> Any:
    if not inspect.isasyncgenfunction(behaviour):
        return await behaviour(request, context)
    async with aclosing(behaviour(request, context)) as replies:
        async for reply in replies:
            await context.write(reply)
    return None


async def _run_timed(call: ServerCall, context: _AsyncContext, run: Callable[[], Any]) -> Any:
    """Run the handler in its own task, so that the status does not wait for it to stop."""
    if not (time_limiters := call.plan.time_limiters):
        return await run()
    loop, task = asyncio.get_running_loop(), None
    context._started, context._in_time = started, in_time = (
        loop.create_future(),
        loop.create_future(),
    )
    try:
        with deadline_of(time_limiters, call.permits):
            task = asyncio.ensure_future(run())
            task.add_done_callback(context._mark_started)
            await wait(await_start(started, task, time_limiters[0], call.permits))
    except BaseException as error:
        in_time.set_result(False)
        cancels = all(each.settings.cancel_running_future for each in time_limiters)
        if task is not None and (cancels or not isinstance(error, TimeLimitExceeded)):
            cancel(task)
        raise
    in_time.set_result(True)
    return await task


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
