"""`failover=`. Both clients call one server, and the spare's paths start with /spare."""

import gc
import socket

import pydantic
import pytest

import seawall
from seawall.clients import protect
from seawall.clients.sdk.spares import uses_stored_state
from tests.support.llm_drivers import REQUEST
from tests.support.llm_server import INPUT, OUTPUT, Step, reply_for

TEXT, USED = "one two three", INPUT + OUTPUT
OPENAI = pytest.mark.parametrize("llm", ["openai", "openai async"], indirect=True)
ANTHROPIC = pytest.mark.parametrize("llm", ["anthropic", "anthropic async"], indirect=True)
ONE_CLIENT = pytest.mark.parametrize("llm", ["openai"], indirect=True)


@pytest.fixture
def spare(llm):
    return llm.new_client(base_url=f"{llm.url}/spare", api_key="spare-key")


@pytest.fixture
def served(provider):
    """Returns which client has sent each request."""
    return lambda: ["spare" if it.startswith("/spare") else "first" for it in provider.paths]


@pytest.fixture
def budget(clock):
    return limiter("budget", clock)


def limiter(name, clock):
    settings = {"limit_refresh_period": "1m", "timeout_duration": 0, "clock": clock}
    return seawall.RateLimiter(name, limit_for_period=1000, **settings)


def spent(limiter):
    return 1000 - limiter.metrics.available_permissions


@OPENAI
def test_an_unpaid_account_fails_over_without_a_retry(llm, provider, retry, spare, served):
    llm.protect(retry, failover=spare)
    codes = ("rate_limit_exceeded", "insufficient_quota")
    provider.script = [Step(429, body={"error": {"code": code}}) for code in codes]

    assert (llm.create().id, served()) == ("id-1", ["first", "first", "spare"])


def test_the_spare_gets_the_request_and_nothing_of_the_first_client(llm, provider, spare):
    defaults = {"default_headers": {"X-Gate": "secret"}, "default_query": {"key": "secret"}}
    first = protect(llm.new_client(api_key="secret", **defaults), failover=spare)
    own = {"extra_query": {"trace": "1"}, "extra_body": {"extra": 1}}
    credentials = {"Authorization": "Bearer secret", "X-Api-Key": "secret"}
    provider.script = [Step(529)]

    reply = llm.create(first, extra_headers={"X-Call": "7", **credentials}, **own)

    assert reply == llm.create(spare, extra_headers={"X-Call": "7"}, **own)
    assert provider.requests[0] == provider.requests[1]
    assert provider.paths[1] == provider.paths[2]
    assert provider.headers[1].items() == provider.headers[2].items()


@ANTHROPIC
def test_a_beta_call_keeps_its_betas_and_its_type(llm, provider, spare):
    llm.protect(failover=spare)
    provider.script = [Step(529)]

    reply = llm.run(llm.client.beta.messages.create(**REQUEST, betas=["new"]))

    assert (type(reply).__name__, provider.headers[1]["anthropic-beta"]) == ("BetaMessage", "new")


@pytest.mark.parametrize("is_protected", [False, True])
def test_raw_responses_fail_over(llm, provider, spare, budget, bulkhead, is_held, is_protected):
    llm.protect(failover=protect(spare, bulkhead) if is_protected else spare, budget=budget)
    provider.script = [Step(503), Step(), Step(503)]

    raw = llm.run(llm.endpoint().with_raw_response.create(**REQUEST))
    assert (llm.run(raw.parse()).id, spent(budget)) == ("id-1", USED)

    response = llm.enter(manager := llm.endpoint().with_streaming_response.create(**REQUEST))
    assert (is_held(), llm.run(response.parse()).id) == (is_protected, "id-1")
    llm.exit(manager)
    assert not is_held()
    assert spent(budget) > USED + REQUEST["max_tokens"]


