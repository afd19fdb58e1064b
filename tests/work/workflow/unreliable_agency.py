"""A trip whose steps and undos fail and hang at random. As a program, it is a worker."""

import asyncio
import random
import sys
import time

import seawall
from seawall.demo.trip.services import Client

LEASE = 1.0
COMPLETE_BY = 1.0


def build(store, ports, seed=0):
    airline, hotels, rental = map(Client, ports)
    rng = random.Random(seed)
    trip = seawall.Workflow(
        "trip",
        store,
        lease=LEASE,
        complete_by=COMPLETE_BY,
        retry=seawall.Retry("step", max_attempts=3, wait_duration="20ms"),
        undo_retry=seawall.Retry("undo", max_attempts=100, wait_duration="20ms"),
    )

    def unreliably(call, *args):
        luck = rng.random()
        time.sleep(COMPLETE_BY * 1.3 if luck < 0.005 else rng.uniform(0, 0.15))
        if 0.1 < luck < 0.2:
            raise ConnectionError("the call was not made")
        result = call(*args)
        if 0.2 < luck < 0.3:
            raise ConnectionError("the reply was lost")
        return result

    @trip.step
    def flight(ctx):
        return unreliably(airline.book, ctx.key, ctx.run_id, ctx.input["flight"])

    @flight.alternative(approval="traveller", timeout="1s")
    def later_flight(ctx):
        return unreliably(airline.book, ctx.key, ctx.run_id, "later")

    @trip.step(group="on arrival")
    def hotel(ctx):
        return unreliably(hotels.book, ctx.key, ctx.run_id, "room")

    @trip.step(group="on arrival")
    async def car(ctx):
        await asyncio.sleep(rng.uniform(0, 0.05))
        return await asyncio.to_thread(rental.book, ctx.key, ctx.run_id, ctx.input["car"])

    for step, service in (
        (flight, airline),
        (later_flight, airline),
        (hotel, hotels),
        (car, rental),
    ):
        step.undo(lambda ctx, service=service: unreliably(service.cancel, ctx.step_key))
    return trip


if __name__ == "__main__":
    seed, *ports = map(int, sys.argv[1:])
    worker = seawall.Worker(build(seawall.connect(), ports, seed), concurrency=32)
    print("ready", flush=True)
    worker.run()
