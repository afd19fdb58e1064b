"""The interceptors in real gRPC servers on loopback."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

import seawall
from seawall.web import Limit
from seawall.web.grpc import AsyncGrpcInterceptor, GrpcInterceptor
from tests.support.grpc_service import KINDS, GrpcClient, service
from tests.support.servers import until


class Service:
    """A request is a list of words: "wait", "raise", "reject", "remaining", a code, or a reply."""

    def __init__(self):
        self.entered, self.proceed, self.left = (threading.Event() for _ in range(3))

    def step(self, word, context):
        if word == "raise":
            raise KeyError(word)
        if word == "reject":
            raise seawall.CallNotPermitted("breaker 'secret' is open", retry_after=1.5)
        if word.startswith("set:"):
            return context.set_code(grpc.StatusCode[word[4:]])
        return str(seawall.remaining() if word == "remaining" else word).encode()

    def replies(self, request, context):
        try:
            for word in (
                (request if type(request) is bytes else b" ".join(request)).decode().split()
            ):
                if word == "wait":
                    self.entered.set()
                    self.proceed.wait(60)
                elif word.isupper():
                    context.abort(grpc.StatusCode[word], "No")
                    return
                elif reply := self.step(word, context):
                    yield reply
        finally:
            self.left.set()

    def reply(self, request, context):
        return b"".join(self.replies(request, context))

    async def replies_async(self, request, context):
        if type(request) is not bytes:
            request = b" ".join([each async for each in request])
        try:
            for word in request.decode().split():
                if word == "wait":
                    self.entered.set()
                    while not self.proceed.is_set():
                        await asyncio.sleep(0.002)
                elif word.isupper():
                    await context.abort(grpc.StatusCode[word], "No")
                elif reply := self.step(word, context):
                    yield reply
        finally:
            self.left.set()

    async def reply_async(self, request, context):
        return b"".join([each async for each in self.replies_async(request, context)])

    async def write_replies(self, request, context):
        async for reply in self.replies_async(await context.read(), context):
            await context.write(reply)

    def handler(self, is_async):
        reply = self.reply_async if is_async else self.reply
        return service(
            unary_unary=reply,
            stream_unary=reply,
            unary_stream=self.replies_async if is_async else self.replies,
            stream_stream=self.write_replies if is_async else self.replies,
        )


@pytest.fixture
def app():
    return Service()


@pytest.fixture(params=["blocking", "asyncio", "asyncio with plain handlers"])
def serve(request, app):
    """Starts a server with these arguments for its interceptor, and returns a client."""

    def blocking(limits, options):
        interceptors = [GrpcInterceptor(*limits, **options)]
        server = grpc.server(ThreadPoolExecutor(4), [app.handler(False)], interceptors)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        return port

    async def on_a_loop(limits, options, loop):
        handlers = [app.handler(request.param == "asyncio")]
        interceptors = [AsyncGrpcInterceptor(*limits, **options)]
        server = grpc.aio.server(ThreadPoolExecutor(4), handlers, interceptors)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(server.stop(None), loop).result())
        return port

    def serve(*limits, **options):
        if request.param == "blocking":
            port = blocking(limits, options)
        else:
            loop = request.getfixturevalue("loop")
            port = asyncio.run_coroutine_threadsafe(on_a_loop(limits, options, loop), loop).result()
        stack.callback(app.proceed.set)
        stack.callback((client := GrpcClient(port)).close)
        return client

    with ExitStack() as stack:
        yield serve


@pytest.fixture(scope="module")
def loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)


def failure(client, *args, **options):
    with pytest.raises(grpc.RpcError) as raised:
        client.call(*args, **options)
    return raised.value


def limiter(clock, limit=1):
    return seawall.RateLimiter("g", limit_for_period=limit, limit_refresh_period="2s", clock=clock)


def counts(breaker):
    return breaker.metrics.successful_calls, breaker.metrics.failed_calls


def is_free(bulkhead):
    return bulkhead.metrics.available_concurrent_calls == 1


@pytest.mark.parametrize("timed", [False, True])
def test_every_kind_of_call_is_served_and_limited(serve, clock, timed):
    time_limit = [seawall.TimeLimiter("g", timeout_duration=60)] * timed
    client = serve(limiter(clock, len(KINDS)), *time_limit)

    assert [client.call(kind, b"a b") for kind in KINDS] == [b"ab"] * len(KINDS)
    for kind in KINDS:
        error = failure(client, kind, b"a")
        assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert dict(error.trailing_metadata())["grpc-retry-pushback-ms"] == "2000"


def test_limits_apply_by_method_and_key(serve, clock):
    by_tenant = Limit(limiter(clock), path="/test.Service/*", key=lambda it: it.header("Tenant"))
    client = serve(by_tenant, exempt="/test.Service/unary_stream")

    for tenant in "ab":
        client.call("unary_unary", metadata=[("tenant", tenant)])
    client.call("unary_stream", metadata=[("tenant", "a")])
    error = failure(client, "unary_unary", metadata=[("tenant", "a")])
    assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    with pytest.raises(grpc.RpcError) as raised:
        client.channel.unary_unary("/test.Service/unknown")(b"")
    assert raised.value.code() is grpc.StatusCode.UNIMPLEMENTED


def test_the_client_is_found_behind_a_proxy(serve):
    seen = []
    client = serve(priority=lambda it: seen.append(it.client), trusted_proxies="127.0.0.1")
    client.call("unary_unary")
    client.call("unary_unary", metadata=[("x-forwarded-for", "192.0.2.7")])

    assert seen == ["127.0.0.1", "192.0.2.7"]


def test_a_stream_holds_its_permits_until_it_ends(serve, app):
    client = serve(bulkhead := seawall.Bulkhead("g", max_concurrent_calls=1))
    stream = client.start("unary_stream", b"a wait b")
    assert next(stream) == b"a"

    assert failure(client, "unary_unary").code() is grpc.StatusCode.UNAVAILABLE
    app.proceed.set()
    assert list(stream) == [b"b"]
    assert is_free(bulkhead)


def test_only_the_services_own_faults_are_failures(serve):
    client = serve(breaker := seawall.CircuitBreaker("g"))
    expected = [0, 0]
    for request, code, is_failure in [
        (b"NOT_FOUND", "NOT_FOUND", False),
        (b"set:INVALID_ARGUMENT", "INVALID_ARGUMENT", False),
        (b"INTERNAL", "INTERNAL", True),
        (b"set:UNAVAILABLE", "UNAVAILABLE", True),
        (b"raise", "UNKNOWN", True),
    ]:
        for kind in ("unary_unary", "unary_stream"):
            assert failure(client, kind, request).code().name == code
            expected[is_failure] += 1
            until(lambda: counts(breaker) == tuple(expected), pause=0.002)


def test_a_handlers_rejection_is_unavailable_and_names_no_policy(serve):
    error = failure(serve(), "unary_unary", b"reject")

    assert error.code() is grpc.StatusCode.UNAVAILABLE
    assert dict(error.trailing_metadata())["grpc-retry-pushback-ms"] == "1500"
    assert "secret" not in error.details()


@pytest.mark.parametrize("kind", ["unary_unary", "stream_stream"])
def test_a_call_that_times_out_keeps_its_permit_while_it_runs(serve, app, kind):
    breaker, bulkhead = seawall.CircuitBreaker("g"), seawall.Bulkhead("g", max_concurrent_calls=1)
    limit = seawall.TimeLimiter("g", timeout_duration="50ms", cancel_running_future=False)
    client = serve(breaker, bulkhead, limit)

    assert failure(client, kind, b"wait a").code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert (counts(breaker), is_free(bulkhead)) == ((0, 1), False)
    app.proceed.set()
    until(lambda: is_free(bulkhead), pause=0.002)


@pytest.mark.parametrize("serve", ["asyncio"], indirect=True)
def test_a_coroutine_that_times_out_is_cancelled(serve, app):
    failure(serve(seawall.TimeLimiter("g", timeout_duration="50ms")), "unary_unary", b"wait")

    assert app.left.wait(30)


def test_the_time_limit_ends_at_the_first_reply(serve, app, clock):
    client = serve(seawall.TimeLimiter("g", timeout_duration=10, clock=clock))
    stream = client.start("unary_stream", b"remaining wait remaining")
    assert float(next(stream)) == 10

    clock.advance(60)
    app.proceed.set()
    assert list(stream) == [b"None"]


def test_the_callers_deadline_is_the_handlers(serve):
    client = serve()

    assert 10 < float(client.call("unary_unary", b"remaining", timeout=50)) < 51
    assert client.call("unary_unary", b"remaining") == b"None"


@pytest.mark.parametrize("serve", ["blocking", "asyncio"], indirect=True)
def test_a_caller_that_leaves_causes_no_failure(serve, app):
    breaker, bulkhead = seawall.CircuitBreaker("g"), seawall.Bulkhead("g", max_concurrent_calls=1)
    client = serve(breaker, bulkhead)

    def requests():
        yield b"a"
        app.proceed.wait(60)

    call = client.channel.stream_unary("/test.Service/stream_unary").future(requests())
    until(lambda: not is_free(bulkhead), pause=0.002)
    call.cancel()

    until(lambda: is_free(bulkhead), pause=0.002)
    assert counts(breaker)[1] == 0
