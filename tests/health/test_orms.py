"""A check that uses an ORM's connection recovers when the server has dropped it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from sqlalchemy import create_engine, text
from sqlalchemy.orm import scoped_session, sessionmaker

from seawall import Health
from tests.health import django_checks
from tests.support.calls import eventually


def test_django(postgres):
    """In a process of its own, because Django's settings cannot be undone."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, django_checks.set_up, (postgres.url,)) as process:

        def statuses(kind, max_age):
            arguments = postgres.url, kind, max_age
            return process.submit(django_checks.statuses_after_a_drop, *arguments).result()

        for kind in django_checks.CHECKS:
            assert statuses(kind, max_age=0) == ["UP"] * 4, kind
        # A connection that is kept shows the drop once.
        assert statuses("plain", max_age=None).count("UP") >= 3


def test_a_session_of_sqlalchemy(postgres):
    url = postgres.url.replace("postgresql:", "postgresql+psycopg:", 1)
    engine = create_engine(url, connect_args={"application_name": django_checks.NAME})
    session, health = scoped_session(sessionmaker(engine)), Health()
    health.add("db", lambda: session.scalar(text("SELECT 1")), cache=0, timeout="30s")
    try:
        assert health.run().status == "UP"
        eventually(lambda: not engine.pool.checkedout())
        django_checks.drop_all(postgres.url)

        assert [health.run().status for _ in range(2)][1] == "UP"
    finally:
        engine.dispose()
