"""The options `--by`, `--reason` and `--if-revision`, for every command that changes something."""

import functools
from collections.abc import Callable
from typing import Any

import click

from seawall.core.audit import acting_from, user_at_host


def _not_blank(ctx: object, parameter: object, text: str | None) -> str | None:
    if text is not None and not text.strip():
        raise click.BadParameter("it must not be blank")
    return text


#: Adds `--if-revision`, for an action on one object.
revision_option = click.option(
    "--if-revision",
    metavar="REVISION",
    callback=_not_blank,
    help="Act only if the object still has this revision, which --json prints.",
)


def with_author(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--by` and `--reason`, and pass them to the command as `by` and `reason`."""

    @click.option("--reason", callback=_not_blank, help="The reason, for the audit trail.")
    @click.option("--by", help="Who is doing this.  [default: user@host]")
    @functools.wraps(command)
    def act(*args: Any, by: str | None, **kwargs: Any) -> Any:
        with acting_from("cli"):
            return command(*args, by=(by or "").strip() or user_at_host(), **kwargs)

    return act
