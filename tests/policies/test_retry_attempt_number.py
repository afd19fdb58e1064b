"""`current_attempt()` and the log records of a retry."""

import asyncio
import contextvars
import logging
import threading

import pytest

import seawall
from seawall import Pipeline, Retry, TimeLimiter, current_attempt
from seawall.core.abandoned import NEEDS_STATE
from seawall.core.attempt_number import AttemptNumber
from tests.support.calls import Script


def failing_twice(seen):
    def charge():
        seen.append(current_attempt())
        if len(seen) % 3:
            raise ConnectionError("postgres://user:secret@db")

    return charge


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(NEEDS_STATE)
    yield
    assert [each for each in set(NEEDS_STATE) - before if isinstance(each, AttemptNumber)] == []


@pytest.mark.parametrize("inner", [[], [TimeLimiter("t", timeout_duration=60)]])
def test_a_function_reads_the_number_of_its_attempt(mode, clock, inner):
    seen = []
    guarded = Pipeline(Retry("r", clock=clock), *inner)(mode.function(failing_twice(seen)))
    for _ in range(3):  # The later calls take the fast path.
        mode.run(guarded)

    assert seen == [1, 2, 3] * 3
    assert current_attempt() == 1


@pytest.mark.parametrize("form", ["function", "block"])
def test_an_interrupt_ends_the_number(mode, clock, form):
    retry = Retry("r", clock=clock, retry_exceptions=BaseException)
    script = Script(ConnectionError(), SystemExit(), "ok")

    with pytest.raises(SystemExit):
        if form == "function":
            mode.call(retry, script)
        for attempt in retry:
            with attempt:
                script()

    assert current_attempt() == 1


def test_an_inner_retry_of_a_coroutine_starts_at_one(clock):
    inner = Retry("inner", clock=clock)

    async def number():
        return current_attempt()

    @Retry("outer", clock=clock)
    async def outer():
        if await inner.call_async(number) == current_attempt():
            raise ConnectionError
        return current_attempt()

    assert asyncio.run(outer()) == 2


def test_an_inner_retry_has_its_own_numbers(clock):
    seen = []
    inner = Retry("inner", clock=clock)(lambda: seen.append(("inner", current_attempt())))
    inner(), inner(), seen.clear()

    @Retry("outer", clock=clock)
    def outer():
        inner()
        seen.append(("outer", current_attempt()))
        if current_attempt() < 2:
            raise ConnectionError

    outer()
    assert seen == [("inner", 1), ("outer", 1), ("inner", 1), ("outer", 2)]


def test_concurrent_calls_do_not_share_a_number(clock):
    @Retry("r", clock=clock, max_attempts=9)
    async def fails_until(last):
        await asyncio.sleep(0)
        if current_attempt() < last:
            raise ConnectionError
        return current_attempt()

    async def main():
        return await asyncio.gather(*map(fails_until, [3, 1, 5, 2]))

    assert asyncio.run(main()) == [3, 1, 5, 2]


def test_blocks_and_generators_have_numbers(clock):
    retry, seen = Retry("r", clock=clock), []
    for attempt in retry:
        with attempt:
            failing_twice(seen)()

    @retry
    def items():
        failing_twice(seen)()
        yield current_attempt()

    assert list(items()) == [3]
    assert seen == [1, 2, 3, 1, 2, 3]
    assert current_attempt() == 1


def test_a_context_that_outlives_its_attempt_loses_the_number(clock):
    seen, contexts = [], []
    Retry("r", clock=clock).call(
        lambda: (failing_twice(seen)(), contexts.append(contextvars.copy_context()))
    )
    assert contexts[0].run(current_attempt) == 1


def test_an_abandoned_attempt_keeps_its_number(clock):
    seen, go = [], threading.Event()

    @Retry("r", clock=clock, max_attempts=2)
    @TimeLimiter("t", clock=clock, timeout_duration=1)
    def hangs():
        if current_attempt() == 1:
            raise ConnectionError
        clock.advance(2)
        go.wait(30)
        seen.append(current_attempt())

    with pytest.raises(seawall.TimeLimitExceeded) as caught:
        hangs()
    assert current_attempt() == 1
    ended = threading.Event()
    seawall.core.abandoned.RUNNING[caught.value.abandoned].add_done_callback(lambda _: ended.set())
    go.set()
    assert ended.wait(30)
    assert seen == [2]


def test_retries_are_logged_with_fields_and_without_the_text_of_errors(mode, clock, caplog):
    caplog.set_level(logging.INFO, "seawall")
    with pytest.raises(ConnectionError):
        mode.call(Retry("bank", clock=clock, max_attempts=2, wait_duration=2), failing_twice([]))

    retried, gave_up = caplog.records
    assert (retried.levelname, retried.attempt, retried.wait) == ("INFO", 1, 2.0)
    assert (gave_up.levelname, gave_up.attempt) == ("WARNING", 2)
    for record in caplog.records:
        assert (record.policy, record.policy_kind) == ("bank", "retry")
        assert (record.function, record.error_type) == (
            "failing_twice.<locals>.charge",
            "ConnectionError",
        )
        assert "secret" not in repr(vars(record))


def test_a_block_with_a_bad_result_is_logged_without_a_function_or_an_error(clock, caplog):
    for attempt in Retry("r", clock=clock, max_attempts=1, result_predicate=bool):
        with attempt:
            attempt.set_result("busy")

    [record] = caplog.records
    assert record.message == "retry 'r' gave up on a bad result at attempt 1: no attempts are left"
    assert not {"function", "error_type"} & vars(record).keys()


def test_a_field_of_the_applications_record_factory_is_kept(clock, caplog):
    factory = logging.getLogRecordFactory()

    def with_attempt(*args, **kwargs):
        record = factory(*args, **kwargs)
        record.attempt = "mine"
        return record

    logging.setLogRecordFactory(with_attempt)
    try:
        with pytest.raises(ConnectionError):
            Retry("r", clock=clock, max_attempts=1).call(failing_twice([]))
    finally:
        logging.setLogRecordFactory(factory)
    assert [(each.attempt, each.policy) for each in caplog.records] == [("mine", "r")]
