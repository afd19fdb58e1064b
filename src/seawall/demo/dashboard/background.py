"""The shop's background work: a queue of emails, and trips that are booked step by step."""

import itertools
import random
import time
from contextlib import ExitStack

from seawall.core.errors import PermanentError
from seawall.policies import Retry
from seawall.stores import Store
from seawall.work import Queue, StepContext, Worker, Workflow

_BURST = 260
_BURST_EVERY, _TRIP_EVERY = 45, 7


class BackgroundWork:
    """The email queue, the trip workflow and their worker. They run until `stack` closes."""

    def __init__(self, store: Store, stack: ExitStack) -> None:
        self._random = random.Random(0)
        emails = Queue("emails", store, max_running=4)
        self._send = emails.task(send)
        self._trip = _trip(store)
        self._orders = itertools.count(1041)
        self._next_burst = self._next_trip = time.monotonic()
        self._send.enqueue("ada@example", template="receipt")
        stack.enter_context(Worker(emails, self._trip, concurrency=12))

    def take_orders(self) -> None:
        now = time.monotonic()
        if now >= self._next_burst:
            self._next_burst = now + _BURST_EVERY
            for _ in range(_BURST):
                self._send.enqueue(f"{self._random.randrange(10**6)}@example.org", template="offer")
        if now >= self._next_trip:
            self._next_trip, order = now + _TRIP_EVERY, next(self._orders)
            wanted = {"sold_out": {1: "flight", 4: "car"}.get(order % 8)}
            self._trip.start(wanted, id=f"order-{order}")


def send(to: str, template: str) -> None:
    if "." not in to.partition("@")[2]:
        raise PermanentError(f"{to} is not an address")
    time.sleep(0.45)


def _trip(store: Store) -> Workflow:
    trip = Workflow("trip", store)
    patient = Retry("booking", max_attempts=2, wait_duration="400ms")

    def book(ctx: StepContext, what: str, seconds: float) -> str:
        time.sleep(seconds)
        if ctx.input["sold_out"] == what:
            raise ConnectionError(f"no {what} is free")
        return f"{what}-{ctx.run_id}"

    def give_back(ctx: StepContext) -> None:
        time.sleep(0.5)

    @trip.step(retry=patient)
    def hotel(ctx: StepContext) -> str:
        return book(ctx, "hotel", 1.6)

    @trip.step(retry=patient)
    def flight(ctx: StepContext) -> str:
        return book(ctx, "flight", 1.3)

    @flight.alternative(approval="traveller", timeout="5m")
    def later_flight(ctx: StepContext) -> str:
        return book(ctx, "later flight", 1.0)

    @trip.step(retry=patient)
    def car(ctx: StepContext) -> str:
        return book(ctx, "car", 0.7)

    for step in (hotel, flight, later_flight, car):
        step.undo(give_back)
    return trip
