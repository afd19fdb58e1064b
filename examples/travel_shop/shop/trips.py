"""The trip workflow: a customer gets the flight and the room and pays, or none of the three."""

from pydantic import BaseModel, Field

import seawall

from . import partners
from .emails import send
from .settings import RETENTION, registry, store


class Order(BaseModel):
    city: str = Field(pattern=r"^[\w .,'-]{1,100}$")
    email: str = Field(max_length=254)
    card: str = Field(max_length=100, description="The bank's token, never the card's number.")


trip = seawall.Workflow(
    "trip",
    store,
    input=Order,
    deadline="10m",
    complete_by="30s",
    retry=registry.retry("background"),
    undo_retry=registry.retry("background"),
    retention=RETENTION,
)


def tell_customer(ctx: seawall.StepContext, news: str) -> None:
    subject = f"Order {ctx.run_id}: {news}"
    send.options(key=subject, partition=ctx.run_id).enqueue(ctx.input.email, subject)


@trip.step
def acknowledge(ctx: seawall.StepContext) -> None:
    tell_customer(ctx, "received")


@acknowledge.undo  # The first step is the last to be undone.
def apologize(ctx: seawall.StepContext) -> None:
    tell_customer(ctx, "cancelled")


@trip.step(group="bookings")
def flight(ctx: seawall.StepContext) -> str:
    return partners.airline.place({"order": ctx.run_id, "city": ctx.input.city}, key=ctx.key)


@flight.undo
def cancel_flight(ctx: seawall.StepContext) -> None:
    partners.airline.cancel(ctx.step_key)


@trip.step(group="bookings")
def room(ctx: seawall.StepContext) -> str:
    return partners.hotel.place({"order": ctx.run_id, "city": ctx.input.city}, key=ctx.key)


@room.undo
def cancel_room(ctx: seawall.StepContext) -> None:
    partners.hotel.cancel(ctx.step_key)


@trip.step(pivot=True)  # Once the customer has paid, the trip only moves forward.
def payment(ctx: seawall.StepContext) -> str:
    return partners.bank.place({"order": ctx.run_id, "card": ctx.input.card}, key=ctx.key)


@payment.undo  # A payment that seemed to fail may have gone through.
def void_payment(ctx: seawall.StepContext) -> None:
    partners.bank.cancel(ctx.step_key)


@trip.step
def confirm(ctx: seawall.StepContext) -> None:
    tell_customer(ctx, "confirmed")
