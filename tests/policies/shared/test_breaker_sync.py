"""When a shared breaker uses its store, and what it does if its state changes meanwhile."""

import os
import socket
from contextlib import ExitStack, suppress

import pytest

from seawall import CallNotPermitted, CircuitBreaker, StoreUnavailable
from seawall.core.audit import AuditQuery
from seawall.core.durations import SECOND
from seawall.events import (
    CircuitBreakerFailureRateExceeded,
    CircuitBreakerNotPermitted,
    CircuitBreakerStateTransition,
)
from seawall.policies.overrides import release_override, set_override
from seawall.policies.shared.fleet_window import CallReport
from tests.support.calls import Script, holds_after_fork, record, types_of
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.stepped_fleet import on_a_loop

OWN = "seawall-circuit-breaker"
MERGE, REPORT, CHECK = f"read breakers {OWN}", "compare_and_swap calls:db", "read calls:db"
SETTINGS = {
    "sliding_window_size": 4,
    "permitted_number_of_calls_in_half_open_state": 2,
    "wait_duration_in_open_state": 1,
    "slow_call_duration_threshold": "5ms",
    **LONG_STORE_TIMEOUT,
}


@pytest.fixture
def breaker(stepped):
    def build(store=None, **settings):
        store = store or stepped.process()
        return CircuitBreaker("db", store=store, clock=stepped, **SETTINGS | settings)

    return build


@pytest.fixture
def breakers(stepped, breaker):
    """Processes that have counted each other. The stopwatch starts at a tick of their monitors."""

    def start(count, **settings):
        started = [breaker(**settings) for _ in range(count)]
        stepped.run("300ms")
        for each in started:
            each.store.forget_trips()
        return started

    return start


def fail(breaker, times=1):
    for _ in range(times):
        with suppress(OSError):
            breaker.call(Script(OSError()))


def be_slow(breaker):
    breaker.call(breaker.clock.advance, "10ms")


def half_open(stepped, *breakers):
    breakers[0].transition_to("OPEN")
    breakers[0].transition_to("HALF_OPEN")
    stepped.run("250ms")
    for each in breakers:
        each.store.forget_trips()
    return breakers


def cut_off(stepped, breaker, is_cut_off=True):
    breaker.store.is_cut_off = is_cut_off
    stepped.run("250ms")


def wait_left(breaker):
    with pytest.raises(CallNotPermitted) as rejection:
        breaker.call(int)
    return rejection.value.retry_after


def reports(breaker):
    records = (each.args[2].values() for each in breaker.store.sent(REPORT))
    return [CallReport.read(only) for [only] in records]


