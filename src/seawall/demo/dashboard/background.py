"""The shop's background work: its two workers, and the orders that keep them busy."""

import itertools
import random
import time
from contextlib import ExitStack

from seawall.demo.dashboard.jobs import ShopJobs
from seawall.demo.dashboard.workflows import hotel_payout, trip_booking
from seawall.stores import Store
from seawall.work import Worker

_BURST = 260
# Seconds.
_BURST_EVERY, _TRIP_EVERY, _PAYOUT_EVERY = 45, 7, 120
_AGENCIES = {"sunways": 12, "alpine-tours": 3, "city-breaks": 1}


class BackgroundWork:
    """The queues, the workflows and their workers. They run until `stack` closes."""

    def __init__(self, store: Store, stack: ExitStack) -> None:
        self._random = random.Random(0)
        self._jobs, self._trip = ShopJobs(store), trip_booking(store)
        self._payout, statement = hotel_payout(store)
        self._orders, self._weeks = itertools.count(1041), itertools.count(31)
        self._next_burst = self._next_trip = self._next_payout = time.monotonic()
        self._jobs.send.enqueue("ada@example", template="receipt")
        for number in range(3):
            self._jobs.send.enqueue(f"guest-{number}@example.org", template="voucher")
        # These keep a backlog in each partition, also between the bursts.
        for agency, guests in _AGENCIES.items():
            later = self._jobs.send.options(partition=agency, delay="1d")
            for number in range(guests):
                later.enqueue(f"guest-{number}@{agency}.example", template="reminder")
        workflows = (self._trip, self._payout, statement)
        stack.enter_context(Worker(*self._jobs.queues, concurrency=8, release="2.4.0"))
        stack.enter_context(Worker(*workflows, concurrency=8, release="2.4.0"))

    def take_orders(self) -> None:
        now = time.monotonic()
        if now >= self._next_burst:
            self._next_burst = now + _BURST_EVERY
            self._send_offers()
        if now >= self._next_trip:
            self._next_trip, order = now + _TRIP_EVERY, next(self._orders)
            wanted = {"sold_out": {1: "flight", 4: "car"}.get(order % 8)}
            self._trip.start(wanted, id=f"order-{order}", tags={"customer": f"c-{order % 5}"})
        if now >= self._next_payout:
            self._next_payout = now + _PAYOUT_EVERY
            hotels = [f"hotel-{number}" for number in range(1, 25)]
            self._payout.start({"hotels": hotels}, id=f"week-{next(self._weeks)}")

    def _send_offers(self) -> None:
        """Enqueue a burst of emails, with one partition per agency, so agencies take turns."""
        for agency in self._random.choices([*_AGENCIES], [*_AGENCIES.values()], k=_BURST):
            address = f"{self._random.randrange(10**6)}@example.org"
            self._jobs.send.options(partition=agency).enqueue(address, template="offer")
