"""A function that returns a generator, a context manager or a future is guarded to its end."""

import asyncio
import contextlib
import functools
import gc
import io
import sqlite3
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

import seawall
from seawall.core.atomics import HAS_GIL
from tests.support.calls import Script, eventually, settle


class Gates:
    """A breaker around a bulkhead of one."""

    def __init__(self):
        self.breaker = seawall.CircuitBreaker("c")
        self.bulkhead = seawall.Bulkhead("b", max_concurrent_calls=1)
        self.both = seawall.Pipeline(self.breaker, self.bulkhead)

    def read(self):
        """The successes, the failures and the permits in use."""
        calls, free = self.breaker.metrics, self.bulkhead.metrics.available_concurrent_calls
        return calls.successful_calls, calls.failed_calls, 1 - free


@pytest.fixture
def gates():
    return Gates()


@pytest.fixture
def retry(clock):
    return seawall.Retry("r", clock=clock)


@pytest.fixture(params=["decorated", "called", "stacked"])
def guarded(request, gates):
    """Each way to put the gates around a function."""
    return {
        "decorated": gates.both,
        "called": lambda fn: functools.partial(gates.both.call, fn),
        "stacked": lambda fn: gates.breaker(gates.bulkhead(fn)),
    }[request.param]


def behind_a_decorator(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def generator_of(script):
    def rows():
        while (row := script()) is not None:
            yield row

    return behind_a_decorator(rows)


def async_generator_of(script):
    async def rows():
        while (row := script()) is not None:
            yield row

    return behind_a_decorator(rows)


def read_all(mode, guard, script):
    async def read():
        return [row async for row in guard(async_generator_of(script))()]

    return asyncio.run(read()) if mode.is_async else list(guard(generator_of(script))())


def test_a_generator_holds_its_permit_until_it_ends(gates, guarded):
    rows = guarded(generator_of(Script(1, 2, None)))()

    assert (next(rows), gates.read()) == (1, (0, 0, 1))
    assert (list(rows), gates.read()) == ([2], (1, 0, 0))


def test_a_generators_error_is_one_failure(mode, gates, guarded):
    with pytest.raises(ConnectionError):
        read_all(mode, guarded, Script(1, ConnectionError()))

    assert gates.read() == (0, 1, 0)


def test_a_generator_is_retried_through_the_gates_until_its_first_item(mode, gates, retry):
    script = Script(ConnectionError(), ConnectionError(), 1, None)

    assert read_all(mode, seawall.Pipeline(retry, gates.both), script) == [1]
    assert gates.read() == (1, 2, 0)
    assert (retry.metrics.successful_calls_with_retry, script.calls) == (1, 4)
    assert retry.metrics.successful_calls_without_retry == 0


def test_a_generator_is_not_retried_after_its_first_item(mode, retry):
    script = Script(1, ConnectionError(), None)

    with pytest.raises(ConnectionError):
        read_all(mode, retry, script)

    assert script.calls == 2


def test_a_fallback_replaces_a_generator(mode, gates):
    guard = seawall.Pipeline(gates.both, fallback=lambda error: ["stale"])

    assert read_all(mode, guard, Script(ConnectionError())) == ["stale"]
    assert gates.read() == (0, 1, 0)


@pytest.mark.skipif(not HAS_GIL, reason="without a GIL, objects may be freed later")
@pytest.mark.parametrize(
    "fn",
    [
        generator_of(Script(1)),
        async_generator_of(Script(1)),
        behind_a_decorator(contextlib.contextmanager(lambda: (yield))),
    ],
)
def test_a_result_that_is_never_used_frees_its_permit_at_once(gates, retry, fn):
    gc.disable()
    try:
        for guard in (gates.both, seawall.Pipeline(retry, gates.both, fallback=Script(()))):
            for _ in range(3):
                guard(fn)()
                assert gates.read() == (0, 0, 0)
    finally:
        gc.enable()


def test_a_coroutine_that_returns_an_async_generator(gates, retry):
    script = Script(ConnectionError(), 1, None)

    @seawall.Pipeline(retry, gates.both)
    async def subscribe():
        return async_generator_of(script)()

    async def main():
        return [row async for row in await subscribe()]

    assert asyncio.run(main()) == [1]
    assert gates.read() == (1, 1, 0)


def test_a_generator_that_has_been_started_is_left_as_it_is(gates):
    def accumulator():
        yield (yield)

    next(started := accumulator())

    assert gates.both.call(lambda: started).send(5) == 5


@pytest.fixture(params=["as it is", "behind a decorator", "as a class"])
def manager_of(request, mode):
    """Makes a function that returns a context manager, which calls `script` when entered."""

    def make(script):
        class Connection:
            def __enter__(self):
                return script()

            def __exit__(self, *exc_info):
                pass

        class AsyncConnection:
            async def __aenter__(self):
                return script()

            async def __aexit__(self, *exc_info):
                pass

        @contextlib.contextmanager
        def connect():
            yield script()

        @contextlib.asynccontextmanager
        async def connect_async():
            yield script()

        if request.param == "as a class":
            return lambda: AsyncConnection() if mode.is_async else Connection()
        fn = connect_async if mode.is_async else connect
        return fn if request.param == "as it is" else behind_a_decorator(fn)

    return make


def test_a_context_manager_is_guarded_until_its_block_ends(mode, gates, guarded, manager_of):
    connect = guarded(manager_of(Script("connection")))

    assert mode.block(connect(), gates.read) == (0, 0, 1)
    with pytest.raises(ConnectionError):
        mode.block(connect(), Script(ConnectionError()))

    assert gates.read() == (1, 1, 0)


def test_entering_is_retried_and_the_block_is_not(mode, retry, manager_of):
    entering, body = Script(ConnectionError(), "connection"), Script(ConnectionResetError())

    with pytest.raises(ConnectionResetError):
        mode.block(retry(manager_of(entering))(), body)

    assert (entering.calls, body.calls) == (2, 1)


def test_a_context_manager_sees_the_blocks_error_and_may_swallow_it(gates, guarded):
    seen = []

    @contextlib.contextmanager
    def transaction():
        try:
            yield "cursor"
        except KeyError as error:
            seen.append(error)

    with guarded(transaction)() as cursor:
        raise KeyError(cursor)

    assert ([error.args for error in seen], gates.read()) == ([("cursor",)], (1, 0, 0))


@pytest.mark.parametrize("wrap", [lambda fn: fn, behind_a_decorator])
def test_a_time_limiter_limits_entering_and_never_cancels_the_exit(clock, wrap):
    limiter, log = seawall.TimeLimiter("t", clock=clock, timeout_duration=1), []

    @limiter
    @wrap
    @contextlib.asynccontextmanager
    async def transaction(seconds):
        clock.advance(seconds)
        await settle()
        yield
        await settle()
        log.append("commit")

    async def main():
        async with transaction(0):
            clock.advance(5)
        with pytest.raises(seawall.TimeLimitExceeded):
            async with transaction(5):
                log.append("entered late")

    asyncio.run(main())

    assert log == ["commit"]


@pytest.mark.parametrize(("outcome", "after"), [("paid", (1, 0, 0)), (OSError(), (0, 1, 0))])
def test_a_future_holds_its_permit_until_it_is_done(gates, guarded, outcome, after):
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = guarded(lambda: pool.submit(lambda: release.wait(30) and Script(outcome)()))()
        assert gates.read() == (0, 0, 1)
        release.set()

        assert (future.exception() or future.result()) is outcome
        assert gates.read() == after


def test_a_cancelled_future_counts_as_nothing(gates):
    source = Future()
    future = gates.both.call(lambda: source)

    assert future.cancel()
    assert (source.cancelled(), future.cancelled(), gates.read()) == (True, True, (0, 0, 0))


def test_an_asyncio_future_is_guarded_too(gates, guarded):
    async def main():
        source = asyncio.get_running_loop().create_future()
        future = guarded(lambda: source)()
        assert gates.read() == (0, 0, 1)
        source.set_exception(OSError())
        with pytest.raises(OSError):
            await future
        await settle()

    asyncio.run(main())

    assert gates.read() == (0, 1, 0)


@pytest.mark.parametrize(
    "policy",
    [seawall.Retry, seawall.TimeLimiter, seawall.Hedge, lambda _: seawall.Fallback(Script(None))],
)
def test_a_policy_that_cannot_guard_a_future_says_how_and_runs_it_once(gates, policy):
    submit = Script(source := Future())
    guard = seawall.Pipeline(policy("p"), gates.both)

    with pytest.raises(TypeError, match=r"Wait for it inside the function, with `.result\(\)`"):
        seawall.Retry("outer").call(guard.call, submit)

    assert (submit.calls, gates.read()) == (1, (0, 0, 1))
    source.set_result(None)
    assert gates.read() == (1, 0, 0)


def test_an_awaitable_that_a_plain_function_returns_is_rejected(gates):
    class Query:
        def __await__(self):
            yield

    with pytest.raises(TypeError, match="Declare it with `async def`"):
        gates.both.call(lambda: Query())

    assert gates.read() == (0, 0, 0)


@pytest.mark.parametrize("policy", [seawall.TimeLimiter, seawall.Hedge])
def test_a_policy_that_cannot_guard_a_generator_says_how(gates, policy):
    with pytest.raises(TypeError, match="Read it inside the function"):
        seawall.Pipeline(policy("p"), gates.both).call(generator_of(Script(1)))

    assert gates.read() == (0, 0, 0)


def test_a_stream_that_opens_after_its_time_limit_frees_its_permit(gates):
    release = threading.Event()
    guard = seawall.Pipeline(seawall.TimeLimiter("t", timeout_duration="5ms"), gates.both)

    with pytest.raises(seawall.TimeLimitExceeded):
        guard.call(lambda: release.wait(30) and generator_of(Script(1))())
    release.set()

    eventually(lambda: not gates.read()[2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: io.BytesIO(b"rows"),
        lambda: iter([1, 2]),
        lambda: sqlite3.connect(":memory:").execute("SELECT 1"),
        lambda: httpx.Response(200),
        threading.Lock,
        threading.Semaphore,
        contextlib.ExitStack,
        mock.MagicMock,
        mock.AsyncMock,
    ],
)
def test_a_result_that_is_ready_for_use_is_returned_as_it_is(gates, retry, make):
    result = make()

    assert seawall.Pipeline(retry, gates.both).call(lambda: result) is result
    assert gates.read() == (1, 0, 0)
