"""`seawall queues`."""

import dataclasses
import difflib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from seawall.cli.action_options import revision_option, with_author
from seawall.cli.groups import ListsByDefault
from seawall.cli.output import json_option, print_json, print_rows
from seawall.cli.search_options import job_filter, paging_options, report_cut
from seawall.cli.store_options import with_store
from seawall.config.problems import printable
from seawall.core.audit import bulk_action
from seawall.core.settings import Integer
from seawall.stores import Store
from seawall.work.jobs import actions, records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.jobs.search import search_jobs
from seawall.work.jobs.summaries import group_dead_jobs
from seawall.work.paging import MAX_LIMIT

T = TypeVar("T")


@click.group("queues", cls=ListsByDefault)
def command() -> None:
    """See and manage the queues in a store. Without a command, lists them."""


@command.command("list")
@json_option
@with_store
def list_queues(store: Store, as_json: bool) -> None:
    """Show queues' and workflows' backlogs. Rates are per second, over the last minute."""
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
    _require_queue(store, name, "queue or job")
    found = {state: records.list_jobs(store, name, state, _one_more(limit)) for state in states}
    jobs = [job for each in found.values() for job in each[:limit]]
    if as_json:
        print_json([dataclasses.asdict(job) for job in jobs])
    elif not jobs:
        click.echo(f"No job of {name!r} is {' or '.join(states)}.")
    else:
        print_rows(
            ("Job", "Task", "State", "Attempts", "Enqueued", "Last error"),
            (
                (j.id, j.task, j.state, j.attempts, _when(j.enqueued_at), _short(j.error))
                for j in jobs
            ),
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
        _require_queue(store, options["queue"])
    if as_json:
        print_json([dataclasses.asdict(job) for job in page])
    elif page:
        print_rows(
            ("Job", "Queue", "Task", "State", "Enqueued", "Finished", "Last error"),
            (
                (
                    *(job.id, job.queue, job.task, job.state, _when(job.enqueued_at)),
                    "-" if job.finished_at is None else _when(job.finished_at),
                    _short(job.error),
                )
                for job in page
            ),
        )
    elif page.next is None:
        click.echo("No job fits the search.")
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
        _require_queue(store, options["queue"])
    if as_json:
        print_json([dataclasses.asdict(each) for each in groups])
    elif groups:
        print_rows(
            ("Jobs", "Queue", "Task", "First", "Latest", "Latest error"),
            (
                (
                    *(f"{each.count:,}", each.queue, each.task),
                    *(_when(each.first_at), _when(each.last_at), _short(each.example_error)),
                )
                for each in groups
            ),
        )
    elif page.next is None:
        click.echo("No dead job fits the search.")
    report_cut(page, "job")


@command.command()
@click.argument("queue")
@click.option("--limit", default=20, show_default=True, help="Maximum partitions listed.")
@json_option
@with_store
def partitions(store: Store, queue: str, limit: int, as_json: bool) -> None:
    """List the partitions that have the most unfinished jobs."""
    _require_queue(store, queue)
    found = _largest(records.partition_stats(store, queue, _one_more(limit)), limit)
    if as_json:
        print_json([dataclasses.asdict(each) for each in found])
    elif not found:
        click.echo(f"No partition of {queue!r} has unfinished jobs.")
    else:
        print_rows(
            ("Partition", "Ready", "Delayed", "Running"),
            ((p.name, f"{p.ready:,}", f"{p.delayed:,}", f"{p.running:,}") for p in found),
        )


@command.command()
@click.argument("queue")
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Retry every dead job of the queue.")
@with_author
@revision_option
@with_store
def retry(
    store: Store, queue: str, jobs: Sequence[str], every: bool, if_revision: str | None, **who: Any
) -> None:
    """Retry dead jobs, with a new set of attempts."""
    if every == bool(jobs):
        raise click.UsageError("give either the ids of jobs, or --all")
    if if_revision is not None and len(jobs) != 1:
        raise click.UsageError("--if-revision needs the id of one job")
    _require_queue(store, queue)
    if every:
        click.echo(f"Retrying {_jobs(actions.retry_dead(store, queue, **who))}.")
        return
    states = {
        job: actions.apply_to_job(store, "retry", queue, job, if_revision=if_revision, **who)
        for job in dict.fromkeys(jobs)
    }
    missed = [repr(job) for job, state in states.items() if state is None]
    click.echo(f"Retrying {_jobs(len(states) - len(missed))}.")
    if missed:
        raise click.ClickException(f"not a dead job of {queue!r}: {', '.join(missed)}")


@command.command()
@click.argument("job")
@with_author
@revision_option
@with_store
def cancel(store: Store, job: str, **who: Any) -> None:
    """Cancel a waiting job, or ask a running one to stop."""
    state = actions.apply_to_job(store, "cancel", _require_job(store, job).queue, job, **who)
    if state is JobState.CANCELLED:
        click.echo("The job is cancelled.")
    elif state is JobState.RUNNING:
        click.echo("The job has been asked to stop, and will not be retried.")
    elif (state := _require_job(store, job).state) in (JobState.RUNNING, JobState.CANCELLED):
        click.echo("Nothing changed: the job was already cancelled.")
    else:
        raise click.ClickException(f"the job has already finished, as {state}")


@command.command()
@click.argument("job")
@with_author
@revision_option
@with_store
def delete(store: Store, job: str, **who: Any) -> None:
    """Delete one job permanently, with its arguments and its result."""
    if not actions.apply_to_job(store, "delete", _require_job(store, job).queue, job, **who):
        raise click.ClickException(f"there is no job {job!r}")
    click.echo("The job is deleted.")


@command.command()
@click.argument("queue")
@with_author
@revision_option
@with_store
def pause(store: Store, queue: str, **who: Any) -> None:
    """Stop starting jobs. Running ones finish, and new ones are still accepted."""
    _require_queue(store, queue)
    if actions.set_paused(store, queue, True, **who):
        click.echo(f"{queue!r} is paused.")
    else:
        click.echo(f"Nothing changed: {queue!r} was already paused.")


@command.command()
@click.argument("queue")
@with_author
@revision_option
@with_store
def resume(store: Store, queue: str, **who: Any) -> None:
    """Resume a paused queue."""
    _require_queue(store, queue)
    if actions.set_paused(store, queue, False, **who):
        click.echo(f"{queue!r} is running.")
    else:
        click.echo(f"Nothing changed: {queue!r} was not paused.")


@command.command()
@click.argument("queue")
@click.option(
    "--state",
    "states",
    type=click.Choice([state.value for state in JobState if state is not JobState.RUNNING]),
    multiple=True,
    required=True,
    help="Which jobs to delete. Can be repeated.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@with_author
@with_store
def purge(store: Store, queue: str, states: Sequence[str], yes: bool, **who: Any) -> None:
    """Delete jobs permanently."""
    _require_queue(store, queue)
    if not yes:
        click.confirm(f"Delete every {' and '.join(states)} job of {queue!r}?", abort=True)
    with bulk_action({"filter": f"state={','.join(states)}"}):
        count = sum(actions.purge(store, queue, state, **who) for state in states)
    click.echo(f"Deleted {_jobs(count)}.")


def _require_queue(store: Store, name: str, what: str = "queue") -> None:
    names = records.queue_names(store)
    if name not in names:
        near = difflib.get_close_matches(name, names, n=1)
        hint = f". Did you mean {near[0]!r}?" if near else f" in {store.description}"
        raise click.ClickException(f"there is no {what} {name!r}{hint}")


def _require_job(store: Store, job: str) -> JobRecord:
    if (record := records.find_job(store, job)) is None:
        raise click.ClickException(f"there is no job {job!r}")
    return record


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
                value = _when(value)
            click.echo(f"{name:<13} {printable(str(value))}")
    if trace:
        click.echo("\n" + "\n".join(map(printable, trace.rstrip().split("\n"))))


def _one_more(limit: int) -> int:
    """Return how many rows to read to learn whether a list of `limit` is cut."""
    return int(Integer(1, 10_000).check("limit", limit)) + 1


def _largest(found: list[T], limit: int) -> list[T]:
    if len(found) > limit:
        click.echo(f"These are the largest {limit:,}. For more, raise --limit.", err=True)
    return found[:limit]


def _short(error: str | None) -> str:
    error = error or ""
    return error if len(error) <= 100 else error[:99] + "…"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next(
        ((u, s) for u, s in (("d", 86_400), ("h", 3600), ("m", 60)) if seconds >= s), ("s", 1)
    )
    return f"{seconds / size:.1f}{unit}"


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}Z"


def _jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"
