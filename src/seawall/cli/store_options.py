"""The options of every command that works on a store."""

import functools
import getpass
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import click

from seawall.stores import connect
from seawall.stores.sql import SqlStore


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
        create = creates(kwargs)
        with connect(url, namespace=namespace, create=create) as store:
            if not create and isinstance(store, SqlStore):
                store.protect_older_releases()
            return command(*args, store=store, **kwargs)

    return connected


def whoami() -> str:
    """Return `user@host`, the default for `--by`."""
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return f"unknown@{socket.gethostname()}"
