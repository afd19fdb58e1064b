"""`tokens=`: reserving an estimate, and settling it from what the provider reports."""

import base64
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall.clients.sdk.llm_usage import estimate
from tests.support.llm_drivers import REQUEST
from tests.support.llm_server import INPUT, OUTPUT, Step

LIMIT, USED = 1000, INPUT + OUTPUT
ONE_CLIENT = pytest.mark.parametrize("llm", ["openai"], indirect=True)
OPENAI = pytest.mark.parametrize("llm", ["openai", "openai async"], indirect=True)


def limiter(**settings):
    defaults = {"limit_for_period": LIMIT, "limit_refresh_period": "1m", "timeout_duration": 0}
    return seawall.RateLimiter("tokens", **{**defaults, **settings})


def spent(tokens):
    return LIMIT - tokens.metrics.available_permissions


def left(llm, tokens):
    name = {"openai": "x-ratelimit-remaining-tokens"}.get(llm.name)
    return {name or "anthropic-ratelimit-tokens-remaining": str(tokens)}


@pytest.fixture
def tokens(clock):
    return limiter(clock=clock)


@pytest.mark.parametrize("beside_a_limiter", [False, True])
def test_a_reply_settles_the_estimate(llm, tokens, clock, beside_a_limiter):
    requests = seawall.RateLimiter("requests", limit_refresh_period="1m", clock=clock)
    llm.protect(*[requests] * beside_a_limiter, tokens=tokens)

    llm.create()
    assert spent(tokens) == USED
    llm.create(max_tokens=1)
    assert spent(tokens) == 2 * USED
    llm.run(llm.endpoint().with_raw_response.create(**REQUEST))
    assert spent(tokens) == 3 * USED


def test_a_stream_reserves_until_it_ends(llm, tokens):
    llm.protect(tokens=tokens)
    stream = llm.create(stream=True)

    assert 100 < spent(tokens) < 120
    assert llm.text(stream) == "one two three"
    assert spent(tokens) == USED


@OPENAI
def test_the_chunk_with_the_usage_reaches_only_a_caller_who_asked(llm, provider, tokens):
    def usages(**options):
        stream = llm.create(stream=True, **options)
        return [each.usage for each in iter(lambda: llm.next(stream), None) if each.usage]

    llm.protect(tokens=tokens)

    assert usages() == []
    assert len(usages(stream_options={"include_usage": True})) == 1
    assert spent(tokens) == 2 * USED
    usages(stream_options={"include_usage": False})
    assert provider.requests[-1]["stream_options"] == {"include_usage": False}
    assert spent(tokens) > 2 * USED + 100


@OPENAI
def test_the_responses_api_is_settled(llm, tokens):
    llm.protect(tokens=tokens)
    options = {"model": "model", "input": "Hello", "max_output_tokens": 500}
    llm.run(llm.client.responses.create(**options))
    stream = llm.run(llm.client.responses.create(**options, stream=True))
    assert spent(tokens) > 500

    assert len(list(iter(lambda: llm.next(stream), None))) == 2
    assert spent(tokens) == 2 * USED


def test_attempts_that_the_provider_declined_are_refunded(llm, provider, tokens, retry):
    llm.protect(retry, tokens=tokens)
    provider.script = [Step(429), Step(500)]
    llm.create()
    provider.script = [Step(529), Step(events=0, then="error")]
    llm.text(llm.create(stream=True))

    assert (len(provider.requests), spent(tokens)) == (6, 2 * USED)


@pytest.mark.parametrize("step", [Step(then="cut"), Step(504), Step(events=2, then="cut")])
def test_the_estimate_stays_if_the_use_is_unknown(llm, provider, tokens, step):
    llm.protect(tokens=tokens)
    provider.script = [step]

    with pytest.raises(llm.sdk.APIError):
        llm.text(llm.create(stream=step.events is not None))
    assert 100 < spent(tokens) < 120


