"""One suite over every kind of connection that `conn=` takes.

Each test is a coroutine. The synchronous kinds block its loop, which harms nothing here.
"""

import asyncio
import functools
import inspect
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager

import asyncpg
import psycopg
import psycopg2.extras
import pytest
import sqlalchemy
from django.conf import settings
from django.db import Error as DjangoError
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

import seawall
from seawall.stores.adapters import _rewrite

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the database during app init")

AWKWARD = "100% 'quoted' \\ $1 ?1 %s %(x)s :name {jobs} é"
ERRORS = (
    *(sqlite3.Error, psycopg.Error, psycopg2.Error, asyncpg.InterfaceError),
    *(sqlalchemy.exc.SQLAlchemyError, DjangoError),
)


async def done(value):
    return await value if inspect.isawaitable(value) else value


class Kind:
    """A connection as its library's users have it, with a transaction open or about to begin."""

    is_async = False

    def __init__(self, url, driver=None):
        self.url, self.driver = url, driver
        self.path = url.removeprefix("sqlite:///")

    async def enqueue(self, task, *args, **options):
        task = task.options(conn=self.conn, **options)
        return await done((task.enqueue_async if self.is_async else task.enqueue)(*args))

    async def start(self, workflow, input):
        start = workflow.start_async if self.is_async else workflow.start
        return await done(start(input, id="r", conn=self.conn))

    async def signal(self, workflow, data):
        signal = workflow.signal_async if self.is_async else workflow.signal
        await done(signal("r", "paid", data, conn=self.conn))

    async def sql(self, text):
        await done(self.conn.cursor().execute(text))

    async def commit(self):
        await done(self.conn.commit())

    async def rollback(self):
        await done(self.conn.rollback())

    async def close(self):
        await done(self.conn.close())

    disconnect = close

    @asynccontextmanager
    async def savepoint(self, keep):
        await self.sql("SAVEPOINT mine")
        yield
        await self.sql("RELEASE mine" if keep else "ROLLBACK TO mine")


class Sqlite3(Kind):
    async def open(self, autocommit):
        self.conn = sqlite3.connect(self.path, isolation_level=None if autocommit else "")
        self.conn.row_factory, self.conn.text_factory = sqlite3.Row, bytes


class Psycopg(Kind):
    async def open(self, autocommit):
        cls = psycopg.AsyncConnection if self.is_async else psycopg.Connection
        rows = psycopg.rows.dict_row
        self.conn = await done(cls.connect(self.url, autocommit=autocommit, row_factory=rows))


class AsyncPsycopg(Psycopg):
    is_async = True


class Psycopg2(Kind):
    async def open(self, autocommit):
        self.conn = psycopg2.connect(self.url, cursor_factory=psycopg2.extras.RealDictCursor)
        self.conn.autocommit = autocommit


class Asyncpg(Kind):
    is_async = True

    async def open(self, autocommit):
        self.pool = await asyncpg.create_pool(self.url, min_size=1)
        self.conn = await self.pool.acquire()
        self.transaction = self.conn.transaction()
        if not autocommit:
            await self.transaction.start()

    async def sql(self, text):
        await self.conn.execute(text)

    async def commit(self):
        await self.transaction.commit()

    async def rollback(self):
        await self.transaction.rollback()

    async def close(self):
        self.pool.terminate()

    disconnect = close


class SqlAlchemyConnection(Kind):
    async def open(self, autocommit):
        url = self.url.replace("://", f"+{self.driver}://", 1)
        create = sqlalchemy_async.create_async_engine if self.is_async else sqlalchemy.create_engine
        self.engine = create(url, **{"isolation_level": "AUTOCOMMIT"} if autocommit else {})
        self.conn = await done(self.connect())

    def connect(self):
        return self.engine.connect()

    async def sql(self, text):
        await done(self.conn.execute(sqlalchemy.text(text)))

    async def close(self):
        await super().close()
        await done(self.engine.dispose())

    @asynccontextmanager
    async def savepoint(self, keep):
        nested = await done(self.conn.begin_nested())
        yield
        await done(nested.commit() if keep else nested.rollback())


class SqlAlchemySession(SqlAlchemyConnection):
    def connect(self):
        return orm.Session(self.engine)

    async def disconnect(self):
        # A closed session starts afresh. One whose connection is lost does not.
        await done((await done(self.conn.connection())).invalidate())


class ScopedSession(SqlAlchemySession):
    def connect(self):
        return orm.scoped_session(orm.sessionmaker(self.engine))


class AsyncSqlAlchemyConnection(SqlAlchemyConnection):
    is_async = True


