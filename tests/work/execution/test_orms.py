"""Real ORMs on PostgreSQL, whose connections live on the threads that a worker reuses."""

import json
import subprocess
import sys
import uuid

import pytest
import sqlalchemy
from sqlalchemy.orm import scoped_session, sessionmaker

import seawall
from tests.work.execution.subjects import attempts


@pytest.mark.parametrize(
    "database",
    [
        {},
        {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True},
        {"OPTIONS": {"pool": {"min_size": 1, "max_size": 2, "timeout": 20}}},
    ],
    ids=["default", "persistent", "pooled"],
)
def test_django_connections_are_cleaned_up(postgres, database):
    module = "tests.work.execution.django_worker"
    command = [sys.executable, "-m", module, postgres.url, uuid.uuid4().hex, json.dumps(database)]

    seen = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    assert (seen["before"], seen["after"]) == ([], [])
    assert bool(seen["dropped"]) == ("CONN_MAX_AGE" in database)


def test_a_sqlalchemy_session_does_not_outlive_its_attempt(subject, postgres):
    engine = sqlalchemy.create_engine(postgres.url.replace("postgresql:", "postgresql+psycopg:"))
    orders = sqlalchemy.Table(
        f"orders_{uuid.uuid4().hex}",
        sqlalchemy.MetaData(),
        sqlalchemy.Column("how", sqlalchemy.Text),
    )
    orders.create(engine)
    session = scoped_session(sessionmaker(engine))

    def write(how):
        session.execute(orders.insert().values(how=how))
        if how == "raises":
            raise KeyError
        if how == "breaks":
            session.execute(sqlalchemy.text("SELECT 1 / 0"))
        if how == "commits":
            session.commit()
            session.execute(orders.select())

    subject.declare(write, retry=attempts(1))
    handles = [subject.submit(how) for how in ("raises", "forgets", "breaks", "commits")]
    subject.worker(concurrency=1).run_until_idle(timeout=30)

    assert list(map(subject.outcome, handles)) == ["failed"] * 3 + ["done"]
    assert "OutsideTransaction" in subject.error(handles[1])
    assert engine.pool.checkedout() == 0
    with engine.connect() as connection:
        assert connection.scalars(orders.select()).all() == ["commits"]
    engine.dispose()


def test_a_session_on_the_loops_thread_is_closed_when_no_coroutine_uses_it(store, postgres):
    engine = sqlalchemy.create_engine(postgres.url.replace("postgresql:", "postgresql+psycopg:"))
    table = f"orders_{uuid.uuid4().hex}"
    postgres.sql(f"CREATE TABLE {table} (how TEXT)")
    session = scoped_session(sessionmaker(engine))
    queue = seawall.Queue("q", store, retry=attempts(1))

    @queue.task
    async def other():
        pass

    @queue.task
    async def write(how):
        session.execute(sqlalchemy.text(f"INSERT INTO {table} VALUES (:how)"), {"how": how})
        if how == "drops":
            session.execute(sqlalchemy.text("SELECT pg_terminate_backend(pg_backend_pid())"))
        if how == "commits":
            await (await other.enqueue_async()).result_async(30)
            session.commit()

    jobs = write.enqueue_many(["forgets", "drops", "commits"])
    seawall.Worker(queue, concurrency=1).run_until_idle(timeout=30)

    assert [job.state for job in jobs] == ["dead", "dead", "succeeded"]
    assert "OutsideTransaction" in jobs[0].record().error
    assert postgres.sql(f"SELECT how FROM {table}") == [("commits",)]
    assert engine.pool.checkedout() == 0
    engine.dispose()
