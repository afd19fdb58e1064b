"""What a shared breaker writes to its store about its keys, and when."""

from contextlib import suppress

import pytest

from seawall import CallNotPermitted, CircuitBreaker, ConfigError, StoreUnavailable
from seawall.events import CircuitBreakerKeyStateTransition, StoreLost
from seawall.policies.shared.breaker_keys import KeyRecord
from seawall.policies.shared.keys import digest
from tests.support.calls import Script, holds_after_fork, record
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted

READ, WRITE = "read keys:db", "compare_and_swap keys:db"
SETTINGS = {
    "sliding_window_size": 4,
    "permitted_number_of_calls_in_half_open_state": 1,
    "wait_duration_in_open_state": 2,
    "slow_call_duration_threshold": "5ms",
    **LONG_STORE_TIMEOUT,
}


@pytest.fixture
def breakers(stepped):
    """Processes that have read the keys. The stopwatch starts at a tick of their monitors."""

    def start(count, **settings):
        started = [
            CircuitBreaker("db", store=stepped.process(), clock=stepped, **SETTINGS | settings)
            for _ in range(count)
        ]
        stepped.run("300ms")
        for each in started:
            each.for_key("healthy").call(int)
        for each in started:
            each.store.forget_trips()
        return started

    return start


def fail(breaker, times=1, key="a"):
    for _ in range(times):
        with suppress(OSError):
            breaker.for_key(key).call(Script(OSError()))


def wait_left(breaker):
    with pytest.raises(CallNotPermitted) as rejection:
        breaker.for_key("a").call(int)
    return rejection.value.retry_after


def writes(breaker):
    """For each write, its time and its keys."""
    keys = {digest(each): each for each in "abcde"}
    return [(it.ms, "".join(sorted(map(keys.get, it.args[2])))) for it in breaker.store.sent(WRITE)]


def stored(stepped, key="a"):
    found = stepped.store.shared.read("keys:db", None, 10**10).records.get(digest(key))
    return found and KeyRecord.read(found.text)


def counts(stepped):
    return sorted(each[:3] for each in stored(stepped).reports.values())


class TestReports:
    def test_keys_are_read_every_second_and_written_when_they_change(self, stepped, breakers):
        [a] = breakers(1)
        stepped.run("1s")

        fail(a, key="a"), fail(a, key="b")
        stepped.run("1250ms")
        a.for_key("a").call(int)
        stepped.run("1s")

        assert a.store.times(READ) == [1000, 1250, 2250, 3250]
        assert (writes(a), counts(stepped)) == ([(1250, "ab"), (3250, "a")], [(2, 1, 0)])

    def test_a_slow_call_counts_and_a_process_with_no_calls_writes_nothing(self, stepped, breakers):
        slow, healthy, idle = breakers(3)
        slow.for_key("a").call(stepped.advance, "10ms")
        healthy.for_key("a").call(int)
        assert idle.for_key("a").state == "CLOSED"
        kept = idle.backend.keys.get("a")

        stepped.run("1s")

        assert (counts(stepped), writes(idle), kept.state) == ([(1, 0, 0), (1, 0, 1)], [], "CLOSED")

    def test_a_report_is_renewed_by_a_failure_even_if_its_counts_stay(self, stepped, breakers):
        [a] = breakers(1)
        for _ in range(2):
            fail(a), admitted(a.for_key("a"), 3)
            stepped.run("250ms")

        assert writes(a) == [(250, "a"), (500, "a")]

    @pytest.mark.parametrize(
        ("window", "lifetime"), [({}, 300), ({"sliding_window_type": "TIME_BASED"}, 4)]
    )
    @pytest.mark.parametrize(("early", "state"), [(0, "CLOSED"), (0.001, "OPEN")])
    def test_a_report_counts_until_it_expires(
        self, stepped, breakers, window, lifetime, early, state
    ):
        gone, a = breakers(2, minimum_number_of_calls=4, **window)
        fail(gone, 2)
        gone.store.close()
        stepped.advance(lifetime - early)

        fail(a, 2)
        a.store.close()

        assert a.for_key("a").state == state

    @pytest.mark.parametrize(
        ("calls", "state"),
        [
            ([(0, 2), (0, 2)], "OPEN"),
            ([(0, 2), (0, 1)], "CLOSED"),
            ([(0, 3), (3, 0)], "CLOSED"),
            ([(3, 0), (0, 3)], "CLOSED"),
            ([(9, 2), (0, 1)], "CLOSED"),
            ([(2, 2), (1, 1), (0, 3)], "OPEN"),
        ],
    )
    def test_the_pooled_calls_must_fail_with_and_without_the_worst_process(
        self, stepped, breakers, calls, state
    ):
        everyone = breakers(len(calls), sliding_window_size=20, minimum_number_of_calls=4)
        for each, (successes, failures) in zip(everyone, calls, strict=True):
            admitted(each.for_key("a"), successes), fail(each, failures)

        stepped.run("1250ms")

        assert stored(stepped).state == state

    @pytest.mark.parametrize(("processes", "state"), [(1, "OPEN"), (2, "CLOSED")])
    def test_only_a_process_with_no_peers_opens_a_key_alone(
        self, stepped, breakers, processes, state
    ):
        a, *_ = breakers(processes)
        fail(a, 4)

        stepped.run("250ms")

        assert (stored(stepped).state, wait_left(a)) == (state, 1.75)

    def test_a_process_that_is_slow_alone_opens_nothing(self, stepped, breakers):
        slow, good = breakers(2, slow_call_rate_threshold=50)
        good.for_key("a").call(int)
        for _ in range(3):
            slow.for_key("a").call(stepped.advance, "10ms")

        stepped.run("1s")

        assert (stored(stepped).state, counts(stepped)) == ("CLOSED", [(1, 0, 0), (3, 0, 3)])

    def test_a_write_has_a_bounded_size(self, stepped, breakers, monkeypatch):
        monkeypatch.setattr("seawall.policies.shared.breaker_keys._MAX_WRITES", 2)
        [a] = breakers(1)
        for key in "abcde":
            fail(a, key=key)
        stepped.run("250ms")
        assert writes(a) == [(250, "ab"), (250, "cd"), (250, "e")]

        a.reset()
        stepped.run()

        assert [stored(stepped, key).reports for key in "abcde"] == [{}] * 5

    def test_a_write_has_up_to_500_keys(self, stepped, breakers):
        [a] = breakers(1)
        for key in range(501):
            fail(a, key=key)

        stepped.run("250ms")

        assert [len(each.args[2]) for each in a.store.sent(WRITE)] == [500, 1]

    def test_only_the_keys_in_the_table_are_written(self, stepped, breakers):
        [a] = breakers(1, max_keys=2)
        for key in "abc":
            fail(a, key=key)

        stepped.run("250ms")

        assert writes(a) == [(250, "ab")]

    def test_the_changes_that_wait_for_the_store_are_bounded(self, stepped, breakers):
        [a] = breakers(1, max_keys=2)
        a.store.is_cut_off = True
        for key in "abcd":
            fail(a, key=key)
            stepped.advance("10m")
        a.store.is_cut_off = False

        stepped.run()

        assert [keys for _, keys in writes(a)] == ["cd"]

    @pytest.mark.parametrize(("reply", "again"), [(set(), 250), (StoreUnavailable("lost"), 500)])
    def test_a_write_that_fails_is_made_again(self, stepped, breakers, reply, again):
        [a] = breakers(1)
        a.store.reply_once(WRITE, reply)
        fail(a)

        stepped.run("750ms")

        assert writes(a) == [(250, "a"), (again, "a")]


