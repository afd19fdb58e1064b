"""What being watched costs.

The stack is a retry, a breaker, a limiter and a bulkhead around a function that does nothing. Two
equal registries take turns: one bare, and one with an actuator and a Prometheus collector that have
been scraped. Each figure is the ratio of their best rounds.

The probes go over loopback to a standalone actuator whose one check never returns, 50 at a time
from the same process. Each is timed from connecting to the end of the reply. The first 50 wait for
the check's timeout, so the slowest answer is that plus the time to serve them.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator

import prometheus_client

import seawall
from benchmarks.harness import Figure, take_turns
from seawall.telemetry import PrometheusCollector

CALLS, ROUNDS = 2000, 100
PROBES, AT_ONCE, TIMEOUT = 1000, 50, 1.0
STACK = {
    "retry": {},
    "circuitbreaker": {},
    "ratelimiter": {"limitForPeriod": 10**12, "limitRefreshPeriod": "1s"},
    "bulkhead": {},
}


def run() -> Iterator[Figure]:
    yield from _stack()
    yield from _probes()


def _registry() -> seawall.Registry:
    kinds = {kind: {"instances": {"pay": settings}} for kind, settings in STACK.items()}
    return seawall.Registry({"resilience4j": kinds})


def _timer(registry: seawall.Registry, is_async: bool) -> Callable[[], float]:
    @registry.protect("pay")
    def plain() -> None: ...

    @registry.protect("pay")
    async def coroutine() -> None: ...

    async def calls() -> float:
        started = time.perf_counter()
        if is_async:
            for _ in range(CALLS):
                await coroutine()
        else:
            for _ in range(CALLS):
                plain()
        return (time.perf_counter() - started) / CALLS * 1e9

    return lambda: asyncio.run(calls())


def _stack() -> Iterator[Figure]:
    registries = {"bare": _registry(), "watched": _registry(), "listening": _registry()}
    seawall.web.Actuator(registries["watched"], token="benchmark")
    seawall.web.Actuator(registries["listening"], token="benchmark", success_events=True)
    served = prometheus_client.CollectorRegistry()
    served.register(PrometheusCollector(registries["watched"]))
    prometheus_client.generate_latest(served)
    for label, is_async in (("sync", False), ("async", True)):
        rivals = {name: _timer(registry, is_async) for name, registry in registries.items()}
        best = {name: min(times) for name, times in take_turns(rivals, ROUNDS).items()}
        for name, title, target in (
            ("watched", "with Prometheus and the actuator", 1.25),
            ("listening", "with success_events", None),
        ):
            detail = f"{best[name]:.0f} ns against {best['bare']:.0f} ns"
            yield Figure(f"{label} stack {title} / bare", best[name] / best["bare"], detail, target)


def _probes() -> Iterator[Figure]:
    health, never = seawall.Health(), threading.Event()
    health.add("share", never.wait, timeout=TIMEOUT, cache=0)
    times, threads = [], []

    async def probe_in_turn(port: int) -> None:
        for _ in range(PROBES // AT_ONCE):
            started = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
            if not (await reader.read()).startswith(b"HTTP/1.1 503"):
                raise RuntimeError("a probe of a hung check did not get 503")
            writer.close()
            times.append(time.perf_counter() - started)
            threads.append(threading.active_count())

    async def flood(port: int) -> None:
        await asyncio.wait_for(asyncio.gather(*(probe_in_turn(port) for _ in range(AT_ONCE))), 60)

    with seawall.web.Actuator(_registry(), health=health).serve(0) as server:
        before = threading.active_count()
        asyncio.run(flood(server.port))
    never.set()
    detail = f"{len(times)} probes; the median took {sorted(times)[len(times) // 2] * 1000:.0f} ms"
    yield Figure("slowest probe of a hung check / its timeout", max(times) / TIMEOUT, detail, 1.2)
    yield Figure("threads added by those probes", max(threads) - before, at_most=5)