def test_a_call_that_is_not_sent_spends_nothing(llm, provider, tokens, retry, bulkhead):
    llm.protect(retry, seawall.TimeLimiter("llm", timeout_duration=60), bulkhead, tokens=tokens)
    with bulkhead.guard(), pytest.raises(seawall.BulkheadFull):
        llm.create()
    with pytest.raises(TypeError):
        llm.create(extra_body={"tool": object()})

    assert (provider.requests, spent(tokens)) == ([], 0)


@ONE_CLIENT
def test_a_call_without_tokens_takes_no_request_permit(llm, provider, tokens, clock):
    requests = seawall.RateLimiter("requests", limit_refresh_period="1m", clock=clock)
    llm.protect(requests, tokens=tokens)
    tokens.acquire(LIMIT - 50)

    with pytest.raises(seawall.RequestNotPermitted):
        llm.create()
    assert (provider.requests, requests.metrics.available_permissions) == ([], 50)


@ONE_CLIENT
def test_an_estimate_above_the_limit_is_admitted(llm, clock):
    tokens = limiter(clock=clock, algorithm="sliding_window")
    llm.protect(tokens=tokens)
    llm.create(max_tokens=100 * LIMIT)

    assert spent(tokens) == USED


@pytest.mark.parametrize("llm", ["anthropic"], indirect=True)
def test_an_endpoint_that_runs_no_model_takes_no_tokens(llm, tokens):
    llm.protect(tokens=tokens)
    tokens.drain()

    llm.client.messages.count_tokens(model="model", messages=REQUEST["messages"])
    assert spent(tokens) == LIMIT


def test_headers_lower_what_is_left_and_never_raise_it(llm, provider, tokens):
    llm.protect(tokens=tokens)
    provider.script = [Step(headers=left(llm, count)) for count in (500, 900, -1, "many")]
    for expected in (500, 500 + USED, 500 + 2 * USED, 500 + 3 * USED):
        llm.create()
        assert spent(tokens) == expected

    provider.script = [Step(headers=left(llm, 300)), Step(429, left(llm, 0))]
    stream = llm.create(stream=True)
    assert spent(tokens) == 700
    llm.text(stream)
    with pytest.raises(llm.sdk.RateLimitError):
        llm.create()
    assert spent(tokens) == LIMIT


@ONE_CLIENT
def test_a_minutes_headers_do_not_lower_a_days_budget(llm, provider, clock):
    llm.protect(tokens=(tokens := limiter(clock=clock, limit_refresh_period="24h")))
    provider.script = [Step(headers=left(llm, 5))]
    llm.create()

    assert spent(tokens) == USED


@ONE_CLIENT
def test_each_key_has_its_own_budget_and_the_estimate_can_be_replaced(llm, tokens):
    by_model = tokens.keyed_by(lambda request: request.params["model"])
    llm.protect(tokens=by_model.weighted(lambda request: 400))
    stream = llm.create(model="large", stream=True)
    llm.create(model="small")

    assert [spent(tokens.for_key(each)) for each in ("large", "small")] == [400, USED]
    stream.close()


@ONE_CLIENT
def test_a_retry_after_pauses_only_the_providers_limit(llm, provider, tokens, clock):
    budget = limiter(clock=clock)
    llm.protect(tokens=tokens, budget=budget, pause_limiters_up_to="30s")
    provider.script = [Step(429, {"retry-after": "3600"})]
    with pytest.raises(llm.sdk.RateLimitError):
        llm.create()

    assert (tokens.metrics.seconds_to_wait, budget.metrics.seconds_to_wait) == (30, 0)


@OPENAI
@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize(("timeout", "attempts"), [({"timeout_duration": 1}, 1), ({}, 2)])
def test_a_retry_does_not_wait_past_a_timeout_that_was_set(llm, clock, timeout, attempts, others):
    tokens = seawall.RateLimiter(
        "provider", limit_for_period=LIMIT, limit_refresh_period="30s", clock=clock, **timeout
    )
    tokens.drain()
    rejections = []
    tokens.subscribe(rejections.append, seawall.events.RateLimiterFailedAcquire)
    retry = seawall.Retry("llm", max_attempts=2, clock=seawall.testing.ManualClock())
    llm.protect(retry, tokens=tokens, budget=limiter(clock=clock) if others else None)

    with pytest.raises(seawall.RequestNotPermitted):
        llm.create()
    assert len(rejections) == attempts


