"""The streams, stream managers and calls in progress of real SDKs, against servers on loopback."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import httpx
import httpx2
import openai
import pytest

import seawall
from tests.support.calls import eventually
from tests.support.clients import httpx_options
from tests.support.faulty_server import FaultyServer

REQUEST = {"model": "model", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}
MESSAGE = {"id": "m", "role": "assistant", "content": [], "usage": {"output_tokens": 0}}
DELTA = {"index": 0, "delta": {"role": "assistant", "content": "Hi"}}
# Both SDKs can read this as the first item of a stream.
FIRST = {"type": "message_start", "message": MESSAGE, "choices": [DELTA]}
EVENT = f"event: message_start\ndata: {json.dumps(FIRST | {'object': 'chat.completion.chunk'})}\n\n"

_HEAD = "HTTP/1.1 {} Status\r\nConnection: close\r\nContent-Length: {}\r\n\r\n"
WHOLE = _HEAD.format(200, len(EVENT)) + EVENT
CUT_BEFORE_AN_ITEM = _HEAD.format(200, 9999)
CUT_AFTER_AN_ITEM = CUT_BEFORE_AN_ITEM + EVENT
OVERLOADED = _HEAD.format(503, 2) + "{}"
CONNECTION_ERRORS = openai.APIConnectionError, anthropic.APIConnectionError


class ScriptedServer(FaultyServer):
    """Sends these replies in turn, and repeats the last."""

    def __init__(self, *replies):
        super().__init__(200)
        self._replies = replies

    def _fail(self, connection, plain, path):
        self.received += 1
        connection.sendall(self._replies[min(self.received, len(self._replies)) - 1].encode())


class Policies:
    def __init__(self, clock):
        self.breaker, self.bulkhead = seawall.CircuitBreaker("c"), seawall.Bulkhead("b")
        self.gates = seawall.Pipeline(self.breaker, self.bulkhead)
        self.all = seawall.Pipeline(seawall.Retry("r", clock=clock), self.gates)

    def read(self):
        """The successes, the failures and the permits in use."""
        calls, free = self.breaker.metrics, self.bulkhead.metrics.available_concurrent_calls
        return calls.successful_calls, calls.failed_calls, 25 - free


@pytest.fixture
def policies(clock):
    return Policies(clock)


@pytest.fixture(params=[openai, anthropic], ids=lambda sdk: sdk.__name__)
def endpoint(request, mode):
    """Makes the SDK's chat endpoint for a server."""

    def connect(server):
        name = "Async" * mode.is_async + ("OpenAI" if request.param is openai else "Anthropic")
        http = httpx2.AsyncClient if mode.is_async else httpx2.Client
        client = getattr(request.param, name)(
            base_url=server.url,
            api_key="dummy",
            max_retries=0,
            http_client=http(**httpx_options(httpx2, server)),
        )
        return client.chat.completions if request.param is openai else client.messages

    return connect


def use_stream(mode, guard, create, limit=None, on_item=list):
    """Read up to `limit` items of `create(stream=True)`, and return what `on_item` made of them."""
    seen = []

    async def read():
        async with await guard.call_async(create, **REQUEST, stream=True) as stream:
            async for _ in stream:
                seen.append(on_item())
                if len(seen) == limit:
                    break

    if mode.is_async:
        asyncio.run(read())
        return seen
    with guard.call(create, **REQUEST, stream=True) as stream:
        for _ in stream:
            seen.append(on_item())
            if len(seen) == limit:
                break
    return seen


def test_a_stream_is_retried_until_its_first_item(mode, policies, endpoint):
    with ScriptedServer(OVERLOADED, CUT_BEFORE_AN_ITEM, WHOLE) as server:
        seen = use_stream(mode, policies.all, endpoint(server).create, on_item=policies.read)

    assert (seen, policies.read(), server.received) == ([(0, 2, 1)], (1, 2, 0), 3)


def test_opening_and_reading_share_the_attempts(mode, policies, endpoint):
    with (
        ScriptedServer(OVERLOADED, CUT_BEFORE_AN_ITEM) as server,
        pytest.raises(CONNECTION_ERRORS),
    ):
        use_stream(mode, policies.all, endpoint(server).create)

    assert (policies.read(), server.received) == ((0, 3, 0), 3)


def test_a_stream_that_breaks_off_is_a_failure_and_is_not_repeated(mode, policies, endpoint):
    with (
        ScriptedServer(CUT_AFTER_AN_ITEM) as server,
        pytest.raises(CONNECTION_ERRORS),
    ):
        use_stream(mode, policies.all, endpoint(server).create)

    assert (policies.read(), server.received) == ((0, 1, 0), 1)


def test_a_stream_that_its_reader_leaves_is_a_success(mode, policies, endpoint):
    with ScriptedServer(CUT_AFTER_AN_ITEM) as server:
        use_stream(mode, policies.all, endpoint(server).create, limit=1)

    assert policies.read() == (1, 0, 0)


