"""The openai and anthropic clients, sync and async, against a stand-in on loopback."""

import asyncio
import gc
import io
import socket
import threading
from contextlib import suppress

import pydantic
import pytest

import seawall
from seawall.clients.sdk.llm_events import is_opening
from tests.support.calls import eventually
from tests.support.llm_drivers import REQUEST
from tests.support.llm_server import Step

TEXT = "one two three"
NOW = {"retry-after-ms": "1"}
OPENAI = pytest.mark.parametrize("llm", ["openai", "openai async"], indirect=True)


def test_the_caller_gets_the_sdks_own_result(llm, provider, retry):
    plain = llm.create(llm.new_client())
    llm.protect(retry)

    assert llm.create() == plain
    assert isinstance(llm.client, type(llm.new_client()))
    assert provider.requests[0] == provider.requests[1]
    assert provider.headers[0].items() == provider.headers[1].items()


@pytest.mark.parametrize(
    "step",
    [Step(status, NOW) for status in (400, 404, 408, 409, 429, 500, 529)]
    + [Step(400, {"x-should-retry": "true", **NOW}), Step(500, {"x-should-retry": "false"})],
    ids=lambda step: f"{step.status} {step.headers.get('x-should-retry', '')}",
)
def test_repeats_what_the_sdk_repeats_and_raises_its_error(llm, provider, step):
    def outcome(client):
        provider.reset()
        provider.script = [step] * 9
        with pytest.raises(llm.sdk.APIStatusError) as raised:
            llm.create(client)
        return type(raised.value), len(provider.requests)

    policies = seawall.standard("llm", retry={"wait_duration": "1ms"})
    protected = seawall.clients.protect(llm.new_client(max_retries=5), policies)

    assert outcome(protected) == outcome(llm.new_client(max_retries=2))


def test_a_lost_connection_is_retried(llm, provider, retry):
    provider.script = [Step(then="cut")]
    llm.protect(retry)

    assert llm.create().id == "id-1"
    assert len(provider.requests) == 2


def test_a_copy_is_protected_and_cannot_switch_the_sdks_retries_on(
    llm, provider, breaker, outcomes
):
    provider.script = [Step(500, NOW)]
    llm.protect(breaker)
    copy = llm.client.with_options(max_retries=4)

    with pytest.raises(llm.sdk.InternalServerError):
        llm.create(copy)
    assert (len(provider.requests), outcomes()) == (1, (0, 1))
    with pytest.raises(seawall.ConfigError, match="protected already"):
        seawall.clients.protect(copy, breaker)


def test_a_rejection_is_not_wrapped(llm, provider, breaker):
    llm.protect(breaker)
    breaker.transition_to("open")

    with pytest.raises(seawall.CallNotPermitted):
        llm.create()
    assert provider.requests == []


def test_the_callers_own_mistake_is_not_retried_or_recorded(llm, retry, breaker, outcomes):
    llm.protect(retry, breaker)

    with pytest.raises(TypeError):
        llm.create(extra_body={"tool": object()})
    assert outcomes() == (0, 0)


@OPENAI
def test_a_reply_that_the_callers_model_rejects_is_not_retried(llm, provider, retry):
    class Answer(pydantic.BaseModel):
        total: int

    llm.protect(retry)

    with pytest.raises(pydantic.ValidationError):
        llm.run(llm.endpoint().parse(**REQUEST, response_format=Answer))
    assert len(provider.requests) == 1


def test_messages_from_a_generator_are_sent_whole_each_time(llm, provider, retry):
    provider.script = [Step(500)]
    llm.protect(retry)

    llm.create(messages=(each for each in REQUEST["messages"]))

    assert [each["messages"] for each in provider.requests] == [REQUEST["messages"]] * 2


@OPENAI
def test_a_file_is_sent_again_only_if_it_can_be_rewound(llm, provider, retry):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    def upload(file):
        provider.reset()
        provider.script = [Step(500)]
        llm.run(llm.client.files.create(file=file, purpose="batch"))

    llm.protect(retry)
    upload(io.BytesIO(b"the whole file"))
    assert [b"the whole file" in each for each in provider.requests] == [True, True]
    with pytest.raises(llm.sdk.InternalServerError):
        upload(Pipe(b"the whole file"))


