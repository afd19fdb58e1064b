"""`seawall schedules`: lists schedules, and pauses, resumes, fires or removes one.

The commands need none of the application's code.
"""

import dataclasses
from datetime import datetime
from typing import Any

import click

from seawall.cli.action_options import revision_option, with_author
from seawall.cli.groups import ListsByDefault
from seawall.cli.output import json_option, not_found, print_json, print_rows
from seawall.cli.store_options import with_store
from seawall.core.durations import SECOND, describe
from seawall.stores.sql import SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.schedules import records
from seawall.work.schedules.actions import DONE, WHY_UNCHANGED, apply_to_schedule
from seawall.work.schedules.records import ScheduleRecord

# A worker fires a tick within milliseconds, so one that is due for less than this is not late.
_OVERDUE_SECONDS = 5


@click.group("schedules", cls=ListsByDefault)
def command() -> None:
    """See and manage the schedules in a store. Without a command, lists them."""


@command.command("list")
@json_option
@with_store
def list_schedules(store: SqlStore, as_json: bool) -> None:
    """Show each schedule with its last and next ticks, in UTC."""
    found = records.list_schedules(store)
    if as_json:
        print_json([dataclasses.asdict(each, dict_factory=_json_object) for each in found])
    elif not found:
        click.echo(f"There is no schedule in {store.description}, namespace {store.namespace!r}.")
        click.echo("A schedule is stored when the first worker that has it starts.")
    else:
        print_rows(
            ("Schedule", "Queue", "When", "Last tick", "Next tick", "Status"),
            (
                (s.name, s.queue, s.timing, _when(s.last_tick), _when(s.next_tick), _status(s))
                for s in found
            ),
        )


def _add_action(action: str, help: str) -> None:
    """Add the subcommand that does `action` to the schedule `NAME`."""

    @command.command(action, help=help)
    @click.argument("name")
    @click.option("--queue", metavar="NAME", help="The queue or workflow, if NAME is not unique.")
    @with_author
    @revision_option
    @with_store
    def act(store: SqlStore, name: str, queue: str | None, **who: Any) -> None:
        schedule = _find(store, name, queue)
        if not apply_to_schedule(store, action, schedule.queue, name, **who):
            click.echo(f"Nothing changed: {name!r} {WHY_UNCHANGED[action]}.")
        elif action == "fire":
            when = "within seconds" if schedule.has_worker else "when a worker that has it starts"
            click.echo(f"{name!r} fires {when}.")
        else:
            click.echo(f"{name!r} is {'running' if action == 'resume' else DONE[action]}.")


_add_action("pause", "Pause a schedule, even across deploys. Its running job continues.")
_add_action("resume", "Resume a paused schedule. Times missed during the pause make no jobs.")
_add_action("fire", "Make one extra job or run now, even if the schedule is paused.")
_add_action("forget", "Remove a schedule whose task or workflow has been deleted from the code.")


def _find(store: SqlStore, name: str, queue: str | None) -> ScheduleRecord:
    """Return the one schedule called `name`, or end the command with an error."""
    known = records.list_schedules(store)
    if queue is not None:
        known = [s for s in known if s.queue == queue] or [
            s for s in known if s.queue == WORKFLOW_PREFIX + queue
        ]
    found = [each for each in known if each.name == name]
    if len(found) > 1:
        queues = " or ".join(repr(each.queue) for each in found)
        raise click.ClickException(f"several schedules are named {name!r}; add --queue {queues}")
    if not found:
        place = f" in {store.description if queue is None else repr(queue)}"
        raise not_found(f"there is no schedule {name!r}", name, [it.name for it in known], place)
    return found[0]


def _status(schedule: ScheduleRecord) -> str:
    notes = ["paused"] * schedule.paused
    if schedule.overdue >= _OVERDUE_SECONDS:
        notes.append(f"overdue by {describe(int(schedule.overdue) * SECOND)}")
    if schedule.skipped:
        notes.append(f"skipped {schedule.skipped:,} since {schedule.last_job}")
    if not schedule.has_worker:
        notes.append("no worker")
    return ", ".join(notes) or "ok"


def _when(moment: datetime | None) -> str:
    return "-" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}Z"


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: it.isoformat() if isinstance(it, datetime) else it for name, it in fields}
