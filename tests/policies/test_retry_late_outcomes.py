"""An attempt that timed out and then ended, during the retry's wait, is judged by how it ended."""

import dataclasses
import io
import threading
from concurrent.futures import Future
from contextlib import suppress

import pytest

import seawall
from seawall import Pipeline, Retry, TimeLimiter
from seawall.core import abandoned, classify
from seawall.core.error_notes import forbid_repeat
from seawall.events import RetryScheduled, TimeLimiterTimeout
from seawall.policies.retry.outcomes import late_outcome, note_earlier_attempts
from tests.support.calls import Script, eventually, record, types_of


class Late:
    """A retry whose first attempt times out, and gives `outcomes[0]` before the wait is over.

    With `at_once`, it does so even before the retry has seen the timeout.
    """

    def __init__(self, clock, *outcomes, between=(), slow_attempt=1, at_once=False, **settings):
        self._slow_attempt = slow_attempt
        self.clock, self.script, self._timed_out = clock, Script(*outcomes), threading.Event()
        self.retry, self._limiter = (
            Retry("a", clock=clock, **settings),
            TimeLimiter("a", clock=clock),
        )
        self.events = record(self.retry)
        self.retry.subscribe(self._let_it_end, RetryScheduled)
        if at_once:
            self._limiter.subscribe(self._let_it_end, TimeLimiterTimeout)
        self._pipeline = Pipeline(self.retry, *between, self._limiter)

    def call(self, *files):
        return self._pipeline.call(self._attempt, *files)

    def _attempt(self, *files):
        if self.script.calls + 1 == self._slow_attempt:
            self.clock.wait_for_waiters()
            self.clock.advance(1)
            self._timed_out.wait(10)
        for file in files:
            file.read()
        return self.script()

    def _let_it_end(self, event):
        if self._limiter.metrics.timed_out_calls:
            self._timed_out.set()
        eventually(lambda: not self._limiter.metrics.abandoned_calls)


class Stream:
    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration

    def close(self):
        pass


def test_a_late_success_is_the_calls_first_and_costs_no_budget(clock):
    budget = seawall.RetryBudget("a", clock=clock, min_per_second=0, percent_of_calls=0)
    late = Late(clock, "paid", budget=budget)

    assert (late.call(), late.script.calls) == ("paid", 1)
    assert dataclasses.astuple(late.retry.metrics) == (1, 0, 0, 0)
    assert dataclasses.astuple(budget.metrics) == (20, 1, 0, 0)


def test_a_late_success_after_a_failure_is_a_success_with_retry(clock):
    late = Late(clock, error := ConnectionError(), "paid", slow_attempt=2)

    assert (late.call(), dataclasses.astuple(late.retry.metrics)) == ("paid", (0, 1, 0, 0))
    assert (late.events[-1].attempts, late.events[-1].error) == (1, error)


@pytest.mark.parametrize(("outcome", "sleeps"), [("paid", []), (ConnectionError(), [0.5])])
def test_an_outcome_that_is_only_just_late_counts_too(clock, outcome, sleeps):
    consume = {"consume_result_before_retry_attempt": lambda *_: pytest.fail("nothing to discard")}
    late = Late(clock, outcome, "paid", at_once=True, **consume)

    assert (late.call(), clock.sleeps) == ("paid", sleeps)


def test_a_late_interrupt_reaches_the_caller_and_is_not_counted(clock):
    late = Late(clock, SystemExit(), result_predicate=lambda result: True)

    with pytest.raises(SystemExit):
        late.call()

    assert dataclasses.astuple(late.retry.metrics) == (0, 0, 0, 0)


def test_a_stream_that_opened_late_is_not_opened_again(clock):
    late = Late(clock, Stream(), between=[seawall.CircuitBreaker("b")])

    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        late.call()

    assert "timed out then succeeded" in raised.value.__notes__[0]


def test_a_late_error_does_not_replace_that_of_a_later_attempt(clock):
    with pytest.raises(KeyError):
        Late(clock, ConnectionError(), KeyError(), ignore_exceptions=KeyError).call()


def test_a_late_bad_result_is_discarded_and_retried(clock):
    discarded = []
    late = Late(
        *(clock, "busy", "paid"),
        result_predicate="busy".__eq__,
        consume_result_before_retry_attempt=lambda *given: discarded.append(given),
    )

    assert (late.call(), discarded, clock.sleeps) == ("paid", [(1, "busy")], [0.5])