class TestOpenKeys:
    def test_all_processes_wait_until_the_same_moment(self, stepped, breakers):
        first, second, _ = everyone = breakers(3)
        heard = [record(each, CircuitBreakerKeyStateTransition) for each in everyone]
        fail(first, 2), fail(second, 2)

        stepped.run("250ms")
        assert [each.open_keys() for each in everyone].count({"a": "OPEN"}) == 1
        stepped.run("1500ms")

        assert [wait_left(each) for each in everyone] == [0.5] * 3
        assert [len(each) for each in heard] == [1, 1, 0]
        assert [len(writes(each)) for each in everyone] == [1, 1, 0]
        assert [each.store.times(READ) for each in everyone] == [[250, 1250]] * 2 + [[1000]]
        assert stored(stepped).openings == 1

    def test_failed_probes_keep_the_record_and_lengthen_the_wait(self, stepped, breakers):
        growing = {"enable_exponential_backoff": True, "exponential_backoff_multiplier": 2}
        a, b = breakers(2, slow_call_duration_threshold=60, **growing)
        for _ in range(2):
            a.for_key("a").transition_to("OPEN")
        stepped.run("4001ms")

        with suppress(OSError), b.for_key("a").guard():
            stepped.run("500ms")
            assert (writes(b), b.store.times(READ)[-2:]) == ([], [4000, 4250])
            raise OSError
        assert wait_left(b) == 8
        stepped.run("2s")

        assert (writes(b), stored(stepped).state) == ([(4750, "a")], "OPEN")

    def test_a_good_probe_closes_the_key_with_one_write(self, stepped, breakers):
        a, b = breakers(2)
        a.for_key("a").transition_to("OPEN")
        stepped.run("2001ms")

        admitted(b.for_key("a"), 1)
        stepped.run("250ms")
        admitted(b.for_key("a"), 2)
        stepped.run("1s")

        assert (writes(a), writes(b), a.open_keys()) == ([(0, "a")], [(2250, "a")], {})

    @pytest.mark.parametrize(("mode", "calls"), [("local", 0), ("allow", 1)])
    def test_in_an_outage(self, stepped, breakers, mode, calls):
        [a] = breakers(1, on_store_error=mode)
        a.for_key("a").transition_to("OPEN")
        assert admitted(a.for_key("a"), 1) == 0
        a.store.is_cut_off = True

        stepped.run("250ms")

        assert admitted(a.for_key("a"), 1) == calls

    def test_a_key_follows_the_whole_breaker_and_needs_no_request(self, breakers):
        [a] = breakers(1)
        assert (admitted(a.for_key("a"), 1), a.store.trips) == (1, [])

        a.transition_to("FORCED_OPEN")

        assert admitted(a.for_key("a"), 1) == 0


