"""What users of Resilience4j have reported about its configuration."""

import pytest

import seawall
from seawall import Registry
from tests.support.calls import Script, record
from tests.support.configs import config, listed, refusal


def test_instances_and_named_configs_inherit_the_default():
    configs = {"default": {"failureRateThreshold": 30, "slidingWindowSize": 9}, "shared": {}}
    instances = listed(a={"slidingWindowSize": 5}, b={"baseConfig": "shared"})

    a, b = Registry(config(circuitbreaker={"configs": configs, **instances})).policies()

    assert (a.settings.failure_rate_threshold, a.settings.sliding_window_size) == (30, 5)
    assert (b.settings.failure_rate_threshold, b.settings.sliding_window_size) == (30, 9)


def test_a_missing_instances_level_is_refused_with_the_right_path():
    message = refusal(Registry, config(retry={"pay": {"maxAttempts": 5}}))

    assert "resilience4j.retry.pay.maxAttempts" in message
    assert "resilience4j.retry.instances.pay.maxAttempts" in message


def test_an_instance_named_default_is_pointed_out(caplog):
    registry = Registry(config(retry={"backends": {"default": {"maxAttempts": 5}}}))

    assert "resilience4j.retry.backends.default" in caplog.text
    assert "resilience4j.retry.configs.default" in caplog.text
    assert "not inherited" in refusal(registry.retry, "pay")


def test_a_nested_duration_never_gives_the_default():
    registry = Registry(config(retry=listed(pay={"wait-duration": {"seconds": "2s"}})))

    assert "Write wait-duration: 2s." in refusal(registry.retry, "pay")


def test_an_instance_can_change_the_schedule_of_its_base_either_way(clock):
    growing = {"enableExponentialBackoff": True, "exponentialBackoffMultiplier": 2}
    section = {
        "configs": {"fixed": {"waitDuration": "1s"}, "growing": {"waitDuration": "1s", **growing}},
        **listed(
            a={"baseConfig": "fixed", **growing},
            b={"baseConfig": "growing", "enableExponentialBackoff": False, "waitDuration": "3s"},
        ),
    }

    for retry in Registry(config(retry=section), clock=clock).policies():
        retry.call(Script(OSError(), OSError(), "done"))

    assert clock.sleeps == [1, 2, 3, 3]


def test_a_list_replaces_the_inherited_one():
    section = {
        "configs": {"default": {"ignoreExceptions": ["KeyError", "OSError"]}},
        **listed(a={"ignoreExceptions": ["ValueError"]}),
    }

    assert Registry(config(retry=section)).retry("a").settings.ignore_exceptions == (ValueError,)


@pytest.mark.parametrize("name", ["com.acme.Missing", "java.io.IOException.class", "not a name"])
def test_an_unknown_or_malformed_class_is_named_with_its_key(name):
    registry = Registry(config(circuitbreaker=listed(a={"recordExceptions": f'["{name}"]'})))

    message = refusal(registry.circuit_breaker, "a")

    assert name in message and "instances.a.recordExceptions" in message


def test_one_call_shows_the_effective_values():
    default = {"waitDuration": 2000, "retryExceptions": "java.io.IOException, KeyError"}
    registry = Registry(config(retry={"configs": {"default": default}, **listed(a={})}))
    registry.retry("a").update(max_attempts=4)

    shown = registry.describe()["retry"]["a"]

    assert (shown["max_attempts"], shown["wait_duration"]) == (4, "2s")
    assert shown["retry_exceptions"] == ["java.io.IOException", "KeyError"]


def test_a_decorated_function_takes_new_limits(write, mode, clock):
    text = """
        resilience4j.ratelimiter.instances:
          a: {{limitForPeriod: {}, limitRefreshPeriod: 1s, timeoutDuration: 0}}
        """
    guarded = seawall.rate_limiter("a", fallback=lambda error: 0)(mode.function(lambda: 1))
    registry = seawall.configure(write(text.format(2)), clock=clock)
    assert sum(mode.run(guarded) for _ in range(9)) == 2

    write(text.format(5))
    registry.reload()
    clock.advance("1s")

    assert sum(mode.run(guarded) for _ in range(9)) == 5


def test_an_open_breaker_stays_open_and_keeps_its_listeners(write):
    text = "resilience4j.circuitbreaker.instances.a.slidingWindowSize: {}"
    registry = Registry(write(text.format(10)))
    registry.circuit_breaker("a").transition_to("OPEN")
    heard = record(registry.circuit_breaker("a"), seawall.events.CircuitBreakerNotPermitted)

    write(text.format(20))
    registry.reload()

    breaker = registry.circuit_breaker("a")
    with pytest.raises(seawall.CallNotPermitted):
        breaker.call(int)
    assert (breaker.state, breaker.settings.sliding_window_size, len(heard)) == ("OPEN", 20, 1)
