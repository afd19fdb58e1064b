"""The shop's fake partners, made unreliable."""

import asyncio
import time
from collections import Counter

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

NAMES = ("airline", "hotel", "bank", "mail")
# `late` outlasts the shop's time limit and acts all the same; `lost reply` acts, then gives a 502.
FAULTS = ("down", "late", "lost reply")


class Unreliable:
    """ASGI middleware. A partner in `failing` always fails; the others fail 1% of calls."""

    def __init__(self, app, random):
        self._app = app
        self._random = random
        self.failing = {}
        self.airline_calls = Counter()  # by the second

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        partner = scope["path"].split("/")[1]
        if partner == "airline":
            self.airline_calls[int(time.monotonic())] += 1
        fault = self.failing.get(partner)
        if fault is None and self._random.random() < 0.01:
            fault = self._random.choice(FAULTS)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return

        async def received():
            return {"type": "http.request", "body": body}

        async def discard(message):
            pass

        if fault == "late":
            await asyncio.sleep(3)
        if fault != "down":
            await self._app(scope, received, discard if fault == "lost reply" else send)
        if fault in ("down", "lost reply"):
            await Response(status_code=502)(scope, receive, send)
