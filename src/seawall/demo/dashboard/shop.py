"""A shop that calls four services on loopback, whose health follows a script."""

import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection

from seawall.config import Registry
from seawall.core.threads.start import start_thread
from seawall.demo.flights.service import FlightService, ServiceHealth

_CALLS_A_SECOND = {"flights": 32, "hotels": 18, "payments": 22, "reviews": 13}
_WEBHOOKS_A_SECOND = 4
_AGENCIES = ("sunways", "alpine-tours", "city-breaks")
_ROUND_SECONDS = 100
# The script: a service, the seconds of each round at which its fault starts and ends, the fault.
_TROUBLES = (
    ("flights", 8, 24, ServiceHealth.FLAKY),
    ("hotels", 28, 40, ServiceHealth.SLOW),
    ("payments", 52, 62, ServiceHealth.FLAKY),
    ("payments", 62, 88, ServiceHealth.DEAD),
)


class DashboardShop:
    """Simulates customers who call the four services. It runs until `stack` closes."""

    def __init__(self, registry: Registry, stack: ExitStack) -> None:
        self._services = {name: stack.enter_context(FlightService()) for name in _CALLS_A_SECOND}
        for service in self._services.values():
            start_thread("seawall-demo", service.serve_forever, 0.1)
            stack.callback(service.shutdown)
        self._guarded = {
            name: registry.protect(name)(partial(self.ask, name)) for name in self._services
        }
        # One agency's webhook is always down. It opens the breaker for its own key only.
        webhooks = registry.circuit_breaker("webhooks").keyed_by(lambda agency: agency)
        self._notify = webhooks(_notify_agency)
        self._customers = stack.enter_context(ThreadPoolExecutor(64))
        self._random = random.Random(0)
        self._started = time.monotonic()

    def ask(self, name: str) -> None:
        """One unguarded request."""
        port = self._services[name].server_port
        with closing(HTTPConnection("127.0.0.1", port, timeout=3)) as connection:
            connection.request("GET", "/")
            if (status := connection.getresponse().status) != 200:
                raise ConnectionError(f"{name} answered {status}")

    def check(self, name: str) -> Callable[[], None]:
        return partial(self.ask, name)

    def serve_customers(self, seconds: float) -> None:
        """Set each service's health, and start as many calls as customers make in `seconds`."""
        elapsed = time.monotonic() - self._started
        moment = elapsed % _ROUND_SECONDS
        troubles = {
            name: trouble for name, start, end, trouble in _TROUBLES if start <= moment < end
        }
        for number, (name, usual) in enumerate(_CALLS_A_SECOND.items()):
            self._services[name].condition = troubles.get(name, ServiceHealth.HEALTHY)
            rate = usual * (1 + 0.3 * math.sin(elapsed / 7 + number))
            for _ in range(int(rate * seconds + self._random.random())):
                self._customers.submit(self._guarded[name])
        if self._random.random() < _WEBHOOKS_A_SECOND * seconds:
            self._customers.submit(self._notify, self._random.choice(_AGENCIES))


def _notify_agency(agency: str) -> None:
    time.sleep(0.03)
    if agency == "city-breaks":
        raise ConnectionError(f"the webhook of {agency} does not answer")
