"""Calls to other companies. Each is guarded by the policies of its name in application.yml."""

import httpx

import seawall

from .settings import PARTNERS_URL


class Partner:
    """The client of one partner's API."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.http = seawall.clients.protect(httpx.Client(base_url=f"{PARTNERS_URL}/{name}"), name)

    def place(self, request: dict, *, key: str) -> str:
        """Place an order. It is idempotent: the partner acts once per key. Returns a reference."""
        response = self.http.post("/requests", json=request, headers={"Idempotency-Key": key})
        if response.status_code == httpx.codes.CONFLICT:
            raise seawall.PermanentError(f"the {self.name} said no: {response.json()['detail']}")
        return response.raise_for_status().json()["reference"]

    def cancel(self, key: str) -> None:
        """Cancel the order with this `key`, even if the partner has not received it yet."""
        self.http.delete(f"/requests/{key}").raise_for_status()


airline = Partner("airline")
hotel = Partner("hotel")
bank = Partner("bank")
mail = Partner("mail")


@seawall.protect("fares")
def fare(city: str) -> int:
    """The fare in cents. While the airline is down, this is the last known fare."""
    return airline.http.get("/fares", params={"city": city}).raise_for_status().json()["cents"]
