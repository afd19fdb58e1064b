"""Eight real processes under one limiter, one bulkhead and one breaker."""

import random
import signal
import time

import pytest

from seawall import Algorithm, CircuitBreaker
from tests.support.fleet import PATIENT, fleet, start_together

WORKER = """
    from concurrent.futures import ThreadPoolExecutor
    shared = {"store": store, **PATIENT}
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

    say(None); hear()
    with ThreadPoolExecutor(2) as pool:
        probes = sum(pool.map(enters, [breaker] * 2))
        permits = [sum(pool.map(enters, [limiter] * 25)) for limiter in limiters]
        say([probes, permits, list(pool.map(work, range(8)))])
    hear()
"""


def most_at_once(spans):
    level = peak = 0
    for _, step in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        level += step
        peak = max(peak, level)
    return peak


def test_eight_processes_keep_to_every_limit_exactly(site, store):
    """Resilience4j has declined to share limits or breakers between processes."""
    CircuitBreaker("db", store=store, initial_state="HALF_OPEN", **PATIENT)

    with fleet(site, WORKER, size=8) as members:
        start_together(members)
        probes, permits, spans = zip(*[member.hear() for member in members], strict=True)

    assert [sum(each) for each in zip(*permits, strict=True)] == [100] * len(Algorithm)
    assert 2 <= most_at_once(span for each in spans for span in each) <= 3
    assert sum(probes) == 5


@pytest.mark.chaos
@pytest.mark.timeout(300)
def test_a_bulkhead_is_never_exceeded_while_holders_are_killed_and_paused(site, tmp_path):
    """Pauses are shorter than the lease: past it, a holder is taken for dead."""
    code = f"""
        bulkhead = seawall.Bulkhead(
            "db", store=store, max_concurrent_calls=3, max_wait_duration="60s", lease="4s",
            on_store_error="reject", **PATIENT,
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
