"""Sweeps: the periodic maintenance of a queue's jobs.

A sweep recovers running jobs whose lease has expired, expires waiting jobs that have passed their
`expires` time, and deletes finished jobs after their retention. Any worker may sweep, and several
may do so at once. `stores/dialect.py` explains the `{...}` placeholders in the SQL.
"""

from collections.abc import Sequence
from typing import NamedTuple

from seawall.core.durations import SECOND
from seawall.stores.sql import Rows
from seawall.work.jobs.schema import FRONT
from seawall.work.storage.claims import QueueRange, Subscription, next_queue
from seawall.work.storage.locks import LEASE_HAS_EXPIRED
from seawall.work.storage.operations import Operation, query
from seawall.work.storage.partition_schema import jobs_of

#: The most rows that one statement changes, so that it does not hold its locks for long.
SWEEP_SIZE = 1000


class SweepResult(NamedTuple):
    """The id and task of each job that a sweep changed, and whether another sweep is needed."""

    recovered: Rows
    expired: Rows
    more: bool


_EXPIRING = "expires_at IS NOT NULL AND finished_at IS NULL"
_STALE = "state IN ('succeeded', 'cancelled', 'expired') AND finished_at <= {now} - %s"
_QUEUES_TO_SWEEP = f"""WITH RECURSIVE expiring (queue) AS (
        SELECT {next_queue(_EXPIRING, "j.queue >= :first")}
        UNION ALL SELECT {next_queue(_EXPIRING, "j.queue > e.queue")}
        FROM expiring AS e WHERE e.queue IS NOT NULL)
    SELECT queue FROM expiring AS e WHERE {{now}} >= (
        SELECT expires_at FROM {{jobs}} AS j WHERE j.queue = e.queue AND {_EXPIRING}
        AND state <> 'running' ORDER BY expires_at LIMIT 1)
    UNION SELECT queue FROM {{jobs}} WHERE state = 'running' AND queue >= :first AND queue <= :last
        AND {LEASE_HAS_EXPIRED}
    UNION SELECT name FROM {{each retentions(name TEXT, retention BIGINT)}} AS r WHERE (
        SELECT 1 FROM {{jobs}} WHERE queue = r.name AND {_STALE % "r.retention"} LIMIT 1) = 1"""

# A running job with no `worker` was left by a worker that stopped. It already has an error message,
# which is kept.
_RECOVER = f"""WITH lapsed AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND state = 'running'
        AND {LEASE_HAS_EXPIRED} AND id NOT IN (SELECT job FROM {{each own(job TEXT)}} AS o)
        LIMIT :most {{skip_locked}})
    UPDATE {{jobs}} SET
        state = CASE WHEN cancelling = 1 THEN 'cancelled' ELSE 'ready' END,
        finished_at = CASE WHEN cancelling = 1 THEN {{now}} END,
        error = coalesce(
            'the worker ' || worker || ' died, froze or lost the store during the attempt', error),
        traceback = CASE WHEN worker IS NULL THEN traceback END, worker = NULL, rank = {FRONT}
    WHERE id {{in lapsed}} RETURNING id, task"""
_EXPIRE = """WITH late AS MATERIALIZED (
        SELECT id FROM {jobs} WHERE queue = :queue AND expires_at <= {now}
        AND finished_at IS NULL AND state <> 'running' LIMIT :most {skip_locked})
    UPDATE {jobs} SET state = 'expired', finished_at = {now}
    WHERE id {in late} RETURNING id, task"""
_PRUNE = f"""WITH stale AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND {_STALE % ":retention"}
        LIMIT :most {{skip_locked}})
    DELETE FROM {{jobs}} WHERE id {{in stale}} RETURNING 1"""

_PAST_DEADLINE = f"FROM {{jobs}} WHERE queue = %s AND {_EXPIRING} AND expires_at <= {{now}}"
_WITH_LATE_RUNS = f"""SELECT name FROM {{each queues(name TEXT)}} AS q
    WHERE (SELECT 1 {_PAST_DEADLINE % "q.name"} AND state || '' = 'ready' LIMIT 1) = 1"""
