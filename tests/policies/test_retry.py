import asyncio
import logging
import sqlite3
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall import events
from seawall.policies.backoff import backoff
from seawall.testing import ManualClock
from tests.support.calls import Script, record, types_of


@pytest.fixture
def retry(clock):
    return lambda **settings: seawall.Retry("r", clock=clock, **settings)


def test_the_caller_gets_the_last_error_itself(retry, mode, clock):
    last = OSError("third")
    script = Script(OSError("first"), OSError("second"), last)

    with pytest.raises(OSError) as raised:
        mode.call(retry(), script)

    assert raised.value is last
    assert last.__context__ is None
    assert clock.sleeps == [0.5, 0.5]


def test_arguments_reach_every_attempt(retry, mode):
    seen = []

    def work(a, *, b):
        seen.append((a, b))
        return Script(OSError() if len(seen) < 3 else "ok")()

    assert mode.call(retry(), work, 1, b=2) == "ok"
    assert seen == [(1, 2)] * 3


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_interruptions_are_never_retried(retry, mode, error):
    policy = retry(retry_exceptions=[BaseException], retry_exception_predicate=lambda error: True)
    script = Script(error())

    with pytest.raises(error):
        mode.call(policy, script)

    assert script.calls == 1
    assert policy.metrics.failed_calls_without_retry == 0


def test_cancelling_a_task_in_its_wait_ends_the_retry():
    script = Script(OSError())

    @seawall.Retry("r", wait_duration="1h")
    async def work():
        script()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(work(), 0.01))

    assert script.calls == 1


def test_a_permanent_error_is_raised_at_once(retry, mode):
    class Declined(seawall.PermanentError):
        pass

    script = Script(Declined())

    with pytest.raises(Declined):
        mode.call(retry(retry_exceptions=Declined), script)

    assert script.calls == 1


@pytest.mark.parametrize(
    ("error", "calls"), [(KeyError(), 3), (OSError(7, ""), 3), (OSError(8, ""), 1)]
)
def test_the_list_and_the_predicate_each_make_an_error_retryable(retry, error, calls):
    policy = retry(
        retry_exceptions=[LookupError], retry_exception_predicate=lambda error: error.errno == 7
    )
    script = Script(error)

    with pytest.raises(type(error)):
        policy.call(script)

    assert script.calls == calls


def test_a_wait_function_sees_the_attempt_and_its_outcome(retry, mode, clock):
    waits = {(1, "bad"): "250ms", (2, "OSError"): timedelta(seconds=2), (3, "bad"): 0.125}

    def wait(attempt, outcome):
        return waits[attempt, outcome if outcome == "bad" else type(outcome).__name__]

    policy = retry(max_attempts=4, interval_bi_function=wait, result_predicate="bad".__eq__)

    assert mode.call(policy, Script("bad", OSError(), "bad", "ok")) == "ok"
    assert clock.sleeps == [0.25, 2, 0.125]


def test_a_wait_function_that_returns_nonsense_is_named(retry):
    with pytest.raises(seawall.ConfigError, match="interval_bi_function is -1"):
        retry(interval_bi_function=lambda attempt, outcome: -1).call(Script(OSError()))


def test_discarded_results_are_consumed_but_not_the_last(retry, mode):
    consumed = []
    policy = retry(
        result_predicate=lambda result: True,
        consume_result_before_retry_attempt=lambda *seen: consumed.append(seen),
    )

    assert mode.call(policy, Script("a", "b", "c")) == "c"
    assert consumed == [(1, "a"), (2, "b")]


def test_failing_after_max_attempts_is_counted_once(retry, mode):
    policy = retry(result_predicate=lambda result: True, fail_after_max_attempts=True)
    heard = record(policy)

    with pytest.raises(seawall.MaxRetriesExceeded) as raised:
        mode.call(policy, Script("bad"))

    assert (raised.value.attempts, raised.value.result) == (3, "bad")
    assert types_of(heard) == ["RETRY", "RETRY", "ERROR"]
    assert policy.metrics.failed_calls_with_retry == 1
    with pytest.raises(OSError):
        mode.call(policy, Script(OSError()))


