"""What the codes and messages mean that a test cannot easily get from a real server."""

from types import SimpleNamespace

import psycopg
import pytest
import redis.exceptions
import starlette.exceptions

from seawall.core import classify

QUESTIONS = {
    "transient": classify.is_transient,
    "definite": classify.is_definite,
    "network": classify.is_network_error,
    "connect": classify.is_connect_error,
    "timeout": classify.is_timeout,
    "overload": classify.is_overload,
    "control_flow": classify.is_control_flow,
}


def facts(error):
    assert classify.may_have_taken_effect(error)
    return " ".join(name for name, ask in QUESTIONS.items() if ask(error))


@pytest.mark.parametrize("attribute", ["sqlstate", "pgcode"])
@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("08006 25P03 25P04 57P01 57P02 57P05", "transient network"),
        ("57P03", "transient network connect"),
        ("25006 40001 40P01 55P03", "transient"),
        ("53100 53300", "transient overload"),
        ("57014", "transient timeout overload"),
        ("22001 23505 28P01 3D000 40002 42501 42601 P0001", "definite"),
        ("25P02 42703 55000 XX000", ""),
    ],
)
def test_the_codes_of_postgres(attribute, codes, expected):
    for code in codes.split():
        for base in (psycopg.Error, psycopg.OperationalError):
            error = type("Failure", (base,), {attribute: code})()
            assert (code, facts(error)) == (code, expected)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("connection failed: fe_sendauth: no password supplied", "definite"),
        ("connection failed: FATAL: no pg_hba.conf entry for host", "definite"),
        ('connection failed: FATAL: database "shop" does not exist', "definite"),
        ('connection failed: FATAL: permission denied for database "shop"', "definite"),
        ("failed to resolve host 'db'", "transient network connect"),
        ('could not translate host name "db" to address', "transient network connect"),
        ("connection timeout expired", "transient network connect timeout overload"),
        ("consuming input failed: EOF detected", "transient network"),
    ],
)
def test_the_messages_of_libpq(message, expected):
    assert facts(psycopg.OperationalError(message)) == expected


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("ConnectionError", "Error 111 connecting to db:6379.", "transient network connect"),
        ("ConnectionError", "Connection closed by server.", "transient network"),
        ("ResponseError", "BUSY Redis is busy running a script.", "transient"),
        ("ResponseError", "MISCONF Errors writing to the AOF file", "transient"),
        ("ResponseError", "NOREPLICAS Not enough good replicas to write.", "transient"),
        ("ResponseError", "BUSYGROUP Consumer Group name already exists", "definite"),
        ("BusyLoadingError", "", "transient"),
        ("MaxConnectionsError", "", "transient overload"),
        ("OutOfMemoryError", "", "transient overload"),
        ("WatchError", "", "transient"),
    ],
)
def test_the_errors_of_redis(name, message, expected):
    assert facts(getattr(redis.exceptions, name)(message)) == expected


def test_a_redirect_that_a_view_raises_is_no_failure():
    assert facts(starlette.exceptions.HTTPException(308)) == "definite control_flow"
    assert facts(starlette.exceptions.HTTPException(400)) == "definite"


@pytest.mark.parametrize(("status", "read"), [(399, None), (400, 400), (599, 599), (600, None)])
@pytest.mark.parametrize("attribute", ["status_code", "status"])
def test_an_unknown_error_or_its_response_may_carry_an_error_status(attribute, status, read):
    for attributes in ({attribute: status}, {"response": SimpleNamespace(**{attribute: status})}):
        assert classify.status_of(type("ApiError", (Exception,), attributes)()) == read


def test_an_unknown_error_that_is_named_a_timeout_is_one_unless_its_cause_is_known():
    error = type("Slow", (type("GatewayTimeout", (Exception,), {}),), {})()
    assert facts(error) == "timeout overload"

    error.__cause__ = ConnectionResetError()
    assert facts(error) == "transient network"
