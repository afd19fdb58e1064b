"""Starts two stand-in providers and the gateway on this machine, and sends it some traffic."""

import argparse
import asyncio
import os
import socket
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp

from gateway.provider import Provider


async def ask(session, tenant, count, text="Why is the sea salty?"):
    """Ask `count` questions at once, and return who answered them."""

    async def one():
        question, headers = {"question": text}, {"X-Tenant": tenant}
        async with session.post("/ask", json=question, headers=headers) as response:
            answer = await response.text()
            return answer.split()[0] if response.ok else f"HTTP {response.status}"

    return dict(sorted(Counter(await asyncio.gather(*(one() for _ in range(count)))).items()))


async def start_gateway(stack, workers, urls):
    """Run uvicorn until `stack` is closed, and return its URL."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    env = {"SEAWALL_STORE": f"sqlite:///{folder}/store.db", **os.environ, **urls}
    env |= {"MAIN_KEY": "dummy", "SPARE_KEY": "dummy", "NO_PROXY": "127.0.0.1"}
    options = ["--fd", str(listener.fileno()), "--workers", str(workers), "--log-level", "warning"]
    command = [sys.executable, "-m", "uvicorn", "gateway.web:app", *options]
    server = await asyncio.create_subprocess_exec(*command, env=env, pass_fds=[listener.fileno()])
    stack.push_async_callback(server.wait)
    stack.callback(server.terminate)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def main(workers):
    async with AsyncExitStack() as stack:
        providers, urls = {name: Provider(name) for name in ("main", "spare")}, {}
        for name, provider in providers.items():
            runner, urls[f"{name.upper()}_URL"] = await provider.start()
            stack.push_async_callback(runner.cleanup)
        url = await start_gateway(stack, workers, urls)
        session = await stack.enter_async_context(aiohttp.ClientSession(url))

        print("one question:", await ask(session, "quiet", 1))
        noisy, quiet = await asyncio.gather(ask(session, "noisy", 40), ask(session, "quiet", 3))
        print("a noisy tenant sends 40 at once:", noisy)
        print("a quiet tenant sends 3 meanwhile:", quiet)
        print("the main provider's 429s:", providers["main"].counts["throttled"])
        providers["main"].is_down = True
        print("while the main provider is down:", await ask(session, "quiet", 3))
        providers["main"].is_down = False
        await ask(session, "wordy", 1, "Why? " * 1500)
        print("a tenant that has spent its budget:", await ask(session, "wordy", 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    asyncio.run(main(parser.parse_args().workers))