def test_the_deadline_is_the_sdks_timeout(llm, provider):
    llm.protect(seawall.TimeLimiter("llm", timeout_duration=50))
    llm.create()
    llm.create(timeout=20)

    first, second = (float(each["x-stainless-read-timeout"]) for each in provider.headers)
    assert 20 < first < 50.1
    assert second == 20


def test_a_call_that_hangs_ends_at_the_deadline(llm):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        llm.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        llm.protect(seawall.TimeLimiter("llm", timeout_duration="50ms", inline=True))

        with pytest.raises(seawall.TimeLimitExceeded):
            llm.create()


def test_policies_and_fallbacks_receive_the_request(llm, provider):
    seen = []
    limiter = seawall.RateLimiter("llm", limit_refresh_period="1h")
    llm.protect(
        limiter.keyed_by(lambda request: seen.append(request)),
        fallback=lambda error, request: request.params["model"],
    )
    provider.script = [Step(503)]

    assert llm.create(extra_headers={"X-Tenant": "a"}, extra_body={"tier": 1}) == "model"
    assert seen[0].operation in ("/chat/completions", "/v1/messages")
    assert (seen[0].headers["X-Tenant"], seen[0].params["tier"]) == ("a", 1)
    assert "Hello" not in repr(seen[0])


def test_a_stream_holds_its_permits_until_it_ends(llm, bulkhead, breaker, is_held, outcomes):
    llm.protect(breaker, bulkhead)
    stream = llm.create(stream=True)

    assert isinstance(stream, llm.sdk.AsyncStream if llm.is_async else llm.sdk.Stream)
    assert stream.response.status_code == 200
    assert is_held()
    assert llm.text(stream) == TEXT
    assert (is_held(), outcomes()) == (False, (1, 0))


@pytest.mark.parametrize("read", [0, 1])
def test_closing_a_stream_releases_its_permits(llm, provider, bulkhead, is_held, read):
    provider.script = [Step(events=3, then="hang")]
    llm.protect(bulkhead)
    stream = llm.create(stream=True)
    for _ in range(read):
        llm.next(stream)

    llm.run(stream.close())

    assert not is_held()
    assert stream.response.is_closed


@pytest.mark.parametrize("read", [0, 1])
def test_a_dropped_stream_is_closed_without_the_garbage_collector(
    llm, provider, retry, bulkhead, is_held, read
):
    provider.script = [Step(500), Step(events=3, then="hang")]
    llm.protect(retry, bulkhead)
    streams = [llm.create(stream=True)]
    for _ in range(read):
        llm.next(streams[0])
    body = streams[0].response.read.__self__

    async def drop():
        streams.clear()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    gc.disable()
    try:
        llm.run(drop()) if llm.is_async else streams.clear()
    finally:
        gc.enable()
    assert (is_held(), body.is_closed) == (False, True)


@pytest.mark.parametrize("fault", ["cut", "error"])
def test_a_stream_is_retried_only_before_its_first_item(
    llm, provider, retry, breaker, bulkhead, outcomes, is_held, fault
):
    llm.protect(retry, breaker, bulkhead)
    provider.script = [Step(503), Step(events=0, then=fault)]
    assert llm.text(llm.create(stream=True)) == TEXT
    assert (len(provider.requests), outcomes()) == (3, (1, 2))

    provider.script = [Step(events=3, then=fault)]
    with pytest.raises(llm.sdk.APIError):
        llm.text(llm.create(stream=True))
    assert (len(provider.requests), outcomes(), is_held()) == (4, (1, 3), False)


@pytest.mark.parametrize("llm", ["anthropic", "anthropic async"], indirect=True)
def test_a_stream_is_retried_after_events_that_only_open_it(llm, provider, retry):
    def kinds():
        stream = llm.create(stream=True)
        return [each.type for each in iter(lambda: llm.next(stream), None)]

    llm.protect(retry)
    whole = kinds()
    provider.script = [Step(events=1, then="error"), Step(events=2, then="cut")]
    assert (kinds(), len(provider.requests)) == (whole, 4)

    provider.script = [Step(events=2, then="eof")]
    assert (kinds(), len(provider.requests)) == (whole, 6)


