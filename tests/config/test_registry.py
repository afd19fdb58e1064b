import gc
import json
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import seawall
from seawall import CircuitBreaker, ConfigError, Registry, Retry, events
from seawall.config import policy_set
from seawall.core.settings import REQUIRED
from seawall.policies.kinds import all_kinds
from tests.support.calls import Script, record, types_of
from tests.support.configs import config, listed, refusal

EVERY_KIND = config(
    bulkhead=listed(pay={}),
    timelimiter=listed(pay={"timeoutDuration": "30s"}),
    ratelimiter=listed(pay={"limitRefreshPeriod": "1s"}),
    circuitbreaker=listed(pay={}),
    retry=listed(pay={}),
    threadPoolBulkhead=listed(pay={}),
)


def kinds_of(pipeline):
    return [policy.kind for policy in pipeline.policies]


def required_settings(kind):
    required = (name for name, each in kind.settings.items() if each.default is REQUIRED)
    return {name: "arguments" if name == "key" else 1 for name in required}


@pytest.mark.parametrize("kind", all_kinds(), ids=lambda kind: kind.name)
def test_every_kind_has_an_accessor_and_a_decorator(kind):
    needed = required_settings(kind)
    registry = seawall.configure(config(**{kind.section: listed(a=needed)}))

    policy = getattr(registry, kind.name)("a")

    assert isinstance(policy, kind.policy)
    if kind.is_layer:
        assert getattr(seawall, kind.name)("a").policies == (policy,)


@pytest.mark.parametrize("kind", all_kinds(), ids=lambda kind: kind.name)
def test_what_describe_shows_loads_to_the_same_settings(kind):
    needed = required_settings(kind)
    first = Registry(config(**{kind.section: listed(a=needed)}))
    shown = json.loads(json.dumps(first.describe()))[kind.name]

    second = Registry(config(**{kind.section: {"instances": shown}}))

    assert second.get(kind.name, "a").settings == first.get(kind.name, "a").settings


def test_protect_nests_in_the_standard_order_and_prefers_the_semaphore(mode):
    guard = Registry(EVERY_KIND).protect("pay")

    order = ["retry", "circuit_breaker", "rate_limiter", "time_limiter", "bulkhead"]
    assert kinds_of(guard) == order
    assert mode.call(guard, lambda n: n + 1, 1) == 2


def test_aspect_orders_change_the_nesting():
    orders = config(
        circuitbreaker={"circuitBreakerAspectOrder": 1}, retry={"retry-aspect-order": 2}
    )

    guard = Registry(EVERY_KIND, orders).protect("pay")

    assert kinds_of(guard)[:3] == ["circuit_breaker", "retry", "rate_limiter"]


def test_protect_takes_only_kinds_that_list_the_name():
    registry = Registry(config(retry=listed(pay={}), bulkhead={"configs": {"default": {}}}))
    registry.bulkhead("pay")

    assert kinds_of(registry.protect("pay")) == ["retry"]
    assert kinds_of(registry.protect("pay", kinds=["bulkhead", Retry])) == ["retry", "bulkhead"]
    assert "Did you mean 'pay'?" in refusal(registry.protect, "pya y")
    assert "no time limiter" in refusal(registry.protect, "pay", kinds=["timeLimiter"])
    assert "not a kind" in refusal(registry.protect, "pay", kinds=["cache"])
    assert "empty" in refusal(registry.protect, "pay", kinds=[])


def test_the_fallback_runs_once_after_the_attempts(mode, clock):
    registry = Registry(config(retry=listed(pay={"maxAttempts": 4})), clock=clock)
    down = Script(OSError())

    answer = mode.call(registry.protect("pay", fallback=lambda error: "later"), lambda: down())

    assert (answer, down.calls, clock.sleeps) == ("later", 4, [0.5] * 3)


