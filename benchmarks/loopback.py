"""A real HTTP dependency in a process of its own, and open-loop traffic to send it."""

import asyncio
import contextlib
import math
import random
import socket
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import aiohttp
from aiohttp import web

import seawall


class Service:
    """Works on `capacity` requests at once, and goes on with one whose client has left.

    `stages` says how it behaves from each `start`, in seconds after the first request.
    """

    def __init__(self, stages, seed):
        self.stages, self.received, self.began = stages, 0, None
        self.busy, self.line, self.chance = 0, deque(), random.Random(seed)

    @property
    def stage(self):
        elapsed = time.monotonic() - self.began
        return [each for each in self.stages if each.get("start", 0) <= elapsed][-1]

    async def handle(self):
        self.began = self.began or time.monotonic()
        self.received += 1
        if self.busy < self.stage["capacity"]:
            self.busy += 1
        elif len(self.line) >= self.stage.get("backlog", math.inf):
            return 503
        else:
            self.line.append(turn := asyncio.Event())
            await turn.wait()
        stage, chance = self.stage, self.chance
        sigma = math.log(stage.get("latency_spread", 1)) / 2.3263
        slowness = 20 if chance.random() < stage.get("slow_share", 0) else 1
        await asyncio.sleep(stage["latency"] * slowness * chance.lognormvariate(0, sigma))
        if self.line:
            self.line.popleft().set()
        else:
            self.busy -= 1
        return 500 if chance.random() * 100 < stage.get("error_rate", 0) else 200


def serve(listener):
    services = []

    async def create(request):
        services.append(Service(await request.json(), seed=len(services)))
        return web.json_response(len(services) - 1)

    async def work(request):
        return web.Response(status=await services[int(request.match_info["id"])].handle())

    async def received(request):
        return web.json_response(services[int(request.match_info["id"])].received)

    app = web.Application()
    app.add_routes([web.post("/", create), web.get("/{id}", work), web.get("/{id}/n", received)])
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


@contextlib.contextmanager
def server():
    """Returns the URL of a fresh server."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        root = Path(__file__).parents[1]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=root) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


async def drive(url, stages, guard, times, timeout=5.0):
    """Make one guarded call at each of `times`, whether or not earlier ones have ended.

    Returns the latency of each answer that came within `timeout`, counted from when its call was
    due, and the number of requests that the server received.
    """
    latencies = []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        async with session.post("/", json=stages) as response:
            service = await response.json()

        @guard
        async def fetch():
            async with session.get(f"/{service}") as response:
                if response.status != 200:
                    raise ConnectionError(response.status)

        async def call(due):
            with contextlib.suppress(ConnectionError, TimeoutError, seawall.Rejected):
                await fetch()
                latencies.append(time.monotonic() - due)

        began, calls = time.monotonic(), []
        for offset in times:
            await asyncio.sleep(began + offset - time.monotonic())
            calls.append(asyncio.create_task(call(began + offset)))
        _, unfinished = await asyncio.wait(calls, timeout=timeout)
        for task in unfinished:
            task.cancel()
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        async with session.get(f"/{service}/n") as response:
            return sorted(each for each in latencies if each <= timeout), await response.json()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
