"""An operator's overrides of breakers. Each registry stands for a process."""

import gc
import os
import threading
import weakref

import pytest

import seawall
from seawall.core.durations import MILLISECOND
from seawall.core.shared_state import RecordSnapshot
from seawall.policies.overrides import fleet_status, release_override, set_override
from seawall.policies.overrides.cache import DecisionCache
from seawall.policies.overrides.storage import OverrideDecision, OverrideRequest
from tests.support.calls import eventually, record
from tests.support.fleet import admitted, fleet
from tests.support.relay import Relay
from tests.support.stores import on

INSTANCES = {
    "local": {"slidingWindowSize": 5},
    "shared": {"shared": True, "storeTimeout": "30s"},
    "watching": {"initialState": "METRICS_ONLY"},
}


def source(**instances):
    return {"seawall": {"circuitbreaker": {"configs": {"default": {}}, "instances": instances}}}


@pytest.fixture(autouse=True)
def _poll_often(monkeypatch):
    monkeypatch.setattr("seawall.policies.overrides.controller._POLL_INTERVAL", 30 * MILLISECOND)


@pytest.fixture
def process(site):
    registries = []

    def start():
        registries.append(seawall.Registry(source(**INSTANCES), store=site.connect()))
        return registries[-1]

    yield start
    for registry in registries:
        registry.close()


def states(registry):
    return [registry.circuit_breaker(name).state for name in INSTANCES]


def test_every_process_applies_an_override_and_goes_back(process, store, caplog):
    a, b = process(), process()
    b.circuit_breaker("shared").transition_to("OPEN")

    for name in INSTANCES:
        set_override(store, name, by="ada", reason="incident\n42")
    eventually(lambda: states(a) == states(b) == ["FORCED_OPEN"] * 3)
    assert admitted(a.protect("local"), 1) == 0
    for name in INSTANCES:
        assert release_override(store, name).by == "ada"

    eventually(lambda: states(a) == states(b) == ["CLOSED", "OPEN", "METRICS_ONLY"])
    assert "circuit breaker 'local' is held FORCED_OPEN by 'ada': 'incident\\n42'" in caplog.text
    assert release_override(store, "local") is None


def test_it_holds_from_the_first_call_after_a_restart_and_through_a_reload(process, store):
    for name in ("local", "built-later"):
        set_override(store, name)

    registry = process()

    assert registry.circuit_breaker("local").state == "FORCED_OPEN"
    assert registry.circuit_breaker("built-later").state == "FORCED_OPEN"
    registry.reload()
    assert registry.circuit_breaker("local").state == "FORCED_OPEN"


def listed(store, name):
    return [each.breakers[name] for each in fleet_status(store).processes if name in each.breakers]


def test_a_shared_breaker_follows_overrides_without_a_registry(site, store):
    set_override(store, "pay")

    breaker = seawall.CircuitBreaker("pay", store=site.connect(), store_timeout="30s")
    other = seawall.CircuitBreaker("stock", store=breaker.store, store_timeout="30s")

    assert (admitted(breaker, 1), admitted(other, 1)) == (0, 1)
    eventually(lambda: listed(store, "pay") == ["FORCED_OPEN"])
    release_override(store, "pay")
    set_override(store, "stock")
    eventually(lambda: (breaker.state, other.state) == ("CLOSED", "FORCED_OPEN"))


@on("sqlite")
def test_a_shared_breaker_that_joins_a_registry_is_listed_once_and_outlives_it(
    site, process, store
):
    set_override(store, "pay")
    registry = process()
    breaker = seawall.CircuitBreaker("pay", store=site.connect(), store_timeout="30s")
    changes = record(breaker)

    registry.add(breaker)
    registry.overrides.release("pay")
    assert [each.to_state for each in changes] == ["CLOSED"]
    registry.overrides.force("pay")
    eventually(lambda: listed(store, "pay") == ["FORCED_OPEN"])
    assert len(fleet_status(store).processes) == 1

    registry.close()
    assert breaker.state == "FORCED_OPEN"
    release_override(store, "pay")
    eventually(lambda: breaker.state == "CLOSED")


@pytest.mark.parametrize("built", ["in code", "by a registry"])
def test_the_first_call_after_a_closing_of_the_store_follows_overrides(process, store, mode, built):
    registry = process()
    breaker = registry.circuit_breaker("shared")
    if built == "in code":
        breaker = seawall.CircuitBreaker("shared", store=registry.store, store_timeout="30s")
    registry.store.close()
    set_override(store, "shared")

    with pytest.raises(seawall.CallNotPermitted):
        mode.call(breaker, int)


