"""Keys of shared breakers and bulkheads. Each store object is a process."""

import threading
from contextlib import ExitStack, suppress

import pytest

import seawall
from seawall import Bulkhead, BulkheadFull, CallNotPermitted, CircuitBreaker
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import DAY
from seawall.core.waits import block
from tests.policies.test_keyed import fail
from tests.support.calls import eventually
from tests.support.fleet import LONG_STORE_TIMEOUT, fleet
from tests.support.relay import Relay
from tests.support.stores import on


@pytest.fixture
def breakers(site):
    def start(count, **settings):
        settings = {"sliding_window_size": 6, "wait_duration_in_open_state": "1h", **settings}
        return [
            CircuitBreaker("hooks", store=site.connect(), **settings | LONG_STORE_TIMEOUT)
            for _ in range(count)
        ]

    return start


def sync(*breakers):
    for each in breakers:
        each.backend.keys._read_at = 0
        each.backend.client.flush(2**62)


def states(breakers, key):
    return [each.for_key(key).state for each in breakers]


def test_failures_that_no_process_sees_enough_of_open_the_key_everywhere(breakers, mode):
    first, second, third = everyone = breakers(3)
    mode.call(third.for_key("a"), int)
    fail(first.for_key("a"), 3)
    fail(second.for_key("a"), 3)

    eventually(lambda: sync(*everyone) or states(everyone, "a") == ["OPEN"] * 3)

    [newcomer] = breakers(1)
    with pytest.raises(CallNotPermitted) as caught:
        mode.call(newcomer.for_key("a"), int)
    assert 3500 < caught.value.retry_after <= 3600
    assert mode.call(newcomer.for_key("b"), int) == 0
    assert (newcomer.open_keys(), newcomer.metrics.open_keys) == ({"a": "OPEN"}, 1)


@on("sqlite")
def test_a_process_that_fails_alone_opens_the_key_only_for_itself(breakers):
    bad, good = everyone = breakers(2)
    eventually(lambda: bad.backend.client.membership.members == 2)
    good.for_key("a").call(int)

    fail(bad.for_key("a"), 6)
    sync(bad, good, bad, good)

    assert states(everyone, "a") == ["OPEN", "CLOSED"]


@on("sqlite")
def test_one_processes_good_probe_closes_the_key_for_all(breakers):
    probes = {"permitted_number_of_calls_in_half_open_state": 1}
    everyone = breakers(2, wait_duration_in_open_state="1ms", **probes)
    for each in everyone:
        fail(each.for_key("a"), 3)
    eventually(lambda: sync(*everyone) or states(everyone, "a") == ["OPEN"] * 2)

    def probe():
        with suppress(CallNotPermitted):
            return everyone[0].for_key("a").call(lambda: True)

    eventually(probe)
    sync(*everyone)

    assert states(everyone, "a") == ["CLOSED"] * 2


def test_a_key_that_is_forced_by_hand_reaches_everyone_until_a_reset(breakers):
    first, second = breakers(2)
    second.for_key("a").call(int)

    first.for_key("a").transition_to("FORCED_OPEN")
    eventually(lambda: second.open_keys() == {"a": "FORCED_OPEN"})

    [operator] = breakers(1)
    operator.reset()
    sync(first, second)
    assert first.open_keys() == second.open_keys() == {}


@on("sqlite")
def test_a_process_that_opens_a_key_and_exits_has_told_the_next(site, breakers):
    code = """
        breaker = seawall.CircuitBreaker("hooks", store=store, sliding_window_size=6)
        breaker.update(**LONG_STORE_TIMEOUT)
        for _ in range(6):
            try:
                breaker.for_key("sk-secret").call(open, "/")
            except OSError:
                pass
    """
    with fleet(site, code) as [member]:
        assert member.wait() == 0

    with pytest.raises(CallNotPermitted):
        breakers(1)[0].for_key("sk-secret").call(int)
    records = site.connect().shared.read("keys:hooks", None, 10**10).records
    assert len(records) == 1 and "secret" not in str(records)


@on("sqlite")
def test_healthy_keys_cost_no_record_and_no_thread(site, breakers):
    [breaker] = breakers(1)
    breaker.for_key(0).call(int)
    threads = threading.active_count()

    for number in range(500):
        breaker.for_key(number).call(int)
    sync(breaker)

    assert threading.active_count() <= threads
    assert not site.connect().shared.read("keys:hooks", None, 10**10).records


def bulkheads(site, count, **settings):
    settings = {"max_concurrent_calls": 2, **LONG_STORE_TIMEOUT, **settings}
    return [Bulkhead("hooks", store=site.connect(), **settings) for _ in range(count)]


def test_a_keys_limit_holds_across_processes(site, mode):
    first, second = bulkheads(site, 2)

    with first.for_key("a").guard(), second.for_key("a").guard():
        with pytest.raises(BulkheadFull, match="this key"):
            mode.call(second.for_key("a"), int)
        assert mode.call(second.for_key("b"), int) == second.call(int) == 0

    assert mode.call(second.for_key("a"), int) == 0
    eventually(lambda: first.metrics.keys == second.metrics.keys == 0)


