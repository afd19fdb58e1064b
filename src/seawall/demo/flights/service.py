"""A flight-search service on loopback, whose health the scene controls."""

import json
import random
import threading
import time
from contextlib import suppress
from enum import Enum
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SEARCH_SECONDS = 0.04
_SLOW_SECONDS = 2.0
_CAPACITY = 5
_TIMEOUT_SECONDS = 2.5


class ServiceHealth(Enum):
    HEALTHY = "healthy"
    FLAKY = "flaky: 3 in 10 searches fail"
    SLOW = "slow: a search takes 2 s"
    DEAD = "dead: every connection is dropped"
    OVERLOADED = "overloaded: traffic is 5 times the usual"
    CALM_AGAIN = "back to its usual traffic"


class FlightService(ThreadingHTTPServer):
    """Answers `GET /fares/ROUTE`, and counts the requests that reach it."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _FareHandler)
        self.condition = ServiceHealth.HEALTHY
        self.requests = 0
        self._searching = 0
        self._lock = threading.Lock()
        self._random = random.Random(0)

    def search(self) -> int | None:
        """Run one search. Return its HTTP status, or `None` to drop the connection."""
        with self._lock:
            self.requests += 1
            condition, draw = self.condition, self._random.random()
        if condition is ServiceHealth.DEAD:
            return None
        if condition is ServiceHealth.SLOW:
            time.sleep(_SLOW_SECONDS)
            return 200
        with self._lock:
            self._searching += 1
            crowding = max(self._searching / _CAPACITY, 1)
        # Above its capacity every search slows down, so the service finishes fewer per second.
        needed = _SEARCH_SECONDS * crowding**1.5
        time.sleep(min(needed, _TIMEOUT_SECONDS))
        with self._lock:
            self._searching -= 1
        failed = needed > _TIMEOUT_SECONDS or (condition is ServiceHealth.FLAKY and draw < 0.3)
        return 503 if failed else 200


class _FareHandler(BaseHTTPRequestHandler):
    server: FlightService

    def do_GET(self) -> None:
        status = self.server.search()
        if status is None:
            return
        with suppress(ConnectionError):  # A caller that timed out has gone.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"fare": 80 + sum(self.path.encode()) % 200}).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass
