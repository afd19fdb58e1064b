"""What a client does to its own request is not the service's failure or latency."""

import asyncio
import json
import socket
import struct
from contextlib import contextmanager, suppress

import flask
import pytest
from fastapi import FastAPI, Request
from gunicorn.config import Config
from gunicorn.http.parser import RequestParser

from seawall import AdaptiveBulkhead, Bulkhead, CircuitBreaker, TimeLimiter
from seawall.web.middleware import ASGIMiddleware, WSGIMiddleware
from seawall.web.middleware.upload import Upload
from tests.support.calls import eventually

HEAD = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
HALF = HEAD + b"Content-Length: 8\r\n\r\n[1, "
REST = b"2.0]"
HALF_IN_CHUNKS = HEAD + b"Transfer-Encoding: chunked\r\n\r\n4\r\n[1, \r\n"


class Shop:
    """An endpoint that reads a JSON body and then calls `work`, behind the middleware."""

    def __init__(self, service, clock):
        self.service, self.clock, self.orders, self.work = service, clock, [], lambda: None
        self.breaker = CircuitBreaker("site", slow_call_duration_threshold="500ms", clock=clock)
        self.bulkhead = Bulkhead("site", max_concurrent_calls=1)

    def open(self, *timers):
        if self.service.middleware is ASGIMiddleware:
            app = FastAPI()
            app.add_middleware(ASGIMiddleware, self.bulkhead, self.breaker, *timers)

            @app.post("/")
            async def order(request: Request):
                self.orders.append(json.loads(await request.body()))
                self.work()
        else:
            app = flask.Flask(__name__)
            app.wsgi_app = WSGIMiddleware(app.wsgi_app, self.bulkhead, self.breaker, *timers)

            @app.post("/")
            def order():
                self.orders.append(json.loads(flask.request.get_data()))
                self.work()
                return "ok"

        self.service.serve(app)
        return self

    @contextmanager
    def uploading(self, monkeypatch, start=HALF):
        """Enters once the application waits for the rest of the body."""
        waits = []
        monkeypatch.setattr(CircuitBreaker, "pause_timing", lambda *_: waits.append(1))
        reads = 2 if self.service.middleware is ASGIMiddleware else 1
        with socket.create_connection(("127.0.0.1", self.service.port), timeout=30) as client:
            client.sendall(start)
            eventually(lambda: len(waits) >= reads)
            yield client

    def counted(self):
        """The successful, failed and slow calls, once the request has ended."""
        eventually(lambda: self.bulkhead.metrics.available_concurrent_calls)
        metrics = self.breaker.metrics
        return metrics.successful_calls, metrics.failed_calls, metrics.slow_calls


def status_from(client):
    with client.makefile("rb") as reply:
        return int(reply.readline().split()[1])


@pytest.fixture
def shop(service, clock):
    return Shop(service, clock)


@pytest.fixture(params=["no time limit", "time limit", "inline time limit"])
def timers(request, clock):
    timer = TimeLimiter("site", timeout_duration=9, inline="inline" in request.param, clock=clock)
    return () if request.param.startswith("no") else (timer,)


@pytest.mark.parametrize("start", [HALF, HALF_IN_CHUNKS], ids=["length", "chunks"])
@pytest.mark.parametrize("resets", [False, True], ids=["close", "reset"])
def test_an_upload_that_breaks_off_is_not_counted(shop, timers, start, resets, monkeypatch):
    with shop.open(*timers).uploading(monkeypatch, start) as client:
        if resets:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    assert shop.counted() == (0, 0, 0)


@pytest.mark.parametrize(
    ("work", "status", "counted"),
    [
        (lambda clock: None, 200, (1, 0, 0)),
        (lambda clock: clock.advance(1), 200, (1, 0, 1)),
        (lambda clock: 1 / 0, 500, (0, 1, 0)),
    ],
    ids=["quick", "slow", "failing"],
)
def test_after_a_slow_upload_only_the_service_is_judged(
    shop, timers, clock, monkeypatch, work, status, counted
):
    shop.work = lambda: work(clock)
    with shop.open(*timers).uploading(monkeypatch) as client:
        clock.advance(5)
        client.sendall(REST)

        assert status_from(client) == status
    assert shop.counted() == counted


