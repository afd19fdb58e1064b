"""How a policy's requests reach the store, how long they wait, and what the monitor sends."""

import itertools
import logging

import pytest

from seawall import Bulkhead, ConfigError, StoreUnavailable
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.shared_state import Membership
from seawall.core.waits import block
from seawall.events import StoreLost, StoreRecovered
from seawall.policies.shared.client import NoAnswer, StoreClient
from tests.support.calls import holds_after_fork, record, types_of
from tests.support.stepped_fleet import on_a_loop

DOWN, BUSY = NoAnswer.DOWN, NoAnswer.BUSY


class Backend:
    """Answers each request with its payload in upper case, after one read of the store."""

    def __init__(self, process, name="db", store_timeout="1s"):
        self.process, self.batches, self.to_lose, self.delay = process, [], set(), None
        self.outages, self.undone = [], []
        policy = Bulkhead(name, store_timeout=store_timeout)
        self.events = record(policy, StoreLost, StoreRecovered)
        self.client = StoreClient(policy, process, self._send, self._on_outage_changed)
        self.client.monitor.add(self.client)

    def _send(self, payloads, timeout):
        self.batches.append("".join(payloads))
        self.process.read("batch", None, timeout)
        lost, self.to_lose = self.to_lose, set()
        return [None if each in lost else each.upper() for each in payloads], self.delay

    def _on_outage_changed(self):
        self.outages.append(self.client.is_down)

    def steps(self, payload="a", max_wait=0):
        return self.client.request(payload, max_wait, self.undone.append)

    def ask(self, *args):
        return block(self.steps(*args))

    def join(self):
        self.client.join(SECOND)
        return self

    def lose_store(self):
        self.process.is_cut_off = True
        self.client.monitor.report_failure(StoreUnavailable("cut off"))


@pytest.fixture
def process(stepped):
    return stepped.process()


@pytest.fixture
def backend(process):
    backend = Backend(process)
    process.forget_trips()
    return backend


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


class TestBatches:
    @pytest.mark.parametrize("name", ["x" * 201, "a\nb"])
    def test_a_name_must_fit_the_store(self, process, name):
        Backend(process, "x" * 200)

        with pytest.raises(ConfigError, match="up to 200 printable"):
            Backend(process, name)

    def test_a_burst_is_split(self, stepped, backend):
        for _ in range(250):
            backend.client.send("a")

        assert (backend.ask("b"), backend.batches, stepped.ms) == ("B", ["a" * 250, "b"], 0)

    def test_requests_that_lost_a_race_go_first_in_the_next_batch(self, stepped, backend, process):
        backend.to_lose = {"a", "c"}
        for each in "abc":
            backend.client.send(each)
        with process.holding():
            call = stepped.start(backend.ask, "d")
            backend.client.send("e")
        stepped.run()

        assert (backend.batches, call.outcome) == (["abc", "acde"], "D")

    @pytest.mark.parametrize(("store_timeout", "timeout"), [(1, 2), (3, 3)])
    def test_background_work_has_at_least_two_seconds(self, process, store_timeout, timeout):
        Backend(process, store_timeout=store_timeout).ask()

        assert [each.args[-1] for each in process.trips] == [timeout * SECOND] * 2

    def test_a_backend_runs_again_when_it_asks_to_but_not_in_an_outage(self, stepped, backend):
        backend.delay = 40 * MILLISECOND
        backend.ask()
        stepped.run("100ms")
        backend.lose_store()

        assert (backend.ask(), stepped.ms) == (DOWN, 100)
        stepped.run("100ms")
        assert backend.process.times("batch") == [0, 40, 80]