@OPENAI
@pytest.mark.parametrize("fails_over", [False, True])
def test_a_binary_response_keeps_its_class(llm, provider, spare, retry, fails_over):
    llm.protect(*[retry] * (not fails_over), failover=spare)
    speech = llm.client.audio.speech.with_streaming_response
    provider.script = [Step(503)]

    response = llm.enter(manager := speech.create(model="model", input="Hi", voice="alloy"))
    llm.exit(manager)

    assert hasattr(response, "stream_to_file")


@pytest.mark.parametrize("step", [Step(503), Step(events=0, then="cut")], ids=["open", "read"])
@pytest.mark.parametrize("is_protected", [False, True])
def test_a_stream_fails_over_and_is_charged_once(
    llm, provider, spare, served, budget, retry, step, is_protected
):
    if is_protected:
        protect(spare, retry, budget=budget.keyed_by(lambda request: "acme"))
    llm.protect(retry, failover=spare, budget=budget.for_key("acme"))
    provider.script = [step] * 3

    stream = llm.create(stream=True)

    assert (llm.text(stream), served()) == (TEXT, ["first"] * 3 + ["spare"])
    assert isinstance(stream, llm.sdk.AsyncStream if llm.is_async else llm.sdk.Stream)
    assert stream.response.url.path.startswith("/spare")
    assert spent(budget.for_key("acme")) == USED


def test_a_stream_that_has_begun_stays_with_the_first_client(llm, provider, spare, served):
    llm.protect(failover=spare)
    provider.script = [Step(events=3, then="cut")]

    with pytest.raises(Exception, match=r"(?i)connection"):
        llm.text(llm.create(stream=True))
    assert served() == ["first"]


def test_leaving_the_sdks_helper_releases_the_spare(llm, provider, spare, bulkhead, is_held):
    llm.protect(failover=protect(spare, bulkhead))
    provider.script = [Step(events=0, then="cut"), Step(events=3, then="hang")]

    llm.next(llm.enter(manager := llm.endpoint().stream(**REQUEST)))
    assert is_held()
    llm.exit(manager)
    assert not is_held()


@ONE_CLIENT
def test_a_dropped_stream_is_released_at_once(llm, provider, spare, bulkhead, is_held, budget):
    llm.protect(failover=protect(spare, bulkhead), budget=budget)
    provider.script = [Step(503)]
    gc.disable()
    try:
        llm.create(stream=True)
        assert (is_held(), spent(budget)) == (False, 0)
    finally:
        gc.enable()


@OPENAI
def test_the_providers_limit_fails_over_and_a_budget_does_not(llm, spare, served, budget, clock):
    tokens, spares_tokens = limiter("tokens", clock), limiter("spare", clock)
    llm.protect(tokens=tokens, budget=budget, failover=protect(spare, tokens=spares_tokens))
    tokens.drain()
    llm.create()
    assert (spent(budget), spent(spares_tokens)) == (USED, USED)

    budget.drain()
    with pytest.raises(seawall.RequestNotPermitted, match="'budget'"):
        llm.create()
    assert served() == ["spare"]


def test_attempts_that_hang_do_not_use_up_the_budget(llm, spare, budget):
    retry = seawall.Retry("llm", max_attempts=2, wait_duration=0, idempotent=True)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        llm.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        limit = seawall.TimeLimiter("llm", timeout_duration="10ms")
        llm.protect(retry, limit, budget=budget, failover=spare)

        assert (llm.create(max_tokens=900).id, spent(budget)) == ("id-1", USED)


@OPENAI
def test_a_definite_answer_does_not_fail_over(llm, provider, spare, served):
    llm.protect(failover=spare)
    provider.script = [Step(400)]

    with pytest.raises(llm.sdk.BadRequestError):
        llm.create()
    assert served() == ["first"]


