"""A travel shop that asks the flight service for fares, with policies or without."""

import json
import time
from contextlib import closing
from enum import Enum
from http.client import HTTPConnection
from typing import NamedTuple

from seawall.config import Registry
from seawall.core.deadline import remaining
from seawall.demo.flights.service import FlightService, ServiceHealth

_SOCKET_SECONDS = 4.0


class FareOutcome(Enum):
    FRESH = "fresh"
    FALLBACK = "from fallback"
    FAILED = "failed"


class FareCall(NamedTuple):
    during: ServiceHealth
    answer: FareOutcome
    seconds: float


class Shop:
    """A shop with its own flight service, so that the load of each shop is measured separately."""

    def __init__(self, title: str, registry: Registry | None = None) -> None:
        self.title = title
        self.service = FlightService()
        self.calls: list[FareCall] = []
        self._last_fares: dict[str, int] = {}
        self._look_up = self._fetch
        if registry is not None:
            self._look_up = registry.protect("flights", fallback=self._last_seen)(self._fetch)

    def serve(self, route: str, arrived: float) -> None:
        """Answer one customer, and note how it went."""
        during = self.service.condition
        try:
            answer, _ = self._look_up(route)
        except (OSError, KeyError):
            answer = FareOutcome.FAILED
        self.calls.append(FareCall(during, answer, time.monotonic() - arrived))

    def _fetch(self, route: str) -> tuple[FareOutcome, int]:
        timeout = remaining() or _SOCKET_SECONDS
        with closing(HTTPConnection("127.0.0.1", self.service.server_port, timeout)) as connection:
            connection.request("GET", f"/fares/{route}")
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"the flight service answered {response.status}")
            self._last_fares[route] = json.load(response)["fare"]
        return FareOutcome.FRESH, self._last_fares[route]

    def _last_seen(self, error: Exception, route: str) -> tuple[FareOutcome, int]:
        return FareOutcome.FALLBACK, self._last_fares[route]
