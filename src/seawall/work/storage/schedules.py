"""The SQL that reads and changes the table `schedules`, which has one row for each schedule.

A worker's `Ticker` and the commands of operators use it. A worker *declares* a schedule by storing
its definition for a limited time, like a lease.

Every change names the `revision` of the row that it was computed from, and is ignored if the row
has changed since. A tick's job is added in the transaction that moves `next_at` past that tick. So
a tick makes one job, however many workers try, and even if the reply to the commit is lost.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seawall.core.audit import NewEntry
from seawall.stores import audit_sql
from seawall.stores.sql import Rows
from seawall.work.storage.operations import Operation, last_rows


class ScheduleRow(NamedTuple):
    """A schedule in the store. Times are nanoseconds on the store's clock."""

    id: str
    queue: str
    name: str
    #: Empty for a workflow.
    task: str
    #: A hash of all that the code says about the schedule. Only workers with this hash fire it.
    digest: str
    #: When the ticks are, in the stored form of `schedules/timing.py`.
    timing: str
    #: The workflow's version, and the start of the newest worker that has this definition.
    version: int
    declared_since: int
    #: Workers that have this definition keep moving this time ahead.
    declared_until: int
    #: The first tick that has been neither fired nor skipped.
    next_at: int
    revision: int
    last_at: int | None = None
    last_job: str | None = None
    #: The ticks that were skipped since the last job, because that job was unfinished.
    skipped: int = 0
    paused: int = 0
    #: When an operator asked for an extra job, which has not been made yet.
    requested_at: int | None = None
    #: When a worker found that the code no longer has the schedule.
    removed_at: int | None = None
    #: How many times an operator has changed the row.
    actions: int = 0


class StoredSchedules(NamedTuple):
    """Rows as they were at the time `now`."""

    now: int
    rows: list[ScheduleRow]
    #: By the schedule's id: when its last job was made, if that job is unfinished.
    unfinished: dict[str, int]
    #: The earliest tick that is still to come, also of the rows that were not read.
    next_at: int | None


_TEXTS = ("id", "queue", "name", "task", "digest", "timing", "last_job")
_COLUMNS = ", ".join(ScheduleRow._fields)
_NEW = ", ".join(f"new_{each}" for each in ScheduleRow._fields)
_TYPED = (f"new_{each} {'TEXT' if each in _TEXTS else 'BIGINT'}" for each in ScheduleRow._fields)
_GIVEN = f"{{each rows({', '.join(_TYPED)})}} AS given"

# The time is read first, so that the rows include everything that is due at that time.
_NOW = "SELECT {now}"
_SELECT = f"""SELECT {_COLUMNS},
    (SELECT enqueued_at FROM {{jobs}} AS j WHERE j.id = s.last_job AND j.finished_at IS NULL)
    FROM {{schedules}} AS s"""
_IN_QUEUES = "queue IN (SELECT wanted FROM {each queues(wanted TEXT)} AS q)"
_NEXT = f"""SELECT min(next_at) FROM {{schedules}}
    WHERE {_IN_QUEUES} AND paused = 0 AND next_at > {{now}}"""
_PENDING = f"""{_SELECT} WHERE {_IN_QUEUES} AND (declared_until <= {{now}} + :margin
    OR requested_at IS NOT NULL OR paused = 0 AND next_at <= {{now}})"""
_ALL = f"{_SELECT} WHERE removed_at IS NULL"
_ONE = f"{_SELECT} WHERE id = :id"

# Rows are locked in a fixed order, so that two workers that start together cannot deadlock.
_INSERT = f"""INSERT INTO {{schedules}} ({_COLUMNS}) SELECT {_NEW} FROM {_GIVEN}
    WHERE 1 = 1 ORDER BY new_id ON CONFLICT DO NOTHING"""
_CHANGED = (f"{each} = new_{each}" for each in ScheduleRow._fields[3:] if each != "revision")
# A locked row is being changed by somebody else, so this change would be ignored anyway.
_UPDATE = f"""WITH free AS MATERIALIZED (
        SELECT id FROM {{schedules}} WHERE id IN (SELECT new_id FROM {_GIVEN}) {{skip_locked}})
    UPDATE {{schedules}} SET {", ".join(_CHANGED)}, revision = revision + 1 FROM {_GIVEN}
    WHERE id = new_id AND id || '' IN (SELECT id FROM free) AND revision = new_revision
    RETURNING id"""
