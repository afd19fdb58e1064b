"""Lists the schedules in a store, for `seawall schedules`, the HTTP API and the metrics.

These functions need none of the application's code. They block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore, require_durable
from seawall.work.schedules import timing
from seawall.work.schedules.timing import NEVER, to_datetime
from seawall.work.storage import schedules
from seawall.work.storage.schedules import ScheduleRow, StoredSchedules
from seawall.work.storage.schema import JOBS, is_used


@dataclass(frozen=True, slots=True)
class ScheduleRecord:
    """A schedule as its store has it. Times are in UTC."""

    name: str
    #: The queue's name, or `workflow:` and the workflow's name.
    queue: str
    task: str | None
    #: Such as `every 5m` or `0 2 * * * (Europe/Berlin)`.
    timing: str
    paused: bool
    #: Whether a running worker has this schedule.
    has_worker: bool
    #: The last tick that made a job.
    last_tick: datetime | None
    last_job: str | None
    next_tick: datetime | None
    #: For how many seconds `next_tick` has been due.
    overdue: float
    #: The ticks that were skipped because `last_job` was unfinished.
    skipped: int
    #: Changes with each action and each new definition, but not with ticks. For `if_revision`.
    revision: str = ""


def list_schedules(store: Store) -> list[ScheduleRecord]:
    """Return the schedules of `store`, by queue and name."""
    durable = require_durable(store, "a schedule")
    if not is_used(durable, JOBS, TIMEOUT):
        return []
    return list(_records(schedules.read_all().run(durable, TIMEOUT)))


def find(store: SqlStore, id: str) -> ScheduleRecord | None:
    """Return the schedule with this id, if the store has it."""
    if not is_used(store, JOBS, TIMEOUT):
        return None
    return next(_records(schedules.read_one(id).run(store, TIMEOUT)), None)


def _records(stored: StoredSchedules) -> Iterator[ScheduleRecord]:
    for row in sorted(stored.rows):
        if row.removed_at is not None:
            continue
        next_at = NEVER if row.paused else row.next_at
        yield ScheduleRecord(
            row.name,
            row.queue,
            row.task or None,
            timing.describe_stored(row.timing),
            bool(row.paused),
            row.declared_until > stored.now,
            None if row.last_at is None else to_datetime(row.last_at),
            row.last_job,
            None if next_at == NEVER else to_datetime(next_at),
            max(stored.now - next_at, 0) / SECOND,
            row.skipped,
            revision_of(row),
        )


def revision_of(row: ScheduleRow) -> str:
    """Return the `revision` of a `ScheduleRecord`."""
    return f"{row.actions}-{row.digest[:8]}"