class TestReports:
    def test_building_reads_the_state_and_then_only_the_monitor_does(self, stepped, breaker):
        store = breaker().store
        assert [each.text.split()[:2] for each in store.sent(OWN)] == [
            ["read", "overrides"],
            ["heartbeat", "circuit_breaker:db"],
            ["read", "breakers"],
        ]
        stepped.run("300ms")
        store.forget_trips()

        stepped.run("1s")

        store.close()
        assert (store.sent(OWN), store.times("read breakers")) == ([], [250, 500, 750, 1000])
        assert stepped.runs["circuit-breaker"] == 0

    @pytest.mark.parametrize("is_lazy", [False, True])
    def test_the_first_call_reads_it_if_building_could_not(self, stepped, breaker, is_lazy):
        breaker().transition_to("FORCED_OPEN")
        store = stepped.process()
        store.is_deferred = is_lazy

        late = breaker(store) if is_lazy else on_a_loop(breaker, store)

        assert store.trips == []
        assert (admitted(late, 2), len(store.sent(MERGE))) == (0, 1)

    def test_successes_are_reported_once_a_second_and_at_the_end(self, stepped, breakers):
        [a] = breakers(1)
        assert a.try_admit() is not None

        for _ in range(14):
            a.call(int)
            stepped.run("100ms")
        assert stepped.runs["circuit-breaker"] == 2
        a.store.close()

        assert (a.store.times(REPORT), a.store.sent(CHECK)) == ([250, 1250, 1400], [])
        assert [each.due - each.written for each in reports(a)] == [1_250_000] * 3
        assert reports(a)[0].written == (stepped.wall() - 1_150_000_000) // 1000

    @pytest.mark.parametrize("bad_call", [fail, be_slow])
    def test_a_few_bad_calls_are_reported_within_a_tick(self, stepped, breakers, bad_call):
        [a] = breakers(1, sliding_window_size=100)
        for pause in ("260ms", "250ms"):
            admitted(a, 3)
            stepped.run(pause)

        admitted(a, 3), bad_call(a)
        reported_at = stepped.ms
        stepped.run("60ms")
        admitted(a, 3), bad_call(a)
        stepped.run()
        a.call(int)
        stepped.run("1s")

        assert a.store.times(OWN) == [250, reported_at, 750]
        assert [each.due - each.written for each in reports(a)[1:]] == [250_000, 1_250_000]

    @pytest.mark.parametrize("bad_call", [fail, be_slow])
    def test_failing_calls_are_reported_every_50_ms_and_checked_for_2_s(
        self, stepped, breakers, bad_call
    ):
        [a] = breakers(1, sliding_window_size=100)
        stepped.run("130ms")

        for at in (150, 175, 200, 225):
            stepped.run(f"{at - stepped.ms - 10 * (bad_call is be_slow)}ms")
            bad_call(a)
        stepped.run("3s")

        assert a.store.times(REPORT) == [150, 200, 250]
        assert a.store.times(CHECK) == [150, 200, *range(250, 2250, 250)]
        assert {each.due - each.written for each in reports(a)} == {0}
        assert [each.time for each in reports(a)[1].slices] == [50_000, 0]
        assert not a.store.sent(MERGE)

    def test_only_a_bad_call_wakes_the_background_thread(self, stepped, breakers):
        [a] = breakers(1, sliding_window_size=100)
        for call in (be_slow, lambda it: it.call(stepped.advance, "1ms")) * 2:
            call(a)
            stepped.run("50ms")

        assert stepped.runs["circuit-breaker"] == 2

    def test_a_report_follows_a_step_of_the_stores_clock_within_a_second(self, stepped, breakers):
        [a] = breakers(1)
        stepped.wall_offset -= 60 * SECOND
        stepped.run("1s")

        fail(a)
        stepped.run()

        assert reports(a)[0].written == stepped.wall() // 1000

    def test_calls_from_before_the_first_contact_are_reported_afterwards(self, stepped, breaker):
        store = stepped.process()
        store.is_cut_off = True
        fail(a := breaker(store))
        stepped.run()

        with store.holding("read seawall-store-monitor"):
            cut_off(stepped, a, False)

        assert reports(a)[0].written == stepped.wall() // 1000

    def test_a_forked_child_does_not_report_its_parents_calls(self, stepped, breakers):
        [a] = breakers(1)
        fail(a)
        stepped.run()
        a.store.forget_trips()

        assert holds_after_fork(lambda: stepped.run("1s") or not a.store.sent("calls:db"))

    def test_a_success_that_fills_a_failing_window_opens_the_fleet(self, stepped, breakers):
        [a] = breakers(1)
        fail(a, 2)
        stepped.run("2500ms")

        admitted(a, 2)

        assert breakers(1)[0].state == "OPEN"

    def test_a_change_by_hand_is_one_read_and_one_write(self, stepped, breakers):
        [a] = breakers(1)

        a.transition_to("OPEN")

        assert [each.text.split()[:2] for each in a.store.sent(OWN)] == [
            ["read", "breakers"],
            ["compare_and_swap", "breakers"],
        ]

    def test_the_fleet_opens_with_the_cause_and_for_one_wait(self, stepped, breakers):
        first, second, idle = everyone = breakers(3)
        heard = record(second, CircuitBreakerFailureRateExceeded, CircuitBreakerStateTransition)
        fail(first, 2)
        stepped.run("100ms")

        fail(second, 2)
        stepped.run()
        opened = stepped.wall() / SECOND, socket.gethostname(), os.getpid()
        assert types_of(heard) == ["FAILURE_RATE_EXCEEDED", "STATE_TRANSITION"]
        stepped.run("150ms")

        assert [wait_left(each) for each in everyone] == [0.85] * 3
        cause = idle.backend.state_and_cause()[1]
        assert cause[:2] == ("100% of the calls of all processes failed", True)
        assert cause[2:] == (pytest.approx(opened[0], abs=1e-3), *opened[1:])
        first.store.forget_trips()
        stepped.run("750ms")
        assert not first.store.sent(OWN)

    def test_a_process_that_has_opened_by_its_own_calls_keeps_its_wait(self, stepped, breakers):
        first, second = breakers(2, enable_exponential_backoff=True)
        heard = record(second, CircuitBreakerFailureRateExceeded)
        fail(first, 2)
        stepped.run()

        fail(second, 4)

        assert second.store.sent("compare_and_swap breakers")
        stepped.run("250ms")
        assert (wait_left(first), wait_left(second), len(heard)) == (0.75, 0.75, 1)

    def test_a_process_that_fails_alone_probes_without_the_store(self, stepped, breakers):
        bad, good = breakers(2, slow_call_duration_threshold=60)
        fail(bad, 4)
        cut_off(stepped, bad), cut_off(stepped, bad, False)
        stepped.run("501ms")
        bad.store.forget_trips()

        with bad.guard(), bad.guard():
            assert admitted(bad, 1) == 0
            stepped.run("300ms")
        stepped.run("500ms")
        assert (bad.state, bad.store.sent("breakers compare_and_swap")) == ("CLOSED", [])
        assert len(bad.store.sent(MERGE)) == 1

        half_open(stepped, good, bad)
        with good.guard(), good.guard():
            assert admitted(bad, 1) == 0

    @pytest.mark.parametrize("how", ["by hand", "override", "peer", "pooled calls"])
    def test_isolation_ends_when_the_fleets_state_changes(self, stepped, breakers, how):
        bad, good = breakers(2)
        fail(bad, 4)

        if how == "override":
            set_override(stepped.store, "db")
            stepped.run("400ms")
            release_override(stepped.store, "db")
            stepped.run("400ms")
        if how == "pooled calls":
            with good.store.holding(CHECK):
                fail(good)
                stepped.run("250ms")
        else:
            (bad if how == "by hand" else good).transition_to("OPEN")
        stepped.run("1300ms")

        with good.guard(), good.guard():
            assert admitted(bad, 1) == 0


