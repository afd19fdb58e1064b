"""A table of hosts or routes may drop a policy only if nothing is lost with it."""

import threading
from contextlib import suppress

import pytest

import seawall
from seawall import AdaptiveBulkhead, Bulkhead, CircuitBreaker, RateLimiter
from seawall.core.durations import DAY, SECOND
from seawall.policies.idle import is_idle
from tests.support.calls import Script, eventually


@pytest.mark.parametrize(
    "build", [Bulkhead, AdaptiveBulkhead, lambda name: Bulkhead(name).for_key("k")]
)
def test_a_bulkhead_is_kept_while_a_call_runs(build):
    bulkhead = build("a")
    with bulkhead.guard():
        assert not is_idle(bulkhead, DAY)
    assert is_idle(bulkhead, 0)


def test_a_thread_pool_is_kept_while_a_call_runs():
    with seawall.ThreadPoolBulkhead("a") as pool:
        pool.submit((go_on := threading.Event()).wait)
        was_idle = is_idle(pool, DAY)
        go_on.set()

        assert not was_idle
        eventually(lambda: is_idle(pool, 0))


@pytest.mark.parametrize(
    "use", [RateLimiter.acquire, lambda it: it.for_key("k").acquire(), lambda it: it.pause(60)]
)
def test_a_limiter_is_kept_until_its_permits_are_back(clock, use):
    limiter = RateLimiter("a", limit_refresh_period=60, clock=clock)
    use(limiter)
    assert not is_idle(limiter, DAY)
    clock.advance(60)
    assert is_idle(limiter, 0)


@pytest.mark.parametrize("outcome", ["failed", "slow", "of a key", "open"])
def test_a_breaker_with_bad_calls_is_kept_for_its_open_wait(clock, outcome):
    breaker = CircuitBreaker("a", clock=clock)
    breaker.call(int)
    assert is_idle(breaker, 0)

    with suppress(OSError):
        {
            "failed": lambda: breaker.call(Script(OSError())),
            "slow": lambda: breaker.call(clock.advance, 61),
            "of a key": lambda: breaker.for_key("k").call(Script(OSError())),
            "open": lambda: breaker.transition_to("OPEN"),
        }[outcome]()

    assert (is_idle(breaker, 60 * SECOND), is_idle(breaker, 60 * SECOND + 1)) == (False, True)


def test_a_state_that_was_set_by_hand_is_kept():
    whole, keyed = CircuitBreaker("a", initial_state="DISABLED"), CircuitBreaker("b")
    keyed.for_key("k").transition_to("FORCED_OPEN")

    assert not is_idle(whole, DAY)
    assert not is_idle(keyed, DAY)


def test_state_in_a_store_and_a_policy_without_state_lose_nothing(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        shared = {"store": store, "store_timeout": "30s"}
        limiter = RateLimiter("a", limit_refresh_period="1h", **shared)
        limiter.acquire()
        breaker = CircuitBreaker("a", initial_state="FORCED_OPEN", **shared)

        assert all(is_idle(each, 0) for each in (limiter, breaker, seawall.Retry("a")))
