"""Whatever the policies and their order, returned work is counted once and leaks no permit."""

import asyncio
import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

import seawall
from seawall.core.shapes import UnguardedResult


def limiter():
    return seawall.RateLimiter("l", limit_for_period=1000, limit_refresh_period="1h")


POLICIES = {
    "retry": lambda: seawall.Retry("r", wait_duration=0),
    "breaker": lambda: seawall.CircuitBreaker("c"),
    "limiter": limiter,
    "keyed limiter": lambda: limiter().keyed_by(lambda: "tenant"),
    "weighted limiter": lambda: limiter().weighted(lambda: 2, actual=lambda last: 1),
    "bulkhead": lambda: seawall.Bulkhead("b", max_concurrent_calls=1),
    "adaptive bulkhead": lambda: seawall.AdaptiveBulkhead("a", max_limit=1),
    "chaos": lambda: seawall.Chaos("c"),
    "time limiter": lambda: seawall.TimeLimiter("t", timeout_duration=60),
    "hedge": lambda: seawall.Hedge("h"),
    "fallback": lambda: seawall.Fallback({KeyError: lambda error: ()}),
}
FAULTS = ["opening", "before an item", "after an item"]


class Dependency:
    """Each attempt has the next of `faults`, and succeeds when there is none left."""

    def __init__(self, faults):
        self._faults = iter(faults)
        self.failures = self.attempts = 0

    def start(self):
        self.attempts += 1
        fault = next(self._faults, None)
        self._fail_if(fault == "opening")
        return self._items(fault)

    def _items(self, fault):
        self._fail_if(fault == "before an item")
        yield 1
        self._fail_if(fault == "after an item")
        yield 2

    def _fail_if(self, condition):
        if condition:
            self.failures += 1
            raise ConnectionError


class Stream:
    def __init__(self, items):
        self._items = items

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._items)


class AsyncStream:
    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self._items:
            return item
        raise StopAsyncIteration


async def async_generator(items):
    for item in items:
        yield item


def read(guard, kind, dependency, seen):
    async def start():
        return kind(dependency.start())

    async def read_async():
        async for item in await guard(start)():
            seen.append(item)

    if kind in (AsyncStream, async_generator):
        asyncio.run(read_async())
    else:
        for item in guard(lambda: kind(dependency.start()))():
            seen.append(item)


@settings(max_examples=400)
@given(
    names=st.lists(st.sampled_from(list(POLICIES)), unique=True, min_size=1, max_size=7),
    kind=st.sampled_from([iter, Stream, AsyncStream, async_generator]),
    faults=st.lists(st.sampled_from(FAULTS), max_size=4),
    is_warm=st.booleans(),
)
def test_a_stream_in_any_pipeline(names, kind, faults, is_warm):
    policies = {name: POLICIES[name]() for name in names}
    guard, dependency, seen = seawall.Pipeline(*policies.values()), Dependency(faults), []
    if is_warm:  # Only a pipeline's later calls take its fast paths.
        guard.call(int)
        asyncio.run(guard.call_async(lambda: asyncio.sleep(0)))
    try:
        with contextlib.suppress(ConnectionError):
            read(guard, kind, dependency, seen)
    except UnguardedResult:
        assert kind is iter and {"time limiter", "hedge"} & set(names)
    else:
        outcomes = [*faults, None][: 3 if "retry" in names else 1]
        last = next((it for it in outcomes if it not in FAULTS[:2]), outcomes[-1])
        assert seen == {None: [1, 2], "after an item": [1]}.get(last, [])
        assert dependency.attempts == (len(outcomes) if not seen else outcomes.index(last) + 1)
        if "breaker" in names:
            is_inside = "retry" in names[: names.index("breaker")]
            failures = dependency.failures if is_inside else last is not None
            metrics = policies["breaker"].metrics
            successes = metrics.successful_calls - 2 * is_warm
            assert (successes, metrics.failed_calls) == (last is None, failures)

    for name in {"bulkhead", "adaptive bulkhead"} & set(names):
        assert policies[name].metrics.available_concurrent_calls == 1