class TestProbes:
    def test_a_rejection_costs_no_request_until_the_wait_has_passed(self, stepped, breakers):
        [a] = breakers(1)
        a.transition_to("OPEN")
        a.store.forget_trips()

        stepped.run("1s")
        assert (admitted(a, 1), a.store.sent(OWN)) == (0, [])
        stepped.run("1ms")
        assert (admitted(a, 1), len(a.store.sent(MERGE))) == (1, 2)

    def test_a_process_that_got_no_probe_asks_again_after_a_tick(self, stepped, breakers):
        a, b = half_open(stepped, *breakers(2))

        with a.guard(), a.guard():
            for _ in range(11):
                assert admitted(b, 1) == 0
                stepped.run("50ms")

        assert b.store.times(MERGE) == [0, 250, 500]
        assert not b.store.sent("compare_and_swap breakers")

    def test_a_new_half_open_phase_is_sent_at_once(self, stepped, breakers):
        a, b = half_open(stepped, *breakers(2, wait_duration_in_open_state="1ms"))
        with a.guard(), a.guard():
            assert admitted(b, 1) == 0

        b.transition_to("OPEN")
        stepped.run("2ms")

        assert admitted(b, 1) == 1

    def test_a_running_probe_keeps_its_lease_and_an_ended_one_needs_none(self, stepped, breakers):
        settings = {"lease": 1, "slow_call_duration_threshold": 60}
        a, b = half_open(stepped, *breakers(2, **settings))

        with a.guard():
            stepped.run("1500ms")
            with b.guard():
                assert admitted(b, 1) == 0
        assert a.store.times(MERGE) == [*range(0, 1750, 250), 1500]

        half_open(stepped, a, b)[0].call(int)
        stepped.run("1s")
        assert a.store.times(MERGE) == [0, 0]

    def test_callers_that_ask_together_share_out_the_probes(self, stepped, breakers):
        a, b = half_open(stepped, *breakers(2, slow_call_duration_threshold=60))

        with a.store.holding(MERGE):
            calls = [stepped.start(a.call, lambda: stepped.run("1s") or "ran") for _ in range(3)]
        stepped.run("2s")

        assert [each.outcome for each in calls[:2]] == ["ran"] * 2
        assert isinstance(calls[2].outcome, CallNotPermitted)
        assert (a.state, b.state) == ("CLOSED", "CLOSED")

    def test_a_probe_whose_caller_has_gone_returns_to_the_fleet(self, stepped, breakers):
        a, b = half_open(stepped, *breakers(2))
        for is_used_here in (True, False):
            steps = a.backend.admit()
            next(steps)
            stepped.run()
            steps.close()
            if is_used_here:
                a.store.forget_trips()
                with a.guard():
                    assert a.store.sent(OWN) == []

        assert admitted(b, 1) == 0
        stepped.run("250ms")
        assert (admitted(b, 1), b.state) == (1, "CLOSED")

    def test_the_wait_grows_wherever_it_is_decided(self, stepped, breakers):
        growing = {"enable_exponential_backoff": True, "exponential_backoff_multiplier": 2}
        a, b = breakers(2, **growing)
        for _ in range(2):
            a.transition_to("OPEN")
        stepped.run("2001ms")

        fail(b, 2)

        assert wait_left(b) == 4

    def test_a_process_with_no_peers_probes_although_it_is_the_suspect(self, stepped, breakers):
        [a] = breakers(1, wait_duration_in_open_state=1)
        fail(a, 4)

        stepped.run("1001ms")

        assert (admitted(a, 2), a.state) == (2, "CLOSED")

    def test_a_suspect_leaves_the_first_probes_to_a_peer_that_came_later(self, stepped, breakers):
        [a] = breakers(1)
        fail(a, 4)
        [b] = breakers(1)

        stepped.run("1s")

        assert (admitted(a, 1), admitted(b, 1)) == (0, 1)

    def test_a_forked_child_asks_for_probes_of_its_own(self, stepped, breakers):
        [a] = half_open(stepped, *breakers(1))

        with a.guard(), a.guard():
            assert holds_after_fork(lambda: admitted(a, 1) == 0)


