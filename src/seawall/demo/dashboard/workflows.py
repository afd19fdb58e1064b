"""The shop's workflows: trips that are booked step by step, and the weekly payout to hotels."""

import time

from seawall.policies import Retry
from seawall.stores import Store
from seawall.work import StepContext, Workflow


def trip_booking(store: Store) -> Workflow:
    """Return a workflow with undos, and an alternative that needs an approval."""
    trip = Workflow("trip", store)
    retry = Retry("booking", max_attempts=2, wait_duration="400ms")

    def book(ctx: StepContext, what: str, seconds: float) -> str:
        time.sleep(seconds)
        if ctx.input["sold_out"] == what:
            raise ConnectionError(f"no {what} is free")
        return f"{what}-{ctx.run_id}"

    def cancel(ctx: StepContext) -> None:
        time.sleep(0.5)

    @trip.step(retry=retry)
    def hotel(ctx: StepContext) -> str:
        return book(ctx, "hotel", 1.6)

    @trip.step(retry=retry)
    def flight(ctx: StepContext) -> str:
        return book(ctx, "flight", 1.3)

    @flight.alternative(approval="traveller", timeout="5m")
    def later_flight(ctx: StepContext) -> str:
        return book(ctx, "later flight", 1.0)

    @trip.step(retry=retry)
    def car(ctx: StepContext) -> str:
        return book(ctx, "car", 0.7)

    for step in (hotel, flight, later_flight, car):
        step.undo(cancel)
    return trip


def hotel_payout(store: Store) -> tuple[Workflow, Workflow]:
    """Return a workflow with a fan-out, a child and a signal, and the workflow of its child."""
    payout, statement = Workflow("payout", store), Workflow("statement", store)

    @payout.step(each=lambda ctx: ctx.input["hotels"], max_running=2)
    def pay(ctx: StepContext) -> str:
        time.sleep(0.8)
        return f"paid {ctx.item}"

    @statement.step
    def write(ctx: StepContext) -> str:
        time.sleep(1.0)
        return f"{ctx.input} transfers"

    payout.child(statement, input=lambda ctx: len(ctx.results["pay"]))

    @payout.step(signal="settled")
    def close_books(ctx: StepContext) -> None:
        time.sleep(0.3)

    return payout, statement
