"""A child that is forked while another thread is inside a policy can use that policy."""

import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

import seawall
from tests.support.calls import Script, holds_after_fork


@contextmanager
def locked_by_another_thread(*policies):
    is_held, may_end = threading.Event(), threading.Event()

    def hold():
        with ExitStack() as locks:
            for policy in policies:
                locks.enter_context(policy.lock)
            is_held.set()
            may_end.wait()

    (thread := threading.Thread(target=hold)).start()
    is_held.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def test_every_policy_gets_a_new_lock():
    kinds = [seawall.AdaptiveBulkhead, seawall.Bulkhead, seawall.CircuitBreaker, seawall.Chaos]
    kinds += [seawall.Hedge, seawall.Retry, seawall.ThreadPoolBulkhead, seawall.TimeLimiter]
    policies = [kind("a") for kind in kinds]
    policies += [seawall.LastGood("a", key=str), seawall.RateLimiter("a", limit_refresh_period=1)]

    with locked_by_another_thread(*policies):
        assert holds_after_fork(lambda: all(it.lock.acquire(blocking=False) for it in policies))


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_breaker_forgets_only_a_window_that_may_be_half_updated(clock, is_locked):
    breaker = seawall.CircuitBreaker("b", clock=clock)
    closed, opened = [breaker, breaker.for_key("closed")], breaker.for_key("open")
    for circuit in closed:
        with suppress(OSError):
            circuit.call(Script(OSError()))
    opened.transition_to("OPEN")
    clock.advance(61)

    def is_repaired():
        failures = [each.metrics.failed_calls for each in closed]
        return failures == [not is_locked] * 2 and opened.call(int) == 0

    with locked_by_another_thread(*[breaker] * is_locked):
        assert holds_after_fork(is_repaired)
