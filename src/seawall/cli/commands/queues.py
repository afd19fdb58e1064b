"""`seawall queues`: lists queues, and shows and searches their jobs.

The subcommands that change something are in `cli/queue_actions.py`.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import click

from seawall.cli.groups import ListsByDefault
from seawall.cli.output import json_option, print_json, print_list, print_rows
from seawall.cli.queue_actions import COMMANDS, require_queue
from seawall.cli.search_options import job_filter, paging_options, report_cut
from seawall.cli.store_options import with_store
from seawall.core.audit.conditions import utc_text
from seawall.core.settings import Integer
from seawall.core.wording import printable, shortened
from seawall.stores import Store
from seawall.work.jobs import records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.jobs.search import search_jobs
from seawall.work.jobs.summaries import ErrorGroup, group_dead_jobs
from seawall.work.paging import MAX_LIMIT
from seawall.work.stored_errors import error_type

T = TypeVar("T")


@click.group("queues", cls=ListsByDefault, commands=COMMANDS)
def command() -> None:
    """See and manage the queues in a store. Without a command, lists them."""


@command.command("list")
@json_option
@with_store
def list_queues(store: Store, as_json: bool) -> None:
    """Show the work in each queue and workflow. Rates are per second, over the last minute."""
    stats, backlogs = records.queue_stats(store), records.workflow_backlogs(store)
    if as_json:
        print_json([dataclasses.asdict(each) for each in (*stats, *backlogs)])
        return
    if not (stats or backlogs):
        click.echo(f"There is no queue in {store.description}, namespace {store.namespace!r}.")
    if stats:
        print_rows(
            ("Queue", "Depth", "Delayed", "Oldest", "Running", "Dead", "In/s", "Done/s", "Died/s"),
            (
                (
                    each.name + " (paused)" * each.paused,
                    f"{each.depth:,}",
                    f"{each.delayed:,}",
                    _age(each.oldest_age),
                    f"{each.running:,}",
                    f"{each.dead:,}",
                    f"{each.arrival_rate:.2f}",
                    f"{each.success_rate:.2f}",
                    f"{each.death_rate:.2f}",
                )
                for each in stats
            ),
        )
    if backlogs:
        click.echo("\n" * bool(stats), nl=False)
        print_rows(
            ("Workflow", "Ready", "Oldest", "Running", "Waiting", "Need attention", "Ended/s"),
            (
                (
                    each.name.removeprefix(WORKFLOW_PREFIX),
                    f"{each.ready:,}",
                    _age(each.oldest_age),
                    *(f"{count:,}" for count in (each.running, each.delayed, each.dead)),
                    f"{each.success_rate:.2f}",
                )
                for each in backlogs
            ),
        )


@command.command()
@click.argument("name", metavar="QUEUE_OR_JOB")
@click.option(
    "--state",
    "states",
    type=click.Choice([state.value for state in JobState]),
    multiple=True,
    default=("running", "ready", "delayed", "dead"),
    show_default=True,
    help="Which of a queue's jobs to list. Can be repeated.",
)
@click.option("--limit", default=10, show_default=True, help="Maximum jobs listed per state.")
@json_option
@with_store
def show(store: Store, name: str, states: Sequence[str], limit: int, as_json: bool) -> None:
    """List a queue's jobs, or show one job with its arguments, result and traceback."""
    if job := records.find_job(store, name):
        _show_job(job, as_json)
        return
    require_queue(store, name, "queue or job")
    found = {state: records.list_jobs(store, name, state, _one_more(limit)) for state in states}
    jobs = [job for each in found.values() for job in each[:limit]]
    names = sorted({job.partition for job in jobs if job.partition is not None})
    first = {job.id for job in records.first_jobs(store, name, names).values()}
    # The job that holds up an ordered partition comes before those that wait for it.
    jobs.sort(key=lambda job: job.state != JobState.RUNNING and job.id not in first)
    partition = ["Partition"] * bool(names)
    print_list(
        jobs,
        as_json,
        ("Job", "Task", "State", *partition, "Attempts", "Enqueued", "Next attempt", "Last error"),
        lambda job: (
            *(job.id, job.task, job.state, *[job.partition or "-"] * bool(names), job.attempts),
            *(utc_text(job.enqueued_at), _next_attempt(job), _short(job.error)),
        ),
        f"No job of {name!r} is {' or '.join(states)}.",
    )
    if cut := [state for state, each in found.items() if len(each) > limit]:
        more = f"There are more {' and '.join(cut)} jobs"
        click.echo(f"{more}. `seawall queues search` lists them all.", err=True)