def test_a_named_pipeline_adds_no_frame():
    registry = Registry(config(retry=listed(pay={}), circuitbreaker=listed(pay={})))

    def depth():
        frame, count = sys._getframe(), 0
        while frame := frame.f_back:
            count += 1
        return count

    named = registry.protect("pay")(depth)
    plain = seawall.Pipeline(*registry.protect("pay").policies)(depth)
    named(), plain()

    assert named() == plain()


def test_inheritance_runs_from_instance_through_its_bases_to_the_default():
    configs = {
        "default": {"maxAttempts": 9, "waitDuration": 1, "maxRetryAfter": 1},
        "slow": {"waitDuration": "7s", "maxRetryAfter": 2},
        "slower": {"baseConfig": "slow", "maxRetryAfter": "3s"},
        "own": {"maxAttempts": 2},
    }
    registry = Registry(
        config(retry={"configs": configs, **listed(a={"baseConfig": "slower"}, own=None)})
    )

    def values(name):
        settings = registry.retry(name).settings
        return settings.max_attempts, settings.wait_duration, settings.max_retry_after

    assert values("a") == (9, 7, 3)
    assert values("own") == (2, 0.001, 0.001)
    assert values("slow") == (9, 7, 0.002)
    assert values("unlisted") == (9, 0.001, 0.001)


def test_the_default_config_may_have_a_base_and_need_not_exist():
    configs = {"default": {"baseConfig": "root"}, "root": {"maxAttempts": 8}}
    registry = Registry(
        config(
            retry={"configs": configs, **listed(a={"baseConfig": "root"}, b={})},
            bulkhead=listed(a={"baseConfig": "default"}),
        )
    )

    assert [each.settings.max_attempts for each in registry.policies(Retry)] == [8, 8]
    assert registry.bulkhead("a").settings.max_concurrent_calls == 25


def test_a_broken_instance_raises_when_asked_for_and_blocks_no_other(write):
    registry = Registry(
        write("""
        resilience4j.retry.instances:
          good: {maxAttempts: 2}
          bad:
            maxAtempts: 2
            waitDuration: soon
          orphan: {baseConfig: missing}
        """)
    )

    message = refusal(registry.retry, "bad")

    assert "application.yml:4" in message and "Did you mean maxAttempts?" in message
    assert "application.yml:5" in message and "'soon'" in message
    assert "no config named 'missing'" in refusal(registry.protect, "orphan")
    assert [policy.name for policy in registry.policies()] == ["good"]


def test_an_error_about_configuration_survives_pickling():
    with pytest.raises(ConfigError) as caught:
        Registry("missing.yml")

    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_mapping_may_hold_python_values():
    def is_empty(result):
        return not result

    given = {
        "retry_exceptions": [KeyError, "java.io.IOException"],
        "ignore_exceptions": ValueError,
        "result_predicate": is_empty,
        "wait_duration": timedelta(seconds=2),
        "max_retry_after": "1500ms",
    }

    settings = Registry({"seawall": {"retry": listed(a=given)}}).retry("a").settings

    assert settings.retry_exceptions[0] is KeyError
    assert (settings.ignore_exceptions, settings.result_predicate) == ((ValueError,), is_empty)
    assert (settings.wait_duration, settings.max_retry_after) == (2, 1.5)


def test_find_builds_nothing():
    registry = Registry(config(retry={"configs": {"default": {}}}))

    assert registry.find("retry", "a") is None
    assert registry.policies() == []
    assert registry.retry("a") is registry.find(Retry, "a")


def test_threads_that_ask_at_once_get_one_policy():
    registry = Registry(config(retry={"configs": {"default": {}}}))
    added = record(registry, events.PolicyAdded)

    with ThreadPoolExecutor(16) as pool:
        found = set(pool.map(registry.retry, [f"r{n // 16}" for n in range(800)]))

    assert len(found) == len(added) == 50


def test_policies_built_on_demand_are_bounded(monkeypatch):
    monkeypatch.setattr(policy_set, "MAX_ON_DEMAND", 2)
    registry = Registry(config(retry={"configs": {"default": {}}, **listed(a={})}))
    registry.retry("b"), registry.retry("c")

    assert "for_key" in refusal(registry.retry, "d")
    assert registry.retry("b").name == "b"


