"""Limits under many threads and event loops at once, forks under load, and exit."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import seawall
from tests.support.calls import eventually


@pytest.fixture(autouse=True)
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def stampede(plain, coroutine, calls, threads=32, tasks=8):
    """Call from `threads` threads and two loops, `calls` times each. Gives how many got through."""
    start = threading.Barrier(threads + 2)

    def from_thread():
        start.wait()
        passed = 0
        for _ in range(calls):
            with suppress(seawall.Rejected):
                plain()
                passed += 1
        return passed

    async def from_task():
        passed = 0
        for _ in range(calls):
            with suppress(seawall.Rejected):
                await coroutine()
                passed += 1
        return passed

    async def from_loop():
        start.wait()
        return sum(await asyncio.gather(*(from_task() for _ in range(tasks))))

    with ThreadPoolExecutor(threads + 2) as pool:
        callers = [pool.submit(from_thread) for _ in range(threads)]
        callers += [pool.submit(asyncio.run, from_loop()) for _ in range(2)]
        return sum(caller.result() for caller in callers)


async def nothing():
    await asyncio.sleep(0)


@pytest.mark.parametrize("algorithm", list(seawall.Algorithm))
@pytest.mark.parametrize("keyed", [False, True])
def test_a_limiter_admits_exactly_its_limit(clock, algorithm, keyed):
    limiter = seawall.RateLimiter(
        "l",
        clock=clock,
        limit_for_period=3000,
        limit_refresh_period=1,
        timeout_duration=0,
        algorithm=algorithm,
    )
    guard = limiter.for_key("k") if keyed else limiter

    assert stampede(guard(int), guard(nothing), calls=100) == 3000


def test_counters_are_exact_and_nothing_is_refused_below_the_limits(clock):
    retry, timer = seawall.Retry("r"), seawall.TimeLimiter("t", inline=True, clock=clock)
    breaker = seawall.CircuitBreaker("b", sliding_window_size=10**6)
    bulkhead = seawall.Bulkhead("h", max_concurrent_calls=48)
    limiter = seawall.RateLimiter("l", clock=clock, limit_for_period=10**4, limit_refresh_period=1)
    guard = seawall.Pipeline(retry, breaker, limiter, timer, bulkhead)

    assert stampede(guard(int), guard(nothing), calls=200) == 9600

    assert retry.metrics.successful_calls_without_retry == timer.metrics.successful_calls == 9600
    assert breaker.metrics.buffered_calls == breaker.metrics.total_successful.count == 9600
    assert limiter.metrics.available_permissions == 400
    assert bulkhead.metrics.available_concurrent_calls == 48


@pytest.mark.parametrize("wait", [0, 0.0002, 60])
def test_a_bulkhead_is_never_exceeded_and_loses_no_permit(wait):
    bulkhead = seawall.Bulkhead("h", max_concurrent_calls=4, max_wait_duration=wait)
    inside, crowds = [], []

    def plain():
        inside.append(1)
        time.sleep(0)
        crowds.append(len(inside))
        inside.pop()

    async def coroutine():
        inside.append(1)
        await nothing()
        crowds.append(len(inside))
        inside.pop()

    passed = stampede(bulkhead(plain), bulkhead(coroutine), calls=40)

    assert max(crowds) == 4
    assert passed == 48 * 40 or wait < 60
    assert bulkhead.metrics.available_concurrent_calls == 4


def test_exactly_the_permitted_probes_of_100_callers_run(clock):
    breaker = seawall.CircuitBreaker(
        "b", clock=clock, initial_state="OPEN", permitted_number_of_calls_in_half_open_state=3
    )
    clock.advance(61)

    def probe():
        eventually(lambda: breaker.metrics.not_permitted_calls == 97 or breaker.state == "CLOSED")

    async def probe_async():
        await asyncio.to_thread(probe)

    assert stampede(breaker(probe), breaker(probe_async), calls=1, threads=50, tasks=25) == 3
    assert breaker.state == "CLOSED"


def test_a_closed_breaker_runs_calls_side_by_side():
    breaker, together = seawall.CircuitBreaker("b"), threading.Barrier(10, timeout=30)

    with ThreadPoolExecutor(10) as pool:
        places = pool.map(breaker(lambda _: together.wait()), range(10))

    assert sorted(places) == list(range(10))


def run_program(text):
    run = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(text)],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.strip()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_child_forked_under_load_can_use_every_policy():
    program = """
        import contextlib, faulthandler, logging, os, signal, sys, threading, seawall

        logging.lastResort = logging.StreamHandler(open(os.devnull, "w"))  # Each call logs.
        sys.setswitchinterval(1e-4)
        policies = [
            seawall.Retry("r", wait_duration=0),
            seawall.CircuitBreaker("b", initial_state="METRICS_ONLY"),
            seawall.Bulkhead("h", max_concurrent_calls=1, max_wait_duration=60),
            seawall.ThreadPoolBulkhead("p", max_thread_pool_size=1),
            seawall.TimeLimiter("t", timeout_duration=60),
            *(
                seawall.RateLimiter("l", limit_refresh_period="1us", algorithm=a)
                for a in seawall.Algorithm
            ),
        ]

        def load():
            while True:
                for policy in policies:
                    with contextlib.suppress(ValueError):
                        policy.call(int, "not a number")

        for _ in range(2):
            threading.Thread(target=load, daemon=True).start()
        stuck = 0
        for _ in range(25):
            if (child := os.fork()) == 0:
                faulthandler.register(signal.SIGALRM, chain=True)
                signal.alarm(20)
                os._exit(sum(policy.call(int) for policy in policies))
            stuck += os.waitpid(child, 0)[1] != 0
        print(stuck)
    """

    assert run_program(program) == "0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_permits_and_probes_held_at_a_fork_are_fresh_in_the_child():
    program = """
        import os, seawall

        try:
            seawall.Bulkhead("half built", max_concurrent_calls=-1)
        except seawall.ConfigError as error:
            kept = error
        bulkhead = seawall.Bulkhead("h", max_concurrent_calls=1)
        breaker = seawall.CircuitBreaker(
            "b", initial_state="HALF_OPEN", permitted_number_of_calls_in_half_open_state=1
        )
        with bulkhead.guard(), breaker.guard():
            if os.fork():
                os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
            seawall.Pipeline(bulkhead, breaker).call(int)
        print(bulkhead.metrics.available_concurrent_calls, breaker.state)
    """

    assert run_program(program) == "1 CLOSED"


def test_an_abandoned_call_does_not_delay_exit():
    program = """
        import threading, seawall

        limiter = seawall.TimeLimiter("t", timeout_duration="20ms")
        for guard in (limiter, seawall.Pipeline(limiter, seawall.ThreadPoolBulkhead("p"))):
            try:
                guard.call(threading.Event().wait)
            except TimeoutError:
                print("left")
    """

    assert run_program(program).split() == ["left", "left"]


def test_importing_and_building_start_nothing_and_load_only_the_standard_library():
    program = """
        import sys, threading
        before = set(sys.modules)
        import seawall

        for make in (seawall.Retry, seawall.CircuitBreaker, seawall.Bulkhead, seawall.TimeLimiter):
            make("name")
        seawall.ThreadPoolBulkhead("name"), seawall.RateLimiter("name", limit_refresh_period="1s")
        from seawall import *

        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        foreign = {name for name in loaded - sys.stdlib_module_names if not name.startswith("_")}
        print(threading.active_count(), *foreign)
    """

    assert run_program(program) == "1 seawall"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_child_is_bound_by_neither_a_deadline_nor_an_import_of_its_parent():
    program = """
        import logging, os, signal, sys, threading, seawall

        def in_child(work):
            if os.fork() == 0:
                signal.alarm(20)
                print(work(), flush=True)
                os._exit(0)
            os.wait()

        threading.Thread(target=lambda: seawall.Retry).start()
        while "seawall.core" not in sys.modules:
            pass
        in_child(lambda: seawall.Retry.__name__)
        seawall.TimeLimiter("t", timeout_duration=60, inline=True).call(in_child, seawall.remaining)
    """

    assert run_program(program).split() == ["Retry", "None"]
