"""A guarded call keeps what belongs to its caller, and a retry repeats none of its writes."""

import asyncio
import io
import sqlite3
import threading
import urllib.request
from collections import deque
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import celery
import httpx
import psycopg
import psycopg2
import pydantic
import pytest
import requests
import sqlalchemy as sa
from asgiref.sync import sync_to_async
from django.utils import timezone
from sqlalchemy import orm

import seawall
from tests.support.calls import Script


@pytest.fixture
def standard():
    return seawall.standard("orders", retry={"wait_duration": "1ms"})


@pytest.fixture(params=["standard", "time limiter"])
def mover(request, standard):
    return (
        standard if request.param == "standard" else seawall.TimeLimiter("t", timeout_duration=60)
    )


def test_a_celery_task_can_retry_itself(mover):
    app, seen = celery.Celery(broker="memory://", set_as_current=False), []

    @app.task(bind=True, shared=False)
    @mover
    def send(self):
        seen.append((self.request.retries, celery.current_task.request.id))
        if not self.request.retries:
            raise self.retry(countdown=0)
        return "sent"

    assert send.apply(task_id="mail-1").get() == "sent"
    assert seen == [(0, "mail-1"), (1, "mail-1")]
    assert mover.call(lambda: send.request.id) is None


def test_djangos_time_zone_follows_the_call_and_does_not_stay(mover):
    def active_zone():  # `get_current_timezone` needs configured settings.
        return getattr(timezone._active, "value", None)

    with timezone.override("Asia/Tokyo"):
        assert str(mover.call(active_zone)) == "Asia/Tokyo"

    assert mover.call(active_zone) is None


def test_a_thread_local_is_the_callers(standard):
    local = threading.local()

    standard.call(lambda: setattr(local, "tenant", "alice"))

    assert local.tenant == "alice"
    assert standard.call(lambda: local.tenant) == "alice"


def test_a_client_for_each_thread_does_not_cost_the_time_limit(standard):
    local = threading.local()
    with requests.Session() as local.session:
        assert standard.call(lambda: local and threading.get_ident()) != threading.get_ident()


def test_a_lock_that_the_caller_holds_can_be_taken_again(standard):
    lock = threading.RLock()
    with lock:
        assert standard.call(lambda: lock.acquire(blocking=False))
        lock.release()


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_a_postgres_transaction_stays_with_its_caller(standard, driver, postgres):
    flaky, threads = Script(ConnectionError(), "ok"), set()

    def order(cursor):
        threads.add(threading.get_ident())
        cursor.execute("insert into orders values (1)")
        flaky()

    with closing(driver.connect(postgres.url)) as connection:
        cursor = connection.cursor()
        cursor.execute("create temporary table orders (id int)")
        connection.commit()
        standard.call(order, cursor)
        cursor.execute("select count(*) from orders")

        assert cursor.fetchone() == (1,)
        assert threads == {threading.get_ident()}


@pytest.mark.parametrize("in_callers_transaction", [False, True])
def test_a_sqlite_row_is_written_once(standard, in_callers_transaction):
    flaky = Script(ConnectionError(), "ok")

    def order(database):
        database.execute("insert into orders values ('attempt')")
        flaky()

    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table orders (who)")
        if in_callers_transaction:
            database.execute("insert into orders values ('caller')")
            with pytest.raises(ConnectionError) as caught:
                standard.call(order, database)
            assert "caller's transaction" in caught.value.__notes__[-1]
        else:
            standard.call(order, database)

        rows = [who for (who,) in database.execute("select who from orders")]
        assert rows == ["caller"] * in_callers_transaction + ["attempt"]


def test_a_sqlite_row_is_written_once_through_a_thread_local(standard):
    flaky, local = Script(ConnectionError(), "ok"), threading.local()

    with closing(sqlite3.connect(":memory:")) as local.database:
        local.database.execute("create table orders (who)")
        standard.call(lambda: (local.database.execute("insert into orders values (1)"), flaky()))

        assert local.database.execute("select count(*) from orders").fetchone() == (1,)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.Integer, primary_key=True)


@pytest.fixture
def session(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/orders.db")
    Base.metadata.create_all(engine)
    session = orm.scoped_session(orm.sessionmaker(engine))
    yield session
    session.remove()
    engine.dispose()


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("in_callers_transaction", [False, True])
def test_a_sqlalchemy_row_is_written_once(standard, session, in_callers_transaction, flushes):
    flaky = Script(ConnectionError(), "ok")

    @standard
    def order():
        session.add(Order())
        if flushes:
            session.flush()
        flaky()
        session.commit()

    if in_callers_transaction:
        session.query(Order).count()
        with pytest.raises(ConnectionError):
            order()
    else:
        order()

    assert session.query(Order).count() == 1


def test_a_read_in_the_callers_transaction_is_retried_and_keeps_its_writes(standard, session):
    flaky = Script(ConnectionError(), "ok")
    session.add(Order())
    session.flush()

    assert standard.call(lambda: (session.query(Order).count(), flaky())) == (1, "ok")


@pytest.mark.parametrize(
    ("caller_writes", "is_scoped"), [(False, True), (True, True), (True, False)]
)
def test_a_retry_does_not_hide_that_the_callers_write_was_rolled_back(
    standard, session, caller_writes, is_scoped
):
    flaky, session = Script(ConnectionError(), "ok"), session if is_scoped else session()

    @standard
    def order():
        try:
            return flaky()
        except ConnectionError:
            session.rollback()
            raise

    if caller_writes:
        session.add(Order())
    session.query(Order).count()

    if caller_writes:
        with pytest.raises(ConnectionError):
            order()
    else:
        assert order() == "ok"


class Upload(pydantic.BaseModel):
    body: Any


URL = "http://127.0.0.1/"  # No request is sent.
HOLDERS = {
    "deque": lambda file: deque([file]),
    "namespace": lambda file: SimpleNamespace(body=file),
    "pydantic": lambda file: Upload(body=file),
    "requests": lambda file: requests.Request("PUT", URL, data=file),
    "prepared": lambda file: requests.Request("PUT", URL, data=file).prepare(),
    "httpx": lambda file: httpx.Request("PUT", URL, content=file),
    "urllib": lambda file: urllib.request.Request(URL, file),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_file_inside_a_request_is_not_sent_empty(standard, holder):
    file, sent = io.BytesIO(b"report"), []
    unread = Script(ConnectionError(), "ok")

    def upload(request):
        sent.append(file.read())
        raise ConnectionError

    assert standard.call(unread, HOLDERS[holder](file)) == "ok"
    with pytest.raises(ConnectionError):
        standard.call(upload, HOLDERS[holder](file))

    assert sent == [b"report"]


@pytest.mark.parametrize("way", ["sync_to_async", "shielded thread", "shielded coroutine"])
def test_work_that_outlives_a_cancellation_is_not_run_twice_at_once(way):
    release, starts = threading.Event(), []

    async def until_released():
        while not release.is_set():
            await asyncio.sleep(0.01)

    async def charge():
        starts.append(way)
        if way == "sync_to_async":
            await sync_to_async(release.wait, thread_sensitive=False)(30)
        elif way == "shielded thread":
            await asyncio.shield(asyncio.to_thread(release.wait, 30))
        else:
            await asyncio.shield(until_released())

    async def main():
        limiter = seawall.TimeLimiter("t", timeout_duration=0.3)
        try:
            with pytest.raises(seawall.TimeLimitExceeded):
                await seawall.Retry("r", wait_duration=0)(limiter(charge))()
        finally:
            release.set()

    asyncio.run(main())

    assert starts == [way]
