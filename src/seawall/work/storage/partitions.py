"""The SQL that claims jobs from a queue's partitions in turn. `poller/partitions.py` uses it.

A *turn* is a row that holds a partition's place in line. The names `ordered`, `capped` and
`limited` say which settings apply: `ordered`, `max_running_per_partition` and `max_running`. `runs`
is true for a workflow's queue.

The jobs with no partition have a permanent turn, whose name is empty. A claim is one transaction:

1. It raises the queue's `last_turn`, which also makes other claims wait.
2. It moves the first turns to the end of the line, by giving them that value as `turn_at`. It
   passes over partitions that are at their limit, of which there are no more than running jobs.
3. It claims one job from each of the moved turns, then a second from each, and so on.
4. It deletes the moved turns that are *stale*: those whose partition has no job that could start
   even if none were running. It must have locked them in step 2, because only a later statement
   sees the jobs of every producer that relied on them.

So a partition that is empty, or waits for a retry or a permit, costs nothing.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND
from seawall.stores.sql import Rows
from seawall.work.jobs.claims import Claim
from seawall.work.storage import claims, held_slots
from seawall.work.storage.claims import LOCK_QUEUE, Subscription
from seawall.work.storage.operations import MAX_JOBS, Operation, last_rows, query
from seawall.work.storage.partition_schema import jobs_of, turns_of


class PartitionClaims(NamedTuple):
    """The result of a claim that used `turns` turns, and deleted `deleted` of them."""

    claims: list[Claim]
    turns: int
    deleted: int


# A new turn has its job's `run_at`, which `enqueue_many` puts up to 0.1 ms ahead of the time.
_END_OF_LINE = f"{{now}} + {MILLISECOND}"
_BEGIN = f"""UPDATE {{served_queues}} SET last_turn = {{greatest}}({_END_OF_LINE}, last_turn + 1)
    WHERE name = :queue"""
_LAST_TURN = "FROM {served_queues} WHERE name = :queue"
_DUE = f"""FROM {{partitions}} AS t WHERE queue = :queue
    AND turn_at <= (SELECT {{greatest}}({_END_OF_LINE}, last_turn) {_LAST_TURN})"""
_MOVED = f"""FROM {{partitions}} AS t WHERE queue = :queue
    AND turn_at = (SELECT last_turn {_LAST_TURN})"""
_TASKS = "tasks AS MATERIALIZED (SELECT task FROM {each tasks(task TEXT)} AS k)"
_UNEXPIRED = "(j.expires_at IS NULL OR j.expires_at > {now})"
_READY_OF_TASK = f"""FROM {{jobs}} AS j WHERE j.queue = t.queue AND j.task = k.task
    AND j.partition_key = t.name AND j.state = 'ready' AND {_UNEXPIRED}
    ORDER BY j.rank, j.run_at"""


def _first(value: str, state: str) -> str:
    """Return a subquery for `value` of the first job in `state`, in the partition of turn `t`."""
    jobs = jobs_of("t.queue", "t.name", state)
    return f"(SELECT {value} {jobs} ORDER BY j.partition_position LIMIT 1)"


# These two are about the job `j`, which is the first ready one of an ordered partition.
_IS_OWN = f"j.task IN (SELECT task FROM tasks) AND {_UNEXPIRED}"
_IS_BLOCKED = f"""coalesce({_first("j.partition_position", "delayed")} < j.partition_position,
    FALSE)"""
_HAS_OWN_JOB = f"""(SELECT 1 FROM tasks AS k WHERE (SELECT 1 {_READY_OF_TASK} LIMIT 1) = 1
    LIMIT 1) IS NOT NULL"""
_RUNNING = f"(SELECT count(*) {jobs_of('t.queue', 't.name', 'running')})"
_IS_REPEATED = f"""(SELECT 1 {turns_of(":queue", "t.name")} AND p.source < t.source LIMIT 1)
    IS NOT NULL"""


def _running(runs: bool) -> str:
    held = held_slots.count_sql("s.partition_key = t.name")
    return f"({_RUNNING} + {held})" if runs else _RUNNING


def _is_stale(ordered: bool) -> str:
    is_blocked = _IS_BLOCKED if ordered else "FALSE"
    return f"t.name <> '' AND (coalesce({_first(is_blocked, 'ready')}, TRUE) OR {_IS_REPEATED})"


def _is_usable(ordered: bool, capped: bool, runs: bool) -> str:
    """Whether this worker can use the turn `t`: to claim a job, or to delete the turn."""
    has_job = _first(_IS_OWN, "ready") if ordered else _HAS_OWN_JOB
    return f"""CASE WHEN t.name = '' THEN {_HAS_OWN_JOB}
        {f"WHEN {_running(runs)} >= :cap THEN FALSE" * capped}
        WHEN {has_job} THEN TRUE ELSE {_is_stale(ordered)} END"""


def _move(selection: str) -> str:
    """Return the statement that moves the turns in `selection` to the end of the line."""
    return f"""WITH {_TASKS}, selected AS MATERIALIZED ({selection}),
        locked AS MATERIALIZED (
            SELECT id FROM {{partitions}} WHERE id {{in selected}} {{skip_locked}})
        UPDATE {{partitions}} SET turn_at = (SELECT last_turn {_LAST_TURN}),
            is_locked = CASE WHEN id IN (SELECT id FROM locked) THEN 1 ELSE 0 END
        WHERE id {{in selected}} RETURNING 1"""


def _delete_stale(ordered: bool) -> str:
    return f"""WITH stale AS MATERIALIZED (
            SELECT id {_MOVED} AND is_locked = 1 AND {_is_stale(ordered)})
        DELETE FROM {{partitions}} WHERE id {{in stale}} RETURNING 1"""


_POSTPONE = f"""WITH waiting AS MATERIALIZED (
        SELECT (SELECT p.id {turns_of(":queue", "w.name")} ORDER BY p.source LIMIT 1) AS id, w.wait
        FROM {{each waits(name TEXT, wait BIGINT)}} AS w)
    UPDATE {{partitions}} AS t SET turn_at = {_END_OF_LINE} + w.wait, is_locked = 0
    FROM waiting AS w WHERE t.id = w.id AND t.id {{in waiting}}"""


@cache
def _find_sql(ordered: bool, capped: bool, runs: bool) -> str:
    is_usable = _is_usable(ordered, capped, runs)
    return f"WITH {_TASKS} SELECT 1 {_DUE} AND {is_usable} ORDER BY turn_at LIMIT 1"


def _take_sql(engine: str, ordered: bool, capped: bool, limited: bool, runs: bool) -> str:
    """Return the statement that claims jobs from the turns that were just moved."""
    share = "(SELECT (:wanted + count(*) - 1) / {greatest}(count(*), 1) FROM turns)"
    first_jobs = f"{_READY_OF_TASK} LIMIT {share}"
    if engine == "sqlite":  # It has no lateral joins.
        join = f"{{jobs}} AS h ON h.rowid IN (SELECT j.rowid {first_jobs})"
    else:
        join = f"LATERAL (SELECT j.id, j.rank, j.run_at {first_jobs} {{skip_locked}}) AS h"
    heads = f"""SELECT h.id, t.free,
            row_number() OVER (PARTITION BY t.id ORDER BY h.rank, h.run_at) AS depth
        FROM turns AS t CROSS JOIN tasks AS k CROSS JOIN {join}"""
    chosen = "SELECT id FROM best"
    if ordered:
        is_next = f"{_IS_OWN} AND NOT {_IS_BLOCKED}"
        heads += f""" WHERE t.name = '' UNION ALL
            SELECT {_first(f"CASE WHEN {is_next} THEN j.id END", "ready")}, t.free, 1
            FROM turns AS t WHERE t.name <> ''"""
        chosen = "SELECT id FROM {jobs} WHERE id {in best} AND state || '' = 'ready' {skip_locked}"
    free = f"{{least}}(:depth, :cap - {_running(runs)})" if capped else ":depth"
    # If the slots do not divide evenly, chance decides, so that no partition is always favored.
    # Position 0 keeps a job that has begun ahead of one whose commit was concurrent with its own.
    return f"""WITH {_TASKS}, turns AS MATERIALIZED (
            SELECT id, queue, name, CASE WHEN name = '' THEN :wanted ELSE {free} END AS free
            {_MOVED} AND NOT {_IS_REPEATED}),
        best AS (SELECT id FROM ({heads}) AS heads WHERE depth <= free
            ORDER BY depth, random() LIMIT {claims.claim_limit(limited, runs)}),
        chosen AS MATERIALIZED ({chosen})
        {claims.claim_chosen(runs, ", partition_position = 0")}"""


@cache
def _claim_script(engine: str, ordered: bool, capped: bool, limited: bool, runs: bool) -> list[str]:
    first = f"""SELECT id {_DUE} AND {_is_usable(ordered, capped, runs)}
        ORDER BY turn_at LIMIT {claims.claim_limit(limited, runs)}"""
    take = _take_sql(engine, ordered, capped, limited, runs)
    return [_BEGIN, _move(first), take, _delete_stale(ordered)]


@cache
def _tidy_script(ordered: bool) -> list[str]:
    first = f"SELECT id, queue, name, source {_DUE} ORDER BY turn_at LIMIT :count"
    stale = f"SELECT id FROM ({first}) AS t WHERE {_is_stale(ordered)}"
    return [_BEGIN, _move(stale), _delete_stale(ordered)]


def _values(subscription: Subscription) -> dict[str, Any]:
    return {
        "queue": subscription.queue,
        "tasks": [(task,) for task in subscription.tasks],
        "cap": subscription.partitions.max_running,
    }


def has_turn(subscription: Subscription) -> Operation[bool]:
    """Finds whether a partition has a turn that this worker can use."""
    limits = subscription.partitions
    sql = _find_sql(limits.ordered, limits.max_running is not None, subscription.has_runs)
    return query(sql, _values(subscription), bool)


def claim(
    engine: str, subscription: Subscription, wanted: int, inline: int, depth: int = MAX_JOBS
) -> Operation[PartitionClaims]:
    """Like `claims.claim`, from the partitions in turn, and at most `depth` jobs from each."""
    limits, limited = subscription.partitions, subscription.max_running is not None
    capped = limits.max_running is not None
    script = _claim_script(engine, limits.ordered, capped, limited, subscription.has_runs)
    values = claims.claim_values(subscription, wanted, inline) | _values(subscription)
    values["depth"], read_claims = depth, claims.claim_reader(subscription)

    def result(results: list[Rows]) -> PartitionClaims:
        _, turns, claimed, deleted = results
        return PartitionClaims(read_claims([claimed]), len(turns), len(deleted))

    return Operation([(sql, values) for sql in script], result)


def delete_stale_turns(subscription: Subscription, count: int) -> Operation[int]:
    """Deletes those of the first `count` turns that are stale. Returns how many."""
    values = _values(subscription) | {"count": min(count, MAX_JOBS)}
    script = _tidy_script(subscription.partitions.ordered)
    return Operation([(sql, values) for sql in script], lambda results: len(results[2]))


def postpone(queue: str, waits: Mapping[str, int]) -> Operation[Rows]:
    """Gives each partition of `waits` no turn for so many nanoseconds."""
    values = {"queue": queue, "waits": list(waits.items())}
    return Operation([(LOCK_QUEUE, values), (_POSTPONE, values)], last_rows)
