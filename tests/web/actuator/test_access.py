import pydantic
import pytest

from seawall import ConfigError, Health
from seawall.web import Actuator
from tests.support.actuator import BEARER, TOKEN, Operator

READS = [
    *("", "circuitbreakers", "circuitbreakerevents", "retries", "retryevents/pay", "hedges"),
    *("streamcircuitbreakerevents", "overrides", "prometheus", "queues", "queues/q/jobs", "runs"),
    *("runs/trip/1", "leaders", "dashboard", "dashboard/data", "health/db", "health/no", "no"),
]
ACTIONS = ["circuitbreakers/pay", "refresh", "queues/q/retry", "queues/q/pause", "runs/t/1/cancel"]


def force(operator, headers):
    return operator.post("circuitbreakers/pay", headers, updateState="FORCE_OPEN").status_code


@pytest.mark.parametrize("given", [None, "Bearer wrong", "Bearer", TOKEN, f"Basic {TOKEN}"])
def test_without_the_token_only_the_bare_status_is_readable(operate, registry, given):
    health = Health()
    health.add("db", lambda: {"host": "db-7"})
    operator = operate(registry, health=health)
    headers = {} if given is None else {"Authorization": given}

    replies = [operator.get(path, headers=headers) for path in READS]
    replies += [operator.post(path, headers, updateState="FORCE_OPEN") for path in ACTIONS]

    assert {(reply.status_code, reply.text) for reply in replies} == {(401, replies[0].text)}
    assert registry.circuit_breaker("pay").state == "CLOSED"
    for path in ("health", "health/liveness", "health/readiness"):
        assert operator.get(path, headers=headers).json() == {"status": "UP"}


def test_a_token_that_is_not_ascii_is_just_wrong(registry):
    assert force(Operator("asgi", registry), {"Authorization": b"Bearer \xe9"}) == 401


def test_a_token_may_be_a_secret_of_pydantics(registry):
    assert force(Operator("asgi", registry, token=pydantic.SecretStr(TOKEN)), BEARER) == 200


def test_with_no_token_set_nobody_gets_more(operate, registry):
    operator = operate(registry, token=None)

    for given in ("Bearer None", "Bearer ", ""):
        headers = {"Authorization": given, "Accept": "text/html"}
        assert operator.get("circuitbreakers", headers=headers).status_code == 401
        assert "<html" not in operator.get("dashboard", headers=headers).text
        assert operator.get("health", headers=headers).json() == {"status": "UP"}


def test_the_read_token_cannot_act(operate, registry):
    operator, reader = operate(registry, read_token="look\n"), {"Authorization": "bearer look"}

    assert operator.get("circuitbreakers", headers=reader).status_code == 200
    assert operator.get("dashboard/data", headers=reader).json()["mayAct"] is False
    assert force(operator, reader) == 403
    assert registry.circuit_breaker("pay").state == "CLOSED"


def test_authorize_names_who_acts(operate, registry, mode, caplog):
    def authorize(request):
        user = request.headers.get("x-user")
        return user if user == "ada" or not request.acting else None

    operator = operate(registry, token=None, authorize=mode.function(authorize))

    assert [force(operator, each) for each in ({}, {"X-User": "bo"}, {"X-User": "ada"})] == [
        401,
        403,
        200,
    ]
    assert "FORCE_OPEN on 'circuit breaker pay' by 'ada'" in caplog.text


@pytest.mark.parametrize(
    "authorize", [lambda _: 1 / 0, lambda _: object(), lambda _: "", lambda _: 403]
)
def test_only_a_name_or_true_admits(operate, registry, authorize):
    assert force(operate(registry, authorize=authorize), {}) == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://service.test:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://service.test"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_another_origins_page_is_refused_whatever_its_credentials(
    operate, registry, headers, status
):
    operator = operate(registry, authorize=lambda request: True)

    assert force(operator, {**BEARER, **headers}) == status
    assert operator.get("circuitbreakers", headers=headers).status_code == status
    assert (registry.circuit_breaker("pay").state == "CLOSED") == (status == 403)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": ""}, "token must be non-empty"),
        ({"token": b"hunter2"}, "token must be text, not bytes"),
        ({"token": pydantic.SecretStr(" ")}, "token must be non-empty"),
        ({"token": "hunter2", "read_token": "hunter2"}, "must differ"),
        ({"authorize": True}, "must be a function"),
        ({"store": "postgresql://a:hunter2@127.0.0.1/c"}, "what seawall.connect returns"),
        ({"health": print}, "must be a seawall.Health"),
    ],
)
def test_bad_arguments(registry, options, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Actuator(registry, **options)

    assert "hunter2" not in str(raised.value)