def test_a_stream_that_ends_too_early_has_failed(llm, provider, retry, breaker, outcomes):
    llm.protect(retry, breaker)
    provider.script = [Step(events=0, then="eof")]
    assert (llm.text(llm.create(stream=True)), outcomes()) == (TEXT, (1, 1))

    provider.script = [Step(events=-1, then="eof")]
    with pytest.raises(llm.sdk.APIConnectionError, match="before the reply was complete"):
        llm.text(llm.create(stream=True))
    assert (len(provider.requests), outcomes()) == (3, (1, 2))


@OPENAI
@pytest.mark.parametrize(
    ("reasons", "then", "is_complete"),
    [
        ([None], None, True),
        (["length"], "eof", True),
        (["stop", "stop"], "eof", True),
        (["stop", None], "eof", False),
    ],
)
def test_a_chat_is_complete_with_done_or_with_every_finish_reason(
    llm, provider, breaker, outcomes, reasons, then, is_complete
):
    choices = [
        {"index": index, "delta": {"content": "Hi"}, "finish_reason": reason}
        for index, reason in enumerate(reasons)
    ]
    provider.script = [Step(body=[{"choices": [each]} for each in choices], then=then)]
    llm.protect(breaker)

    with suppress(llm.sdk.APIConnectionError):
        llm.text(llm.create(stream=True))
    assert outcomes() == ((1, 0) if is_complete else (0, 1))


@pytest.mark.parametrize("inline", [False, True])
def test_pings_do_not_extend_the_wait_for_content(llm, provider, breaker, outcomes, clock, inline):
    provider.script = [Step(events=0, then="ping")]
    responses = []

    def use_up_the_time(response):
        responses.append(response)
        clock.advance(60)
        return asyncio.sleep(0) if llm.is_async else None

    llm.protect(breaker, seawall.TimeLimiter("a", timeout_duration=60, inline=inline, clock=clock))
    llm.client._client.event_hooks["response"].append(use_up_the_time)

    with pytest.raises(seawall.TimeLimitExceeded):
        llm.create(stream=True)
    eventually(lambda: responses[0].is_closed)
    assert outcomes() == (0, 1)