class TestOutages:
    def test_reject_counts_and_announces_its_rejections(self, stepped, breakers):
        [a] = breakers(1, on_store_error="reject")
        heard = record(a, CircuitBreakerNotPermitted)
        cut_off(stepped, a)

        assert (admitted(a, 2), a.metrics.total_not_permitted, len(heard)) == (0, 2, 2)

    @pytest.mark.parametrize(("mode", "state"), [("allow", "OPEN"), ("reject", "HALF_OPEN")])
    def test_the_setting_means_nothing_while_the_store_answers(self, breakers, mode, state):
        [a] = breakers(1, on_store_error=mode, initial_state=state)

        assert admitted(a, 1) == (state == "HALF_OPEN")

    def test_a_process_still_probes_if_its_isolation_ends_meanwhile(self, stepped, breakers):
        bad, _ = breakers(2)
        fail(bad, 4)
        cut_off(stepped, bad)

        bad.transition_to("HALF_OPEN"), bad.transition_to("HALF_OPEN")

        assert admitted(bad, 1) == 1

    def test_allow_counts_calls_but_never_opens(self, stepped, breakers):
        [a] = breakers(1, on_store_error="allow")
        cut_off(stepped, a)

        fail(a, 5), be_slow(a)

        metrics = a.metrics
        assert (a.state, metrics.buffered_calls, metrics.total_failed.count) == ("CLOSED", 0, 5)
        assert metrics.total_successful.seconds == 0.01

    def test_local_admits_the_probes_that_this_process_has_not_used(self, stepped, breakers):
        settings = {"slow_call_duration_threshold": 60, "sliding_window_size": 10}
        [a] = breakers(1, permitted_number_of_calls_in_half_open_state=5, **settings)
        half_open(stepped, a)[0].call(int)

        with ExitStack() as probes:
            probes.enter_context(a.guard())
            cut_off(stepped, a)
            for _ in range(3):
                probes.enter_context(a.guard())
            assert admitted(a, 1) == 0

        assert a.state == "CLOSED"

    def test_probes_that_the_store_never_heard_of_decide_locally(self, stepped, breakers):
        [a] = half_open(stepped, *breakers(1))
        a.call(int)

        with a.guard():
            a.store.is_cut_off = True

        assert a.state == "CLOSED"
        cut_off(stepped, a, False)
        assert breakers(1)[0].state == "CLOSED"

    def test_afterwards_the_probes_are_the_fleets_again(self, stepped, breakers):
        a, b = half_open(stepped, *breakers(2, slow_call_duration_threshold=60))
        with b.guard(), b.guard():
            cut_off(stepped, a)
            cut_off(stepped, a, False)

            assert admitted(a, 1) == 0

    @pytest.mark.parametrize("is_noticed", [False, True])
    def test_a_change_by_hand_does_not_replace_a_later_one(self, stepped, breakers, is_noticed):
        a, b = breakers(2)
        with a.store.holding(MERGE):
            b.transition_to("DISABLED")
            stepped.run("250ms")
            a.store.is_cut_off = True
            stepped.run(0.25 * is_noticed)
            stepped.start(a.transition_to, "FORCED_OPEN")
            stepped.run("250ms")
        stepped.run()
        b.transition_to("METRICS_ONLY")

        cut_off(stepped, a, False)

        assert (a.state, b.state) == ("METRICS_ONLY", "METRICS_ONLY")
        assert not a.store.sent("add_audit")

    def test_a_change_stands_if_only_its_audit_entry_fails(self, stepped, breakers, caplog):
        [a] = breakers(1)
        a.store.reply_once("add_audit", StoreUnavailable("full"))

        a.transition_to("OPEN"), a.reset(by="ada")

        [entry] = stepped.store.shared.read_audit(AuditQuery(), SECOND)
        assert (entry.action, entry.name, entry.by) == ("reset", "db", "ada")
        assert "the transition is missing from the audit trail: full" in caplog.text


