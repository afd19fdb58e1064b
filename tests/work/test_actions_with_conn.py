"""Actions on jobs, runs and queues that commit or roll back with the caller's `conn=`."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import seawall
from tests.support.stores import on


class App:
    def __init__(self, store):
        self.store, self.queue = store, seawall.Queue("q", store)
        self.task = self.queue.task(name="t")(lambda value=None: value)
        self.refund = seawall.Workflow("refund", store)
        self.refund.step(name="pay", approval="manager")(lambda ctx: ctx.signal)

    def actions(self):
        return [each.action for each in seawall.audit_trail(self.store)]


def url_of(site, postgres="psycopg", sqlite="pysqlite"):
    scheme = f"sqlite+{sqlite}" if site.kind == "sqlite" else f"postgresql+{postgres}"
    return scheme + site.url[site.url.index("://") :]


def test_actions_join_a_sqlalchemy_session(sql_site, sql_store):
    app, engine, events = App(sql_store), create_engine(url_of(sql_site)), []
    run, job = app.refund.start(), app.task.enqueue()
    app.queue.subscribe(events.append)

    for keep in (False, True):
        assert (job.state, app.queue.stats().paused, app.actions()) == ("ready", False, [])
        with Session(engine) as session:
            assert run.approve("manager", 1, conn=session)
            assert not run.approve("manager", 1, conn=session)
            assert job.cancel(conn=session) and app.queue.pause(conn=session)
            assert app.queue.retry_dead(conn=session) == app.queue.purge("dead", conn=session) == 0
            session.commit() if keep else session.rollback()
        assert keep or events == []
    engine.dispose()

    assert (job.state, app.actions()) == ("cancelled", ["pause", "cancel", "approve"])
    seawall.Worker(app.refund).run_until_idle(timeout=30)
    assert run.result(timeout=0) == 1


def test_actions_join_an_async_session(sql_site, sql_store):
    app = App(sql_store)
    run, job = app.refund.start(), app.task.enqueue()

    async def act(keep):
        engine = create_async_engine(url_of(sql_site, "asyncpg", "aiosqlite"))
        async with AsyncSession(engine) as session:
            assert await run.cancel_async(conn=session) and await job.delete_async(conn=session)
            await (session.commit() if keep else session.rollback())
        await engine.dispose()

    asyncio.run(act(False))
    assert (run.status, job.state, app.actions()) == ("pending", "ready", [])
    asyncio.run(act(True))
    assert (run.status, app.actions()) == ("compensating", ["delete", "cancel"])


@on("sqlite")
def test_an_action_sees_a_run_whose_tables_are_not_committed(store):
    app = App(store)
    with closing(sqlite3.connect(store.path)) as conn:
        store.read("SELECT 1")
        conn.execute("BEGIN IMMEDIATE")
        assert app.refund.start(conn=conn).approve("manager", conn=conn)
        conn.commit()

    assert app.actions() == ["approve"]


@on("postgres")
def test_autocommit_acts_at_once_and_a_connection_that_cannot_be_used_is_refused(site, store):
    app, events = App(store), []
    job = app.task.enqueue()
    app.queue.subscribe(events.append)

    async def cancel():
        async with await psycopg.AsyncConnection.connect(site.url) as conn:
            await job.cancel_async(conn=conn)

    with pytest.raises(seawall.ConfigError, match="AsyncSession"):
        asyncio.run(cancel())
    with (
        psycopg.connect(site.url, dbname="template1") as conn,
        pytest.raises(seawall.ConfigError, match="template1"),
    ):
        job.cancel(conn=conn)
    with psycopg.connect(site.url, autocommit=True) as conn:
        assert job.cancel(conn=conn)

    assert [event.type for event in events] == ["CANCELLED"]
