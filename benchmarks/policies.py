"""What a policy adds to a call that succeeds, beside nopanic, tenacity, pybreaker and limits.

Each figure is the whole call `f(1)` of a decorated function that does nothing, with metrics on and
no listeners. All rivals take turns for 150 rounds of about 2 ms, and each one's fastest round
counts. The coroutine never suspends, so an async figure has no trip through the event loop in it.
"""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import limits
import nopanic
import pybreaker
import tenacity

import seawall
from benchmarks.harness import Figure, take_turns

ROUNDS = 150
ROUND_NANOS = 2_000_000
PLENTY = 10**9
TARGETS = {"retry": 1.0, "breaker": 0.45, "limiter": 0.5, "bulkhead": 0.4, "pipeline": 0.25}


def nothing(x):
    return x


async def nothing_async(x):
    return x


def seawall_guards():
    makers = {
        "retry": lambda: seawall.Retry("bench"),
        "breaker": lambda: seawall.CircuitBreaker("bench"),
        "limiter": lambda: seawall.RateLimiter(
            "bench", limit_for_period=PLENTY, limit_refresh_period=1
        ),
        "bulkhead": lambda: seawall.Bulkhead("bench"),
    }
    instances = {
        "retry": {"maxAttempts": 3},
        "circuitbreaker": {"slidingWindowSize": 100},
        "ratelimiter": {"limitForPeriod": PLENTY, "limitRefreshPeriod": "1s"},
        "bulkhead": {"maxConcurrentCalls": 25},
    }
    guards = {name: make() for name, make in makers.items()}
    guards["pipeline"] = seawall.Pipeline(*(make() for make in makers.values()))
    guards["protect"] = seawall.protect("bench")
    sections = {kind: {"instances": {"bench": each}} for kind, each in instances.items()}
    seawall.configure({"resilience4j": sections})
    return guards


def nopanic_guards():
    makers = {
        "retry": nopanic.retry,
        "breaker": nopanic.circuit_breaker,
        "limiter": partial(nopanic.rate_limit, PLENTY),
        "bulkhead": partial(nopanic.bulkhead, 25, max_wait=0),
    }
    stack = nopanic.compose(*(make() for make in makers.values()))
    return {name: make() for name, make in makers.items()} | {"pipeline": stack}


def usual_peers(is_async):
    """The libraries that most services use today. pybreaker cannot guard a coroutine."""
    quota = limits.RateLimitItemPerSecond(PLENTY)
    window = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
    window_async = limits.aio.strategies.FixedWindowRateLimiter(limits.aio.storage.MemoryStorage())
    semaphore = threading.Semaphore(25)

    def limited(fn):
        async def call_async(*args, **kwargs):
            return await window_async.hit(quota) and await fn(*args, **kwargs)

        return call_async if is_async else lambda *a, **k: window.hit(quota) and fn(*a, **k)

    def bounded(*args, **kwargs):
        with semaphore:
            return nothing(*args, **kwargs)

    retry = tenacity.retry(stop=tenacity.stop_after_attempt(3))
    fn = nothing_async if is_async else nothing
    peers = {"retry": ("tenacity", retry(fn)), "limiter": ("limits", limited(fn))}
    if not is_async:
        peers["breaker"] = "pybreaker", pybreaker.CircuitBreaker()(fn)
        together = retry(pybreaker.CircuitBreaker()(limited(bounded)))
        peers["pipeline"] = "tenacity + pybreaker + limits + Semaphore", together
    return peers


def fastest(functions, loop=None):
    """The nanoseconds that one call of each function takes."""

    def time_calls(fn, calls):
        started = time.perf_counter_ns()
        for _ in range(calls):
            fn(1)
        return (time.perf_counter_ns() - started) / calls

    async def time_awaits(fn, calls):
        started = time.perf_counter_ns()
        for _ in range(calls):
            await fn(1)
        return (time.perf_counter_ns() - started) / calls

    def measure(fn, calls):
        return loop.run(time_awaits(fn, calls)) if loop else time_calls(fn, calls)

    def one_round(fn):
        estimate = min(measure(fn, 100) for _ in range(5))
        return partial(measure, fn, max(int(ROUND_NANOS / estimate), 20))

    samples = take_turns({name: one_round(fn) for name, fn in functions.items()}, ROUNDS)
    return {name: min(times) for name, times in samples.items()}


def policy_figures(loop):
    fn, label = (nothing_async, "async") if loop else (nothing, "sync")
    ours, peers = seawall_guards(), usual_peers(is_async=bool(loop))
    functions = {("seawall", name): guard(fn) for name, guard in ours.items()}
    functions |= {("nopanic", name): guard(fn) for name, guard in nopanic_guards().items()}
    functions |= {("peer", name): guarded for name, (_, guarded) in peers.items()}
    cost = fastest(functions, loop)
    for name in ours:
        like = "pipeline" if name == "protect" else name
        own, rival = cost["seawall", name], cost["nopanic", like]
        detail = f"{own:,.0f} ns; nopanic {rival:,.0f}"
        if name in peers:
            detail += f"; {peers[name][0]} {cost['peer', name]:,.0f}"
        yield Figure(f"{name}, {label} / nopanic", own / rival, detail, at_most=TARGETS[like])


def time_limiter_figures(loop):
    async def with_timeout(*args, **kwargs):
        async with asyncio.timeout(10):
            return await nothing_async(*args, **kwargs)

    limiter = seawall.TimeLimiter("bench", timeout_duration=10)
    with ThreadPoolExecutor(1) as executor:
        for label, rival_name, runner, own, rival in (
            ("async", "asyncio.timeout", loop, limiter(nothing_async), with_timeout),
            (
                "sync",
                "executor",
                None,
                limiter(nothing),
                lambda x: executor.submit(nothing, x).result(10),
            ),
        ):
            cost = fastest({"own": own, "rival": rival}, runner)
            yield Figure(
                f"time limiter, {label} / {rival_name}",
                cost["own"] / cost["rival"],
                f"{cost['own']:,.0f} ns; {rival_name} {cost['rival']:,.0f}",
                at_most=1.2,
            )


def run():
    with asyncio.Runner() as loop:
        yield from policy_figures(None)
        yield from policy_figures(loop)
        yield from time_limiter_figures(loop)