@command.command()
@click.option("--queue", metavar="NAME", help="Only this queue's jobs.")
@job_filter
@paging_options("job")
@json_option
@with_store
def search(store: Store, as_json: bool, **options: Any) -> None:
    """Find jobs in every queue. A job must fit all the options."""
    page = search_jobs(store, **options)
    if not page and options["queue"] is not None:
        require_queue(store, options["queue"])
    headings = ("Job", "Queue", "Task", "State", "Enqueued", "Finished", "Last error")
    print_list(page, as_json, headings, _job_row, None if page.next else "No job fits the search.")
    report_cut(page, "job")


@command.command()
@click.option("--queue", metavar="NAME", help="Only this queue's jobs.")
@job_filter
@paging_options("job", MAX_LIMIT)
@json_option
@with_store
def errors(store: Store, limit: int, as_json: bool, **options: Any) -> None:
    """Group dead jobs by their task and the class of their error, largest group first."""
    page = group_dead_jobs(store, **options)
    groups = _largest(page.items[: _one_more(limit)], limit)
    if not page and options["queue"] is not None:
        require_queue(store, options["queue"])
    headings = ("Jobs", "Queue", "Task", "First", "Latest", "Latest error")
    if_empty = None if page.next else "No dead job fits the search."
    print_list(groups, as_json, headings, _group_row, if_empty)
    report_cut(page, "job")


@command.command()
@click.argument("queue")
@click.option("--limit", default=20, show_default=True, help="Maximum partitions listed.")
@json_option
@with_store
def partitions(store: Store, queue: str, limit: int, as_json: bool) -> None:
    """List the partitions that have the most unfinished jobs, and the first job of each."""
    require_queue(store, queue)
    found = _largest(records.partition_stats(store, queue, _one_more(limit)), limit)
    jobs = records.first_jobs(store, queue, [each.name for each in found])
    if as_json:
        first = {name: _first_job_fields(job) for name, job in jobs.items()}
        print_json([dataclasses.asdict(it) | {"first_job": first.get(it.name)} for it in found])
        return
    print_list(
        found,
        False,
        ("Partition", "Ready", "Delayed", "Running", "First job", "Next attempt", "Last error"),
        lambda it: (
            *(it.name, f"{it.ready:,}", f"{it.delayed:,}", f"{it.running:,}"),
            *_first_job_cells(jobs.get(it.name)),
        ),
        f"No partition of {queue!r} has unfinished jobs.",
    )


def _first_job_fields(job: JobRecord) -> dict[str, object]:
    kind = error_type(job.error)
    return {"id": job.id, "state": job.state, "run_at": job.run_at, "error_type": kind}


def _first_job_cells(job: JobRecord | None) -> tuple[str, ...]:
    return () if job is None else (job.id, _next_attempt(job), error_type(job.error) or "")


def _next_attempt(job: JobRecord) -> str:
    return utc_text(job.run_at) if job.state == JobState.DELAYED else "-"


def _job_row(job: JobRecord) -> tuple[str, ...]:
    times = utc_text(job.enqueued_at), "-" if job.finished_at is None else utc_text(job.finished_at)
    return job.id, job.queue, job.task, job.state, *times, _short(job.error)


def _group_row(group: ErrorGroup) -> tuple[str, ...]:
    times = utc_text(group.first_at), utc_text(group.last_at)
    return f"{group.count:,}", group.queue, group.task, *times, _short(group.example_error)


def _show_job(job: JobRecord, as_json: bool) -> None:
    fields = {**dataclasses.asdict(job), "revision": job.revision}
    if as_json:
        print_json(fields)
        return
    trace = fields.pop("traceback")
    for name, value in fields.items():
        if value is not None:
            if name in ("args", "kwargs", "result", "progress"):
                value = json.dumps(value, ensure_ascii=False)
            elif name.endswith(("_at", "_for")):
                value = utc_text(value)
            click.echo(f"{name:<13} {printable(str(value))}")
    if trace:
        click.echo("\n" + "\n".join(map(printable, trace.rstrip().split("\n"))))


def _one_more(limit: int) -> int:
    """Check `limit`, and return one more. The extra row shows whether there are more."""
    return int(Integer(1, 10_000).check("limit", limit)) + 1


def _largest(found: list[T], limit: int) -> list[T]:
    """Return the first `limit` of `found`, and tell the user if there are more."""
    if len(found) > limit:
        click.echo(f"These are the largest {limit:,}. For more, raise --limit.", err=True)
    return found[:limit]


def _short(error: str | None) -> str:
    return shortened(error or "", 100)


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next(
        ((u, s) for u, s in (("d", 86_400), ("h", 3600), ("m", 60)) if seconds >= s), ("s", 1)
    )
    return f"{seconds / size:.1f}{unit}"