class TestByHand:
    def test_it_replaces_a_state_that_this_process_has_not_seen(self, stepped, breakers):
        a, b = breakers(2)
        b.for_key("a").transition_to("FORCED_OPEN")

        a.for_key("a").transition_to("DISABLED")

        assert stored(stepped).state == "DISABLED"
        stepped.run("1s")
        assert a.open_keys() == b.open_keys() == {"a": "DISABLED"}
        assert writes(a) == [(0, "a")]

    def test_its_own_record_does_not_restart_the_key(self, stepped, breakers):
        [a] = breakers(1)
        a.for_key("a").transition_to("METRICS_ONLY")
        admitted(a.for_key("a"), 2)

        stepped.run("1s")

        assert a.for_key("a").metrics.buffered_calls == 2

    @pytest.mark.parametrize("second", ["OPEN", "DISABLED"])
    def test_a_second_change_during_the_write_is_written_too(self, stepped, breakers, second):
        [a] = breakers(1)

        with a.store.holding(WRITE):
            stepped.start(a.for_key("a").transition_to, "OPEN")
            stepped.start(a.for_key("a").transition_to, second)
        stepped.run()

        assert (len(writes(a)), stored(stepped).state, a.for_key("a").state) == (2, second, second)

    def test_a_listener_that_waits_does_not_let_a_record_undo_it(self, stepped, breakers):
        a, b = breakers(2)
        b.for_key("a").transition_to("FORCED_OPEN")
        a.subscribe(lambda _: stepped.run("250ms"), CircuitBreakerKeyStateTransition)

        a.for_key("a").transition_to("DISABLED")

        assert (stored(stepped).state, a.for_key("a").state) == ("DISABLED", "DISABLED")

    def test_a_slow_listener_of_a_peers_change_is_no_outage(self, stepped, breakers):
        def page_someone(event):
            heard.append(stepped.ms)
            stepped.run("1s")

        a, b = breakers(2, store_timeout="250ms")
        heard = record(a, StoreLost)
        a.for_key("a").call(int)
        b.for_key("a").transition_to("FORCED_OPEN")
        a.subscribe(page_someone, CircuitBreakerKeyStateTransition)

        a.for_key("b").transition_to("CLOSED")

        assert heard == [0]

    def test_a_full_table_keeps_the_key(self, breakers):
        [a] = breakers(1, max_keys=1)
        fail(a)

        a.for_key("b").transition_to("FORCED_OPEN")

        assert a.open_keys() == {"b": "FORCED_OPEN"}

    def test_a_reset_during_a_write_clears_that_record_too(self, stepped, breakers):
        [a] = breakers(1)
        fail(a)

        with a.store.holding(WRITE):
            stepped.run("250ms")
            stepped.start(a.reset)
        stepped.run()

        assert stored(stepped).reports == {}

    def test_a_refused_change_is_never_written(self, stepped, breakers):
        [a] = breakers(1)

        with pytest.raises(ConfigError):
            a.for_key("a").transition_to("HALF_OPEN")
        stepped.run("1s")

        assert writes(a) == []

    def test_a_reset_clears_each_record_once_even_if_a_write_fails(self, stepped, breakers):
        a, b = breakers(2)
        fail(b, key="a"), b.for_key("b").transition_to("FORCED_OPEN")
        stepped.run("1s")
        a.store.reply_once(WRITE, set())

        for _ in range(2):
            a.reset()
            assert a.for_key("b").state == "CLOSED"
        fail(b, key="c")
        stepped.run("1s")

        assert writes(a) == [(1000, "ab")] * 2
        assert (stored(stepped).reports, stored(stepped, "c").state) == ({}, "CLOSED")

    def test_a_reset_in_an_outage_forgets_the_records_and_is_written_later(self, stepped, breakers):
        a, b = breakers(2)
        b.for_key("a").transition_to("FORCED_OPEN")
        stepped.run("1s")
        a.store.is_cut_off = True

        a.reset()
        assert admitted(a.for_key("a"), 1) == 1
        a.store.is_cut_off = False
        stepped.run("250ms")

        assert stored(stepped).state == "CLOSED"

    def test_a_forked_child_leaves_the_unwritten_changes_to_its_parent(self, stepped, breakers):
        [a] = breakers(1)
        a.for_key("b").transition_to("OPEN")
        a.for_key("b").transition_to("HALF_OPEN")
        a.store.is_cut_off = True
        a.for_key("a").transition_to("FORCED_OPEN")

        def child():
            a.store.is_cut_off = False
            a.store.forget_trips()
            stepped.run("1250ms")
            return a.store.sent(READ) and not writes(a) and admitted(a.for_key("b"), 1)

        with a.for_key("b").guard():
            assert holds_after_fork(child)
