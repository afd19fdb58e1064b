"""What the policies tell their operators: each field of an event, a metric and a log record."""

import dataclasses
import logging
import operator
import os
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

import seawall
from seawall import AdaptiveBulkhead, Bulkhead, CircuitBreaker, RateLimiter, events
from seawall.policies.breaker.state_machine import exceeded_thresholds, pooled_cause
from seawall.policies.kinds import all_kinds, kind_of
from seawall.policies.overrides.reports import reports_of
from tests.support.calls import Script, eventually, record


def told(heard):
    """Each event as its type and its own fields."""
    return [
        (each.type, *(getattr(each, it.name) for it in dataclasses.fields(each)[2:]))
        for each in heard
    ]


def fail(guard, error=None):
    with suppress(OSError, seawall.Rejected):
        guard.call(Script(error or ConnectionError()))


def test_only_the_events_of_every_successful_call_are_routine():
    routine = {each for kind in all_kinds() for each in kind.events if each.routine}

    assert {each.__name__ for each in routine} == {
        *("AdaptiveBulkheadCallFinished", "AdaptiveBulkheadCallPermitted"),
        *("BulkheadCallFinished", "BulkheadCallPermitted", "CircuitBreakerSuccess"),
        *("RateLimiterSuccessfulAcquire", "TimeLimiterSuccess"),
    }


def test_the_kinds_nest_in_the_documented_order():
    nesting = ["last_good", "retry", "hedge", "circuit_breaker", "rate_limiter", "time_limiter"]
    nesting += ["bulkhead", "adaptive_bulkhead", "chaos"]
    orders = [kind_of(name).order for name in nesting]

    assert orders == sorted(set(orders))
    assert kind_of("thread_pool_bulkhead").order == kind_of("bulkhead").order


@pytest.mark.parametrize(
    ("policy", "unit"),
    [
        (Bulkhead("a", max_concurrent_calls=5), "running"),
        (AdaptiveBulkhead("a", initial_limit=5), "running"),
        (RateLimiter("a", limit_for_period=5, limit_refresh_period="1h"), "permits"),
    ],
)
def test_usage_is_the_part_of_the_limit_that_is_taken(policy, unit):
    with policy.guard(), policy.guard():
        values = dataclasses.asdict(policy.metrics) | {"settings.limit_for_period": 5}

    assert tuple(kind_of(policy.kind).usage(values)) == (2, 5, unit)


def test_an_adaptive_bulkhead(clock):
    bulkhead = AdaptiveBulkhead("a", initial_limit=2, clock=clock)
    heard = record(bulkhead)
    clock.advance(5)

    with bulkhead.guard(), seawall.priority("high"), bulkhead.guard(), bulkhead.guard():
        with pytest.raises(seawall.BulkheadFull, match="allows 3 at once for now, at high"):
            bulkhead.call(int)
        assert dataclasses.astuple(bulkhead.metrics) == (2, 0, 3, 0, 1, None, None)
        clock.advance(0.5)

    assert dataclasses.astuple(bulkhead.metrics) == (2, 2, 0, 0, 1, None, None)
    assert told(heard) == [
        *(("CALL_PERMITTED", level) for level in ("normal", "high", "high")),
        ("CALL_REJECTED", "high"),
        *[("CALL_FINISHED", 0.5)] * 3,
    ]


def test_an_adaptive_bulkhead_reports_each_new_limit_and_its_latency(clock):
    bulkhead = AdaptiveBulkhead("a", initial_limit=1, clock=clock)
    heard = record(bulkhead, events.AdaptiveBulkheadLimitChanged)

    for _ in range(60):
        bulkhead.call(clock.advance, 0.1)

    metrics = bulkhead.metrics
    assert told(heard) == [("LIMIT_CHANGED", 1, 2)]
    assert (metrics.baseline_latency, metrics.recent_latency) == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize(
    ("limit", "max_limit", "expected"),
    [(1, 100, [2, 2, 1, 1]), (2, 100, [3, 3, 2, 1]), (20, 22, [22, 22, 20, 15])],
)
def test_each_priority_may_fill_its_share_of_the_limit(clock, limit, max_limit, expected):
    def admitted(level):
        bulkhead = AdaptiveBulkhead("a", initial_limit=limit, max_limit=max_limit, clock=clock)
        with ExitStack() as calls, seawall.priority(level), suppress(seawall.BulkheadFull):
            for count in range(100):  # noqa: B007
                calls.enter_context(bulkhead.guard())
        return count

    assert list(map(admitted, seawall.Priority)) == expected


