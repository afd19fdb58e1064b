"""Adapts the actuator to ASGI and WSGI servers: reads request bodies and sends responses.

`Actuator` passes its `respond` function to `serve_asgi` or `serve_wsgi`. So the rest of the
actuator is written once, for both kinds of server.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import closing
from wsgiref.types import StartResponse, WSGIEnvironment

from seawall.core.waits import Steps, block, wait
from seawall.web.actuator.messages import MAX_BODY_BYTES, Awaited, HTTPError, Request, Response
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
    response, is_head = await wait(respond(request)), request.method == "HEAD"
    start, body = response_start(response.status, response.all_headers()), response.body
    if isinstance(body, bytes):
        await send(start)
        await send({"type": "http.response.body", "body": b"" if is_head else body})
        return
    with closing(body):
        await send(start)
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            while not is_head and not disconnect.done():
                if (part := await wait(body.next())) is None:
                    break
                await send({"type": "http.response.body", "body": part, "more_body": True})
        finally:
            disconnect.cancel()
        await send({"type": "http.response.body", "body": b""})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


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
    return response.body
