"""`seawall runs`: finds and shows workflow runs, and lets an operator act on them.

The commands need only the database, and none of the workflows' code. `cancel` and `retry` take
either a run's id or a *filter*: search options such as `--tag`.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from seawall.cli.action_options import revision_option, with_author
from seawall.cli.groups import ListsByDefault
from seawall.cli.output import MAX_PREVIEWED, confirm_action, json_option, print_json, print_table
from seawall.cli.search_options import paging_options, report_cut, run_filter
from seawall.cli.store_options import with_store
from seawall.core.audit import bulk_action
from seawall.core.audit.conditions import utc_text
from seawall.core.wording import counted, printable
from seawall.stores import Store
from seawall.stores.sql import require_durable
from seawall.work import Run, RunRecord, RunStatus, RunSummary
from seawall.work.workflow import find_run, stranded_versions
from seawall.work.workflow.bulk import apply_to_runs
from seawall.work.workflow.child_decider import PAST_PIVOT
from seawall.work.workflow.search import search_runs, select_runs

_COLOURS = {"completed": "green", "compensated": "yellow", "needs_attention": "bold red"}
_UNFINISHED = (RunStatus.PENDING, RunStatus.RUNNING, RunStatus.WAITING)
_runs = functools.partial(counted, noun="run")


_data_option = click.option("--data", metavar="JSON", help="Data for the step, as ctx.signal.")


@click.group("runs", cls=ListsByDefault)
def command() -> None:
    """Inspect workflow runs, answer their approvals, and recover runs that need attention."""


@command.command("list")
@click.option("--workflow", metavar="NAME", help="Only this workflow's runs.")
@run_filter
@paging_options("run")
@json_option
@with_store
def list_(store: Store, as_json: bool, **options: Any) -> None:
    """Find runs, newest first. A run must fit all the options."""
    runs = search_runs(store, **options)
    if as_json:
        print_json([dataclasses.asdict(run) for run in runs])
    elif runs:
        table = _table("Run", "Workflow", "Version", "Status", "Started", "Note")
        for run in runs:
            status_text = Text(run.status, _COLOURS.get(run.status, ""))
            table.add_row(
                *map(Text, (run.id, run.workflow, str(run.version))),
                status_text,
                utc_text(run.started_at),
                Text(printable(_note(run))),
            )
        print_table(table)
    elif runs.next is None:
        click.echo(f"No such runs in the namespace {store.namespace!r}.")
    report_cut(runs, "run")
    for name, version in stranded_versions(store):
        click.echo(f"Runs of {name!r} are ready, but no worker has version {version}.", err=True)


def _with_run(fn: Callable[..., None]) -> Callable[..., None]:
    """Add the argument `RUN`, and pass the `Run` that it names to the command."""

    @click.argument("run_id", metavar="RUN")
    @click.option("--workflow", metavar="NAME", help="Needed if the run id is ambiguous.")
    @with_store
    @functools.wraps(fn)
    def found(store: Store, run_id: str, workflow: str | None, **options: Any) -> None:
        fn(find_run(store, run_id, workflow=workflow), **options)

    return found


def _action(fn: Callable[..., bool]) -> click.Command:
    """Declare `fn` as a subcommand on one run. `fn` returns whether it changed the run."""

    @command.command(fn.__name__)
    @_with_run
    @with_author
    @revision_option
    @functools.wraps(fn)
    def act(run: Run, **options: Any) -> None:
        _report(run, fn(run, **options))

    return act


def _report(run: Run, changed: bool) -> None:
    outcome = "Done" if changed else "Nothing changed, because this was done before"
    click.echo(f"{outcome}. Run {run.id!r} is {run.status}.")


def _action_over_filter(*statuses: RunStatus) -> Callable[[Callable[..., bool]], click.Command]:
    """Like `_action`, but the command also accepts a filter in place of `RUN`.

    A filter with no `--status` selects the runs that have one of `statuses`.
    """

    def declare(fn: Callable[..., bool]) -> click.Command:
        @command.command(fn.__name__, help=fn.__doc__)
        @click.argument("run_id", metavar="[RUN]", required=False)
        @click.option("--workflow", metavar="NAME", help="Only this workflow's runs.")
        @run_filter
        @click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
        @with_author
        @revision_option
        @with_store
        def act(store: Store, run_id: str | None, yes: bool, **options: Any) -> None:
            who = {name: options.pop(name) for name in ("by", "reason", "if_revision")}
            given = {name: value for name, value in options.items() if value is not None}
            if run_id is not None and given.keys() <= {"workflow"}:
                run = find_run(store, run_id, **given)
                _report(run, fn(run, **who))
            elif run_id is not None or not given:
                raise click.UsageError("give either RUN, or a filter such as --workflow or --tag")
            elif who.pop("if_revision") is not None:
                raise click.UsageError("--if-revision needs RUN")
            else:
                given.setdefault("status", statuses)
                chosen = select_runs(store, fn.__name__, **given)
                if chosen.next is not None:
                    click.echo(f"Only the newest {len(chosen):,} runs are chosen.", err=True)
                with bulk_action({"filter": json.dumps(given, default=str, ensure_ascii=False)}):
                    _act_on_each(store, chosen.items[::-1], fn.__name__, ask=not yes, **who)

        return act

    return declare


def _act_on_each(store: Store, runs: list[RunSummary], verb: str, *, ask: bool, **who: Any) -> None:
    """Apply `verb` to each of `runs`. A run that changes after the prompt is skipped."""
    if not runs:
        click.echo("No run fits the filter.")
        return
    if ask:
        previews = (f"{it.id} of {it.workflow}: {it.status}" for it in runs[:MAX_PREVIEWED])
        confirm_action(verb, "run", len(runs), previews)
    wanted = [(run.workflow, run.id, run.revision) for run in runs]
    skipped = apply_to_runs(require_durable(store, "a workflow"), verb, wanted, **who)
    for why in skipped:
        click.echo(f"Skipped: {why}", err=True)
    click.echo(f"Done for {_runs(len(runs) - len(skipped))}.")
    if skipped:
        raise click.ClickException(f"could not {verb} {_runs(len(skipped))}")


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
    if record.tags:
        click.echo("Tags: " + ", ".join(f"{name}={it}" for name, it in record.tags.items()))
    click.echo(f"Input: {printable(json.dumps(record.input, ensure_ascii=False))}\n")
    table = _table("Time", "After", "What happened")
    for entry in record.history:
        lines = [entry.text]
        if tracebacks:
            lines += [printable(line) for line in entry.details.get("traceback", "").splitlines()]
        after = Text(f"{entry.time - record.started_at:.3f} s", justify="right")
        table.add_row(utc_text(entry.time), after, Text("\n".join(lines)))
    print_table(table)
    _show_waits(run, record)
    if record.status is RunStatus.NEEDS_ATTENTION:
        click.echo(f"\n{_advice(record)}")


def _advice(record: RunRecord) -> str:
    """Return what to do about a run that needs attention."""
    if any(PAST_PIVOT in error for error in record.errors):
        return "A child is past its pivot. Undo its work by hand, and then use `resolve`."
    return "Fix the cause and use `retry`, or do the stuck work by hand and use `resolve`."


def _show_waits(run: Run, record: RunRecord) -> None:
    """Print what the run waits for: its children, signals, approvals and delays."""
    for step, counts in record.children.items():
        click.echo(f"\n{step}: " + ", ".join(f"{count:,} {it}" for it, count in counts.items()))
        for status in (RunStatus.NEEDS_ATTENTION, RunStatus.WAITING):
            for child in run.children(step, status)[:MAX_PREVIEWED]:
                click.echo(f"  {child.id} of {child.workflow}: {status}")
    for name in record.awaiting:
        if name in record.awaiting_signals:
            click.echo(f"\nIt waits for the signal {name!r}.")
        else:
            click.echo(f"\nIt waits for the approval {name!r}: approve or reject it.")
    if record.sleeps_until is not None:
        click.echo(f"\nIt sleeps until {utc_text(record.sleeps_until)}.")


@_action
@click.argument("name", metavar="SIGNAL")
@click.argument("json_data", metavar="[JSON]", required=False)
@_data_option
@click.option("--key", help="A signal with the name and key of an earlier one changes nothing.")
def signal(
    run: Run, name: str, json_data: str | None, data: str | None, key: str | None, **who: Any
) -> bool:
    """Send SIGNAL, with JSON as its data. It is saved until a step takes it."""
    if json_data is not None and data is not None:
        raise click.UsageError("give the data once: as JSON, or with --data")
    value = _parse_json(data if json_data is None else json_data, "the data")
    return run.signal(name, value, key=key, **who)


@_action
@click.argument("approval")
@_data_option
def approve(run: Run, approval: str, data: str | None, **who: Any) -> bool:
    """Grant APPROVAL. If the run has not asked for it yet, the answer is saved until it does."""
    return run.approve(approval, _parse_json(data, "--data"), **who)


@_action
@click.argument("approval")
@_data_option
def reject(run: Run, approval: str, data: str | None, **who: Any) -> bool:
    """Reject APPROVAL."""
    return run.reject(approval, _parse_json(data, "--data"), **who)


@_action_over_filter(*_UNFINISHED)
def cancel(run: Run, **who: Any) -> bool:
    """Stop an unfinished run and undo its steps. With a filter, do so for every run that fits."""
    return run.cancel(**who)


@_action
def compensate(run: Run, **who: Any) -> bool:
    """Undo a run, even one that has completed."""
    return run.compensate(**who)


@_action_over_filter(RunStatus.NEEDS_ATTENTION)
def retry(run: Run, **who: Any) -> bool:
    """Retry what is stuck in a run that needs attention, or in every run that fits a filter."""
    return run.retry(**who)


@_action
@click.option("--result", metavar="JSON", default="null", help="The result of a stuck step.")
def resolve(run: Run, result: str, **who: Any) -> bool:
    """Record that the stuck step or undo was done by hand, so that the run continues."""
    return run.resolve(result=_parse_json(result, "--result"), **who)


@command.command()
@_with_run
@with_author
@revision_option
def delete(run: Run, **who: Any) -> None:
    """Permanently delete a completed or compensated run, with its journal and its children."""
    run.delete(**who)
    click.echo(f"Deleted run {run.id!r}.")


def _parse_json(text: str | None, option: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise click.BadParameter("not JSON; text needs quotes", param_hint=option) from None


def _note(run: RunSummary) -> str:
    notes = [f"awaits {approval}" for approval in run.awaiting] + run.errors[-1:]
    return "; ".join(notes + ["no worker has this version"] * run.stranded)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading != headings[-1])
    return table
