"""Parses ASGI and WSGI requests into one form, for seawall's HTTP API and its middleware.

Nothing here reads a request's body. Headers are parsed only when somebody asks for one, because
the middleware sees every request and most limits need no header.
"""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeAlias

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


class RequestHead:
    """A request without its body.

    `prefix` is where the application is mounted, and `path` is the rest. Both are decoded. `peer`
    is the address that the server saw, and `raw` is the ASGI scope or the WSGI environ.
    """

    method: str
    prefix: str
    path: str
    query: str
    peer: str | None
    raw: MutableMapping[str, Any]

    @cached_property
    def headers(self) -> dict[str, str]:
        """All headers, by lower-case name. The values of a repeated header are joined."""
        raise NotImplementedError

    def header(self, name: str) -> str | None:
        """Return one header's value, or `None`."""
        return self.headers.get(name.lower())


class ASGIHead(RequestHead):
    """The head of the request in an ASGI scope of the type `http`."""

    def __init__(self, scope: Message) -> None:
        path, prefix = scope["path"], scope.get("root_path", "").rstrip("/")
        # Some servers and routers include the prefix in the path, and others do not.
        if prefix and f"{path}/".startswith(f"{prefix}/"):
            path = path[len(prefix) :]
        self.method, self.prefix, self.path = scope["method"].upper(), prefix, path or "/"
        self.query = scope.get("query_string", b"").decode("latin-1")
        self.peer, self.raw = (scope.get("client") or (None,))[0], scope

    @cached_property
    def headers(self) -> dict[str, str]:
        values: dict[str, list[str]] = {}
        for name, value in self.raw["headers"]:
            values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        # HTTP/2 may send each cookie in its own header, and a comma does not separate cookies.
        return {name: ("; " if name == "cookie" else ",").join(values[name]) for name in values}


class WSGIHead(RequestHead):
    """The head of the request in a WSGI environ. The server has joined repeated headers."""

    def __init__(self, environ: MutableMapping[str, Any]) -> None:
        self.method, self.query = environ["REQUEST_METHOD"].upper(), environ.get("QUERY_STRING", "")
        self.prefix = _decode_path(environ.get("SCRIPT_NAME", "")).rstrip("/")
        self.path = _decode_path(environ.get("PATH_INFO", "")) or "/"
        self.peer, self.raw = environ.get("REMOTE_ADDR"), environ

    @cached_property
    def headers(self) -> dict[str, str]:
        return {
            key.removeprefix("HTTP_").replace("_", "-").lower(): value
            for key, value in self.raw.items()
            if key.startswith(("HTTP_", "CONTENT_"))
        }

    def header(self, name: str) -> str | None:
        # The middleware asks for the body's length in every request, so avoid a scan.
        key = name.upper().replace("-", "_")
        return self.raw.get(key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}")


def _decode_path(path: str) -> str:
    """WSGI passes the UTF-8 bytes of a path as Latin-1 text."""
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")


def status_line(status: int) -> str:
    """Return a status as WSGI's `start_response` takes it, such as `404 Not Found`."""
    return f"{status} {HTTPStatus(status).phrase}"


def response_start(status: int, headers: Iterable[tuple[str, str]]) -> Message:
    """Return the ASGI message that starts a response."""
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers]
    return {"type": "http.response.start", "status": status, "headers": encoded}
