"""Eight real processes under one limiter, one bulkhead and one breaker."""

import random
import signal
import time

import pytest

from seawall import Algorithm, Bulkhead, CircuitBreaker
from tests.support.calls import eventually
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted, fleet
from tests.support.stores import on

WORKER = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor

    # Forked before anything is built or connected, which spares seven interpreters their imports.
    forking = multiprocessing.get_context("fork")
    ready, results = forking.Barrier(8), forking.SimpleQueue()
    if all(os.fork() for _ in range(8)):
        say([results.get() for _ in range(8)])
        sys.exit()

    shared = {"store": store, **LONG_STORE_TIMEOUT}
    limiters = [
        seawall.RateLimiter(
            algorithm, algorithm=algorithm, limit_for_period=100, limit_refresh_period="1d",
            timeout_duration=0, **shared,
        )
        for algorithm in seawall.Algorithm
    ]
    bulkhead = seawall.Bulkhead("db", max_concurrent_calls=3, max_wait_duration="60s", **shared)
    breaker = seawall.CircuitBreaker(
        "db", permitted_number_of_calls_in_half_open_state=5, lease="2m", **shared
    )

    def enters(policy):
        try:
            policy.guard().__enter__()
        except seawall.Rejected:
            return False
        return True

    @bulkhead
    def work(_):
        started = time.monotonic_ns()
        time.sleep(0.005)
        return started, time.monotonic_ns()

    ready.wait(60)
    with ThreadPoolExecutor(2) as pool:
        probes = sum(pool.map(enters, [breaker] * 2))
        permits = [sum(pool.map(enters, [limiter] * 25)) for limiter in limiters]
        results.put([probes, permits, list(pool.map(work, range(8)))])
    hear()
    os._exit(0)
"""


def most_at_once(spans):
    level = peak = 0
    for _, step in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        level += step
        peak = max(peak, level)
    return peak


def test_eight_processes_keep_to_every_limit_exactly(site, store):
    """Resilience4j has declined to share limits or breakers between processes."""
    CircuitBreaker("db", store=store, initial_state="HALF_OPEN", **LONG_STORE_TIMEOUT)

    with fleet(site, WORKER) as [parent]:
        probes, permits, spans = zip(*parent.hear(), strict=True)

    assert [sum(each) for each in zip(*permits, strict=True)] == [100] * len(Algorithm)
    assert 2 <= most_at_once(span for each in spans for span in each) <= 3
    assert sum(probes) == 5


def test_a_killed_process_frees_its_permits_and_its_probes(site, store):
    code = """
        shared = {"store": store, "lease": "1s", **LONG_STORE_TIMEOUT}
        breaker = seawall.CircuitBreaker("db", **shared)
        with seawall.Bulkhead("db", **shared).guard(), breaker.guard():
            say(None); hear()
    """
    shared = {"store": store, **LONG_STORE_TIMEOUT}
    bulkhead = Bulkhead("db", max_concurrent_calls=1, max_wait_duration="30s", **shared)
    breaker = CircuitBreaker(
        "db", initial_state="HALF_OPEN", permitted_number_of_calls_in_half_open_state=1, **shared
    )
    with fleet(site, code) as [holder]:
        holder.hear()

        holder.send_signal(signal.SIGKILL)

        assert admitted(bulkhead, 1) == 1
        eventually(lambda: admitted(breaker, 1) and breaker.state == "CLOSED")


@on("sqlite")
def test_a_process_that_exits_inside_a_call_returns_its_permit(site, store):
    code = """
        bulkhead = seawall.Bulkhead("db", store=store, lease="1h", **LONG_STORE_TIMEOUT)
        with bulkhead.guard():
            lease = store.shared.lease_permits
            store.shared.lease_permits = lambda *args: time.sleep(0.05) or lease(*args)
            sys.exit()
    """
    with fleet(site, code) as [holder]:
        assert holder.wait() == 0

    assert (
        admitted(Bulkhead("db", store=store, max_concurrent_calls=1, **LONG_STORE_TIMEOUT), 1) == 1
    )


@pytest.mark.chaos
@pytest.mark.timeout(300)
def test_a_bulkhead_is_never_exceeded_while_holders_are_killed_and_paused(site, tmp_path):
    """Pauses are shorter than the lease: past it, a holder is taken for dead."""
    code = f"""
        bulkhead = seawall.Bulkhead(
            "db", store=store, max_concurrent_calls=3, max_wait_duration="60s", lease="4s",
            on_store_error="reject", **LONG_STORE_TIMEOUT,
        )
        with open("{tmp_path}/spans", "a", buffering=1) as spans:
            while True:
                try:
                    with bulkhead.guard():
                        started = time.monotonic_ns()
                        time.sleep(0.01)
                        spans.write(f"{{started}} {{time.monotonic_ns()}}\\n")
                except seawall.BulkheadFull:
                    time.sleep(0.01)
    """
    for _ in range(3):
        with fleet(site, code, size=8) as members:
            for victim in random.sample(members, 7):
                time.sleep(random.uniform(0.3, 1))
                victim.send_signal(signal.SIGSTOP)
                time.sleep(random.uniform(0, 0.7))
                victim.send_signal(random.choice([signal.SIGCONT, signal.SIGKILL]))

    spans = [map(int, line.split()) for line in (tmp_path / "spans").read_text().splitlines()]
    assert len(spans) > 100
    assert most_at_once(spans) == 3
