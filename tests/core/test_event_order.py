"""Listeners hear changes of state in the order in which they happened."""

import contextlib
import contextvars
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall import events
from tests.support.calls import Script, eventually, record


@pytest.fixture
def breaker(clock):
    return seawall.CircuitBreaker(
        "b", clock=clock, sliding_window_size=1, permitted_number_of_calls_in_half_open_state=1
    )


def states(received):
    return [event.to_state for event in received]


def test_a_slow_listener_reorders_nothing_and_delays_no_other_caller(breaker, clock):
    alerting, release = threading.Event(), threading.Event()
    breaker.subscribe(
        lambda _: alerting.set() or release.wait(30), events.CircuitBreakerFailureRateExceeded
    )
    received = record(breaker, events.CircuitBreakerStateTransition)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(breaker.call, Script(OSError()))
        alerting.wait(30)
        clock.advance("61s")
        breaker.call(int)
        assert (breaker.state, received) == ("CLOSED", [])
        release.set()

    assert states(received) == ["OPEN", "HALF_OPEN", "CLOSED"]
    assert [event.time - received[0].time for event in received] == [0, 61, 61]


def test_a_change_that_a_listener_makes_reaches_later_listeners_in_order(breaker):
    def reopen(event):
        if event.to_state == "OPEN":
            breaker.transition_to("FORCED_OPEN")

    breaker.subscribe(reopen, events.CircuitBreakerStateTransition)
    received = record(breaker, events.CircuitBreakerStateTransition)
    breaker.transition_to("OPEN")

    assert states(received) == ["OPEN", "FORCED_OPEN"]


def test_a_listener_has_the_context_of_the_call_that_made_the_change(breaker):
    user, seen = contextvars.ContextVar("user", default=None), []

    def as_ada():
        user.set("ada")
        breaker.transition_to("DISABLED")

    def listener(event):
        seen.append(user.get())
        if event.to_state == "OPEN":
            contextvars.Context().run(as_ada)

    breaker.subscribe(listener, events.CircuitBreakerStateTransition)
    breaker.transition_to("OPEN")

    assert seen == [None, "ada"]


def test_an_interrupted_listener_does_not_stop_later_deliveries(breaker):
    breaker.subscribe(Script(KeyboardInterrupt(), None), events.CircuitBreakerStateTransition)
    received = record(breaker, events.CircuitBreakerStateTransition)
    with pytest.raises(KeyboardInterrupt):
        breaker.transition_to("OPEN")
    breaker.transition_to("CLOSED")

    assert states(received) == ["CLOSED"]


def test_a_breakers_transitions_form_a_chain_under_many_threads(breaker):
    breaker.subscribe(lambda _: threading.Event().wait(1e-5))
    received = record(breaker, events.CircuitBreakerStateTransition)

    def operate(seed):
        for state in random.Random(seed).choices(["OPEN", "CLOSED", "DISABLED"], k=100):
            breaker.transition_to(state)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(operate, range(6)))
    breaker.transition_to("FORCED_OPEN")
    eventually(lambda: received[-1].to_state == "FORCED_OPEN")

    assert all(a.to_state == b.from_state for a, b in itertools.pairwise(received))


def test_an_adaptive_limits_changes_come_in_order(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    stalled, release = threading.Event(), threading.Event()
    bulkhead.subscribe(
        lambda _: stalled.is_set() or stalled.set() or release.wait(30),
        events.AdaptiveBulkheadLimitChanged,
    )
    received = record(bulkhead, events.AdaptiveBulkheadLimitChanged)

    def time_out():
        while not stalled.is_set():
            with contextlib.suppress(TimeoutError):
                bulkhead.call(Script(TimeoutError()))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(time_out)
        stalled.wait(30)
        for _ in range(10):
            bulkhead.call(int)
        release.set()

    assert (received[0].from_limit, received[0].to_limit) == (20, 1)
    assert received[-1].to_limit == bulkhead.metrics.limit > 1
    assert all(a.to_limit == b.from_limit for a, b in itertools.pairwise(received))
