"""An attempt that timed out and then ended, during the retry's wait, is judged by how it ended."""

import dataclasses
import io
import threading

import pytest

import seawall
from seawall import Pipeline, Retry, TimeLimiter
from seawall.core import classify
from seawall.events import RetryScheduled
from tests.support.calls import Script, eventually, record, types_of


class Late:
    """A retry whose first attempt times out, and gives `outcomes[0]` before the wait is over."""

    def __init__(self, clock, *outcomes, between=(), **settings):
        self.clock, self.script, self._timed_out = clock, Script(*outcomes), threading.Event()
        self.retry, self._limiter = (
            Retry("a", clock=clock, **settings),
            TimeLimiter("a", clock=clock),
        )
        self.events = record(self.retry)
        self.retry.subscribe(self._let_it_end, RetryScheduled)
        self._pipeline = Pipeline(self.retry, *between, self._limiter)

    def call(self, *files):
        return self._pipeline.call(self._attempt, *files)

    def _attempt(self, *files):
        if not self.script.calls:
            self.clock.wait_for_waiters()
            self.clock.advance(1)
            self._timed_out.wait(10)
        for file in files:
            file.read()
        return self.script()

    def _let_it_end(self, event):
        self._timed_out.set()
        eventually(lambda: not self._limiter.metrics.abandoned_calls)


def test_a_late_success_is_the_calls_first_and_costs_no_budget(clock):
    budget = seawall.RetryBudget("a", clock=clock, min_per_second=0, percent_of_calls=0)
    late = Late(clock, "paid", budget=budget)

    assert (late.call(), late.script.calls) == ("paid", 1)
    assert dataclasses.astuple(late.retry.metrics) == (1, 0, 0, 0)
    assert dataclasses.astuple(budget.metrics) == (20, 1, 0, 0)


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