# A run that has not begun has no step to undo, so it need not wait for its partition.
_RELEASE_LATE_RUNS = f"""WITH late AS MATERIALIZED (SELECT id {_PAST_DEADLINE % ":queue"}
        AND state || '' = 'ready' LIMIT {SWEEP_SIZE} {{skip_locked}})
    UPDATE {{jobs}} SET expires_at = NULL, partition_key = CASE
        WHEN (SELECT status FROM {{runs}} WHERE job = id) = 'pending' THEN '' ELSE partition_key END
    WHERE id {{in late}} RETURNING 1"""

_OF_TASK = "FROM {jobs} WHERE queue = t.queue_name AND task = t.task_name"
_UNPAUSED = "coalesce((SELECT paused FROM {queues} WHERE name = t.queue_name), 0) = 0"
# In an ordered partition, only the first job counts. One behind a delayed job has no turn.
_HAS_TURN = f"""(SELECT 1 FROM {{partitions}} AS p WHERE p.queue = t.queue_name AND t.task_name = (
        SELECT task {jobs_of("p.queue", "p.name", "ready")} ORDER BY partition_position LIMIT 1)
    ORDER BY turn_at LIMIT 1)"""
# A scheduled retry counts as work. A job that was enqueued with a delay does not count until it is
# due. Only the retry has a `worker`.
_HAS_WORK = f"""SELECT 1
    FROM {{each tasks(queue_name TEXT, task_name TEXT, worker_name TEXT, ordered BIGINT)}} AS t
    WHERE coalesce(
        (SELECT 1 {_OF_TASK} AND state = 'running' LIMIT 1),
        (SELECT CASE WHEN t.ordered = 0 OR partition_key = '' THEN 1 ELSE {_HAS_TURN} END
            {_OF_TASK} AND state = 'ready' AND {_UNPAUSED} ORDER BY partition_key LIMIT 1),
        (SELECT 1 {_OF_TASK} AND state = 'delayed' AND {_UNPAUSED}
            AND run_at <= {{now}} + {60 * SECOND}
            AND (run_at <= {{now}} OR worker IS NOT NULL
                AND (awaited IS NULL OR awaited = 'others' AND worker <> t.worker_name))
            ORDER BY run_at LIMIT 1)) = 1
    LIMIT 1"""


def find_queues_to_sweep(
    queue_range: QueueRange, retentions: Sequence[tuple[str, int]]
) -> Operation[list[str]]:
    """Finds the queues that need a sweep.

    These are the queues in `queue_range` that have an expired lease or job. `retentions` has pairs
    of a queue and its retention. Such a queue needs a sweep if a job finished longer ago than that.
    """
    values = {**queue_range._asdict(), "retentions": retentions}
    return query(_QUEUES_TO_SWEEP, values, lambda rows: [name for (name,) in rows])


def sweep(
    queue: str, retention: int, own: Sequence[str] = (), limit: int = SWEEP_SIZE
) -> Operation[SweepResult]:
    """Recovers, expires and deletes up to `limit` jobs each.

    `own` has the jobs that the caller is running, which it must not recover.
    """
    values = {"queue": queue, "retention": retention, "own": [(job,) for job in own], "most": limit}
    return Operation(
        [(sql, values) for sql in (_RECOVER, _EXPIRE, _PRUNE)],
        lambda rows: SweepResult(rows[0], rows[1], more=limit in map(len, rows)),
    )


def find_late_runs(queues: Sequence[str]) -> Operation[list[str]]:
    """Finds those of these workflows' queues in which a run waits for a turn, past its deadline."""
    values = {"queues": [(queue,) for queue in queues]}
    return query(_WITH_LATE_RUNS, values, lambda rows: [name for (name,) in rows])


def release_late_runs(queue: str) -> Operation[int]:
    """Takes such runs out of their partitions, so that a worker ends them. Returns how many."""
    return Operation([(_RELEASE_LATE_RUNS, {"queue": queue})], lambda rows: len(rows[0]))


def has_work(subscriptions: Sequence[Subscription]) -> Operation[bool]:
    """Finds whether a job of these tasks is running, is ready, or is retried within a minute."""
    tasks = [
        (each.queue, task, each.worker, int(each.partitions.ordered))
        for each in subscriptions
        for task in each.tasks
    ]
    return query(_HAS_WORK, {"tasks": tasks}, bool)
