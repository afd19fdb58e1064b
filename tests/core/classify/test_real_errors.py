"""The table of verdicts, over errors that real libraries raise against real servers."""

import asyncio
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from typing import NamedTuple

import pytest

from seawall.config.java import java_exception
from seawall.core import classify
from tests.support import database_errors as databases
from tests.support import faulty_grpc
from tests.support.clients import CLIENTS, aws_client, with_boto3, with_llm
from tests.support.faulty_server import LOST_REPLIES, NEVER_SENT, REDIRECTS, FaultyServer
from tests.support.servers import PASSWORD


class Expected(NamedTuple):
    transient: bool = False
    definite: bool = False
    may_have_taken_effect: bool = True
    wait: float | None = None


NOT_SENT = Expected(transient=True, may_have_taken_effect=False)
TRANSIENT = Expected(transient=True)
REFUSED = Expected(definite=True, may_have_taken_effect=False)
DEFINITE = Expected(definite=True)
NEITHER = Expected()

IO_EXCEPTION = java_exception("java.io.IOException").test


def verdict(error):
    return Expected(
        classify.is_transient(error),
        classify.is_definite(error),
        classify.may_have_taken_effect(error),
        classify.requested_wait(error),
    )


def check(expected, call, *args, **kwargs):
    """Check the error of a call: alone, in nested groups, and as the cause of an unknown error."""
    with pytest.raises(Exception) as caught:
        call(*args, **kwargs)
    error, own = caught.value, RuntimeError("the application's own error")
    own.__cause__ = error
    nested = ExceptionGroup("outer", [error, ExceptionGroup("inner", [error, own])])
    assert [verdict(each) for each in (error, nested, own)] == [expected] * 3, repr(error)
    mixed = ExceptionGroup("outer", [KeyError(), ExceptionGroup("inner", [error])])
    assert verdict(mixed) == Expected(wait=expected.wait)
    return error


@pytest.mark.parametrize("client", CLIENTS)
class TestHttpClients:
    @pytest.mark.parametrize("fault", NEVER_SENT)
    def test_a_request_that_never_left(self, client, fault):
        with FaultyServer(fault) as server:
            error = check(NOT_SENT, CLIENTS[client], server)
        assert server.received == 0
        assert IO_EXCEPTION(error) and classify.was_never_sent(error)
        assert classify.is_timeout(error) == ("timeout" in fault)
        assert classify.status_of(error) is None

    @pytest.mark.parametrize("fault", LOST_REPLIES)
    def test_a_lost_reply(self, client, fault):
        with FaultyServer(fault) as server:
            if "timeout" in fault:
                server.connect_timeout = 5
            error = check(TRANSIENT, CLIENTS[client], server)
        assert IO_EXCEPTION(error) and not classify.was_never_sent(error)
        assert classify.is_timeout(error) == ("timeout" in fault)
        assert classify.status_of(error) is None

    @pytest.mark.parametrize(
        ("expected", "statuses"),
        [
            (REFUSED, [400, 401, 402, 403, 404, 410, 412, 422]),
            (NEITHER, [409]),
            (TRANSIENT, [408, 425, 429, 500, 501, 502, 503, 504, 529]),
        ],
        ids=["refusals", "conflict", "transient"],
    )
    def test_statuses(self, client, expected, statuses):
        for status in statuses:
            with FaultyServer(status) as server:
                error = check(expected, CLIENTS[client], server)
            assert classify.status_of(error) == status
            assert not IO_EXCEPTION(error)

    @pytest.mark.parametrize("fault", REDIRECTS)
    def test_a_failure_after_a_redirect_follows_the_effect(self, client, fault):
        expected = TRANSIENT if fault.endswith("refused") else DEFINITE
        if client == "boto3":
            pytest.skip("botocore follows no redirects")
        with FaultyServer(fault) as server:
            check(expected, CLIENTS[client], server)
        assert server.received == 1

    def test_a_lost_reply_leaves_doubt_when_the_second_provider_is_down(self, client):
        def charge_anywhere(first, second):
            try:
                CLIENTS[client](first)
            except Exception:
                CLIENTS[client](second)

        for fault, expected in [("reset in the body", TRANSIENT), ("refused", NOT_SENT)]:
            with FaultyServer(fault) as first, FaultyServer("refused") as second:
                check(expected, charge_anywhere, first, second)


