"""The SQL that reads jobs, and counts the jobs of queues.

`jobs/records.py` turns the rows into dataclasses for users. `schema.py` explains the columns. These
functions block.
"""

from typing import Any

from seawall.core.durations import SECOND
from seawall.stores.sql import Rows, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.storage.partition_schema import jobs_of
from seawall.work.storage.scans import distinct

#: The period over which `stats` counts arrivals and outcomes.
RATE_SECONDS = 60

_MAX_BRIEF_BYTES = 16 * 1024
_LOADED_AT_ONCE = 200

_NOT_A_RUN = f"NOT LIKE '{WORKFLOW_PREFIX}%'"
_SELECT = """SELECT id, queue, task, state, payload, result, enqueued_at, run_at, finished_at,
    priority, attempts, fence, coalesce(key, debounce_key), worker, error, traceback,
    nullif(partition_key, ''), progress, scheduled_for, replacements FROM {jobs}"""
_FIND = f"{_SELECT} WHERE id = :id AND queue {_NOT_A_RUN}"
_LOAD = f"""WITH wanted AS (SELECT id FROM {{each wanted(id TEXT)}} AS w)
    {_SELECT} WHERE id {{in wanted}}"""
_LOAD_BRIEFLY = f"""WITH wanted AS (SELECT id FROM {{each wanted(id TEXT)}} AS w)
    SELECT id, queue, task, state,
        CASE WHEN {{bytes payload}} <= {_MAX_BRIEF_BYTES} THEN payload ELSE :no_payload END, NULL,
        enqueued_at, run_at, finished_at, priority, attempts, fence, coalesce(key, debounce_key),
        worker, error, NULL, nullif(partition_key, ''),
        CASE WHEN {{bytes progress}} <= {_MAX_BRIEF_BYTES} THEN progress END, scheduled_for,
        replacements
    FROM {{jobs}} WHERE id {{in wanted}}"""
_ORDER = {"ready": "rank, run_at", "delayed": "run_at", "running": "run_at"}
_OUTCOME = """SELECT state, CASE WHEN state = 'succeeded' THEN result END, task FROM {jobs}
    WHERE id = :id AND queue || '' = :queue"""

_SINCE = f"{{now}} - {RATE_SECONDS * SECOND}"
_ARRIVED = f"sum(CASE WHEN run_at > {_SINCE} THEN 1 ELSE 0 END)"
_NAMES = f"""SELECT name FROM {{queues}} UNION SELECT name FROM {{served_queues}}
    UNION {distinct("queue", "{jobs}", "state = 'ready'")}
    UNION {distinct("queue", "{jobs}", "state = 'delayed'")}"""
_STATS = f"""
    SELECT 'ready', task, count(*), {_ARRIVED}, {{now}} - min(run_at) FROM {{jobs}}
        WHERE queue = :queue AND state = 'ready' GROUP BY task
    UNION ALL SELECT 'delayed', '', count(*), 0, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'delayed'
    UNION ALL SELECT 'running', '', count(*), {_ARRIVED}, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'running'
    UNION ALL SELECT 'dead', '', count(*), 0, 0 FROM {{jobs}}
        WHERE queue = :queue AND state = 'dead' AND finished_at IS NOT NULL
    UNION ALL SELECT 'lately ' || state, '', count(*), {_ARRIVED}, 0 FROM {{jobs}}
        WHERE queue = :queue AND state IN ('succeeded', 'dead') AND finished_at > {_SINCE}
        GROUP BY state
    UNION ALL SELECT 'paused', '', paused, 0, 0 FROM {{queues}} WHERE name = :queue
    UNION ALL SELECT 'revision', '', revision, 0, 0 FROM {{queues}} WHERE name = :queue"""

_PARTITIONS = """SELECT partition_key, sum(CASE WHEN state || '' = 'ready' THEN 1 ELSE 0 END),
        sum(CASE WHEN state || '' = 'delayed' THEN 1 ELSE 0 END),
        sum(CASE WHEN state || '' = 'running' THEN 1 ELSE 0 END)
    FROM {jobs} WHERE queue = :queue AND partition_key <> '' AND finished_at IS NULL
    GROUP BY partition_key ORDER BY count(*) DESC, partition_key LIMIT :n"""
_FIRST_IN_EACH_STATE = " UNION ALL ".join(
    f"""SELECT * FROM (SELECT id, {number} AS number, partition_position
        {jobs_of(":queue", ":name", state)} ORDER BY partition_position LIMIT 1) AS {state}"""
    for number, state in enumerate(("running", "delayed", "ready"))
)
_FIRST = f"""SELECT id FROM ({_FIRST_IN_EACH_STATE}) AS f
    ORDER BY partition_position, number LIMIT 1"""


def queue_names(store: SqlStore) -> list[str]:
    """Returns the queues that have had a worker or have jobs waiting, workflows' included."""
    return [name for (name,) in store.read(_NAMES)]


def stats(store: SqlStore, queues: list[str]) -> list[Rows]:
    """Return rows for each queue: a label, a task, a count, the recent arrivals and an age.

    The label is a state, `lately succeeded`, `lately dead`, `paused` or `revision`.
    """
    return store.read_batch([(_STATS, {"queue": queue}) for queue in queues]) if queues else []


def largest_partitions(store: SqlStore, queue: str, limit: int) -> Rows:
    """Returns the name and the ready, delayed and running jobs of the largest partitions."""
    return store.read(_PARTITIONS, {"queue": queue, "n": limit})


def first_in_partitions(store: SqlStore, queue: str, names: list[str]) -> list[str]:
    """Returns the id of the first unfinished job of each of these partitions that has one."""
    statements = [(_FIRST, {"queue": queue, "name": name}) for name in names]
    return [job for rows in store.read_batch(statements) for (job,) in rows] if names else []


def find(store: SqlStore, job: str) -> tuple[Any, ...] | None:
    """Returns the row of `job`, with the columns of a `JobRecord`."""
    return next(iter(store.read(_FIND, {"id": job})), None)


def load(store: SqlStore, wanted: list[str], *, brief: bool) -> Rows:
    """Returns rows as `find` does, of those jobs that exist, in their order."""
    found = {}
    for first in range(0, len(wanted), _LOADED_AT_ONCE):
        ids = [(job,) for job in wanted[first : first + _LOADED_AT_ONCE]]
        values = {"wanted": ids, "no_payload": '[["…"],{}]'}
        found.update({row[0]: row for row in store.read(_LOAD_BRIEFLY if brief else _LOAD, values)})
    return [found[job] for job in wanted if job in found]


def outcome(store: SqlStore, queue: str, job: str, timeout: int) -> tuple[Any, ...] | None:
    """Returns the state of `job`, its result if it has succeeded, and its task."""
    return next(iter(store.read(_OUTCOME, {"id": job, "queue": queue}, timeout=timeout)), None)


def in_state(store: SqlStore, queue: str, state: JobState, limit: int) -> Rows:
    """Returns rows as `find` does: waiting jobs in their order, finished ones latest first."""
    order = _ORDER.get(state, "finished_at DESC")
    sql = f"{_SELECT} WHERE {state_condition(state)} ORDER BY {order} LIMIT :n"
    return store.read(sql, {"queue": queue, "n": limit})


def state_condition(state: JobState) -> str:
    """Return the SQL condition for `:queue`'s jobs in `state`.

    The state is a literal, because a partial index cannot serve a parameter.
    """
    extra = "" if state in _ORDER else " AND finished_at IS NOT NULL"
    return f"queue = :queue AND state = '{state}'{extra}"
