"""Pauses, resumes, fires and removes schedules.

`Schedule`, `seawall schedules` and the HTTP API call `apply_to_schedule`. It changes only the
schedule's row, so it needs none of the application's code. To *fire* a schedule is to ask for one
extra job. The function blocks.
"""

from collections.abc import Callable

from seawall.core.audit import Actor, NewEntry, StateChanged, check_revision, with_last_action
from seawall.core.errors import SeawallError
from seawall.stores import audit_sql
from seawall.stores.audit import audit_trail
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import SqlStore
from seawall.work.poll import pauses
from seawall.work.schedules import timing
from seawall.work.schedules.records import revision_of
from seawall.work.storage import schedules
from seawall.work.storage.schedules import ScheduleRow
from seawall.work.storage.schema import JOBS

#: The past participle of each action, for messages.
DONE = {"pause": "paused", "resume": "resumed", "fire": "fired", "forget": "removed"}
#: For messages: why an action changed nothing.
WHY_UNCHANGED = {
    "pause": "was already paused",
    "resume": "was not paused",
    "fire": "was already asked to fire",
}


class ScheduleNotFound(SeawallError, LookupError):
    """The store has no such schedule."""


class ScheduleInUse(SeawallError):
    """A schedule cannot be removed, because a running worker has it."""


def apply_to_schedule(
    store: SqlStore,
    action: str,
    queue: str,
    name: str,
    new_row: Callable[[int], ScheduleRow] | None = None,
    *,
    by: str | None = None,
    reason: str | None = None,
    if_revision: str | None = None,
) -> bool:
    """Do one of the actions in `DONE`, with its audit entry. Returns false if nothing changed.

    `new_row(now)` returns the row to store first, if the schedule has none.
    """
    entry = NewEntry(Actor.checked(by, reason), action, "schedule", queue, name)
    check_revision(if_revision)
    store.ensure(JOBS)
    store.ensure(audit_sql.SCHEMA)
    for wait in pauses(TIMEOUT):
        now, rows, _, _ = schedules.read_one(schedules.id_of(queue, name)).run(store, TIMEOUT)
        if rows and if_revision not in (None, revision_of(rows[0])):
            latest = audit_trail(store, kind="schedule", name=queue, id=name, limit=1)
            verb = DONE[action] if latest and latest[0].action == action else "changed"
            message = f"Already {verb}: schedule {name!r} has changed since you saw it"
            raise StateChanged(with_last_action(message, latest))
        if new_row is None and (not rows or rows[0].removed_at is not None):
            raise ScheduleNotFound(f"{queue!r} has no schedule {name!r}")
        if not rows:
            assert new_row is not None
            schedules.insert([new_row(now)]).run(store, TIMEOUT)
        elif (row := _after(action, rows[0], now)) == rows[0]:
            return False
        elif schedules.update_audited(row, entry).run(store, TIMEOUT):
            return True
        else:
            wait.block()
    raise store.timeout_error(TIMEOUT)


def _after(action: str, row: ScheduleRow, now: int) -> ScheduleRow:
    """Return `row` as `action` leaves it."""
    if action == "pause":
        return row._replace(paused=1)
    if action == "resume" and row.paused:
        # The ticks of the pause do not count as missed.
        return row._replace(paused=0, next_at=max(row.next_at, timing.load(row.timing).after(now)))
    # Requests that are made before a worker acts count as one.
    if action == "fire" and row.requested_at is None:
        return row._replace(requested_at=now)
    if action == "forget":
        if row.declared_until > now:
            raise ScheduleInUse(f"a worker still has {row.name!r}; pause it instead")
        return row._replace(removed_at=now)
    return row
