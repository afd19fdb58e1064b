"""grpc and grpc.aio channels against a real server on loopback."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import seawall
from tests.support.grpc_service import KINDS, GrpcClient, service

SYNC = pytest.mark.parametrize("connect", ["grpc"], indirect=True)
ASYNC = pytest.mark.parametrize("connect", ["grpc.aio"], indirect=True)


class Server:
    """Each call takes the next list of `script`: replies, "hang", or the name of a status code."""

    def __init__(self):
        self.script, self.timeouts, self.release = [], [], threading.Event()
        self.trailers, self.tenants = [("served-by", "test")], []
        handler = service(
            unary_unary=self._reply,
            unary_stream=self._replies,
            stream_unary=self._reply,
            stream_stream=self._replies,
        )
        self.server = grpc.server(ThreadPoolExecutor(8), [handler])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()

    def _reply(self, request, context):
        return b"".join(self._replies(request, context))

    def _replies(self, request, context):
        release, steps = self.release, self.script.pop(0) if self.script else None
        self.timeouts.append(context.time_remaining())
        self.tenants.append(dict(context.invocation_metadata()).get("tenant"))
        context.set_trailing_metadata(self.trailers)
        request = request if isinstance(request, bytes) else b"".join(request)
        for step in steps or [request, b"!"]:
            if step == "hang":
                release.wait(60)
            elif isinstance(step, str):
                context.abort(grpc.StatusCode[step], "No")
            else:
                yield step


@pytest.fixture
def server():
    yield (server := Server())
    server.release.set()
    server.server.stop(None)


@pytest.fixture(params=["grpc", "grpc.aio"])
def connect(request, server):
    clients = []

    def connect(*policies, fallback=None):
        def protect(channel):
            return seawall.clients.protect(channel, seawall.Pipeline(*policies, fallback=fallback))

        clients.append(GrpcClient(server.port, request.param == "grpc.aio", protect))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


def eventually(client, condition):
    """gRPC runs the callbacks of a call after it has woken the caller."""
    give_up_at = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up_at
        client.run(asyncio.sleep(0.001))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_call_is_guarded(connect, server, breaker, bulkhead, outcomes, is_held, kind):
    client = connect(breaker, bulkhead, seawall.TimeLimiter("grpc", timeout_duration=50))
    assert client.call(kind, b"hello") == b"hello!"
    eventually(client, lambda: outcomes() == (1, 0))
    assert 10 < server.timeouts[0] < 51

    server.script = [["UNAVAILABLE"]]
    with pytest.raises(grpc.RpcError) as raised:
        client.call(kind)
    assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
    eventually(client, lambda: outcomes() == (1, 1))
    assert not is_held()

    breaker.transition_to("open")
    with pytest.raises(seawall.CallNotPermitted):
        client.call(kind)
    assert len(server.timeouts) == 2


@pytest.mark.parametrize(
    ("code", "attempts"),
    [
        ("UNAVAILABLE", 3),
        ("RESOURCE_EXHAUSTED", 3),
        ("NOT_FOUND", 1),
        ("INTERNAL", 1),
        ("DEADLINE_EXCEEDED", 1),
    ],
)
def test_which_codes_are_retried(connect, server, retry, code, attempts):
    server.script = [[code]] * 9
    with pytest.raises(grpc.RpcError) as raised:
        connect(retry).call("unary_unary")

    assert (raised.value.code().name, len(server.timeouts)) == (code, attempts)


def test_a_retry_can_allow_more(connect, server):
    retry = seawall.Retry(
        "grpc", wait_duration=0, idempotent=True, retry_exceptions=[grpc.RpcError]
    )
    server.script = [["INTERNAL"], ["DEADLINE_EXCEEDED"]]

    assert connect(retry).call("unary_unary") == b"!"


def test_a_hedge_answers_for_a_slow_attempt(connect, server):
    server.script = [["hang"]]

    assert connect(seawall.Hedge("grpc", delay="20ms")).call("unary_unary", b"a") == b"a!"


@SYNC
def test_a_read_that_another_thread_cancels_is_no_failure(
    connect, server, retry, breaker, outcomes
):
    server.script = [["hang"]]
    stream = connect(retry, breaker).start("unary_stream")
    threading.Timer(0.05, stream.cancel).start()

    with pytest.raises(grpc.RpcError) as raised:
        next(stream)
    assert (raised.value.code().name, outcomes()[1]) == ("CANCELLED", 0)


def test_the_servers_pushback_is_obeyed(connect, server):
    server.script, server.trailers = [["UNAVAILABLE"]], [("grpc-retry-pushback-ms", "-1")]
    with pytest.raises(grpc.RpcError):
        connect(seawall.Retry("grpc", wait_duration=0)).call("unary_unary")

    assert len(server.timeouts) == 1


@pytest.mark.parametrize("kind", ["stream_unary", "stream_stream"])
def test_a_stream_of_requests_is_sent_once(connect, server, retry, kind):
    server.script = [["UNAVAILABLE"]]
    with pytest.raises(grpc.RpcError):
        connect(retry).call(kind)

    assert len(server.timeouts) == 1


def test_a_stream_is_retried_only_before_its_first_reply(connect, server, retry):
    client = connect(retry)
    server.script = [["UNAVAILABLE"]]
    stream = client.start("unary_stream", b"a")
    assert [client.next(stream) for _ in range(3)] == [b"a", b"!", None]
    assert client.run(stream.code()) is grpc.StatusCode.OK

    server.script = [[b"a", "UNAVAILABLE"]]
    with pytest.raises(grpc.RpcError):
        client.call("unary_stream")
    assert len(server.timeouts) == 3


def test_cancelling_a_stream_releases_its_permits(
    connect, server, retry, breaker, bulkhead, is_held, outcomes
):
    client = connect(retry, breaker, bulkhead)
    server.script = [["UNAVAILABLE"], [b"a", "hang"]]
    stream = client.start("unary_stream")
    assert client.next(stream) == b"a"
    assert is_held()

    async def cancel():
        return stream.cancel()

    assert client.run(cancel()) if client.is_async else stream.cancel()
    eventually(client, lambda: not is_held())
    with pytest.raises(asyncio.CancelledError if client.is_async else grpc.RpcError):
        client.next(stream)
    assert (len(server.timeouts), outcomes()) == (2, (1, 1))


def test_the_deadline_raises_seawalls_error_and_the_callers_timeout_raises_grpcs(connect, server):
    server.script = [["hang"]] * 9
    with pytest.raises(seawall.TimeLimitExceeded):
        connect(seawall.TimeLimiter("g", timeout_duration="50ms", inline=True)).call("unary_unary")

    retry = seawall.Retry("grpc", wait_duration=0, idempotent=True)
    with pytest.raises(grpc.RpcError) as raised:
        connect(retry).call("unary_unary", timeout=0.05)
    assert raised.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert retry.metrics.failed_calls_with_retry == 0


@SYNC
def test_a_time_limit_needs_no_thread_because_grpc_keeps_it(connect, server):
    def serialize(request):
        threads.append(threading.current_thread())
        return request

    server.script, threads = [["hang"]] * 3, []
    pipeline = seawall.standard("grpc", attempt_timeout="200ms")
    method = connect(pipeline).channel.unary_unary("/test.Service/unary_unary", serialize)
    with pytest.raises(seawall.TimeLimitExceeded):
        method(b"")

    assert threads == [threading.current_thread()]
    assert pipeline.policies[-1].metrics.timed_out_calls == 1


def test_a_time_limit_covers_a_users_interceptor(server, clock):
    class Stuck(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            clock.advance("1m")
            server.release.wait(60)
            raise TimeoutError

    def protect(channel):
        limiter = seawall.TimeLimiter("grpc", timeout_duration="1m", clock=clock)
        return seawall.clients.protect(grpc.intercept_channel(channel, Stuck()), limiter)

    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        (client := GrpcClient(server.port, wrap=protect)).call("unary_unary")
    assert not raised.value.abandoned.done()
    client.close()


def test_metadata_from_an_iterator_is_sent_with_every_attempt(connect, server, retry):
    server.script = [["UNAVAILABLE"]]
    connect(retry).call("unary_unary", metadata=iter({"tenant": "t"}.items()))

    assert server.tenants == ["t", "t"]


def test_policies_and_fallbacks_receive_the_request(connect, server):
    def fallback(error, request):
        return f"{request.operation} {request.params} {request.headers['tenant']}"

    server.script = [["UNAVAILABLE"]]
    reply = connect(fallback=fallback).call("unary_unary", b"a", metadata=[("tenant", "t")])

    assert reply == "/test.Service/unary_unary b'a' t"


@SYNC
def test_with_call_and_future(connect, server, retry, bulkhead, is_held):
    client = connect(retry, bulkhead)
    method = client.channel.unary_unary("/test.Service/unary_unary")
    server.script = [["UNAVAILABLE"]]
    reply, call = method.with_call(request=b"a", timeout=60)
    assert (reply, call.trailing_metadata()[0].value) == (b"a!", "test")

    server.script = [["hang", b"late"]]
    future = method.future(b"", 60)
    assert is_held()
    server.release.set()
    assert future.result() == b"late"
    eventually(client, lambda: not is_held())
    grpc.channel_ready_future(client.channel).result(30)


@SYNC
def test_a_request_that_cannot_be_serialized_is_not_recorded(connect, retry, breaker, outcomes):
    channel = connect(retry, breaker).channel
    with pytest.raises(grpc.RpcError):
        channel.unary_unary("/test.Service/unary_unary", request_serializer=bytes)("text")

    assert outcomes() == (0, 0)


@ASYNC
def test_an_async_call_keeps_grpcs_interface(connect, server, retry, bulkhead, is_held):
    client = connect(retry, bulkhead)
    server.script = [["UNAVAILABLE"]]
    call = client.start("unary_unary", b"a")
    assert client.run(call) == b"a!"
    assert client.run(call.trailing_metadata())["served-by"] == "test"

    upload = client.start("stream_unary", None)
    client.run(upload.write(b"b"))
    assert is_held()
    client.run(upload.done_writing())
    assert client.run(upload) == b"b!"
    eventually(client, lambda: not is_held())

    chat = client.start("stream_stream", None)
    client.run(chat.write(b"c"))
    client.run(chat.done_writing())
    assert [client.next(chat) for _ in range(3)] == [b"c", b"!", None]
    assert not is_held()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@ASYNC
def test_an_async_call_is_sent_although_nobody_awaits_it(connect, server, retry):
    async def scenario():
        server.script, ended = [["NOT_FOUND"]], []
        (call := client.start("unary_unary")).add_done_callback(ended.append)
        await until(lambda: ended == [call])
        assert (await call.code(), await call.details()) == (grpc.StatusCode.NOT_FOUND, "No")
        with pytest.raises(grpc.aio.AioRpcError):
            await call

        calls = [client.start("unary_unary", each) for each in (b"a", b"b")]
        assert await asyncio.gather(*calls) == [b"a!", b"b!"] == [await each for each in calls]

    (client := connect(retry)).run(scenario())


@ASYNC
@pytest.mark.parametrize("is_awaited_at_once", [True, False])
@pytest.mark.parametrize("target", ["call", "task", "channel"])
def test_cancelling_an_async_call(connect, server, bulkhead, is_held, is_awaited_at_once, target):
    calls = []

    async def caller():
        calls.append(client.start("unary_unary"))
        if not is_awaited_at_once:
            await until(lambda: server.timeouts)
        calls.append(asyncio.current_task())
        with pytest.raises(asyncio.CancelledError):
            await calls[0]
        return asyncio.current_task().cancelling()

    async def scenario():
        server.script, task = [["hang"]], asyncio.create_task(caller())
        await until(lambda: server.timeouts and calls[1:])
        if target == "channel":
            await client.channel.close()
        else:
            assert (task if target == "task" else calls[0]).cancel()
        assert await task == (target == "task")
        assert await calls[0].code() is grpc.StatusCode.CANCELLED
        assert (calls[0].cancelled(), calls[0].cancel(), is_held()) == (True, False, False)

    (client := connect(seawall.TimeLimiter("grpc", timeout_duration=50), bulkhead)).run(scenario())


@ASYNC
def test_closing_with_grace_lets_calls_finish_their_retries(connect, server, retry):
    async def scenario():
        server.script = [["UNAVAILABLE"]]
        call, cancelled = (client.start("unary_unary", b"a") for _ in range(2))
        cancelled.cancel()
        await client.channel.close(30)
        assert (await call, len(server.timeouts)) == (b"a!", 2)

    (client := connect(retry)).run(scenario())


@ASYNC
def test_an_async_call_has_the_deadline_of_the_code_that_made_it(connect, server, retry):
    async def scenario():
        call = client.start("unary_unary")
        async with seawall.TimeLimiter("later", timeout_duration=50).guard():
            await call
            await client.start("unary_unary")
        assert [each is not None and each < 51 for each in server.timeouts] == [False, True]

    (client := connect(retry)).run(scenario())


@ASYNC
def test_a_function_that_returns_an_async_call_keeps_its_permit(connect, retry, bulkhead, is_held):
    async def scenario():
        call = bulkhead.call(client.start, "unary_unary")
        assert is_held()
        assert await call == b"!"
        await until(lambda: not is_held())

    (client := connect(retry)).run(scenario())