class AsyncSqlAlchemySession(SqlAlchemySession):
    is_async = True

    def connect(self):
        return sqlalchemy_async.AsyncSession(self.engine)


class Django(Kind):
    """A connection outside `DATABASES`. The tests of `seawall.django` cover `atomic()`."""

    async def open(self, autocommit):
        from django.db.utils import ConnectionHandler

        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": self.path}
        if self.url.startswith("postgres"):
            options = psycopg.conninfo.conninfo_to_dict(self.url)
            database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
            database["OPTIONS"] = options
        self.conn = ConnectionHandler({"default": database})["default"]
        self.conn.set_autocommit(autocommit)

    async def disconnect(self):
        self.conn.connection.close()


POSTGRES_KINDS = [
    *((kind, None) for kind in (Psycopg, AsyncPsycopg, Psycopg2, Asyncpg, Django)),
    (SqlAlchemyConnection, "psycopg"),
    (SqlAlchemySession, "psycopg2"),
    (AsyncSqlAlchemyConnection, "psycopg"),
    (AsyncSqlAlchemySession, "asyncpg"),
]
SQLITE_KINDS = [
    *((kind, None) for kind in (Sqlite3, Django)),
    (SqlAlchemyConnection, "pysqlite"),
    (ScopedSession, "pysqlite"),
    (AsyncSqlAlchemySession, "aiosqlite"),
]


# These share most of their code with another kind, so the default run gives them only one test.
SIMILAR = (SqlAlchemyConnection, AsyncSqlAlchemyConnection, AsyncPsycopg)


def over(slow=(), **kinds_by_site):
    cases = [
        pytest.param(
            site,
            kind,
            id=f"{site}-{kind[0].__name__}-{kind[1]}",
            marks=[pytest.mark.chaos] * (kind[0] in slow),
        )
        for site, kinds in kinds_by_site.items()
        for kind in kinds
    ]

    def decorate(test):
        @pytest.mark.parametrize(("site", "connect"), cases, indirect=True)
        @functools.wraps(test)
        def run(**fixtures):
            async def main():
                try:
                    await test(**fixtures)
                finally:
                    for kind in fixtures["connect"].opened:
                        await kind.close()

            asyncio.run(main())

        return run

    return decorate


every_kind = over(SIMILAR, postgres=POSTGRES_KINDS, sqlite=SQLITE_KINDS)


@pytest.fixture
def connect(request, site, monkeypatch):
    cls, driver = request.param
    if cls is Django:
        from django.conf import UserSettingsHolder, global_settings

        monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        before, settings._wrapped = settings._wrapped, UserSettingsHolder(global_settings)
        request.addfinalizer(lambda: setattr(settings, "_wrapped", before))

    async def connect(url=site.url, autocommit=False):
        kind = cls(url, driver)
        await kind.open(autocommit)
        connect.opened.append(kind)
        return kind

    connect.opened = []
    return connect


def task_of(store, **settings):
    return seawall.Queue("q", store, **settings).task(name="t")(lambda value=None: value)


def waiting(task):
    return [job.args[0] for job in task.queue.jobs("ready")]


@over(postgres=POSTGRES_KINDS, sqlite=SQLITE_KINDS)
async def test_jobs_and_runs_appear_at_the_commit(store, connect):
    task, kind = task_of(store, max_depth=10), await connect()
    workflow = seawall.Workflow("w", store)
    workflow.step(name="only")(lambda ctx: None)

    first = await kind.enqueue(task, AWKWARD, key=AWKWARD, priority=3, expires="300d")
    again = await kind.enqueue(task, "again", key=AWKWARD)
    later = await kind.enqueue(task, "later", delay="100d")
    run = await kind.start(workflow, AWKWARD)
    await kind.start(workflow, AWKWARD)
    assert waiting(task) == []
    await kind.commit()

    assert (again, again.duplicate) == (first, True)
    assert waiting(task) == [AWKWARD]
    assert (first.record().key, first.record().priority) == (AWKWARD, 3)
    assert later.record().run_at - later.record().enqueued_at == pytest.approx(100 * 86_400)
    assert run.record().input == AWKWARD


@every_kind
async def test_a_rollback_and_savepoints_take_their_jobs_back(store, connect):
    task, kind = task_of(store), await connect()

    await kind.enqueue(task, "before")
    for keep in (False, True):
        async with kind.savepoint(keep):
            await kind.enqueue(task, keep)
    await kind.commit()
    other = await connect()
    await other.enqueue(task, "rolled back")
    await other.rollback()

    assert waiting(task) == ["before", True]


