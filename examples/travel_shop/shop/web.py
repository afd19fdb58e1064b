"""The shop's HTTP interface, with health checks and the dashboard under /actuator."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
from fastapi import FastAPI, HTTPException, Path
from pydantic import BaseModel, Field

import seawall

from . import partners
from .emails import emails
from .reports import keep_reporting, reporter
from .settings import OPERATOR_TOKEN, registry, store
from .trips import trip

OrderId = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]


class Order(BaseModel):
    city: str = Field(max_length=100)
    email: str = Field(max_length=254)
    card: str = Field(max_length=100, description="The bank's token, never the card's number.")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with reporter.campaign(keep_reporting):
        yield


# All instances share these, so a failure is no reason to take one out of the load balancer.
health = seawall.Health()
health.add("store", seawall.checks.store(store), critical=False)
health.add("emails", seawall.checks.backlog(emails, max_age="5m", max_dead=0), critical=False)

actuator = seawall.web.Actuator(
    registry, health=health, store=store, token=OPERATOR_TOKEN, tags={"application": "travel shop"}
)

app = FastAPI(title="Travel shop", lifespan=lifespan)
app.mount("/actuator", actuator)
app.add_middleware(seawall.web.ASGIMiddleware, "site", exempt="/actuator/*")


@app.get("/fares/{city}")
def show_fare(city: str) -> dict:
    try:
        return {"city": city, "cents": partners.fare(city)}
    except httpx.HTTPError:
        raise HTTPException(502, "The airline gave no fare.") from None


@app.put("/orders/{order_id}", status_code=202)
async def place_order(order_id: OrderId, order: Order) -> dict:
    """Save the order, then respond. A customer who got no response can safely retry."""
    try:
        await trip.start_async(order.model_dump(), id=order_id)
    except seawall.RunConflict:
        raise HTTPException(409, "Another order has this id.") from None
    return {"order": order_id}


@app.get("/orders/{order_id}")
def show_order(order_id: OrderId) -> dict:
    try:
        return {"order": order_id, "status": trip.get(order_id).status}
    except seawall.RunNotFound:
        raise HTTPException(404, "No order has this id.") from None
