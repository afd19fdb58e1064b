"""The actuator's requests and responses, which are the same under ASGI and WSGI.

`gateways.py` builds a `Request` and sends the `Response`. A handler returns JSON, and `to_response`
encodes it.
"""

import asyncio
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from seawall.core.waits import Steps, block
from seawall.web.actuator.visibility import View, unfiltered
from seawall.web.http import RequestHead

#: Enough for the ids of a bulk action, and less than the limit of common proxies.
MAX_BODY_BYTES = 512 * 1024
_MAX_QUERY_LENGTH = 32 * 1024


class Awaited(NamedTuple):
    """A wait for an awaitable, for use in `Steps`. Under WSGI it runs on a new event loop."""

    awaitable: Awaitable[Any]

    def block(self) -> Any:
        return asyncio.run(self.wait())

    async def wait(self) -> Any:
        return await self.awaitable


@dataclass(frozen=True)
class Response:
    """An encoded response."""

    body: "bytes | EventStream"
    content_type: str
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)

    def all_headers(self) -> list[tuple[str, str]]:
        """Return `headers`, plus the content and security headers that every response has."""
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


class JsonResponse(NamedTuple):
    """A JSON response that has not been filtered or encoded yet."""

    content: Any
    status: int = 200
    content_type: str = "application/json"


class EventSource(ABC):
    """A source of server-sent events. A client that reconnects resumes after `first_id`."""

    first_id: int

    @abstractmethod
    def next(self) -> Steps[list[tuple[int, str, Any]] | None]:
        """Wait briefly, and return each new event's id, type and JSON, or `None` at the end."""

    @abstractmethod
    def close(self) -> None: ...


class EventStream:
    """Encodes an `EventSource` as `text/event-stream`, filtering each event through a view.

    It is also a WSGI body. A generator would skip its clean-up if closed before it started.
    """

    def __init__(self, events: EventSource, view: View) -> None:
        self._events, self._view, self.close = events, view, events.close
        self._has_started = False

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: block(self.next()), None)

    def next(self) -> Steps[bytes | None]:
        """Wait for the next part of the body, which is `None` at the end."""
        if not self._has_started:
            self._has_started = True
            return f"retry: 250\nid: {self._events.first_id}\n\n".encode()
        if (found := (yield from self._events.next())) is None:
            return None
        text = "".join(
            f"id: {number}\nevent: {name}\ndata: {json.dumps(self._view(data))}\n\n"
            for number, name, data in found
        )
        # An empty comment keeps the connection alive.
        return text.encode() or b":\n\n"


def to_response(outcome: Any, view: View) -> Response:
    """Filter a handler's return value through `view`, and encode it."""
    if isinstance(outcome, Response):
        if view is not unfiltered:
            raise TypeError("a response that is already encoded cannot be filtered")
        return outcome
    if isinstance(outcome, EventSource):
        stream = EventStream(outcome, view)
        return Response(stream, "text/event-stream", headers={"x-accel-buffering": "no"})
    result = outcome if isinstance(outcome, JsonResponse) else JsonResponse(outcome)
    return Response(_encode(view(result.content)), result.content_type, result.status)


def _encode(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def iso_time(seconds: float) -> str:
    """Format seconds since the epoch as ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class HTTPError(Exception):
    """Ends a request with an error status.

    Any caller may see `message`, so it must not quote another error's text.
    """

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        content = {"status": status, "error": HTTPStatus(status).phrase, "message": message}
        self.response = Response(_encode(content), "application/json", status, headers or {})


class Request:
    """A request to the actuator.

    `prefix` is the mount point, and `path` is the rest. The names in `headers` are in lower case.
    The steps in `body` read at most `MAX_BODY_BYTES + 1` bytes. `loop` is the application's event
    loop, if it is known; async health checks run there.
    """

    def __init__(
        self, head: RequestHead, body: Steps[bytes], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self.method, self.prefix, self.query = head.method, head.prefix, head.query
        # The router ignores repeated slashes at the start, so `authorize` must not see them.
        self.path = "/" + head.path.lstrip("/")
        self.headers, self.client, self.raw = head.headers, head.peer, head.raw
        self.body, self.loop = body, loop
        #: The caller's name, once the caller has been authenticated.
        self.caller: str | None = None
        #: Whether the caller may change things. Such a caller may also see everything.
        self.may_act = False
        #: The JSON object in the body of a POST, after `read_fields`.
        self.fields: Mapping[str, Any] = {}

    def parameter(self, name: str) -> str | None:
        """Return a parameter of the query string, or `None` if it is absent or empty."""
        return next(reversed(self.parameters(name)), None)

    def parameters(self, name: str) -> list[str]:
        """Return every value of a parameter that can be repeated."""
        return [value for key, value in self.pairs if key == name]

    def allow_parameters(self, *names: str, repeatable: Collection[str] = ()) -> None:
        """Reject any other parameter. A misspelled filter must not select everything."""
        for name, count in Counter(key for key, _ in self.pairs).items():
            if name not in names:
                known = ", ".join(names)
                raise HTTPError(400, f"there is no parameter {name[:80]!r}, only {known}")
            if count > 1 and name not in repeatable:
                raise HTTPError(400, f"give the parameter {name} only once")

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """The name and the value of each parameter that is not empty."""
        if len(self.query) > _MAX_QUERY_LENGTH:
            raise HTTPError(414, f"the query may have at most {_MAX_QUERY_LENGTH} characters")
        return parse_qsl(self.query)

    def read_fields(self) -> Steps[None]:
        """Read the JSON body into `fields`. Raises `HTTPError` if it is not a JSON object."""
        body = yield from self.body
        if len(body) > MAX_BODY_BYTES:
            raise HTTPError(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
        if not body:
            return
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise HTTPError(415, "send the body as application/json")
        try:
            self.fields = json.loads(body)
        except (ValueError, RecursionError):
            raise HTTPError(400, "the body is not valid JSON") from None
        if not isinstance(self.fields, dict):
            raise HTTPError(400, "the body must be a JSON object")

    def allow_fields(self, *names: str) -> None:
        """Reject any other field. A misspelled `for` must not make an override permanent."""
        for name in self.fields:
            if name not in names:
                raise HTTPError(400, f"there is no field {name[:80]!r}, only {', '.join(names)}")

    def text(self, name: str) -> str:
        """Return a text field of the body, or `""` if it is absent."""
        value = self.fields.get(name)
        if value is None:
            return ""
        if not isinstance(value, str) or len(value) > 500 or not is_storable(value):
            raise HTTPError(400, f"{name} must be text of at most 500 characters")
        return value.strip()

    def name(self, field: str) -> str:
        """Return a required field of the body that names an object. Its spaces are kept."""
        value = self.fields.get(field)
        if not (isinstance(value, str) and 0 < len(value) <= 1000 and is_storable(value)):
            raise HTTPError(400, f"{field} must be text of 1 to 1000 characters")
        return value


def is_storable(text: str) -> bool:
    """Return whether every store accepts this text: it has no NUL and no lone surrogate."""
    return "\0" not in text and text == text.encode(errors="replace").decode()
