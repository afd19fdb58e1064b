"""What the caller's outcome tells of earlier attempts, and what a retry keeps of them."""

import gc
import io
import traceback
import weakref
from contextlib import suppress

import pytest

import seawall
from seawall import Bulkhead, BulkheadFull, Pipeline, Retry
from seawall.core import classify
from seawall.testing import ManualClock
from tests.support.calls import Script


@pytest.fixture
def retry(clock):
    return Retry("r", clock=clock, result_predicate=lambda result: result == "busy")


def error_after(retry, *outcomes):
    retry.update(max_attempts=len(outcomes))
    with pytest.raises(Exception) as raised:
        retry.call(Script(*outcomes))
    return raised.value


@pytest.mark.parametrize(
    ("earlier", "context", "doubt"),
    [
        ([ConnectionRefusedError()], None, False),
        (["busy"], None, True),
        ([KeyError()], KeyError, True),
        ([ConnectionResetError(), KeyError()], ConnectionResetError, True),
        (
            [KeyError(), ConnectionResetError(), ConnectionRefusedError()],
            ConnectionResetError,
            True,
        ),
    ],
)
def test_a_harmless_last_error_shows_what_may_have_happened_before(retry, earlier, context, doubt):
    error = error_after(retry, *earlier, ConnectionRefusedError())

    assert (error.__context__ and type(error.__context__)) is context
    assert classify.may_have_taken_effect(error) is doubt


@pytest.mark.parametrize("last", [seawall.PermanentError(), KeyError()])
def test_an_error_that_settles_the_question_is_left_alone(retry, last):
    assert error_after(retry, ConnectionResetError(), last).__context__ is None


@pytest.mark.parametrize("tail", ["none", "shared", "cycle"])
def test_the_earlier_error_comes_after_the_last_errors_own_context(retry, tail):
    lost, refused, own, older = (
        ConnectionResetError(),
        ConnectionRefusedError(),
        KeyError(),
        OSError(),
    )
    refused.__context__, lost.__context__ = own, older
    own.__context__ = {"none": None, "shared": older, "cycle": own}[tail]

    error_after(retry, lost, refused)

    assert (refused.__context__, own.__context__, lost.__context__) == (own, lost, older)


def test_an_error_that_an_earlier_one_holds_gets_doubt_and_no_cycle(retry):
    (lost := KeyError()).__context__ = refused = ConnectionRefusedError()

    error_after(retry, lost, refused)

    assert (refused.__context__, classify.may_have_taken_effect(refused)) == (None, True)


def test_rejections_give_way_to_the_last_attempt_that_ran(retry):
    lost, last = ConnectionResetError(), BulkheadFull()

    assert error_after(retry, BulkheadFull(), last) is last
    assert error_after(retry, lost, BulkheadFull(), BulkheadFull()) is lost
    assert lost.__notes__ == ["retry 'r' gave up: the next attempt was rejected (BulkheadFull)."]


@pytest.mark.parametrize("first", ["busy", ConnectionResetError()])
def test_a_block_raises_for_the_last_attempt_that_ran(retry, first):
    script = Script(first, seawall.CallNotPermitted())

    with pytest.raises((seawall.MaxRetriesExceeded, ConnectionResetError)) as raised:
        for attempt in retry:
            with attempt:
                attempt.set_result(script())

    assert (getattr(raised.value, "result", raised.value), raised.value.__context__) == (
        first,
        None,
    )


class InFailedSqlTransaction(Exception):
    """Has the name of psycopg's error."""


def test_a_failed_transaction_ends_the_retries_only_after_the_error_that_broke_it(retry):
    deadlock, wrapper = ConnectionError(), KeyError()
    wrapper.__cause__ = InFailedSqlTransaction()

    assert retry.call(Script(InFailedSqlTransaction(), "ok")) == "ok"
    assert error_after(retry, deadlock, wrapper, "ok") is deadlock


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_traceback_is_that_of_one_attempt(retry, is_reused):
    def functions(attempts):
        def first():
            raise error

        def later():
            raise error if is_reused else OSError()

        error, steps = OSError(), iter([first, *[later] * attempts])
        retry.update(max_attempts=attempts)
        with pytest.raises(OSError) as raised:
            retry.call(lambda: next(steps)())
        return [each.name for each in traceback.extract_tb(raised.value.__traceback__)]

    retry.call(int)  # The first call has one frame more.
    assert functions(3) == functions(9)
    assert functions(3)[-1] == ("first" if is_reused else "later")


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize("ending", ["interrupt", "interrupted wait", "rejection", "success"])
def test_an_earlier_error_is_freed_without_the_garbage_collector(ending):
    class Outage(Exception):
        def __init__(self):
            errors.add(self)

    class Clock(ManualClock):
        def sleep(self, duration):
            if ending == "interrupted wait":
                raise Interrupt

    def work():
        if seawall.current_attempt() == 1:
            raise Outage
        if ending != "success":
            raise Interrupt if ending == "interrupt" else seawall.CallNotPermitted

    errors = weakref.WeakSet()
    gc.disable()
    try:
        with suppress(Interrupt, Outage):
            Retry("r", clock=Clock()).call(work)
        assert not errors
    finally:
        gc.enable()


class TestAStreamWhosePositionIsUnknown:
    @pytest.fixture
    def attempts(self, retry):
        def attempts(inner, outcome):
            scheduled = []
            retry.subscribe(scheduled.append, seawall.events.RetryScheduled)
            next(chunks := (each for each in "ab"))
            with suppress(BulkheadFull, ConnectionError):
                Pipeline(retry, inner).call(Script(outcome), chunks)
            return len(scheduled) + 1

        return attempts

    def test_it_is_unused_if_a_policy_rejected_the_attempt(self, attempts):
        try:
            raise KeyError("an earlier error")
        except KeyError:
            assert attempts(Bulkhead("h", max_concurrent_calls=0), "ok") == 3

    def test_it_may_be_used_if_the_function_raised_the_rejection(self, attempts):
        assert attempts(Bulkhead("h"), BulkheadFull()) == 1

    def test_it_may_be_used_after_any_other_error_of_a_policy(self, attempts):
        assert attempts(seawall.Chaos("c", enabled=True, error_rate=100), "ok") == 1


class TestAfterACallWithPlainArguments:
    @pytest.fixture
    def retry(self, clock):
        (retry := Retry("r", clock=clock)).call(int)
        return retry

    def test_a_file_that_was_read_is_still_noticed(self, retry, mode):
        upload = mode.function(lambda file: Script(ConnectionError() if file.read() else "empty")())

        with pytest.raises(ConnectionError):
            mode.method(retry, "call", upload, file := io.BytesIO(b"data"))

        # From now on, a file is compared with its position at the start of the call.
        assert retry.call(Script(ConnectionError(), "ok"), file) == "ok"

    def test_successes_and_interrupts_are_still_reported(self, retry, mode):
        mode.method(retry, "call", mode.function(int))
        with pytest.raises(Interrupt):
            mode.method(retry, "call", mode.function(Script(Interrupt())))

        assert retry.metrics.successful_calls_without_retry == 2


def test_once_a_call_had_a_file_every_call_records_its_position(clock):
    retry, file = Retry("r", clock=clock), io.BytesIO(b"data")
    file.read(2)
    retry.call(id, file), retry.call(int)

    assert retry.call(Script(ConnectionError(), "ok"), file) == "ok"
