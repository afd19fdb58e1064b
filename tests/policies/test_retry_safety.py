"""What a retry does by default, so that it never repeats a call wrongly or misreports one."""

import asyncio
import csv
import dataclasses
import functools
import gc
import io
import itertools
import tempfile
import threading
import weakref
from contextlib import contextmanager, suppress

import celery
import pytest
from celery.exceptions import SoftTimeLimitExceeded

import seawall
from seawall import Bulkhead, CircuitBreaker, PermanentError, Pipeline, Retry, TimeLimiter
from seawall.core import classify
from tests.support.calls import Script, eventually, record
from tests.support.clients import CLIENTS, with_llm
from tests.support.faulty_server import FaultyServer


@pytest.fixture
def retry(clock):
    return Retry("a", clock=clock)


def attempts_at(retry, error):
    script = Script(error)
    with pytest.raises(type(error)):
        retry.call(script)
    return script.calls


class NotFound(Exception):
    status_code = 404


class TestErrors:
    @pytest.mark.parametrize("client", ["openai", "anthropic", "boto3", "requests", "aiohttp"])
    def test_a_definite_answer_is_final_and_a_requested_wait_is_kept(self, retry, clock, client):
        for status, requests in ((401, 1), (429, 3)):
            with FaultyServer(status, {"Retry-After": "7"}) as server, suppress(Exception):
                retry.call(CLIENTS[client], server)
            assert server.received == requests

        assert clock.sleeps == [7, 7]

    def test_a_wait_in_milliseconds(self, retry, clock):
        with FaultyServer(529, {"retry-after-ms": "1500"}) as server, suppress(Exception):
            retry.call(with_llm, "anthropic", server)

        assert clock.sleeps == [1.5, 1.5]

    @pytest.mark.parametrize(
        ("leaves", "settings", "attempts"),
        [
            ([OSError(), PermanentError()], {"retry_exceptions": OSError}, 1),
            ([OSError(), KeyError()], {"retry_exceptions": OSError}, 3),
            ([KeyError()], {"retry_exceptions": OSError}, 1),
            ([OSError(), KeyError()], {"ignore_exceptions": KeyError}, 3),
            ([KeyError(), KeyError()], {"ignore_exceptions": KeyError}, 1),
            ([seawall.CallNotPermitted()], {}, 1),
            ([seawall.CallNotPermitted(), NotFound()], {}, 1),
            ([OSError(), NotFound()], {}, 3),
        ],
    )
    def test_a_group_is_judged_by_its_leaves(self, clock, leaves, settings, attempts):
        group = ExceptionGroup("outer", [ExceptionGroup("inner", leaves)])

        assert attempts_at(Retry("a", clock=clock, **settings), group) == attempts

    def test_celerys_control_flow_passes_through(self, clock):
        retry = Retry("a", clock=clock, retry_exceptions=Exception)
        app = celery.Celery(broker="memory://", set_as_current=False)

        @app.task(bind=True, shared=False)
        @retry
        def task(self):
            raise self.retry(countdown=0)

        task.push_request(id="1", called_directly=False, retries=0, args=(), kwargs={})
        with pytest.raises(celery.exceptions.Retry):
            task.run()

        with app.connection() as connection:
            assert connection.default_channel.queue_purge("celery") == 1
        assert attempts_at(retry, SoftTimeLimitExceeded()) == 1

    def test_a_harmless_last_error_does_not_hide_an_earlier_lost_reply(self, retry):
        def fails_with(*faults):
            def post():
                with FaultyServer(next(remaining)) as server:
                    CLIENTS["requests"](server)

            remaining = iter(faults)
            with pytest.raises(OSError) as raised:
                retry.call(post)
            return classify.may_have_taken_effect(raised.value)

        assert fails_with("reset in the body", "refused", "refused")
        assert fails_with(500, 400)
        assert not fails_with("refused", 400)

    def test_a_rejection_does_not_hide_an_attempt_that_ran(self, retry, mode):
        lost = TimeoutError("reply lost")
        guard = Pipeline(retry, CircuitBreaker("a", sliding_window_size=1))

        with pytest.raises(TimeoutError) as raised:
            mode.call(guard, Script(lost))

        assert raised.value is lost
        with pytest.raises(seawall.CallNotPermitted):
            mode.call(guard, Script(lost))

    def test_nor_in_the_block_form(self, retry):
        breaker = CircuitBreaker("a", sliding_window_size=1)

        with pytest.raises(TimeoutError):
            for attempt in retry:
                with attempt, breaker.guard():
                    raise TimeoutError


