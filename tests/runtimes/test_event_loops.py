"""Cancellation, clients and middleware, written with AnyIO and run on asyncio and on Trio."""

import socket
import subprocess
import sys

import anyio
import httpx
import pytest
import trio
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import seawall
from seawall import Bulkhead, CircuitBreaker, RateLimiter, Retry, TimeLimiter, TimeLimitExceeded
from seawall.core.waits import Sleep, wait
from seawall.web import ASGIMiddleware
from tests.runtimes.runtimes import HANG
from tests.web.middleware.sites import WsgiSite


def short():
    return TimeLimiter("short", timeout_duration="20ms")


def test_the_callers_cancellation_is_no_timeout_and_no_failure(loop):
    breaker, bulkhead = CircuitBreaker("b"), Bulkhead("b", max_concurrent_calls=1)
    timer = TimeLimiter("t", timeout_duration=HANG)
    call = seawall.Pipeline(Retry("r"), breaker, timer, bulkhead)(loop.function(int, HANG))

    async def main():
        with anyio.move_on_after(0.01) as scope:
            await call()
        return scope.cancelled_caught

    assert loop.run(main)
    assert (breaker.metrics.failed_calls, timer.metrics.timed_out_calls) == (0, 0)
    assert bulkhead.metrics.available_concurrent_calls == 1


def test_a_cancelled_waiter_gives_its_permit_back(loop):
    settings = {"limit_refresh_period": "1h", "timeout_duration": "2h"}
    limiter = RateLimiter("l", limit_for_period=1, **settings)
    limiter.acquire()

    async def main():
        with anyio.move_on_after(0.01):
            await limiter.acquire_async()

    loop.run(main)
    assert limiter.metrics.available_permissions == 0


def test_trio_lets_a_clean_up_wait():
    cleaned = []

    def steps():
        try:
            yield Sleep(seawall.Clock(), HANG * 10**9)
        finally:
            yield Sleep(seawall.Clock(), 1000)
            cleaned.append(True)

    async def main():
        with trio.move_on_after(0.001) as scope:
            await wait(steps())
        return scope.cancelled_caught

    assert trio.run(main) and cleaned


def test_a_breaker_inside_a_time_limit_counts_the_timeout_of_a_task_group(loop):
    breaker = CircuitBreaker("b")

    @short()
    @breaker
    async def fan_out():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep, HANG)
            tasks.start_soon(anyio.sleep, HANG)

    assert type(loop.outcome(fan_out)) is TimeLimitExceeded
    assert breaker.metrics.failed_calls == 1


def test_an_error_during_trios_cancellation_reaches_the_caller():
    timer = short()

    async def fails_to_close():
        try:
            await trio.sleep(HANG)
        finally:
            raise KeyError

    @timer
    async def fan_out():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails_to_close)
            await trio.sleep(HANG)

    with pytest.raises(ExceptionGroup) as caught:
        trio.run(fan_out)
    assert [type(each) for each in caught.value.exceptions] == [KeyError]
    assert timer.metrics.failed_calls == 1


def test_blocks_and_streams_have_time_limits(loop, clock):
    timer, items = TimeLimiter("t", timeout_duration=5, clock=clock), []

    async def block():
        async with timer.guard():
            clock.advance(5)
            await anyio.sleep(HANG)

    @timer
    async def stream():
        yield 1
        clock.advance(5)
        await anyio.sleep(HANG)

    async def consume():
        async for item in stream():
            items.append(item)

    assert [type(loop.outcome(each)) for each in (block, consume)] == [TimeLimitExceeded] * 2
    assert items == [1]


def test_a_store_serves_coroutines(loop, tmp_path):
    with seawall.connect(f"sqlite:///{tmp_path}/a.db") as store:
        settings = {"limit_refresh_period": "1d", "store_timeout": 30}
        limiter = RateLimiter("l", store=store, limit_for_period=2, **settings)
        task = seawall.Queue("q", store).task(name="t")(lambda: None)

        assert loop.outcomes(*[limiter(loop.function(int))] * 3).count(0) == 2
        assert loop.outcome(task.enqueue_async).record().state == "ready"


def test_a_protected_httpx_client(loop):
    retry = Retry("r", wait_duration="1ms")

    async def send(guard, method, url):
        async with seawall.clients.protect(httpx.AsyncClient(trust_env=False), guard) as client:
            return await client.request(method, url)

    with WsgiSite() as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, refusing = (
            f"http://127.0.0.1:{port}"
            for port in (server.serve(server.app).port, closed.getsockname()[1])
        )
        assert loop.outcome(lambda: send(retry, "GET", f"{url}/500")).status_code == 500
        assert len(server.entered) == 3
        late = loop.outcome(lambda: send(short(), "GET", f"{url}/slow"))
        assert isinstance(late, TimeLimitExceeded)
        # A POST is repeated only if it is known not to have been sent.
        assert type(loop.outcome(lambda: send(retry, "POST", refusing))) is httpx.ConnectError
        assert retry.metrics.failed_calls_with_retry == 2


def test_the_asgi_middleware(loop, clock):
    bulkhead, cancelled = Bulkhead("site", max_concurrent_calls=1), []
    limiter = RateLimiter("site", limit_for_period=4, limit_refresh_period="1d")
    app = FastAPI()
    timer = TimeLimiter("site", timeout_duration=5, clock=clock)
    app.add_middleware(ASGIMiddleware, limiter, bulkhead, timer)
    app.get("/plain")(lambda: seawall.remaining())
    app.get("/stream")(lambda: StreamingResponse(iter("ab")))
    app.get("/bug")(lambda: 1 / 0)

    @app.get("/slow")
    async def slow():
        try:
            clock.advance(5)
            await anyio.sleep(HANG)
        finally:
            cancelled.append(True)

    async def main():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://site.test") as client:
            return [
                await client.get(each) for each in ["/plain", "/stream", "/bug", "/slow", "/plain"]
            ]

    responses = loop.run(main)

    assert [each.status_code for each in responses] == [200, 200, 500, 504, 429]
    assert [each.text for each in responses[:2]] == ["5.0", "ab"]
    assert cancelled and bulkhead.metrics.available_concurrent_calls == 1


def test_what_needs_asyncio_says_so_under_trio(tmp_path):
    with seawall.connect(f"sqlite:///{tmp_path}/a.db") as store:
        worker, election = (
            seawall.Worker(seawall.Queue("q", store)),
            seawall.LeaderElection("e", store),
        )
        actuator = seawall.web.Actuator(seawall.Registry({}))
        for first_call in (
            worker.run_async,
            worker.__aenter__,
            seawall.Health().run_async,
            election.campaign(print).run_async,
            election.lead().__aenter__,
            lambda: actuator({"type": "http"}, None, None),
        ):
            with pytest.raises(RuntimeError, match="needs asyncio"):
                trio.run(first_call)
        assert not worker.running and election.leader() is None


def test_no_library_is_imported_until_it_is_used():
    program = """
import sys, seawall, seawall.web.middleware
seawall.standard("s").call(int)
print(*{"trio", "anyio", "gevent", "fastapi", "flask"} & set(sys.modules))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (run.returncode, run.stdout) == (0, "\n"), run.stderr
