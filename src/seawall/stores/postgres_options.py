"""Turns a PostgreSQL URL into libpq's options. What the user sets overrides seawall's defaults.

`PostgresStore` calls `connection_options` once. The user can set options in the URL, in `PG*`
environment variables or in a service file. SQLAlchemy's form of URL is accepted too.
"""

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from seawall.core.errors import ConfigError

_DEFAULTS = {
    "connect_timeout": 5,
    "fallback_application_name": "seawall",
    # So that a NAT keeps an idle connection, and one to a lost host is noticed within 30 seconds.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


def connection_options(url: str) -> dict[str, Any]:
    """Returns the keywords for `psycopg.connect`. No error quotes the URL."""
    scheme, _, rest = url.partition("://")
    try:
        given = conninfo_to_dict(
            f"postgresql://{_from_sqlalchemy(rest) if '+' in scheme else rest}"
        )
    except (psycopg.Error, ValueError):
        raise ConfigError(
            "the store's URL is not one that PostgreSQL accepts. Its form is postgresql://"
            "user:password@host:port/database?option=value, with % written as %25"
        ) from None
    if not all(port.isdigit() for port in str(given.get("port", "")).split(",") if port):
        raise ConfigError("the port in the store's URL is not a number")
    inherited = _inherited(given.get("service"))
    defaults: dict[str, Any] = dict(_DEFAULTS)
    if any("," in str(given.get(key) or inherited.get(key)) for key in ("host", "hostaddr")):
        defaults["target_session_attrs"] = "read-write"
    chosen = {
        key: inherited[key] for key in (*defaults, "target_session_attrs") if key in inherited
    }
    return {**defaults, **chosen, **given, "client_encoding": "UTF8"}


def _inherited(service: Any) -> dict[str, str]:
    """What `PG*` variables and the service file set."""
    # The invalid mode makes libpq stop after it has gathered the options, before it connects.
    probe = psycopg.pq.PGconn.connect_start(make_conninfo(service=service, sslmode="-").encode())
    try:
        return {
            option.keyword.decode(): option.val.decode(errors="replace")
            for option in probe.info
            if option.val is not None and option.val != option.compiled
        }
    finally:
        probe.finish()


def _from_sqlalchemy(rest: str) -> str:
    """SQLAlchemy writes a space as `+`, repeats `host=name:port`, and passes on asyncpg's `ssl`."""
    address, _, query = rest.partition("?")
    pairs = parse_qsl(query)
    options = {"sslmode" if key == "ssl" else key: value for key, value in pairs}
    # This setting of SQLAlchemy's asyncpg dialect is common behind PgBouncer. libpq rejects it.
    options.pop("prepared_statement_cache_size", None)
    hosts = [value.partition(":") for key, value in pairs if key == "host"]
    if hosts and not any(":" in port for _, _, port in hosts):
        options["host"] = ",".join(host for host, _, _ in hosts)
        if any(port for _, _, port in hosts):
            options["port"] = ",".join(port for _, _, port in hosts)
    return f"{address}?{urlencode(options, quote_via=quote)}"
