"""The subcommands of `seawall queues` that change jobs and queues, such as `retry` and `pause`.

`commands/queues.py` adds `COMMANDS` to its group. `retry`, `cancel` and `delete` take either job
ids or a *filter*: search options such as `--task`. With a filter, they show the jobs and ask first.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import click

from seawall.cli.action_options import revision_option, with_author
from seawall.cli.output import MAX_PREVIEWED, confirm_action, not_found
from seawall.cli.search_options import job_filter
from seawall.cli.store_options import with_store
from seawall.core.audit import bulk_action
from seawall.core.wording import counted
from seawall.stores import Store
from seawall.work.jobs import actions, records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import JobState
from seawall.work.jobs.search import JobConditions, select_jobs


def _or_filter(on_named_jobs: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command on named jobs, so that it also accepts a filter in their place.

    The function's name must be the action: `retry`, `cancel` or `delete`.
    """

    @click.option("--queue", "in_queue", metavar="NAME", help="Only this queue's jobs.")
    @job_filter
    @click.option("-y", "--yes", is_flag=True, help="With a filter, do not ask for confirmation.")
    @with_author
    @revision_option
    @with_store
    @functools.wraps(on_named_jobs)
    def act(store: Store, in_queue: str | None, yes: bool, **options: Any) -> None:
        conditions = {name: options.pop(name) for name in JobConditions.__annotations__}
        given = {name: it for name, it in conditions.items() if it is not None}
        if in_queue is None and not given:
            on_named_jobs(store, **options)
            return
        who = {name: options.pop(name) for name in ("by", "reason")}
        # `retry` also takes the queue as an argument.
        queue = options.pop("queue", None) if in_queue is None else in_queue
        if any(value not in (None, False, ()) for value in options.values()):
            raise click.UsageError("a filter cannot be combined with JOB, --all or --if-revision")
        if queue is not None:
            require_queue(store, queue)
            given["queue"] = queue
        _act_on_filter(store, on_named_jobs.__name__, given, ask=not yes, **who)

    return act


def _act_on_filter(
    store: Store, action: str, conditions: dict[str, Any], *, ask: bool, **who: Any
) -> None:
    """Apply `action` to the jobs that fit. A job that changes after the prompt is skipped."""
    chosen = select_jobs(store, action, **conditions)
    if not chosen:
        click.echo(f"The filter has no job to {action}.")
        return
    if chosen.next is not None:
        click.echo(
            f"Only the first {_jobs(len(chosen))} are chosen. Repeat this for more.", err=True
        )
    if ask:
        first = (records.find_job(store, each.id) for each in chosen.items[:MAX_PREVIEWED])
        previews = (f"{it.id} of {it.queue}: {it.task}, {it.state}" for it in first if it)
        confirm_action(action, "job", len(chosen), previews)
    with bulk_action({"filter": json.dumps(conditions, default=str, ensure_ascii=False)}):
        changed = len(actions.apply_to_jobs(store, action, chosen, **who))
    click.echo(f"{actions.DONE[action].capitalize()} {_jobs(changed)}.")
    if skipped := len(chosen) - changed:
        raise click.ClickException(f"skipped {_jobs(skipped)} that had changed")


@click.command()
@click.argument("queue", required=False)
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Retry every dead job of the queue.")
@_or_filter
def retry(
    store: Store,
    queue: str | None,
    jobs: Sequence[str],
    every: bool,
    if_revision: str | None,
    **who: Any,
) -> None:
    """Retry dead jobs with a new set of attempts: by id, all of a queue, or by a filter.

    A delayed job runs now, if you give its id or a filter with --state delayed.
    """
    if queue is None or every == bool(jobs):
        raise click.UsageError("give QUEUE with either the ids of jobs or --all, or give a filter")
    if if_revision is not None and len(jobs) != 1:
        raise click.UsageError("--if-revision needs the id of one job")
    require_queue(store, queue)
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
        raise click.ClickException(f"not a dead or delayed job of {queue!r}: {', '.join(missed)}")


@click.command()
@click.argument("job", required=False)
@_or_filter
def cancel(store: Store, job: str | None, **who: Any) -> None:
    """Cancel a waiting job, or ask a running one to stop. With a filter, do so for all that fit."""
    record = _require_job(store, job)
    state = actions.apply_to_job(store, "cancel", record.queue, record.id, **who)
    if state is JobState.CANCELLED:
        click.echo("The job is cancelled.")
    elif state is JobState.RUNNING:
        click.echo("The job has been asked to stop, and will not be retried.")
    elif (state := _require_job(store, job).state) in (JobState.RUNNING, JobState.CANCELLED):
        click.echo("Nothing changed: the job was already cancelled.")
    else:
        raise click.ClickException(f"the job has already finished, as {state}")


@click.command()
@click.argument("job", required=False)
@_or_filter
def delete(store: Store, job: str | None, **who: Any) -> None:
    """Delete a job permanently, with its arguments and its result, or all that fit a filter."""
    record = _require_job(store, job)
    if not actions.apply_to_job(store, "delete", record.queue, record.id, **who):
        raise click.ClickException(f"there is no job {job!r}")
    click.echo("The job is deleted.")


@click.command()
@click.argument("queue")
@with_author
@revision_option
@with_store
def pause(store: Store, queue: str, **who: Any) -> None:
    """Stop starting jobs. Running ones finish, and new ones are still accepted."""
    require_queue(store, queue)
    if actions.set_paused(store, queue, True, **who):
        click.echo(f"{queue!r} is paused.")
    else:
        click.echo(f"Nothing changed: {queue!r} was already paused.")


@click.command()
@click.argument("queue")
@with_author
@revision_option
@with_store
def resume(store: Store, queue: str, **who: Any) -> None:
    """Resume a paused queue."""
    require_queue(store, queue)
    if actions.set_paused(store, queue, False, **who):
        click.echo(f"{queue!r} is running.")
    else:
        click.echo(f"Nothing changed: {queue!r} was not paused.")


@click.command()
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
    require_queue(store, queue)
    if not yes:
        click.confirm(f"Delete every {' and '.join(states)} job of {queue!r}?", abort=True)
    with bulk_action({"filter": f"state={','.join(states)}"}):
        count = sum(actions.purge(store, queue, state, **who) for state in states)
    click.echo(f"Deleted {_jobs(count)}.")


def require_queue(store: Store, name: str, what: str = "queue") -> None:
    """End the command with an error if the store has no queue of this name."""
    names = records.queue_names(store)
    if name not in names:
        raise not_found(f"there is no {what} {name!r}", name, names, f" in {store.description}")


def _require_job(store: Store, job: str | None) -> JobRecord:
    if job is None:
        raise click.UsageError("give either JOB, or a filter such as --queue or --error")
    if (record := records.find_job(store, job)) is None:
        raise click.ClickException(f"there is no job {job!r}")
    return record


_jobs = functools.partial(counted, noun="job")

COMMANDS = [retry, cancel, delete, pause, resume, purge]