class TestHowLongARequestWaits:
    @pytest.mark.parametrize(
        ("others_answered", "max_wait", "answer", "ms"),
        [
            ([], 5, DOWN, 1000),
            ([200], 0, DOWN, 1000),
            ([201], 0, DOWN, 1201),
            ([900, 1800], 0, BUSY, 2000),
            ([900, 1800, 2700], 3, BUSY, 3000),
        ],
    )
    def test_longer_while_the_store_answers_others(
        self, stepped, backend, process, others_answered, max_wait, answer, ms
    ):
        for at in others_answered:
            stepped.start(process.read, "other", None, SECOND, after=f"{at}ms")

        with process.holding("batch"):
            assert (backend.ask("a", max_wait * SECOND), stepped.ms) == (answer, ms)

        reasons = [each.reason for each in backend.events]
        assert reasons == ["the store did not answer within 1s"] * (answer is DOWN)

    @pytest.mark.parametrize(
        ("pauses", "ms"), [({900: 200}, 1100), ({900: 201}, 1301), ({900: 300, 1300: 500}, 1800)]
    )
    def test_a_process_that_was_paused_waits_a_little_more_once(self, stepped, backend, pauses, ms):
        for at, length in pauses.items():
            stepped.start(stepped.advance, f"{length}ms", after=f"{at}ms")

        with backend.process.holding():
            assert (backend.ask(), stepped.ms) == (DOWN, ms)

    def test_only_the_time_in_the_store_can_start_an_outage(self, stepped, backend, monkeypatch):
        backend.ask()
        monkeypatch.setattr(backend.client, "wake", bool)

        assert (backend.ask(), stepped.ms, backend.events) == (BUSY, 2000, [])

    @pytest.mark.parametrize(("has_answered", "ms"), [(False, 2000), (True, 10_000)])
    def test_building_the_first_policy(self, stepped, process, has_answered, ms):
        process.answered_at = has_answered * stepped.now()

        with process.holding():
            assert (Backend(process).client.is_down, stepped.ms) == (True, ms)
            assert (Backend(process).client.is_down, stepped.ms) == (True, ms)

    @pytest.mark.parametrize(
        ("store", "set_up", "ms"),
        [("silent", 60, 1000), ("alive", 2.5, 3500), ("alive", 60, 11_000), ("lazy", 60, 11_000)],
    )
    def test_a_first_call_waits_for_the_set_up_that_building_could_not(
        self, stepped, process, store, set_up, ms
    ):
        def set_up_store():
            with process.holding("probes"):
                stepped.run(set_up)

        process.answered_at = (store == "alive") * stepped.now()
        process.is_deferred = store == "lazy"
        if process.is_deferred:
            backend = Backend(process)
            stepped.run("1m")
            assert process.trips == []
            stepped.restart_stopwatch()
        stepped.start(set_up_store)
        if not process.is_deferred:
            backend = on_a_loop(Backend, process)

        with process.holding("batch"):
            assert (backend.ask(), stepped.ms) == (DOWN, ms)


class TestACallerThatStopsWaiting:
    def interrupt(self, steps):
        with pytest.raises(KeyboardInterrupt):
            steps.throw(KeyboardInterrupt)

    def test_its_request_is_not_sent_if_it_would_have_to_be_undone(self, stepped, backend):
        for steps in (backend.steps("a"), backend.client.request("b")):
            next(steps)
            self.interrupt(steps)
        stepped.run()

        assert (backend.batches, backend.undone) == (["b"], [])

    @pytest.mark.parametrize("is_answered", [False, True])
    def test_its_reply_is_undone_once(self, stepped, backend, is_answered):
        requests = backend.steps("a"), backend.client.request("b")
        with backend.process.holding():
            for steps in requests:
                next(steps)
            stepped.run()
        if is_answered:
            stepped.run()
        for steps in requests:
            self.interrupt(steps)
        stepped.run()

        assert backend.undone == ["A"]

    def test_an_outage_ends_every_wait_and_nothing_is_sent_late(self, stepped, backend, process):
        backend.to_lose = {"b"}
        requests = [backend.steps(each) for each in "abc"]
        with process.holding("batch"):
            waits = [next(each) for each in requests[:2]]
            stepped.run()
            waits.append(next(requests[2]))
            backend.client.send("d")
            backend.lose_store()
            assert [each.signal.is_set for each in waits] == [True] * 3
            process.is_cut_off = False
            stepped.run("1s")
        stepped.run()
        with pytest.raises(StopIteration) as ended:
            requests[0].send(True)
        for steps in requests[1:]:
            self.interrupt(steps)

        assert (ended.value.value, "".join(backend.batches), backend.undone) == (DOWN, "ab", ["A"])


class TestOutages:
    def test_the_store_is_probed_four_times_a_second_until_it_is_back(
        self, stepped, backend, process, caplog
    ):
        caplog.set_level(logging.INFO, "seawall")
        process.is_cut_off = True
        assert (backend.ask(), stepped.ms, types_of(backend.events)) == (DOWN, 0, ["STORE_LOST"])
        backend.client.monitor.report_timeout(SECOND)
        assert backend.client.monitor.reason == "cut off"
        stepped.run("600ms")
        process.is_cut_off = False
        stepped.run("2s")

        assert process.times("probes") == [250, 500, 750]
        assert {each.args[1] for each in process.sent("probes")} == {250_000}
        assert (backend.outages, backend.events[1].outage) == ([True, False], 0.75)
        assert [(each.levelname, each.message) for each in caplog.records] == [
            ("WARNING", "bulkhead 'db' follows on_store_error=local: cut off"),
            ("INFO", "bulkhead 'db' has its store back"),
        ]

    def test_a_policy_that_is_built_in_an_outage_starts_in_it(self, stepped, backend, process):
        backend.lose_store()

        assert (Backend(process).ask(), process.sent("batch")) == (DOWN, [])

    def test_a_slow_store_is_back_only_for_those_who_can_wait_for_it(self, stepped, process):
        backends = [Backend(process, store_timeout=each) for each in ("1s", "1001ms")]
        backends[0].lose_store()
        process.is_cut_off, process.latency = False, "1s"

        stepped.run("3s")
        assert [each.outages for each in backends] == [[True], [True, False]]
        process.latency = "999ms"
        stepped.run("2s")
        assert backends[0].outages == [True, False]

    def test_a_slow_probe_starts_no_outage(self, stepped, process):
        strict, tolerant = (Backend(process, store_timeout=each) for each in ("10ms", "1s"))
        with process.holding("batch"):
            strict.ask()
        process.latency = "1500ms"

        stepped.run("2s")

        assert (strict.outages, tolerant.outages) == ([True], [])

    def test_peers_have_five_seconds_to_come_back(self, stepped, backend, process):
        peer = Backend(stepped.process()).join()
        backend.join().lose_store()
        peer.process.close()
        stepped.run("4900ms")
        process.is_cut_off = False

        stepped.run("5s")
        assert backend.client.membership.members == 2
        stepped.run("1s")
        assert backend.client.membership.members == 1