@contextmanager
def slow_call(*outcomes, retry):
    """A call whose first attempt times out, and ends when the event is set."""
    script, go_on = Script(*outcomes), threading.Event()
    limiter, starts = TimeLimiter("a", timeout_duration="20ms"), []

    def work():
        starts.append(None)
        if len(starts) == 1:
            limiter.update(timeout_duration=60)
            go_on.wait()
        return script()

    def wait_for_the_start(event):
        eventually(lambda: starts)

    limiter.subscribe(wait_for_the_start, seawall.events.TimeLimiterTimeout)
    try:
        yield Pipeline(retry, limiter)(work), go_on, starts
    finally:
        go_on.set()


class TestAbandonedAttempts:
    def test_none_starts_beside_one(self, retry):
        with slow_call("charged", retry=retry) as (call, _, starts):
            with pytest.raises(seawall.TimeLimitExceeded) as raised:
                call()

            assert len(starts) == 1
            assert "idempotent=True" in raised.value.__notes__[0]

    def test_unless_the_call_is_idempotent(self, clock):
        with slow_call("read", retry=Retry("a", clock=clock, idempotent=True)) as (call, _, starts):
            assert (call(), len(starts)) == ("read", 2)

    @pytest.mark.parametrize(
        ("outcomes", "attempts"),
        [(["done"], 1), ([ConnectionError(), "done"], 2), ([PermanentError("done")], 1)],
    )
    def test_one_that_ends_during_the_wait_counts(self, outcomes, attempts):
        retry = Retry("a", wait_duration=1 if attempts > 1 else 60)
        with slow_call(*outcomes, retry=retry) as (call, go_on, starts):
            retry.subscribe(lambda event: go_on.set())
            try:
                outcome = call()
            except PermanentError as error:
                outcome = str(error)

            assert (outcome, len(starts)) == ("done", attempts)

    def test_a_late_rejection_does_not_hide_the_attempts_of_an_inner_retry(self):
        outer, go_on = Retry("outer", wait_duration="200ms", max_attempts=2), threading.Event()
        breaker = CircuitBreaker("a", sliding_window_size=1)
        inner, limiter = Retry("inner", wait_duration=0, max_attempts=2), TimeLimiter("a")
        script = Script(ConnectionError(), seawall.BulkheadFull())
        limiter.update(timeout_duration=60)
        inner.subscribe(lambda event: limiter.update(timeout_duration="20ms"))
        outer.subscribe(lambda event: go_on.set())

        with pytest.raises(seawall.TimeLimitExceeded):
            Pipeline(outer, breaker, inner, limiter).call(
                lambda: (script.calls and go_on.wait(), script())
            )

    def test_an_earlier_calls_attempt_holds_up_no_other_call(self, retry):
        with slow_call("charged", retry=retry) as (call, _, _):
            other = retry(Script(1, ConnectionError(), 2))
            assert other() == 1
            with pytest.raises(seawall.TimeLimitExceeded):
                call()

            assert other() == 2

    def test_a_cancelled_coroutine_is_retried_once_it_has_stopped(self):
        steps, limiter = [], TimeLimiter("a", timeout_duration="10ms")

        @Pipeline(Retry("a", wait_duration=0, max_attempts=2), limiter)
        async def work():
            steps.append("start")
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(0.01)
                steps.append("stop")

        with pytest.raises(seawall.TimeLimitExceeded):
            asyncio.run(work())

        assert steps == ["start", "stop"] * 2

    @pytest.mark.parametrize("through", [lambda it: it, asyncio.gather, asyncio.ensure_future])
    def test_but_not_while_a_thread_that_it_awaited_still_runs(self, clock, through):
        go_on, starts, bulkhead = threading.Event(), [], Bulkhead("a")

        @Pipeline(Retry("a", wait_duration=0), TimeLimiter("a", clock=clock), bulkhead)
        async def work():
            await through(asyncio.to_thread(lambda: (starts.append(None), go_on.wait())))

        async def main():
            call = asyncio.ensure_future(work())
            while not starts:
                await asyncio.sleep(0.001)
            clock.advance(1)
            await asyncio.wait([call], timeout=5)
            free = bulkhead.metrics.available_concurrent_calls
            go_on.set()
            with pytest.raises(seawall.TimeLimitExceeded):
                await call
            return free

        assert (asyncio.run(main()), len(starts)) == (24, 1)
        assert bulkhead.metrics.available_concurrent_calls == 25


