"""Parses the URL of a Redis store into addresses and options for redis-py's connections.

`RedisStore` calls `read_url` once. A URL names one server, several nodes of a cluster, or sentinels
(`redis+sentinel://host,host/name`). No error message quotes the URL, which may hold a password.
"""

import math
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions as exceptions
from redis.connection import Connection, SSLConnection, parse_url

from seawall.core.errors import ConfigError

_TIMEOUTS = {"socket_connect_timeout": 2, "socket_timeout": 2}
_DEFAULTS = {**_TIMEOUTS, "socket_keepalive": True}
# Replies are read as bytes, and a failed connection is repeated by the store alone.
_FIXED = {"protocol": 2, "decode_responses": False, "retry_on_timeout": False}
_FORM = (
    "Its form is redis://user:password@host:port/database?option=value, "
    "or redis+sentinel://user:password@host:port,host:port/name/database"
)
_URL = re.compile(
    r"(?:redis|valkey)(?P<secure>s?)(?:\+(?P<suffix>\w+))?://(?P<user>[^/?]*@)?"
    r"(?P<hosts>[^/?]*)(?P<path>/[^?]*)?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Address(NamedTuple):
    """The host and port of a server."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Connector(NamedTuple):
    """The class and options of redis-py's connections to one kind of server."""

    kind: type[Connection]
    options: dict[str, Any]

    def build(self, address: Address) -> Any:
        """Returns a connection that is not open yet."""
        return self.kind(**{**self.options, **address._asdict()})

    def __repr__(self) -> str:
        return f"<Connector {self.kind.__name__}>"


class RedisUrl(NamedTuple):
    """A parsed URL. With a `service`, the `hosts` are sentinels, reached through `sentinel`."""

    hosts: tuple[Address, ...]
    server: Connector
    is_cluster: bool
    service: str | None
    sentinel: Connector


def read_url(url: str) -> RedisUrl:
    """Parses `url`. Raises `ConfigError` if it cannot be used exactly as it is written."""
    try:
        return _read(url)
    except ConfigError:
        raise
    except (ValueError, TypeError, exceptions.RedisError):
        # The message may quote a part of the URL.
        raise _invalid("is not one that Redis accepts") from None


def _read(url: str) -> RedisUrl:
    parts = _URL.fullmatch(url)
    suffix = parts and parts["suffix"]
    if parts is None or suffix not in (None, "ssl", "tls", "cluster", "sentinel"):
        raise _invalid("may have only +ssl, +tls, +cluster or +sentinel after its scheme")
    service, database = None, (parts["path"] or "/")[1:]
    if suffix == "sentinel":
        name, _, database = database.partition("/")
        if not (service := unquote(name)):
            raise _invalid("lacks the name under which the sentinels know the primary")
    if not re.fullmatch(r"[0-9]*", database):
        raise _invalid("has a database that is not a number")

    query = parts["query"] or ""
    given = parse_url(f"redis://{parts['user'] or ''}/{database}?{query}")  # type: ignore[no-untyped-call]
    default = Address(
        given.pop("host", "localhost"), int(given.pop("port", 26379 if service else 6379))
    )
    hosts = tuple(dict.fromkeys(_address(each, default) for each in parts["hosts"].split(",")))
    is_cluster = suffix == "cluster" or (len(hosts) > 1 and not service)
    if is_cluster and given.get("db"):
        raise _invalid("names a cluster, which has only database 0")

    by_scheme = bool(parts["secure"]) or suffix in ("ssl", "tls")
    is_secure = _flag(given.pop("ssl", None), by_scheme)
    if by_scheme and not is_secure:
        raise _invalid("asks for TLS in its scheme, and turns it off with ssl=")
    own = {}
    if service:
        own = {
            name: given.pop(f"sentinel_{name}", None) for name in ("username", "password", "ssl")
        }
    server = _connector(given, is_secure, [name for name, _ in parse_qsl(query)])
    return RedisUrl(hosts, server, is_cluster, service, _for_sentinels(given, is_secure, **own))


def _connector(given: dict[str, Any], is_secure: bool, written: list[str]) -> Connector:
    """Return the connector for these options. `written` names those in the URL's query."""
    options = {**_DEFAULTS, **given, **_FIXED}
    if not all(0 < options[name] < math.inf for name in _TIMEOUTS):
        raise _invalid("has a timeout that is not a positive number of seconds")
    if is_secure:
        requirement = options.get("ssl_cert_reqs", "required")
        options["ssl_cert_reqs"] = requirement.lower().removeprefix("cert_")
        # Before version 6, redis-py accepts a certificate for any host.
        verifies = options["ssl_cert_reqs"] != "none"
        options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
    elif any(name.startswith("ssl_") for name in options):
        raise _invalid("has TLS options, but its scheme is not rediss")
    connector = Connector(SSLConnection if is_secure else Connection, options)
    try:
        connector.build(Address("localhost", 0))
    except TypeError as error:
        unknown = [name for name in written if f"'{name}'" in str(error) and name.isidentifier()]
        if not unknown:
            raise
        raise _invalid(f"has {unknown[0]}, which is not a connection option") from None
    return connector


def _for_sentinels(
    given: dict[str, Any],
    is_secure: bool,
    username: str | None = None,
    password: str | None = None,
    ssl: str | None = None,
) -> Connector:
    """Return the connector for the sentinels, which have their own user and password."""
    is_secure = _flag(ssl, is_secure)
    kept = ("socket_", "ssl_") if is_secure else ("socket_",)
    options = {name: value for name, value in given.items() if name.startswith(kept)}
    return _connector({**options, "username": username, "password": password}, is_secure, [])


def _address(text: str, default: Address) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    return Address(unquote(parts.hostname or default.host), parts.port or default.port)


def _flag(text: str | None, default: bool) -> bool:
    if text is not None and text.lower() not in _FLAGS:
        raise _invalid("has an ssl option that is neither true nor false")
    return default if text is None else _FLAGS[text.lower()]


def _invalid(what: str) -> ConfigError:
    return ConfigError(f"the store's URL {what}. {_FORM}")
