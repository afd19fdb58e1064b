"""Django's system checks for seawall. `apps.py` registers them.

`manage.py check` runs `check_settings`, which connects to no database. With `--deploy` and
`--database`, it also runs `check_workflows`.
"""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import django
from django.core.checks import Error, Warning
from django.db import connections

from seawall.core.errors import ConfigError, SeawallError
from seawall.django import conf, database, discovery, under_test
from seawall.django.database_urls import why_unusable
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


def check_workflows(databases: Sequence[str] | None = None, **_: Any) -> list[Any]:
    """Return an error for each workflow that could not start a run. It only reads the stores."""
    problems = []
    for workflow in discovery.project_workflows() if databases else ():
        store = workflow.store
        try:
            if not isinstance(store, database.DjangoStore) or store.alias in (databases or ()):
                workflow.plan_version.check()
        except SeawallError as error:
            problems.append(Error(str(error), obj=workflow.title, id="seawall.E005"))
    return problems


def _unknown_keys() -> Iterator[Any]:
    for key in conf.given():
        if key not in conf.DEFAULTS:
            near = get_close_matches(str(key).upper(), conf.DEFAULTS, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(conf.DEFAULTS)}."
            yield Error(f"SEAWALL has an unknown key {key!r}.", hint=hint, id="seawall.E001")


def _database_problems(connection: Any) -> Iterator[Any]:
    """Yield warnings if this database cannot be a store, or is likely to be locked."""
    if connection.vendor == "sqlite" and connection.is_in_memory_db() and under_test.is_active():
        return
    if reason := why_unusable(connection):
        yield Warning(f"seawall.django.store() cannot be used: {reason}.", id="seawall.W001")
    elif connection.vendor == "sqlite" and django.VERSION >= (5, 1):
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
        if mode.upper() == "DEFERRED":
            yield Warning(
                f"The database {connection.alias!r} is SQLite. An atomic() block that reads and "
                "then writes fails with 'database is locked' if a worker writes in between.",
                hint="Add 'transaction_mode': 'IMMEDIATE' to the database's OPTIONS.",
                id="seawall.W002",
            )
