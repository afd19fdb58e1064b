"""Starts the shop's web processes, and runs its customers and partners in the harness."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import httpx

from examples.travel_shop.shop import fake_partners
from soak.plan import PATIENCE
from soak.shop import checks, partners
from soak.shop.customers import Customers
from tests.support.servers import free_port, until

#: The modules that the workers run.
MODULES = ("shop.trips", "shop.emails", "shop.reports")
ORDERS_A_SECOND = 1
# Enough for the steady load, and too little for the backlog after an outage.
QUOTA = 4 * ORDERS_A_SECOND


class Shop:
    """Build it before the fleet's other processes, which need its variables."""

    def __init__(self, fleet, seed):
        self._fleet, self._random, self._closed = fleet, Random(seed), threading.Event()
        self._partners = partners.Unreliable(fake_partners.app, Random(seed + 1))
        fleet.env |= {
            "SHOP_PARTNERS": fleet.stack.enter_context(fake_partners.serving(self._partners)),
            "SHOP_RETENTION": f"{fleet.pace.retention}s",
            "AIRLINE_QUOTA": str(QUOTA),
        }
        ports = [free_port(), free_port()]
        self._urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.customers = Customers(self._urls, Random(seed + 2), fleet.pace.retention)
        fleet.webs += [
            fleet.add(f"web_{n}", "uvicorn", "shop.web:app", "--port", port, "--no-access-log")
            for n, port in enumerate(ports, 1)
        ]

    def open(self):
        until(self._is_serving, PATIENCE, 0.2)
        pool = ThreadPoolExecutor(2)
        self._fleet.stack.callback(self._closed.set)
        arrivals = self.customers.arrive(ORDERS_A_SECOND, self._closed)
        self._threads = [pool.submit(asyncio.run, arrivals), pool.submit(self._break_partners)]

    def close(self):
        """Waits for the last customer, and stops the web processes."""
        self._closed.set()
        for thread in self._threads:
            thread.result()
        for web in self._fleet.webs:
            web.stop()

    def problems(self):
        yield from checks.broken_orders(self.customers.orders, fake_partners.placed)
        yield from checks.broken_quota(self._partners.airline_calls, QUOTA)
        yield from checks.server_errors(self.customers.replies)

    def _is_serving(self):
        for web in self._fleet.webs:
            web.require_running()
        with suppress(httpx.TransportError), httpx.Client(trust_env=False) as client:
            return all(client.get(f"{url}/actuator/health").is_success for url in self._urls)

    def _break_partners(self):
        while not self._closed.wait(20):
            name = self._random.choice(partners.NAMES)
            self._partners.failing = {name: self._random.choice(partners.FAULTS)}
            time.sleep(5)
            self._partners.failing = {}
