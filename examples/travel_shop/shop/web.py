"""The shop's HTTP interface, with health checks and the dashboard under /actuator."""

from typing import Annotated

import httpx
from fastapi import FastAPI, HTTPException, Path

import seawall

from . import partners
from .emails import emails
from .settings import OPERATOR_TOKEN, registry, store
from .trips import Order, trip

OrderId = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]

# All instances share these, so a failure is no reason to take one out of the load balancer.
health = seawall.Health()
health.add("store", seawall.checks.store(store), critical=False)
health.add("emails", seawall.checks.backlog(emails, max_age="5m", max_dead=0), critical=False)
health.add("schedules", seawall.checks.schedules(store), critical=False)

actuator = seawall.web.Actuator(
    registry, health=health, store=store, token=OPERATOR_TOKEN, tags={"application": "travel shop"}
)

app = FastAPI(title="Travel shop")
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
        await trip.start_async(order, id=order_id, tags={"city": order.city})
    except seawall.RunConflict:
        raise HTTPException(409, "Another order has this id.") from None
    return {"order": order_id}


@app.get("/orders/{order_id}")
def show_order(order_id: OrderId) -> dict:
    try:
        return {"order": order_id, "status": trip.get(order_id).status}
    except seawall.RunNotFound:
        raise HTTPException(404, "No order has this id.") from None
