"""`seawall.standard` with no settings, around real clients and drivers."""

import asyncio
import io
import sqlite3
import threading
import urllib.request
from contextlib import closing, suppress
from types import SimpleNamespace

import aiohttp
import httpx
import psycopg
import pytest
import requests
import urllib3
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import seawall
from seawall import ConfigError, standard
from seawall.policies.responses import close_response
from seawall.testing import ManualClock
from tests.support.calls import Script
from tests.support.clients import CLIENTS
from tests.support.faulty_server import FaultyServer


@pytest.fixture
def guard(clock):
    return standard("api", clock=clock)


@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients_are_retried_only_for_transient_failures(client):
    def requests_made(fault):
        with FaultyServer(fault) as server, pytest.raises(Exception) as raised:
            standard("api", clock=ManualClock()).call(CLIENTS[client], server)
        assert not isinstance(raised.value, seawall.SeawallError)
        return server.received

    faults = [503, "reset before the reply", 404]
    assert list(map(requests_made, faults)) == [3, 3, 1]


def get_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url)


RETURNING = {
    "requests": get_with_requests,
    "httpx": lambda url: httpx.get(url, trust_env=False, verify=False),
    "urllib3": lambda url: urllib3.request("GET", url, retries=False),
}


@pytest.mark.parametrize("client", RETURNING)
@pytest.mark.parametrize(("status", "waits"), [(503, [2, 2]), (429, [2, 2]), (404, []), (200, [])])
def test_a_returned_response_is_judged_by_its_status(guard, clock, client, status, waits):
    with FaultyServer(status, {"Retry-After": "2"}, {"why": "busy"}) as server:
        response = guard.call(RETURNING[client], server.url)

    assert (response.json(), clock.sleeps) == ({"why": "busy"}, waits)
    assert guard.policies[2].metrics.failed_calls == (3 if waits else 0)


def test_discarded_streaming_responses_free_their_connections():
    async def main(url):
        guard = standard("api", retry={"wait_duration": "1ms"})
        limits = httpx.Limits(max_connections=1)
        async with httpx.AsyncClient(limits=limits, trust_env=False, verify=False) as client:
            first = await guard.call_async(client.send, httpx.Request("GET", url), stream=True)
            body = await first.aread()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1)) as session:
            second = await guard.call_async(session.get, url)
            return len(body), len(await second.read())

    with FaultyServer(503, body=bytes(2_000_000)) as server:
        assert asyncio.run(main(server.url)) == (2_000_000, 2_000_000)
    assert server.received == 6


@pytest.mark.parametrize(("is_closed", "calls"), [(True, []), (False, ["close"])])
def test_a_response_is_closed_once_and_not_asynchronously_outside_a_loop(is_closed, calls):
    def closer(name):
        return lambda: (made.append(name), 1 / 0)

    made = []
    close_response(
        1, SimpleNamespace(is_closed=is_closed, close=closer("close"), aclose=closer("a"))
    )

    assert made == calls


def test_an_outage_opens_the_breaker_and_never_hides_a_response(guard, clock):
    with FaultyServer(503) as server:
        statuses = [guard.call(get_with_requests, server.url).status_code for _ in range(6)]
        guard.policies[1].update(wait_duration="1ms")
        statuses.append(guard.call(get_with_requests, server.url).status_code)
        with pytest.raises(seawall.CallNotPermitted):
            guard.call(get_with_requests, server.url)

    assert (statuses, server.received) == ([503] * 7, 20)
    clock.advance(6)
    assert [guard.call(int) for _ in range(3)] == [0, 0, 0]
    assert guard.policies[2].state == "CLOSED"


def test_a_bug_is_not_retried_and_does_not_open_the_breaker(guard, mode):
    bug = Script(KeyError())
    for _ in range(30):
        with pytest.raises(KeyError):
            mode.call(guard, bug)

    assert bug.calls == 30


def test_retries_are_jittered_and_bounded_by_a_budget(clock):
    guard = standard("api", clock=clock, circuit_breaker={"initial_state": "DISABLED"})
    guard.policies[1].settings.budget.update(min_per_second=0)
    down = Script(ConnectionError)
    for _ in range(100):
        with suppress(ConnectionError):
            guard.call(lambda: Script(down()())())

    assert 120 <= down.calls <= 140
    assert len(set(clock.sleeps)) == len(clock.sleeps)