def test_a_limiter_reports_the_permits_of_each_call(clock):
    limiter = RateLimiter("a", limit_for_period=9, limit_refresh_period=60, clock=clock)
    heard = record(limiter)
    clock.advance(20)

    limiter.call(int)
    limiter.acquire(2)
    limiter.weighted(3).call(int)
    limiter.drain()
    with pytest.raises(seawall.RequestNotPermitted, match="for another 40s"):
        limiter.acquire(4)

    taken = [("SUCCESSFUL_ACQUIRE", permits) for permits in (1, 2, 3)]
    assert told(heard) == [*taken, ("DRAINED", 3), ("FAILED_ACQUIRE", 4)]
    assert dataclasses.astuple(limiter.metrics) == (0, 40, 0, 0)


def test_chaos(clock):
    chaos = seawall.Chaos("a", enabled=True, error_rate=100, latency_rate=100, clock=clock)
    heard = record(chaos)

    with pytest.raises(seawall.InjectedFault) as raised:
        chaos.call(int)

    assert told(heard) == [("LATENCY_INJECTED", 1.0), ("ERROR_INJECTED", raised.value)]
    assert (dataclasses.astuple(chaos.metrics), clock.sleeps) == ((True, 1, 1), [1.0])


def test_a_thread_pool():
    sizes = {"core_thread_pool_size": 1, "max_thread_pool_size": 3, "queue_capacity": 2}
    with seawall.ThreadPoolBulkhead("a", **sizes) as pool:
        heard, go_on = record(pool), threading.Event()
        try:
            for _ in range(2):
                pool.submit(go_on.wait)
            assert dataclasses.astuple(pool.metrics) == (2, 1, 1, 1, 3, 1, 2, 1)
            for _ in range(3):
                pool.submit(go_on.wait)
            with pytest.raises(seawall.BulkheadFull, match="is full"):
                pool.submit(int)
            assert dataclasses.astuple(pool.metrics) == (0, 3, 3, 1, 3, 2, 2, 0)
        finally:
            go_on.set()
        # The threads beyond the core size end when they are idle.
        eventually(lambda: dataclasses.astuple(pool.metrics) == (3, 0, 1, 1, 3, 0, 2, 2))

    expected = [*[("CALL_FINISHED",)] * 5, *[("CALL_PERMITTED",)] * 5, ("CALL_REJECTED",)]
    assert sorted(told(heard)) == expected


@pytest.mark.parametrize(
    ("cpus", "settings", "sizes"),
    [
        (8, {}, (7, 8)),
        (1, {}, (1, 1)),
        (None, {}, (1, 1)),
        (8, {"max_thread_pool_size": 3}, (3, 3)),
        (8, {"core_thread_pool_size": 9}, (9, 9)),
        (8, {"core_thread_pool_size": 2}, (2, 8)),
    ],
)
def test_the_sizes_of_a_thread_pool_follow_the_cpus(monkeypatch, cpus, settings, sizes):
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    metrics = seawall.ThreadPoolBulkhead("a", **settings).metrics

    assert (metrics.core_thread_pool_size, metrics.max_thread_pool_size) == sizes


def test_a_breakers_totals_include_its_keys(clock):
    breaker = CircuitBreaker("a", sliding_window_size=1, ignore_exceptions=[KeyError], clock=clock)

    def taking(seconds, outcome):
        return lambda: (clock.advance(seconds), Script(outcome)())

    for guard, seconds in ((breaker, 1), (breaker.for_key("k"), 2), (breaker.for_key("l"), 4)):
        for outcome in (None, KeyError(), OSError(), "rejected"):
            with suppress(KeyError, OSError, seawall.CallNotPermitted):
                guard.call(taking(seconds, outcome))

    metrics = breaker.metrics
    totals = metrics.total_successful, metrics.total_ignored, metrics.total_failed
    assert [dataclasses.astuple(each) for each in totals] == [(3, 7, 4)] * 3
    assert (metrics.total_not_permitted, metrics.keys, metrics.open_keys) == (3, 2, 2)
    assert (CircuitBreaker("b").metrics.keys, CircuitBreaker("b").open_keys()) == (0, {})


def test_a_key_starts_closed_and_silent_whatever_the_breakers_initial_state():
    breaker = CircuitBreaker("a", initial_state="HALF_OPEN")
    heard = record(breaker, events.CircuitBreakerKeyStateTransition)

    breaker.for_key("k").call(int)

    assert (breaker.for_key("k").state, heard) == ("CLOSED", [])


