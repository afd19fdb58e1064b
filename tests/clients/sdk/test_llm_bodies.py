"""A gateway's error or web page, with the status 200, in place of a model's reply."""

import pydantic
import pytest

import seawall
from tests.support.llm_drivers import REQUEST
from tests.support.llm_server import INPUT, OUTPUT, Step

HTML = b"<html>Down for maintenance</html>"
PAGE = Step(headers={"Content-Type": "text/html"}, body=HTML)
ERROR = Step(body={"error": {"code": "server_error", "message": "It broke"}})
BOTH = pytest.mark.parametrize("step", [ERROR, PAGE], ids=["error", "page"])
SYNC = pytest.mark.parametrize("llm", ["openai", "anthropic"], indirect=True)
ONE_CLIENT = pytest.mark.parametrize("llm", ["openai"], indirect=True)


class Answer(pydantic.BaseModel):
    total: int


@BOTH
def test_it_is_retried_fails_over_and_costs_nothing(
    llm, provider, retry, breaker, outcomes, clock, step
):
    budget = seawall.RateLimiter("b", limit_for_period=1000, limit_refresh_period="1d", clock=clock)
    llm.protect(retry, breaker, budget=budget, failover=llm.new_client())
    provider.script = [step] * 7

    with pytest.raises(llm.sdk.APIError) as raised:
        llm.create()
    assert seawall.is_transient(raised.value)
    assert (llm.create().id, outcomes()) == ("id-1", (0, 6))
    assert budget.metrics.available_permissions == 1000 - INPUT - OUTPUT


@SYNC
@pytest.mark.parametrize(
    ("body", "name", "attempts"),
    [
        ({"type": "error", "error": {"type": "overloaded_error"}}, "APIError", 3),
        ({"error": {"type": "invalid_request_error"}}, "APIError", 1),
        ({"error": {"code": 502}}, "APIError", 3),
        ({"error": {"code": 400}}, "APIError", 1),
        ({"error": "No upstream"}, "APIConnectionError", 3),
        (HTML, "APIConnectionError", 3),
        (b'{"id": "id-1", "cho', "APIConnectionError", 3),
        (b"null", "APIConnectionError", 3),
    ],
)
def test_the_body_decides_the_error(llm, provider, retry, body, name, attempts):
    llm.protect(retry)
    provider.script = [Step(body=body)] * 3

    with pytest.raises(llm.sdk.APIError) as raised:
        llm.create()
    assert (type(raised.value).__name__, len(provider.requests)) == (name, attempts)


@SYNC
@BOTH
def test_every_form_of_a_model_call_is_checked(llm, provider, breaker, outcomes, step):
    llm.protect(breaker)
    client, small = llm.client, {"model": "model", "input": "Hi"}
    calls = [lambda: llm.endpoint().with_raw_response.create(**REQUEST)]
    if llm.name == "openai":
        calls.append(lambda: client.chat.completions.parse(**REQUEST, response_format=Answer))
        calls.append(lambda: client.responses.create(**small))
        calls.append(lambda: client.embeddings.create(**small))
    else:
        calls.append(lambda: client.messages.parse(**REQUEST, output_format=Answer))
        calls.append(lambda: client.beta.messages.create(**REQUEST))

    for call in calls:
        provider.script = [step]
        with pytest.raises(llm.sdk.APIError, match=r"It broke|not a JSON object"):
            call()
    assert outcomes() == (0, len(calls))


@ONE_CLIENT
def test_text_bytes_and_replies_without_usage_are_left_alone(llm, provider, breaker, outcomes):
    llm.protect(breaker)
    client, audio = llm.client, llm.client.audio
    stored = {"id": "id-1", "error": {"code": "server_error"}}
    provider.script = [PAGE, PAGE, PAGE, Step(body=stored), Step(body={**stored, "choices": [{}]})]

    text = audio.transcriptions.create(model="model", file=b"sound", response_format="text")
    assert text == HTML.decode()
    assert audio.speech.create(model="model", input="Hi", voice="alloy").content == HTML
    assert client.files.content("id-1").content == HTML
    assert client.post("/fine_tuning/jobs", body={"model": "model"}, cast_to=object) == stored
    assert (llm.create().id, outcomes()) == ("id-1", (5, 0))