def test_backoff_needs_no_wait_duration_and_its_cap_no_multiplier(retry, clock):
    policy = retry(max_attempts=5, enable_exponential_backoff=True, exponential_max_wait_duration=1)

    policy.call(Script(*[OSError()] * 4, "ok"))

    assert clock.sleeps == [0.5, 0.75, 1, 1]


@pytest.mark.parametrize(("cap", "expected"), [(30, 30), (None, 36_500 * 86_400)])
def test_the_wait_for_attempt_10000_is_the_cap(retry, clock, cap, expected):
    settings = retry(enable_exponential_backoff=True, exponential_backoff_multiplier=1000).settings

    assert backoff(settings, 1, cap, 10_000, clock.random) == expected * 10**9


@given(st.integers(1, 5000), st.floats(0, 0.99), st.integers(1, 12), st.integers())
def test_randomized_waits_stay_around_the_grown_wait_and_under_the_cap(base, factor, n, seed):
    settings = seawall.Retry(
        "r",
        enable_exponential_backoff=True,
        exponential_backoff_multiplier=2,
        enable_randomized_wait=True,
        randomized_wait_factor=factor,
    ).settings
    grown = base * 2 ** (n - 1)

    millis = backoff(settings, base / 1000, 60, n, ManualClock(seed=seed).random) / 10**6

    assert min(grown * (1 - factor) - 1, 60_000) <= millis <= min(grown * (1 + factor) + 1, 60_000)
    assert millis >= 1


def test_randomized_waits_cover_their_range(retry, clock):
    policy = retry(max_attempts=501, wait_duration=2, enable_randomized_wait=True)

    policy.call(Script(*[OSError()] * 500, "ok"))

    assert 1 <= min(clock.sleeps) < 1.1
    assert 2.9 < max(clock.sleeps) <= 3


@pytest.mark.parametrize(
    ("listed", "calls"),
    [((), 1), ((Exception,), 1), ((seawall.CallNotPermitted,), 3), ((seawall.Rejected,), 3)],
)
def test_an_open_breaker_is_retried_only_when_named(retry, mode, listed, calls):
    script = Script(seawall.CallNotPermitted(retry_after=60.5))

    with pytest.raises(seawall.CallNotPermitted):
        mode.call(retry(retry_exceptions=listed), script)

    assert script.calls == calls


@pytest.mark.parametrize(("asked", "sleeps"), [(None, [0.5]), (0.1, [0.5]), (60, [60]), (61, [])])
def test_a_rejection_is_retried_no_sooner_than_it_asks(retry, mode, clock, asked, sleeps):
    with pytest.raises(seawall.RequestNotPermitted):
        mode.call(retry(max_attempts=2), Script(seawall.RequestNotPermitted(retry_after=asked)))

    assert clock.sleeps == sleeps


def asking(seconds):
    return seawall.RequestNotPermitted(retry_after=seconds)


@pytest.mark.parametrize(
    ("outcome", "retry_after", "sleeps"),
    [
        (
            ExceptionGroup("", [asking(7), asking(3), seawall.CallNotPermitted(retry_after=9)]),
            None,
            [7],
        ),
        (asking(7), lambda error: 30, [7]),
        (SimpleNamespace(headers={"Server": "nginx"}), None, [0.5]),
    ],
    ids=["group", "rejection", "response"],
)
def test_which_request_to_wait_counts(retry, clock, caplog, outcome, retry_after, sleeps):
    retry(result_predicate=bool, retry_after=retry_after).call(Script(outcome, None))

    assert (clock.sleeps, caplog.messages) == (sleeps, [])


