"""What bounds a retry besides its attempts: budgets, total time, and the other side's wishes."""

import asyncio
import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall import events
from seawall.core.classify import seconds_asked
from seawall.policies.repeatable import Repeatable
from seawall.simulation import Scenario, simulate
from seawall.testing import ManualClock
from tests.support.calls import Script, record


@pytest.fixture
def retry(clock):
    return lambda **settings: seawall.Retry("r", clock=clock, **settings)


@pytest.fixture
def budget(clock):
    return seawall.RetryBudget("b", clock=clock, max_burst=5)


def fail(call, times):
    for _ in range(times):
        with contextlib.suppress(OSError):
            call()


def test_in_a_total_outage_retries_stay_in_budget_and_first_attempts_run(mode, retry, budget):
    """resilience4j#172, and failsafe-go#106: it must also work for one call at a time."""
    guard, script = retry(budget=budget, wait_duration=0), Script(error := OSError())
    denials = record(budget)

    for _ in range(200):
        before = script.calls
        with pytest.raises(OSError) as raised:
            mode.call(guard, script)
        assert raised.value is error
        assert script.calls > before

    # The first call finds the budget full, and so earns nothing.
    assert script.calls == 200 + 5 + 199 // 5
    assert (budget.metrics.calls, budget.metrics.permitted_attempts) == (200, 44)
    assert budget.metrics.denied_attempts == len(denials) > 0
    assert {each.spender for each in denials} == {"r"}


def test_successes_save_up_no_more_than_the_burst(retry, budget):
    guard, script = retry(budget=budget, wait_duration=0, max_attempts=100), Script(OSError())
    for _ in range(1000):
        guard.call(int)

    fail(guard(script), 1)

    assert script.calls == 1 + 5


def test_a_quiet_service_earns_by_time(clock, retry, budget):
    guard = retry(budget=budget, wait_duration=0, max_attempts=100)
    fail(guard(Script(OSError())), 1)
    assert budget.metrics.available_attempts == 0

    clock.advance(2)

    assert guard.call(Script(OSError(), OSError(), "answer")) == "answer"


def test_a_budget_earns_and_refunds_exactly(clock):
    budget = seawall.RetryBudget("b", clock=clock, max_burst=200)
    clock.advance(500)
    assert sum(budget.try_spend("r") for _ in range(300)) == 200

    clock.advance(100)
    assert sum(budget.try_spend("r") for _ in range(300)) == 100

    for _ in range(100):
        budget.refund()
    assert (budget.metrics.available_attempts, budget.metrics.permitted_attempts) == (100, 200)


def test_nothing_is_spent_on_an_attempt_that_is_not_made(retry, budget):
    fail(retry(budget=budget, max_total_duration=0.1)(Script(OSError())), 1)
    fail(retry(budget=budget, ignore_exceptions=OSError)(Script(OSError())), 1)

    assert (budget.metrics.calls, budget.metrics.permitted_attempts) == (2, 0)


def test_a_budget_given_later_reaches_decorated_functions(mode, retry, budget, caplog):
    guard = retry(wait_duration=0, max_attempts=100)
    guarded = guard(mode.function(script := Script("answer", OSError())))
    mode.run(guarded)
    guard.update(budget=budget)

    fail(lambda: mode.run(guarded), 1)

    assert script.calls == 1 + 1 + 5
    assert caplog.messages[0].endswith("at attempt 6: retry budget 'b' is spent")


def test_nested_policies_earn_once_for_a_call(mode, clock, retry, budget):
    hedge = seawall.Hedge("h", clock=clock, delay=60, budget=budget)
    outer, inner = (retry(budget=budget, wait_duration=0) for _ in range(2))
    guarded = outer(hedge(inner(mode.function(script := Script(OSError())))))

    fail(lambda: mode.run(guarded), 100)

    assert budget.metrics.calls == 100
    assert script.calls == 100 + 5 + 99 // 5


def test_a_retried_block_earns_once_too(retry, budget):
    for attempt in retry(budget=budget):
        with attempt:
            retry(budget=budget).call(int)
    retry(budget=budget).call(int)

    assert budget.metrics.calls == 2


def test_a_task_that_outlives_the_call_earns_for_itself(retry, budget):
    guard = retry(budget=budget)

    async def spawn():
        return [asyncio.create_task(guard.call_async(asyncio.sleep, 0))]

    async def main():
        await asyncio.gather(*await guard.call_async(spawn))

    asyncio.run(main())

    assert budget.metrics.calls == 2


def test_threads_cannot_overspend(retry, budget):
    guarded = retry(budget=budget, wait_duration=0)(Script(OSError()))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: fail(guarded, 100), range(8)))

    assert budget.metrics.calls == 800
    assert 140 <= budget.metrics.permitted_attempts <= 5 + 160


@pytest.mark.parametrize("rate", [10, 200])
def test_by_default_an_outage_adds_at_most_a_quarter(rate):
    def build(clock):
        return seawall.Retry("r", clock=clock, budget=seawall.RetryBudget("b", clock=clock))

    total = simulate(build, Scenario("down", rate=rate, error_rate=100, duration=1200 / rate)).total

    assert 1.15 < total.load / total.offered <= 1.25


def test_a_budget_is_no_guard(budget):
    for misuse in (budget, budget.call, seawall.Pipeline(budget)):
        with pytest.raises(TypeError, match="Give it to a Retry or a Hedge as budget="):
            misuse(int)


