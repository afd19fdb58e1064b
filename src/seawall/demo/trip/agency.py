"""The trip workflow. As a program, it is a worker: `agency STORE AIRLINE HOTEL RENTAL`."""

import sys

from seawall.demo.trip.services import Client
from seawall.stores import Store, connect
from seawall.work import StepContext, Workflow
from seawall.work.worker import Worker

LEASE = 2


def trip_workflow(store: Store, *ports: int) -> Workflow:
    airline, hotels, rental = map(Client, ports)
    trip = Workflow("trip", store, lease=LEASE, complete_by="20s")

    @trip.step
    def flight(ctx: StepContext) -> str:
        return airline.book(ctx.key, ctx.run_id, f"the morning flight to {ctx.input['to']}")

    @flight.alternative(approval="traveller", timeout="1d")
    def later_flight(ctx: StepContext) -> str:
        return airline.book(ctx.key, ctx.run_id, f"the evening flight to {ctx.input['to']}")

    @flight.undo
    @later_flight.undo
    def cancel_flight(ctx: StepContext) -> None:
        airline.cancel(ctx.step_key)

    @trip.step
    def hotel(ctx: StepContext) -> str:
        return hotels.book(ctx.key, ctx.run_id, f"a room in {ctx.input['to']}")

    @hotel.undo
    def cancel_hotel(ctx: StepContext) -> None:
        hotels.cancel(ctx.step_key)

    @trip.step
    def car(ctx: StepContext) -> str:
        return rental.book(ctx.key, ctx.run_id, f"a car in {ctx.input['to']}")

    @car.undo
    def cancel_car(ctx: StepContext) -> None:
        rental.cancel(ctx.step_key)

    return trip


if __name__ == "__main__":
    with Worker(trip_workflow(connect(sys.argv[1]), *map(int, sys.argv[2:])), grace=0):
        sys.stdin.read()  # Returns when the demo's process ends, even if it is killed.
