"""`connect`: turns a URL into a store, which is the database that processes share.

Users call it once, and pass the result as `store=`. Drivers are imported only when a URL needs
them. No error message quotes a URL, because a URL may hold a password.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeAlias, cast, runtime_checkable

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.introspection import class_names
from seawall.core.redaction import Secret, revealed
from seawall.core.settings import Integer
from seawall.stores.base import DEFAULT_NAMESPACE, DEFAULT_POOL_SIZE, Store
from seawall.stores.lazy import LazyStore, redirectable

_FORMS = "a path, sqlite:///path, postgresql://host/database or redis://host"
# One letter before the colon is a Windows drive. SQLAlchemy's URLs name a driver after a plus.
_SCHEME = r"(?i)([a-z][a-z0-9]+)(\+\w+)?:(//)?"
_POSTGRES = ("postgresql", "postgres", "postgis")
_REDIS = ("redis", "rediss", "valkey", "valkeys")
_NAMESPACE = r"[a-z0-9]+([_-][a-z0-9]+)*"
_MAX_NAMESPACE_LENGTH = 24
_POOL_SIZE = Integer(1, 1000)


class _SqlAlchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool = ...) -> str: ...


@runtime_checkable
class _PydanticUrl(Protocol):
    def unicode_string(self) -> str: ...


_Url: TypeAlias = str | os.PathLike[str] | _SqlAlchemyUrl | _PydanticUrl | Secret


def connect(
    url: _Url | Callable[[], _Url] | None = None,
    *,
    namespace: str | None = None,
    create: bool = True,
    pool_size: int | None = None,
) -> Store:
    """Return the store at `url`. The default URL is the environment variable `SEAWALL_STORE`.

    `url` is a path or `sqlite:///path`, `postgresql://...`, or `redis://...` (also `rediss` and
    `valkey`). Applications with different namespaces share nothing; the default is
    `SEAWALL_NAMESPACE`, else `default`. A file is opened at once, and a server on first use, so
    that a service can start while its store is down. Without `create`, a missing file is an error.

    `url` may also be SQLAlchemy's `engine.url`, pydantic's `PostgresDsn`, `RedisDsn` or
    `SecretStr`, or a function that returns one of these. The function is called when the store is
    first used, so queues and policies can be declared before the application's settings are loaded.

    `pool_size` is the maximum number of pooled PostgreSQL connections. The default is
    `SEAWALL_POOL_SIZE`, else 8. The other engines ignore it.
    """
    namespace = checked_namespace(namespace)
    options = namespace, create, checked_pool_size(pool_size)
    if callable(url):
        return LazyStore(lambda: open_store(_url_from(url), *options), namespace)
    return redirectable(partial(open_store, url, *options), namespace)


def open_store(url: object, namespace: str, create: bool, pool_size: int) -> Store:
    """Like `connect`, for checked options. A test cannot redirect the result."""
    if url is None:
        url = os.environ.get("SEAWALL_STORE")
        if not url:
            raise ConfigError(f"no store was given, and SEAWALL_STORE is not set. Give {_FORMS}")
    if isinstance(url := revealed(url), _PydanticUrl):
        url = str(url)
    if isinstance(url, os.PathLike):
        return _sqlite(os.fspath(url), namespace, create)
    if "sqlalchemy.URL" in class_names(type(url)):
        # Its `str` has *** in place of the password.
        url = cast(_SqlAlchemyUrl, url).render_as_string(hide_password=False)
    if not isinstance(url, str):
        hint = ". Pass its .url" if hasattr(url, "url") else ""
        raise ConfigError(f"a store's URL must be text, not {type(url).__name__}{hint}")
    url = url.strip()
    match = re.match(_SCHEME, url)
    if match is None:
        if re.search(r"://|:.*@|(^|[\s;])\w+\s*=", url):
            raise ConfigError(f"the store is neither a URL nor a plain path. Give {_FORMS}")
        return _sqlite(url, namespace, create)
    scheme, rest = match[1].lower(), url[match.end() :]
    if not match[3]:
        raise ConfigError(f"the store's URL has no // after its first colon. Give {_FORMS}")
    if scheme == "sqlite":
        if not rest.startswith("/") or "?" in rest:
            raise ConfigError(
                "a SQLite URL is sqlite:///relative/path or sqlite:////absolute/path, "
                "with no options"
            )
        return _sqlite(rest[1:], namespace, create)
    if scheme not in _POSTGRES + _REDIS:
        raise ConfigError(f"there is no store of the kind {scheme!r}. Give {_FORMS}")
    # A driver would take part of such a password for the host, and quote it in its errors.
    if re.search(r"[/?#@].*@", rest, re.DOTALL):
        raise ConfigError(
            "the store's URL is ambiguous. In a user name, password or option, "
            "write @ as %40, / as %2F, ? as %3F and # as %23"
        )
    url = match[0].lower() + rest
    # Imported late, so that only the driver in use has to be installed.
    if scheme in _POSTGRES:
        with needs_extra("postgres", "a PostgreSQL store"):
            from seawall.stores.postgres import PostgresStore
        return PostgresStore(url, namespace, pool_size)
    with needs_extra("redis", "a Redis store"):
        from seawall.stores.redis import RedisStore
    return RedisStore(url, namespace)


def _url_from(function: Callable[[], object]) -> object:
    # A setting that is still missing must not select another store, such as SEAWALL_STORE.
    if not (url := function()):
        raise ConfigError(f"the function given to connect() returned no URL. Return {_FORMS}")
    return url


def _sqlite(path: str, namespace: str, create: bool) -> Store:
    from seawall.stores.sqlite import SqliteStore

    return SqliteStore(path, namespace, create=create)


def checked_pool_size(size: object) -> int:
    """Return `size`, or its default if it is `None`. Raises `ConfigError` if it is not valid."""
    name = "pool_size"
    if size is None:
        name = "SEAWALL_POOL_SIZE"
        text = os.environ.get(name, "").strip() or str(DEFAULT_POOL_SIZE)
        size = int(text) if text.isdecimal() else text
    return int(_POOL_SIZE.check(name, size))


def checked_namespace(namespace: object) -> str:
    """Like `checked_pool_size`, for a namespace."""
    if namespace is None:
        namespace = os.environ.get("SEAWALL_NAMESPACE") or DEFAULT_NAMESPACE
    if (
        isinstance(namespace, str)
        and len(namespace) <= _MAX_NAMESPACE_LENGTH
        and re.fullmatch(_NAMESPACE, namespace)
    ):
        return namespace
    raise ConfigError(
        f"namespace is {namespace!r:.80}, but must be up to {_MAX_NAMESPACE_LENGTH} lower-case "
        "letters and digits, with single - or _ between them"
    )
