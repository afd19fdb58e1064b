"""`budget=`: a limit of the user's own, which is charged for what the caller gets."""

import socket
from contextlib import closing

import pydantic
import pytest

import seawall
from tests.support.llm_drivers import REQUEST
from tests.support.llm_server import INPUT, OUTPUT, Step

LIMIT, USED = 1000, INPUT + OUTPUT
OPENAI = pytest.mark.parametrize("llm", ["openai", "openai async"], indirect=True)
ONE_CLIENT = pytest.mark.parametrize("llm", ["openai"], indirect=True)
TOO_LONG = [{"role": "user", "content": "word " * LIMIT}]


@pytest.fixture
def limiter(clock):
    def build(name, period="1d"):
        settings = {"limit_refresh_period": period, "timeout_duration": 0, "clock": clock}
        return seawall.RateLimiter(name, limit_for_period=LIMIT, **settings)

    return build


@pytest.fixture
def budget(limiter):
    return limiter("budget")


def spent(limiter):
    return LIMIT - limiter.metrics.available_permissions


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_provider_counts_attempts_that_gave_nothing(
    llm, provider, retry, limiter, budget, stream
):
    llm.protect(retry, tokens=(tokens := limiter("tokens")), budget=budget)
    provider.script = [Step(504), Step(events=0, then="cut")]

    reply = llm.create(stream=stream)
    if stream:
        llm.text(reply)

    assert spent(budget) == USED
    assert spent(tokens) > 2 * REQUEST["max_tokens"]


def test_a_call_that_times_out_costs_nothing(llm, budget):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        llm.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        llm.protect(seawall.TimeLimiter("llm", timeout_duration="20ms"), budget=budget)

        with pytest.raises(seawall.TimeLimitExceeded):
            llm.create()
    assert spent(budget) == 0


def test_a_stream_costs_its_estimate_once_it_has_given_content(llm, provider, budget):
    llm.protect(budget=budget.weighted(300))
    llm.run(llm.create(stream=True).close())
    assert spent(budget) == 0

    provider.script = [Step(events=0, then="cut"), Step(events=3, then="cut")]
    for expected in (0, 300):
        with pytest.raises(Exception, match=r"(?i)connection"):
            llm.text(llm.create(stream=True))
        assert spent(budget) == expected


def test_a_response_that_the_caller_reads_costs_its_estimate(llm, budget):
    llm.protect(budget=budget.weighted(300))

    llm.enter(manager := llm.endpoint().with_streaming_response.create(**REQUEST))
    llm.exit(manager)

    assert spent(budget) == 300


@OPENAI
def test_a_reply_that_parse_rejects_is_charged(llm, budget):
    class Answer(pydantic.BaseModel):
        total: int

    llm.protect(budget=budget)

    with pytest.raises(pydantic.ValidationError):
        llm.run(llm.endpoint().parse(**REQUEST, response_format=Answer))
    assert spent(budget) == USED


@OPENAI
def test_a_fallbacks_answer_costs_nothing(llm, provider, budget):
    llm.protect(fallback=lambda error, request: "Sorry", budget=budget)
    provider.script = [Step(504)]

    assert (llm.create(), spent(budget)) == ("Sorry", 0)


@OPENAI
def test_the_provider_neither_lowers_nor_pauses_it(llm, provider, limiter):
    llm.protect(budget=(budget := limiter("budget", "1m")), pause_limiters_up_to="30s")
    headers = {"x-ratelimit-remaining-tokens": "10", "retry-after": "20"}
    provider.script = [Step(429, headers), Step(200, headers)]

    with pytest.raises(llm.sdk.RateLimitError):
        llm.create()
    llm.create()

    assert spent(budget) == USED


@OPENAI
@pytest.mark.parametrize("empty", [0, 1, 2])
@pytest.mark.parametrize("has_policy", [False, True])
def test_a_call_takes_from_all_limits_or_from_none(
    llm, provider, retry, limiter, empty, has_policy
):
    tokens, *budgets = limits = [limiter(name) for name in "abc"]
    llm.protect(*[retry] * has_policy, tokens=tokens, budget=budgets)
    limits.pop(empty).drain()

    with pytest.raises(seawall.RequestNotPermitted) as raised:
        llm.create()

    assert (raised.value.policy, provider.requests) == ("abc"[empty], [])
    assert [spent(each) for each in limits] == [0, 0]


@OPENAI
def test_the_wait_is_short_while_the_keys_own_calls_may_give_tokens_back(llm, budget):
    def wait_of(user):
        with pytest.raises(seawall.RequestNotPermitted) as raised:
            llm.create(user=user, max_tokens=600)
        return raised.value.retry_after

    llm.protect(budget=budget.keyed_by(lambda request: request.params["user"]))
    stream = llm.create(user="acme", max_tokens=600, stream=True)
    budget.for_key("bolt").drain()
    assert (wait_of("acme"), wait_of("bolt")) == (5, 86_400)

    llm.text(stream)
    budget.for_key("acme").drain()
    assert wait_of("acme") == 86_400


@pytest.mark.parametrize("has_spare", [False, True])
def test_an_input_above_the_whole_budget_is_refused(llm, provider, retry, limiter, has_spare):
    tokens, budget = limiter("tokens"), limiter("budget")
    llm.protect(
        retry, tokens=tokens, budget=budget, failover=llm.new_client() if has_spare else None
    )

    with pytest.raises(seawall.RequestNotPermitted, match=r"input alone .* is 1000") as raised:
        llm.create(messages=TOO_LONG)

    assert (raised.value.policy, provider.requests) == ("budget", [])
    assert (spent(tokens), spent(budget)) == (0, 0)


@ONE_CLIENT
def test_a_job_does_not_wait_for_a_budget_that_its_input_can_never_fit(llm, budget, tmp_path):
    llm.protect(budget=budget)
    llm.create()
    with closing(seawall.connect(f"sqlite:///{tmp_path}/jobs.db")) as store:
        queue = seawall.Queue("summaries", store)

        @queue.task
        def summarize():
            llm.create(messages=TOO_LONG)

        job = summarize.enqueue()
        seawall.Worker(queue).run_until_idle()

        assert (job.record().state, job.record().attempts) == ("dead", 1)


@ONE_CLIENT
def test_other_estimates_above_a_limit_are_admitted(llm, provider, limiter):
    llm.protect(budget=limiter("budget"))
    llm.create(max_tokens=100 * LIMIT)
    llm.protect(tokens=limiter("tokens"), budget=limiter("own estimate").weighted(300))
    llm.create(messages=TOO_LONG)

    assert len(provider.requests) == 2


@ONE_CLIENT
@pytest.mark.parametrize("wrong", [[], [5], seawall.Pipeline()])
def test_a_budget_must_be_limiters(llm, wrong):
    with pytest.raises(seawall.ConfigError, match="its configured name, or a list"):
        llm.protect(budget=wrong)