@ONE_CLIENT
def test_policies_can_be_named(llm, provider, tokens, retry):
    (registry := seawall.Registry()).add(retry)
    client = seawall.clients.protect(llm.new_client(), "sdk", registry=registry, tokens=tokens)
    provider.script = [Step(500)]
    llm.create(client)

    assert (len(provider.requests), spent(tokens)) == (2, USED)


@ONE_CLIENT
def test_a_store_shares_the_budget(llm, provider, site):
    first, second = (
        limiter(store=site.connect(), algorithm="sliding_window", store_timeout=30) for _ in "12"
    )
    llm.protect(tokens=first.weighted(USED))
    llm.create()
    assert spent(second) == USED

    # Replies that say the same at the same moment lower it once.
    provider.script = [Step(headers=left(llm, 600))] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: llm.create(), range(3)))
    assert 400 <= spent(second) <= 400 + 2 * USED  # Two calls may reserve after the first reply.


def test_the_estimate_counts_text_and_choices_but_not_the_size_of_an_image():
    image = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(10**5)).decode()
    text = {"max_tokens": 50, "n": 2, "messages": [{"content": "word " * 800}]}

    assert estimate("/chat/completions", text) == pytest.approx(1100, abs=5)
    assert estimate("/embeddings", {"input": "字" * 4000}) == 3000
    assert estimate("/responses", {"input": [{"image_url": image}]}) == 1500 + 1024
    assert estimate("/threads/1/messages", {"content": "Hello"}) is None


@ONE_CLIENT
def test_a_name_is_looked_up_in_the_registry_of_the_moment(llm):
    settings = {"limitForPeriod": LIMIT, "limitRefreshPeriod": "1h"}
    source = {"seawall.ratelimiter.instances.tokens": settings}
    with seawall.testing.isolated_registry(source) as outer:
        llm.protect(tokens="tokens")
        llm.create()
        with seawall.testing.isolated_registry(source) as inner:
            llm.create()
            llm.create()
            assert spent(inner.rate_limiter("tokens")) == 2 * USED
        assert spent(outer.rate_limiter("tokens")) == USED


@OPENAI
def test_each_of_several_limits_is_settled(llm, provider, tokens, clock, retry):
    tenants = limiter(clock=clock)
    llm.protect(
        retry, tokens=tokens, budget=tenants.keyed_by(lambda each: each.headers["X-Tenant"])
    )
    provider.script = [Step(500)]
    llm.create(extra_headers={"X-Tenant": "a"})
    llm.text(llm.create(stream=True, extra_headers={"X-Tenant": "b"}))

    assert spent(tokens) == 2 * USED
    assert [spent(tenants.for_key(each)) for each in "ab"] == [USED, USED]


@OPENAI
def test_a_call_that_one_limit_rejects_spends_nothing_of_another(llm, provider, tokens, clock):
    budget = limiter(clock=clock)
    budget.drain()
    llm.protect(tokens=tokens, budget=budget)

    with pytest.raises(seawall.RequestNotPermitted):
        llm.create()
    assert (spent(tokens), provider.requests) == (0, [])


@OPENAI
@pytest.mark.parametrize("stream", [False, True])
def test_the_provider_lowers_only_its_own_limit(llm, provider, tokens, clock, stream):
    budget = limiter(clock=clock)
    llm.protect(tokens=tokens, budget=budget)
    provider.script = [Step(headers=left(llm, 300))]
    reply = llm.create(stream=stream)
    if stream:
        llm.text(reply)

    assert spent(tokens) > 500
    assert spent(budget) == USED


@ONE_CLIENT
@pytest.mark.parametrize("wrong", [[limiter()], 5, seawall.Pipeline()])
def test_tokens_must_be_one_limiter(llm, wrong):
    with pytest.raises(seawall.ConfigError, match="Give other limits as budget="):
        llm.protect(tokens=wrong)