@every_kind
async def test_a_signal_and_a_partitions_job_count_only_if_they_commit(store, connect):
    task, kind = task_of(store), await connect()
    workflow = seawall.Workflow("w", store)
    workflow.step(name="only", signal="paid")(lambda ctx: ctx.signal)
    run = await kind.start(workflow, None)

    for keep in (False, True):
        async with kind.savepoint(keep):
            await kind.signal(workflow, [keep, AWKWARD])
            job = await kind.enqueue(task, keep, partition=AWKWARD)
    await kind.commit()

    with seawall.Worker(workflow, task.queue):
        assert (run.result(timeout=60), job.result(timeout=60)) == ([True, AWKWARD], True)
    assert len(task.queue.jobs("succeeded")) == 1


@every_kind
async def test_in_autocommit_mode_a_job_is_stored_at_once(store, connect):
    task, kind = task_of(store, max_depth=1), await connect(autocommit=True)

    await kind.enqueue(task, 1)
    with pytest.raises(seawall.QueueFull):
        await kind.enqueue(task, 2)

    assert waiting(task) == [1]


@every_kind
async def test_another_database_or_engine_is_rejected(site, store, connect, tmp_path):
    other_url = site.url.rpartition("/")[0] + ("/template1" if site.server else "/other.db")
    task, kind = task_of(store), await connect(other_url)

    with pytest.raises(seawall.ConfigError, match="conn is open on"):
        await kind.enqueue(task, 1)
    if site.server:
        with seawall.connect(tmp_path / "s.db") as other, pytest.raises(seawall.ConfigError):
            await kind.enqueue(task_of(other), 1)
    await kind.sql("SELECT 1")
    await kind.commit()

    assert waiting(task) == []


@every_kind
async def test_a_closed_connection_raises_its_own_error(store, connect):
    task, kind = task_of(store), await connect()
    await kind.enqueue(task, 1)
    await kind.disconnect()

    with pytest.raises(ERRORS):
        await kind.enqueue(task, 2)

    assert waiting(task) == []


@over(SIMILAR, postgres=POSTGRES_KINDS)
async def test_repeatable_read_finds_a_key_whose_job_has_changed_since(store, connect):
    task, kind = task_of(store, max_depth=5), await connect()
    first = task.options(key="k").enqueue(1)
    await kind.sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    await kind.sql("SELECT 1")
    store.execute("UPDATE {jobs} SET fence = fence + 1")
    task.enqueue(2)

    assert await kind.enqueue(task, "duplicate", key="k") == first
    await kind.enqueue(task, 3)
    await kind.commit()

    assert waiting(task) == [1, 2, 3]


@over(postgres=[(Asyncpg, None), (AsyncPsycopg, None), (AsyncSqlAlchemySession, "asyncpg")])
async def test_an_async_connection_needs_the_async_method(store, connect):
    kind = await connect()
    with pytest.raises(seawall.ConfigError, match="ends in _async"):
        task_of(store).options(conn=kind.conn).enqueue()


@over(postgres=[(Psycopg2, None), (SqlAlchemySession, "psycopg")], sqlite=[(Sqlite3, None)])
async def test_a_coroutine_may_use_a_synchronous_connection(store, connect):
    task, kind = task_of(store), await connect()
    await task.options(conn=kind.conn).enqueue_many_async([AWKWARD, None])
    assert waiting(task) == []
    await kind.commit()
    assert waiting(task) == [AWKWARD, None]


@pytest.mark.parametrize("conn", [sqlalchemy.create_engine("sqlite://"), "postgresql://u:secret@h"])
def test_what_is_no_connection_is_rejected(tmp_path, conn):
    with seawall.connect(tmp_path / "s.db") as store:
        with pytest.raises(seawall.ConfigError, match="must be a SQLAlchemy session") as raised:
            task_of(store).options(conn=conn)
        assert "secret" not in str(raised.value)


def test_quoted_text_is_not_taken_for_a_parameter():
    text = """SELECT '$1%', "a$2", $2, $1, $2, $3"""
    big, types = "CAST(%s AS BIGINT)", (str, int, type(None))

    assert _rewrite(text, "format", "postgresql", types) == (
        f"""SELECT '$1%%', "a$2", {big}, CAST(%s AS TEXT), {big}, NULL""",
        (1, 0, 1),
    )


def test_no_library_is_imported_for_another_kind_of_connection(tmp_path):
    program = f"""
import sqlite3, sys, seawall
task = seawall.Queue("q", seawall.connect({str(tmp_path / "s.db")!r})).task(name="t")(lambda: 1)
task.options(conn=sqlite3.connect({str(tmp_path / "s.db")!r})).enqueue()
assert not {{"django", "sqlalchemy", "asyncpg", "psycopg", "psycopg2"}} & {{*sys.modules}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