class TestPinned:
    def test_a_configured_state_causes_no_request(self, stepped, breakers):
        breakers(1)[0].transition_to("OPEN")
        [a] = breakers(1, initial_state="METRICS_ONLY")

        fail(a, 5)
        stepped.run("1s")
        a.store.close()

        assert (a.state, a.store.sent("circuit_breaker:db")) == ("METRICS_ONLY", [])
        assert (a.store.sent(OWN), stepped.runs["circuit-breaker"]) == ([], 0)

    def test_it_ends_with_a_change_by_hand(self, stepped, breakers):
        [a], [b] = breakers(1, initial_state="DISABLED"), breakers(1)

        a.transition_to("OPEN")
        stepped.run("250ms")

        assert b.state == "OPEN"

    @pytest.mark.parametrize(
        ("initial", "by_hand", "expected"),
        [("DISABLED", None, "DISABLED"), ("CLOSED", None, "OPEN"), ("CLOSED", "DISABLED", "OPEN")],
    )
    def test_after_an_override(self, stepped, breakers, breaker, initial, by_hand, expected):
        [a] = breakers(1, initial_state=initial)
        if by_hand:
            a.transition_to(by_hand)
        set_override(stepped.store, "db", "METRICS_ONLY")
        stepped.run("400ms")
        a.store.forget_trips()
        fail(a, 5)
        stepped.run("300ms")
        assert stepped.runs["circuit-breaker"] == 0

        release_override(stepped.store, "db")
        breaker(wait_duration_in_open_state=60).transition_to("OPEN")
        stepped.run("400ms")

        assert a.state == expected

    def test_after_an_override_the_fleets_state_is_read_before_any_call(self, stepped, breakers):
        [a] = breakers(1, wait_duration_in_open_state=60)
        a.transition_to("OPEN")
        set_override(stepped.store, "db", "DISABLED")
        stepped.run("400ms")
        release_override(stepped.store, "db")

        with a.store.holding(MERGE):
            a.store.forget_trips()
            stepped.run("400ms")
            assert a.store.times(MERGE) == [400]
            call = stepped.start(admitted, a, 1)
        stepped.run()

        assert call.outcome == 0