_LOCK_IF_CURRENT = """SELECT queue AS name, name AS id FROM {schedules}
    WHERE id = :id AND revision = :revision {for_update}"""
_RELEASE = """WITH free AS MATERIALIZED (
        SELECT id FROM {schedules} WHERE (id, digest) IN (
            SELECT id, digest FROM {each mine(id TEXT, digest TEXT)} AS m) {skip_locked})
    UPDATE {schedules} SET declared_until = {now}, revision = revision + 1 WHERE id {in free}"""
_DELETE = """WITH free AS MATERIALIZED (
        SELECT id FROM {schedules} WHERE (id, revision) IN (
            SELECT id, revision FROM {each rows(id TEXT, revision BIGINT)} AS old) {skip_locked})
    DELETE FROM {schedules} WHERE id {in free}"""
_MARK_JOBS = """UPDATE {jobs} SET scheduled_for = t.tick, retry_until = t.next_tick
    FROM {each ticks(job TEXT, tick BIGINT, next_tick BIGINT)} AS t
    WHERE id = t.job AND id {among ticks}"""


def id_of(queue: str, name: str) -> str:
    """Return a schedule's id. It is unique, because names are printable."""
    return f"{queue}\t{name}"


def read_pending(queues: Iterable[str], margin: int) -> Operation[StoredSchedules]:
    """Reads the rows of `queues` that are due, requested, or declared for at most `margin` more."""
    values = {"queues": [(queue,) for queue in queues], "margin": margin}
    # A tick that comes between two of the statements must be seen by at least one of them.
    return Operation([(sql, values) for sql in (_NOW, _NEXT, _PENDING)], _stored, writes=False)


def read_all() -> Operation[StoredSchedules]:
    """Reads every schedule that has not been removed."""
    return Operation([(_NOW, {}), (_ALL, {})], _stored, writes=False)


def read_one(id: str) -> Operation[StoredSchedules]:
    """Reads one schedule, if it exists."""
    return Operation([(_NOW, {}), (_ONE, {"id": id})], _stored, writes=False)


def _stored(results: list[Rows]) -> StoredSchedules:
    rows = results[-1]
    return StoredSchedules(
        results[0][0][0],
        [ScheduleRow(*row[:-1]) for row in rows],
        {row[0]: row[-1] for row in rows if row[-1] is not None},
        results[1][0][0] if len(results) > 2 else None,
    )


def insert(rows: Sequence[ScheduleRow]) -> Operation[Rows]:
    """Adds the rows that do not exist yet."""
    return Operation([(_INSERT, {"rows": rows})], last_rows)


def update(rows: Sequence[ScheduleRow]) -> Operation[set[str]]:
    """Stores the rows whose `revision` is still current. Returns their ids."""
    return Operation([(_UPDATE, {"rows": rows})], lambda results: {id for (id,) in results[0]})


def update_audited(row: ScheduleRow, entry: NewEntry) -> Operation[bool]:
    """Stores an operator's change and its audit entry, if the row's `revision` is still current."""
    write = audit_sql.record_each(entry, _LOCK_IF_CURRENT, {"id": row.id, "revision": row.revision})
    change = (_UPDATE, {"rows": [row._replace(actions=row.actions + 1)]})
    return Operation([*write.statements, change], lambda results: bool(results[-1]))


def delete(rows: Sequence[ScheduleRow]) -> Operation[Rows]:
    """Deletes the rows whose `revision` is still current."""
    return Operation([(_DELETE, {"rows": [(row.id, row.revision) for row in rows]})], last_rows)


def release(digests: Sequence[tuple[str, str]]) -> Operation[Rows]:
    """Ends the declaration of each schedule, given by its id, that still has the given digest."""
    return Operation([(_RELEASE, {"mine": digests})], last_rows)


def mark_jobs(ticks: Sequence[tuple[str, int, int]]) -> Operation[Rows]:
    """Gives each job, by its id, its tick and the time at which its retries end."""
    return Operation([(_MARK_JOBS, {"ticks": ticks})], last_rows)
