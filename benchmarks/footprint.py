"""What seawall costs before any call is made: import time and memory.

Import times are the fastest of ten new interpreters. Memory is what tracemalloc sees, divided by
the number of objects. For keys, it includes their own text.
"""

import gc
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from functools import partial

import seawall
from benchmarks.harness import Figure
from seawall.testing import ManualClock

KEYS = 100_000
POLICIES = {
    "retry": seawall.Retry,
    "circuit breaker": seawall.CircuitBreaker,
    "rate limiter": partial(seawall.RateLimiter, limit_refresh_period="1s"),
    "bulkhead": seawall.Bulkhead,
    "time limiter": seawall.TimeLimiter,
    "thread pool": seawall.ThreadPoolBulkhead,
}


def import_millis(statement):
    program = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:
        # -E, so that bytecode is cached as for an installed package, whatever the shell says.
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", program]
        return 1000 * min(float(subprocess.check_output(command)) for _ in range(10))


def allocated():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def policy_bytes(make, *, used):
    def build():
        policy = make("name")
        if not used:
            return policy
        guarded = policy(abs)
        guarded(1)
        return guarded

    build()
    before = allocated()
    kept = [build() for _ in range(200)]
    return (allocated() - before) / len(kept)


def key_figures(algorithm):
    clock, threads = ManualClock(), threading.active_count()
    limiter = seawall.RateLimiter(
        "keys", limit_for_period=5, limit_refresh_period="1s", algorithm=algorithm, clock=clock
    )
    clock.advance("1h")
    before = allocated()
    for number in range(KEYS):
        limiter.for_key(f"user-{number}").acquire()
    busy, started = allocated() - before, threading.active_count() - threads
    clock.advance("1s")
    limiter.for_key("another").acquire()
    yield Figure(f"100,000 keys, {algorithm}, MB", busy / 1e6, at_most=40)
    yield Figure("  once idle, MB", (allocated() - before) / 1e6, at_most=0.1)
    yield Figure("  threads started", started, at_most=0)


def run():
    yield Figure("import seawall, ms", import_millis("import seawall"), at_most=40)
    yield Figure(
        "  and build a first policy, ms", import_millis("import seawall; seawall.Retry('a')")
    )
    tracemalloc.start()
    for name, make in POLICIES.items():
        size = policy_bytes(make, used=False)
        # A pool that has been used holds a thread.
        used = "" if name == "thread pool" else f"{policy_bytes(make, used=True):,.0f} bytes"
        detail = used and f"{used} with a decorated function, after a call"
        yield Figure(f"{name}, KB", size / 1024, detail, at_most=2)
    for algorithm in ("atomic", "token_bucket", "sliding_window"):
        yield from key_figures(algorithm)
    tracemalloc.stop()