# urllib3 raises an error with no response in it.
@pytest.mark.parametrize("client", sorted(CLIENTS.keys() - {"urllib3"}))
def test_the_wait_that_a_response_asks_for(client):
    date = "Sun, 06 Nov 1994 08:{}:37 GMT".format
    for headers, wait in [
        ({"Retry-After": "7"}, 7),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"retry-after-ms": "soon", "Retry-After": "2"}, 2),
        ({"x-amz-retry-after": "250"}, 0.25),
        ({"Retry-After": date(50), "Date": date(49)}, 60),
        ({"Retry-After": "-1"}, None),
    ]:
        with FaultyServer(429, headers) as server:
            check(TRANSIENT._replace(wait=wait), CLIENTS[client], server)


class TestSdks:
    @pytest.mark.parametrize(
        ("code", "expected"),
        [
            ("ThrottlingException", TRANSIENT),
            ("ProvisionedThroughputExceededException", TRANSIENT),
            ("TransactionInProgressException", TRANSIENT),
            ("ConditionalCheckFailedException", REFUSED),
            ("ResourceNotFoundException", REFUSED),
        ],
    )
    def test_aws_says_it_with_a_400(self, code, expected):
        with FaultyServer(400, body={"__type": f"com.amazonaws.dynamodb#{code}"}) as server:
            check(expected, with_boto3, server)

    def test_every_code_that_botocore_retries_is_transient(self):
        from botocore.retries import standard

        for code in [
            *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
            *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES,
        ]:
            with FaultyServer(400, body={"__type": code}) as server:
                check(TRANSIENT, with_boto3, server)

    @pytest.mark.parametrize("fault", ["closed in the body", "timeout in the body"])
    def test_an_s3_download_that_breaks_off(self, fault):
        with FaultyServer(fault) as server, closing(aws_client("s3", server)) as s3:
            check(TRANSIENT, lambda: s3.get_object(Bucket="bucket", Key="key")["Body"].read())

    @pytest.mark.parametrize(("status", "expected"), [(403, REFUSED), (503, TRANSIENT)])
    def test_an_s3_upload_wraps_its_error(self, status, expected, tmp_path):
        (tmp_path / "file").touch()
        with FaultyServer(status) as server, closing(aws_client("s3", server)) as s3:
            check(expected, s3.upload_file, tmp_path / "file", "bucket", "key")

    @pytest.mark.parametrize("sdk", ["openai", "anthropic", "boto3"])
    def test_an_sdk_that_retried_does_not_say_what_its_first_attempt_did(self, sdk):
        with FaultyServer("refused") as server:
            if sdk == "boto3":
                check(TRANSIENT, with_boto3, server, attempts=2)
            else:
                check(TRANSIENT, with_llm, sdk, server, max_retries=1)

    @pytest.mark.parametrize(
        ("sdk", "kind", "expected"),
        [
            ("anthropic", "overloaded_error", TRANSIENT),
            ("anthropic", "invalid_request_error", DEFINITE),
            ("openai", "server_error", TRANSIENT),
            ("openai", "invalid_request_error", DEFINITE),
        ],
    )
    def test_an_error_in_the_middle_of_a_stream(self, sdk, kind, expected):
        event = f'event: error\ndata: {{"type": "error", "error": {{"type": "{kind}"}}}}\n\n'
        with FaultyServer(200, {"Content-Type": "text/event-stream"}, event.encode()) as server:
            check(expected, with_llm, sdk, server, stream=True)


@pytest.mark.parametrize("client", faulty_grpc.GRPC_CLIENTS)
class TestGrpc:
    @pytest.mark.parametrize(
        ("expected", "faults"),
        [
            (TRANSIENT, faulty_grpc.LOST_REPLIES),
            (TRANSIENT, ["UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED"]),
            (REFUSED, ["NOT_FOUND", "INVALID_ARGUMENT", "PERMISSION_DENIED", "UNAUTHENTICATED"]),
            (DEFINITE, ["ALREADY_EXISTS"]),
            (NEITHER, ["INTERNAL", "UNKNOWN", "DATA_LOSS", "CANCELLED"]),
        ],
    )
    def test_codes(self, client, expected, faults):
        for fault in faults:
            with faulty_grpc.FaultyGrpcServer(fault) as server:
                check(expected, faulty_grpc.GRPC_CLIENTS[client], server)

    def test_a_refused_connection_and_the_same_status_passed_on_by_a_server(self, client):
        call = faulty_grpc.GRPC_CLIENTS[client]
        with faulty_grpc.FaultyGrpcServer("refused") as server:
            error = check(NOT_SENT if client == "grpc" else TRANSIENT, call, server)
            assert IO_EXCEPTION(error)
            with faulty_grpc.FaultyGrpcServer("UNAVAILABLE", details=error.details()) as front:
                check(TRANSIENT, call, front)

    @pytest.mark.parametrize(("pushback", "wait"), [("1500", 1.5), ("-1", float("inf"))])
    def test_pushback(self, client, pushback, wait):
        trailers = [("grpc-retry-pushback-ms", pushback)]
        with faulty_grpc.FaultyGrpcServer("RESOURCE_EXHAUSTED", trailers) as server:
            check(TRANSIENT._replace(wait=wait), faulty_grpc.GRPC_CLIENTS[client], server)