def test_a_client_with_no_timeout_of_its_own_is_abandoned_and_not_repeated():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    guard = standard("api", attempt_timeout="200ms", retry={"wait_duration": "1ms"})

    with FaultyServer("timeout before the reply") as server:
        with pytest.raises(seawall.TimeLimitExceeded, match="'api-attempt' timed out"):
            guard.call(opener.open, server.url)
        assert guard.policies[3].metrics.timed_out_calls == 1


def test_the_total_limit_covers_every_attempt(mode):
    never = threading.Event()
    guard = standard(
        "api",
        timeout="150ms",
        attempt_timeout="100ms",
        idempotent=True,
        retry={"interval_bi_function": lambda *_: 0},
    )

    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        if mode.is_async:
            asyncio.run(guard.call_async(asyncio.sleep, 60))
        else:
            guard.call(never.wait)
    never.set()

    assert guard.policies[3].metrics.timed_out_calls <= 2
    assert raised.value.policy in ("api", "api-attempt")


class Repository:
    def __init__(self, database):
        self.database = database

    def add(self):
        self._execute("insert into t values (1)")

    def _execute(self, statement):
        self.database.execute(statement)


class SlottedHolder:
    __slots__ = ("database",)

    def __call__(self):
        self.database.execute("insert into t values (1)")


DATABASE = None


def add_through_a_global():
    DATABASE.execute("insert into t values (1)")


def test_a_sqlite_connection_is_used_on_its_own_thread(guard, monkeypatch):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (n)")
        monkeypatch.setitem(globals(), "DATABASE", database)
        holder, local = SlottedHolder(), threading.local()
        holder.database = local.database = database

        guard.call(database.execute, "insert into t values (1)")
        guard.call(lambda: database.execute("insert into t values (1)"))
        guard.call(lambda cursor: cursor.execute("insert into t values (1)"), database.cursor())
        guard.call(lambda: add_through_a_global())
        guard.call(Repository(database).add)
        guard(Repository.add)(Repository(database))
        guard.call(holder)
        guard.call(lambda: local.database.execute("insert into t values (1)"))

        assert database.execute("select count(*) from t").fetchone() == (8,)


def test_a_connection_that_the_function_does_not_use_changes_nothing(guard):
    class Service(Repository):
        def fetch(self):
            return threading.current_thread()

    with closing(sqlite3.connect(":memory:")) as database:
        assert guard.call(Service(database).fetch) is not threading.current_thread()


def test_a_connection_that_cannot_be_seen_fails_one_call_and_says_why(guard):
    with closing(sqlite3.connect(":memory:")) as database:
        hidden = {database}
        query = guard(lambda: next(iter(hidden)).execute("select 1").fetchone())

        with pytest.raises(sqlite3.ProgrammingError) as raised:
            query()

        assert "inline=True" in raised.value.__notes__[0]
        assert query() == (1,)


@pytest.mark.parametrize("inline", [True, False])
def test_inline_overrules_the_choice(inline):
    with closing(sqlite3.connect(":memory:")) as database:
        argument = None if inline else database
        thread = standard("a", inline=inline).call(lambda _: threading.current_thread(), argument)

    assert (thread is threading.current_thread()) == inline


def test_a_locked_sqlite_database_is_retried(guard, tmp_path):
    first, second = (sqlite3.connect(tmp_path / "a.db", timeout=0) for _ in range(2))
    with closing(first), closing(second):
        first.execute("begin exclusive")
        guard.policies[1].subscribe(lambda event: first.rollback())

        guard.call(second.execute, "create table t (n)")

    assert guard.policies[1].metrics.successful_calls_with_retry == 1


def test_sqlalchemy_work_stays_in_the_callers_transaction(guard):
    engine = create_engine("sqlite://")
    scoped, add = scoped_session(sessionmaker(engine)), text("insert into t values (1)")

    def run(statement):
        with engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.returns_rows and result.scalar()

    run("create table t (n)")
    for session in (scoped, Session(engine)):
        for end in (session.commit, session.rollback):
            guard.call(session.execute, add)
            end()

    assert guard.call(run, "select count(*) from t") == 2
    engine.dispose()


