"""What the codes and messages mean that a test cannot easily get from a real server."""

import errno
from types import FunctionType, SimpleNamespace

import aiohttp
import botocore.exceptions
import celery.exceptions
import django.core.exceptions
import django.http
import fastapi.exceptions
import grpc
import h2.exceptions
import httpx2
import openai
import psycopg
import psycopg_pool
import pytest
import redis.exceptions
import requests
import sqlalchemy.exc
import starlette.exceptions
import urllib3

import seawall
from seawall.core import classify
from seawall.policies.limiter.errors import InvalidRequest

QUESTIONS = {
    "transient": classify.is_transient,
    "definite": classify.is_definite,
    "network": classify.is_network_error,
    "connect": classify.is_connect_error,
    "timeout": classify.is_timeout,
    "overload": classify.is_overload,
    "control_flow": classify.is_control_flow,
    "malformed": classify.is_malformed_request,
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
    assert (facts(error), classify.may_still_be_running(error)) == ("timeout overload", True)

    error.__cause__ = ConnectionResetError()
    assert facts(error) == "transient network"


def caused(error, cause):
    error.__cause__ = cause
    return error


def raised_in(module, function, error):
    """Returns `error`, with a traceback through a library's function."""

    def fail(error):
        raise error

    with pytest.raises(type(error)):
        FunctionType(fail.__code__.replace(co_name=function), {"__name__": module})(error)
    return error


def grpc_error(code, details):
    return grpc.aio.AioRpcError(grpc.StatusCode[code], (), (), details)


def stream_error(body):
    return openai.APIError("", httpx2.Request("POST", "http://127.0.0.1/"), body=body)


NO_CONNECTION = "failed to connect to all addresses"
ODD_ERRORS = [
    (OSError(errno.ENETUNREACH, ""), "transient network"),
    (ValueError(), ""),
    (raised_in("http.client", "putheader", ValueError()), "malformed"),
    (raised_in("http.client", "putheader", KeyError()), ""),
    (h2.exceptions.ProtocolError(), "malformed"),
    (
        raised_in("h2.connection", "receive_data", h2.exceptions.ProtocolError()),
        "transient network",
    ),
    (requests.ConnectionError(caused(KeyError(), KeyError())), "transient network"),
    (urllib3.exceptions.MaxRetryError(None, "", urllib3.exceptions.ResponseError("redirects")), ""),
    (aiohttp.ClientResponseError(None, (), status=0), ""),
    (grpc_error("INTERNAL", "Exception serializing request!"), "malformed"),
    (grpc_error("ABORTED", "Exception serializing request!"), "transient"),
    (grpc_error("INTERNAL", "a bug"), ""),
    (grpc_error("ABORTED", NO_CONNECTION), "transient"),
    (grpc_error("UNAVAILABLE", NO_CONNECTION), "transient network connect"),
    (grpc_error("UNAVAILABLE", None), "transient network overload"),
    (stream_error({"code": "server_error"}), "transient"),
    (stream_error("text"), ""),
    (requests.HTTPError(), ""),
    (openai.APIError.__new__(openai.APIError), ""),
    (psycopg.InterfaceError("the cursor has no result"), ""),
    (psycopg_pool.PoolTimeout(), "transient timeout overload"),
    (sqlalchemy.exc.StatementError("", "", None, KeyError()), ""),
    (
        sqlalchemy.exc.DBAPIError("", None, KeyError(), connection_invalidated=True),
        "transient network",
    ),
    (caused(starlette.exceptions.HTTPException(799, ""), ConnectionResetError()), ""),
]


@pytest.mark.parametrize(("error", "expected"), ODD_ERRORS, ids=lambda it: type(it).__name__)
def test_errors_that_are_rare_or_incomplete(error, expected, caplog):
    assert (facts(error), caplog.messages) == (expected, [])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (fastapi.exceptions.RequestValidationError([]), 422),
        (django.core.exceptions.BadRequest(), 400),
        (django.core.exceptions.SuspiciousOperation(), 400),
        (django.core.exceptions.PermissionDenied(), 403),
        (django.http.Http404(), 404),
    ],
)
def test_the_status_of_a_frameworks_error(error, status):
    assert (classify.status_of(error), facts(error)) == (status, "definite")


@pytest.mark.parametrize(
    ("error", "never_sent"),
    [
        (raised_in("socket", "create_connection", PermissionError()), True),
        (raised_in("asyncpg.connect_utils", "_connect", ConnectionRefusedError()), False),
        (psycopg.OperationalError("connection failed"), False),
        (seawall.BulkheadFull(), False),
    ],
)
def test_only_a_first_request_that_found_no_connection_was_never_sent(error, never_sent):
    assert classify.was_never_sent(error) is never_sent


def test_nothing_runs_after_a_wait_for_a_pool_or_a_timeout_that_the_service_reports():
    reply = {"Error": {"Code": "RequestTimeout"}, "ResponseMetadata": {"HTTPStatusCode": 400}}

    for error in (psycopg_pool.PoolTimeout(), botocore.exceptions.ClientError(reply, "PutObject")):
        assert classify.is_timeout(error) and not classify.may_still_be_running(error)


def aws_error(retries):
    metadata = {"HTTPStatusCode": 404, "RetryAttempts": retries}
    return botocore.exceptions.ClientError({"ResponseMetadata": metadata}, "GetItem")


def after(error, earlier):
    error.__context__ = earlier
    return error


def with_request(request):
    (error := ConnectionRefusedError()).request = request
    return error


def with_status(status):
    return type("ApiError", (Exception,), {"status_code": status})()


DECLINED = seawall.PermanentError
DOUBTS = [
    (InvalidRequest(), False),
    (aws_error(retries=0), False),
    (aws_error(retries=1), True),
    (with_request(SimpleNamespace(headers={"x-stainless-retry-count": "1"})), True),
    (with_request(SimpleNamespace(headers=None)), True),
    (raised_in("sqlalchemy.orm.session", "flush", DECLINED()), False),
    (type("Declined", (DECLINED,), {"__module__": "seawall.demo.shop"})(), False),
    (after(DECLINED(), celery.exceptions.SoftTimeLimitExceeded()), True),
    (after(ExceptionGroup("", [DECLINED(), DECLINED()]), with_status(500)), False),
    (after(ExceptionGroup("", [DECLINED(), seawall.BulkheadFull()]), with_status(500)), True),
]


@pytest.mark.parametrize(("error", "doubt"), DOUBTS, ids=lambda it: type(it).__name__)
def test_what_leaves_doubt_about_an_error_that_had_no_effect(error, doubt):
    assert classify.may_have_taken_effect(error) is doubt


@pytest.mark.parametrize(
    ("module", "earlier", "doubt"),
    [
        ("urllib3.connection", TimeoutError, False),
        ("asyncio.timeouts", TimeoutError, False),
        ("shop.payments", TimeoutError, True),
        ("urllib3.connection", requests.ReadTimeout, True),
    ],
)
def test_a_standard_error_that_a_library_caught_itself_is_no_lost_reply(module, earlier, doubt):
    names = {"__name__": module, "earlier": earlier}
    exec("try: raise earlier\nexcept Exception as error: caught = error", names)

    assert classify.may_have_taken_effect(after(ConnectionRefusedError(), names["caught"])) is doubt