@pytest.mark.parametrize("policy", [seawall.TimeLimiter, seawall.Hedge])
def test_a_time_limiter_or_a_hedge_lets_a_stream_through(mode, policies, endpoint, policy):
    inner = policy("p", **({"timeout_duration": 60} if policy is seawall.TimeLimiter else {}))
    guard = seawall.Pipeline(seawall.Retry("r", wait_duration=0), inner, policies.gates)
    with ScriptedServer(CUT_BEFORE_AN_ITEM, WHOLE) as server:
        seen = use_stream(mode, guard, endpoint(server).create, on_item=policies.read)

    assert (seen, policies.read()) == ([(0, 1, 1)], (1, 1, 0))


def test_a_stream_keeps_its_class_and_its_attributes(mode, policies, endpoint):
    async def main(create):
        call = policies.all.call_async if mode.is_async else policies.all.call
        stream = call(create, **REQUEST, stream=True)
        stream = await stream if mode.is_async else stream
        kinds = openai.Stream, openai.AsyncStream, anthropic.Stream, anthropic.AsyncStream
        assert isinstance(stream, kinds)
        assert stream.response.status_code == 200
        if inspect.isawaitable(closing := stream.close()):
            await closing
        assert stream.response.is_closed

    with ScriptedServer(WHOLE) as server:
        asyncio.run(main(endpoint(server).create))

    assert policies.read() == (1, 0, 0)


@pytest.mark.parametrize("method", ["stream", "with_streaming_response"])
def test_a_stream_manager_is_guarded_from_entry_to_exit(mode, policies, endpoint, method):
    with ScriptedServer(OVERLOADED, OVERLOADED, WHOLE) as server:
        chat = endpoint(server)
        start = chat.stream if method == "stream" else chat.with_streaming_response.create

        assert mode.block(policies.all.call(start, **REQUEST), policies.read) == (0, 2, 1)

    assert (policies.read(), server.received) == ((1, 2, 0), 3)


def test_a_body_that_breaks_off_inside_a_stream_block_of_httpx(policies):
    with (
        ScriptedServer(CUT_AFTER_AN_ITEM) as server,
        httpx.Client(**httpx_options(httpx, server)) as client,
        pytest.raises(httpx.RemoteProtocolError),
        policies.all.call(client.stream, "GET", server.url) as response,
    ):
        response.read()

    assert (policies.read(), server.received) == ((0, 1, 0), 1)


@pytest.fixture(scope="module")
def grpc_target():
    """Each method ends with the status that its request names."""

    def answer(request, context):
        if request != b"OK":
            context.abort(grpc.StatusCode[request.decode()], "no")
        return b"answer"

    def answers(request, context):
        yield b"first"
        yield answer(request, context)

    methods = {
        "One": grpc.unary_unary_rpc_method_handler(answer),
        "Many": grpc.unary_stream_rpc_method_handler(answers),
    }
    handler = grpc.method_handlers_generic_handler("Shop", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"ipv4:127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
    server.stop(None)


statuses = pytest.mark.parametrize(
    ("status", "counts"),
    [(b"OK", (1, 0, 0)), (b"NOT_FOUND", (1, 0, 0)), (b"UNAVAILABLE", (0, 1, 0))],
)


@statuses
@pytest.mark.parametrize("streams", [False, True])
def test_gates_record_the_status_of_a_grpc_call(policies, grpc_target, status, counts, streams):
    with grpc.insecure_channel(*grpc_target) as channel:
        one, many = channel.unary_unary("/Shop/One").future, channel.unary_stream("/Shop/Many")
        call = policies.gates.call(many if streams else one, status)
        try:
            list(call) if streams else call.result()
        except grpc.RpcError as error:
            assert error.code().name == status.decode()

        eventually(lambda: policies.read() == counts)


@statuses
@pytest.mark.parametrize("streams", [False, True])
def test_gates_record_the_status_of_a_grpc_aio_call(policies, grpc_target, status, counts, streams):
    async def main():
        async with grpc.aio.insecure_channel(*grpc_target) as channel:
            one, many = channel.unary_unary("/Shop/One"), channel.unary_stream("/Shop/Many")
            call = policies.gates(many if streams else one)(status)
            try:
                [item async for item in call] if streams else await call
            except grpc.RpcError as error:
                assert error.code().name == status.decode()
            await asyncio.to_thread(eventually, lambda: policies.read() == counts)

    asyncio.run(main())


def test_a_grpc_aio_call_is_retried_by_call_async_and_rejected_by_a_decorator(
    policies, grpc_target
):
    async def main():
        async with grpc.aio.insecure_channel(*grpc_target) as channel:
            method = channel.unary_unary("/Shop/One")
            with pytest.raises(grpc.RpcError):
                await policies.all.call_async(method, b"UNAVAILABLE")
            assert policies.read() == (0, 3, 0)

            with pytest.raises(TypeError, match="with `await` in an `async def`"):
                policies.all(method)(b"OK")
            await asyncio.to_thread(eventually, lambda: policies.read() == (0, 3, 0))

    asyncio.run(main())
