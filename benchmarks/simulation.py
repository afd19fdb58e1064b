"""How true and how fast `seawall simulate` is.

Truth: each built-in scenario runs for 30 s against a real HTTP server on loopback, which shares no
code with the model, under the same configuration and the same arrival times. The figures are the
simulator's error, in percent of what really happened, over three seeds. One run would not do: in
the flaky scenario the breaker sometimes opens by bad luck, which alone moves a run by a tenth.

Speed: the whole command, start-up included, for ten minutes at 200 calls a second through a retry,
a breaker, a limiter, a time limiter and a bulkhead.
"""

import asyncio
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import seawall
from benchmarks.harness import Figure
from benchmarks.loopback import drive, server
from seawall.simulation import Configured, Outcome, built_in, simulate
from seawall.simulation.runner import arrivals
from seawall.simulation.scenario import BUILT_IN

SETTINGS = {
    "retry": {"maxAttempts": 3, "waitDuration": "200ms"},
    "circuitbreaker": {"slidingWindowSize": 50, "waitDurationInOpenState": "2s"},
    "ratelimiter": {"limitForPeriod": 300, "limitRefreshPeriod": "1s", "timeoutDuration": "100ms"},
    "timelimiter": {"timeoutDuration": "1s"},
    "bulkhead": {"maxConcurrentCalls": 25},
}
CONFIG = {"seawall": {kind: {"instances": {"bench": each}} for kind, each in SETTINGS.items()}}


async def simulated_and_real(url, name, seed):
    scenario = built_in(name, duration=30, rate=50, latency=0.1)
    stages = [
        {"start": start / 1e9, **dataclasses.asdict(conditions)}
        for start, _, conditions in scenario.stages()
    ]
    times = [time / 1e9 for time, _, _ in arrivals(scenario, processes=1, seed=seed)]
    model = simulate(Configured(CONFIG, name="bench"), scenario, seed=seed).total
    answers, load = await drive(url, stages, seawall.Registry(CONFIG).protect("bench"), times)
    return {"answers": (model.outcomes[Outcome.ANSWERED], len(answers)), "load": (model.load, load)}


async def truth_figures(url, name):
    runs = [await simulated_and_real(url, name, seed) for seed in range(3)]
    figures = []
    for what in ("answers", "load"):
        simulated, real = zip(*(each[what] for each in runs), strict=True)
        error = abs(sum(simulated) / sum(real) - 1) * 100
        detail = f"simulated {simulated}, real {real}"
        figures.append(Figure(f"{name}: error in {what}, %", error, detail, at_most=10))
    return figures


async def all_truth_figures(url):
    groups = await asyncio.gather(*(truth_figures(url, name) for name in BUILT_IN))
    return [figure for group in groups for figure in group]


def speed_figure(config, name):
    command = [sys.executable, "-m", "seawall", "simulate", config, "bench", "--scenario", name]
    command += ["--duration", "10m", "--rate", "200", "--capacity", "20", "--json"]
    started = time.perf_counter()
    (report,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    took = time.perf_counter() - started
    return Figure(f"{name}: ten minutes, s", took, f"{report['offered']:,} calls", at_most=10)


def run():
    with server() as url:
        yield from asyncio.run(all_truth_figures(url))
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "bench.json")
        config.write_text(json.dumps(CONFIG))
        for name in ("outage", "slowdown", "flaky"):
            yield speed_figure(config, name)
