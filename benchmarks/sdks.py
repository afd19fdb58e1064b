"""What `protect` does for an SDK under a provider's limits, and what it costs.

Limits: four processes, each with eight tasks, call the gateway example's provider without pause
for 20 s. It allows 20,000 tokens and 180 requests in each 2 s, and an answer takes 0.1 s and a
quarter of `max_tokens`. seawall's limiters have the same numbers, on Redis. The quota is the
provider's first full bucket and its refill until the last answer.

Cost: one thread calls a server in another process that answers at once. The plain client and the
protected ones take turns for 31 rounds of 40 calls, and the figure is the median of the rounds'
ratios. The policies are a retry, a breaker, a rate limiter and a bulkhead, and `tokens=` for LLM
clients. Shown beside them are the same without `tokens=`, and `standard`, whose time limit moves a
blocking HTTP call to another thread.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anthropic
import grpc
import httpx2
import openai
from botocore.config import Config

import seawall
from benchmarks.harness import Figure, take_turns
from tests.support.clients import aws_session
from tests.support.grpc_service import OPTIONS, service
from tests.support.llm_server import reply_for
from tests.support.servers import Redis

PROCESSES, TASKS, SECONDS = 4, 8, 20
REQUESTS, TOKENS, PERIOD = 180, 20_000, 2
CALLS, ROUNDS = 40, 31
NEVER_REACHED = 10**9
QUESTION = {
    "model": "small",
    "max_tokens": 400,
    "messages": [{"role": "user", "content": "Why is the sea salty? " * 8}],
}
_SPAWN = multiprocessing.get_context("spawn")


def llm_client(kind, url):
    http = httpx2.AsyncClient if kind.__name__.startswith("Async") else httpx2.Client
    return kind(base_url=url, api_key="dummy", http_client=http(trust_env=False))


def overload(url, store_url, barrier):
    """Run one process's tasks. Returns how many calls succeeded, and how many failed."""
    client, outcomes = llm_client(openai.AsyncOpenAI, url), []
    if store_url is not None:
        store = seawall.connect(store_url)
        shared = {"limit_refresh_period": PERIOD, "algorithm": "token_bucket", "store": store}
        requests = seawall.RateLimiter("requests", limit_for_period=REQUESTS, **shared)
        tokens = seawall.RateLimiter("tokens", limit_for_period=TOKENS, **shared)
        policies = seawall.Pipeline(seawall.standard("llm"), requests)
        client = seawall.clients.protect(client, policies, tokens=tokens)
    create = client.chat.completions.create

    async def keep_asking(until):
        while time.monotonic() < until:
            try:
                outcomes.append(bool(await create(**QUESTION)))
            except (openai.APIError, seawall.SeawallError):
                outcomes.append(False)

    async def main(until):
        await asyncio.gather(*(keep_asking(until) for _ in range(TASKS)))

    barrier.wait(120)
    asyncio.run(main(time.monotonic() + SECONDS))
    return outcomes.count(True), outcomes.count(False), time.monotonic()


