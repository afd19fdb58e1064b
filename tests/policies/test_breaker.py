import asyncio
import logging
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall import events
from seawall.testing import ManualClock
from tests.support.calls import Script, record, settle, types_of


@pytest.fixture
def breaker(clock):
    usual = {
        "sliding_window_size": 2,
        "wait_duration_in_open_state": 10,
        "permitted_number_of_calls_in_half_open_state": 2,
    }
    return lambda **settings: seawall.CircuitBreaker("b", clock=clock, **usual | settings)


def fail(policy, times=1, error=OSError):
    for _ in range(times):
        with pytest.raises(error):
            policy.call(Script(error()))


def succeed(policy, times=1):
    for _ in range(times):
        policy.call(int)


def half_open(policy):
    policy.transition_to("OPEN")
    policy.transition_to("HALF_OPEN")
    return policy


def test_failures_open_it_and_a_rejection_says_for_how_long(breaker, mode, clock):
    policy, script = breaker(), Script(OSError())
    for _ in range(2):
        with pytest.raises(OSError):
            mode.call(policy, script)
    clock.advance(4)

    with pytest.raises(seawall.CallNotPermitted, match="'b' is OPEN for another 6s") as raised:
        mode.call(policy, script)

    assert (raised.value.policy, raised.value.retry_after, script.calls) == ("b", 6, 2)


def test_a_block_is_recorded_like_a_call(breaker, mode):
    policy = breaker(record_result_predicate=lambda result: True)

    mode.block(policy.guard(), int)
    with pytest.raises(OSError):
        mode.block(policy.guard(), Script(OSError()))

    assert (policy.metrics.failure_rate, policy.state) == (50, "OPEN")


@pytest.mark.parametrize("kind", ["COUNT_BASED", "TIME_BASED"])
def test_each_result_is_judged_once_however_many_successes_came_before(breaker, kind):
    judged = []
    policy = breaker(
        sliding_window_type=kind,
        minimum_number_of_calls=2,
        failure_rate_threshold=10,
        record_result_predicate=lambda result: judged.append(result) or result == "bad",
    )

    for result in (results := [*"123456", "bad"]):
        policy.call(str, result)

    assert (judged, policy.state, policy.metrics.total_successful.count) == (results, "OPEN", 6)


def test_a_success_that_is_judged_after_the_breaker_opened_stays_out_of_its_window(breaker):
    policy = breaker(
        sliding_window_size=9,
        record_result_predicate=lambda result: result and policy.transition_to("OPEN") and False,
    )
    succeed(policy, 3)

    policy.call(str, "opens it")

    assert (policy.state, policy.metrics.buffered_calls) == ("OPEN", 3)


def test_a_bad_result_is_a_failure_and_is_still_returned(breaker, mode):
    policy = breaker(sliding_window_size=9, record_result_predicate=lambda result: result != "ok")

    assert [mode.call(policy, Script(each)) for each in ("bad", None, "ok")] == ["bad", None, "ok"]
    assert policy.metrics.failed_calls == 1


def test_predicates_add_to_the_lists(breaker):
    policy = breaker(
        sliding_window_size=9,
        record_exceptions=OSError,
        record_failure_predicate=lambda error: isinstance(error, LookupError),
        ignore_exception_predicate=lambda error: isinstance(error, KeyError),
    )

    for error in (OSError, IndexError, KeyError, ValueError):
        fail(policy, error=error)

    assert (policy.metrics.failed_calls, policy.metrics.successful_calls) == (2, 1)


@pytest.mark.parametrize("rejection", [seawall.RequestNotPermitted, seawall.BulkheadFull])
def test_rejections_by_limiters_and_bulkheads_count_only_when_named(breaker, rejection):
    plain, broad = breaker(), breaker(record_exceptions=Exception)
    named = breaker(record_exceptions=rejection)

    for policy in (plain, broad, named):
        fail(policy, error=rejection)

    assert [each.metrics.buffered_calls for each in (plain, broad, named)] == [0, 0, 1]
    assert named.metrics.failed_calls == 1


