"""The options of every command that works on a store."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click

from seawall.stores import connect


def with_store(
    command: Callable[..., Any], creates: Callable[[Mapping[str, Any]], bool] = lambda _: False
) -> Callable[..., Any]:
    """Add `--store` and `--namespace`, and pass the command the open store as `store`.

    A missing file is an error unless the command `creates` it with these arguments. Otherwise a
    mistyped path would give an empty store, in which all is well and nobody obeys.
    """

    @click.option(
        "--store",
        "url",
        metavar="URL",
        envvar="SEAWALL_STORE",
        show_envvar=True,
        required=True,
        help="A SQLite file, or a postgresql:// or redis:// URL.",
    )
    @click.option(
        "--namespace",
        metavar="NAME",
        envvar="SEAWALL_NAMESPACE",
        show_envvar=True,
        help="The application's namespace in the store.",
    )
    @functools.wraps(command)
    def connected(*args: Any, url: str, namespace: str | None, **kwargs: Any) -> Any:
        with connect(url, namespace=namespace, create=creates(kwargs)) as store:
            return command(*args, store=store, **kwargs)

    return connected
