"""Adding jobs to the table."""

import os
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND
from seawall.stores.leases import CURRENT
from seawall.stores.sql import Rows, Statement
from seawall.work.jobs.schema import HOLDS_KEY


class NewJob(NamedTuple):
    """A job that has been checked and not yet stored. Durations are nanoseconds from then."""

    id: str
    task: str
    payload: str
    metadata: str | None
    key: str | None
    priority: int
    delay: int
    expires: int | None


def new_id() -> str:
    """Ids are roughly in order of time, which keeps inserts at one end of the index."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(7).hex()}"


_ONE = """(SELECT :id AS id, :task AS task, :payload AS payload, :metadata AS metadata,
    :key AS key, :priority AS priority, :delay AS delay, CAST(:expires AS BIGINT) AS expires,
    0 AS place)"""
_MANY = """{each jobs(id TEXT, task TEXT, payload TEXT, metadata TEXT, key TEXT, priority BIGINT,
    delay BIGINT, expires BIGINT, place BIGINT)}"""

#: Adds the usual job, which has no options and meets no condition.
ADD_PLAIN = """INSERT INTO {jobs} (id, queue, task, state, run_at, enqueued_at, metadata, payload)
    VALUES (:id, :queue, :task, 'ready', {now}, {now}, :metadata, :payload)"""

_HOLDERS = f"""SELECT task, key, id FROM {{each keys(name TEXT, wanted TEXT)}} AS k
    JOIN {{jobs}} ON queue = :queue AND task = k.name AND key = k.wanted WHERE {HOLDS_KEY}"""
_TERM_STANDS = f"SELECT 1 WHERE {CURRENT}"

# `held` only rises, until it reaches the limit and the jobs are counted. Workers then never touch
# this row, and an enqueue rarely counts.
_LOCK_DEPTH = """INSERT INTO {queue_depths} AS d VALUES (:queue, :most, 0)
    ON CONFLICT (name) DO UPDATE SET held = d.held"""
_RECOUNT = """UPDATE {queue_depths} SET recount_at = {now} + :rest, held =
        (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'ready')
        + (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'delayed')
        + (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'running')
        + (SELECT coalesce(sum(jobs), 0) FROM {queue_promises}
            WHERE queue = :queue AND NOT {ended xid})
    WHERE name = :queue AND held + :count > :most AND recount_at <= {now}"""
_HAS_ROOM = "EXISTS (SELECT 1 FROM {queue_depths} WHERE name = :queue AND held + :count <= :most)"
_TAKE_ROOM = """UPDATE {queue_depths} SET held = held + :count
    WHERE name = :queue AND held + :count <= :most RETURNING 1"""
_FORGET_PROMISES = "DELETE FROM {queue_promises} WHERE queue = :queue AND {ended xid}"
_PROMISE = f"""INSERT INTO {{queue_promises}} AS p SELECT :queue, :xid, :count WHERE {_HAS_ROOM}
    ON CONFLICT (queue, xid) DO UPDATE SET jobs = p.jobs + excluded.jobs"""

#: On PostgreSQL, gives the id of the transaction that runs it.
OWN_TRANSACTION: Statement = ("SELECT CAST(pg_current_xact_id() AS TEXT)", {})


@cache
def _inserting(many: bool, bounded: bool, fenced: bool, keyed: bool) -> str:
    conditions = ["1 = 1", *[_HAS_ROOM] * bounded, *[CURRENT] * fenced]
    return f"""INSERT INTO {{jobs}} (id, queue, task, state, rank, priority, run_at, enqueued_at,
            expires_at, key, metadata, payload)
        SELECT id, :queue, task, CASE WHEN delay > 0 THEN 'delayed' ELSE 'ready' END, -priority,
            priority, {{now}} + delay + place, {{now}}, {{now}} + expires, key, metadata, payload
        FROM {_MANY if many else _ONE} AS new WHERE {" AND ".join(conditions)}
        {"ON CONFLICT DO NOTHING" * keyed} {"RETURNING id" * (bounded or fenced or keyed)}"""


def reservation(queue: str, count: int, max_depth: int, xid: str | None = None) -> list[Statement]:
    """Statements that take room for `count` jobs. The last gives a row if there was room.

    With `xid`, it is that other transaction which will add them.
    """
    # Counting a deep queue takes a while, so a full one is counted only now and then.
    rest = max_depth // 1000 * 2 * MILLISECOND
    values = {"queue": queue, "count": count, "most": max_depth, "rest": rest, "xid": xid}
    promise = (_FORGET_PROMISES, _PROMISE) if xid else ()
    return [(sql, values) for sql in (_LOCK_DEPTH, _RECOUNT, *promise, _TAKE_ROOM)]


class Outcome(NamedTuple):
    """For each job, its own id or that of the job that holds its key; `None` if it was refused."""

    ids: list[str | None]
    full: bool = False
    deposed: bool = False


class Intake:
    """The statements that add `jobs` all together or not at all, and the meaning of their rows."""

    def __init__(
        self,
        queue: str,
        jobs: Sequence[NewJob],
        max_depth: int | None = None,
        term: tuple[str, int] | None = None,
    ) -> None:
        self._jobs = jobs
        values: dict[str, Any]
        if len(jobs) == 1:
            values = jobs[0]._asdict()
        else:
            values = {"jobs": [(*job, place) for place, job in enumerate(jobs)]}
        keys = [(job.task, job.key) for job in jobs if job.key is not None]
        values.update(queue=queue, count=len(jobs), most=max_depth, keys=keys)
        self._shape = bounded, fenced, keyed = max_depth is not None, term is not None, bool(keys)
        self.statements: list[Statement] = [
            (_inserting(len(jobs) != 1, bounded, fenced, keyed), values)
        ]
        if max_depth is not None:
            lock, recount, take = reservation(queue, len(jobs), max_depth)
            self.statements = [lock, recount, *self.statements, take]
        if term is not None:
            values["term_name"], values["term_fence"] = term
            self.statements.append((_TERM_STANDS, values))
        if keys:
            self.statements.append((_HOLDERS, values))

    def outcome(self, results: list[Rows]) -> Outcome:
        bounded, fenced, keyed = self._shape
        if not (bounded or fenced or keyed):
            return Outcome([job.id for job in self._jobs])
        rows = iter(results[2 * bounded : len(self.statements)])
        stored = {job for (job,) in next(rows)}
        full = bounded and not next(rows)
        deposed = fenced and not next(rows)
        holders = {(task, key): job for task, key, job in next(rows)} if keyed else {}
        ids = [j.id if j.id in stored else holders.get((j.task, j.key)) for j in self._jobs]
        return Outcome(ids, full, deposed)
