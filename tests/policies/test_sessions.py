"""Real SQLAlchemy sessions, under the policies that move a call to another thread."""

import asyncio
import subprocess
import sys
import threading
from contextvars import ContextVar

import pytest
from sqlalchemy import ForeignKey, create_engine, insert, select, text
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    relationship,
    scoped_session,
    sessionmaker,
)

import seawall
from seawall import Hedge, OutsideTransaction, Pipeline, ThreadPoolBulkhead, TimeLimiter
from tests.support.calls import eventually


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "moved_orders"
    name: Mapped[str] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="new", server_default="new")
    lines: Mapped[list["Line"]] = relationship()


class Line(Base):
    __tablename__ = "moved_lines"
    order: Mapped[str] = mapped_column(ForeignKey(Order.name), primary_key=True)


@pytest.fixture
def engine(request, tmp_path):
    url = f"sqlite:///{tmp_path}/orders.db"
    if getattr(request, "param", None) == "postgres":
        url = request.getfixturevalue("postgres").url.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Order(name="old", lines=[Line()]))
    yield engine
    Base.metadata.drop_all(engine)
    engine.dispose()


@pytest.fixture
def db(engine):
    db = scoped_session(sessionmaker(engine))
    yield db
    db.remove()


def stored(engine):
    with engine.connect() as connection:
        return dict(connection.execute(select(Order.name, Order.state)).all())


def limiter():
    return TimeLimiter("a", timeout_duration=60)


GUARDS = {
    "time limiter": limiter,
    "pool": lambda: ThreadPoolBulkhead("a", max_thread_pool_size=1),
    "hedge": lambda: Hedge("a", delay=60),
    "nested": lambda: Pipeline(Hedge("a", delay=60), limiter()),
}
WRITES = {
    "added": lambda db: db.add(Order(name="lost")),
    "flushed": lambda db: (db.add(Order(name="lost")), db.flush()),
    "changed": lambda db: setattr(db.get(Order, "old"), "state", "lost"),
    "deleted": lambda db: db.delete(db.get(Line, "old")),
    "statement": lambda db: db.execute(insert(Order).values(name="lost")).close(),
    "text": lambda db: db.execute(text("/* a */ update moved_orders set state = 'lost'")).close(),
    "connection": lambda db: db.connection().execute(insert(Order).values(name="lost")).close(),
    "after a commit": lambda db: (db.commit(), db.add(Order(name="lost"))),
}


@pytest.mark.parametrize("engine", ["sqlite", "postgres"], indirect=True)
def test_every_uncommitted_write_is_rolled_back_and_reported(engine, db):
    for write in WRITES.values():
        with pytest.raises(OutsideTransaction, match="rolled back"):
            limiter().call(write, db)
        limiter().call(db.commit)

    assert limiter().call(db.scalar, select(Order.name)) == "old"
    assert (stored(engine), engine.pool.checkedout()) == ({"old": "new"}, 0)


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_select_that_writes_is_noticed(engine, db):
    with pytest.raises(OutsideTransaction):
        limiter().call(db.scalar, text("select lo_create(0)"))


@pytest.mark.parametrize("kind", GUARDS)
def test_every_policy_that_moves_a_call(engine, db, kind):
    guard = GUARDS[kind]()

    with pytest.raises(OutsideTransaction):
        guard.call(WRITES["added"], db)
    guard.call(lambda: (db.add(Order(name="kept")), db.commit()))

    assert stored(engine).keys() == {"old", "kept"}


def test_other_ways_to_bind_a_session_to_a_thread(engine):
    local = threading.local()

    def own():
        local.session = getattr(local, "session", None) or make()
        return local.session

    make = sessionmaker(engine)
    for session in (own, scoped_session(sessionmaker(engine), threading.get_ident)):
        with pytest.raises(OutsideTransaction):
            limiter().call(lambda: WRITES["flushed"](session()))  # noqa: B023
        limiter().call(lambda: session().commit())  # noqa: B023

    assert stored(engine) == {"old": "new"}


def test_the_callers_own_sessions_are_left_alone(engine):
    request = ContextVar("request")
    request.set(1)
    by_request = scoped_session(sessionmaker(engine), request.get)

    for name, session in {"passed": Session(engine), "by request": by_request}.items():
        limiter().call(session.add, Order(name=name))
        session.commit()

    assert stored(engine).keys() == {"old", "passed", "by request"}


def test_a_failed_call_keeps_its_error_and_leaves_nothing(engine, db):
    with pytest.raises(ZeroDivisionError):
        limiter().call(lambda: (WRITES["flushed"](db), 1 / 0))
    limiter().call(db.commit)

    assert stored(engine) == {"old": "new"}


def test_an_abandoned_call_leaves_nothing(engine, db):
    go_on, short = threading.Event(), TimeLimiter("a", timeout_duration="20ms")
    with pytest.raises(seawall.TimeLimitExceeded):
        short.call(lambda: (go_on.wait(), WRITES["flushed"](db)))
    go_on.set()
    eventually(lambda: not short.metrics.abandoned_calls)
    limiter().call(db.commit)

    assert (stored(engine), engine.pool.checkedout()) == ({"old": "new"}, 0)


def test_a_moved_commit_does_not_pretend_to_cover_the_callers_writes(engine, db):
    db.add(Order(name="the caller's"))

    with pytest.raises(OutsideTransaction, match="caller's own session"):
        limiter().call(db.commit)


@pytest.mark.parametrize("loaded_before", [False, True])
@pytest.mark.parametrize("kind", GUARDS)
def test_a_returned_row_belongs_to_the_callers_session(engine, db, kind, loaded_before):
    own = db.get(Order, "old") if loaded_before else None

    order = GUARDS[kind]().call(db.get, Order, "old")
    order.state = "paid"
    db.commit()

    assert own in (None, order)
    assert (len(order.lines), stored(engine)) == (1, {"old": "paid"})


def test_a_row_that_the_call_has_committed_can_be_read(db):
    def create():
        db.add(order := Order(name="made"))
        db.commit()
        return order

    assert limiter().call(create).state == "new"


def test_a_coroutine_that_awaits_a_pool_is_told_too(db):
    with pytest.raises(OutsideTransaction):
        asyncio.run(GUARDS["pool"]().call_async(WRITES["added"], db))


UNUSUAL_START = """
import gc, seawall

def set_up():
    global db, text
    from sqlalchemy import create_engine, text
    from sqlalchemy.orm import scoped_session, sessionmaker
    db = scoped_session(sessionmaker(create_engine("sqlite://")))

def write():
    db.execute(text("create table if not exists t (n)"))
    db.execute(text("insert into t values (1)"))

def refused(fn):
    try:
        seawall.TimeLimiter("a", timeout_duration=60).call(fn)
    except seawall.OutsideTransaction:
        return True

imported_by_the_call = refused(lambda: (set_up(), write()))
set_up()
gc.freeze()
print(imported_by_the_call, refused(write))
"""


def test_a_late_import_and_a_frozen_heap_hide_nothing():
    assert subprocess.check_output([sys.executable, "-c", UNUSUAL_START]) == b"True True\n"