def test_a_late_error_that_is_not_retried_replaces_the_timeout(clock):
    late = Late(clock, KeyError("no such order"), ignore_exceptions=[KeyError])

    with pytest.raises(KeyError):
        late.call()

    assert (late.script.calls, types_of(late.events)) == (1, ["RETRY", "IGNORED_ERROR"])


def test_the_clients_own_timeout_is_retried_like_the_limiters(clock):
    only_the_limiters = [seawall.TimeLimitExceeded]

    assert Late(clock, TimeoutError(), "paid", retry_exceptions=only_the_limiters).call() == "paid"


class IgnoredTimeout(TimeoutError):
    pass


@pytest.mark.parametrize("error", [KeyError(), IgnoredTimeout()])
def test_no_other_late_error_is_retried_like_the_limiters(clock, error):
    lists = {"retry_exceptions": seawall.TimeLimitExceeded, "ignore_exceptions": IgnoredTimeout}

    with pytest.raises(type(error)):
        Late(clock, error, "paid", **lists).call()


def asking_for(seconds):
    return {"retry_after": lambda error: seconds if isinstance(error, ConnectionError) else None}


def test_a_late_error_gets_the_wait_that_it_asks_for(clock):
    late = Late(clock, ConnectionError(), "paid", **asking_for(60))

    assert (late.call(), clock.sleeps) == ("paid", [0.5, 60])


@pytest.mark.parametrize(
    ("settings", "files", "reason"),
    [
        (asking_for(61), [], "longer than max_retry_after"),
        (asking_for(9) | {"max_total_duration": 10}, [], "would pass max_total_duration"),
        ({}, [b"data"], "has been read from"),
    ],
)
def test_a_late_error_can_end_the_retries(clock, caplog, settings, files, reason):
    late = Late(clock, ConnectionError(), "paid", **settings)

    with pytest.raises(ConnectionError):
        late.call(*map(io.BytesIO, files))

    assert (late.script.calls, types_of(late.events)) == (1, ["RETRY", "ERROR"])
    assert reason in caplog.text


def rewrap(error, *files):
    raise ConnectionError from error


def test_a_late_success_behind_the_applications_own_error_is_not_repeated(clock):
    late = Late(clock, "paid", between=[Pipeline(fallback=rewrap)])

    with pytest.raises(ConnectionError) as raised:
        late.call()

    assert late.script.calls == 1
    assert "timed out then succeeded" in raised.value.__notes__[0]


def test_a_late_failure_behind_the_applications_own_error_is_retried_if_it_can_be(clock):
    def late():
        return Late(clock, ConnectionRefusedError(), "paid", between=[Pipeline(fallback=rewrap)])

    assert late().call() == "paid"
    with pytest.raises(ConnectionError) as raised:
        late().call(io.BytesIO(b"data"))
    assert "has been read from" in raised.value.__notes__[0]
    assert classify.may_have_taken_effect(raised.value)


@pytest.mark.parametrize(
    "settings", [{"fail_after_max_attempts": True}, {"consume_result_before_retry_attempt": print}]
)
def test_a_bad_result_that_may_not_be_returned_does_not_replace_a_rejection(clock, settings):
    retry = Retry("a", clock=clock, result_predicate=bool, **settings)

    with pytest.raises(seawall.MaxRetriesExceeded) as raised:
        retry.call(Script("busy", seawall.CallNotPermitted()))

    assert (raised.value.result, raised.value.attempts) == ("busy", 1)


def timeout_of(outcome):
    """A timeout whose work has given `outcome`, or has not ended if that is a future."""
    work = outcome if isinstance(outcome, Future) else Future()
    if work is not outcome:
        (work.set_exception if isinstance(outcome, Exception) else work.set_result)(outcome)
    abandoned.abandon(work)
    timeout = seawall.TimeLimitExceeded()
    timeout.abandoned = work
    return timeout


@pytest.fixture
def work():
    yield (future := Future())
    future.cancel()


@pytest.fixture
def retry(clock):
    return Retry("a", clock=clock)


@pytest.mark.parametrize("form", ["block", "generator"])
def test_no_block_or_generator_starts_beside_its_abandoned_attempt(retry, work, form):
    attempts, starts = iter(retry), []

    def body():
        starts.append(None)
        raise timeout_of(work)
        yield

    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        if form == "generator":
            list(retry(body)())
        for attempt in attempts:
            with attempt:
                list(body())

    assert (len(starts), "idempotent=True" in raised.value.__notes__[0]) == (1, True)
    assert form == "generator" or (list(attempts), retry.metrics.failed_calls_with_retry) == ([], 1)


