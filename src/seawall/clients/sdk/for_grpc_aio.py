"""The adapter for gRPC's asyncio channels.

Streaming calls go through an interceptor that runs before the channel's own. Calls with one request
and one reply use faster code, in `grpc_aio_unary.py`.
"""

import asyncio
from typing import Any

from seawall.clients.sdk.call import AsyncSdkCall
from seawall.clients.sdk.grpc_aio_unary import UnaryCall, UnaryMethod
from seawall.clients.sdk.grpc_calls import GrpcCall, Method, check_no_tokens
from seawall.clients.sdk.items import AsyncItems
from seawall.clients.sdk.open_results import AsyncOpenResult, Hold
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.streams import AsyncSdkStream
from seawall.core.unfinished import start_in_background

_STREAMING_KINDS = ("unary_stream", "stream_unary", "stream_stream")


def install(channel: Any, protection: Protection, library: Any) -> Any:
    check_no_tokens(protection)
    interceptor = _Interceptor(protection)
    # gRPC takes interceptors only when it creates a channel.
    for kind in _STREAMING_KINDS:
        getattr(channel, f"_{kind}_interceptors").insert(0, interceptor)
    base = type(channel)
    open_calls: set[UnaryCall] = set()

    def unary_unary(self: Any, method: str, *args: Any, **kwargs: Any) -> UnaryMethod:
        unary = UnaryMethod(base.unary_unary(self, method, *args, **kwargs), protection, method)
        unary.loop, unary.open_calls = self._loop, open_calls
        return unary

    async def close(self: Any, grace: float | None = None) -> None:
        # gRPC does not know of a call that has not been sent yet, or is between two attempts.
        if grace and grace > 0 and open_calls:
            ends_at = self._loop.time() + grace
            await asyncio.wait([call.ended() for call in open_calls], timeout=grace)
            grace = max(ends_at - self._loop.time(), 0)
        for call in list(open_calls):
            call.cancel()
        await base.close(self, grace)

    async def leave(self: Any, *_: object) -> None:
        await self.close()

    members = {"unary_unary": unary_unary, "close": close, "__aexit__": leave}
    channel.__class__ = type(base.__name__, (base,), {**members, "_seawall": protection})
    return channel


class _Interceptor:
    """Runs each call through the policies. gRPC runs these methods in a task of their own."""

    def __init__(self, protection: Protection) -> None:
        self._protection = protection

    async def intercept_stream_unary(self, start: Any, details: Any, requests: Any) -> Any:
        # The caller cannot write until this method returns, so it must not wait for the reply.
        result = await _UploadCall(*self._arguments(start, details, requests, True)).run()
        if not isinstance(result, AsyncOpenResult):
            return result
        rpc = await (hold := Hold(result)).start_async()
        rpc.add_done_callback(lambda done: start_in_background(_end(hold, done)))
        return rpc

    async def intercept_unary_stream(self, start: Any, details: Any, request: Any) -> Any:
        return await self._stream(_StreamCall(*self._arguments(start, details, request, False)))

    async def intercept_stream_stream(self, start: Any, details: Any, requests: Any) -> Any:
        return await self._stream(_StreamCall(*self._arguments(start, details, requests, True)))

    async def _stream(self, call: "_StreamCall") -> Any:
        result = await call.run()
        return _Replies(result) if isinstance(result, AsyncItems) else result

    def _arguments(
        self, start: Any, details: Any, message: Any, streams_requests: bool
    ) -> tuple[Method, Any, dict[str, Any]]:
        """Return the arguments of a `GrpcCall`. `start` is the rest of the interceptors."""

        def inner(message: Any, timeout: float | None, metadata: Any) -> Any:
            return start(details._replace(timeout=timeout), message)

        name = details.method.decode() if isinstance(details.method, bytes) else details.method
        method = Method(inner, self._protection, name)
        method.streams_requests = streams_requests
        return method, message, {"timeout": details.timeout, "metadata": details.metadata}


async def _end(hold: Hold, rpc: Any) -> None:
    try:
        if not rpc.cancelled():
            await rpc
    except Exception as error:
        await hold.end_async(error)
    finally:
        await hold.end_async()


class _UploadCall(AsyncSdkCall, GrpcCall):
    async def send(self, seconds: float | None, usage: Usage) -> Any:
        rpc = await super().send(seconds, usage)

        async def cancel() -> None:
            rpc.cancel()

        return AsyncOpenResult(rpc, cancel)


class _StreamCall(AsyncSdkCall, GrpcCall):
    async def send(self, seconds: float | None, usage: Usage) -> Any:
        rpc = await super().send(seconds, usage)
        return AsyncItems(self, rpc, usage, rpc.cancel)


class _Replies(AsyncSdkStream):
    """A stream of replies, which the caller stops with `cancel`. To gRPC it is the call itself."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._cancel if name == "cancel" else super().__getattr__(name)

    async def __anext__(self) -> Any:
        if self._call.is_stream_closed and self._call.stream.cancelled():
            raise asyncio.CancelledError  # As gRPC's own stream does.
        return await super().__anext__()

    def _cancel(self) -> bool:
        # gRPC also calls this when its call object is dropped, perhaps after the loop has ended.
        was_cancelled = bool(self._call.stream.cancel())
        if was_cancelled:
            self._mark_closed()
            if not start_in_background(closing := self.close()):
                closing.close()
        return was_cancelled
