"""When a process reads the overrides and reports its breakers, and what it does with them."""

import json
import os

import pytest

import seawall
from seawall import CircuitBreaker
from seawall.core.audit import Actor, AuditQuery
from seawall.core.durations import DAY, SECOND
from seawall.core.shared_state import SharedRecord
from seawall.events import CircuitBreakerStateTransition
from seawall.policies.overrides import fleet_status, release_override, set_override
from seawall.policies.overrides.controller import Overrides
from seawall.policies.overrides.reports import fleet_reports
from seawall.policies.overrides.storage import OverrideRequest, submit
from tests.support.calls import holds_after_fork, record
from tests.support.stepped_fleet import on_a_loop

POLL, REPORT = "read overrides", "compare_and_swap processes"


class App:
    """A process with one local breaker, whose overrides are set up as a registry does it."""

    def __init__(self, clock, store=None, **settings):
        self.breaker, self.store = CircuitBreaker("db", clock=clock, **settings), store
        self.overrides = Overrides(lambda: [self.breaker.backend], lambda: clock)
        self.breaker.subscribe(self.overrides.on_breaker_changed, CircuitBreakerStateTransition)
        if store is not None:
            self.overrides.follow(store)


@pytest.fixture
def app(stepped):
    return App(stepped, stepped.process())


def messages(caplog):
    return [each.message for each in caplog.records if each.levelname == "WARNING"]


def lose_overrides(stepped):
    stepped.store.execute("DELETE FROM {shared} WHERE board = 'overrides'")


class TestPolling:
    def test_it_reads_every_400_ms_and_reports_changes_and_before_a_report_expires(
        self, stepped, app
    ):
        app.overrides.follow(app.store)
        stepped.run("2100ms")

        app.breaker.transition_to("DISABLED")
        stepped.run()

        assert app.store.times(POLL) == [0, 400, 800, 1200, 1600, 2000, 2100]
        assert app.store.times(REPORT) == app.store.times("compare_and_swap") == [0, 2000, 2100]
        stepped.advance("4999ms")
        assert fleet_status(stepped.store).processes[0].breakers == {"db": "DISABLED"}
        stepped.advance("1ms")
        assert fleet_status(stepped.store).processes == ()

    def test_a_cause_is_published_while_there_is_one(self, stepped, app):
        for state in ("OPEN", "CLOSED", "DISABLED"):
            app.breaker.transition_to(state)
            stepped.run()
            causes = [each.cause.text for each in fleet_reports(stepped.store)]
            assert causes == ["it was opened by hand"] * (state == "OPEN")

        assert len(app.store.sent("compare_and_swap breaker-reports")) == 2

    @pytest.mark.parametrize(("log_keys", "keys"), [(False, {}), (True, {"<Odd>": "OPEN"})])
    def test_keys_are_published_only_if_they_may_be_logged(self, stepped, log_keys, keys):
        class Odd:
            def __str__(self):
                raise ValueError

        app = App(stepped, stepped.process(), log_keys=log_keys)
        app.breaker.for_key(Odd()).transition_to("OPEN")

        stepped.run("2s")

        assert fleet_reports(stepped.store) == [("db", "CLOSED", None, 1, keys)]

    @pytest.mark.parametrize(("where", "ms"), [("thread", 2000), ("loop", 0)])
    def test_following_waits_up_to_two_seconds_but_not_on_a_loop(self, stepped, where, ms):
        store = stepped.process()

        with store.holding(POLL):
            app = App(stepped, store) if where == "thread" else on_a_loop(App, stepped, store)
            app.overrides.follow(store)

        assert stepped.ms == ms

    def test_a_lazy_store_is_opened_after_two_seconds(self, stepped, monkeypatch):
        def start_timer(name, seconds, function):
            stepped.start(function, after=seconds)

        monkeypatch.setattr("seawall.policies.overrides.controller.start_timer", start_timer)
        store = stepped.process()
        store.is_deferred = True

        app = App(stepped, store)
        assert stepped.ms == 0
        stepped.run("2s")

        assert app.store.times(POLL) == [2000]

    def test_an_outage_is_logged_once_and_an_override_ends_in_it(self, stepped, app, caplog):
        app.overrides.force("db", duration=1)
        app.store.is_cut_off = True

        stepped.run("1200ms")
        assert app.breaker.state == "CLOSED"
        app.store.is_cut_off = False
        stepped.run("400ms")

        assert messages(caplog) == [
            "circuit breaker 'db' is held FORCED_OPEN",
            "overrides stay as they were last seen, because cut off",
            "circuit breaker 'db' is released",
            "overrides are read from the store again",
        ]

    def test_a_store_that_was_down_at_the_start_is_probed_until_nobody_follows_it(self, stepped):
        store = stepped.process()
        store.is_cut_off = True
        app = App(stepped, store)

        stepped.run("600ms")
        app.overrides.detach_store()
        stepped.run("1s")

        assert store.times("probes") == [0, 250, 500]

    @pytest.mark.parametrize("what", ["store", "registry"])
    def test_after_closing_nothing_is_read_and_an_override_still_ends(self, stepped, app, what):
        app.overrides.force("db", duration=1)
        app.store.close() if what == "store" else app.overrides.detach_store()
        app.store.forget_trips()

        stepped.run("999ms")
        assert app.breaker.state == "FORCED_OPEN"
        stepped.run("400ms")

        assert (app.breaker.state, app.store.sent(POLL)) == ("CLOSED", [])
        assert app.overrides.reaches_fleet == (what == "store")

    def test_an_action_after_closing_starts_the_polls_again(self, stepped, app):
        app.store.close()

        app.overrides.force("other")
        set_override(stepped.store, "db")
        stepped.run()

        assert app.breaker.state == "FORCED_OPEN"

    def test_another_store_replaces_the_overrides_of_the_first(self, stepped, app):
        app.overrides.force("db")
        app.overrides.detach_store()
        lose_overrides(stepped)

        app.overrides.follow(stepped.process())

        assert (app.breaker.state, fleet_status(stepped.store).overrides) == ("CLOSED", {})

    def test_a_forked_child_has_a_report_of_its_own(self, stepped, app):
        def child():
            stepped.run("400ms")
            return {each.pid for each in fleet_status(stepped.store).processes} == {
                os.getpid(),
                os.getppid(),
            }

        assert holds_after_fork(child)


