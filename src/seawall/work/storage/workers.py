"""The statements on `workers`, the table in which each running worker reports that it is alive.

A worker's `Heartbeat` writes the rows, and `worker_records.py` reads them for operators.

A worker adds its row when it starts, updates it every few seconds (a *heartbeat*), and deletes it
when it stops. The row of a worker that could not do so is deleted by the other workers, after
`RETENTION`.

A worker has one poller for each `Store` object, and two of those may reach the same database. So
each poller has its own row, which the random text in `poller` tells apart.
"""

from typing import NamedTuple

from seawall.core.durations import SECOND
from seawall.stores.sql import Rows
from seawall.work.storage.operations import Operation, last_rows, query

#: A worker is lost when it has sent no heartbeat for this long.
LOST_AFTER = 15 * SECOND
#: A lost worker is listed until this long after its last heartbeat.
RETENTION = 3600 * SECOND
_MAX_DELETED = 1000


class Identity(NamedTuple):
    """The columns that `register` writes, and `beat` leaves as they are.

    `sources` is JSON: the tasks that the worker takes, by queue. `digest` is a hash of it.
    """

    id: str
    host: str
    pid: int
    seawall_version: str
    app_release: str | None
    concurrency: int
    digest: str
    sources: str


class Activity(NamedTuple):
    """The columns that a heartbeat sets.

    `attempts` is JSON: the queue, the id, the number and the age of the oldest running attempts.
    """

    stopping: int
    #: 1 if no slot of the worker becomes free, or its event loop is blocked.
    stalled: int
    attempts: str


_FIELDS = (*Identity._fields, *Activity._fields)
_SET = ", ".join(f"{name} = :{name}" for name in Activity._fields)
_REGISTER = f"""INSERT INTO {{workers}} ({", ".join(_FIELDS)}, poller, started_at, seen_at)
    VALUES ({", ".join(f":{name}" for name in _FIELDS)}, :poller, {{now}} - :age, {{now}})
    ON CONFLICT (id, poller) DO UPDATE SET {_SET}, digest = :digest, sources = :sources,
        seen_at = {{now}}"""
_OWN_ROW = "id = :id AND poller = :poller"
_BEAT = f"UPDATE {{workers}} SET {_SET}, seen_at = {{now}} WHERE {_OWN_ROW} RETURNING 1"
_REMOVE = f"DELETE FROM {{workers}} WHERE {_OWN_ROW}"
_PRUNE = f"""WITH old AS MATERIALIZED (
        SELECT poller AS id FROM {{workers}} WHERE seen_at <= {{now}} - {RETENTION}
        LIMIT {_MAX_DELETED} {{skip_locked}})
    DELETE FROM {{workers}} WHERE poller {{in old}}"""

_IS_KEPT = f"seen_at > {{now}} - {RETENTION}"
# A fleet's workers mostly have the same sources, so each distinct text is sent only once.
_ALL = f"""SELECT id, host, pid, seawall_version, app_release, concurrency, digest,
        CASE WHEN id IN (SELECT min(id) FROM {{workers}} WHERE {_IS_KEPT} GROUP BY digest)
            THEN sources END,
        stopping, stalled, CASE WHEN :attempts = 1 THEN attempts ELSE '[]' END,
        started_at, seen_at, {{now}}
    FROM {{workers}} WHERE {_IS_KEPT}"""
_CLAIMED = """SELECT worker, id, queue, task, attempts FROM {jobs}
    WHERE state = 'running' AND queue >= '' AND worker IS NOT NULL ORDER BY queue"""


def register(identity: Identity, poller: str, activity: Activity, age: int) -> Operation[bool]:
    """Adds or replaces the row of a worker that started `age` ago. Returns true."""
    values = {**identity._asdict(), **activity._asdict(), "poller": poller, "age": age}
    return Operation([(_REGISTER, values)], lambda _: True)


def beat(worker: str, poller: str, activity: Activity) -> Operation[bool]:
    """Records a heartbeat. Returns false if the worker has no row."""
    values = {"id": worker, "poller": poller, **activity._asdict()}
    return Operation([(_BEAT, values)], lambda rows: bool(rows[0]))


def remove(worker: str, poller: str) -> Operation[Rows]:
    """Deletes the row of a worker that has stopped."""
    return Operation([(_REMOVE, {"id": worker, "poller": poller})], last_rows)


def prune() -> Operation[Rows]:
    """Deletes the rows that are older than `RETENTION`."""
    return Operation([(_PRUNE, {})], last_rows)


def read_all(with_attempts: bool) -> Operation[Rows]:
    """Reads each row's `Identity` and `Activity`, its start, its last heartbeat and the time.

    Of the rows with one `digest`, some lack `sources`.
    """
    return query(_ALL, {"attempts": int(with_attempts)}, list)


def read_claims() -> Operation[Rows]:
    """Reads the worker, id, queue, task and attempt number of every running job."""
    return query(_CLAIMED, {}, list)
