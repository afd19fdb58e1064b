"""One suite for threads, asyncio and Trio. test_gevent.py runs it under gevent too."""

import time

import seawall
from seawall import (
    Bulkhead,
    BulkheadFull,
    CallNotPermitted,
    CircuitBreaker,
    Hedge,
    Pipeline,
    RateLimiter,
    RequestNotPermitted,
    Retry,
    ThreadPoolBulkhead,
    TimeLimiter,
    TimeLimitExceeded,
)
from tests.runtimes.runtimes import HANG

# Built at import, and so before a late patch by gevent.
EARLY_TIMER = TimeLimiter("early", timeout_duration="20ms")
EARLY_POOL = ThreadPoolBulkhead("early", core_thread_pool_size=2, max_thread_pool_size=2)


def kinds(outcomes):
    return sorted(type(each).__name__ for each in outcomes)


def down_until(attempt):
    def body():
        if seawall.current_attempt() < attempt:
            raise ConnectionError
        return seawall.current_attempt()

    return body


def test_retry(runtime):
    retry = Retry("r", wait_duration="1ms")
    calls = (retry(runtime.function(down_until(each))) for each in (3, 1, 2, 4))

    *results, last = runtime.outcomes(*calls)

    assert (results, type(last)) == ([3, 1, 2], ConnectionError)


def test_a_retry_on_the_manual_clock(runtime, clock):
    retried = Retry("r", wait_duration="1h", clock=clock)(runtime.function(down_until(3)))

    assert (runtime.outcome(retried), clock.sleeps) == (3, [3600, 3600])


def test_breaker(runtime):
    breaker = CircuitBreaker("b", sliding_window_size=2, minimum_number_of_calls=2)
    down = breaker(runtime.function(down_until(2)))

    outcomes = [type(runtime.outcome(down)) for _ in range(3)]

    assert outcomes == [ConnectionError, ConnectionError, CallNotPermitted]


def test_a_limiter_makes_calls_wait(runtime):
    started = time.monotonic()
    limiter = RateLimiter("l", limit_for_period=1, limit_refresh_period="10ms")

    times = runtime.outcomes(*[limiter(runtime.function(time.monotonic))] * 4)

    assert max(times) - started >= 0.029


def test_a_limiter_rejects(runtime):
    limiter = RateLimiter("l", limit_for_period=2, limit_refresh_period="1d")

    outcomes = runtime.outcomes(*[limiter(runtime.function(int))] * 3)

    assert kinds(outcomes) == [RequestNotPermitted.__name__, "int", "int"]


def test_a_bulkhead_queues_calls(runtime):
    bulkhead = Bulkhead("b", max_concurrent_calls=2, max_wait_duration=HANG)
    call = bulkhead(runtime.function(lambda: bulkhead.metrics.available_concurrent_calls, 0.005))

    assert set(runtime.outcomes(*[call] * 8)) <= {0, 1}
    assert bulkhead.metrics.available_concurrent_calls == 2


def test_a_wait_for_a_bulkhead_ends(runtime):
    bulkhead = Bulkhead("b", max_concurrent_calls=1, max_wait_duration="5ms")

    with bulkhead.guard():
        assert type(runtime.outcome(bulkhead(runtime.function(int)))) is BulkheadFull


def test_time_limiter(runtime):
    timer = TimeLimiter("t", timeout_duration=HANG)

    late, left = runtime.outcomes(
        EARLY_TIMER(runtime.function(int, HANG)), timer(runtime.function(seawall.remaining))
    )

    assert (type(late), late.policy) == (TimeLimitExceeded, "early")
    assert 0 < left <= HANG


def test_the_earlier_of_two_time_limits_applies(runtime):
    long = TimeLimiter("long", timeout_duration=HANG)
    orders = Pipeline(EARLY_TIMER, long), Pipeline(long, EARLY_TIMER)

    outcomes = runtime.outcomes(*(each(runtime.function(int, HANG)) for each in orders))

    assert [each.policy for each in outcomes] == ["early", "early"]


def test_a_call_that_is_not_cancelled_is_abandoned_and_keeps_its_permit(runtime):
    timer = TimeLimiter("t", timeout_duration="10ms", cancel_running_future=False)
    bulkhead, free = Bulkhead("b", max_concurrent_calls=1), []

    def fallback(error):
        free.append(bulkhead.metrics.available_concurrent_calls)
        return timer.metrics.abandoned_calls

    pipeline = Pipeline(bulkhead, timer, fallback=fallback)

    assert (runtime.outcome(pipeline(runtime.function(int, HANG))), free) == (1, [0])


def test_thread_pool(runtime):
    async def pooled():
        return await EARLY_POOL.call_async(sum, [1, 2])

    call = pooled if runtime.is_async else lambda: EARLY_POOL.call(sum, [1, 2])

    assert runtime.outcomes(*[call] * 5) == [3] * 5


def test_a_hedge_overtakes_a_hung_call(runtime):
    attempts = iter([runtime.function(int, HANG), runtime.function(lambda: "second")])

    async def next_async():
        return await next(attempts)()

    call = next_async if runtime.is_async else lambda: next(attempts)()
    hedge = Hedge("h", delay="50ms", budget=seawall.RetryBudget("b"))

    assert runtime.outcome(hedge(call)) == "second"


def test_a_pipeline_retries_timeouts_and_its_breaker_counts_them(runtime):
    breaker = CircuitBreaker("b")
    retry = Retry("r", wait_duration="1ms", idempotent=True)
    pipeline = Pipeline(retry, breaker, EARLY_TIMER, fallback=lambda error: type(error))

    assert runtime.outcome(pipeline(runtime.function(int, HANG))) is TimeLimitExceeded
    assert breaker.metrics.failed_calls == 3


def test_standard(runtime):
    guard = seawall.standard("s", retry={"wait_duration": "1ms"})

    assert runtime.outcome(guard(runtime.function(down_until(2)))) == 2
