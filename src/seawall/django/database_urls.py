"""Turns an entry of Django's `DATABASES` into a URL for `seawall.connect`.

seawall opens its own connections to the project's database, for its queues and workflows. It calls
such a database a *store*. Only PostgreSQL and SQLite files can be one.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from seawall.core.errors import ConfigError

# Django and psycopg read these themselves. All other options are libpq's.
_NOT_FOR_LIBPQ = {
    "assume_role",
    "isolation_level",
    "pool",
    "server_side_binding",
    "cursor_factory",
    "connection_factory",
    "row_factory",
    "context",
    "prepare_threshold",
    "autocommit",
    "client_encoding",
}


def why_unusable(connection: Any) -> str | None:
    """Return why Django's `connection` cannot lead to a store, or `None` if it can."""
    title = f"the database {connection.alias!r}"
    if connection.vendor == "postgresql":
        if find_spec("psycopg") is None:
            return f"{title} is PostgreSQL, for which seawall needs psycopg 3.2 or newer"
    elif connection.vendor != "sqlite":
        return f"{title} is {connection.display_name}, but seawall needs PostgreSQL or SQLite"
    elif not connection.settings_dict["NAME"] or connection.is_in_memory_db():
        return f"{title} is in memory, where no worker can reach it"
    return None


def url_of(connection: Any) -> str | Path:
    """Return the URL or path of the database that Django's `connection` uses."""
    if reason := why_unusable(connection):
        raise ConfigError(f"{reason}. Name another in SEAWALL['DATABASE'], or use connect()")
    if connection.vendor == "postgresql":
        return _postgres_url(connection.settings_dict)
    name = os.fspath(connection.settings_dict["NAME"])
    return Path(unquote(urlsplit(name).path) if name.startswith("file:") else name)


def _postgres_url(database: dict[str, Any]) -> str:
    """Return the URL for one PostgreSQL entry of `DATABASES`."""
    given = database["OPTIONS"]
    options = {k: str(v) for k, v in given.items() if k not in _NOT_FOR_LIBPQ and v is not None}
    if role := given.get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
    # As in Django, OPTIONS overrides NAME, and the other keys override OPTIONS.
    name = options.pop("dbname", None) or database["NAME"] or ""
    for key in ("USER", "PASSWORD", "HOST", "PORT"):
        if database[key]:
            options[key.lower()] = str(database[key])
    # A single host and port go before the `?`, so that the store's description shows them.
    address = ""
    if "host" in options and not set(",:/") & set(options["host"] + options.get("port", "")):
        address = options.pop("host") + (f":{options.pop('port')}" if "port" in options else "")
    query = urlencode(options, quote_via=quote, safe="")
    return f"postgresql://{address}/{quote(name, safe='')}{'?' * bool(query)}{query}"
