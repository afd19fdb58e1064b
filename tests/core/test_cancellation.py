"""A task that seawall cancels leaves httpx's pool whole, whichever step it has reached."""

import asyncio
import ssl
from asyncio import CancelledError
from contextlib import asynccontextmanager, closing, suppress

import httpx
import httpx2
import pytest

import seawall
from seawall.core import cancellation
from seawall.testing import ManualClock

TLS = ssl.create_default_context()

libraries = pytest.mark.parametrize("library", [httpx, httpx2])


@asynccontextmanager
async def client_of_one_connection(library):
    """The server answers every path but /hang."""

    async def answer(reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, CancelledError):
            while True:
                if b"/hang" not in await reader.readuntil(b"\r\n\r\n"):
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    limits, timeout = library.Limits(max_connections=1), library.Timeout(30, pool=2)
    options = {"limits": limits, "timeout": timeout, "trust_env": False, "verify": TLS}
    async with library.AsyncClient(base_url=url, **options) as client:
        yield client
    server.close()


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def directly(request, after):
    task = asyncio.ensure_future(request())
    await turns(after)
    cancellation.cancel(task)
    await asyncio.wait([task])


async def as_a_hedge_that_loses(request, after):
    attempts = iter([request, lambda: turns(after)])
    await seawall.Hedge("h", delay=0).call_async(lambda: next(attempts)())


async def as_a_hedged_call(request, after):
    await directly(lambda: seawall.Hedge("h").call_async(request), after)


async def by_a_time_limiter(request, after):
    clock = ManualClock()
    task = asyncio.ensure_future(seawall.TimeLimiter("a", clock=clock).call_async(request))
    await turns(after + 1)
    clock.advance(1)
    with suppress(seawall.TimeLimitExceeded):
        await task


CANCELLERS = [as_a_hedge_that_loses, as_a_hedged_call, by_a_time_limiter, directly]


@libraries
@pytest.mark.parametrize("cancel", CANCELLERS)
def test_a_request_that_is_cancelled_at_any_step_frees_its_connection(library, cancel):
    async def main():
        for step in range(45):
            async with client_of_one_connection(library) as client:
                for _ in ("a new connection", "a reused one"):
                    await cancel(lambda: client.get("/"), step)
                    assert (await client.get("/")).text == "ok"

    asyncio.run(main())


@libraries
def test_requests_that_are_cancelled_while_they_wait_for_a_connection(library):
    async def main():
        for gap in range(12):
            async with client_of_one_connection(library) as client:
                holder = asyncio.create_task(client.get("/hang"))
                waiter = asyncio.create_task(client.get("/hang"))
                await turns(50)
                cancellation.cancel(holder)
                await turns(gap)
                cancellation.cancel(waiter)
                await asyncio.wait([holder, waiter])
                assert holder.cancelled() and waiter.cancelled()
                assert (await client.get("/")).text == "ok"

    asyncio.run(main())


def test_any_other_task_is_cancelled_at_once():
    async def main():
        task = asyncio.create_task(turns(100))
        await turns(3)
        cancellation.cancel(task)
        assert task.cancelling() == 1

    asyncio.run(main())