def test_a_policy_added_in_code_joins_protect_and_outlives_reloads():
    registry = Registry(config(retry=listed(pay={})))
    guard, heard = registry.protect("pay"), record(registry, events.PolicyAdded)

    breaker = registry.add(CircuitBreaker("pay"))
    registry.reload()

    assert guard.policies == (registry.retry("pay"), breaker)
    assert [(event.policy, event.entry) for event in heard] == [("pay", breaker)]
    assert "already has" in refusal(registry.add, Retry("pay"))


def test_a_removed_policy_is_forgotten_and_goes_on_working(caplog):
    registry = Registry(config(retry=listed(pay={})))
    breaker = registry.add(CircuitBreaker("host"))
    heard = record(registry, events.PolicyRemoved, events.CircuitBreakerStateTransition)

    assert not registry.remove(CircuitBreaker("host"))
    assert registry.remove(breaker)
    assert not registry.remove(breaker)
    assert breaker.call(lambda: 7) == 7
    breaker.transition_to("OPEN")

    assert registry.policies() == [registry.retry("pay")]
    assert [(type(event), event.entry) for event in heard] == [(events.PolicyRemoved, breaker)]
    assert "no longer configured" not in caplog.text
    gone = weakref.ref(breaker)
    del breaker, heard[:]
    gc.collect()
    assert gone() is None


def test_removing_a_policy_built_from_a_config_makes_room_for_another(monkeypatch):
    monkeypatch.setattr(policy_set, "MAX_ON_DEMAND", 1)
    registry = Registry(config(retry={"configs": {"default": {}}}))

    for name in "abc":
        assert registry.remove(registry.retry(name))

    registry.retry("d")
    assert "already been built" in refusal(registry.retry, "e")


def test_a_policy_that_is_listed_or_guards_a_function_is_not_removed():
    registry = Registry(config(retry=listed(pay={})))
    breaker = registry.add(CircuitBreaker("pay"))
    guarded = registry.protect("pay")(lambda: 7)

    assert "is configured" in refusal(registry.remove, registry.retry("pay"))
    assert "in use" in refusal(registry.remove, breaker)
    del guarded
    assert registry.remove(breaker)


def test_subscribe_covers_present_and_future_policies_until_it_is_ended():
    registry = Registry(config(circuitbreaker={"configs": {"default": {}}, **listed(now={})}))
    heard = []
    unsubscribe = registry.subscribe(heard.append, events.CircuitBreakerStateTransition)

    for name in ("now", "later"):
        registry.circuit_breaker(name).transition_to("OPEN")
        assert not registry.circuit_breaker(name).has_routine_listeners
    unsubscribe()
    registry.circuit_breaker("later").reset()

    assert [event.policy for event in heard] == ["now", "later"]


def test_subscribe_with_no_types_hears_everything():
    registry = Registry(config(circuitbreaker={"configs": {"default": {}}}))
    heard = record(registry)

    registry.circuit_breaker("a").call(int)
    registry.reload()

    assert types_of(heard) == ["ADDED", "SUCCESS", "RELOADED"]


def test_shared_needs_a_store_and_passes_it_on(tmp_path):
    shared = config(bulkhead=listed(a={"shared": True}, b={}))

    assert "needs a store" in refusal(Registry(shared).bulkhead, "a")
    assert "hunter2" not in refusal(Registry, shared, store="redis://:hunter2@127.0.0.1")
    with seawall.connect(tmp_path / "state.db") as store:
        registry = Registry(shared, store=store)
        assert registry.store is registry.bulkhead("a").store is store
        assert registry.bulkhead("b").store is None


def test_a_registry_keeps_no_decorated_function_alive():
    registry = Registry(config(retry=listed(pay={})))

    def target():
        return 1

    registry.protect("pay")(target)()
    reference = weakref.ref(target)
    del target
    gc.collect()

    assert reference() is None
    assert not registry._pipelines
