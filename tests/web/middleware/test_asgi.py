import asyncio
import threading
from contextlib import asynccontextmanager

import anyio
from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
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


def test_one_that_listens_receives_a_disconnect_before_it_is_cancelled(asgi, clock):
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


def test_a_plain_endpoint_keeps_its_permit_and_its_dependencies_until_it_ends(asgi, clock):
    bulkhead, app = Bulkhead("site", max_concurrent_calls=1), FastAPI()
    app.add_middleware(ASGIMiddleware, bulkhead, TimeLimiter("site", clock=clock))

    def session():
        try:
            yield
        finally:
            asgi.left.append("session")

    @app.get("/", dependencies=[Depends(session)])
    def slow():
        asgi.entered.append(1)
        asgi.go_on.wait(30)
        asgi.left.append("endpoint")

    connection = asgi.serve(app).send()
    eventually(lambda: asgi.entered)
    clock.advance(1)

    assert connection.getresponse().status == 504
    assert asgi.statuses("/", "/") == [503, 503]
    asgi.go_on.set()
    eventually(lambda: bulkhead.metrics.available_concurrent_calls)
    assert asgi.left[0] == "endpoint"


def test_a_request_that_times_out_while_it_queues_for_a_thread_never_starts(asgi, clock):
    bulkhead, threads = Bulkhead("site", max_concurrent_calls=2), []

    @asynccontextmanager
    async def one_thread(app):
        threads.append(anyio.to_thread.current_default_thread_limiter())
        threads[0].total_tokens = 1
        yield

    app = FastAPI(lifespan=one_thread)
    app.add_middleware(ASGIMiddleware, bulkhead, TimeLimiter("site", clock=clock))

    @app.get("/{name}")
    def slow(name):
        asgi.entered.append(name)
        asgi.go_on.wait(30)

    first = asgi.serve(app, lifespan="on").send("/first")
    eventually(lambda: asgi.entered)
    second = asgi.send("/second")
    eventually(lambda: threads[0].statistics().tasks_waiting)
    clock.advance(1)

    assert [each.getresponse().status for each in (first, second)] == [504, 504]
    eventually(lambda: bulkhead.metrics.available_concurrent_calls == 1)
    asgi.go_on.set()
    eventually(lambda: bulkhead.metrics.available_concurrent_calls == 2)
    assert asgi.entered == ["first"]


def test_a_plain_dependency_that_ends_late_does_not_start_the_endpoint(asgi, clock):
    bulkhead, app = Bulkhead("site", max_concurrent_calls=1), FastAPI()
    app.add_middleware(ASGIMiddleware, bulkhead, TimeLimiter("site", clock=clock))

    def sign_in():
        asgi.entered.append("dependency")
        asgi.go_on.wait(30)

    @app.get("/", dependencies=[Depends(sign_in)])
    def pay():
        asgi.entered.append("endpoint")

    connection = asgi.serve(app).send()
    eventually(lambda: asgi.entered)
    clock.advance(1)

    assert connection.getresponse().status == 504
    asgi.go_on.set()
    eventually(lambda: bulkhead.metrics.available_concurrent_calls)
    assert asgi.entered == ["dependency"]


def test_with_cors_outside_a_page_can_read_the_rejection(asgi):
    app = FastAPI()
    app.add_middleware(ASGIMiddleware, Bulkhead("site", max_concurrent_calls=0))
    app.add_middleware(CORSMiddleware, allow_origins=["*"], expose_headers=["Retry-After"])

    reply = asgi.serve(app).get(headers={"Origin": "http://app.test"})

    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (503, "*")
