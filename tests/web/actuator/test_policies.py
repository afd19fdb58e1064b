import gc
import json
import weakref

import httpx
import pytest

import seawall
from seawall.web import Actuator
from seawall.web.actuator import streams
from tests.support.actuator import BEARER, TOKEN, fail
from tests.support.calls import eventually

EPOCH = "1970-01-01T00:00:00.000Z"


def types(operator, path):
    (events,) = operator.read(path).values()
    return [event["type"] for event in events]


def test_breakers(operator, registry):
    breaker = registry.circuit_breaker("pay")
    assert operator.read("circuitbreakers")["circuitBreakers"]["pay"]["failureRate"] == "-1.0%"
    breaker.call(int)
    fail(breaker, times=5)

    assert operator.read("circuitbreakers") == {
        "circuitBreakers": {
            "pay": {
                "failureRate": "75.0%",
                "slowCallRate": "0.0%",
                "failureRateThreshold": "50.0%",
                "slowCallRateThreshold": "100.0%",
                "bufferedCalls": 4,
                "failedCalls": 3,
                "slowCalls": 0,
                "slowFailedCalls": 0,
                "notPermittedCalls": 2,
                "state": "OPEN",
            }
        }
    }


def test_lists(operator, registry):
    registry.add(seawall.Hedge("search", delay="1s"))

    paths = ("retries", "ratelimiters", "bulkheads", "timelimiters", "hedges")
    assert [operator.read(path) for path in paths] == [
        {"retries": ["pay"]},
        {"rateLimiters": ["pay"]},
        {"bulkheads": ["mail", "pay"]},
        {"timeLimiters": ["pay"]},
        {"hedges": ["search"]},
    ]


def test_the_index_and_wrong_requests(operator):
    assert operator.read("")["_links"]["retries"] == {"href": "/actuator/retries"}
    assert operator.get("retrys").status_code == 404
    assert operator.post("retries").headers["allow"] == "GET"
    assert operator.get("circuitbreakers/pay?updateState=FORCE_OPEN").status_code == 405


def test_breaker_events(operator, registry):
    fail(registry.circuit_breaker("pay"), OSError("no route to db://app:hunter2@db"), times=5)

    events = operator.read("circuitbreakerevents")["circuitBreakerEvents"]

    common = {"circuitBreakerName": "pay", "creationTime": EPOCH}
    nothing = {"errorMessage": None, "durationInMs": None, "stateTransition": None}
    assert events[3:] == [
        {
            **common,
            **nothing,
            "type": "ERROR",
            "errorMessage": "OSError: no route to db://***@db",
            "durationInMs": 0,
        },
        {**common, **nothing, "type": "FAILURE_RATE_EXCEEDED"},
        {**common, **nothing, "type": "STATE_TRANSITION", "stateTransition": "CLOSED_TO_OPEN"},
        {**common, **nothing, "type": "NOT_PERMITTED"},
    ]
    assert types(operator, "circuitbreakerevents/pay/state_transition") == ["STATE_TRANSITION"]
    assert types(operator, "circuitbreakerevents/other") == []
    assert registry.find("circuit_breaker", "other") is None


def test_a_name_with_slashes(operator, registry):
    fail(registry.circuit_breaker("GET /üsers"))

    assert types(operator, "circuitbreakerevents/GET /üsers") == ["ERROR"]
    assert types(operator, "circuitbreakerevents/GET /üsers/error") == ["ERROR"]
    assert operator.post("circuitbreakers/GET%20%2Füsers", updateState="DISABLE").status_code == 200


def test_retry_events(operator, registry):
    fail(registry.retry("pay"))

    assert operator.read("retryevents/pay/retry")["retryEvents"] == [
        {
            "retryName": "pay",
            "type": "RETRY",
            "creationTime": EPOCH,
            "errorMessage": "OSError: refused",
            "numberOfAttempts": 1,
        }
    ]


