"""`seawall runs`: inspect workflow runs, answer approvals and recover stuck runs."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from seawall.cli.output import json_option, print_json, print_table
from seawall.cli.store_options import whoami, with_store
from seawall.stores import Store
from seawall.work import Run, RunStatus, RunSummary
from seawall.work.workflow import find_run, list_runs, stranded_versions
from seawall.work.workflow.records import printable

_COLOURS = {"completed": "green", "compensated": "yellow", "needs_attention": "bold red"}


@click.group("runs")
def command() -> None:
    """Inspect workflow runs, answer their approvals, and recover runs that need attention."""


@command.command("list")
@click.option("--workflow", metavar="NAME", help="Only this workflow's runs.")
@click.option("--status", type=click.Choice([each.value for each in RunStatus]))
@click.option("--limit", default=50, show_default=True, help="The maximum number of runs to show.")
@json_option
@with_store
def list_(
    store: Store, workflow: str | None, status: str | None, limit: int, as_json: bool
) -> None:
    """List runs, newest first."""
    runs = list_runs(store, workflow=workflow, status=status, limit=limit)
    if as_json:
        print_json([dataclasses.asdict(run) for run in runs])
    elif not runs:
        click.echo(f"No such runs in the namespace {store.namespace!r}.")
    else:
        table = _table("Run", "Workflow", "Version", "Status", "Started", "Note")
        for run in runs:
            status_text = Text(run.status, _COLOURS.get(run.status, ""))
            table.add_row(
                *map(Text, (run.id, run.workflow, str(run.version))),
                status_text,
                _time(run.started_at),
                Text(printable(_note(run))),
            )
        print_table(table)
    for name, version in stranded_versions(store):
        click.echo(f"Runs of {name!r} are ready, but no worker has version {version}.", err=True)


def _with_run(fn: Callable[..., None]) -> Callable[..., None]:
    @click.argument("run_id", metavar="RUN")
    @click.option("--workflow", metavar="NAME", help="Needed if the run id is ambiguous.")
    @with_store
    @functools.wraps(fn)
    def found(store: Store, run_id: str, workflow: str | None, **options: Any) -> None:
        fn(find_run(store, run_id, workflow=workflow), **options)

    return found


def _action(fn: Callable[..., None]) -> click.Command:
    @command.command(fn.__name__)
    @_with_run
    @click.option("--by", help="Who is doing this, for the journal.  [default: user@host]")
    @click.option("--reason", help="The reason, for the journal.")
    @functools.wraps(fn)
    def act(run: Run, by: str | None, **options: Any) -> None:
        fn(run, by=by or whoami(), **options)
        click.echo(f"Done. Run {run.id!r} is {run.status}.")

    return act


@command.command("show")
@_with_run
@click.option("--tracebacks", is_flag=True, help="Also print each failure's traceback.")
@json_option
def show(run: Run, tracebacks: bool, as_json: bool) -> None:
    """Show a run's journal as a timeline."""
    record = run.record()
    if as_json:
        print_json(dataclasses.asdict(record))
        return
    click.echo(f"Run {record.id} of {record.workflow}, version {record.version}: {record.status}")
    click.echo(f"Input: {printable(json.dumps(record.input, ensure_ascii=False))}\n")
    table = _table("Time", "After", "What happened")
    for entry in record.history:
        lines = [entry.text]
        if tracebacks:
            lines += [printable(line) for line in entry.details.get("traceback", "").splitlines()]
        after = Text(f"{entry.time - record.started_at:.3f} s", justify="right")
        table.add_row(_time(entry.time), after, Text("\n".join(lines)))
    print_table(table)
    for approval in record.awaiting:
        click.echo(f"\nIt waits for the approval {approval!r}: approve or reject it.")
    if record.status is RunStatus.NEEDS_ATTENTION:
        click.echo(
            "\nFix the cause and use `retry`, or do the stuck work by hand and use `resolve`."
        )


@_action
@click.argument("approval")
def approve(run: Run, approval: str, **audit: Any) -> None:
    """Grant APPROVAL. If the run has not asked for it yet, the answer is saved until it does."""
    run.approve(approval, **audit)


@_action
@click.argument("approval")
def reject(run: Run, approval: str, **audit: Any) -> None:
    """Reject APPROVAL."""
    run.reject(approval, **audit)


@_action
def cancel(run: Run, **audit: Any) -> None:
    """Stop an unfinished run, and undo its steps."""
    run.cancel(**audit)


@_action
def compensate(run: Run, **audit: Any) -> None:
    """Undo a run, even one that has completed."""
    run.compensate(**audit)


@_action
def retry(run: Run, **audit: Any) -> None:
    """Retry the stuck step or undo of a run that needs attention."""
    run.retry(**audit)


@_action
@click.option("--result", metavar="JSON", default="null", help="The result of a stuck step.")
def resolve(run: Run, result: str, **audit: Any) -> None:
    """Record that the stuck step or undo was done by hand, so that the run continues."""
    try:
        value = json.loads(result)
    except (ValueError, RecursionError):
        raise click.BadParameter("not JSON; text needs quotes", param_hint="--result") from None
    run.resolve(result=value, **audit)


def _note(run: RunSummary) -> str:
    notes = [f"awaits {approval}" for approval in run.awaiting] + run.errors[-1:]
    return "; ".join(notes + ["no worker has this version"] * run.stranded)


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading != headings[-1])
    return table
