"""Policies that are built in code appear in the default registry's metrics by themselves."""

import gc
import weakref

import pytest

import seawall
from seawall.core.unlisted import MAX_UNLISTED
from tests.support.actuator import Operator, Scrape, fail

pytestmark = pytest.mark.usefixtures("isolated_registry")

ONCE = {"limit_refresh_period": "1d", "timeout_duration": 0}


def scrape(operator):
    return Scrape(operator.get("prometheus").text)


def names(operator):
    # The counts of jobs and steps have names too, and belong to the whole process.
    samples = (each for each in scrape(operator).samples if each.name.startswith("resilience4j_"))
    return {each.labels["name"] for each in samples}


def test_policies_built_before_and_after_the_actuator_are_counted():
    before = seawall.RateLimiter("before", limit_for_period=1, **ONCE)
    operator = Operator("wsgi")
    after = seawall.RateLimiter("after", limit_for_period=1, **ONCE)
    fail(before, times=3), fail(after, times=4)

    found = scrape(operator)
    assert found("seawall_ratelimiter_rejected_calls_total", name="before") == 2
    assert found("seawall_ratelimiter_rejected_calls_total", name="after") == 3


def test_standard_is_shown_and_its_breaker_can_be_forced_open():
    operator, payments = Operator("wsgi"), seawall.standard("payments", max_attempts=1)
    fail(payments, ConnectionError())

    assert names(operator) == {"payments", "payments-attempt"}
    (event,) = operator.read("circuitbreakerevents/payments")["circuitBreakerEvents"]
    assert event["type"] == "ERROR"
    reply = operator.post("circuitbreakers/payments", updateState="FORCE_OPEN")
    assert reply.json()["currentState"] == "FORCED_OPEN"
    with pytest.raises(seawall.CallNotPermitted):
        payments.call(int)


def test_being_shown_keeps_no_policy_alive():
    operator, breaker = Operator("wsgi"), seawall.CircuitBreaker("gone")
    fail(breaker)
    assert names(operator) == {"gone"}
    ref = weakref.ref(breaker)

    del breaker
    gc.collect()

    assert ref() is None
    assert names(operator) == set()


def test_the_number_shown_is_bounded(caplog):
    kept = [seawall.Retry(f"user-{number}") for number in range(MAX_UNLISTED + 5)]

    assert seawall.default_registry().unlisted.all() == kept[:MAX_UNLISTED]
    assert [record.policy for record in caplog.records] == [f"user-{MAX_UNLISTED}"]


def test_a_name_is_shown_once_and_a_registrys_own_policy_wins():
    operator = Operator("wsgi")
    first, second = (seawall.Bulkhead("db", max_concurrent_calls=each) for each in (1, 2))
    metric = "resilience4j_bulkhead_max_allowed_concurrent_calls"
    assert scrape(operator)(metric, name="db") == first.settings.max_concurrent_calls

    seawall.default_registry().add(second)
    assert scrape(operator)(metric, name="db") == 2


def test_an_added_policy_reports_each_event_once_and_none_after_its_removal():
    registry, events = seawall.default_registry(), []
    registry.subscribe(events.append, seawall.events.CircuitBreakerError)
    breaker = seawall.CircuitBreaker("b")
    fail(breaker)
    fail(registry.add(breaker))
    registry.remove(breaker)
    fail(breaker)

    assert len(events) == 2


def test_another_registrys_policies_and_the_parts_of_a_policy_are_not_shown():
    other = seawall.Registry({"resilience4j.retry.instances.theirs.maxAttempts": 2})
    kept = other.add(seawall.Retry("added")), seawall.Hedge("hedge")

    assert seawall.default_registry().unlisted.all() == [kept[1]]
    assert names(Operator("wsgi", other)) == {"theirs", "added"}


def test_they_stay_when_the_default_registry_is_replaced():
    retry = seawall.Retry("mine")
    seawall.configure({}), seawall.configure({})

    assert names(Operator("wsgi")) == {retry.name}
