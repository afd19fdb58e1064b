"""Failures of OpenAI's Responses API, and the replies of a spare client and of a fallback."""

import base64
import struct

import pydantic
import pytest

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
    ("events", "has_failed"),
    [
        ([*OPENING, failed("invalid_prompt")], False),
        ([*OPENING, WORD, failed("invalid_prompt")], False),
        ([*OPENING, WORD, {"type": "response.incomplete", "response": {}}], False),
        ([*OPENING, WORD, failed("server_error")], True),
        ([*OPENING, WORD, failed(None)], True),
        ([*OPENING, WORD, {"type": "error", "code": "server_error"}, failed("server_error")], True),
        ([failed("server_error", background=True)], True),
    ],
    ids=["own fault", "own fault later", "incomplete", "later", "no code", "twice", "background"],
)
def test_any_other_failure_stays_an_event(
    llm, provider, retry, breaker, outcomes, events, has_failed
):
    llm.protect(retry, breaker, fallback=lambda error, request: [])
    provider.script = [Step(body=events)]

    assert (kinds(llm), len(provider.requests)) == ([each["type"] for each in events], 1)
    assert outcomes() == ((0, 1) if has_failed else (1, 0))


def test_a_failure_counts_if_the_caller_stops_at_its_event(llm, provider, breaker, outcomes):
    llm.protect(breaker)
    provider.script = [Step(body=[WORD, failed("server_error")], then="hang")]
    stream = llm.run(llm.client.responses.create(model="model", input="Hi", stream=True))

    assert [llm.next(stream).type for _ in range(2)] == [WORD["type"], "response.failed"]
    llm.run(stream.close())
    assert (outcomes(), stream.response.is_closed) == ((0, 1), True)


def test_a_stream_with_no_final_event_has_failed(llm, provider, retry, breaker, outcomes):
    llm.protect(retry, breaker)
    provider.script = [Step(body=OPENING), Step(body=[*OPENING, WORD])]

    with pytest.raises(llm.sdk.APIConnectionError):
        kinds(llm)
    assert outcomes() == (0, 2)


def failed_reply(code):
    return Step(body={**reply_for("/responses"), **failed(code, status="failed")["response"]})


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(("code", "expected"), [("server_error", (0, 3)), ("bio_policy", (1, 0))])
def test_the_caller_gets_a_failed_reply_and_the_policies_judge_its_code(
    llm, provider, retry, breaker, outcomes, code, expected, is_raw
):
    llm.protect(retry, breaker)
    provider.script = [failed_reply(code)] * 3
    responses = llm.client.responses.with_raw_response if is_raw else llm.client.responses

    reply = llm.run(responses.create(model="model", input="Hi"))

    assert ((reply.parse() if is_raw else reply).error.code, outcomes()) == (code, expected)


def test_a_failed_reply_fails_over(llm, provider):
    llm.protect(failover=llm.new_client())
    provider.script = [failed_reply("rate_limit_exceeded")]

    assert llm.run(llm.client.responses.create(model="model", input="Hi")).status == "completed"


def test_retrieving_a_response_that_has_failed_is_a_success(llm, provider, breaker, outcomes):
    llm.protect(breaker)
    events = [[failed("server_error")], [WORD]]
    provider.script = [failed_reply("server_error"), *(Step(body=each) for each in events)]

    assert llm.run(llm.client.responses.retrieve("id-1")).status == "failed"
    for (event,) in events:
        stream = llm.run(llm.client.responses.retrieve("id-1", stream=True))
        assert (llm.next(stream).type, llm.next(stream)) == (event["type"], None)
    assert outcomes() == (3, 0)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "base64"}])
def test_a_spares_embeddings_have_the_format_that_was_asked_for(llm, provider, options):
    encoded = base64.b64encode(struct.pack("2f", 0.5, 0.25)).decode()
    llm.protect(failover=llm.new_client())
    provider.script = [Step(503), Step(body={"data": [{"embedding": encoded}]})]

    reply = llm.run(llm.client.embeddings.create(model="model", input="Hi", **options))

    assert reply.data[0].embedding == (encoded if options else [0.5, 0.25])


def test_a_spares_reply_is_parsed(llm, provider):
    class Answer(pydantic.BaseModel):
        count: int

    message = {"type": "message", "content": [{"type": "output_text", "text": '{"count": 3}'}]}
    llm.protect(failover=llm.new_client())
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
