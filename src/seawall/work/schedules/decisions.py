"""Decides how a worker changes a schedule's row, and which ticks make jobs. It does no I/O.

The worker's `Ticker` calls `declare` and then `advance` for each row, and stores the result. A
*definition* is what the code says about a schedule, and its hash is the `digest`. A worker
*declares* a schedule by storing its definition for a limited time, like a lease. Times are in
nanoseconds.

During a rolling deploy, workers have different definitions of one schedule. The row holds one of
them, and only workers with that definition fire it. The definition of the worker that started last
wins, except that a workflow's higher version always does. When no worker has the stored definition
any more, another one takes over. All definitions share `next_at`, so no tick fires twice.
"""

from typing import NamedTuple

from seawall.core.durations import DAY, SECOND
from seawall.work.schedules.schedule import Schedule, Tick
from seawall.work.schedules.settings import Missed
from seawall.work.storage.schedules import ScheduleRow

#: How long a worker's declaration lasts. It is renewed when half of that is left.
DECLARED_FOR = 30 * SECOND
#: The most missed ticks that `missed="all"` runs. Older ones are dropped.
MAX_MISSED = 1000
#: A tick is missed once it is this late, or halfway to the next tick.
MAX_LATENESS = 60 * SECOND


class Decision(NamedTuple):
    """The row to store, and the ticks that make jobs in the same transaction."""

    row: ScheduleRow
    ticks: tuple[Tick, ...] = ()
    #: Whether a tick or a request waits for the last job to finish.
    is_waiting: bool = False
    #: The earliest tick that is dropped because it was missed.
    missed_from: int | None = None
    is_skipped: bool = False


def declare(
    schedule: Schedule, row: ScheduleRow, now: int, started_at: int, is_new: bool, is_vacant: bool
) -> ScheduleRow | None:
    """Return `row` with this worker's definition, or `None` if another definition keeps it.

    The worker started at `started_at`, and `is_new` is true until it has first stored the row.
    `is_vacant` says that no worker has the stored definition.
    """
    if row.declared_until > now + DAY:
        # The store's clock was far ahead, and has been corrected. Its ticks would stop until then.
        row = schedule.new_row(now)._replace(revision=row.revision, paused=row.paused)
    timing, since = schedule.timing, max(started_at, row.declared_since)
    if row.removed_at is not None and is_new:
        row = row._replace(next_at=timing.after(max(now, row.last_at or 0)), skipped=0)
    if row.digest != schedule.digest:
        mine, stored = (schedule.version, started_at), (row.version, row.declared_since)
        is_newer = mine >= stored if is_new else mine > stored
        if not (is_newer or is_vacant):
            return None
        since = started_at
        if row.timing != timing.stored:
            start = min(now, row.next_at - 1)
            if not is_new and not is_newer:
                # This worker stood by for one that has gone, and ticks may have passed since.
                start = min(start, max(row.declared_until - DECLARED_FOR, row.declared_since))
            row = row._replace(next_at=timing.after(max(start, row.last_at or 0)))
        row = row._replace(
            task=schedule.task,
            digest=schedule.digest,
            timing=timing.stored,
            version=schedule.version,
            declared_until=0,
        )
    if is_new or row.declared_until <= now + DECLARED_FOR // 2:
        row = row._replace(declared_until=now + DECLARED_FOR)
    return row._replace(declared_since=since, removed_at=None)


def advance(schedule: Schedule, row: ScheduleRow, now: int, unfinished: int | None) -> Decision:
    """Decide about the ticks that are due, and then about an operator's request.

    `unfinished` is when the last job was made, if that job has not finished.
    """
    if schedule.settings.overlap:
        unfinished = None
    decision = Decision(row)
    if not row.paused and row.next_at <= now:
        decision = _advance_due(schedule, row, now, unfinished)
    if row.requested_at is None:
        return decision
    if decision.ticks or unfinished is not None:
        return decision._replace(is_waiting=True)
    tick = _tick(schedule, row.requested_at, now)
    row = decision.row._replace(requested_at=None, last_job=tick.job, skipped=0)
    return decision._replace(row=row, ticks=(tick,))


def _advance_due(
    schedule: Schedule, row: ScheduleRow, now: int, unfinished: int | None
) -> Decision:
    """Decide about the ticks up to `now`: make their jobs, wait for the last job, or skip them."""
    timing, missed = schedule.timing, schedule.settings.missed
    upcoming = timing.after(now)
    due = [row.next_at]
    if timing.after(row.next_at) <= now:
        due = timing.latest(MAX_MISSED if missed is Missed.ALL else 1, row.next_at, now)
    missed_from = row.next_at if due[0] > row.next_at else None
    is_on_time = now - due[-1] <= min(MAX_LATENESS, (upcoming - due[-1]) // 2)
    if missed is Missed.SKIP and not is_on_time:
        return Decision(row._replace(next_at=upcoming), missed_from=row.next_at)
    if unfinished is not None:
        # Missed ticks run one after another. Otherwise the first one's job would make all the
        # others skip.
        if missed is Missed.ALL and (len(due) > 1 or not is_on_time or unfinished >= due[0]):
            return Decision(row._replace(next_at=due[0]), (), True, missed_from)
        return Decision(row._replace(next_at=upcoming, skipped=row.skipped + 1), is_skipped=True)
    count = schedule.batch_size if schedule.settings.overlap else 1
    ticks = tuple(_tick(schedule, time, now) for time in due[:count])
    last = ticks[-1]
    row = row._replace(
        next_at=timing.after(last.time), last_at=last.time, last_job=last.job, skipped=0
    )
    return Decision(row, ticks, row.next_at <= now, missed_from)


def _tick(schedule: Schedule, time: int, now: int) -> Tick:
    return Tick(schedule, time, schedule.new_job_id(time), schedule.timing.after(now))
