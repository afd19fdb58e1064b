"""How loading grows with a configuration, how soon bad input is refused, and what a name costs.

Each load builds a registry from a file of 1,000 or 10,000 instances, spread over four kinds, each
with a base config and three settings. The two sizes take turns and the fastest round of each
counts. Ten small loads make one round, so that both sizes meet as much of the machine's noise.

The calls compare `protect` with a `Pipeline` of the same policies, which is the cost of binding by
name. Rounds are interleaved, and the fastest counts.
"""

import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import seawall
from benchmarks.harness import Figure, take_turns

SETTINGS = {
    "retry": {"maxAttempts": 4, "waitDuration": "250ms", "retryExceptions": "java.io.IOException"},
    "circuitbreaker": {
        "slidingWindowSize": 20,
        "failureRateThreshold": 40,
        "initialState": "closed",
    },
    "ratelimiter": {"limitForPeriod": 10**12, "limitRefreshPeriod": "1s", "timeoutDuration": 0},
    "bulkhead": {"maxConcurrentCalls": 8, "maxWaitDuration": 10, "eventConsumerBufferSize": 10},
}
BAD_FILES = {
    "large.yml": "a: b\n" * 1_100_000,
    "flow.yml": "a: " + "[" * 1_000_000,
    "block.yml": "".join(f"{' ' * depth}a:\n" for depth in range(3000)),
    "deep.json": "[" * 1_000_000,
    "aliases.yml": "l0: &l0 [x, x]\n"
    + "".join(f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 30)),
}


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for suffix, rounds in ((".yml", 2), (".properties", 3), (".json", 3)):
            yield _growth(folder, suffix, rounds)
        yield _refusals(folder)
    yield _calls()


def _growth(folder: Path, suffix: str, rounds: int) -> Figure:
    def load(path: Path, count: int) -> float:
        gc.collect()
        repeats, started = 10_000 // count, time.perf_counter()
        for _ in range(repeats):
            assert len(seawall.Registry(path).policies()) == count
        return (time.perf_counter() - started) / repeats

    rivals = {}
    for count in (1000, 10_000):
        path = folder / f"{count}{suffix}"
        path.write_text(_text(count, suffix))
        rivals[str(count)] = partial(load, path, count)
    small, large = map(min, take_turns(rivals, rounds).values())
    detail = f"{large:.2f} s / {small:.3f} s"
    return Figure(f"10,000 instances / 1,000, {suffix}", large / small, detail, at_most=12)


def _text(count: int, suffix: str) -> str:
    tree = {
        f"resilience4j.{kind}": {
            "configs": {"usual": {"eventConsumerBufferSize": 5}},
            "instances": {
                f"service{number}": {"baseConfig": "usual", **settings}
                for number in range(count // len(SETTINGS))
            },
        }
        for kind, settings in SETTINGS.items()
    }
    return json.dumps(tree) if suffix == ".json" else "".join(_lines(tree, suffix, ()))


def _lines(tree: dict, suffix: str, path: tuple[str, ...]) -> Iterator[str]:
    for key, value in tree.items():
        is_leaf = not isinstance(value, dict)
        if suffix == ".yml":
            yield f"{'  ' * len(path)}{key}: {value if is_leaf else ''}\n"
        elif is_leaf:
            yield f"{'.'.join([*path, key])}={value}\n"
        if not is_leaf:
            yield from _lines(value, suffix, (*path, key))


def _refusals(folder: Path) -> Figure:
    took = {}
    for name, text in BAD_FILES.items():
        (folder / name).write_text(text)
        started = time.perf_counter()
        try:
            seawall.Registry(folder / name)
        except seawall.ConfigError:
            took[name] = time.perf_counter() - started
        else:
            raise AssertionError(f"{name} was accepted")
    slowest = max(took, key=took.__getitem__)
    return Figure("slowest refusal of a bad file, s", took[slowest], slowest, at_most=2)


def _calls() -> Figure:
    sections = {kind: {"instances": {"a": settings}} for kind, settings in SETTINGS.items()}
    named = seawall.Registry({"resilience4j": sections}).protect("a")

    def time_calls(fn: Callable[[], None]) -> float:
        started = time.perf_counter_ns()
        for _ in range(10_000):
            fn()
        return (time.perf_counter_ns() - started) / 10_000

    guards = {"named": named, "plain": seawall.Pipeline(*named.policies)}
    rivals = {name: partial(time_calls, guard(lambda: None)) for name, guard in guards.items()}
    by_name, in_code = map(min, take_turns(rivals, 30).values())
    detail = f"{by_name:.0f} ns / {in_code:.0f} ns"
    return Figure("a call through protect / Pipeline", by_name / in_code, detail, at_most=1.1)