def test_a_late_result_counts_only_in_the_state_that_admitted_it(breaker, clock):
    policy = breaker(permitted_number_of_calls_in_half_open_state=1)
    moves = record(policy, events.CircuitBreakerStateTransition)
    with policy.guard():
        with suppress(OSError), policy.guard():
            with policy.guard():
                fail(policy, 2)
            assert policy.metrics.failure_rate == 100
            policy.transition_to("HALF_OPEN")
            raise OSError
        assert policy.state == "HALF_OPEN"

    assert [move.to_state for move in moves] == ["OPEN", "HALF_OPEN"]
    assert policy.metrics.buffered_calls == 0


def test_a_success_cannot_open_a_breaker_that_has_left_its_state_meanwhile(breaker):
    policy = breaker(sliding_window_size=3)
    fail(policy, 2)
    policy.subscribe(lambda _: policy.transition_to("DISABLED"), events.CircuitBreakerSuccess)

    succeed(policy)

    assert policy.state == "DISABLED"


@pytest.mark.parametrize(
    ("state", "seconds", "text", "retry_after"),
    [
        ("OPEN", 10, "OPEN for another 1ns", 1e-9),
        ("FORCED_OPEN", 10, "FORCED_OPEN", None),
        ("HALF_OPEN", 61, "HALF_OPEN and has admitted all of its probes", None),
    ],
)
def test_what_a_rejection_says(breaker, clock, state, seconds, text, retry_after):
    policy = breaker(initial_state=state, max_wait_duration_in_half_open_state=99)
    with ExitStack() as probes, pytest.raises(seawall.CallNotPermitted) as raised:
        for pause in (0, 0, seconds) if state == "HALF_OPEN" else (seconds,):
            clock.advance(pause)
            probes.enter_context(policy.guard())

    assert str(raised.value) == f"circuit breaker 'b' is {text}"
    assert raised.value.retry_after == retry_after


def test_failed_probes_emit_a_transition_and_no_exceeded_rate(breaker):
    policy = half_open(breaker())
    received = record(policy)

    fail(policy, 2)

    assert types_of(received) == ["ERROR", "ERROR", "STATE_TRANSITION"]


def test_probes_are_counted_in_total_not_at_a_time(breaker):
    policy = half_open(breaker())

    with policy.guard():
        succeed(policy)
        with pytest.raises(seawall.CallNotPermitted, match="probes"):
            policy.call(int)

    assert policy.state == "CLOSED"


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, seawall.BulkheadFull])
def test_a_probe_that_tells_nothing_returns_its_permit(breaker, error):
    policy = half_open(breaker(ignore_exceptions=KeyError))

    fail(policy, 5, error)
    succeed(policy, 2)

    assert policy.state == "CLOSED"


def test_a_cancelled_probe_returns_its_permit(breaker):
    policy = half_open(breaker(permitted_number_of_calls_in_half_open_state=1))

    async def main():
        probe = asyncio.create_task(policy.call_async(asyncio.Event().wait))
        await settle()
        probe.cancel()
        await asyncio.wait([probe])

    asyncio.run(main())

    assert (policy.state, policy.metrics.buffered_calls) == ("HALF_OPEN", 0)
    succeed(policy)
    assert policy.state == "CLOSED"


def test_a_predicate_that_raises_does_not_block_the_half_open_state(breaker):
    policy = half_open(breaker(record_result_predicate=lambda result: result.status))

    for _ in range(3):
        with pytest.raises(AttributeError):
            policy.call(int)


@pytest.mark.parametrize("target", ["OPEN", "CLOSED"])
def test_a_half_open_phase_that_runs_out_of_time_ends(breaker, clock, target):
    policy = half_open(
        breaker(
            max_wait_duration_in_half_open_state=5, transition_to_state_after_wait_duration=target
        )
    )

    clock.advance("4999ms")
    assert policy.state == "HALF_OPEN"
    clock.advance("1ms")
    assert policy.state == target


