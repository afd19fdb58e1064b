"""Breakers and bulkheads with a state for each key, in one process.

- Time: the whole call of a decorated function that takes one argument and does nothing. The keyed
  one takes its key from that argument, and its policy holds 1,000 other keys. Rivals take turns for
  150 rounds of 1,000 calls, and each one's fastest counts.
- Memory: what `tracemalloc` counts after one successful call for each of 100,000 text keys.
"""

import threading
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial

import seawall
from benchmarks.harness import Figure, take_turns

CALLS, ROUNDS, KEYS = 1000, 150, 100_000


def _work(tenant: str) -> None:
    pass


def _time(function) -> float:
    started = time.perf_counter_ns()
    for _ in range(CALLS):
        function("tenant")
    return (time.perf_counter_ns() - started) / CALLS


def run() -> Iterator[Figure]:
    for policy_type in (seawall.CircuitBreaker, seawall.Bulkhead):
        keyed = policy_type("keyed").keyed_by(lambda tenant: tenant)(_work)
        for number in range(1000):
            keyed(str(number))
        rivals = {"keyed": keyed, "plain": policy_type("plain")(_work)}
        times = take_turns({name: partial(_time, each) for name, each in rivals.items()}, ROUNDS)
        with_keys, without = min(times["keyed"]), min(times["plain"])
        name, detail = policy_type.kind.replace("_", " "), f"{with_keys:.0f} and {without:.0f} ns"
        yield Figure(f"{name}, keyed / not keyed", with_keys / without, detail, at_most=2)

    breaker, threads = seawall.CircuitBreaker("many"), threading.active_count()
    keyed = breaker.keyed_by(lambda tenant: tenant)(_work)
    tracemalloc.start()
    for number in range(KEYS):
        keyed(f"tenant-{number}")
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert breaker.metrics.keys == KEYS
    yield Figure("100,000 breaker keys, MB", size / 1e6, "", at_most=100)
    yield Figure("  threads started", threading.active_count() - threads, "", at_most=0)