def test_no_wait_starts_that_would_pass_the_deadline(retry, mode, clock):
    limiter = seawall.TimeLimiter("t", timeout_duration=2, clock=clock)

    with pytest.raises(KeyError):
        mode.call(seawall.Pipeline(limiter, retry(max_attempts=9)), Script(KeyError()))

    assert clock.sleeps == [0.5, 0.5, 0.5]


def test_events_and_metrics(retry, mode):
    policy, error = retry(ignore_exceptions=KeyError), OSError()
    heard = record(policy)

    mode.call(policy, Script("ok"))
    mode.call(policy, Script(error, "ok"))
    for failing in (Script(error), Script(error, KeyError())):
        with pytest.raises((OSError, KeyError)):
            mode.call(policy, failing)

    assert heard[:2] == [
        events.RetryScheduled("r", 0, attempts=1, wait=0.5, error=error, result=None),
        events.RetrySuccess("r", 0.5, attempts=1, error=error),
    ]
    assert types_of(heard[2:]) == ["RETRY", "RETRY", "ERROR", "RETRY", "IGNORED_ERROR"]
    metrics = policy.metrics
    assert (metrics.successful_calls_without_retry, metrics.successful_calls_with_retry) == (1, 1)
    assert (metrics.failed_calls_without_retry, metrics.failed_calls_with_retry) == (1, 1)


def test_giving_up_is_logged_without_the_errors_text(retry, caplog):
    with caplog.at_level(logging.WARNING, "seawall"), pytest.raises(OSError):
        retry().call(Script(OSError("postgres://app:hunter2@db")))

    assert "retry 'r' gave up on OSError at attempt 3" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_result_predicate_added_later_reaches_decorated_functions(retry, mode):
    policy, script = retry(), Script("bad", "bad", "ok")
    guarded = policy(mode.function(script))
    assert mode.run(guarded) == "bad"

    policy.update(result_predicate="bad".__eq__)

    assert mode.run(guarded) == "ok"


def each_attempt(policy, mode, body):
    async def main():
        async for attempt in policy:
            with attempt:
                body(attempt)

    if mode.is_async:
        return asyncio.run(main())
    for attempt in policy:
        with attempt:
            body(attempt)


def test_each_attempt_of_a_block_has_its_own_transaction(retry, mode, clock):
    database = sqlite3.connect(":memory:")
    database.execute("create table paid (attempt)")

    def pay(attempt):
        with database:
            database.execute("insert into paid values (?)", [attempt.number])
            if attempt.number < 3:
                raise OSError

    each_attempt(retry(), mode, pay)

    assert database.execute("select * from paid").fetchall() == [(3,)]
    assert clock.sleeps == [0.5, 0.5]
    database.close()


def test_a_block_raises_its_last_error(retry, mode):
    with pytest.raises(KeyError, match="3"):
        each_attempt(retry(), mode, lambda attempt: {}[attempt.number])


def test_a_block_can_offer_a_result(retry, mode):
    script = Script("bad", "ok")

    each_attempt(retry(result_predicate="bad".__eq__), mode, lambda at: at.set_result(script()))

    assert script.calls == 2
    each_attempt(retry(result_predicate=lambda result: True), mode, lambda attempt: script())
    assert script.calls == 3


def test_nested_blocks_count_their_own_attempts(retry):
    policy, seen = retry(max_attempts=2), []

    with pytest.raises(OSError):
        for outer in policy:
            with outer:
                for inner in policy:
                    with inner:
                        seen.append((outer.number, inner.number))
                        raise OSError

    assert seen == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_returning_from_a_block_counts_as_success(retry):
    policy = retry()

    def first():
        for attempt in policy:
            with attempt:
                return attempt.number

    assert first() == 1
    assert policy.metrics.successful_calls_without_retry == 1


def test_a_loop_without_its_with_block_says_so(retry):
    with pytest.raises(RuntimeError, match="with attempt"):
        list(retry())
