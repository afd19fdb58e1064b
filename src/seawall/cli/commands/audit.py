"""`seawall audit`: lists the *audit trail*, which is the stored record of who did what, and why.

An entry is written whenever somebody overrides a circuit breaker, or acts on a job, a queue, a
schedule or a workflow run.
"""

import dataclasses
from typing import Any

import click

from seawall.cli.output import json_option, print_json, print_rows
from seawall.cli.store_options import with_store
from seawall.core.audit.actors import SOURCES
from seawall.core.audit.conditions import utc_text
from seawall.core.audit.entries import KINDS, MAX_PAGE_SIZE
from seawall.stores import Store, audit_trail


@click.command("audit")
@click.option("--kind", type=click.Choice(KINDS), help="Only actions on this kind of object.")
@click.option("--name", help="The breaker, the queue or the workflow.")
@click.option("--id", help="The id of a job or run, or the name of a schedule.")
@click.option("--action", help="Such as pause, force-open or approve.")
@click.option("--source", type=click.Choice(SOURCES), help="Where the action came from.")
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_PAGE_SIZE),
    default=50,
    show_default=True,
    help="The maximum number of entries.",
)
@click.option("--before", type=int, metavar="NUMBER", help="Continue after this entry.")
@json_option
@with_store
def command(store: Store, as_json: bool, limit: int, before: int | None, **filters: Any) -> None:
    """Show who did what, when and why. The newest action is first."""
    entries = audit_trail(store, limit=limit, before=before, **filters)
    if as_json:
        print_json([{**dataclasses.asdict(each), "text": each.text} for each in entries])
    elif entries:
        print_rows(
            ("When", "Who", "Source", "What", "Why"),
            ((utc_text(it.time), it.by, it.source, it.text, it.reason) for it in entries),
        )
    else:
        click.echo(f"No such action in {store.description}, namespace {store.namespace!r}.")
    if len(entries) == limit and audit_trail(store, limit=1, before=entries[-1].number, **filters):
        click.echo(f"There are more. To see them, add --before {entries[-1].number}", err=True)
