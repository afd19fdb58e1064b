"""The filter and paging options of the commands that search for jobs or for workflow runs.

`seawall queues` and `seawall runs` apply these decorators. Each option has the name of a keyword of
`search_jobs` or `search_runs`, so a command passes the values on unchanged.

See `docs/reference/glossary.md` for *partition* and *debounce*.
"""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from functools import reduce
from typing import Any, TypeVar

import click

from seawall.core.durations import SECOND, to_nanos
from seawall.work import JobState, RunStatus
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


def _parse_tags(ctx: object, parameter: object, given: Sequence[str]) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for name, has_value, value in (each.partition("=") for each in given):
        if not has_value or tags.setdefault(name, value) != value:
            raise click.BadParameter("write NAME=VALUE, with one value for each name")
    return tags or None


def _all_of(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combine several option decorators into one."""
    return lambda command: reduce(lambda it, option: option(it), reversed(options), command)


def _any_of(name: str, choices: type[StrEnum]) -> Callable[[F], F]:
    """Return an option that takes one or more of `choices`."""
    return click.option(
        name,
        type=click.Choice([each.value for each in choices]),
        multiple=True,
        callback=lambda ctx, parameter, given: given or None,
        help=f"Only those with this {name.removeprefix('--')}. Can be repeated.",
    )


def _shared_conditions(noun: str, when: str) -> Callable[[F], F]:
    """Return the filter options that jobs and runs both have.

    `when` names the event whose time `--since` compares, such as "started". It is for the help.
    """
    return _all_of(
        click.option("--id", metavar="ID", help=f"Only the {noun} with this id."),
        click.option("--partition", metavar="NAME", help=f"Only this partition's {noun}s."),
        click.option("--text", metavar="TEXT", help=f"A part of the {noun}'s data, in any case."),
        click.option("--error", metavar="TEXT", help="A part of the error, in any case."),
        click.option("--error-type", metavar="CLASS", help="The error's class, such as OSError."),
        click.option(
            "--since",
            metavar="TIME",
            callback=_parse_time,
            help=f"The earliest time at which it {when}: a time in UTC, or an age such as 2h.",
        ),
        click.option(
            "--until", metavar="TIME", callback=_parse_time, help="Only before this time."
        ),
    )


def job_filter(command: F) -> F:
    """Add an option for each of `JobConditions`. One that is not given is `None`."""
    return _all_of(
        click.option("--task", metavar="NAME", help="Only this task's jobs."),
        _any_of("--state", JobState),
        click.option("--key", metavar="KEY", help="The job's key, or its debounce key."),
        _shared_conditions("job", "finished, or was enqueued if it is unfinished"),
    )(command)


def run_filter(command: F) -> F:
    """Add an option for each of `RunConditions`. One that is not given is `None`."""
    return _all_of(
        _any_of("--status", RunStatus),
        click.option(
            "--tag",
            "tags",
            metavar="NAME=VALUE",
            multiple=True,
            callback=_parse_tags,
            help="Only runs with this tag. Can be repeated.",
        ),
        _shared_conditions("run", "started"),
    )(command)


def paging_options(noun: str, max_scanned: int = _MAX_SCANNED) -> Callable[[F], F]:
    """Add the options `limit`, `cursor` and `max_scanned`."""
    return _all_of(
        click.option("--limit", default=50, show_default=True, help="Maximum rows listed."),
        click.option("--cursor", metavar="CURSOR", help="Continue an earlier list."),
        click.option(
            "--max-scanned",
            default=max_scanned,
            show_default=True,
            help=f"Stop after examining this many {noun}s.",
        ),
    )


def report_cut(page: Page[Any], noun: str) -> None:
    """If there are more results, say so on standard error, and say how to get them."""
    if page.next is not None:
        why = (
            f"Stopped after examining {page.scanned:,} {noun}s"
            if page.partial
            else "The list is cut"
        )
        click.echo(f"{why}. To continue, add --cursor {page.next}", err=True)
