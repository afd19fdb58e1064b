import asyncio
import socket
import threading
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from seawall import Bulkhead, CircuitBreaker, RateLimiter, TimeLimiter
from seawall.web.middleware import ASGIMiddleware, Limit
from tests.support.calls import eventually


def test_a_late_application_is_cancelled(asgi, clock):
    bulkhead = Bulkhead("site", max_concurrent_calls=1)
    connection = asgi.guard(TimeLimiter("site", clock=clock), bulkhead).send("/slow")
    eventually(lambda: asgi.entered)

    clock.advance(1)

    assert connection.getresponse().status == 504
    eventually(lambda: asgi.left and bulkhead.metrics.available_concurrent_calls)


def test_one_that_listens_hears_of_a_disconnect_before_it_is_cancelled(asgi, clock):
    async def app(scope, receive, send):
        asgi.entered.append(await receive())
        try:
            asgi.left.append((await receive())["type"])
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            asgi.left.append("cancelled")
            raise

    connection = asgi.serve(ASGIMiddleware(app, TimeLimiter("site", clock=clock))).send()
    eventually(lambda: asgi.entered)

    clock.advance(1)

    assert connection.getresponse().status == 504
    eventually(lambda: asgi.left == ["http.disconnect", "cancelled"])


def test_fastapi(asgi, clock):
    started, stock = threading.Event(), CircuitBreaker("stock", initial_state="FORCED_OPEN")
    limiter = RateLimiter("a", limit_for_period=1, limit_refresh_period=60, clock=clock)

    @asynccontextmanager
    async def lifespan(app):
        started.set()
        yield

    app, shop = FastAPI(lifespan=lifespan), FastAPI()
    shop.add_middleware(ASGIMiddleware, Limit(limiter, path="/report"))
    app.add_middleware(ASGIMiddleware, TimeLimiter("site", clock=clock))
    app.mount("/shop", shop)
    shop.get("/report")(lambda: StreamingResponse(iter(["a", "b"])))
    shop.get("/stock")(stock(lambda: 1))
    app.get("/slow")(lambda: asgi.entered.append(1) or asgi.go_on.wait(30))
    asgi.serve(app, lifespan="on")

    assert started.is_set()
    assert asgi.get("/shop/report").body == b"ab"
    assert asgi.statuses("/shop/report", "/shop/stock", "/nowhere") == [429, 503, 404]
    connection = asgi.send("/slow")
    eventually(lambda: asgi.entered)
    clock.advance(1)
    assert connection.getresponse().status == 504


def test_an_upload_that_breaks_off_is_no_failure_of_the_service(asgi):
    breaker, bulkhead = CircuitBreaker("site"), Bulkhead("site", max_concurrent_calls=1)
    app = FastAPI()
    app.add_middleware(ASGIMiddleware, bulkhead, breaker)

    @app.post("/")
    async def upload(request: Request):
        asgi.entered.append(1)
        await request.body()

    with socket.create_connection(("127.0.0.1", asgi.serve(app).port)) as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf")
        eventually(lambda: asgi.entered)

    eventually(lambda: bulkhead.metrics.available_concurrent_calls)
    assert breaker.metrics.buffered_calls == 0