def test_limiter_events_need_subscribe_for_events(operator, registry):
    limiter = registry.rate_limiter("pay")
    fail(limiter, times=2)
    assert types(operator, "ratelimiterevents") == []

    limiter.update(subscribe_for_events=True)
    fail(limiter)
    assert types(operator, "ratelimiterevents") == ["FAILED_ACQUIRE"]


def test_successes_are_kept_only_on_request(operate, operator, registry):
    registry.protect("pay").call(int)
    assert not any(policy.has_routine_listeners for policy in registry.policies())
    assert types(operator, "circuitbreakerevents") == []

    listening = operate(registry, success_events=True)
    registry.circuit_breaker("pay").call(int)
    registry.thread_pool_bulkhead("mail").call(int)
    assert types(listening, "circuitbreakerevents") == ["SUCCESS"]
    assert types(listening, "bulkheadevents/mail")[0] == "CALL_PERMITTED"

    listening.actuator.close()
    assert not any(policy.has_routine_listeners for policy in registry.policies())


def test_the_buffer_is_bounded_and_keeps_no_error_alive(operator, registry):
    class Broken(Exception):
        pass

    breaker, error = registry.circuit_breaker("other"), Broken()
    breaker.update(event_consumer_buffer_size=3)
    fail(breaker, error, times=10)
    error = weakref.ref(error)
    gc.collect()

    assert types(operator, "circuitbreakerevents") == ["ERROR"] * 3
    assert error() is None


class TestStream:
    @pytest.fixture(params=["asgi", "wsgi"])
    def served(self, request, registry):
        actuator = Actuator(registry, token=TOKEN)
        options = {"headers": BEARER, "trust_env": False, "timeout": 30}
        if request.param == "wsgi":
            transport = httpx.WSGITransport(actuator.wsgi)
            yield actuator, httpx.Client(base_url="http://x.test", transport=transport, **options)
            return
        with actuator.serve(0) as server, httpx.Client(base_url=server.url, **options) as client:
            yield actuator, client

    @staticmethod
    def first_event(reply):
        fields = {}
        for line in reply.iter_lines():
            name, _, value = line.partition(": ")
            fields[name] = value
            if name == "data":
                return {**fields, "data": json.loads(value)}

    def test_it_filters_resumes_and_cleans_up(self, served, registry):
        actuator, client = served
        breaker = registry.circuit_breaker("pay")

        with client.stream("GET", "/streamcircuitbreakerevents/pay/state_transition") as reply:
            fail(breaker, times=4)
            first = self.first_event(reply)
        fail(breaker)
        resuming = {"Last-Event-ID": first["id"]}
        with client.stream("GET", "/hystrixstreamcircuitbreakerevents", headers=resuming) as reply:
            second = self.first_event(reply)

        assert reply.headers["content-type"] == "text/event-stream"
        assert (first["event"], first["data"]["stateTransition"]) == (
            "STATE_TRANSITION",
            "CLOSED_TO_OPEN",
        )
        assert second["data"]["circuitBreakerRecentEvent"]["type"] == "NOT_PERMITTED"
        assert second["data"]["metrics"]["numberOfFailedCalls"] == 4
        eventually(lambda: not actuator._context.open_streams)

    def test_streams_are_limited_in_number_and_time(self, served, monkeypatch):
        _, client = served
        monkeypatch.setattr(streams, "MAX_STREAMS", 1)
        with client.stream("GET", "/streamcircuitbreakerevents"):
            assert client.get("/streamcircuitbreakerevents").status_code == 503

        monkeypatch.setattr(streams, "_LIFETIME", 0)
        eventually(lambda: client.get("/streamcircuitbreakerevents").text.startswith("retry: "))


def test_the_dashboard_shows_the_last_failure_without_its_secrets(operator, registry):
    fail(registry.circuit_breaker("pay"), OSError("redis://:hunter2@cache is away"))

    policies = operator.read("dashboard/data")["policies"]

    (breaker,) = (each for each in policies if each["kind"] == "circuit_breaker")
    assert breaker["lastError"] == "OSError: redis://***@cache is away"
