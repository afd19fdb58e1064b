"""Carries requests and replies to and from ASGI and WSGI servers."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIEnvironment

from seawall.core.waits import block, wait
from seawall.web.actuator.messages import MAX_BODY_BYTES, HTTPError, Request, Responder, Stream
from seawall.web.http import ASGIHead, Message, Receive, Send, WSGIHead, response_start, status_line

_CUT_SHORT = "the body ended early"


class _AsgiBody(NamedTuple):
    receive: Receive

    def block(self) -> bytes:
        raise NotImplementedError

    async def wait(self) -> bytes:
        body, more = b"", True
        while more and len(body) <= MAX_BODY_BYTES:
            message = await self.receive()
            if message["type"] != "http.request":
                raise HTTPError(400, _CUT_SHORT)
            body, more = body + message.get("body", b""), message.get("more_body", False)
        return body[: MAX_BODY_BYTES + 1]


class _WsgiBody(NamedTuple):
    environ: WSGIEnvironment

    def block(self) -> bytes:
        stream, declared = self.environ["wsgi.input"], self.environ.get("CONTENT_LENGTH") or ""
        if not declared and "HTTP_TRANSFER_ENCODING" not in self.environ:
            return b""
        if not declared and self.environ.get("wsgi.input_terminated"):
            return bytes(stream.read(MAX_BODY_BYTES + 1))
        if not declared.isdecimal() or len(declared) > 20:
            raise HTTPError(411, "the body needs a valid Content-Length")
        wanted = min(int(declared), MAX_BODY_BYTES + 1)
        if len(body := bytes(stream.read(wanted))) < wanted:
            raise HTTPError(400, _CUT_SHORT)
        return body

    async def wait(self) -> bytes:
        raise NotImplementedError


async def serve_asgi(
    respond: Responder,
    loop: asyncio.AbstractEventLoop | None,
    scope: Message,
    receive: Receive,
    send: Send,
) -> None:
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    if scope["type"] != "http":
        await send({"type": "websocket.close"})
        return
    request = Request(ASGIHead(scope), _AsgiBody(receive), loop)
    reply = await wait(respond(request))
    body = reply.body
    try:
        await send(response_start(reply.status, reply.all_headers()))
        if request.method != "HEAD" and not isinstance(body, bytes):
            await _relay(body, receive, send)
        whole = request.method != "HEAD" and isinstance(body, bytes)
        await send({"type": "http.response.body", "body": body if whole else b""})
    finally:
        if not isinstance(body, bytes):
            body.close()


async def _relay(stream: Stream, receive: Receive, send: Send) -> None:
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
    """Not a generator, whose clean-up would be skipped if it were closed before it started."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.close = stream, stream.close

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: block(self._stream.next()), None)


def serve_wsgi(
    respond: Responder, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    request = Request(WSGIHead(environ), _WsgiBody(environ), loop=None)
    reply = block(respond(request))
    start_response(status_line(reply.status), reply.all_headers())
    if isinstance(reply.body, bytes):
        return [] if request.method == "HEAD" else [reply.body]
    if request.method == "HEAD":
        reply.body.close()
        return []
    return _BodyIterator(reply.body)
