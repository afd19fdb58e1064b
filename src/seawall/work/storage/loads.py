"""The SQL that counts jobs and workflow runs up to a limit, so that a backlog does not slow it.

`work/loads.py` uses it, for the dashboard and the metrics. These functions block.

Each count reads one index in its own order, and stops after at most `MAX_COUNTED` rows.
"""

from collections.abc import Sequence

from seawall.core.durations import SECOND
from seawall.stores.sql import Rows, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage.jobs import RATE_SECONDS
from seawall.work.storage.locks import LEASE_HAS_EXPIRED
from seawall.work.storage.scans import MAX_INTEGER, distinct

MAX_COUNTED = 1500
_MAX_COUNTED_OF_QUEUE, _MIN_COUNTED_OF_TASK = 2 * MAX_COUNTED, 200


def _head(columns: str, condition: str, order: str, limit: int | str = MAX_COUNTED) -> str:
    """Return a subquery for the first `limit` jobs of `:queue` that fit `condition`."""
    return f"""(SELECT {columns} FROM {{jobs}} WHERE queue = :queue AND {condition}
        ORDER BY {order} LIMIT {limit}) AS head"""


_DELAYED = "state = 'delayed'"
_READY_TASKS = distinct("task", "{jobs}", "queue = :queue AND state = 'ready'")
_SUCCEEDED = f"state = 'succeeded' AND finished_at > {{now}} - {RATE_SECONDS * SECOND}"
_OF_QUEUE = f"""SELECT 'task', value, 0, 0 FROM ({_READY_TASKS}) AS tasks
    UNION ALL SELECT 'delayed', '', count(*), 0 FROM {_head("1", _DELAYED, "run_at")}
    UNION ALL SELECT 'due', '', count(*), {{now}} - min(run_at)
        FROM {_head("run_at", f"{_DELAYED} AND run_at <= {{now}}", "run_at")}
    UNION ALL SELECT 'running', '', count(*), 0 FROM {_head("1", "state = 'running'", "queue")}
    UNION ALL SELECT 'unheld', '', count(*), {{now}} - min(lease_until)
        FROM {_head("id, fence, lease_until", "state = 'running'", "queue")}
        WHERE {LEASE_HAS_EXPIRED}
    UNION ALL SELECT 'dead', '', count(*), 0
        FROM {_head("1", "state = 'dead' AND finished_at IS NOT NULL", "finished_at")}
    UNION ALL SELECT 'succeeded', '', count(*), {{now}} - min(finished_at)
        FROM {_head("finished_at", _SUCCEEDED, "finished_at DESC")}
    UNION ALL SELECT 'paused', '', paused, 0 FROM {{queues}} WHERE name = :queue
    UNION ALL SELECT 'revision', '', revision, 0 FROM {{queues}} WHERE name = :queue"""
# The index of delayed jobs has no task, so this is asked only about workflows. The range excludes
# nothing, but PostgreSQL cannot tell. Without it, it may read the delayed jobs of all queues.
_END = f"(SELECT {MAX_INTEGER})"
_ALL_DELAYED = f"{_DELAYED} AND run_at BETWEEN -{_END} AND {_END}"
_OF_WORKFLOW = f"""{_OF_QUEUE} UNION ALL SELECT 'delayed task', task, count(*), 0
    FROM {_head("task", _ALL_DELAYED, "run_at")} GROUP BY task"""
_OF_TASK = "SELECT count(*), {now} - min(run_at) FROM " + _head(
    "run_at", "task = :task AND state = 'ready'", "partition_key, rank, run_at", ":limit"
)
_OF_STATUS = f"""SELECT status, (SELECT count(*) FROM (SELECT 1 FROM {{runs}} AS r
        WHERE r.workflow = :workflow AND r.status = s.status LIMIT {MAX_COUNTED}) AS head)
    FROM {{each statuses(status TEXT)}} AS s"""


def of_queues(store: SqlStore, queues: Sequence[str]) -> list[Rows]:
    """Return each queue's rows: a label, a task or nothing, a count, and the oldest job's age.

    The label `task` names a task that has ready jobs. `unheld` jobs have a lease that has expired.
    """
    statements = [
        (_OF_WORKFLOW if queue.startswith(WORKFLOW_PREFIX) else _OF_QUEUE, {"queue": queue})
        for queue in queues
    ]
    return store.read_batch(statements) if statements else []


def limit_per_task(rows: Rows) -> int:
    """Return how far each task's ready jobs are counted, given their queue's rows.

    The tasks share one limit, so that a backlog in many tasks costs little more than in two.
    """
    tasks = sum(row[0] == "task" for row in rows)
    return min(max(_MAX_COUNTED_OF_QUEUE // max(tasks, 1), _MIN_COUNTED_OF_TASK), MAX_COUNTED)


def of_tasks(store: SqlStore, tasks: Sequence[tuple[str, str, int]]) -> Rows:
    """Return the ready jobs, and the age of the oldest, for each queue, task and limit."""
    statements = [
        (_OF_TASK, {"queue": queue, "task": task, "limit": limit}) for queue, task, limit in tasks
    ]
    return [rows[0] for rows in store.read_batch(statements)] if statements else []


def of_workflows(store: SqlStore, workflows: Sequence[str], statuses: Sequence[str]) -> list[Rows]:
    """Return, for each workflow, a row with each status and its runs."""
    wanted = [(str(status),) for status in statuses]
    statements = [(_OF_STATUS, {"workflow": name, "statuses": wanted}) for name in workflows]
    return store.read_batch(statements) if statements else []