def test_the_total_duration_counts_attempts_and_waits(mode, clock, retry):
    def slow_failure():
        starts.append(clock.elapsed)
        clock.advance(2)
        raise OSError

    starts, guard = [], retry(max_attempts=100, wait_duration=1, max_total_duration=9)
    clock.advance(100)

    fail(lambda: mode.call(guard, slow_failure), 1)

    assert (starts, clock.elapsed) == ([100, 103, 106], 108)


def test_full_jitter_spreads_waits_from_zero_to_the_cap(clock, retry):
    """stamina#104: the exponent overflowed at attempt 1,025."""
    backoff = {"enable_exponential_backoff": True, "exponential_max_wait_duration": 30}
    fail(retry(max_attempts=10_001, **backoff)(Script(OSError())), 1)
    assert clock.sleeps[9999] == 30

    clock.sleeps.clear()
    fail(retry(max_attempts=2000, enable_full_jitter=True, **backoff)(Script(OSError())), 1)

    first, capped = clock.sleeps[0], clock.sleeps[20:]
    assert first < 0.5
    assert min(capped) < 0.3
    assert 29.7 < max(capped) < 30
    assert sum(capped) / len(capped) == pytest.approx(15, abs=1)


@pytest.mark.parametrize(
    ("header", "sleeps"),
    [
        ("2", [2]),
        ("Thu, 01 Jan 1970 00:00:07 GMT", [7]),
        ("0", [0.5]),
        (None, [0.5]),
        ("soon", [0.5]),
        ("60", [60]),
        ("61", []),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:10],
)
def test_retry_after_is_honoured_up_to_the_ceiling(mode, clock, retry, header, sleeps):
    """tenacity#461."""
    guard = retry(max_attempts=2, retry_after=lambda error: error.args[0])

    with pytest.raises(OSError):
        mode.call(guard, Script(OSError(header)))

    assert clock.sleeps == sleeps


def test_retry_after_past_the_deadline_fails_at_once(mode, clock, retry):
    limiter = seawall.TimeLimiter("t", clock=clock, timeout_duration=5, inline=True)
    guard = seawall.Pipeline(limiter, retry(retry_after=lambda error: 10))

    with pytest.raises(ConnectionError):
        mode.call(guard, Script(ConnectionError()))

    assert clock.sleeps == []


def test_retry_after_reads_results_and_is_not_jittered_away(clock, retry):
    guard = retry(result_predicate=bool, retry_after=lambda result: result, enable_full_jitter=True)
    scheduled = record(guard, events.RetryScheduled)

    assert guard.call(Script(3, timedelta(seconds=4), None)) is None
    assert [each.wait for each in scheduled] == clock.sleeps == [3, 4]


def test_a_retry_after_that_raises_does_not_hide_the_error(clock, retry, caplog):
    with pytest.raises(ConnectionError):
        retry(max_attempts=2, retry_after=lambda e: e.response).call(Script(ConnectionError()))

    assert clock.sleeps == [0.5]
    assert caplog.messages[0] == "retry_after raised AttributeError for a ConnectionError"


class Request(Script, Repeatable):
    safe = True

    def may_repeat(self):
        return self.safe

    def asked_wait(self, outcome):
        return 4


@pytest.mark.parametrize("failure", [OSError(), 503])
def test_a_call_can_forbid_its_repetition_or_ask_for_a_wait(clock, retry, budget, failure):
    guard = retry(budget=budget, result_predicate=lambda status: status == 503)
    payment = Request(failure, 200)
    payment.safe = False

    fail(lambda: guard.call(payment), 1)

    assert (payment.calls, budget.metrics.permitted_attempts) == (1, 0)
    assert guard.metrics.failed_calls_without_retry == isinstance(failure, OSError)
    assert guard.call(Request(failure, 200)) == 200
    assert clock.sleeps == [4]


NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 120 ", 120),
        (b"1.5", 1.5),
        ("250ms", 0.25),
        ("Tue, 01 Jan 2030 00:00:30 GMT", 30),
        ("Tuesday, 01-Jan-30 00:00:30 GMT", 30),
        ("Tue Jan  1 00:00:30 2030", 30),
        ("Mon, 31 Dec 2029 00:00:00 GMT", 0),
        (NOW + timedelta(seconds=9), 9),
        (10**400, math.inf),
        *((each, None) for each in ("", "-5", "-5s", "nan", "1e3", "٣", math.nan, -1, True, [])),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_counts_as_a_wait(value, seconds):
    assert seconds_asked(value, NOW.timestamp()) == seconds


@given(st.text() | st.binary() | st.from_regex(r"Tue, \d+ Jan \d+ \d+:\d+ [+-]\d+", fullmatch=True))
def test_no_header_raises_or_gives_a_negative_wait(header):
    seconds = seconds_asked(header, NOW.timestamp())

    assert seconds is None or seconds >= 0


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 900))), st.integers(0, 100))
def test_no_history_spends_more_than_it_earned(calls, percent):
    clock = ManualClock()
    budget = seawall.RetryBudget("b", clock=clock, percent_of_calls=percent, max_burst=2)
    guard = seawall.Retry("r", clock=clock, budget=budget, wait_duration=0)
    for failures, millis in calls:
        clock.advance(millis / 1000)
        fail(guard(Script(*[OSError()] * failures, "answer")), 1)

    assert budget.metrics.permitted_attempts <= 2 + len(calls) * percent / 100 + clock.elapsed
