"""Generators and async generators under each policy."""

import asyncio
import inspect

import pytest

import seawall
from tests.support.calls import Script


@pytest.fixture
def stream(mode):
    """Makes this mode's kind of generator function. Each call plays the next list of steps."""

    def make(*runs):
        next_run = Script(*runs)

        def generator():
            for step in next_run():
                yield Script(step)()

        async def async_generator():
            for item in generator():
                yield item

        return async_generator if mode.is_async else generator

    return make


def consume(items, each):
    async def main():
        async for item in items:
            each(item)

    if inspect.isasyncgen(items):
        return asyncio.run(main())
    for item in items:
        each(item)


def test_a_stream_is_retried_only_before_its_first_item(stream, clock):
    guarded = seawall.Retry("r", clock=clock, max_attempts=9)(
        stream([OSError()], [1, KeyError()], [1, 2])
    )
    seen = []

    with pytest.raises(KeyError):
        consume(guarded(), seen.append)

    assert (seen, clock.sleeps) == ([1], [0.5])


def test_gates_hold_for_the_whole_iteration(stream):
    bulkhead, breaker = seawall.Bulkhead("h", max_concurrent_calls=1), seawall.CircuitBreaker("b")
    items, free = seawall.Pipeline(breaker, bulkhead)(stream([1, 2, OSError()]))(), []

    with pytest.raises(OSError):
        consume(items, lambda item: free.append(bulkhead.metrics.available_concurrent_calls))

    assert (free, bulkhead.metrics.available_concurrent_calls) == ([0, 0], 1)
    assert breaker.metrics.failed_calls == 1


def test_a_stream_closed_early_returns_its_permit_and_is_a_success(stream, mode):
    bulkhead, breaker = seawall.Bulkhead("h"), seawall.CircuitBreaker("b")
    items = seawall.Pipeline(seawall.Retry("r"), breaker, bulkhead)(stream([1, 2]))()

    async def take_one():
        await anext(items)
        await items.aclose()
        return bulkhead.metrics.available_concurrent_calls

    if mode.is_async:
        assert asyncio.run(take_one()) == 25
    else:
        next(items)
        items.close()

    assert bulkhead.metrics.available_concurrent_calls == 25
    assert (breaker.metrics.successful_calls, breaker.metrics.failed_calls) == (1, 0)


def test_a_fallback_takes_over_only_before_the_first_item(stream):
    guarded = seawall.Fallback(lambda error: ["stale"])(stream([OSError()], [1, OSError()]))
    seen = []

    consume(guarded(), seen.append)
    with pytest.raises(OSError):
        consume(guarded(), seen.append)

    assert seen == ["stale", 1]


def test_send_throw_and_return_pass_through():
    @seawall.Pipeline(seawall.Retry("r"), seawall.CircuitBreaker("b"))
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        return "done"

    items = echo()

    assert [next(items), items.send(7), items.throw(KeyError())] == ["ready", 7, "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(items)


def test_asend_and_athrow_pass_through():
    @seawall.Pipeline(seawall.Retry("r"), seawall.TimeLimiter("t"), seawall.Bulkhead("h"))
    async def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"

    async def main():
        items = echo()
        seen = [await anext(items), await items.asend(7), await items.athrow(KeyError())]
        return seen + [item async for item in items]

    assert inspect.isasyncgenfunction(echo)
    assert asyncio.run(main()) == ["ready", 7, "caught"]


@pytest.mark.parametrize("slow", ["producer", "consumer"])
def test_one_deadline_covers_an_async_stream_and_never_binds_its_consumer(clock, slow):
    limiter, seen = seawall.TimeLimiter("t", timeout_duration=3, clock=clock), []

    @limiter
    async def ticks():
        while True:
            yield seawall.remaining()
            if slow == "producer":
                await clock.sleep_async(10**9)

    async def main():
        async for left in ticks():
            seen.append((left, seawall.remaining()))
            if slow == "consumer":
                await clock.sleep_async(10**9)

    with pytest.raises(seawall.TimeLimitExceeded):
        asyncio.run(main())

    assert seen == [(3, None), (2, None), (1, None)]
    assert limiter.metrics.timed_out_calls == 1


def test_a_time_limiter_rejects_a_plain_generator():
    def numbers():
        yield 1

    for use in (seawall.TimeLimiter("t"), seawall.TimeLimiter("t").call):
        with pytest.raises(TypeError, match="cannot interrupt the generator"):
            use(numbers)