POSTGRES_FAULTS = {
    "deadlock": (databases.deadlock, TRANSIENT),
    "serialization failure": (databases.serialization_failure, TRANSIENT),
    "locked": (databases.locked, TRANSIENT),
    "terminated": (databases.terminated, TRANSIENT),
    "timeout": (databases.running("SET statement_timeout = 20", "SELECT pg_sleep(30)"), TRANSIENT),
    "duplicate": (databases.running("INSERT INTO {table} VALUES (1, 0)"), DEFINITE),
    "null": (databases.running("INSERT INTO {table} VALUES (NULL, 0)"), DEFINITE),
    "bad value": (databases.running("SELECT 1 / 0"), DEFINITE),
    "no such column": (databases.running("SELECT missing FROM {table}"), NEITHER),
    "wrong password": (lambda connect, url: connect(url.replace(PASSWORD, "wrong")), DEFINITE),
}


def check_unreachable(connect):
    for fault in ("refused", "TLS cut in the handshake"):
        with FaultyServer(fault) as server:
            url = f"postgresql://user@127.0.0.1:{server.port}/db"
            assert IO_EXCEPTION(check(TRANSIENT, connect, url))


class TestDatabases:
    @pytest.mark.parametrize("driver", databases.DRIVERS)
    @pytest.mark.parametrize("fault", POSTGRES_FAULTS)
    def test_postgres(self, postgres, driver, fault):
        cause, expected = POSTGRES_FAULTS[fault]
        check(expected, cause, databases.DRIVERS[driver], postgres.url)

    @pytest.mark.parametrize("driver", databases.DRIVERS)
    def test_an_unreachable_database_leaves_doubt(self, driver):
        check_unreachable(databases.DRIVERS[driver])

    def test_django(self, postgres):
        program = f"""
from django.conf import settings
from tests.core.classify.test_real_errors import *
settings.configure()
for cause, expected in POSTGRES_FAULTS.values():
    check(expected, cause, databases.django_connection, {postgres.url!r})
check_unreachable(databases.django_connection)
"""
        subprocess.run([sys.executable, "-c", program], check=True)

    def test_a_server_that_is_killed(self, postgres):
        sessions = [connect(postgres.url) for connect in databases.DRIVERS.values()]
        postgres.kill()
        for session in sessions:
            check(TRANSIENT, session.execute, "SELECT 1")
        for session in sessions[:3]:  # SQLAlchemy asks for a rollback first.
            check(TRANSIENT, session.execute, "SELECT 1")
        for session in sessions:
            session.close()

    def test_pools_that_are_used_up(self, postgres):
        import psycopg2.pool
        import psycopg_pool
        import sqlalchemy

        with psycopg_pool.ConnectionPool(postgres.url, min_size=1) as pool, pool.connection():
            check(TRANSIENT, pool.getconn, timeout=0.01)
        pool = psycopg2.pool.SimpleConnectionPool(0, 0, postgres.url)
        check(TRANSIENT, pool.getconn)
        engine = sqlalchemy.create_engine(
            "sqlite://", poolclass=sqlalchemy.QueuePool, pool_size=1, max_overflow=0, pool_timeout=0
        )
        with engine.connect():
            check(TRANSIENT, engine.connect)

    @pytest.mark.parametrize("through_sqlalchemy", [False, True])
    def test_sqlite(self, tmp_path, through_sqlalchemy):
        import sqlalchemy

        def connect():
            return sqlite3.connect(tmp_path / "db", timeout=0, isolation_level=None)

        engine = sqlalchemy.create_engine("sqlite://", creator=connect)
        with closing(connect()) as other, closing(connect()) as plain, engine.connect() as wrapped:
            execute = wrapped.exec_driver_sql if through_sqlalchemy else plain.execute
            other.executescript("CREATE TABLE t (id PRIMARY KEY); INSERT INTO t VALUES (1)")
            check(DEFINITE, execute, "INSERT INTO t VALUES (1)")
            check(NEITHER, execute, "SELECT * FROM locked")
            other.execute("BEGIN EXCLUSIVE")
            check(TRANSIENT, execute, "INSERT INTO t VALUES (2)")

    @pytest.mark.parametrize("is_async", [False, True])
    def test_redis(self, redis, is_async):
        import redis as library
        import redis.asyncio as async_library

        def run(url, *command):
            options = {"socket_timeout": 0.3 if command[0] == "BLPOP" else 30, "retry": None}

            async def run_async():
                async with async_library.from_url(url, **options) as client:
                    return await client.execute_command(*command)

            if is_async:
                return asyncio.run(run_async())
            with library.from_url(url, **options) as client:
                return client.execute_command(*command)

        for fault in ("refused", "TLS cut in the handshake"):
            with FaultyServer(fault) as server:
                assert IO_EXCEPTION(
                    check(TRANSIENT, run, f"redis://127.0.0.1:{server.port}", "PING")
                )
        check(TRANSIENT, run, redis.url, "BLPOP", "nothing", "0")
        check(DEFINITE, run, redis.url.replace(PASSWORD, "wrong"), "PING")
        check(DEFINITE, run, redis.url, "INCRBY", "counter", "many")
        with socket.socket() as nobody:
            nobody.bind(("127.0.0.1", 0))
            run(redis.url, "REPLICAOF", *nobody.getsockname())
            try:
                check(TRANSIENT, run, redis.url, "SET", "key", "value")
            finally:
                run(redis.url, "REPLICAOF", "NO", "ONE")