@dataclasses.dataclass
class Upload:
    body: object


def temporary_file():
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    file.write(b"a\nb\n")
    file.seek(0)
    return file


SOURCES = {
    "bytes": lambda: io.BytesIO(b"a\nb\n"),
    "text": lambda: io.StringIO("a\nb\n"),
    "temporary file": temporary_file,
    "generator": lambda: (each for each in "ab"),
    "list iterator": lambda: iter([1, 2]),
    "dict iterator": lambda: iter({1: 1, 2: 2}.items()),
    "range iterator": lambda: iter(range(2)),
    "map": lambda: map(str, [1, 2]),
    "chain": lambda: itertools.chain([1], [2]),
    "csv": lambda: csv.reader(io.StringIO("a\nb\n")),
}


class TestConsumedArguments:
    @pytest.mark.parametrize("source", SOURCES)
    def test_a_call_that_has_read_one_is_not_repeated(self, retry, mode, source):
        script = Script(None, ConnectionError(), "stored the rest")
        upload = retry(mode.function(lambda data: (next(iter(data)), script())))
        mode.run(upload, "plain data takes the fast path")

        with pytest.raises(ConnectionError) as raised:
            mode.run(upload, SOURCES[source]())

        assert "has been read from" in raised.value.__notes__[0]

    @pytest.mark.parametrize("source", sorted(SOURCES.keys() - {"chain"}))
    def test_one_that_has_not_is(self, retry, source):
        script = Script(ConnectionError(), None)

        assert len(retry.call(lambda data: script() or list(data), SOURCES[source]())) == 2

    @pytest.mark.parametrize(
        ("wrap", "unwrap"),
        [
            (lambda it: [it], lambda files: files[0]),
            (lambda it: {"file": ("a.txt", it)}, lambda files: files["file"][1]),
            (Upload, lambda files: files.body),
        ],
        ids=["list", "dict", "dataclass"],
    )
    def test_it_may_be_inside_another_argument(self, retry, wrap, unwrap):
        file, script = io.BytesIO(b"data"), Script(ConnectionError(), None)

        with pytest.raises(ConnectionError):
            retry.call(lambda files: (unwrap(files).read(), script()), files=wrap(file))

    def test_or_in_a_partial(self, retry):
        script = Script(ConnectionError(), None)

        with pytest.raises(ConnectionError):
            retry.call(functools.partial(lambda it: (it.read(), script()), io.BytesIO(b"data")))

    def test_or_in_a_lambda_that_does_not_rewind_it(self, retry):
        file, script = io.BytesIO(b"data"), Script(ConnectionError(), ConnectionError(), None)

        with pytest.raises(ConnectionError):
            retry.call(lambda: (file.read(), script()))

        assert retry.call(lambda: (file.seek(0), file.read(), script()))[1] == b"data"

    def test_the_block_form_lets_the_caller_reopen_it(self, retry):
        file, script = io.BytesIO(b"data"), Script(ConnectionError(), None)

        for attempt in retry:
            with attempt:
                file.seek(0)
                sent = file.read()
                script()

        assert (sent, script.calls) == (b"data", 2)


class Stream:
    """Like an SDK's stream, which is opened by one call and then read."""

    def __init__(self, *items):
        self._next = Script(*items, StopIteration())

    def __iter__(self):
        return self

    def __next__(self):
        return self._next()