class TestHeartbeats:
    def test_a_policy_that_has_not_joined_causes_no_request(self, stepped, backend):
        stepped.run("3s")

        assert backend.process.trips == []

    def test_a_record_is_read_four_times_a_second(self, stepped, backend):
        reads = []
        backend.client.on_record = lambda record, now: reads.append((stepped.ms, record))
        backend.client.monitor.recount_soon()

        stepped.run("100ms")
        backend.ask()
        stepped.run("400ms")

        assert reads == [(0, None), (250, None), (500, None)]

    def test_they_are_frequent_after_joining_and_then_come_every_second(self, stepped, backend):
        backend.join().join()
        stepped.run("4s")

        beats = backend.process.sent("heartbeat")
        assert gaps(each.ms for each in beats) == [0, 20, 40, 80, 160, 250, 500, 750, 1000, 1000]
        assert {each.args[1] for each in beats} == {5_000_000}

    def test_they_stay_frequent_until_the_peers_have_counted_the_member(self, stepped, backend):
        Backend(stepped.process()).join().process.close()
        stepped.run("1ms")
        confirmed = Backend(backend.process, "other").join()
        backend.join()

        stepped.run("3s")

        assert max(gaps(backend.process.times("heartbeat"))) == 250
        assert confirmed.client.confirmed_membership and not backend.client.confirmed_membership

    @pytest.mark.parametrize("has_peer", [False, True])
    def test_what_the_peers_have_used_is_read_every_second(self, stepped, backend, has_peer):
        reads = []
        backend.client.on_refresh = lambda timeout: reads.append(stepped.ms)
        peers = [Backend(stepped.process()).join() for _ in range(has_peer)]
        backend.join()

        stepped.run("4s")

        assert reads == [0, 1050, 2800, 3800] * len(peers)

    def test_a_member_is_confirmed_by_peers_that_have_renewed_since_it_joined(self, backend):
        def confirmed(members, expires, oldest, **keywords):
            client.update_membership(Membership(members, 0, expires, oldest), **keywords)
            return client.confirmed_membership and client.confirmed_membership.members

        client = backend.client
        assert confirmed(2, 100, 90, may_shrink=False) is None
        assert confirmed(2, 110, 99) is None
        assert confirmed(2, 120, 100, may_shrink=False) == 2
        assert confirmed(3, 50, 10) == 3

    def test_a_forked_child_is_a_new_member_without_its_parents_requests(self, stepped, backend):
        client, parent_id = backend.join().client, backend.client.member_id
        client.send("a")

        assert holds_after_fork(
            lambda: (
                (client.membership, client.confirmed_membership) == (None, None)
                and client.member_id != parent_id
                and (backend.ask("b"), backend.batches) == ("B", ["b"])
            )
        )


class TestClosing:
    @pytest.mark.parametrize(("latency", "ms"), [("300ms", 300), ("5s", 1000)])
    def test_it_waits_up_to_a_second_for_what_is_unsent(self, stepped, backend, latency, ms):
        backend.client.on_flush = lambda: backend.client.send("a")
        backend.process.latency = latency

        backend.process.close()

        assert (backend.batches, stepped.ms) == (["a"], ms)

    def test_it_waits_for_a_heartbeat_and_then_sends_none_until_a_call(self, stepped, backend):
        process = backend.join().process
        process.latency = "300ms"
        stepped.run()

        process.close()
        assert stepped.ms == 300
        process.latency = 0
        stepped.run("2s")
        backend.ask()
        stepped.run()

        assert process.times("heartbeat seawall-store-monitor") == [0, 2300]

    def test_it_does_not_wait_for_a_store_that_is_down(self, stepped, backend):
        flushes = []
        backend.client.on_flush = lambda: flushes.append(1)
        with backend.process.holding():
            backend.ask()
            stepped.run("500ms")

            backend.process.close()

        assert (stepped.ms, flushes) == (1500, [])