def test_a_bad_result_is_returned_whole_while_its_attempts_work_still_runs(retry, work):
    consumed = []
    retry.update(
        result_predicate=bool, consume_result_before_retry_attempt=lambda *it: consumed.append(it)
    )

    assert (retry.call(lambda: abandoned.abandon(work) or "busy"), consumed) == ("busy", [])


def test_one_late_success_among_several_timeouts_ends_the_retries(retry):
    script = Script(ExceptionGroup("", [timeout_of(ConnectionError()), timeout_of("paid")]), "paid")

    with pytest.raises(ExceptionGroup):
        retry.call(script)


def test_a_late_success_inside_the_function_is_not_the_functions_result(retry):
    with pytest.raises(seawall.TimeLimitExceeded):
        retry.call(Script(timeout_of("a part"), "whole"))


@pytest.mark.parametrize(("is_own", "calls"), [(True, 1), (False, 2)])
def test_a_timeout_that_the_function_caught_counts_only_for_its_own_work(
    retry, work, is_own, calls
):
    def charge():
        timeout = timeout_of(work)
        try:
            raise timeout if is_own else timeout_of("an earlier call")
        except TimeoutError:
            script()

    script = Script(ConnectionError(), "paid")
    retry.subscribe(lambda _: work.set_result("paid"), RetryScheduled)
    with suppress(ConnectionError):
        retry.call(charge)

    assert script.calls == calls


def test_a_late_error_behind_the_applications_own_may_forbid_a_repeat(retry):
    forbid_repeat(late := ConnectionError(), "it has written")
    (own := ConnectionError()).__cause__ = timeout_of(late)

    with pytest.raises(ConnectionError) as raised:
        retry.call(Script(own, "paid"))

    assert "it has written" in raised.value.__notes__[0]


def test_an_idempotent_call_is_repeated_even_after_a_late_success(retry):
    retry.update(idempotent=True)

    assert retry.call(Script(timeout_of("late"), "again")) == "again"


@pytest.mark.parametrize(
    ("idempotent", "is_a_lost_hedge", "files", "calls"),
    [(False, False, [], 1), (False, True, [], 2), (True, False, [], 2), (True, False, [b""], 1)],
)
def test_which_running_work_another_attempt_may_overlap(
    retry, work, idempotent, is_a_lost_hedge, files, calls
):
    def fetch(*files):
        abandoned.abandon(work, may_overlap=is_a_lost_hedge)
        script()

    script = Script(ConnectionError(), "ok")
    retry.update(idempotent=idempotent)
    with suppress(ConnectionError):
        retry.call(fetch, *map(io.BytesIO, files))

    assert script.calls == calls


def raised_by_the_user(error):
    with suppress(type(error)):
        raise error
    return error


class TestTheLateOutcome:
    def test_it_is_that_of_the_innermost_work(self):
        assert late_outcome(timeout_of(timeout_of("paid"))) == ((None, "paid"), True)
        outer = raised_by_the_user(timeout_of(timeout_of("paid")))
        assert late_outcome(outer) == ((None, "paid"), False)

    def test_it_is_the_timeout_if_the_work_has_not_run_to_its_end(self, work):
        timeout = timeout_of(work)
        assert late_outcome(timeout) == ((timeout, None), True)
        work.cancel()
        assert late_outcome(timeout) == ((timeout, None), True)

    @pytest.mark.parametrize("came_before", [None, "attempts", "the user's code"])
    @pytest.mark.parametrize("depth", [1, 2])
    def test_it_does_not_hide_work_that_came_before(self, came_before, depth):
        def outcome(error):
            timeout = timeout_of(timeout_of(error) if depth == 2 else error)
            if came_before == "attempts":
                note_earlier_attempts(timeout)
            elif came_before:
                raised_by_the_user(timeout)
            return late_outcome(timeout)[0].error

        refused, rejected = outcome(ConnectionRefusedError()), outcome(seawall.BulkheadFull())

        assert type(refused) is ConnectionRefusedError
        assert classify.may_have_taken_effect(refused) == bool(came_before)
        assert type(rejected) is (
            seawall.TimeLimitExceeded if came_before else seawall.BulkheadFull
        )
