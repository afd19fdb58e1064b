"""Calls to other companies. Each passes the policies that application.yml has for its name."""

import httpx

import seawall

from .settings import PARTNERS_URL


class Partner:
    def __init__(self, name: str) -> None:
        self.name = name
        self.http = seawall.clients.protect(httpx.Client(base_url=f"{PARTNERS_URL}/{name}"), name)

    def place(self, request: dict, *, key: str) -> str:
        """Have the partner act, once for each key however often it is asked. Gives a reference."""
        response = self.http.post("/requests", json=request, headers={"Idempotency-Key": key})
        if response.status_code == httpx.codes.CONFLICT:
            raise seawall.PermanentError(f"the {self.name} said no: {response.json()['detail']}")
        return response.raise_for_status().json()["reference"]

    def cancel(self, key: str) -> None:
        """Take back what was placed under `key`, even if it has yet to arrive."""
        self.http.delete(f"/requests/{key}").raise_for_status()


airline = Partner("airline")
hotel = Partner("hotel")
bank = Partner("bank")
mail = Partner("mail")


@seawall.protect("fares")
def fare(city: str) -> int:
    """The fare in cents. While the airline is down, the last one that it gave."""
    return airline.http.get("/fares", params={"city": city}).raise_for_status().json()["cents"]