def test_reset_leaves_no_timer_behind(breaker, clock):
    policy = half_open(breaker(max_wait_duration_in_half_open_state=5))

    policy.reset()
    clock.advance(60)

    assert policy.state == "CLOSED"


def test_timed_transitions_follow_one_another_while_nobody_looks(breaker, clock):
    policy = breaker(
        automatic_transition_from_open_to_half_open_enabled=True,
        max_wait_duration_in_half_open_state=5,
        initial_state="open",
    )

    clock.advance(10 + 5 + 9)
    assert policy.state == "OPEN"
    clock.advance(1)
    assert policy.state == "HALF_OPEN"

    moves = record(policy)
    clock.advance("3650d")
    assert (state := policy.state) in ("OPEN", "HALF_OPEN")
    clock.advance(4)
    assert policy.state == state
    assert len(moves) < 50


def open_waits(policy, clock, count):
    waits = []
    fail(policy, 2)
    for _ in range(count):
        with pytest.raises(seawall.CallNotPermitted) as raised:
            policy.call(int)
        waits.append(raised.value.retry_after)
        clock.advance(waits[-1] + 0.001)
        fail(policy, 2)
    return waits


def test_the_open_wait_grows_to_its_cap_and_starts_over_after_closing(breaker, clock):
    policy = breaker(
        enable_exponential_backoff=True, exponential_max_wait_duration_in_open_state=30
    )

    assert open_waits(policy, clock, 5) == [10, 15, 22.5, 30, 30]
    policy.reset()
    assert open_waits(policy, clock, 1) == [10]


def test_a_breaker_that_starts_open_has_the_first_wait(breaker):
    with pytest.raises(seawall.CallNotPermitted, match="another 10s"):
        breaker(initial_state="OPEN", enable_exponential_backoff=True).call(int)


def test_the_open_wait_can_be_randomized(breaker, clock):
    waits = open_waits(breaker(enable_randomized_wait=True), clock, 20)

    assert len(set(waits)) > 15
    assert all(5 <= wait <= 15 for wait in waits)


def test_thresholds_compare_as_in_resilience4j(breaker):
    policy = breaker(sliding_window_size=3, failure_rate_threshold=66.666667)

    succeed(policy)
    fail(policy, 2)

    assert policy.state == "OPEN"


def test_no_threshold_is_so_low_that_healthy_calls_reach_it(breaker):
    policy = breaker(failure_rate_threshold=1e-60, slow_call_rate_threshold=1e-60)

    succeed(policy, 3)

    assert policy.state == "CLOSED"


def test_events_come_in_resilience4js_order(breaker, clock, mode):
    policy = breaker(ignore_exceptions=KeyError, slow_call_duration_threshold=1)
    received, error = record(policy), OSError()

    def slowly_fail():
        clock.advance(2)
        raise error

    for work in (lambda: clock.advance(3), Script(KeyError()), slowly_fail, int):
        with suppress(Exception):
            mode.call(policy, work)
    policy.reset()

    assert received == [
        events.CircuitBreakerSuccess("b", 3, 3),
        events.CircuitBreakerIgnoredError("b", 3, 0, received[1].error),
        events.CircuitBreakerError("b", 5, 2, error),
        events.CircuitBreakerFailureRateExceeded("b", 5, 50),
        events.CircuitBreakerSlowCallRateExceeded("b", 5, 100),
        events.CircuitBreakerStateTransition("b", 5, "CLOSED", "OPEN"),
        events.CircuitBreakerNotPermitted("b", 5),
        events.CircuitBreakerStateTransition("b", 5, "OPEN", "CLOSED"),
        events.CircuitBreakerReset("b", 5),
    ]


def test_metrics_only_reports_each_threshold_once_and_never_opens(breaker):
    policy = breaker(initial_state="metrics-only")
    received = record(policy, events.CircuitBreakerFailureRateExceeded)

    fail(policy, 5)

    assert (policy.state, len(received)) == ("METRICS_ONLY", 1)