async def against_limits(store_url):
    """Returns the percentages of the quota used, of requests throttled and of calls failed."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples/llm_gateway"))
    from gateway.provider import Provider

    provider = Provider("word", REQUESTS, TOKENS, PERIOD, seconds_per_answer=0.1)
    runner, url = await provider.start()
    with _SPAWN.Manager() as manager, ProcessPoolExecutor(PROCESSES, _SPAWN) as pool:
        barrier = manager.Barrier(PROCESSES + 1)
        runs = [pool.submit(overload, url, store_url, barrier) for _ in range(PROCESSES)]
        await asyncio.to_thread(barrier.wait, 120)
        started = time.monotonic()
        succeeded, failed, ends = zip(
            *await asyncio.gather(*map(asyncio.wrap_future, runs)), strict=True
        )
    await runner.cleanup()
    counts, quota = provider.counts, TOKENS * (1 + (max(ends) - started) / PERIOD)
    return (
        100 * counts["tokens"] / quota,
        100 * counts["throttled"] / counts["requests"],
        100 * sum(failed) / (sum(succeeded) + sum(failed)),
    )


def limit_figures():
    with Redis() as redis:
        used, throttled, failed = asyncio.run(against_limits(redis.url))
    own = [f"the SDK's own retries: {each:.1f}" for each in asyncio.run(against_limits(None))]
    yield Figure("token quota used, %", used, own[0], at_least=90)
    yield Figure("requests that got a 429, %", throttled, own[1], at_most=1)
    yield Figure("calls that failed, %", failed, own[2])


def serve(pipe):
    """Answer HTTP and gRPC calls with as little work as possible, until `pipe` has a message."""

    def answer(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream, replies = connection.makefile("rb"), {}
        while line := stream.readline():
            path, length = line.split()[1].decode(), 0
            while (header := stream.readline().lower()).strip():
                length = int(header[15:]) if header.startswith(b"content-length:") else length
            stream.read(length)
            if path not in replies:
                body = json.dumps({} if path == "/" else reply_for(path))
                head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n"
                replies[path] = f"{head}Content-Type: application/json\r\n\r\n{body}".encode()
            connection.sendall(replies[path])

    def accept():
        while True:
            threading.Thread(target=answer, args=listener.accept()[:1], daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    server = grpc.server(ThreadPoolExecutor(1), [service(unary_unary=lambda request, _: request)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send((f"http://127.0.0.1:{listener.getsockname()[1]}", f"ipv4:127.0.0.1:{port}"))
    pipe.recv()
    server.stop(1).wait()


@contextmanager
def servers():
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


def limiter(name):
    return seawall.RateLimiter(name, limit_for_period=NEVER_REACHED, limit_refresh_period="1s")


def cost(name, connect, caller, has_tokens=False, runner=None):
    """`caller(client)` returns the function that makes one call. With a `runner`, it is async."""

    def micros(call):
        async def in_a_task():
            for _ in range(CALLS):
                await call()

        started = time.perf_counter()
        if runner is None:
            for _ in range(CALLS):
                call()
        else:
            runner.run(in_a_task())
        return (time.perf_counter() - started) / CALLS * 1e6

    policies = seawall.Pipeline(
        seawall.Retry(name), seawall.CircuitBreaker(name), limiter(name), seawall.Bulkhead(name)
    )
    tokens = {"tokens": limiter(f"{name} tokens")} if has_tokens else {}
    clients = {
        "plain": connect(),
        "policies": seawall.clients.protect(connect(), policies, **tokens),
        "no tokens": seawall.clients.protect(connect(), policies),
        "standard": seawall.clients.protect(connect(), seawall.standard(f"{name} standard")),
    }
    rivals = {key: partial(micros, caller(client)) for key, client in clients.items()}
    take_turns(rivals, 1)
    samples = take_turns(rivals, ROUNDS)

    def added(key):
        ratios = (it / plain for it, plain in zip(samples[key], samples["plain"], strict=True))
        return 100 * (statistics.median(ratios) - 1)

    plain = statistics.median(samples["plain"])
    detail = f"of {plain:.0f} µs; standard adds {added('standard'):.1f}%"
    detail += f"; without tokens= {added('no tokens'):.1f}%" * has_tokens
    return Figure(f"added to a call of {name}, %", added("policies"), detail, at_most=5)


def cost_figures():
    def chat(client):
        return partial(client.chat.completions.create, **QUESTION)

    def messages(client):
        return partial(client.messages.create, **QUESTION)

    def get_item(client):
        return partial(client.get_item, TableName="charges", Key={"id": {"S": "1"}})

    def echo(channel):
        return partial(channel.unary_unary("/test.Service/unary_unary"), b"hello")

    with servers() as (url, target), asyncio.Runner() as runner:
        yield cost("openai", partial(llm_client, openai.OpenAI, url), chat, True)
        yield cost("async openai", partial(llm_client, openai.AsyncOpenAI, url), chat, True, runner)
        yield cost("anthropic", partial(llm_client, anthropic.Anthropic, url), messages, True)
        aws = {"endpoint_url": url, "config": Config(proxies={})}
        yield cost("boto3", partial(aws_session().client, "dynamodb", **aws), get_item)
        yield cost("grpc", partial(grpc.insecure_channel, target, OPTIONS), echo)
        runner.get_loop()  # A channel belongs to the thread's current loop.
        connect = partial(grpc.aio.insecure_channel, target, OPTIONS)
        yield cost("grpc.aio", connect, echo, runner=runner)


def run():
    yield from limit_figures()
    yield from cost_figures()
