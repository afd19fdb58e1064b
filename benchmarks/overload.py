"""The overload policies, with default settings, against a real HTTP server on loopback.

Calls arrive at random times that do not depend on earlier answers, and latency counts from the time
a call was due. The server counts its own requests. Each comparison runs its two sides at once, so
that both meet the same machine.

- Budget: every request fails. 200 calls a second for 5 s, with three attempts each.
- Hedge: 2% of replies take 20 times the usual 40 ms. 150 calls a second for 20 s. The hedge learns
  its delay during the run.
- Adaptive bulkhead: the server works on 10 requests at once for about 100 ms each, and gets three
  times that for 30 s from a cold start, which is included. Its capacity is what it completes under
  the same traffic behind a fixed limit that keeps every worker busy. Unloaded is 25 calls a second.
"""

import asyncio
import itertools
import math
import random

import seawall
from benchmarks.harness import Figure
from benchmarks.loopback import drive, server

UNGUARDED = seawall.Pipeline()


def poisson(rate, seconds):
    chance = random.Random(0)
    times = itertools.accumulate(chance.expovariate(rate) for _ in itertools.count())
    return list(itertools.takewhile(lambda time: time < seconds, times))


def p99(latencies):
    return latencies[math.ceil(len(latencies) * 0.99) - 1]


async def budget_figures(url):
    down, times = [{"capacity": 1000, "latency": 0.005, "error_rate": 100}], poisson(200, 5)
    budgeted = seawall.Retry("bench", budget=seawall.RetryBudget("bench"))
    (_, plain), (_, held) = await asyncio.gather(
        drive(url, down, seawall.Retry("bench"), times), drive(url, down, budgeted, times)
    )
    calls = len(times)
    return [
        Figure("outage load, three attempts", plain / calls, f"{plain} requests, {calls} calls"),
        Figure("outage load, with a budget", held / calls, f"{held} requests", at_most=1.25),
    ]


async def hedge_figures(url):
    tail = [{"capacity": 1000, "latency": 0.04, "latency_spread": 1.3, "slow_share": 0.02}]
    times = poisson(150, 20)
    (plain, _), (hedged, sent) = await asyncio.gather(
        drive(url, tail, UNGUARDED, times), drive(url, tail, seawall.Hedge("bench"), times)
    )
    detail = f"{p99(plain) * 1000:.0f} ms to {p99(hedged) * 1000:.0f} ms"
    extra = (sent / len(times) - 1) * 100
    return [
        Figure("p99, plain / hedged", p99(plain) / p99(hedged), detail, at_least=5),
        Figure("hedges, % of calls", extra, f"{sent} requests, {len(times)} calls", at_most=10),
    ]


async def adaptive_figures(url):
    small, seconds = [{"capacity": 10, "latency": 0.1, "latency_spread": 1.5}], 30
    bulkhead, flood = seawall.AdaptiveBulkhead("bench"), poisson(300, seconds)
    saturating = seawall.Bulkhead("bench", max_concurrent_calls=30)
    (calm, _), (full, _), (guarded, _) = await asyncio.gather(
        drive(url, small, UNGUARDED, poisson(25, seconds)),
        drive(url, small, saturating, flood),
        drive(url, small, bulkhead, flood),
    )
    rates = f"{len(guarded) / seconds:.0f} of {len(full) / seconds:.0f} a second"
    tails = f"{p99(guarded) * 1000:.0f} ms against {p99(calm) * 1000:.0f} ms"
    return [
        Figure("goodput at 3x, % of capacity", len(guarded) / len(full) * 100, rates, at_least=85),
        Figure("p99 at 3x / unloaded p99", p99(guarded) / p99(calm), tails, at_most=3),
        Figure("limit found", bulkhead.metrics.limit, "the server has 10 workers"),
    ]


def run():
    with server() as url:
        for figures in (budget_figures, hedge_figures, adaptive_figures):
            yield from asyncio.run(figures(url))
