"""Rules that hold for any policies in any order, whatever times out or is cancelled.

The pipelines and the calls come from a seed. Threads and timers are real, so the interleaving
varies, and each rule has to hold for all of them.
"""

import asyncio
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import seawall
from tests.support.calls import eventually

SEEDS, CALLERS, CALLS = range(60), 3, 3
MS = 0.001


class Case:
    """A random pipeline, and a record of what the function that it guards has done."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        # Under asyncio, a pool makes the guarded function a plain one.
        self.has_pool = pick.random() < 0.3
        self.limit, self.may_overlap, self.bulkhead = pick.randint(1, 3), False, None
        kinds = ["retry", "limiter", *(["pool"] * self.has_pool)]
        kinds += ["bulkhead"] * (pick.random() < 0.8)
        kinds += pick.choices(["retry", "limiter", "breaker", "rate", "fallback", "hedge"], k=2)
        pick.shuffle(kinds)
        self.kinds = kinds
        self.guard = seawall.Pipeline(*(self._build(k, f"p{n}") for n, k in enumerate(kinds)))
        self._lock = threading.Lock()
        self.started, self.running = Counter(), Counter()
        self.refused, self.faults = [], set()

    def _build(self, kind, name):
        pick = self.random
        if kind == "retry":
            # Left out unless it is set, as most programs do.
            overlap = {"idempotent": True} if pick.random() < 0.15 else {}
            self.may_overlap |= bool(overlap)
            wait = pick.choice([0, 2, 8]) * MS
            return seawall.Retry(name, wait_duration=wait, max_attempts=2, **overlap)
        if kind == "limiter":
            timeout, cancel = pick.choice([2, 5, 20]) * MS, pick.random() < 0.6
            return seawall.TimeLimiter(name, timeout_duration=timeout, cancel_running_future=cancel)
        if kind == "bulkhead":
            wait = pick.choice([0, 5]) * MS
            self.bulkhead = seawall.Bulkhead(
                name, max_concurrent_calls=self.limit, max_wait_duration=wait
            )
            return self.bulkhead
        if kind == "pool":
            size, queue = pick.randint(1, 6), pick.randint(0, 2)
            return seawall.ThreadPoolBulkhead(
                name, core_thread_pool_size=size, max_thread_pool_size=size, queue_capacity=queue
            )
        if kind == "breaker":
            return seawall.CircuitBreaker(
                name, sliding_window_size=2, wait_duration_in_open_state=5 * MS
            )
        if kind == "rate":
            return seawall.RateLimiter(
                name, limit_for_period=2, limit_refresh_period=10 * MS, timeout_duration=0
            )
        if kind == "hedge":
            self.may_overlap = True
            return seawall.Hedge(name, delay=3 * MS)
        return seawall.Fallback(lambda error, *_: None)

    def plans(self):
        """For each caller's calls: an id, each attempt's time and fate, and when to cancel."""
        pick = self.random
        return [
            [
                (
                    (caller, call),
                    [(pick.choice([0, 4, 12]) * MS, pick.random() < 0.5) for _ in range(4)],
                    pick.choice([1, 6, None, None]),
                )
                for call in range(CALLS)
            ]
            for caller in range(CALLERS)
        ]

    @contextmanager
    def attempt(self, call, script):
        with self._lock:
            duration, fails = script[self.started[call] % len(script)]
            self.started[call] += 1
            self.running[call] += 1
            if self.running[call] > 1 and not self.may_overlap:
                self.faults.add("two attempts of one call overlap")
            # Where overlap is allowed, a permit around it covers all the attempts of its call.
            bodies = len(+self.running) if self._shares_permits() else self.running.total()
            if self.bulkhead is not None and bodies > self.limit:
                self.faults.add("the bulkhead is exceeded")
        try:
            yield duration
        finally:
            with self._lock:
                self.running[call] -= 1
        if fails:
            raise ConnectionError

    def _shares_permits(self):
        inside = self.kinds[self.kinds.index("bulkhead") :] if self.bulkhead else ()
        return self.may_overlap and ("hedge" in inside or "retry" in inside)

    def work(self, call, script):
        with self.attempt(call, script) as duration:
            time.sleep(duration)

    async def work_async(self, call, script):
        with self.attempt(call, script) as duration:
            try:
                await asyncio.sleep(duration)
            finally:
                await asyncio.sleep(duration / 4)  # Clean-up, which a cancellation has to wait for.

    @contextmanager
    def calling(self, call):
        try:
            yield
        except seawall.Rejected:
            self.refused.append(call)
        except (ConnectionError, TimeoutError):
            pass

    def is_idle(self):
        free = self.bulkhead.metrics.available_concurrent_calls if self.bulkhead else self.limit
        return free == self.limit and not self.running.total()

    def verdict(self):
        eventually(self.is_idle)
        if any(self.started[call] for call in self.refused):
            self.faults.add("a call that ran was reported as refused")
        return self.faults


def run_on_threads(case):
    work = case.guard(case.work)

    def caller(calls):
        for call, script, _ in calls:
            with case.calling(call):
                work(call, script)

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(caller, case.plans()))


def run_as_tasks(case):
    work = case.work if case.has_pool else case.work_async

    async def caller(calls):
        for call, script, cancel_after in calls:
            with case.calling(call):
                timeout = cancel_after and cancel_after * MS
                await asyncio.wait_for(case.guard.call_async(work, call, script), timeout)

    async def main():
        await asyncio.gather(*map(caller, case.plans()))
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    asyncio.run(main())


@pytest.mark.parametrize("run", [run_on_threads, run_as_tasks])
def test_any_pipeline_keeps_its_promises(run, caplog):
    caplog.set_level(logging.ERROR, "seawall")

    def check(seed):
        run(case := Case(seed))
        return case, case.verdict()

    with ThreadPoolExecutor(4) as cases:
        results = list(cases.map(check, SEEDS))

    faults = [(seed, it.kinds, faults) for seed, (it, faults) in enumerate(results) if faults]
    assert not faults
    assert any(case.refused for case, _ in results)
    assert any(max(case.started.values(), default=0) > 1 for case, _ in results)
