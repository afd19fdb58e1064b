"""The load: customers arrive at a steady rate, however the shop is doing."""

import asyncio
import itertools
import time
from collections import Counter

import httpx

from soak.shop.checks import Order

TIMEOUT = 600
FINAL = ("completed", "compensated", "needs_attention", "lost", "expired")


class Customers:
    """Places orders with the shop, and records the result that each customer saw."""

    def __init__(self, urls, random, retention):
        self._urls = urls
        self._random = random
        self._retention = retention
        self.orders = []
        self.replies = Counter()

    async def arrive(self, rate, closed):
        limits = httpx.Limits(max_connections=200, max_keepalive_connections=10)
        client = httpx.AsyncClient(timeout=12, limits=limits, trust_env=False)
        began = time.monotonic()
        async with client, asyncio.TaskGroup() as visits:
            for number in itertools.count():
                if closed.is_set():
                    break
                await asyncio.sleep(began + number / rate - time.monotonic())
                visits.create_task(self._visit(client, f"order-{number}"))

    async def _visit(self, client, name):
        city = self._random.choices(["Lisbon", "Oslo", "Atlantis"], [10, 9, 1])[0]
        card = self._random.choices(["tok_1", "expired"], [19, 1])[0]
        order = Order(name, bookable=city != "Atlantis" and card != "expired")
        self.orders.append(order)
        body = {"city": city, "card": card, "email": "customer@example.org"}
        unfinished_at = time.monotonic()
        give_up = unfinished_at + TIMEOUT

        await self._ask(client, "GET", f"/fares/{city}")
        while order.status == "unsent" and time.monotonic() < give_up:
            if await self._ask(client, "PUT", f"/orders/{name}", json=body):
                order.status = "accepted"
            await asyncio.sleep(2)
        while order.status not in FINAL and (asked_at := time.monotonic()) < give_up:
            reply = await self._ask(client, "GET", f"/orders/{name}")
            if reply and reply.is_success:
                order.status, unfinished_at = reply.json()["status"], asked_at
            elif reply:
                # Outages can keep a customer from asking until a finished run has been deleted.
                too_soon = time.monotonic() - unfinished_at < self._retention
                order.status = "lost" if too_soon else "expired"
            await asyncio.sleep(4)

    async def _ask(self, client, method, path, **options):
        """The reply of either web process, or `None` if it is worth asking again."""
        try:
            reply = await client.request(method, self._random.choice(self._urls) + path, **options)
        except httpx.TransportError:
            self.replies["none"] += 1
            return None
        self.replies[reply.status_code] += 1
        return reply if reply.is_success or reply.status_code == 404 else None