def test_a_broken_transaction_does_not_hide_the_error_that_broke_it(guard, postgres):
    with psycopg.connect(postgres.url) as connection:
        connection.execute("set statement_timeout = 10")

        with pytest.raises(psycopg.errors.QueryCanceled):
            guard.call(connection.execute, "select pg_sleep(30)")
        connection.rollback()


@pytest.mark.parametrize(
    ("keywords", "limits"),
    [
        ({}, (30, 10)),
        ({"timeout": "3m"}, (180, 60)),
        ({"attempt_timeout": 2}, (30, 2)),
        ({"attempt_timeout": 60}, (180, 60)),
        ({"max_attempts": 1}, (30, 30)),
        ({"max_attempts": 10}, (30, 10)),
    ],
)
def test_each_limit_follows_the_other(keywords, limits):
    total, _, _, attempt = standard("a", **keywords).policies

    assert (total.settings.timeout_duration, attempt.settings.timeout_duration) == limits


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"timeout": 1, "attempt_timeout": 2}, "attempt_timeout is 2s, but must be at most"),
        ({"timeout": 0}, "standard pipeline 'a': timeout"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"inline": "yes please"}, "inline"),
        ({"retry": 3}, "retry must be a dict"),
        ({"retry": {"max_atempts": 3}}, "max_atempts"),
        ({"circuit_breaker": {"store": None}}, "pass store to standard itself"),
        ({"registry": "application.yml"}, "must be a Registry"),
    ],
)
def test_bad_settings_are_explained(keywords, message):
    with pytest.raises(ConfigError, match=message):
        standard("a", **keywords)


def test_it_cannot_decorate_without_a_name():
    with pytest.raises(ConfigError, match="needs the name"):
        standard(lambda: None)


def test_a_predicate_replaces_the_default_errors(clock):
    script = Script(ConnectionError())
    guard = standard("a", clock=clock, retry={"retry_exception_predicate": lambda error: False})

    with pytest.raises(ConnectionError):
        guard.call(script)
    assert script.calls == 1


@pytest.mark.parametrize(
    "retry", [{}, {"retry_exception_predicate": lambda error: False, "retry_exceptions": OSError}]
)
def test_a_list_of_errors_stays_unless_only_a_predicate_is_given(clock, retry):
    guard = standard("a", clock=clock, retry=retry, fallback=lambda error: None)
    outage, bug = Script(ConnectionError()), Script(KeyError())

    guard.call(outage), guard.call(bug)

    assert (outage.calls, bug.calls) == (3, 1)


@pytest.mark.parametrize("has_consumer", [False, True])
def test_results_that_the_users_predicate_discards_are_not_closed(clock, has_consumer):
    consumed, report = [], io.StringIO()
    retry = {"result_predicate": bool}
    if has_consumer:
        retry["consume_result_before_retry_attempt"] = lambda attempt, it: consumed.append(it)

    standard("a", clock=clock, retry=retry).call(Script(SimpleNamespace(close=report.close), None))

    assert (report.closed, len(consumed)) == (False, has_consumer)


def test_a_budget_that_is_given_replaces_its_own():
    registry, budget = seawall.Registry({}), seawall.RetryBudget("all")

    guard = standard("a", retry={"budget": budget}, registry=registry)

    assert guard.policies[1].settings.budget is budget
    assert registry.find("retry_budget", "a") is None


def test_a_fallback_answers_after_the_last_attempt(clock):
    script = Script(ConnectionError())

    assert standard("a", clock=clock, fallback=lambda error: "cached").call(script) == "cached"
    assert script.calls == 3


def test_a_registry_gets_all_the_policies_or_none():
    registry = seawall.Registry({})
    standard("a", registry=registry)
    registry.add(seawall.CircuitBreaker("b"))

    with pytest.raises(ConfigError, match="already has a circuit breaker 'b'"):
        standard("b", registry=registry)

    assert {kind: list(names) for kind, names in registry.describe().items()} == {
        "retry": ["a"],
        "retry_budget": ["a"],
        "circuit_breaker": ["a", "b"],
        "time_limiter": ["a", "a-attempt"],
    }


def test_it_protects_an_http_client(guard):
    client = seawall.clients.protect(httpx.Client(trust_env=False, verify=False), guard)

    with client, FaultyServer(503) as server:
        assert client.get(server.url).status_code == 503
        assert (server.received, client.post(server.url).status_code) == (3, 503)

    assert server.received == 4