class TestApplying:
    @pytest.mark.parametrize(("ms", "state"), [(9999, "CLOSED"), (10_000, "OPEN")])
    def test_a_command_to_close_is_ignored_after_ten_seconds(self, stepped, app, ms, state):
        app.breaker.transition_to("OPEN")
        set_override(stepped.store, "db", "CLOSED")

        stepped.advance(f"{ms}ms")
        stepped.run()

        assert app.breaker.state == state

    @pytest.mark.parametrize("is_own", [False, True])
    def test_it_ends_an_override_and_acts_once(self, stepped, app, caplog, is_own):
        app.breaker.transition_to("DISABLED")
        app.overrides.force("db", by="ada")
        if is_own:
            app.overrides.force("db", "CLOSED", reason="over")
        else:
            set_override(stepped.store, "db", "CLOSED", reason="over")
            stepped.run()
        assert app.breaker.state == "CLOSED"

        app.breaker.transition_to("METRICS_ONLY")
        stepped.run("1s")

        assert app.breaker.state == "METRICS_ONLY"
        assert messages(caplog) == [
            "circuit breaker 'db' is held FORCED_OPEN by 'ada': ''",
            "circuit breaker 'db' is released by '': 'over'",
            "circuit breaker 'db' is closed by '': 'over'",
        ]

    def test_it_acts_each_time_that_it_is_given(self, stepped):
        app = App(stepped)
        for _ in range(2):
            app.breaker.transition_to("OPEN")

            app.overrides.force("db", "CLOSED")

            assert app.breaker.state == "CLOSED"

    def test_neither_a_release_nor_an_expiry_closes_a_free_breaker(self, stepped, app):
        app.breaker.transition_to("OPEN")
        release_override(stepped.store, "db")
        stepped.run()
        set_override(stepped.store, "db", duration=1)

        stepped.advance(2)
        stepped.run()

        assert app.breaker.state == "OPEN"

    def test_an_override_that_another_process_has_just_made_applies_at_once(self, stepped, app):
        first = set_override(stepped.store, "db")

        assert (app.overrides.force("db"), app.breaker.state) == (first, "FORCED_OPEN")

    def test_a_read_from_before_an_action_is_dropped(self, stepped, app):
        set_override(stepped.store, "db")
        heard = record(app.breaker)
        with app.store.holding("read seawall-overrides"):
            stepped.run("400ms")
            app.overrides.release("db")
        stepped.run()

        assert (heard, app.store.sent("compare_and_swap overrides")) == ([], [])

    def test_a_read_of_an_earlier_store_is_dropped(self, stepped, app):
        set_override(stepped.store, "db")
        heard = record(app.breaker)
        with app.store.holding(POLL):
            stepped.run("400ms")
            lose_overrides(stepped)
            on_a_loop(app.overrides.follow, stepped.process())
        stepped.run()

        assert heard == []

    def test_a_command_from_before_following_is_not_meant_for_this_process(self, stepped):
        set_override(stepped.store, "db", "CLOSED")

        assert App(stepped, stepped.process(), initial_state="OPEN").breaker.state == "OPEN"

    def test_each_override_ends_in_the_state_that_it_found(self, stepped, app, caplog):
        app.overrides.force("other")
        assert messages(caplog) == []

        for before, after in (("DISABLED", "DISABLED"), ("OPEN", "CLOSED")):
            app.breaker.transition_to(before)
            timed = app.overrides.force("db", duration=5)

            assert (app.overrides.release("db"), app.breaker.state) == (timed, after)

    def test_the_older_hold_is_announced_when_the_newer_ends(self, stepped, app):
        other = Overrides(lambda: [app.breaker.backend], lambda: stepped)
        app.overrides.force("db"), other.force("db", "DISABLED")
        heard = record(app.breaker)

        other.release("db")

        assert [each.to_state for each in heard] == ["FORCED_OPEN"]

    def test_without_a_store_it_ends_on_time_and_then_nothing_runs(self, stepped):
        app = App(stepped)
        app.breaker.transition_to("FORCED_OPEN")
        app.overrides.force("db", duration=1)
        stepped.run("1s")
        assert stepped.runs["overrides"] == 3

        assert app.overrides.status().overrides == {}
        app.overrides.detach_store()
        stepped.run("2s")

        assert stepped.runs["overrides"] == 4

    def test_a_shared_breakers_own_controller_hears_of_an_action_at_once(self, stepped):
        own, other = stepped.process(), stepped.process()
        app = App(stepped, stepped.process())
        app.breaker = CircuitBreaker("db", store=own)
        app.overrides.force("db")
        app.overrides.detach_store()
        assert app.breaker.state == "FORCED_OPEN"

        app.overrides.follow(other)
        app.overrides.release("db")
        assert app.breaker.state == "CLOSED"

        own.is_cut_off = True
        app.overrides.force("db")
        assert app.breaker.state == "FORCED_OPEN"

    def test_a_breaker_that_leaves_its_registry_is_still_released(self, stepped, app):
        held = app.breaker
        app.overrides.force("db")
        app.breaker = CircuitBreaker("other")

        app.overrides.release("db")

        assert held.state == "CLOSED"

    def test_a_shared_breaker_built_in_code_is_reported_when_it_changes(self, stepped):
        breaker = CircuitBreaker("db", store=stepped.process())
        stepped.run()

        breaker.transition_to("OPEN")
        stepped.run()

        assert fleet_status(stepped.store).processes[0].breakers == {"db": "OPEN"}

    def test_without_a_store_only_a_change_is_recorded(self, stepped):
        overrides = App(stepped).overrides
        request = OverrideRequest.checked("db", "DISABLED", None, "", "")

        first, second = overrides.submit(request), overrides.submit(request)
        overrides.audit_reload(Actor.checked("ada", ""), ["a", "b"])

        assert (first[:2], second) == ((True, None), (False, first.stored, None))
        entries = overrides.read_audit(AuditQuery())
        assert [(each.action, dict(each.details), each.time) for each in entries] == [
            ("refresh", {"changed": "a, b"}, stepped.wall() / SECOND),
            ("disable", {}, stepped.wall() / SECOND),
        ]
        assert list(overrides.status().serials) == ["db"]
        assert overrides.release("other", if_revision="free-0") is None

    def test_with_a_store_the_trail_and_the_status_are_the_fleets(self, stepped, app):
        set_override(stepped.store, "other")
        app.overrides.audit_reload(Actor.checked("ada", ""), ["a"])

        entries = app.overrides.read_audit(AuditQuery())

        assert [each.action for each in entries] == ["refresh", "force-open"]
        assert app.overrides.status().names == ["db", "other"]


