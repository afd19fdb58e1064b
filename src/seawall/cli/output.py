"""Prints the tables, JSON, confirmations and errors of the `seawall` commands.

Names and errors come from users' data. So control characters are escaped, or they could add a false
row or control the terminal.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seawall.core.wording import counted, did_you_mean, printable

T = TypeVar("T")

#: How many jobs or runs a command names, where it does not list them all.
MAX_PREVIEWED = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def print_list(
    records: Iterable[T],
    as_json: bool,
    headings: Sequence[str],
    row: Callable[[T], Sequence[object]],
    if_empty: str | None,
) -> None:
    """Print dataclasses as JSON, or as a table with `row(record)` for each."""
    found: list[Any] = list(records)
    if as_json:
        print_json([dataclasses.asdict(each) for each in found])
    elif found:
        print_rows(headings, map(row, found))
    elif if_empty is not None:
        click.echo(if_empty)


def confirm_action(verb: str, noun: str, total: int, previews: Iterable[str]) -> None:
    """Show the first of `total` jobs or runs, and end the command unless the user agrees."""
    for line in previews:
        click.echo(printable(f"  {line}"))
    if total > MAX_PREVIEWED:
        click.echo(f"  and {total - MAX_PREVIEWED:,} more")
    click.confirm(f"{verb.capitalize()} {counted(total, noun)}?", abort=True)


def not_found(message: str, name: str, known: Iterable[str], otherwise: str = "") -> Exception:
    """Return the error `message`, with a name from `known` that is like `name`, or `otherwise`."""
    hint = did_you_mean(name, known)
    return click.ClickException(message + (f".{hint}" if hint else otherwise))


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table of plain text. Control characters are escaped, and a job id never wraps."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading in ("Job", "First job"))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    print_table(table)


def print_table(table: Table) -> None:
    """Print `table`. In a pipe or a file, each row is one line, so that grep can find it."""
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