def test_threads_never_exceed_a_keys_limit(site):
    everyone = bulkheads(site, 2, max_wait_duration="30s")
    running, peaks, lock = {0: 0, 1: 0, 2: 0}, [], threading.Lock()

    def work(bulkhead, number):
        for turn in range(8):
            key = (number + turn) % 3
            with bulkhead.for_key(key).guard():
                with lock:
                    running[key] += 1
                    peaks.append(running[key])
                bulkhead.for_key(key).metrics  # noqa: B018
                with lock:
                    running[key] -= 1

    threads = [threading.Thread(target=work, args=(everyone[n % 2], n)) for n in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert (len(peaks), max(peaks)) == (96, 2)


@on("redis")
def test_a_key_keeps_its_lease_while_it_runs_and_loses_it_when_its_process_dies(site):
    code = """
        bulkhead = seawall.Bulkhead("hooks", store=store, max_concurrent_calls=1, lease="1s")
        bulkhead.update(**LONG_STORE_TIMEOUT)
        with bulkhead.for_key("a").guard():
            say("running")
            hear()
    """
    [bulkhead] = bulkheads(site, 1, max_concurrent_calls=1, max_wait_duration="1.3s")
    with fleet(site, code) as [member]:
        member.hear()
        with pytest.raises(BulkheadFull):
            bulkhead.for_key("a").call(int)

    bulkhead.update(max_wait_duration="30s")
    assert bulkhead.for_key("a").call(int) == 0


@on("redis")
@pytest.mark.parametrize(("mode_in_outage", "admits"), [("local", True), ("reject", False)])
def test_keys_follow_on_store_error(site, mode_in_outage, admits):
    def runs(guard):
        with suppress(seawall.Rejected):
            return guard.call(lambda: True)
        return False

    with Relay(site.server.port) as relay, ExitStack() as stack:
        store = stack.enter_context(seawall.connect(relay.url(site.url), namespace=site.namespace))
        shared = {"store": store, "on_store_error": mode_in_outage, "store_timeout": "100ms"}
        breaker, bulkhead = CircuitBreaker("a", **shared), Bulkhead("a", **shared)
        guards = [breaker.for_key("a"), bulkhead.for_key("a")]
        eventually(lambda: all(map(runs, guards)) and bulkhead.backend.client.confirmed_membership)

        relay.black_hole()
        eventually(lambda: runs(guards[1]) == admits and breaker.backend.client.is_down)
        assert [runs(each) for each in guards] == [admits] * 2

        relay.heal()
        eventually(lambda: not bulkhead.backend.client.is_down and all(map(runs, guards)))


@on("sqlite")
def test_a_permit_that_is_released_just_after_a_renewal_is_reported_at_once(site):
    holder, other = bulkheads(site, 2, max_concurrent_calls=1, lease="1h")
    backend = holder._key_backends().get("a")
    block(backend.acquire(0))

    def renew_and_release(timeout):
        del backend.sync
        is_synced, _ = backend.sync(timeout)
        # As when an abandoned call ends. No caller waits for the store.
        backend.on_release(backend.pool, may_wait=False)
        return is_synced, DAY

    backend.sync = renew_and_release
    backend._wake()

    eventually(lambda: other.for_key("a").metrics.available_concurrent_calls == 1)


@on("sqlite")
def test_each_key_of_a_batch_has_the_whole_store_timeout(site, monkeypatch):
    """Otherwise a process with many keys would take a healthy store for down."""
    [bulkhead] = bulkheads(site, 1)
    client, trips = bulkhead.backend.client, []
    lease_permits = client.state.lease_permits

    def timed(claim, timeout):
        timed_from, grant = client._batch_sent_at, lease_permits(claim, timeout)
        trips.append((timed_from, SYSTEM_CLOCK.now()))
        return grant

    monkeypatch.setattr(client.state, "lease_permits", timed)
    with bulkhead.lock:  # So that both keys are in one batch.
        for key in "ab":
            bulkhead._key_backends().get(key)._wake()
    eventually(lambda: len(trips) >= 2)

    (_, first_ended), (second_timed_from, _) = trips[:2]
    assert second_timed_from >= first_ended


@on("sqlite")
def test_a_key_counts_as_in_use_and_follows_a_new_limit(site):
    [bulkhead] = bulkheads(site, 1, max_concurrent_calls=1)

    with bulkhead.for_key("a").guard():
        assert bulkhead.metrics.keys == 1
        bulkhead.update(max_concurrent_calls=2)
        assert bulkhead.for_key("a").call(int) == 0


@on("sqlite")
def test_a_refused_move_of_a_key_writes_nothing(site, breakers):
    [breaker] = breakers(1)
    breaker.for_key("a").call(int)

    with breaker.lock, pytest.raises(seawall.ConfigError, match="cannot move from CLOSED"):
        breaker.for_key("a").transition_to("HALF_OPEN")
    sync(breaker)

    assert not breaker.store.shared.read("keys:hooks", None, 10**10).records
