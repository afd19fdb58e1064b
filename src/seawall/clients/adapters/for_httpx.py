"""The adapter for the sync and async clients of httpx and httpx2."""

import copy
import functools
from contextvars import ContextVar
from typing import Any

from seawall.clients.exchange import AsyncExchange, SyncExchange
from seawall.clients.request import OutgoingRequest, shorter, unguarded
from seawall.clients.router import Router

_TIMEOUTS = ("connect", "read", "write", "pool")

# Only `send` knows whether the caller streams, and it does not tell the layers below.
_STREAMS: ContextVar[bool] = ContextVar("seawall.httpx.streams", default=True)


def install(client: Any, router: Router, library: Any) -> None:
    # Wrapping the transport also needs private names, and would miss the client's proxies.
    send, send_one = unguarded(client, "send"), unguarded(client, "_send_single_request")

    def guarded_send(request: Any, **options: Any) -> Any:
        token = _STREAMS.set(options.get("stream", False))
        try:
            return send(request, **options)
        finally:
            _STREAMS.reset(token)

    async def guarded_send_async(request: Any, **options: Any) -> Any:
        token = _STREAMS.set(options.get("stream", False))
        try:
            return await send(request, **options)
        finally:
            _STREAMS.reset(token)

    def exchange(request: Any) -> Any:
        if is_async:
            return AsyncExchange(_AsyncHttpxRequest(library, send_one, request), router).run()
        return SyncExchange(_HttpxRequest(library, send_one, request), router).run()

    is_async = isinstance(client, library.AsyncClient)
    client.send = functools.wraps(client.send)(guarded_send_async if is_async else guarded_send)
    client._send_single_request = exchange


class _HttpxRequest(OutgoingRequest):
    __slots__ = ("_library", "_send", "request", "streams")

    def __init__(self, library: Any, send: Any, request: Any) -> None:
        self._library, self._send, self.request = library, send, request
        self.streams = _STREAMS.get()

    def address(self) -> tuple[str, str, int | None]:
        url = self.request.url
        return url.scheme, url.raw_host.decode("ascii"), url.port

    def body_is_in_memory(self) -> bool:
        stream = self.request.stream
        if isinstance(stream, self._library.ByteStream):
            return True
        fields = getattr(stream, "fields", None)  # A multipart form.
        return fields is not None and all(
            isinstance(getattr(field, "file", b""), str | bytes) for field in fields
        )

    def send(self, seconds: float | None) -> Any:
        request = self.request
        if seconds is not None:
            # On a copy, because the next attempt and the next redirect have deadlines of their own.
            own = request.extensions.get("timeout", {})
            timeouts = {kind: shorter(own.get(kind), seconds) for kind in _TIMEOUTS}
            request = copy.copy(request)
            request.stream = self.request.stream
            request.extensions = {**self.request.extensions, "timeout": timeouts}
        return self._send(request)

    def load(self, response: Any) -> Any:
        return response.read()

    def close(self, response: Any) -> Any:
        return response.close()

    def adopt(self, answer: Any) -> bool:
        if is_response := isinstance(answer, self._library.Response):
            answer.request = self.request
        return is_response


class _AsyncHttpxRequest(_HttpxRequest):
    __slots__ = ()

    def load(self, response: Any) -> Any:
        return response.aread()

    def close(self, response: Any) -> Any:
        return response.aclose()
