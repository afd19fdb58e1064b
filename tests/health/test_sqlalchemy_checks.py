"""`checks.sql` on SQLAlchemy's engines and session makers."""

import asyncio

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from seawall import Health, checks


def health_of(source):
    health = Health()
    health.add("good", checks.sql(source, "SELECT ' :text'"), timeout="20s")
    health.add("bad", checks.sql(source, "SELECT 1 FROM orders"), timeout="20s")
    return health


def verify(report, engine):
    assert report.checks["good"].status == "UP"
    assert "no such table" in report.checks["bad"].error
    assert engine.pool.checkedout() == 0


@pytest.mark.parametrize("form", [lambda it: it, lambda it: it.connect, sessionmaker])
def test_a_plain_engine(tmp_path, form):
    engine = create_engine(f"sqlite:///{tmp_path}/app.db")
    try:
        verify(health_of(form(engine)).run(), engine)
    finally:
        engine.dispose()


@pytest.mark.parametrize("form", [lambda it: it, lambda it: it.connect, async_sessionmaker])
def test_an_async_engine(tmp_path, form):
    async def main():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db")
        try:
            verify(await health_of(form(engine)).run_async(), engine)
        finally:
            await engine.dispose()

    asyncio.run(main())