@on("sqlite")
def test_a_listener_that_waits_does_not_hold_up_the_building_of_a_breaker(store):
    first = seawall.CircuitBreaker("a", store=store, store_timeout="30s")
    received, built, waits = threading.Event(), threading.Event(), []
    first.subscribe(lambda _: (received.set(), waits.append(built.wait(10))))
    set_override(store, "a")
    assert received.wait(30)

    seawall.CircuitBreaker("b", store=store, store_timeout="30s")
    built.set()

    assert eventually(lambda: waits)[0]


@on("sqlite")
def test_an_override_keeps_no_breaker_alive(store):
    set_override(store, "pay")
    kept = seawall.CircuitBreaker("pay", store=store, store_timeout="30s")

    gone = weakref.ref(seawall.CircuitBreaker("pay", store=store, store_timeout="30s"))

    eventually(lambda: gc.collect() is None or gone() is None, timeout=30)
    assert kept.state == "FORCED_OPEN"


def test_a_breaker_in_two_registries_is_free_when_both_have_let_go(clock):
    a, b = seawall.Registry(clock=clock), seawall.Registry(clock=clock)
    breaker = b.add(a.add(seawall.CircuitBreaker("pay", clock=clock)))

    a.overrides.force("pay")
    b.overrides.force("pay", "DISABLED")
    a.overrides.status()
    assert breaker.state == "DISABLED"
    b.overrides.release("pay")
    assert breaker.state == "FORCED_OPEN"
    a.overrides.release("pay")
    assert breaker.state == "CLOSED"


@on("sqlite")
def test_a_change_by_hand_is_undone(process):
    registry = process()
    registry.overrides.force("local")

    registry.circuit_breaker("local").reset()

    eventually(lambda: registry.circuit_breaker("local").state == "FORCED_OPEN")


@on("sqlite")
def test_closing_acts_once_on_breakers_that_opened_by_themselves(process):
    a, b = process(), process()
    breaker = b.circuit_breaker("local")
    breaker.transition_to("OPEN")

    a.overrides.force("local", "CLOSED")
    eventually(lambda: breaker.state == "CLOSED")
    breaker.transition_to("OPEN")
    a.overrides.force("watching")

    eventually(lambda: states(b)[2] == "FORCED_OPEN")
    assert breaker.state == "OPEN"
    assert list(a.overrides.status().overrides) == ["watching"]


@on("redis")
def test_an_override_outlives_a_store_that_restarts_empty_and_expires_without_one(site, process):
    registry = process()
    registry.overrides.force("local")
    registry.overrides.force("watching", duration="1s")

    site.server.kill()
    eventually(lambda: states(registry)[2] == "METRICS_ONLY")
    site.server.start()

    eventually(lambda: list(fleet_status(site.connect()).overrides) == ["local"])
    assert states(registry)[0] == "FORCED_OPEN"