@pytest.mark.parametrize("key", [None, "k"])
def test_only_the_opening_of_a_breaker_is_a_warning(key, caplog):
    breaker = CircuitBreaker("a")
    circuit = breaker.for_key(key) if key else breaker

    with caplog.at_level(logging.INFO, "seawall"):
        circuit.transition_to("OPEN")
        circuit.reset()

    assert [each.levelname for each in caplog.records] == ["WARNING", "INFO"]


class TestWhyABreakerIsOpen:
    def cause(self, breaker):
        reports = reports_of([breaker.backend], with_secret_keys=False)
        return reports[0].cause if reports else None

    def test_it_names_the_calls_the_time_and_the_process(self, clock):
        breaker = CircuitBreaker("a", sliding_window_size=2, clock=clock)
        clock.advance(7)
        breaker.call(int)
        assert self.cause(breaker) is None

        fail(breaker)
        clock.advance(1)

        here = socket.gethostname(), os.getpid()
        assert self.cause(breaker) == ("1 of 2 calls failed", True, 7, *here)
        breaker.transition_to("HALF_OPEN")
        assert self.cause(breaker).time == 7
        breaker.transition_to("OPEN")
        assert self.cause(breaker)[:3] == ("it was opened by hand", False, 8)
        breaker.reset()
        assert self.cause(breaker) is None

    def test_slow_probes(self, clock):
        breaker = CircuitBreaker("a", consecutive_failures=1, initial_state="OPEN", clock=clock)
        clock.advance(61)

        breaker.call(clock.advance, 61)

        assert self.cause(breaker)[:2] == ("1 of 1 probes were slow", False)

    @pytest.mark.parametrize("state", ["DISABLED", "METRICS_ONLY"])
    def test_one_that_cannot_open_says_when_it_would(self, state, clock):
        breaker = CircuitBreaker("a", initial_state=state, clock=clock)
        clock.advance(7)
        for _ in range(9):
            fail(breaker)
        assert self.cause(breaker) is None

        fail(breaker)

        assert self.cause(breaker)[:3] == ("10 of 10 calls failed", True, 7)

    @pytest.mark.parametrize(("seconds", "text"), [(1, None), (61, "10 of 10 calls were slow")])
    def test_one_that_cannot_open_also_watches_for_slow_calls(self, clock, seconds, text):
        strict = {"failure_rate_threshold": 1, "slow_call_rate_threshold": 1}
        breaker = CircuitBreaker("a", initial_state="DISABLED", clock=clock, **strict)
        for _ in range(10):
            breaker.call(clock.advance, seconds)

        assert getattr(self.cause(breaker), "text", None) == text

    @pytest.mark.parametrize(
        ("failures", "slow", "cause"),
        [
            (60, 100, ("60% of the calls of all processes failed", True)),
            (0, 100, ("100% of the calls of all processes were slow", False)),
        ],
    )
    def test_the_calls_of_all_processes(self, failures, slow, cause):
        exceeded = exceeded_thresholds(CircuitBreaker("a").settings, failures, slow)

        assert pooled_cause(exceeded)[:2] == cause

    @pytest.mark.parametrize(
        ("log_keys", "asked", "named"), [(False, False, 0), (True, False, 20), (False, True, 20)]
    )
    def test_keys_are_counted_and_only_some_are_named(self, log_keys, asked, named):
        breaker = CircuitBreaker("a", log_keys=log_keys)
        for number in range(21):
            breaker.for_key(f"{number:<300}x").transition_to("FORCED_OPEN")

        [report] = reports_of([breaker.backend], with_secret_keys=asked)

        assert (report.open_keys, len(report.keys)) == (21, named)
        assert all(len(key) < 220 for key in report.keys)


def test_the_standard_pipeline_has_the_documented_defaults():
    total, retry, breaker, each = seawall.standard("a").policies
    of_retry = ["max_attempts", "wait_duration", "exponential_backoff_multiplier"]
    of_retry += ["exponential_max_wait_duration", "enable_full_jitter", "idempotent"]
    of_breaker = ["sliding_window_size", "minimum_number_of_calls", "wait_duration_in_open_state"]
    of_breaker += ["enable_exponential_backoff", "exponential_backoff_multiplier"]
    of_breaker += ["exponential_max_wait_duration_in_open_state"]
    of_breaker += ["permitted_number_of_calls_in_half_open_state"]

    assert (total.settings.timeout_duration, each.settings.timeout_duration) == (30, 10)
    assert (total.settings.inline, each.settings.inline) == (True, False)
    assert operator.attrgetter(*of_retry)(retry.settings) == (3, 0.5, 2, 5, True, False)
    assert operator.attrgetter(*of_breaker)(breaker.settings) == (50, 20, 5, True, 2, 60, 3)
