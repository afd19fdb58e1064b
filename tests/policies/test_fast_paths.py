"""The usual call does little work, and many calls leave no more objects behind than a few.

Work is counted in calls of the Python functions in `COUNTED`, each of which costs about as much as
a policy's own logic. Raise a number here only after `make bench ONLY=policies` has met its targets.
"""

import contextvars
import gc
import sys
import types
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import pytest

import seawall
from seawall import Bulkhead, CircuitBreaker, Pipeline, RateLimiter, Retry, TimeLimiter
from seawall.core import abandoned, unlisted
from seawall.core.atomics import HAS_GIL
from tests.support.calls import Script

PACKAGE = Path(seawall.__file__).parent
COUNTED = tuple(str(PACKAGE / each) for each in ("policies", "core/classify", "core/events.py"))


@pytest.fixture(autouse=True)
def on_its_own(caplog):
    """Hides the hung threads and the listeners of earlier tests, which switch fast paths off."""
    caplog.set_level("ERROR", "seawall")
    abandoned.NEEDS_STATE.clear()
    abandoned.RUNNING.clear()
    with unlisted.hidden():
        yield


def functions_run_by(action):
    names = []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(COUNTED):
            names.append(frame.f_code.co_qualname)

    gc.disable()  # It would close the generators of other tests.
    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return names


def fail(guard, error=OSError):
    with suppress(error, seawall.Rejected):
        guard.call(Script(error()))
    return guard


def heard(policy):
    policy.subscribe(lambda event: None)
    return policy


def after_a_rejection(bulkhead):
    with bulkhead.guard():
        return fail(bulkhead)


def full_adaptive_bulkhead(clock):
    (bulkhead := seawall.AdaptiveBulkhead("a", clock=clock, max_limit=1)).try_admit()
    return bulkhead


def breaker(clock, **settings):
    return CircuitBreaker("b", clock=clock, **{"sliding_window_size": 3} | settings)


def long_window(clock, **settings):
    return breaker(clock, sliding_window_size=99, minimum_number_of_calls=5, **settings)


def limiter(clock, **settings):
    return RateLimiter("l", clock=clock, limit_refresh_period="1h", **settings)


def among_other_keys(policy):
    for key in range(20):
        policy.for_key(key).call(int)
    return policy.for_key("k")


def two_apart(first, second):
    return Pipeline(first, Bulkhead("h"), second)


# How to build each guard, and the most functions that one successful call may run.
SUCCESSES = {
    "breaker": (breaker, 2),
    "breaker after a failure": (lambda c: fail(breaker(c, failure_rate_threshold=99)), 2),
    "breaker whose window fills": (long_window, 3),
    "breaker that counts seconds": (lambda c: long_window(c, sliding_window_type="time_based"), 3),
    "breaker with a listener": (lambda c: heard(breaker(c)), 6),
    "breaker that is disabled": (lambda c: breaker(c, initial_state="DISABLED"), 14),
    "breaker's key": (lambda c: breaker(c).for_key("k"), 2),
    "bulkhead": (lambda c: Bulkhead("h", max_concurrent_calls=1), 2),
    "bulkhead that was full": (
        lambda c: after_a_rejection(Bulkhead("h", max_concurrent_calls=1)),
        2,
    ),
    "bulkhead with a listener": (lambda c: heard(Bulkhead("h")), 11),
    "bulkhead's key": (lambda c: Bulkhead("h").for_key("k"), 2),
    "adaptive bulkhead": (lambda c: seawall.AdaptiveBulkhead("a", clock=c), 13),
    "limiter": (limiter, 1),
    "limiter with a bucket": (lambda c: limiter(c, algorithm="token_bucket"), 2),
    "limiter with a weight": (lambda c: limiter(c).weighted(lambda: 1), 7),
    "limiter that settles": (lambda c: limiter(c).weighted(2, actual=lambda _: 1), 13),
    "limiter's key": (lambda c: among_other_keys(limiter(c)), 21),
    "semaphore's key": (lambda c: limiter(c, algorithm="semaphore").for_key("k"), 23),
    "two limiters": (lambda c: Pipeline(limiter(c), limiter(c)), 19),
    "two limiters' keys": (lambda c: Pipeline(limiter(c).for_key("k"), limiter(c)), 46),
    "two limiters apart": (lambda c: two_apart(limiter(c), limiter(c).weighted(2)), 15),
    "time limiter": (lambda c: TimeLimiter("t", clock=c, inline=True), 7),
    "retry": (lambda c: Retry("r"), 0),
    "retry inside a fallback": (lambda c: Pipeline(Retry("r"), fallback=lambda error: None), 2),
    "retry with a budget": (lambda c: Retry("r", budget=seawall.RetryBudget("b")), 16),
    "retry with a predicate": (lambda c: Retry("r", result_predicate=bool), 10),
    "standard": (lambda c: seawall.standard("s", clock=c, inline=True), 53),
    "chaos that is off": (lambda c: seawall.Chaos("c"), 1),
}