@OPENAI
def test_if_both_fail_the_caller_gets_the_spares_error(llm, provider, spare, budget):
    llm.protect(failover=spare, budget=budget)
    provider.script = [Step(429), Step(504)]

    with pytest.raises(llm.sdk.InternalServerError) as raised:
        llm.create()

    assert (len(provider.requests), spent(budget)) == (2, 0)
    errors = [raised.value]
    while errors[-1].__context__ is not None:
        errors.append(errors[-1].__context__)
    assert llm.sdk.RateLimitError in map(type, errors)


@OPENAI
@pytest.mark.parametrize("stream", [False, True])
def test_a_rejection_means_that_neither_client_sent_the_request(llm, provider, spare, stream):
    breakers = seawall.CircuitBreaker("first"), seawall.CircuitBreaker("spare")
    llm.protect(breakers[0], failover=protect(spare, breakers[1]))
    provider.script = [Step(events=0, then="cut") if stream else Step(504)]

    breakers[1].transition_to("open")
    with pytest.raises(llm.sdk.APIError):
        llm.text(llm.create(stream=stream))
    breakers[0].transition_to("open")
    with pytest.raises(seawall.CallNotPermitted, match="spare"):
        llm.text(llm.create(stream=stream))

    assert len(provider.requests) == 1


@OPENAI
@pytest.mark.parametrize("owner", ["first", "spare"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_fallback_answers_last_and_costs_nothing(
    llm, provider, spare, served, budget, owner, stream
):
    fallbacks = {owner: lambda error, request: ["Sorry"]}
    protect(spare, seawall.Pipeline(fallback=fallbacks.get("spare")))
    llm.protect(fallback=fallbacks.get("first"), failover=spare, budget=budget)
    provider.script = [Step(events=0, then="cut")] * 2

    reply = llm.create(stream=stream)

    assert (list(iter(lambda: llm.next(reply), None)) if stream else reply) == ["Sorry"]
    assert (served(), spent(budget)) == (["first", "spare"], 0)


@OPENAI
def test_a_reply_of_the_spare_that_parse_rejects_is_the_callers_mistake(
    llm, provider, spare, budget
):
    class Answer(pydantic.BaseModel):
        total: int

    protect(spare, seawall.Pipeline())
    llm.protect(fallback=lambda error, request: None, failover=spare, budget=budget)
    provider.script = [Step(503)]

    with pytest.raises(pydantic.ValidationError):
        llm.run(llm.endpoint().parse(**REQUEST, response_format=Answer))
    assert spent(budget) == USED


@OPENAI
def test_a_spare_may_have_a_spare_and_a_budget_of_its_own(llm, provider, spare, budget, clock):
    cap, last = limiter("cap", clock), protect(llm.new_client(), budget=budget)
    llm.protect(failover=spare, budget=budget, failover_models={"model": "second"})
    protect(spare, failover=last, budget=cap, failover_models={"second": "third"})
    provider.script = [Step(503), Step(events=0, then="cut")]

    assert llm.text(llm.create(stream=True)) == TEXT
    assert [each["model"] for each in provider.requests] == ["model", "second", "third"]
    assert (spent(budget), spent(cap)) == (USED, USED)


@ONE_CLIENT
def test_the_callers_deadline_covers_both_clients(llm, provider, spare, served, clock):
    def slow(request):
        clock.advance(seconds)
        return "key"

    llm.protect(seawall.Bulkhead("slow").keyed_by(slow), failover=spare)
    limit = seawall.TimeLimiter("caller", timeout_duration=50, inline=True, clock=clock)
    provider.script, seconds = [Step(503)], 30
    limit.call(llm.create)
    assert float(provider.headers[1]["x-stainless-read-timeout"]) == pytest.approx(20, abs=0.1)

    seconds = 60
    spare_calls = seawall.CircuitBreaker("spare")
    protect(spare, spare_calls)
    with pytest.raises(seawall.TimeLimitExceeded):
        limit.call(llm.create)
    assert (served(), spare_calls.metrics.buffered_calls) == (["first", "spare"], 0)


@ONE_CLIENT
def test_calls_about_stored_state_do_not_fail_over(llm, provider, spare, served):
    llm.protect(failover=spare)
    client, provider.script = llm.client, [Step(503)] * 4
    calls = [
        lambda: client.files.create(file=b"data", purpose="batch"),
        lambda: client.responses.retrieve("id-1"),
        lambda: client.conversations.create(metadata={}),
        lambda: client.responses.create(model="model", previous_response_id="id-1"),
    ]
    for call in calls:
        with pytest.raises(llm.sdk.InternalServerError):
            call()

    assert set(served()) == {"first"}


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"store": True}, True),
        ({"prompt": {"id": "p-1"}}, True),
        ({"input": [{"type": "item_reference", "id": "i-1"}]}, True),
        ({"tools": [{"type": "file_search", "vector_store_ids": ["v-1"]}]}, True),
        ({"messages": [{"content": [{"source": {"type": "file", "file_id": "f-1"}}]}]}, True),
        ({"store": False, "prompt": "Hi", "metadata": {"file_id": "mine"}}, False),
        ({"messages": [{"content": [{"type": "tool_use", "input": {"file_id": "a"}}]}]}, False),
        ({"tools": [{"parameters": {"examples": [{"file_id": "a"}]}}]}, False),
    ],
)
def test_a_body_can_refer_to_stored_state(params, expected):
    assert uses_stored_state(params) is expected


