"""Adapts the actuator to ASGI and WSGI servers: reads request bodies and sends responses."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from wsgiref.types import StartResponse, WSGIEnvironment

from seawall.core.waits import Steps, block, wait
from seawall.web.actuator.messages import (
    MAX_BODY_BYTES,
    Awaited,
    HTTPError,
    Request,
    Response,
    Stream,
)
from seawall.web.http import ASGIHead, Message, Receive, Send, WSGIHead, response_start, status_line

Responder = Callable[[Request], Steps[Response]]

_TRUNCATED = "the body ended early"


def _read_asgi_body(receive: Receive) -> Steps[bytes]:
    body, more = b"", True
    while more and len(body) <= MAX_BODY_BYTES:
        message = yield Awaited(receive())
        if message["type"] != "http.request":
            raise HTTPError(400, _TRUNCATED)
        body, more = body + message.get("body", b""), message.get("more_body", False)
    return body[: MAX_BODY_BYTES + 1]


def _read_wsgi_body(environ: WSGIEnvironment) -> Steps[bytes]:
    yield from ()  # As a generator, this reads nothing until the caller has been authenticated.
    stream, declared = environ["wsgi.input"], environ.get("CONTENT_LENGTH") or ""
    if not declared and "HTTP_TRANSFER_ENCODING" not in environ:
        return b""
    if not declared and environ.get("wsgi.input_terminated"):
        return bytes(stream.read(MAX_BODY_BYTES + 1))
    if not declared.isdecimal() or len(declared) > 20:
        raise HTTPError(411, "the body needs a valid Content-Length")
    wanted = min(int(declared), MAX_BODY_BYTES + 1)
    if len(body := bytes(stream.read(wanted))) < wanted:
        raise HTTPError(400, _TRUNCATED)
    return body


async def serve_asgi(
    respond: Responder,
    loop: asyncio.AbstractEventLoop | None,
    scope: Message,
    receive: Receive,
    send: Send,
) -> None:
    """Handle one ASGI connection. `loop` is the event loop on which async health checks run."""
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    if scope["type"] != "http":
        await send({"type": "websocket.close"})
        return
    request = Request(ASGIHead(scope), _read_asgi_body(receive), loop)
    response = await wait(respond(request))
    body = response.body
    try:
        await send(response_start(response.status, response.all_headers()))
        if request.method != "HEAD" and not isinstance(body, bytes):
            await _send_stream(body, receive, send)
        has_bytes = request.method != "HEAD" and isinstance(body, bytes)
        await send({"type": "http.response.body", "body": body if has_bytes else b""})
    finally:
        if not isinstance(body, bytes):
            body.close()


async def _send_stream(stream: Stream, receive: Receive, send: Send) -> None:
    """Send the parts of a stream until it ends or the client disconnects."""

    async def until_disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    listening = asyncio.create_task(until_disconnected())
    try:
        while not listening.done() and (part := await wait(stream.next())) is not None:
            await send({"type": "http.response.body", "body": part, "more_body": True})
    finally:
        listening.cancel()


class _BodyIterator:
    """A streamed WSGI body. A generator would skip its clean-up if closed before it started."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.close = stream, stream.close

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: block(self._stream.next()), None)


def serve_wsgi(
    respond: Responder, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    """Handle one WSGI request."""
    request = Request(WSGIHead(environ), _read_wsgi_body(environ), loop=None)
    response = block(respond(request))
    start_response(status_line(response.status), response.all_headers())
    if isinstance(response.body, bytes):
        return [] if request.method == "HEAD" else [response.body]
    if request.method == "HEAD":
        response.body.close()
        return []
    return _BodyIterator(response.body)
