"""`seawall workers`: lists the processes that run jobs and workflows, and what each is running.

Each worker writes a heartbeat to the store. A worker is *lost* when its heartbeats have stopped,
and *stalled* when it is alive but no job can start or end.
"""

import dataclasses

import click

from seawall.cli.output import json_option, not_found, print_json, print_rows
from seawall.cli.store_options import with_store
from seawall.core.wording import printable, rough_duration
from seawall.stores import Store
from seawall.work.worker_records import RunningWork, WorkerRecord, WorkerState, list_workers


@click.command("workers")
@click.argument("worker", required=False)
@json_option
@with_store
def command(store: Store, worker: str | None, as_json: bool) -> None:
    """List the workers of a store, or show the tasks of WORKER and what it is running.

    WORKER is an id or a host. A worker that was killed or is frozen is listed as lost for an hour.
    """
    found = list_workers(store)
    if worker is not None:
        found = _select(found, worker)
    if as_json:
        print_json([dataclasses.asdict(each) for each in found])
    elif not found:
        click.echo(f"There is no worker on {store.description}, namespace {store.namespace!r}.")
    elif worker is None:
        headings = ("Worker", "Status", "Release", "seawall", "Up for", "Running", "Takes")
        print_rows(headings, map(_row, found))
    else:
        for index, each in enumerate(found):
            click.echo("\n" * bool(index), nl=False)
            _show(each)


def _select(known: list[WorkerRecord], wanted: str) -> list[WorkerRecord]:
    if found := [each for each in known if wanted in (each.id, each.host)]:
        return found
    names = {name for each in known for name in (each.id, each.host)}
    raise not_found(f"no worker has the id or host {wanted!r}", wanted, names)


def _row(worker: WorkerRecord) -> tuple[object, ...]:
    return (
        worker.id,
        _status(worker),
        worker.release or "-",
        worker.seawall_version,
        rough_duration(_uptime(worker)),
        f"{len(worker.running):,} of {worker.concurrency:,}",
        ", ".join([*worker.queues, *_versions(worker)]),
    )


def _show(worker: WorkerRecord) -> None:
    lines = [
        f"Worker {worker.id}: {_status(worker)}, up for {rough_duration(_uptime(worker))}",
        f"Release {worker.release or 'not named'}, seawall {worker.seawall_version}",
        *(f"Queue {name}: {', '.join(tasks)}" for name, tasks in worker.queues.items()),
        *(f"Workflow {version}" for version in _versions(worker)),
        f"Running {len(worker.running):,} of {worker.concurrency:,}",
    ]
    for line in lines:
        click.echo(printable(line))
    if worker.running:
        now = worker.seen_at + worker.silent_for
        rows = (_running_row(each, now) for each in worker.running)
        print_rows(("Job", "Of", "Task", "Attempt", "For"), rows)


def _running_row(work: RunningWork, now: float) -> tuple[object, ...]:
    source = work.queue or f"workflow {work.workflow}"
    age = "-" if work.since is None else rough_duration(now - work.since)
    return work.id, source, work.task or "-", work.attempt or "-", age


def _status(worker: WorkerRecord) -> str:
    if worker.status is WorkerState.LOST:
        return f"lost, last seen {rough_duration(worker.silent_for)} ago"
    return f"{worker.status}, stalled" if worker.stalled else worker.status


def _uptime(worker: WorkerRecord) -> float:
    since_seen = 0 if worker.status is WorkerState.LOST else worker.silent_for
    return worker.seen_at + since_seen - worker.started_at


def _versions(worker: WorkerRecord) -> list[str]:
    return [f"{name} v{each}" for name, versions in worker.workflows.items() for each in versions]
