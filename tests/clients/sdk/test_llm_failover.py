"""Failures of OpenAI's Responses API, and the replies that a fallback gets from another client."""

import base64
import struct

import pydantic
import pytest

import seawall
from tests.support.llm_server import Step, reply_for

pytestmark = pytest.mark.parametrize("llm", ["openai", "openai async"], indirect=True)

OPENING = [
    {"type": "response.created", "response": {}},
    {"type": "response.in_progress", "response": {}},
    {"type": "response.output_item.added", "item": {"type": "message", "content": []}},
    {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}},
]
WORD = {"type": "response.output_text.delta", "delta": "Hi"}


def failed(code, **response):
    error = {"code": code, "message": "It broke"}
    return {"type": "response.failed", "response": {"error": error, **response}}


def kinds(llm):
    stream = llm.run(llm.client.responses.create(model="model", input="Hi", stream=True))
    return [each.type for each in iter(lambda: llm.next(stream), None)]


def fail_over(llm, endpoint):
    second = getattr(llm.new_client(), endpoint)
    llm.protect(fallback={seawall.TRANSIENT: lambda _, request: second.create(**request.params)})


@pytest.mark.parametrize(
    "step",
    [
        Step(body=OPENING, then="cut"),
        Step(body=[*OPENING, failed("server_error")]),
        Step(body=[{"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}]),
    ],
    ids=["cut", "failed", "error"],
)
def test_a_response_that_fails_before_its_content_is_retried(
    llm, provider, retry, breaker, outcomes, step
):
    llm.protect(retry, breaker)
    provider.script = [step]

    assert (kinds(llm), outcomes()) == (["response.created", "response.completed"], (1, 1))


def test_the_last_failure_is_the_sdks_error(llm, provider, bulkhead, is_held):
    llm.protect(bulkhead)
    provider.script = [Step(body=[*OPENING, failed("server_error")])]

    with pytest.raises(llm.sdk.APIError, match="It broke") as raised:
        kinds(llm)
    assert (raised.value.code, is_held()) == ("server_error", False)


@pytest.mark.parametrize(
    "events",
    [
        [*OPENING, failed("invalid_prompt")],
        [*OPENING, WORD, failed("server_error")],
        [failed("server_error", background=True)],
    ],
    ids=["not transient", "after content", "background"],
)
def test_any_other_failure_stays_an_event(llm, provider, retry, events):
    llm.protect(retry)
    provider.script = [Step(body=events)]

    assert (kinds(llm), len(provider.requests)) == ([each["type"] for each in events], 1)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "base64"}])
def test_a_fallbacks_embeddings_have_the_format_that_was_asked_for(llm, provider, options):
    encoded = base64.b64encode(struct.pack("2f", 0.5, 0.25)).decode()
    fail_over(llm, "embeddings")
    provider.script = [Step(503), Step(body={"data": [{"embedding": encoded}]})]

    reply = llm.run(llm.client.embeddings.create(model="model", input="Hi", **options))

    assert reply.data[0].embedding == (encoded if options else [0.5, 0.25])


def test_a_fallbacks_reply_is_parsed(llm, provider):
    class Answer(pydantic.BaseModel):
        count: int

    message = {"type": "message", "content": [{"type": "output_text", "text": '{"count": 3}'}]}
    fail_over(llm, "responses")
    provider.script = [Step(503), Step(body={**reply_for("/responses"), "output": [message]})]

    reply = llm.run(llm.client.responses.parse(model="model", input="Hi", text_format=Answer))

    assert reply.output_parsed == Answer(count=3)


def test_a_fallbacks_own_value_is_left_alone(llm, provider):
    llm.protect(fallback=lambda error, request: "none")
    provider.script = [Step(503)]

    assert llm.run(llm.client.embeddings.create(model="model", input="Hi")) == "none"


def test_a_fallback_with_the_wrong_parameters_is_refused_at_once(llm):
    with pytest.raises(TypeError, match=r"must take .*\(error, request\)"):
        llm.protect(fallback=llm.new_client().responses.create)
