"""Django behind the middleware, under gunicorn and uvicorn."""

import socket
import struct
from contextlib import ExitStack

import pytest

from tests.support.calls import eventually

SERVERS = {
    "gunicorn": "-m gunicorn --bind fd://FD --threads 8 guarded_django:wsgi",
    "uvicorn": "-m uvicorn --fd FD --lifespan off --no-access-log guarded_django:asgi",
}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf'
UNFINISHED = [
    b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n[1, ",
    b"POST /form HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n" + PART,
]


@pytest.mark.parametrize("server", SERVERS)
def test_only_the_services_own_failures_count(start, server):
    service = start(SERVERS[server])

    def counts():
        """The requests that run, and those that have succeeded and failed."""
        return service.http.get("/counts").json()

    def hang_up(requests, *, resets):
        with ExitStack() as stack:
            for request in requests:
                client = stack.enter_context(socket.create_connection(("127.0.0.1", service.port)))
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                client.sendall(request)
            eventually(lambda: counts()[0] == len(requests), timeout=60)
        eventually(lambda: counts()[0] == 0)

    for resets in (False, True):
        hang_up(UNFINISHED, resets=resets)
    assert counts() == [0, 0, 0]

    hang_up([b"GET /download HTTP/1.1\r\nHost: a\r\n\r\n"], resets=True)
    assert counts()[2] == 0

    assert service.http.post("/bug", content="[]").status_code == 500
    eventually(lambda: counts()[::2] == [0, 1])

    # If they waited, each would get a permit.
    assert 429 in [service.http.get("/limited").status_code for _ in range(4)]
