"""A policy that is used in the wrong way says so, and one that is used at a limit does not."""

import pytest

import seawall
from seawall import Bulkhead, CircuitBreaker, ConfigError, RateLimiter, Retry
from tests.support.calls import record


def limiter(**settings):
    return RateLimiter("a", limit_refresh_period="1h", timeout_duration=0, **settings)


KEYED = [lambda: CircuitBreaker("a"), lambda: Bulkhead("a"), limiter]


@pytest.mark.parametrize("build", KEYED)
def test_a_view_has_the_name_settings_and_events_of_its_policy(build):
    policy = build()
    view, events = policy.for_key("k"), []

    unsubscribe = view.subscribe(events.append)
    view.call(int)
    heard = len(events)
    unsubscribe()
    view.call(int)

    assert (view.name, view.settings) == ("a", policy.settings)
    assert repr(view) == f"<view of {policy!r}>"
    assert len(events) == heard > 0


@pytest.mark.parametrize("build", KEYED)
def test_keyed_by_takes_a_function_of_the_calls_arguments(build):
    seen = []
    view = build().keyed_by(lambda *args, **kwargs: seen.append((args, kwargs)))

    assert (view.call(int, "7"), view.call(int, "7", base=8)) == (7, 7)
    assert seen == [(("7",), {}), (("7",), {"base": 8})]
    with pytest.raises(ConfigError, match="use for_key"):
        build().keyed_by("tenant")


MISTAKES = {
    "has no key outside a call": lambda: limiter().keyed_by(str).acquire(),
    "needs one key": lambda: Bulkhead("a").keyed_by(str).metrics,
    "permits is 0": lambda: limiter().weighted(0),
    "actual": lambda: limiter().weighted(1, actual=3),
    "duration": lambda: limiter().pause(-1),
    "actually used": lambda: limiter().guard().settle(-1),
    "must be from 1 to 2, the limit": lambda: limiter(
        limit_for_period=2, algorithm="sliding_window"
    ).reserve(3),
    "the max_limit": lambda: seawall.AdaptiveBulkhead("a", min_limit=3, max_limit=2),
    "at least 1ms": lambda: Retry("a", wait_duration=0.0009, enable_randomized_wait=True),
    "wait_duration": lambda: Retry("a", wait_duration=0, enable_exponential_backoff=True),
    "timeout": lambda: seawall.ThreadPoolBulkhead("a").close(-1),
    "state": lambda: CircuitBreaker("a").for_key(1).transition_to("ajar"),
    "this key of circuit breaker 'a' cannot move": lambda: (
        CircuitBreaker("a").for_key(1).transition_to("HALF_OPEN")
    ),
    "inline": lambda: seawall.standard("a", inline="yes"),
    "needs the name": lambda: seawall.standard(""),
    "must be a Registry": lambda: seawall.standard("a", registry=set()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ConfigError, match=message):
        MISTAKES[message]()


def test_a_setting_may_be_at_its_limit():
    assert seawall.AdaptiveBulkhead("a", min_limit=2, max_limit=2).metrics.limit == 2
    assert Retry("a", wait_duration="1ms", enable_randomized_wait=True).call(int) == 0
    assert seawall.standard("a", timeout=5, attempt_timeout=5, inline=True).call(int) == 0
    assert limiter(limit_for_period=2, algorithm="sliding_window").reserve(2) == 0


@pytest.mark.parametrize("name", ["x" * 201, "two\nlines"])
def test_a_shared_policy_needs_a_short_printable_name(name, tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        assert Bulkhead("x" * 200, store=store).store is store
        with pytest.raises(ConfigError, match="200 printable"):
            Bulkhead(name, store=store)


def test_a_pipeline_takes_only_policies_and_shows_them():
    retry, breaker = Retry("a"), CircuitBreaker("b")
    pipeline = seawall.Pipeline(retry, seawall.Pipeline(breaker), fallback=str)

    assert pipeline.policies == (retry, breaker)
    assert repr(pipeline) == f"Pipeline({retry!r}, <CircuitBreaker 'b' CLOSED>)"
    with pytest.raises(TypeError, match="not of a list"):
        seawall.Pipeline([retry])


@pytest.mark.parametrize(
    "new_block", [seawall.TimeLimiter("a", inline=True).guard, lambda: next(iter(Retry("a")))]
)
def test_a_block_is_used_once(new_block):
    with (block := new_block()):
        pass
    with pytest.raises(RuntimeError, match="serves one"), block:
        pass


def test_a_plain_function_cannot_have_a_fallback_that_returns_a_coroutine():
    async def later():
        pass

    def stale(error):
        return later()

    with pytest.raises(TypeError, match="stale"):
        seawall.Pipeline(fallback=stale).call(lambda: 1 / 0)


def test_a_function_without_a_signature_may_have_a_fallback():
    assert seawall.Pipeline(fallback=lambda error, text: -1)(int)("x") == -1


@pytest.mark.parametrize("annotation", [OSError, "httpx.HTTPError"])
def test_a_fallback_that_takes_the_error_last_is_known_by_its_annotation(annotation):
    def last(order, cause):
        pass

    def first(cause, other):
        pass

    last.__annotations__ = {"cause": annotation}
    first.__annotations__ = {"cause": annotation, "other": annotation}

    seawall.Pipeline(fallback=first)(lambda order: None)
    seawall.Pipeline(fallback=last)(lambda error: None)
    with pytest.raises(TypeError, match="takes the error last"):
        seawall.Pipeline(fallback=last)(lambda order: None)


@pytest.mark.parametrize("others", [0, 1])
def test_an_impossible_weight_costs_an_outer_limiter_nothing(others):
    outer, inner = limiter(), [limiter().weighted(lambda: 0), *(limiter() for _ in range(others))]
    events = record(outer, seawall.events.RateLimiterFailedAcquire)

    with pytest.raises(seawall.RequestNotPermitted, match="permits is 0"):
        seawall.Pipeline(outer, Bulkhead("a"), *inner).call(int)

    assert (outer.metrics.available_permissions, events) == (50, [])
