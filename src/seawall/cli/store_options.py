"""The options `--store` and `--namespace`, for every command that uses a store.

A *store* is the SQLite, PostgreSQL or Redis database in which seawall keeps shared state. A
*namespace* keeps one application's data apart from another's in the same store. In a Django
project, the default store is the project's database.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource

from seawall.cli.user_modules import set_up_django, uses_django
from seawall.stores import Store, connect
from seawall.stores.factory import checked_namespace
from seawall.stores.sql import SqlStore

#: The `obj` of the click context that `manage.py seawall` creates.
UNDER_MANAGE_PY = "manage.py"


def with_store(
    command: Callable[..., Any], creates: Callable[[Mapping[str, Any]], bool] = lambda _: False
) -> Callable[..., Any]:
    """Add `--store` and `--namespace`, and pass the open store to the command as `store`.

    `creates` says whether the command, with these arguments, may create the store. If not, a
    missing file is an error: a mistyped path would otherwise show an empty, healthy store that
    no process reads. Such a command also never migrates in a way that locks out an older
    release, whose processes may still be running.
    """

    @click.option(
        "--store",
        "url",
        metavar="URL",
        envvar="SEAWALL_STORE",
        show_envvar=True,
        help="A SQLite file, or a postgresql:// or redis:// URL. Required outside Django.",
    )
    @click.option(
        "--namespace",
        metavar="NAME",
        envvar="SEAWALL_NAMESPACE",
        show_envvar=True,
        help="The application's namespace in the store.",
    )
    @functools.wraps(command)
    def connected(*args: Any, url: str | None, namespace: str | None, **kwargs: Any) -> Any:
        create = creates(kwargs)
        with _open(url, namespace, create) as store:
            if not create and isinstance(store, SqlStore):
                store.protect_older_releases()
            return command(*args, store=store, **kwargs)

    return connected


def _open(url: str | None, namespace: str | None, create: bool) -> Store:
    """Connect to the store at `url` or, with no URL, to the Django project's database."""
    context = click.get_current_context()
    # Under `manage.py`, only the option overrides the project's store, not the variable.
    is_given = context.get_parameter_source("url") is ParameterSource.COMMANDLINE
    if url and (is_given or context.obj != UNDER_MANAGE_PY):
        return connect(url, namespace=namespace, create=create)
    if not uses_django():
        [option] = (each for each in context.command.params if each.name == "url")
        raise click.MissingParameter(ctx=context, param=option)
    set_up_django()
    from seawall.django.database import DjangoStore

    store = DjangoStore(None)
    if context.get_parameter_source("namespace") is ParameterSource.COMMANDLINE:
        store.namespace = checked_namespace(namespace)
    return store
