"""The adapter for an aiohttp `ClientSession`."""

import asyncio
import copy
from typing import Any

import aiohttp

from seawall.clients.exchange import AsyncExchange
from seawall.clients.request import OutgoingRequest, shorter, unguarded
from seawall.clients.router import Router
from seawall.core.errors import ConfigError


def install(session: Any, router: Router, library: Any) -> None:
    if not hasattr(session, "_middlewares"):
        raise ConfigError(f"protect needs aiohttp 3.12 or newer, not {aiohttp.__version__}")
    send = unguarded(session, "_request")

    # A request's own middlewares replace the session's, so the guard is added to each request.
    def guarded_send(*args: Any, middlewares: Any = None, **options: Any) -> Any:
        own = session._middlewares if middlewares is None else middlewares
        return send(*args, middlewares=(*(own or ()), _AiohttpMiddleware(router)), **options)

    vars(session)["_request"] = guarded_send


class _AiohttpMiddleware:
    """An aiohttp middleware that guards one call of the session, and its redirects."""

    __slots__ = ("_last_failure", "_router")

    def __init__(self, router: Router) -> None:
        self._router = router
        self._last_failure: tuple[Any, Exception] | None = None

    async def __call__(self, request: Any, handler: Any) -> Any:
        last_failure, self._last_failure = self._last_failure, None
        # After a broken connection aiohttp builds the request again and tries once more, which
        # would run all the attempts of a retry a second time.
        if last_failure is not None and last_failure[0] is not request:
            raise last_failure[1]
        exchange = AsyncExchange(_AiohttpRequest(handler, request), self._router)
        try:
            return await exchange.run()
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            if any(layer.repeats_calls for layer in exchange.guard.layers()):
                self._last_failure = request, error
            raise


class _AiohttpRequest(OutgoingRequest):
    __slots__ = ("_send", "_used", "request")

    # aiohttp returns once the headers arrive. If we read the body, the caller could not stream it.
    streams = True

    def __init__(self, send: Any, request: Any) -> None:
        self._send, self.request = send, request
        self._used = False

    def address(self) -> tuple[str, str, int | None]:
        url = self.request.url
        return url.scheme, url.raw_host, url.port

    def body_is_in_memory(self) -> bool:
        return _is_in_memory(self.request.body)

    async def send(self, seconds: float | None) -> Any:
        # A request keeps the task that writes it, so attempts that overlap cannot share one.
        request = copy.copy(self.request) if self._used else self.request
        self._used = True
        # Entering the timer here makes the `total` timeout an error that a breaker records.
        # Otherwise the policies would see only a cancellation.
        with request._timer:
            try:
                async with asyncio.timeout(seconds) as limit:
                    response = await self._send(request)
            except TimeoutError as error:
                if limit.expired():
                    raise aiohttp.SocketTimeoutError("no response within the deadline") from error
                raise
        protocol = response.connection and response.connection.protocol
        if seconds is not None and protocol is not None and response.status != 101:
            protocol.read_timeout = shorter(protocol.read_timeout, seconds)
            # If the buffer is full, aiohttp itself starts the timeout, once the caller reads.
            if protocol.transport is not None and protocol.transport.is_reading():
                protocol.start_timeout()
        return response

    def close(self, response: Any) -> None:
        response.close()

    def status(self, response: Any) -> int:
        return int(response.status)

    def is_out_of_time(self, error: Exception) -> bool:
        return isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError)

    def adopt(self, answer: Any) -> bool:
        return isinstance(answer, aiohttp.ClientResponse)


def _is_in_memory(body: Any) -> bool:
    if isinstance(body, aiohttp.MultipartWriter):
        return all(_is_in_memory(part) for part, *_ in body)
    return isinstance(body, bytes | aiohttp.BytesPayload | None)