def test_forked_workers_follow_overrides_and_are_listed_without_making_a_call(site, store):
    """As under gunicorn --preload."""
    code = f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        registry = seawall.Registry({source(local=INSTANCES["local"])}, store=store)
        pids = [os.getpid()]
        for _ in range(2):
            if (child := os.fork()) == 0:
                hear()
                os._exit(0)
            pids.append(child)
        say(pids); hear()
    """

    def listed():
        return {each.pid: each.breakers["local"] for each in fleet_status(store).processes}

    with fleet(site, code) as [parent]:
        pids = parent.hear()

        set_override(store, "local")

        eventually(lambda: listed() == dict.fromkeys(pids, "FORCED_OPEN"))


@on("sqlite")
def test_a_registry_without_a_store_can_follow_one(store):
    set_override(store, "local")
    with seawall.Registry(source(local=INSTANCES["local"])) as registry:
        registry.overrides.follow(store)

        assert registry.overrides.reaches_fleet
        assert registry.circuit_breaker("local").state == "FORCED_OPEN"


@on("sqlite")
def test_a_breaker_follows_overrides_for_as_long_as_it_lives_and_is_not_kept_alive(store):
    breaker = seawall.Registry(source(local=INSTANCES["local"]), store=store).circuit_breaker(
        "local"
    )
    gc.collect()

    set_override(store, "local")
    eventually(lambda breaker=breaker: breaker.state == "FORCED_OPEN")

    gone = weakref.ref(breaker)
    del breaker
    eventually(lambda: gc.collect() is None or gone() is None)


@on("sqlite")
def test_an_override_expires_by_the_stores_clock(store, clock):
    with seawall.Registry(source(local=INSTANCES["local"]), store=store, clock=clock) as registry:
        registry.overrides.force("local", duration="30m")
        changes = record(registry.circuit_breaker("local"))

        clock.advance("1h")
        registry.add(seawall.CircuitBreaker("other"))

        assert (registry.circuit_breaker("local").state, changes) == ("FORCED_OPEN", [])


def test_without_a_store_it_reaches_this_process_and_expires(clock, caplog):
    before = set(threading.enumerate())
    registry = seawall.Registry(source(local=INSTANCES["local"]), clock=clock)
    breaker = registry.circuit_breaker("local")
    assert set(threading.enumerate()) <= before

    override = registry.overrides.force("local", "DISABLED", duration="30m")

    status = registry.overrides.status()
    assert not registry.overrides.reaches_fleet
    assert (status.overrides, override.until) == ({"local": override}, 1800)
    assert [(each.pid, each.breakers) for each in status.processes] == [
        (os.getpid(), {"local": "DISABLED"})
    ]
    clock.advance("30m")
    eventually(lambda: breaker.state == "CLOSED")
    registry.overrides.force("local")
    assert registry.overrides.release("local", by="ada").state == "FORCED_OPEN"
    assert breaker.state == "CLOSED"
    assert "is released by 'ada'" in caplog.text


@on("sqlite")
@pytest.mark.parametrize(
    "wrong",
    [{"name": ""}, {"name": "a\0"}, {"state": "OPEN"}, {"duration": "30"}, {"reason": "x" * 501}],
)
def test_a_bad_override_is_rejected_and_stores_nothing(store, wrong):
    with pytest.raises(seawall.ConfigError):
        set_override(store, **{"name": "local"} | wrong)

    assert fleet_status(store).overrides == {}


@on("sqlite")
def test_a_command_to_close_is_not_meant_for_a_process_that_starts_later(store, process):
    earlier = process()
    earlier.overrides.force("shared", "CLOSED")
    earlier.circuit_breaker("shared").transition_to("OPEN")

    assert process().circuit_breaker("shared").state == "OPEN"


@on("sqlite")
def test_a_poll_that_began_earlier_does_not_undo_an_override(process, monkeypatch):
    registry = process()
    shared, poller = registry.store.shared, threading.Event()
    read, forced = shared.read, threading.Event()
    changes = record(registry.circuit_breaker("local"))

    def answer_late(collection, *rest):
        seen = read(collection, *rest)
        if collection == "overrides" and threading.current_thread().name == "seawall-overrides":
            poller.set()
            forced.wait(30)
        return seen

    monkeypatch.setattr(shared, "read", answer_late)
    poller.wait(30)
    registry.overrides.force("local")
    poller.clear()
    forced.set()

    assert poller.wait(30)
    assert [each.to_state for each in changes] == ["FORCED_OPEN"]


@on("redis")
@pytest.mark.parametrize("released", ["before", "after"])
def test_a_process_that_missed_a_release_cannot_bring_the_override_back(site, store, released):
    with Relay(site.server.port) as relay:
        far_store = seawall.connect(relay.url(site.url), namespace=site.namespace)
        with (
            far_store,
            seawall.Registry(source(**INSTANCES), store=far_store) as far,
            seawall.Registry(source(**INSTANCES), store=site.connect()) as near,
        ):
            set_override(store, "local")
            eventually(lambda: states(far)[0] == states(near)[0] == "FORCED_OPEN")
            relay.black_hole()
            if released == "before":
                release_override(store, "local")
                eventually(lambda: states(near)[0] == "CLOSED")
            else:
                near.close()
            site.server.kill()
            site.server.start()
            if released == "after":
                release_override(store, "local")
            relay.disconnect()
            relay.heal()

            eventually(lambda: states(far)[0] == "CLOSED", timeout=30)
            assert fleet_status(store).overrides == {}


def test_the_newest_decision_wins_whichever_is_restored_first():
    def reading(*decisions):
        return RecordSnapshot(10**7, {each.override.name: each.record() for each in decisions})

    forced = OverrideDecision.after(
        None, OverrideRequest.checked("pay", "FORCED_OPEN", None, "", ""), 5_000_000
    )
    # The store's clock was set back in between.
    released = OverrideDecision.after(
        forced.record(), OverrideRequest.to_release("pay", "", ""), 1_000_000
    )
    stale, current = DecisionCache(), DecisionCache()
    stale.merge(reading(forced), 0, 0)
    current.merge(reading(released), 0, 0)

    assert stale.merge(reading(), 0, 0) == {"pay": forced.record()}
    assert current.merge(reading(forced), 0, 0) == {"pay": released.record()}
    assert stale.merge(reading(released), 0, 0) == {}
    assert stale.overrides() == current.overrides() == {released.override}
