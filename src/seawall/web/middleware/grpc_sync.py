"""`GrpcInterceptor`: limits the incoming calls of a blocking `grpc.server`.

Users pass it in the server's `interceptors`. It replaces each method's *behaviour* (gRPC's word for
the function that serves a call) with one that applies the policies first. A single reply is handled
as a stream of one. Under a time limit the handler runs on another thread, and the limit applies
until the first reply.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import grpc

from seawall.core.waits import block
from seawall.web.middleware.base import RequestLimits
from seawall.web.middleware.grpc_call import (
    ServerCall,
    WatchedContext,
    behaviour_of,
    with_behaviour,
)
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.threaded_response import ThreadedStream
from seawall.web.middleware.time_limit import deadline_of
from seawall.web.middleware.upload import RequestAborted

# Each reply is in a tuple of one, because a handler that has set an error code may return `None`.
_Replies = Generator[tuple[Any], None, None]


class GrpcInterceptor(RequestLimits, grpc.ServerInterceptor):  # type: ignore[misc]
    """Applies policies to the calls of a `grpc.server`.

    A rejected call ends with `RESOURCE_EXHAUSTED` or `UNAVAILABLE`, and one that times out with
    `DEADLINE_EXCEEDED`. A call holds its permits until its last reply.
    """

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        """Return the method's handler, with the policies around it."""
        handler = continuation(details)
        return None if handler is None else guard_blocking(self, details.method, handler)


def guard_blocking(limits: RequestLimits, method: str, handler: Any) -> Any:
    """Return `handler`, whose behaviour is a plain function, with the policies around it."""

    def replies(request: Any, context: Any) -> Iterator[Any]:
        watched = WatchedContext(context)
        call = ServerCall(limits, method, watched)
        if handler.request_streaming:
            request = _requests(request, call.permits)
        try:
            yield from _serve(limits, call, _run(handler, request, watched))
        except Exception as error:
            if (status := call.status_for(error)) is None:
                raise
            context.set_trailing_metadata(status.trailers)
            context.abort(status.code, status.details)

    def reply(request: Any, context: Any) -> Any:
        return next(iter(list(replies(request, context))), None)

    behaviour = replies if handler.response_streaming else reply
    # gRPC runs a behaviour that has this attribute on that pool.
    pool = getattr(behaviour_of(handler), "experimental_thread_pool", None)
    vars(behaviour)["experimental_thread_pool"] = pool
    return with_behaviour(handler, behaviour)


def _serve(limits: RequestLimits, call: ServerCall, replies: _Replies) -> Iterator[Any]:
    permits, time_limiters = call.permits, call.plan.time_limiters
    try:
        with ExitStack() as stack:
            with limits._priority_of(call.request):
                block(permits.acquire(call.request))
                with deadline_of(time_limiters, permits):
                    source: Any = replies
                    if not all(each.settings.inline for each in time_limiters):
                        source = ThreadedStream(partial(_send, replies), time_limiters[0], permits)
                    stack.callback(source.close)
                    reply = next(source, None)
            permits.end_time_limit()
            while reply is not None:
                with permits:  # The server is writing to the client.
                    yield reply[0]
                reply = next(source, None)
    except BaseException as error:
        block(call.release(error))
        raise
    block(call.release(None))


def _run(handler: Any, request: Any, context: WatchedContext) -> _Replies:
    result = behaviour_of(handler)(request, context)
    try:
        for reply in result if handler.response_streaming else (result,):
            yield (reply,)
    finally:
        if handler.response_streaming and hasattr(result, "close"):
            result.close()


def _send(replies: _Replies, send: Callable[[tuple[Any]], None]) -> None:
    with suppress(RequestAborted), closing(replies):
        for reply in replies:
            send(reply)


def _requests(requests: Iterator[Any], permits: RequestPermits) -> Iterator[Any]:
    """Yield the caller's requests. The wait for each is not the service's latency."""
    while True:
        with permits:
            try:
                request = next(requests)
            except StopIteration:
                return
        yield request
