import io
import json
import os
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall import Registry, connect, events
from tests.support.actuator import BEARER, TOKEN, Operator, fail
from tests.support.calls import eventually, record

JSON = {**BEARER, "Content-Type": "application/json"}
CONFIG = {"resilience4j": {"circuitbreaker": {"instances": {"pay": {}}}}}


@pytest.fixture
def elsewhere(monkeypatch):
    """After a call, a new registry reports as another process."""
    return lambda: monkeypatch.setattr(
        "seawall.policies.overrides.controller._RUN_ID", os.urandom(4).hex()
    )


@pytest.mark.parametrize(
    ("update", "state"),
    [("FORCE_OPEN", "FORCED_OPEN"), ("disable", "DISABLED"), ("CLOSE", "CLOSED")],
)
def test_resilience4js_state_change(operator, registry, update, state):
    breaker = registry.circuit_breaker("pay")
    fail(breaker, times=4)

    reply = operator.post("circuitbreakers/pay", updateState=update).json()

    assert (reply["circuitBreakerName"], reply["currentState"], breaker.state) == (
        "pay",
        state,
        state,
    )
    assert "reached one process only" in reply["message"]


def test_an_action_is_logged_with_who_and_why_on_one_line(operator, caplog):
    received = record(operator.actuator, events.OperatorAction)

    fields = {"for": "30m", "by": "ada", "reason": "bad\ndeploy"}
    operator.post("circuitbreakers/pay", updateState="FORCE_OPEN", **fields)

    assert [(each.action, each.by, each.reason) for each in received] == [
        ("FORCE_OPEN for 30m", "ada (token)", "bad\ndeploy")
    ]
    assert "by 'ada (token)', reason: 'bad\\ndeploy'" in caplog.text
    assert TOKEN not in caplog.text
    assert operator.read("overrides")["overrides"]["pay"]["until"] == "1970-01-01T00:30:00.000Z"


@pytest.mark.parametrize("given_to", ["registry", "actuator"])
def test_with_a_store_other_processes_follow_an_override(site, given_to, elsewhere):
    operate = partial(Operator, "wsgi")

    def process():
        elsewhere()
        if given_to == "registry":
            registry = Registry(CONFIG, store=site.connect())
            return registry, operate(registry)
        registry = Registry(CONFIG)
        return registry, operate(registry, store=site.connect())

    (mine, operator), (theirs, _) = process(), process()
    with mine, theirs:
        reply = operator.post("circuitbreakers/pay", updateState="FORCE_OPEN").json()
        assert reply["scope"] == "fleet"
        eventually(lambda: theirs.circuit_breaker("pay").state == "FORCED_OPEN")

        def states():
            return [each["circuitBreakers"] for each in operator.read("overrides")["processes"]]

        eventually(lambda: states() == [{"pay": "FORCED_OPEN"}] * 2)
        operator.post("circuitbreakers/pay", updateState="RELEASE")
        eventually(lambda: theirs.circuit_breaker("pay").state == "CLOSED")


def test_an_unknown_breaker_creates_nothing(operator, registry):
    for name in ("other", "a%00b", "x" * 5000):
        assert operator.post(f"circuitbreakers/{name}", updateState="FORCE_OPEN").status_code == 404

    assert [each.name for each in registry.policies("circuit_breaker")] == ["pay"]
    assert operator.read("overrides")["overrides"] == {}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"\xff\xfe\xfd", 400),
        (b"[]", 400),
        (b"[" * 16_000, 400),
        (b'{"updateState": 1' + b"0" * 9000 + b"}", 400),
        (b'{"updateState": "OPEN"}', 400),
        (b'{"updateState": "FORCE_OPEN", "fro": "5m"}', 400),
        (b'{"updateState": "FORCE_OPEN", "for": "soon"}', 400),
        (b'{"updateState": "FORCE_OPEN", "for": 300}', 400),
        (b'{"updateState": "FORCE_OPEN", "reason": "\\ud800"}', 400),
        (b'{"updateState": "CLOSE", "for": "5m"}', 400),
        (b'{"updateState": "FORCE_OPEN"}' + b" " * 10**6, 413),
    ],
    ids=lambda each: repr(each)[:50],
)
def test_a_bad_body_changes_nothing(operator, registry, body, status):
    assert operator.request("POST", "circuitbreakers/pay", JSON, content=body).status_code == status
    assert registry.circuit_breaker("pay").state == "CLOSED"


def test_a_form_is_refused(operator):
    reply = operator.request("POST", "circuitbreakers/pay", data={"updateState": "FORCE_OPEN"})

    assert reply.status_code == 415


@pytest.mark.parametrize(
    ("environ", "status"),
    [
        ({"CONTENT_LENGTH": "100"}, "400"),
        ({"CONTENT_LENGTH": "-1"}, "411"),
        ({"HTTP_TRANSFER_ENCODING": "chunked"}, "411"),
        ({"HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input_terminated": True}, "200"),
    ],
)
def test_wsgi_bodies_of_wrong_or_unknown_length(operator, environ, status):
    statuses = []
    common = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/circuitbreakers/pay",
        "HTTP_AUTHORIZATION": BEARER["Authorization"],
        "CONTENT_TYPE": "application/json",
        "wsgi.input": io.BytesIO(b'{"updateState": "CLOSE"}'),
    }

    operator.actuator.wsgi(common | environ, lambda status, _: statuses.append(status[:3]))

    assert statuses == [status]


VALUES = (
    st.sampled_from(["FORCE_OPEN", "RELEASE", "5m"])
    | st.text(st.characters())
    | st.floats()
    | st.lists(st.none())
)


@settings(max_examples=50)
@given(
    fields=st.dictionaries(
        st.sampled_from(["updateState", "for", "by", "reason", "\ud800"]), VALUES
    )
)
def test_no_body_is_a_server_error(operator, fields):
    reply = operator.request("POST", "circuitbreakers/pay", JSON, content=json.dumps(fields))

    assert reply.status_code in (200, 400)


def test_refresh(operate, tmp_path):
    file, key = tmp_path / "app.properties", "resilience4j.retry.instances.pay.maxAttempts"
    file.write_text(f"{key}=2")
    registry = Registry(file)
    operator = operate(registry)

    file.write_text(f"{key}=5")
    (changed,) = operator.request("POST", "refresh").json()
    file.write_text(f"{key}=many")
    refused = operator.request("POST", "refresh")

    assert "retry.instances.pay" in changed
    assert refused.status_code == 422 and "many" in refused.json()["message"]
    assert registry.retry("pay").settings.max_attempts == 5


def test_the_dashboard_shows_a_breaker_that_is_open_on_another_host(tmp_path, elsewhere):
    url = str(tmp_path / "store.db")
    with (
        connect(url) as store,
        Registry(CONFIG, store=store) as here,
        elsewhere() or Registry(CONFIG, store=store) as there,
    ):
        operator = Operator("wsgi", here)
        there.circuit_breaker("pay").transition_to("OPEN")

        def shown():
            return operator.read("dashboard/data")["policies"][0]["states"]

        eventually(lambda: shown() == {"CLOSED": 1, "OPEN": 1})
