"""The tables and JSON that the commands print."""

import json
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seawall.config.problems import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table of plain text. Control characters are escaped, and a job id never wraps."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "Job")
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
