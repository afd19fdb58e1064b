"""Health checks of a SQL database and of Redis, through the application's own drivers.

Users reach them as `seawall.checks.sql(...)` and `seawall.checks.redis(...)`.

See `__init__.py` for *check* and `mark_external`.
"""

from contextlib import closing
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.shapes import Shape, shape_of
from seawall.health.builtin import mark_external, time_left
from seawall.health.builtin.open_connections import DEFAULT_QUERY, check_of, run_query
from seawall.health.check import CheckFunction


def sql(connect: Any, query: str = DEFAULT_QUERY) -> CheckFunction:
    """Return a check that runs `query` through any DB-API driver.

    `connect` is a function that opens a connection. The check closes that connection after each
    run.

    `connect` may also be an open connection that other threads can use. The check does not disturb
    its transaction. This works for psycopg, psycopg2, sqlite3, Django, and any connection in
    autocommit mode.
    """
    # Tested first, because a sqlite3 connection is also callable.
    if hasattr(connect, "cursor"):
        return mark_external(check_of(connect, query))
    if not (callable(connect) and shape_of(connect) is Shape.PLAIN):
        raise ConfigError("checks.sql takes a DB-API connection, or a function that opens one")

    def check() -> None:
        with closing(connect()) as connection:
            run_query(connection, query)

    return mark_external(check)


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