class TestFrameworks:
    @pytest.mark.parametrize(
        ("status", "expected"), [(403, DEFINITE), (404, DEFINITE), (409, NEITHER), (503, TRANSIENT)]
    )
    def test_a_views_own_answer_leaves_doubt(self, status, expected):
        import fastapi
        import flask

        def raise_in_fastapi():
            raise fastapi.HTTPException(status)

        assert classify.status_of(check(expected, flask.abort, status)) == status
        assert classify.status_of(check(expected, raise_in_fastapi)) == status

    def test_a_views_retry_after(self):
        import flask

        check(TRANSIENT._replace(wait=30), flask.abort, 429, retry_after=30)

    def test_djangos_answers(self):
        from django.core import exceptions, validators
        from django.http import Http404

        for error in (Http404(), exceptions.PermissionDenied(), exceptions.ObjectDoesNotExist()):
            assert verdict(error) == DEFINITE
        check(DEFINITE, validators.MaxValueValidator(1, "too large"), 2)

    def test_control_flow(self):
        import celery
        import flask
        from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

        app, raised = celery.Celery(broker="memory://", set_as_current=False), []

        @app.task(bind=True, max_retries=1)
        def task(self):
            raised.append(check(DEFINITE, self.retry))

        task.apply(retries=1)
        task.apply(retries=0)
        raised.append(check(DEFINITE, flask.abort, flask.Response("done")))
        for error in (*raised, Ignore(), Reject(), SoftTimeLimitExceeded()):
            assert classify.is_control_flow(error) and classify.forbids_retry(error)
        assert [type(each).__name__ for each in raised[:2]] == ["MaxRetriesExceededError", "Retry"]


def test_every_rule_names_a_class_that_its_library_has():
    program = """
import importlib
from seawall.core.classify import frames, resolve
for module in '''aiohttp.web anthropic asyncpg boto3.s3.transfer celery.exceptions django.http
        django.db fastapi flask grpc.aio h2.exceptions httpcore httpx httpx2 openai psycopg2.pool
        psycopg_pool redis requests seawall.clients sqlalchemy sqlite3 starlette.websockets
        urllib.error'''.split():
    importlib.import_module(module)
def names(cls):
    yield f"{frames.package_of(cls.__module__)}.{cls.__name__}"
    for each in cls.__subclasses__():
        yield from names(each)
missing = resolve._RULES.keys() - set(names(BaseException))
assert not missing, missing
"""
    subprocess.run([sys.executable, "-c", program], check=True)
