"""What can only go wrong with a database server."""

import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager

import psycopg
import pytest

import seawall
from seawall import Worker
from seawall.core.durations import MILLISECOND
from seawall.core.waits import block
from seawall.stores import postgres as engine
from seawall.stores.caller_transaction import batch_in_transaction
from seawall.stores.sql import Schema
from seawall.work.queues.permits import QueuePermits
from seawall.work.storage import claims, operations
from tests.support.relay import Relay
from tests.support.servers import free_port, until
from tests.support.stores import on


def echo(value=None):
    return value


@contextmanager
def database(site, options=""):
    """The URL of another database on the site's server."""
    with psycopg.connect(site.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {site.namespace} {options}")
        yield site.url.removesuffix("postgres") + site.namespace
        admin.execute(f"DROP DATABASE {site.namespace} WITH (FORCE)")


@on("postgres")
def test_a_connection_to_another_database_is_rejected(site, store):
    task = seawall.Queue("q", store).task(echo)

    async def from_a_coroutine(url):
        async with await psycopg.AsyncConnection.connect(url) as conn:
            await task.options(conn=conn).enqueue_async()

    with database(site) as url, seawall.connect(url, namespace=site.namespace) as other:
        twin = seawall.Queue("q", other)
        twin.resume()  # It has the same tables, so the job would be stored and never run.
        with psycopg.connect(url) as conn, pytest.raises(seawall.ConfigError, match="another"):
            task.options(conn=conn).enqueue()
        with pytest.raises(seawall.ConfigError, match=f"'{site.namespace}'"):
            asyncio.run(from_a_coroutine(url))
        assert twin.stats().depth == task.queue.stats().depth == 0


@on("postgres", "pgbouncer")
def test_a_connection_must_see_the_stores_schema_and_may_follow_a_restart(site, store):
    task = seawall.Queue("q", store).task(echo)
    with psycopg.connect(site.url) as conn:
        task.options(conn=conn).enqueue()
        conn.execute("SET LOCAL search_path = tenant")
        with pytest.raises(seawall.ConfigError, match="search_path"):
            task.options(conn=conn).enqueue()

    site.server.restart()

    with psycopg.connect(site.url) as conn:
        task.options(conn=conn).enqueue()
    assert task.queue.stats().depth == 2


@on("postgres", "pgbouncer")
def test_jobs_in_open_transactions_count_toward_max_depth(site, store):
    task = seawall.Queue("q", store, max_depth=3).task(echo)

    with psycopg.connect(site.url) as one, psycopg.connect(site.url) as other:
        for conn in (one, one, other):
            task.options(conn=conn).enqueue()
        for conn in (one, other, None):
            with pytest.raises(seawall.QueueFull):
                task.options(conn=conn).enqueue()
        one.rollback()
        other.commit()
        other.autocommit = True
        task.options(conn=one).enqueue()
        task.options(conn=other).enqueue()
        with pytest.raises(seawall.QueueFull):
            task.options(conn=other).enqueue()

    assert task.queue.stats().depth == 3
    assert len(store.read("SELECT 1 FROM {queue_promises}")) == 1


@on("postgres")
def test_a_database_that_cannot_hold_all_text_is_rejected(site):
    with database(site, "ENCODING LATIN1 TEMPLATE template0") as url, seawall.connect(url) as store:
        queue = seawall.Queue("q", store)
        queue.task(name="t")(lambda: "🌊")
        with pytest.raises(seawall.IncompatibleStore, match="LATIN1"):
            queue.tasks["t"].enqueue()
            Worker(queue).run_until_idle(timeout=5)


@on("postgres")
def test_a_database_without_an_encoding_works(site):
    with (
        database(site, "ENCODING SQL_ASCII TEMPLATE template0") as url,
        seawall.connect(url) as store,
        psycopg.connect(url, autocommit=True) as conn,
    ):
        task = seawall.Queue("q", store).task(echo).options(conn=conn, key="é")
        with conn.transaction():
            job = task.enqueue("🌊")
            assert task.enqueue() == job
        Worker(task.queue).run_until_idle()
        assert job.result() == "🌊"


@on("postgres")
def test_statements_on_an_autocommit_connection_are_still_all_or_nothing(site, store):
    notes = Schema("notes", [["CREATE TABLE {notes} (n BIGINT UNIQUE)"]])
    twice = [("INSERT INTO {notes} VALUES (1)", {})] * 2

    with psycopg.connect(site.url, autocommit=True) as conn, pytest.raises(Exception, match="uniq"):
        block(batch_in_transaction(store, conn, [notes], twice))

    assert store.read("SELECT n FROM {notes}") == []


@on("postgres")
def test_no_session_of_the_applications_is_ended(site, monkeypatch):
    monkeypatch.setattr(engine, "STALLED_AFTER", 0)
    url = f"{site.url}?application_name=shop"

    with seawall.connect(url, namespace=site.namespace) as store, psycopg.connect(url) as conn:
        task = seawall.Queue("q", store).task(echo)
        task.options(conn=conn).enqueue()
        store.unblock()
        conn.execute("CREATE TEMPORARY TABLE orders (n BIGINT)")
        with conn.cursor().copy("COPY orders FROM STDIN"):
            store.unblock()
        conn.commit()
        assert task.queue.stats().depth == 1


FREEZES = """
import os, signal, sys, seawall
from seawall.stores.postgres_connection import PostgresConnection
from tests.support.claims import Claimer

store = seawall.connect()
claimer = Claimer(store, "q", ["echo"], "frozen", 10**12, max_running=100)
setattr(PostgresConnection, sys.argv[1], lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
if sys.argv[1] == "_flush":
    lock = ("SELECT 1 FROM {served_queues} {for_update}", {})
    store.batch([lock, ("SELECT length(:text) FROM {served_queues}", {"text": "x" * 30_000_000})])
else:
    claimer.exchange(30)
"""


@pytest.mark.parametrize(
    ("site", "during"), [("postgres", "_receive"), ("pgbouncer", "_flush")], indirect=["site"]
)
def test_a_client_frozen_in_a_large_exchange_loses_its_locks(site, store, monkeypatch, during):
    monkeypatch.setattr(engine, "STALLED_AFTER", 300 * MILLISECOND)
    queue = seawall.Queue("q", store, max_running=100, lease="1s")
    task = queue.task(name="echo")(lambda text: None)
    queue.resume()
    task.enqueue_many(["x" * 1_000_000] * (12 if during == "_receive" else 1))
    locked = "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL"

    with subprocess.Popen([sys.executable, "-c", FREEZES, during], env=site.env) as frozen:
        try:
            until(lambda: store.read(locked))
            Worker(queue).run_until_idle(timeout=30)
        finally:
            frozen.send_signal(signal.SIGKILL)

    assert {job.fence for job in queue.jobs("succeeded")} == {1}


@on("postgres")
def test_a_claim_that_commits_after_its_worker_gave_up_spends_no_attempt(site, store, monkeypatch):
    monkeypatch.setattr(operations, "WORKER_TIMEOUT", 300 * MILLISECOND)
    once = seawall.Retry("once", max_attempts=1)
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

    with (
        Relay(site.server.port) as relay,
        seawall.connect(relay.url(site.url), namespace=site.namespace) as relayed,
        psycopg.connect(site.url) as conn,
    ):
        queue = seawall.Queue("q", relayed, max_running=1, lease="1h", retry=once)
        job = queue.task(echo).enqueue("ran")
        claims.register(["q"]).run(store)  # The queue now has a row to lock.
        outages = []
        queue.subscribe(outages.append, seawall.events.QueueStoreLost)
        conn.execute(f"SELECT FROM seawall_{site.namespace}__served_queues FOR UPDATE")
        with Worker(queue):
            until(lambda: store.read(waiting))
            relay.black_hole()  # So that the request to cancel the claim comes too late.
            until(lambda: outages)
            conn.commit()
            until(lambda: not store.read(waiting))
            relay.heal()
            assert job.result(20) == "ran"


@on("postgres")
def test_a_worker_that_has_lost_its_connection_takes_no_permit_beyond_the_limit(site, store):
    limiter = seawall.RateLimiter("tenants", limit_for_period=10, limit_refresh_period="1d")
    with (
        Relay(site.server.port) as relay,
        seawall.connect(relay.url(site.url), namespace=site.namespace) as relayed,
    ):
        cut_off, healthy = QueuePermits(limiter, relayed), QueuePermits(limiter, store)
        until(lambda: cut_off.use("another", 1)[0])
        relay.retarget(free_port())
        relay.disconnect()

        taken = [each.use("tenant", 10)[0] for each in (cut_off, cut_off, healthy)]

    assert taken == [0, 0, 10]
