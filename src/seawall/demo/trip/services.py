"""A fake booking service for the `trip` and `payout` demos, and its HTTP client.

It is idempotent: a repeated request with the same key makes no second booking.
"""

import json
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any, Self

from seawall.core.errors import PermanentError
from seawall.core.threads.start import start_thread


class Unavailable(PermanentError):
    """The item is sold out, so a retry cannot help."""


class BookingService:
    """Keeps a ledger of bookings by idempotency key, and serves it on a loopback port.

    `sold_out` has the items that it refuses. `delay(item)` gives the seconds by which the answer
    to a booking is delayed.
    """

    def __init__(
        self,
        name: str,
        sold_out: tuple[str, ...] = (),
        delay: Callable[[str], float] = lambda item: 0,
    ) -> None:
        self.name, self._sold_out, self._delay = name, sold_out, delay
        self._lock = Lock()
        #: By key: the trip, the item and the booking's number.
        self.bookings: dict[str, tuple[str, str, str]] = {}
        #: Keys that were cancelled, perhaps before their booking arrived.
        self.cancelled: set[str] = set()
        #: How many requests repeated the key of an existing booking.
        self.repeats = 0

    def book(self, key: str, trip: str, item: str) -> str | None:
        """Return the booking's number, or `None` if the item is sold out or `key` is cancelled."""
        with self._lock:
            if key in self.cancelled or item in self._sold_out:
                return None
            self.repeats += key in self.bookings
            number = f"{self.name[0].upper()}-{len(self.bookings) + 101}"
            number = self.bookings.setdefault(key, (trip, item, number))[2]
        time.sleep(self._delay(item))
        return number

    def cancel(self, key: str) -> None:
        with self._lock:
            self.cancelled.add(key)

    def standing(self) -> list[tuple[str, str, str]]:
        """The bookings that are not cancelled."""
        with self._lock:
            return [each for key, each in self.bookings.items() if key not in self.cancelled]

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _BookingHandler)
        self._server.service = self
        self.port = self._server.server_address[1]
        start_thread("seawall-demo", self._server.serve_forever, 0.05)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    service: BookingService

    def handle_error(self, *_: Any) -> None:
        """Ignore connection errors, because the demo kills callers on purpose."""


class _BookingHandler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = None
        if self.path == "/book":
            answer = self.server.service.book(**request)
        else:
            self.server.service.cancel(**request)
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class Client:
    """Calls the booking service on `port`."""

    def __init__(self, port: int) -> None:
        self._port = port

    def book(self, key: str, trip: str, item: str) -> str:
        number: str | None = self._post("/book", key=key, trip=trip, item=item)
        if number is None:
            raise Unavailable(f"{item} is sold out")
        return number

    def cancel(self, key: str) -> None:
        self._post("/cancel", key=key)

    def _post(self, path: str, **request: str) -> Any:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request("POST", path, json.dumps(request))
            return json.load(connection.getresponse())
