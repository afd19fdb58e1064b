"""The adapter for gRPC's asyncio channels: an interceptor that runs before the channel's own."""

import asyncio
from collections.abc import Callable
from typing import Any

from seawall.clients.sdk.call import AsyncSdkCall
from seawall.clients.sdk.grpc_calls import GrpcCall, check_no_tokens
from seawall.clients.sdk.open_results import AsyncOpenResult, Hold
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.streams import AsyncItems, AsyncSdkStream
from seawall.core.unfinished import start_in_background

_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


def install(channel: Any, protection: Protection, library: Any) -> Any:
    check_no_tokens(protection)
    interceptor = _Interceptor(protection)
    # gRPC takes interceptors only when it creates a channel.
    for kind in _KINDS:
        getattr(channel, f"_{kind}_interceptors").insert(0, interceptor)
    channel._seawall = protection
    return channel


class _Interceptor:
    """Runs each call through the policies. gRPC runs these methods in a task of their own."""

    def __init__(self, protection: Protection) -> None:
        self._protection = protection

    async def intercept_unary_unary(self, start: Any, details: Any, request: Any) -> Any:
        call = _UnaryCall(self._protection, start, details, request, False)
        reply = await call.run()
        # gRPC's call has the status and the metadata. gRPC wraps a fallback's reply by itself.
        return next((rpc for each, rpc in reversed(call.replies) if each is reply), reply)

    async def intercept_stream_unary(self, start: Any, details: Any, requests: Any) -> Any:
        # The caller cannot write until this method returns, so it must not wait for the reply.
        result = await _UploadCall(self._protection, start, details, requests, True).run()
        if not isinstance(result, AsyncOpenResult):
            return result
        rpc = await (hold := Hold(result)).start_async()
        rpc.add_done_callback(lambda done: start_in_background(_end(hold, done)))
        return rpc

    async def intercept_unary_stream(self, start: Any, details: Any, request: Any) -> Any:
        return await self._stream(_StreamCall(self._protection, start, details, request, False))

    async def intercept_stream_stream(self, start: Any, details: Any, requests: Any) -> Any:
        return await self._stream(_StreamCall(self._protection, start, details, requests, True))

    async def _stream(self, call: "_Call") -> Any:
        result = await call.run()
        return _Replies(result) if isinstance(result, AsyncItems) else result


async def _end(hold: Hold, rpc: Any) -> None:
    try:
        if not rpc.cancelled():
            await rpc
    except Exception as error:
        await hold.end_async(error)
    finally:
        await hold.end_async()


class _Call(AsyncSdkCall, GrpcCall):
    """One remote call. `start` is the rest of the channel's interceptors."""

    def __init__(
        self,
        protection: Protection,
        start: Callable[..., Any],
        details: Any,
        message: Any,
        streams_requests: bool,
    ) -> None:
        method = details.method.decode() if isinstance(details.method, bytes) else details.method
        super().__init__(
            protection, method, message, details.timeout, details.metadata, streams_requests
        )
        self._continuation, self._details = start, details
        #: Each reply that has come, with gRPC's object for its call.
        self.replies: list[tuple[Any, Any]] = []

    async def _start(self, seconds: float | None) -> Any:
        details = self._details._replace(timeout=self.timeout(seconds))
        return await self._continuation(details, self.request.params)


class _UnaryCall(_Call):
    async def send(self, seconds: float | None, usage: Usage) -> Any:
        rpc = await self._start(seconds)
        self.replies.append((reply := await rpc, rpc))
        return reply


class _UploadCall(_Call):
    async def send(self, seconds: float | None, usage: Usage) -> Any:
        rpc = await self._start(seconds)

        async def cancel() -> None:
            rpc.cancel()

        return AsyncOpenResult(rpc, cancel)


class _StreamCall(_Call):
    async def send(self, seconds: float | None, usage: Usage) -> Any:
        rpc = await self._start(seconds)
        return AsyncItems(self, self.stream_state, rpc, usage, rpc.cancel)


class _Replies(AsyncSdkStream):
    """A stream of replies, which the caller stops with `cancel`. To gRPC it is the call itself."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._cancel if name == "cancel" else super().__getattr__(name)

    async def __anext__(self) -> Any:
        if self._state.is_closed and self._state.stream.cancelled():
            raise asyncio.CancelledError  # As gRPC's own stream does.
        return await super().__anext__()

    def _cancel(self) -> bool:
        # gRPC also calls this when its call object is dropped, perhaps after the loop has ended.
        was_cancelled = bool(self._state.stream.cancel())
        if was_cancelled:
            self._mark_closed()
            if not start_in_background(closing := self.close()):
                closing.close()
        return was_cancelled
