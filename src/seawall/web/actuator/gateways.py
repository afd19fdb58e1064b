"""Carries requests and replies to and from ASGI and WSGI servers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeAlias
from wsgiref.types import StartResponse, WSGIEnvironment

from seawall.core.waits import block, wait
from seawall.web.actuator.messages import MAX_BODY_BYTES, HTTPError, Request, Responder, Stream

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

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
    prefix = scope.get("root_path", "").rstrip("/")
    request = Request(
        method=scope["method"],
        prefix=prefix,
        path=("/" + scope["path"].removeprefix(prefix + "/").lstrip("/")),
        query=scope.get("query_string", b"").decode("latin-1"),
        headers={k.decode("latin-1").lower(): v.decode("latin-1") for k, v in scope["headers"]},
        client=(scope.get("client") or (None,))[0],
        body=_AsgiBody(receive),
        loop=loop,
    )
    reply = await wait(respond(request))
    body = reply.body
    try:
        headers = [(name.encode(), value.encode()) for name, value in reply.all_headers()]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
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
    request = Request(
        method=environ["REQUEST_METHOD"],
        prefix=_decoded(environ.get("SCRIPT_NAME", "")).rstrip("/"),
        path=_decoded(environ.get("PATH_INFO", "")),
        query=environ.get("QUERY_STRING", ""),
        headers={
            key.removeprefix("HTTP_").replace("_", "-").lower(): value
            for key, value in environ.items()
            if key.startswith(("HTTP_", "CONTENT_"))
        },
        client=environ.get("REMOTE_ADDR"),
        body=_WsgiBody(environ),
        loop=None,
    )
    reply = block(respond(request))
    start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", reply.all_headers())
    if isinstance(reply.body, bytes):
        return [] if request.method == "HEAD" else [reply.body]
    if request.method == "HEAD":
        reply.body.close()
        return []
    return _BodyIterator(reply.body)


def _decoded(path: str) -> str:
    """WSGI hands over the bytes of a path as Latin-1."""
    return path.encode("latin-1").decode(errors="replace")
