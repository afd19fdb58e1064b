"""Stands in for the airline, the hotel, the bank and the mail service.

They do what a workflow asks of any service: act once for each key, cancel by key, and refuse a
request that arrives after its own cancellation.
"""

import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header, HTTPException

app = FastAPI()
placed: defaultdict[str, dict[str, dict]] = defaultdict(dict)  # by partner, then by key
cancelled: set[str] = set()
down: set[str] = set()


def require_up(partner: str) -> None:
    if partner in down:
        raise HTTPException(503)


@app.get("/airline/fares")
async def fare(city: str) -> dict:
    require_up("airline")
    return {"cents": 9_900 + 1_000 * len(city)}


@app.post("/{partner}/requests")
async def place(partner: str, request: dict, idempotency_key: Annotated[str, Header()]) -> dict:
    require_up(partner)
    if idempotency_key in cancelled:
        raise HTTPException(409, "already cancelled")
    if partner == "hotel" and request["city"] == "Atlantis":
        raise HTTPException(409, "sold out")
    if partner == "bank" and request["card"] == "expired":
        raise HTTPException(409, "card declined")
    placed[partner].setdefault(idempotency_key, request)
    return {"reference": f"{partner}-{idempotency_key[-8:]}"}


@app.delete("/{partner}/requests/{key}")
async def cancel(partner: str, key: str) -> None:
    require_up(partner)
    cancelled.add(key)
    placed[partner].pop(key, None)


@contextmanager
def serving(app: FastAPI = app) -> Iterator[str]:
    """Serve on a free loopback port for the length of a block, and return the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # asyncio then sets TCP_NODELAY
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