def test_disabled_and_forced_open_are_silent_but_reach_the_totals(breaker):
    policy = breaker(initial_state="DISABLED")
    received = record(policy)

    fail(policy, 3)
    succeed(policy)
    policy.transition_to(seawall.State.FORCED_OPEN)
    with pytest.raises(seawall.CallNotPermitted) as raised:
        policy.call(int)

    metrics = policy.metrics
    assert types_of(received) == ["STATE_TRANSITION"]
    assert raised.value.retry_after is None
    assert (metrics.total_failed.count, metrics.total_successful.count) == (3, 1)
    assert (metrics.buffered_calls, metrics.total_not_permitted) == (0, 1)


def test_totals_time_every_call_and_forget_an_old_longest(breaker, clock):
    policy = breaker()
    for seconds in (1, 3, 2):
        policy.call(clock.advance, seconds)

    totals = policy.metrics.total_successful
    assert (totals.count, totals.seconds, totals.longest) == (3, 6, 3)
    clock.advance(61)
    policy.call(clock.advance, 1)
    assert policy.metrics.total_successful.longest == 1


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("window", [{}, {"sliding_window_size": 9, "minimum_number_of_calls": 1}])
def test_the_longest_call_is_reported_for_a_minute_more(breaker, clock, key, window):
    policy, longest = breaker(**window), []
    guard = policy.for_key(key) if key else policy
    for seconds in (3, 1, 1, 1):
        guard.call(clock.advance, seconds)

    for pause in (0, 58, 0, 56):
        clock.advance(pause)
        longest.append(policy.metrics.total_successful.longest)
        guard.call(clock.advance, 1)

    totals = policy.metrics.total_successful
    assert (longest, totals.count, totals.seconds) == ([3, 3, 1, 1], 8, 10)


@pytest.mark.parametrize("judge", [None, bool])
def test_every_success_tells_its_duration(breaker, clock, judge):
    policy = breaker(record_result_predicate=judge)
    received = record(policy)

    for seconds in (3, 1, 2):
        policy.call(clock.advance, seconds)

    assert [(each.type, each.duration) for each in received] == [
        ("SUCCESS", it) for it in (3, 1, 2)
    ]


def test_a_change_of_state_is_logged(breaker, caplog):
    with caplog.at_level(logging.WARNING, "seawall"):
        fail(breaker(), 2)

    assert "circuit breaker 'b' went from CLOSED to OPEN" in caplog.text


@pytest.mark.parametrize("state", ["HALF_OPEN", "ajar"])
def test_an_impossible_transition_changes_nothing(breaker, state):
    policy = breaker()
    fail(policy)

    with pytest.raises(seawall.ConfigError, match=state):
        policy.transition_to(state)

    assert (policy.state, policy.metrics.failed_calls) == ("CLOSED", 1)


def test_update_keeps_the_state_and_the_calls_that_still_fit(breaker):
    policy = breaker(sliding_window_size=4)
    fail(policy)
    succeed(policy, 4)
    fail(policy)

    policy.update(sliding_window_size=8)
    assert (policy.metrics.buffered_calls, policy.metrics.failed_calls) == (4, 1)

    policy.update(sliding_window_size=4, failure_rate_threshold=25)
    assert policy.state == "CLOSED"
    succeed(policy)
    assert policy.state == "OPEN"

    policy.update(sliding_window_type="time_based", wait_duration_in_open_state=1)
    assert policy.state == "OPEN"


def test_a_new_type_of_window_starts_empty(breaker, clock):
    policy = breaker()
    fail(policy)

    policy.update(sliding_window_type="time_based")
    fail(policy)

    assert policy.metrics.buffered_calls == 1
    clock.advance(2)
    assert policy.metrics.buffered_calls == 0


def test_a_half_open_phase_keeps_its_probes_through_an_update(breaker):
    policy = half_open(breaker())

    with ExitStack() as probes:
        probes.enter_context(policy.guard())
        policy.update(permitted_number_of_calls_in_half_open_state=1, sliding_window_size=9)
        probes.enter_context(policy.guard())

    assert policy.state == "CLOSED"