class TestRestoring:
    def test_an_own_override_is_restored_with_its_revision_before_any_poll(self, stepped, app):
        app.overrides.force("db")
        revision = fleet_status(stepped.store).revision_of("db")
        lose_overrides(stepped)

        stepped.run("1s")

        assert fleet_status(stepped.store).revision_of("db") == revision
        assert len(app.store.sent("compare_and_swap overrides")) == 1

    @pytest.mark.parametrize("is_polled_first", [False, True])
    def test_a_poll_does_not_change_the_revision(self, stepped, app, is_polled_first):
        for state in ("DISABLED", "FORCED_OPEN"):
            with app.store.holding("add_audit"):
                stepped.start(app.overrides.force, "db", state)
                revision = fleet_status(stepped.store).revision_of("db")
                if is_polled_first:
                    app.overrides.fetch_from_store(SECOND)
            stepped.run()

            assert fleet_status(stepped.store).revision_of("db") == revision

    def test_the_later_of_two_actions_in_one_microsecond_is_restored(self, stepped, app):
        app.overrides.force("db"), app.overrides.release("db")
        before = fleet_status(stepped.store).serials
        lose_overrides(stepped)

        stepped.run()

        assert fleet_status(stepped.store).serials == before

    @pytest.mark.parametrize(("early", "names"), [(1, ["db"]), (0, [])])
    def test_a_release_is_remembered_for_a_week(self, stepped, app, early, names):
        app.overrides.release("db")
        lose_overrides(stepped)
        app.store.forget_trips()

        stepped.advance(7 * 86_400 - early)
        stepped.run()

        written = app.store.sent("compare_and_swap overrides")
        assert [name for each in written for name in each.args[2]] == names

    @pytest.mark.parametrize(("step", "moved"), [(-SECOND + 1000, 0), (-SECOND, -1), (DAY, 0)])
    def test_only_timed_overrides_move_back_with_the_stores_clock(self, stepped, app, step, moved):
        timed, endless = app.overrides.force("a", duration="2d"), app.overrides.force("b")
        app.overrides.force("c", "CLOSED")
        stepped.run()
        before = fleet_status(stepped.store).serials

        stepped.wall_offset += step
        stepped.run("400ms")

        status = fleet_status(stepped.store)
        assert status.serials == {**before, "a": before["a"] - moved}
        assert status.overrides["b"] == endless
        times = status.overrides["a"].since, status.overrides["a"].until
        assert times == (timed.since + moved, timed.until + moved)

    def test_a_slow_reply_is_not_taken_for_a_step_of_the_clock(self, stepped, app):
        timed = app.overrides.force("db", duration="1h")
        with app.store.holding("read"):
            stepped.run("1500ms")
        app.store.latency = "1500ms"

        stepped.run("5s")

        assert fleet_status(stepped.store).overrides == {"db": timed}