def test_an_upload_that_stalls_gets_408_and_is_never_served(shop, clock, monkeypatch):
    expired, revoke = [], Upload.revoke
    monkeypatch.setattr(Upload, "revoke", lambda self: (expired.append(1), revoke(self)))
    with shop.open(TimeLimiter("site", clock=clock)).uploading(monkeypatch) as client:
        clock.advance(1)
        if shop.service.middleware is WSGIMiddleware:
            # The answer waits for the read that is in progress.
            eventually(lambda: expired)
            client.sendall(REST)

        assert status_from(client) == 408
    assert (shop.counted(), shop.orders) == ((0, 0, 0), [])


@pytest.mark.parametrize(("upload", "failed"), [(0.8, 0), (0.2, 1)])
def test_a_timeout_counts_unless_the_upload_used_most_of_the_limit(
    shop, clock, monkeypatch, upload, failed
):
    shop.work = lambda: clock.advance(1.1 - upload)
    with shop.open(TimeLimiter("site", clock=clock)).uploading(monkeypatch) as client:
        clock.advance(upload)
        client.sendall(REST)

        assert status_from(client) == 504
    assert shop.counted()[:2] == (0, failed)


def test_a_slow_download_is_a_quick_success(clock):
    breaker = CircuitBreaker("site", slow_call_duration_threshold=1, clock=clock)

    def app(environ, start_response):
        start_response("200 OK", [])
        return [b"a", b"b"]

    for chunk in WSGIMiddleware(app, breaker)({"REQUEST_METHOD": "GET"}, lambda *_: None):
        clock.advance(60 * len(chunk))

    assert (breaker.metrics.successful_calls, breaker.metrics.slow_calls) == (1, 0)


def test_an_upload_that_broke_off_stays_so_when_the_application_reads_again():
    breaker, (server, client) = CircuitBreaker("site"), socket.socketpair()
    client.sendall(HALF_IN_CHUNKS)
    client.close()
    body = next(RequestParser(Config(), server, ("127.0.0.1", 1))).body

    def app(environ, start_response):
        for size in (99, 0, 99):
            with suppress(OSError):
                environ["wsgi.input"].read(size)
        start_response("500 Oops", [])
        return []

    environ = {"REQUEST_METHOD": "POST", "HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input": body}
    with server:
        list(WSGIMiddleware(app, breaker)(environ, lambda *_: None))

    assert breaker.metrics.buffered_calls == 0


@pytest.mark.parametrize(("slow_part", "is_cut"), [("upload", False), ("work", True)])
def test_only_slow_work_cuts_an_adaptive_limit(clock, slow_part, is_cut):
    bulkhead = AdaptiveBulkhead("site", clock=clock)
    limit, delays = bulkhead.metrics.limit, {}

    async def receive():
        await pause(delays.get("upload", 0))
        return {"type": "http.request"}

    async def pause(seconds):
        ends = clock.now() + int(seconds * 1e9)
        while clock.now() < ends:
            await asyncio.sleep(0)

    async def app(scope, receive, send):
        await receive()
        await pause(delays.get("work", 0.01))
        await send({"type": "http.response.start", "status": 200})

    async def visit():
        scope = {"type": "http", "method": "POST", "path": "/", "headers": []}
        await guarded(scope, receive, lambda message: asyncio.sleep(0))

    async def rounds(count):
        for _ in range(count):
            visits = asyncio.gather(*(visit() for _ in range(limit)))
            while not visits.done():
                await asyncio.sleep(0)
                clock.advance(0.01)

    guarded = ASGIMiddleware(app, bulkhead)
    asyncio.run(rounds(10))
    delays[slow_part] = 1
    asyncio.run(rounds(10))

    assert (bulkhead.metrics.limit < limit) == is_cut