CALLS = st.lists(st.tuples(st.integers(0, 1500), st.sampled_from([0, 0, 0, 1])), max_size=60)


@given(st.booleans(), st.integers(1, 8), st.integers(1, 10), st.integers(1, 100), CALLS)
def test_it_opens_exactly_where_a_plain_list_of_calls_says(timed, size, minimum, threshold, calls):
    clock, ended = ManualClock(), []
    policy = seawall.CircuitBreaker(
        "b",
        clock=clock,
        sliding_window_type="TIME_BASED" if timed else "COUNT_BASED",
        sliding_window_size=size,
        minimum_number_of_calls=minimum,
        failure_rate_threshold=threshold,
    )
    guarded = policy(lambda failed: 1 / (not failed))

    for millis, failed in calls:
        clock.advance(f"{millis}ms")
        with suppress(ZeroDivisionError):
            guarded(failed)
        second = int(clock.elapsed)
        ended.append((second, failed))
        window = [bad for at, bad in ended if second - at < size] if timed else None
        window = window or [bad for _, bad in ended[-size:]]
        enough = len(window) >= (minimum if timed else min(minimum, size))
        trips = enough and 100 * sum(window) >= threshold * len(window)
        assert policy.state == ("OPEN" if trips else "CLOSED")
        if trips:
            break


def test_a_long_healthy_run_changes_neither_the_window_nor_what_listeners_receive(breaker):
    policy = breaker(sliding_window_size=4)
    succeed(policy, 50)
    received = record(policy, events.CircuitBreakerSuccess)

    for _ in range(3):
        fail(policy)
        succeed(policy, 3)
        assert (policy.metrics.failed_calls, policy.metrics.buffered_calls) == (1, 4)
        succeed(policy, 9)

    assert (len(received), policy.metrics.total_successful.count) == (36, 86)
    assert (policy.state, policy.metrics.failed_calls) == ("CLOSED", 0)


def test_a_listener_or_a_predicate_that_comes_after_a_healthy_run_sees_the_next_success(breaker):
    listened, judged = breaker(), breaker()
    succeed(listened, 5), succeed(judged, 5)
    received = record(listened)
    judged.update(record_result_predicate=lambda result: True)

    succeed(listened), succeed(judged)

    assert (types_of(received), judged.state) == (["SUCCESS"], "OPEN")


def test_a_success_belongs_to_the_second_in_which_it_ends(breaker, clock):
    policy = breaker(sliding_window_type="TIME_BASED", sliding_window_size=1)

    for _ in range(2):
        policy.call(clock.advance, 0.6)

    assert policy.metrics.buffered_calls == 1


def test_the_time_that_a_call_waits_for_its_own_client_is_left_out(breaker, clock):
    with (policy := breaker()).guard() as call:
        clock.advance(5)
        call.ticket = policy.resume_timing(call.ticket, 3 * 10**9)

    assert policy.metrics.total_successful.seconds == 2


def test_slow_calls_are_counted_separately_by_outcome(breaker, clock):
    policy = breaker(sliding_window_size=10, slow_call_duration_threshold=1)

    fail(policy, 2)
    policy.call(clock.advance, 2)
    with suppress(OSError), policy.guard():
        clock.advance(2)
        raise OSError

    metrics = policy.metrics
    assert (metrics.failed_calls, metrics.slow_calls) == (3, 2)
    assert (metrics.slow_failed_calls, metrics.slow_successful_calls) == (1, 1)
    succeed(policy, 10)
    assert (policy.metrics.slow_calls, policy.metrics.slow_failed_calls) == (0, 0)


def test_a_longer_window_does_not_bring_back_calls_that_had_left(breaker, clock):
    policy = breaker(sliding_window_type="TIME_BASED", sliding_window_size=2)
    fail(policy)
    clock.advance(5)

    policy.update(sliding_window_size=60)

    assert policy.metrics.buffered_calls == 0
