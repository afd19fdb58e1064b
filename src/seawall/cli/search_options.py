"""The options that the commands which search for jobs and for runs share."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from seawall.core.durations import SECOND, to_nanos
from seawall.work.paging import Page, Time

F = TypeVar("F", bound=Callable[..., Any])

_MAX_SCANNED = 1_000_000


def _parse_time(ctx: object, parameter: object, text: str | None) -> Time | None:
    if text is None:
        return None
    try:
        if text[-1:].islower():
            return max(time.time() - to_nanos(text) / SECOND, 0)
        moment = datetime.fromisoformat(text)
    except ValueError:
        message = "write a time, such as 2030-01-31T08:00, or an age, such as 2h"
        raise click.BadParameter(message) from None
    # The commands print times in UTC, so a time that is copied from them must mean the same.
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def search_options(noun: str, when: str) -> Callable[[F], F]:
    """Add the options whose names are keywords of both `search_jobs` and `search_runs`."""
    options = (
        click.option("--id", metavar="ID", help=f"Only the {noun} with this id."),
        click.option("--partition", metavar="NAME", help=f"Only this partition's {noun}s."),
        click.option("--error", metavar="TEXT", help="A part of the error, in any case."),
        click.option("--error-type", metavar="CLASS", help="The error's class, such as OSError."),
        click.option(
            "--since",
            metavar="TIME",
            callback=_parse_time,
            help=f"The earliest time at which it {when}: a time in UTC, or an age such as 2h.",
        ),
        click.option("--until", metavar="TIME", callback=_parse_time, help="Only before this."),
        click.option("--limit", default=50, show_default=True, help=f"Maximum {noun}s listed."),
        click.option("--cursor", metavar="CURSOR", help="Continue a list that was cut."),
        click.option(
            "--max-scanned",
            default=_MAX_SCANNED,
            show_default=True,
            help=f"Stop after examining this many {noun}s.",
        ),
    )

    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def report_cut(page: Page[Any], noun: str) -> None:
    """If the list is cut, say so on standard error, and say how to continue it."""
    if page.next is not None:
        why = (
            f"Stopped after examining {page.scanned:,} {noun}s"
            if page.partial
            else "The list is cut"
        )
        click.echo(f"{why}. To continue, add --cursor {page.next}", err=True)