class TestReturnedStreams:
    def test_opening_and_reading_share_the_attempts(self, retry, clock):
        script = Script(ConnectionError(), Stream(ConnectionError()), Stream(1, 2))

        assert list(retry.call(script)) == [1, 2]
        assert (clock.sleeps, retry.metrics.successful_calls_with_retry) == ([0.5, 0.5], 1)

    def test_and_run_out_together(self, retry):
        script = Script(ConnectionError(), *(Stream(ConnectionError()) for _ in range(3)))

        with pytest.raises(ConnectionError):
            list(retry.call(script))
        assert script.calls == 3

    def test_one_that_opens_at_once_is_retried_too(self, retry):
        retry.call(int)

        assert list(retry.call(Script(Stream(ConnectionError()), Stream(1)))) == [1]

    def test_an_argument_that_the_opening_has_read_forbids_a_repeat(self, retry):
        script = Script(Stream(ConnectionError()), Stream(1))

        with pytest.raises(ConnectionError):
            list(retry.call(lambda file: file.read() and script(), io.BytesIO(b"audio")))

    def test_one_that_opens_too_late_frees_its_permit(self):
        go_on, bulkhead = threading.Event(), Bulkhead("a", max_concurrent_calls=1)
        finished = record(bulkhead, seawall.events.BulkheadCallFinished)
        guard = Pipeline(TimeLimiter("a", timeout_duration="20ms"), bulkhead)

        with pytest.raises(seawall.TimeLimitExceeded) as kept:
            guard.call(lambda: go_on.wait() and Stream(1))
        go_on.set()

        assert eventually(lambda: finished) and kept.value.abandoned


@pytest.mark.parametrize(
    ("settings", "waits"),
    [
        ({"exponential_backoff_multiplier": 2}, [1, 2]),
        ({"exponential_max_wait_duration": 30}, [1, 1.5]),
        ({"exponential_backoff_multiplier": 2, "enable_exponential_backoff": False}, [1, 1]),
    ],
)
def test_a_backoff_setting_turns_backoff_on(clock, settings, waits):
    attempts_at(Retry("a", clock=clock, wait_duration=1, **settings), OSError())

    assert clock.sleeps == waits


def test_a_setting_turns_on_a_breakers_backoff_and_jitter():
    settings = CircuitBreaker(
        "a", exponential_backoff_multiplier=2, randomized_wait_factor=0.1
    ).settings

    assert settings.enable_exponential_backoff and settings.enable_randomized_wait


@pytest.mark.parametrize(
    "make",
    [
        lambda: TimeLimiter("a", timeout_duration=60),
        lambda: seawall.ThreadPoolBulkhead("a"),
        lambda: Retry("a", wait_duration=0),
        lambda: seawall.standard("a", retry={"wait_duration": "1ms"}),
    ],
    ids=["time limiter", "pool", "retry", "standard"],
)
def test_a_failed_call_frees_its_locals_without_the_cycle_collector(make):
    guard, alive = make(), weakref.WeakSet()

    def work():
        local = threading.Event()
        alive.add(local)
        raise ConnectionError

    gc.disable()
    try:
        for _ in range(3):
            with suppress(ConnectionError):
                guard.call(work)
        eventually(lambda: not alive, timeout=3)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["limiter", "keyed limiter", "bulkhead", "breaker"])
def test_a_rejected_call_frees_its_arguments_without_the_cycle_collector(clock, kind):
    limiter = seawall.RateLimiter(
        "a", limit_for_period=1, limit_refresh_period="1h", timeout_duration=0, clock=clock
    )
    limiter.acquire(), limiter.for_key("k").acquire()
    (breaker := CircuitBreaker("a")).transition_to("forced_open")
    gate = {
        "limiter": limiter,
        "keyed limiter": limiter.for_key("k"),
        "bulkhead": Bulkhead("a", max_concurrent_calls=0),
        "breaker": breaker,
    }[kind]
    alive = weakref.ref(argument := threading.Event())

    gc.disable()
    try:
        with suppress(seawall.Rejected):
            gate.call(pytest.fail, argument)
        del argument
        assert alive() is None
    finally:
        gc.enable()