class TestStoring:
    def test_a_request_that_loses_a_race_is_decided_again(self, stepped):
        store = stepped.process()
        with store.holding("read"):
            calls = [
                stepped.start(submit, store, request)
                for request in (
                    OverrideRequest.checked("a", "FORCED_OPEN", None, "late", ""),
                    OverrideRequest.to_release("b", "", ""),
                )
            ]
            a, b = set_override(stepped.store, "a"), set_override(stepped.store, "b")
        stepped.run()

        assert (calls[0].outcome, calls[1].outcome[:2]) == ((False, a, None), (True, b))

    def test_an_operator_waits_up_to_ten_seconds_for_each_request(self, stepped):
        store = stepped.process()

        set_override(store, "db"), fleet_status(store), fleet_reports(store)

        assert {each.args[-1] for each in store.trips} == {10 * SECOND}

    def test_a_release_of_nothing_is_stored_once_and_changes_nothing(self, stepped):
        request = OverrideRequest.to_release("db", "", "")

        first, second = (submit(stepped.store, request) for _ in range(2))

        assert (first[:2], first.stored.name, second) == ((False, None), "db", (False, None, None))

    def test_an_override_ends_at_its_time_even_if_the_clock_was_set_back(self, stepped):
        timed = set_override(stepped.store, "db", duration=5)
        command = set_override(stepped.store, "db", "CLOSED")

        assert [timed.holds_at(timed.since + at) for at in (-1, 4.9, 5)] == [True, True, False]
        assert not command.holds_at(command.since - 1)

    @pytest.mark.parametrize(
        ("states", "shown"),
        [
            (["FORCED_OPEN", "CLOSED"], "CLOSED"),
            (["CLOSED", "FORCED_OPEN"], "CLOSED"),
            (["OPEN", "CLOSED"], "OPEN"),
            (["CLOSED", "OPEN"], "OPEN"),
        ],
    )
    def test_of_two_breakers_in_a_process_the_one_that_has_not_followed_is_shown(
        self, stepped, states, shown
    ):
        for number, state in enumerate(states):
            text = json.dumps(["run", "web-1", 41, {"db": state}])
            stepped.store.shared.put("processes", str(number), SharedRecord(text, 2**60), SECOND)

        [process] = fleet_status(stepped.store).processes

        assert (process.host, process.pid, process.breakers) == ("web-1", 41, {"db": shown})

    def test_the_revision_of_a_name_changes_when_its_override_expires(self, stepped):
        assert fleet_status(stepped.store).revision_of("db") == "free-0"
        set_override(stepped.store, "db", duration=1)
        held = fleet_status(stepped.store)

        stepped.advance(1)

        status = fleet_status(stepped.store)
        assert (status.now, status.overrides) == (held.now + 1, {})
        with pytest.raises(seawall.StateChanged):
            release_override(stepped.store, "db", if_revision=held.revision_of("db"))
        set_override(stepped.store, "db", if_revision=status.revision_of("db"))
