"""Django's system checks for seawall. None of them connects to a database."""

from collections.abc import Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

import django
from django.core.checks import Error, Warning
from django.db import connections

from seawall.core.errors import ConfigError
from seawall.django import conf, database
from seawall.stores.factory import checked_namespace, checked_pool_size


def check_settings(**_: Any) -> list[Any]:
    """Return the problems with `SEAWALL`, and with the database that it names."""
    try:
        problems = [*_unknown_keys()]
        checked_namespace(conf.option("NAMESPACE"))
        checked_pool_size(conf.option("POOL_SIZE"))
        return [*problems, *_database_problems(connections[database.DjangoStore(None).alias])]
    except ConfigError as error:
        return [Error(str(error), id="seawall.E002")]


def _unknown_keys() -> Iterator[Any]:
    for key in conf.given():
        if key not in conf.DEFAULTS:
            near = get_close_matches(str(key).upper(), conf.DEFAULTS, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(conf.DEFAULTS)}."
            yield Error(f"SEAWALL has an unknown key {key!r}.", hint=hint, id="seawall.E001")


def _database_problems(connection: Any) -> Iterator[Any]:
    title = f"The database {connection.alias!r}"
    if connection.vendor == "postgresql":
        if find_spec("psycopg") is None:
            yield Error(
                f"{title} is PostgreSQL, and seawall's own connections need psycopg 3.",
                hint="pip install 'psycopg[binary]>=3.2'. Django then uses it too.",
                id="seawall.E003",
            )
    elif connection.vendor != "sqlite":
        yield Warning(
            f"{title} is {connection.display_name}, so seawall.django.store() cannot use it.",
            hint="Name a PostgreSQL or SQLite database in SEAWALL['DATABASE'].",
            id="seawall.W001",
        )
    elif django.VERSION >= (5, 1) and not connection.is_in_memory_db():
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
        if mode.upper() == "DEFERRED":
            yield Warning(
                f"{title} is SQLite. An atomic() block that reads and then writes fails with "
                "'database is locked' if a worker writes in between.",
                hint="Add 'transaction_mode': 'IMMEDIATE' to the database's OPTIONS.",
                id="seawall.W002",
            )
