"""The adapter for a requests `Session`."""

from functools import partial
from typing import Any
from urllib.parse import urlsplit

import requests
from urllib3 import Timeout

from seawall.clients.exchange import SyncExchange
from seawall.clients.request import OutgoingRequest, shorter, unguarded
from seawall.clients.router import Router


def install(session: Any, router: Router, library: Any) -> None:
    # Wrapping `get_adapter` also covers the transport adapters that are mounted later.
    get_adapter = unguarded(session, "get_adapter")
    session.get_adapter = lambda url: _GuardedAdapter(get_adapter(url), router)


class _GuardedAdapter:
    """Wraps a transport adapter of requests. It guards `send`, and forwards everything else."""

    def __init__(self, adapter: Any, router: Router) -> None:
        vars(self).update(_adapter=adapter, _router=router)

    def send(self, request: Any, **options: Any) -> Any:
        outgoing = _RequestsRequest(partial(self._adapter.send, request), request, options)
        response = SyncExchange(outgoing, self._router).run()
        response.connection = self  # Digest authentication sends its second request through this.
        return response

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._adapter, name, value)


class _RequestsRequest(OutgoingRequest):
    __slots__ = ("_options", "_send", "request", "streams")

    def __init__(self, send: Any, request: Any, options: dict[str, Any]) -> None:
        self._send, self.request, self._options = send, request, options
        self.streams = bool(options.get("stream"))

    def address(self) -> tuple[str, str, int | None]:
        url = urlsplit(self.request.url)
        return url.scheme, url.hostname or "", url.port

    def body_is_in_memory(self) -> bool:
        return isinstance(self.request.body, str | bytes | bytearray | memoryview | None)

    def send(self, seconds: float | None) -> Any:
        if seconds is None:
            return self._send(**self._options)
        own = self._options.get("timeout")
        if isinstance(own, Timeout):
            own = own.clone()
            own.total = shorter(own.total if isinstance(own.total, int | float) else None, seconds)
        else:
            connect, read = own if isinstance(own, tuple) else (own, own)
            own = shorter(connect, seconds), shorter(read, seconds)
        return self._send(**{**self._options, "timeout": own})

    def load(self, response: Any) -> Any:
        return response.content

    def close(self, response: Any) -> None:
        response.close()

    def adopt(self, answer: Any) -> bool:
        is_response = isinstance(answer, requests.Response)
        if is_response and answer.request is None:
            answer.request, answer.url = self.request, self.request.url
        return is_response