def cloud_client(llm, url):
    options = {"http_client": llm.new_client()._client}
    if llm.name == "openai":
        options |= {"azure_endpoint": url, "api_version": "2024-10-21", "api_key": "cloud-key"}
        return getattr(llm.sdk, "Async" * llm.is_async + "AzureOpenAI")(**options)
    options |= {"base_url": url, "region": "eu", "project_id": "shop", "access_token": "cloud-key"}
    return getattr(llm.sdk, "Async" * llm.is_async + "AnthropicVertex")(**options)


def test_a_clouds_client_can_be_the_spare(llm, provider):
    llm.protect(failover=cloud_client(llm, f"{llm.url}/spare"), failover_models={"model": "ours"})
    provider.script = [Step(503), Step(body=reply_for("/messages"))]

    assert llm.create().id == "id-1"
    assert "/ours" in provider.paths[1]
    assert "cloud-key" in str(provider.headers[1])
    assert "dummy" not in str(provider.headers[1])


def test_a_clouds_client_can_be_the_first(llm, provider, spare):
    provider.script = [Step(503)]
    llm.create(protect(cloud_client(llm, llm.url), failover=spare))
    llm.create(spare)

    assert (provider.paths[1], provider.requests[1]) == (provider.paths[2], provider.requests[2])
    assert provider.headers[1].items() == provider.headers[2].items()


@ONE_CLIENT
def test_a_fail_over_is_logged_without_the_request(llm, provider, spare, caplog):
    llm.protect(failover=spare)
    provider.script = [Step(429)]
    llm.client.moderations.create(input="private")

    [record] = caplog.records
    assert record.getMessage() == (
        "a call of /moderations failed over to the spare client after RateLimitError"
    )


@ONE_CLIENT
def test_mistakes_are_refused_at_once(llm, spare, retry, breaker):
    first = llm.new_client()
    protect(spare, failover=first)
    other_kind = llm.sdk.AsyncOpenAI(base_url=llm.url, api_key="dummy")
    for options, message in [
        ({"failover": other_kind}, "must be a sync openai client"),
        ({"failover": "spare"}, "not str"),
        ({"failover": spare}, "leads back"),
        ({"failover": llm.new_client(), "failover_models": ["a"]}, "must be a dict"),
        ({"failover_models": {}}, "needs failover="),
    ]:
        with pytest.raises(seawall.ConfigError, match=message):
            protect(first, retry, **options)
    with pytest.raises(seawall.ConfigError, match="for openai and anthropic"):
        protect(first._client, failover=spare)
    with pytest.raises(TypeError, match="Pipeline"):
        protect(first, retry, breaker)