def test_a_stream_outlasts_the_time_limit_once_its_content_has_begun(llm, provider, retry, clock):
    provider.script = [Step(events=0, then="eof"), Step(events=0, then="error")]
    llm.protect(retry, seawall.TimeLimiter("a", timeout_duration=60, clock=clock))
    stream = llm.create(stream=True)
    assert len(provider.requests) == 3

    clock.advance(61)
    assert llm.text(stream) == TEXT


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"choices": []}, True),
        ({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, True),
        ({"choices": [{"delta": {"role": "assistant", "content": "Hi"}}]}, False),
        ({"choices": [{"delta": {"reasoning_content": "Hm"}}]}, False),
        ({"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}, False),
        ({"choices": [{"delta": {}, "finish_reason": "stop"}]}, False),
        ({"choices": [{"text": "Hi"}]}, False),
    ],
)
def test_which_chunks_of_a_chat_only_open_it(fields, expected):
    from openai.types.chat import ChatCompletionChunk

    assert is_opening(ChatCompletionChunk.construct(**fields)) is expected


@pytest.mark.parametrize("background", [False, True])
def test_the_id_of_a_background_response_is_not_held_back(background):
    from openai.types.responses import ResponseCreatedEvent

    event = ResponseCreatedEvent.construct(
        type="response.created", response={"background": background}
    )
    assert is_opening(event) is not background


def test_a_key_finds_a_header_in_any_case_and_among_the_clients_own(llm):
    seen = []
    limiter = seawall.RateLimiter("llm", limit_refresh_period="1h")
    llm.protect(limiter.keyed_by(lambda request: seen.append(request.headers)))
    client = llm.client.with_options(default_headers={"X-Tenant": "a", "X-Secret": "s"})
    llm.create(client)
    llm.create(client, extra_headers={"X-TENANT": "b"})

    assert [(each.get("x-tenant"), each["X-Tenant"]) for each in seen] == [("a", "a"), ("b", "b")]
    assert ("x-tenant" in seen[0], "other" in seen[0], seen[0].get("other")) == (True, False, None)
    assert "X-Secret" not in {**seen[1]}


def test_the_sdks_stream_helper_closes_the_attempt_that_was_retried(
    llm, provider, retry, bulkhead, is_held
):
    provider.script = [Step(events=0, then="cut"), Step(events=3, then="hang")]
    llm.protect(retry, bulkhead)
    manager = llm.endpoint().stream(**REQUEST)
    stream = llm.enter(manager)
    assert llm.next(stream) is not None
    assert is_held()

    llm.exit(manager)

    assert not is_held()
    assert stream._raw_stream.response.is_closed


@pytest.mark.parametrize("llm", ["openai", "anthropic"], indirect=True)
def test_closing_from_another_thread_is_no_failure(llm, provider, retry, breaker, outcomes):
    provider.script = [Step(events=0, then="hang")]
    llm.protect(retry, breaker)
    stream = llm.create(stream=True)

    def read():
        with suppress(llm.sdk.APIConnectionError):
            list(stream)

    reader = threading.Thread(target=read)
    reader.start()
    reader.join(0.05)
    stream.close()
    provider.release.set()
    reader.join()

    assert (len(provider.requests), outcomes()[1]) == (1, 0)


def test_policies_around_the_caller_see_a_stream(llm, bulkhead, is_held, retry):
    llm.protect(retry)
    call = bulkhead.call_async if llm.is_async else bulkhead.call
    stream = llm.run(call(llm.endpoint().create, **REQUEST, stream=True))

    assert is_held()
    assert llm.text(stream) == TEXT
    assert not is_held()


@pytest.mark.parametrize(
    ("step", "expected"), [(Step(), (1, 0)), (Step(200, {}, 1, "cut"), (0, 1))]
)
def test_a_raw_response_holds_its_permits_while_it_is_read(
    llm, provider, breaker, bulkhead, is_held, outcomes, step, expected
):
    provider.script = [step]
    llm.protect(breaker, bulkhead)
    manager = llm.endpoint().with_streaming_response.create(**REQUEST, stream=True)
    stream = llm.run(llm.enter(manager).parse())
    assert is_held()

    try:
        assert llm.text(stream) == TEXT
    except llm.sdk.APIConnectionError:
        assert step.then == "cut"
    llm.exit(manager)

    assert (is_held(), outcomes()) == (False, expected)


@pytest.mark.parametrize("step", [Step(503), Step(events=0, then="error")], ids=["open", "read"])
def test_a_fallback_fails_over_to_another_client(llm, provider, bulkhead, is_held, step):
    second = seawall.clients.protect(llm.new_client(), bulkhead)
    llm.protect(fallback=lambda error, request: llm.endpoint(second).create(**request.params))
    provider.script = [step]

    assert llm.text(llm.create(stream=True)) == TEXT
    assert not is_held()


def test_closing_a_stream_closes_the_fallbacks(llm, provider, bulkhead, is_held):
    second = seawall.clients.protect(llm.new_client(), bulkhead)
    llm.protect(fallback=lambda error, request: llm.endpoint(second).create(**request.params))
    provider.script = [Step(events=0, then="cut"), Step(events=3, then="hang")]
    stream = llm.create(stream=True)
    llm.next(stream)
    assert is_held()

    llm.run(stream.close())
    assert not is_held()


@OPENAI
def test_an_error_shows_that_nothing_was_sent(llm, retry):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        llm.url = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        llm.protect(retry)
        with pytest.raises(llm.sdk.APIConnectionError) as raised:
            llm.create()

    assert retry.metrics.failed_calls_with_retry == 1
    assert not seawall.core.classify.may_have_taken_effect(raised.value)


@OPENAI
@pytest.mark.parametrize(
    "options",
    [{"hosts": {"example.com": "name"}}, {"tokens": 1000}],
    ids=["hosts", "tokens"],
)
def test_arguments_that_do_not_fit_are_refused(llm, retry, options):
    with pytest.raises(seawall.ConfigError, match=next(iter(options))):
        seawall.clients.protect(llm.new_client(), retry, **options)
