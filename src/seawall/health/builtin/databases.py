"""Checks of databases, through the application's own drivers."""

from contextlib import closing
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.shapes import Shape, shape_of
from seawall.health.builtin import looks_outside, time_left
from seawall.health.builtin.open_connections import DEFAULT_QUERY, check_of, run_query
from seawall.health.check import CheckFunction


def sql(connect: Any, query: str = DEFAULT_QUERY) -> CheckFunction:
    """Runs `query` through any DB-API driver.

    `connect` is a function that gives a connection, which is closed after each run. It may also be
    an open connection that other threads can use, which is left as it was: one of psycopg,
    psycopg2, sqlite3 or Django, or any in autocommit mode.
    """
    # Asked first, because a sqlite3 connection is also callable.
    if hasattr(connect, "cursor"):
        return looks_outside(check_of(connect, query))
    if not (callable(connect) and shape_of(connect) is Shape.PLAIN):
        raise ConfigError("checks.sql takes a DB-API connection, or a function that opens one")

    def check() -> None:
        with closing(connect()) as connection:
            run_query(connection, query)

    return looks_outside(check)


def redis(client: Any) -> CheckFunction:
    """Pings Redis or Valkey, through a plain or asyncio client, or at a `redis://` URL."""
    if hasattr(client, "ping"):
        return looks_outside(lambda: client.ping())
    if not isinstance(client, str) or not client.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigError("checks.redis takes a client, or a URL that starts with redis://")
    with needs_extra("redis", "checks.redis with a URL"):
        from redis import Redis

    def check() -> None:
        left = time_left()
        with Redis.from_url(client, socket_timeout=left, socket_connect_timeout=left) as opened:
            opened.ping()

    return looks_outside(check)