# The same for a call that raises an error which the guard ignores or records.
FAILURES = {
    "breaker": (lambda c: long_window(c, initial_state="METRICS_ONLY"), 41),
    "breaker that ignores it": (lambda c: breaker(c, ignore_exceptions=OSError), 6),
    "breaker that is open": (breaker, 15),
    "bulkhead": (lambda c: Bulkhead("h"), 5),
    "bulkhead that is full": (lambda c: Bulkhead("h", max_concurrent_calls=0), 9),
    "bulkhead's key that is full": (
        lambda c: Bulkhead("h", max_concurrent_calls=0).for_key("k"),
        17,
    ),
    "adaptive bulkhead that is full": (full_adaptive_bulkhead, 16),
    "limiter": (lambda c: limiter(c).weighted(1), 7),
    "limiter that is spent": (lambda c: limiter(c, limit_for_period=1), 18),
    "retry of a timeout": (
        lambda c: Pipeline(Retry("r", clock=c), TimeLimiter("t", timeout_duration=0, clock=c)),
        135,
    ),
    "retry of a rejection": (
        lambda c: Pipeline(Retry("r", clock=c), Bulkhead("h", max_concurrent_calls=0)),
        107,
    ),
    "retry": (lambda c: Retry("r", clock=c), 251),
}


def work_of_a_warm_call(guard, body):
    guarded = guard(body)

    def call():
        with suppress(OSError, seawall.Rejected):
            guarded()

    for _ in range(5):
        call()
    return functions_run_by(call)


@pytest.mark.skipif(not HAS_GIL, reason="without a GIL, counters take a lock")
@pytest.mark.parametrize("name", SUCCESSES)
def test_the_work_of_a_success(clock, name):
    build, most = SUCCESSES[name]
    clock.advance(100)

    names = work_of_a_warm_call(build(clock), lambda: clock.sleep(1000))

    assert len(names) <= most, names


@pytest.mark.skipif(not HAS_GIL, reason="without a GIL, counters take a lock")
@pytest.mark.parametrize("name", FAILURES)
def test_the_work_of_a_failure(clock, name):
    def body():
        raise OSError

    build, most = FAILURES[name]

    names = work_of_a_warm_call(build(clock), body)

    assert len(names) <= most, names


def objects_kept_by(*roots):
    shared = (type, types.ModuleType, types.FunctionType, seawall.Clock, int, float)
    found, seen = list(roots), set()
    for each in found:
        new = [it for it in gc.get_referents(each) if not isinstance(it, shared)]
        found += {id(it): it for it in new if id(it) not in seen}.values()
        seen.update(map(id, new))
    return len(found)


def waits(clock, algorithm):
    return limiter(clock, limit_for_period=1, timeout_duration="9h", algorithm=algorithm)


def wait_for_a_new_key(policy, number):
    for _ in range(2):
        policy.for_key(number).acquire()
    policy.clock.advance("2h")


def beside_abandoned_work(policy, number):
    abandoned.abandon(work := Future())
    policy.call(int)
    work.cancel()


# How to build each policy, and how to use it for the numberth time.
USES = {
    "disabled breaker": (lambda c: breaker(c, initial_state="DISABLED"), lambda it, _: fail(it)),
    "failures in one second": (
        lambda c: breaker(c, initial_state="METRICS_ONLY", sliding_window_type="time_based"),
        lambda it, _: fail(it),
    ),
    "successes in a long window": (
        lambda c: breaker(c, sliding_window_size=99),
        lambda it, number: it.call(it.clock.advance, number / 1000),
    ),
    "keys that reserved": (lambda c: waits(c, "atomic"), wait_for_a_new_key),
    "keys that queued": (lambda c: waits(c, "semaphore"), wait_for_a_new_key),
    "retries beside abandoned work": (lambda c: Retry("r"), beside_abandoned_work),
    "retries with a budget": (
        lambda c: Retry("r", clock=c, budget=seawall.RetryBudget("b")),
        lambda it, _: it.call(int),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_more_calls_keep_no_more_objects(clock, name):
    build, use = USES[name]
    policy, counts = build(clock), []
    for number in range(40):
        use(policy, number)
        if number in (9, 39):
            counts.append(objects_kept_by(policy, dict(contextvars.copy_context())))

    assert counts[1] <= counts[0]
