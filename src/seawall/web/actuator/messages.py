"""Requests and replies, the same under ASGI and WSGI."""

import json
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import parse_qsl

from seawall.core.waiting import Steps, Wait

LARGEST_BODY = 16 * 1024


class Stream(Protocol):
    """A body that comes in parts."""

    def next(self) -> Steps[bytes | None]:
        """Wait for the next part, which is `None` at the end."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Reply:
    body: bytes | Stream
    content_type: str
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)

    def all_headers(self) -> list[tuple[str, str]]:
        headers = {
            "content-type": self.content_type,
            "cache-control": "no-store",
            "x-content-type-options": "nosniff",
            "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
            **self.headers,
        }
        if isinstance(self.body, bytes):
            headers["content-length"] = str(len(self.body))
        return list(headers.items())


def as_json(content: Any, status: int = 200, content_type: str = "application/json") -> Reply:
    return Reply(json.dumps(content, separators=(",", ":")).encode(), content_type, status)


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class Refusal(Exception):
    """Ends a request with an error status."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        content = {"status": status, "error": HTTPStatus(status).phrase, "message": message}
        self.reply = Reply(as_json(content).body, "application/json", status, headers or {})


@dataclass
class Request:
    """`path` starts below the mount point, `prefix`, and the names of `headers` are in lower case.

    Waiting for `body` gives at most one byte more than `LARGEST_BODY`. `loop` is the application's
    event loop, if it is known, on which async checks run.
    """

    method: str
    prefix: str
    path: str
    query: str
    headers: Mapping[str, str]
    client: str | None
    body: Wait
    loop: AbstractEventLoop | None
    #: Who asks, once they have been let in.
    who: str | None = None
    #: The JSON object of a POST, once it has been read.
    fields: Mapping[str, Any] = field(default_factory=dict)

    def parameter(self, name: str) -> str | None:
        return dict(parse_qsl(self.query[:4096])).get(name)

    def read_fields(self) -> Steps[None]:
        body = yield self.body
        if len(body) > LARGEST_BODY:
            raise Refusal(413, f"the body may have at most {LARGEST_BODY} bytes")
        if not body:
            return
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise Refusal(415, "send the body as application/json")
        try:
            self.fields = json.loads(body)
        except (ValueError, RecursionError):
            raise Refusal(400, "the body is not valid JSON") from None
        if not isinstance(self.fields, dict):
            raise Refusal(400, "the body must be a JSON object")

    def allow_fields(self, *names: str) -> None:
        """A misspelt `for` must not turn half an hour into for ever."""
        for name in self.fields:
            if name not in names:
                raise Refusal(400, f"there is no field {name[:80]!r}, only {', '.join(names)}")

    def text(self, name: str) -> str:
        """A field of the body, or `""`."""
        value = self.fields.get(name)
        if value is None:
            return ""
        if not isinstance(value, str) or len(value) > 500 or not storable(value):
            raise Refusal(400, f"{name} must be text of at most 500 characters")
        return value.strip()


def storable(text: str) -> bool:
    """Whether every store can take this text, which rules out NUL and lone surrogates."""
    return "\0" not in text and text == text.encode(errors="replace").decode()


Responder = Callable[[Request], Steps[Reply]]