class TestAChangeDuringARequest:
    def override(self, stepped, state="FORCED_OPEN"):
        set_override(stepped.store, "db", state)
        stepped.run("400ms")

    @pytest.mark.parametrize("peer_fails", [False, True])
    def test_by_hand_while_the_calls_are_pooled(self, stepped, breakers, peer_fails):
        a, b = breakers(2)
        fail(b, 2 * peer_fails)

        with a.store.holding(CHECK):
            stepped.start(fail, a, 4)
            stepped.start(a.transition_to, "DISABLED")
        stepped.run("250ms")

        assert (a.state, b.state) == ("DISABLED", "DISABLED")

    def test_an_override_while_the_calls_are_pooled(self, stepped, breakers):
        [a] = breakers(1)
        changes = record(a, CircuitBreakerStateTransition)

        with a.store.holding(CHECK):
            stepped.start(fail, a, 4)
            self.override(stepped)
        stepped.run("1s")

        assert [each.to_state for each in changes] == ["OPEN", "FORCED_OPEN"]
        assert not a.store.sent("compare_and_swap breakers")

    def test_a_verdict_from_before_an_override_is_dropped(self, stepped, breakers):
        [a] = breakers(1)

        with a.store.holding(CHECK):
            stepped.start(fail, a, 4)
            self.override(stepped)
            release_override(stepped.store, "db")
            stepped.run("2s")
        stepped.run()

        assert a.state == "CLOSED"

    @pytest.mark.parametrize("how", ["by hand", "override"])
    def test_while_a_peers_change_is_read(self, stepped, breakers, how):
        a, b = breakers(2)
        changes = record(a, CircuitBreakerStateTransition)
        b.transition_to("OPEN")

        with a.store.holding(MERGE):
            stepped.run("250ms")
            if how == "override":
                self.override(stepped)
            else:
                stepped.start(a.transition_to, "FORCED_OPEN")
        stepped.run("250ms")

        assert ([each.to_state for each in changes], b.state) == (["FORCED_OPEN"], "FORCED_OPEN")

    def test_an_override_that_has_ended_again_leaves_the_fleets_state(self, stepped, breakers):
        [a] = breakers(1, wait_duration_in_open_state=60)

        with a.store.holding("compare_and_swap breakers"):
            stepped.start(a.transition_to, "OPEN")
            self.override(stepped)
            release_override(stepped.store, "db")
            stepped.run("400ms")
        stepped.run("250ms")

        assert (a.state, breakers(1)[0].state) == ("OPEN", "OPEN")

    def test_a_call_during_a_resets_write_stays_in_the_window(self, stepped, breakers):
        [a] = breakers(1)

        with a.store.holding("compare_and_swap breakers"):
            stepped.start(a.transition_to, "CLOSED")
            a.call(int)
        stepped.run()

        assert a.metrics.buffered_calls == 1

    def test_a_record_that_the_store_has_lost_is_written_again(self, stepped, breakers):
        a, b = breakers(2)
        a.reset()
        stepped.run("250ms")
        stepped.store.execute("DELETE FROM {shared} WHERE board = 'breakers'")
        stepped.run("250ms")

        fail(a, 2), fail(newcomer := breakers(1)[0], 2)
        stepped.run("500ms")

        assert [each.state for each in (a, b, newcomer)] == ["OPEN"] * 3
