"""Health checks of a SQL database and of Redis, through the application's own drivers.

Users reach them as `seawall.checks.sql(...)` and `seawall.checks.redis(...)`.

See `__init__.py` for *check* and `mark_external`.
"""

from contextlib import closing
from inspect import ismethod
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.introspection import class_names
from seawall.core.shapes import Shape, shape_of
from seawall.health.builtin import mark_external, time_left
from seawall.health.builtin.open_connections import DEFAULT_QUERY, check_of, run_query
from seawall.health.check import CheckFunction

# SQLAlchemy's sources of connections, and whether each is async.
_SQLALCHEMY = {
    "sqlalchemy.Engine": False,
    "sqlalchemy.sessionmaker": False,
    "sqlalchemy.AsyncEngine": True,
    "sqlalchemy.async_sessionmaker": True,
}


def sql(connect: Any, query: str = DEFAULT_QUERY) -> CheckFunction:
    """Return a check that runs `query` through SQLAlchemy or any DB-API driver.

    `connect` is a SQLAlchemy engine or session maker, plain or async. Or it is a function that
    opens a connection. The check closes that connection after each run.

    `connect` may also be an open connection that other threads can use. The check does not disturb
    its transaction. This works for psycopg, psycopg2, sqlite3, Django, and any connection in
    autocommit mode.
    """
    # Tested first, because a sqlite3 connection is also callable.
    if hasattr(connect, "cursor"):
        return mark_external(check_of(connect, query))
    if (through_sqlalchemy := _sqlalchemy_check(connect, query)) is not None:
        return mark_external(through_sqlalchemy)
    if not (callable(connect) and shape_of(connect) is Shape.PLAIN):
        raise ConfigError(
            "checks.sql takes a SQLAlchemy engine, a DB-API connection, or a function that "
            "opens one"
        )

    def check() -> None:
        with closing(connect()) as connection:
            run_query(connection, query)

    return mark_external(check)


def _sqlalchemy_check(given: Any, query: str) -> CheckFunction | None:
    """Return a check that borrows from the pool of `given`, or `None` if it is not SQLAlchemy's."""
    # `engine.connect` stands for its engine.
    source = given.__self__ if ismethod(given) and given.__name__ == "connect" else given
    kinds = _SQLALCHEMY.keys() & class_names(type(source))
    if not kinds:
        return None
    from sqlalchemy import text

    # `text` would read a colon as the start of a parameter.
    statement = text(query.replace(":", r"\:"))
    borrow: Any = getattr(source, "connect", source)

    def check() -> None:
        with borrow() as connection:
            connection.execute(statement).close()

    async def check_async() -> None:
        async with borrow() as connection:
            (await connection.execute(statement)).close()

    return check_async if _SQLALCHEMY[kinds.pop()] else check


def redis(client: Any) -> CheckFunction:
    """Return a check that pings Redis or Valkey. `client` is a sync or async client, or a URL."""
    if hasattr(client, "ping"):
        return mark_external(lambda: client.ping())
    if not isinstance(client, str) or not client.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigError("checks.redis takes a client, or a URL that starts with redis://")
    with needs_extra("redis", "checks.redis with a URL"):
        from redis import Redis

    def check() -> None:
        left = time_left()
        with Redis.from_url(client, socket_timeout=left, socket_connect_timeout=left) as opened:
            opened.ping()

    return mark_external(check)
