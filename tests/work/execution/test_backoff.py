"""How long a job or a step waits after a failure or a rejection."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work.execution.rejections import RejectionBackoff, backoff
from seawall.work.execution.retries import GIVE_UP, JOBS
from tests.support.calls import Script


@pytest.mark.parametrize(
    ("deferrals", "requested", "random", "milliseconds"),
    [(0, 0, 0, 10), (3, 0, 0, 80), (99, 0, 0, 300_000), (0, 400, 0, 400_000), (0, 1, 1, 1100)],
)
def test_the_wait_after_rejections_in_a_row(deferrals, requested, random, milliseconds):
    assert backoff(deferrals, requested * SECOND, random) == milliseconds * MILLISECOND


def rejection(kind=seawall.Rejected):
    error = kind("no")
    error.retry_after = 1
    return error


def test_rejected_work_comes_back_a_little_faster_than_work_succeeds(clock):
    clock.random = lambda: 0
    spreading = RejectionBackoff(clock)

    def waits(count, error=None):
        return [spreading.wait(error or rejection(), 0) / SECOND for _ in range(count)]

    assert waits(2) == [1, 1]
    clock.advance(3)
    spreading.successes = 1
    assert waits(2, rejection(seawall.CallNotPermitted)) == [1, 1]
    # One that was rejected only once does not wait for the whole backlog.
    assert waits(5) == [1, 3, 5, 7, 1]


@pytest.mark.parametrize(("random", "factor"), [(0, 0.75), (1, 1.25)])
def test_the_waits_of_an_outage_double_and_have_jitter(clock, random, factor):
    clock.random = lambda: random
    decisions = [JOBS.after_error(ConnectionError(), n + 1, n, clock) for n in (0, 3, 4, 20)]

    assert [it.wait / SECOND / factor for it in decisions] == [0.5, 4, 8, 600]
    assert [it.awaited for it in decisions] == [True, True, False, False]


def test_a_bad_result_is_retried_and_the_last_one_is_kept_unless_it_must_fail(clock):
    consumed = []
    settings = {
        "max_attempts": 2,
        "wait_duration": 2,
        "result_predicate": lambda result: result == "bad",
        "consume_result_before_retry_attempt": lambda *args: consumed.append(args),
    }
    lenient = JOBS.unless(seawall.Retry("lenient", **settings))
    strict = JOBS.unless(seawall.Retry("strict", fail_after_max_attempts=True, **settings))

    assert lenient.check_result("good", 1, 1) is lenient.check_result("bad", 2, 2) is None
    first, last = strict.check_result("bad", 4, 1), strict.check_result("bad", 5, 2)
    assert strict.after_error(first, 4, 3, clock) == (2 * SECOND, False, True)
    assert (strict.after_error(last, 5, 3, clock), consumed) == (GIVE_UP, [(4, "bad")])


def waits_until(due, clock, make_error=lambda error: error):
    """Return the waits of work that a limiter rejects until `due` seconds have passed."""
    rejections, waits = RejectionBackoff(clock), []
    while sum(waits) < due:
        error = make_error(seawall.RequestNotPermitted(retry_after=due - sum(waits)))
        waits.append(rejections.wait(error, len(waits)) / SECOND)
    return waits


def wrapped(error):
    wrapper = RuntimeError()
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize("make_error", [lambda error: error, wrapped])
def test_a_limiter_is_asked_again_long_before_its_retry_after(clock, make_error):
    clock.random = lambda: 0

    assert waits_until(1200, clock, make_error) == [5, 20, 80, 300, 300, 300, 195]


@pytest.mark.parametrize("random", [0, 1])
@pytest.mark.parametrize("due", [6, 60, 6106, 86_400])
def test_asking_again_does_not_make_the_work_late(clock, due, random):
    clock.random = lambda: random

    assert sum(waits_until(due, clock)) <= due + min(due / 10, 30) * random


def test_any_other_long_wait_is_obeyed_with_little_jitter(clock):
    clock.random = lambda: 1

    assert RejectionBackoff(clock).wait(seawall.Rejected(retry_after=86_400), 0) == 86_430 * SECOND


def test_in_a_group_only_a_services_wait_is_obeyed(clock):
    throttled = seawall.clients.BadStatus(status_code=429, retry_after=3600)
    error = ExceptionGroup("", [throttled, seawall.RequestNotPermitted(retry_after=80_000)])

    assert JOBS.after_error(error, 1, 0, clock).wait == 3600 * SECOND


def until_noon(kind):
    """An error whose `Retry-After` is a date, 12 hours after the start of a manual clock."""
    error = kind("no")
    error.response = SimpleNamespace(headers={"Retry-After": "Thu, 01 Jan 1970 12:00:00 GMT"})
    return error


def test_a_retry_after_that_is_a_date_counts_from_the_workers_clock(clock):
    clock.random = lambda: 0
    clock.advance(12 * 3600 - 100)

    assert JOBS.after_error(until_noon(ConnectionError), 1, 0, clock).wait == 100 * SECOND
    assert RejectionBackoff(clock).wait(until_noon(seawall.CallNotPermitted), 0) == 100 * SECOND


def test_short_rejections_are_spread_as_if_they_took_a_tenth_of_a_second(clock):
    clock.random = Script(0, 0, 1)
    spreading, error = RejectionBackoff(clock), seawall.Rejected(retry_after=0.01)
    spreading.successes = 1

    waits = [spreading.wait(error, 0) / MILLISECOND for _ in range(14)]

    # One success in 100 ms, and at most eight times that after a first rejection.
    assert (round(waits[1]), waits[-1]) == (10 + round(100 / 1.5), 800)


def test_a_group_with_an_open_breaker_is_not_spread_nor_is_the_longest_backoff(clock):
    clock.random = lambda: 0
    spreading = RejectionBackoff(clock)
    spreading.successes = 1
    group = ExceptionGroup("both", [rejection(), rejection(seawall.CallNotPermitted)])

    waits = [spreading.wait(*each) for each in [(group, 0), (rejection(), 99), (rejection(), 0)]]

    assert waits == [SECOND, 300 * SECOND, SECOND]


def test_a_bug_beside_an_outage_spends_an_attempt(clock):
    group = ExceptionGroup("both", [ConnectionError(), KeyError()])

    assert not JOBS.after_error(group, 1, 0, clock).transient


@pytest.mark.parametrize(("wait", "sleeps"), [(0, []), (2, [2])])
def test_a_retrys_manual_clock_does_all_the_waiting(clock, wait, sleeps):
    retry = seawall.Retry("r", wait_duration=wait, retry_exceptions=[KeyError], clock=clock)

    decision = JOBS.unless(retry).after_error(SystemExit(), 1, 0, clock)

    assert (decision.wait, clock.sleeps) == (0, sleeps)
