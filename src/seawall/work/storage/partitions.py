"""The statements that claim jobs from a queue's partitions in turn.

`partition_schema` says what a turn is. The jobs with no partition have a permanent turn, whose name
is empty. A claim is one transaction, which locks the queue and then does the following:

1. It selects the first turns, and marks them with a negative `turn_at`. It passes over partitions
   that are at their limit, of which there are at most as many as running jobs.
2. It claims one job from each, then a second from each, and so on.
3. It deletes the marked turns that are *stale*: those whose partition has no job that could start
   even if none were running. It must have locked them in step 1, because only a later statement
   sees the jobs of every producer that relied on them.
4. It moves the other marked turns to the end of the line.

So a partition that is empty, or waits for a retry or a permit, costs nothing.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND
from seawall.stores.sql import Rows
from seawall.work.jobs.claims import Claim
from seawall.work.storage import claims
from seawall.work.storage.claims import LOCK_QUEUE, Subscription
from seawall.work.storage.operations import MAX_JOBS, Operation, last_rows
from seawall.work.storage.partition_schema import jobs_of, turns_of


class PartitionClaims(NamedTuple):
    """The result of a claim that used `turns` turns, and deleted `deleted` of them."""

    claims: list[Claim]
    turns: int
    deleted: int
    #: Whether another claim would find a turn.
    has_more: bool


# Turns that are added or moved at the same time are some nanoseconds apart, to keep their order.
_DUE_BY = f"{{now}} + {MILLISECOND}"
_DUE = f"FROM {{partitions}} AS t WHERE queue = :queue AND turn_at <= {_DUE_BY}"
_MARKED = "FROM {partitions} AS t WHERE queue = :queue AND turn_at < 0"
_MARK_OFFSET = MAX_JOBS + 1
_TASKS = "tasks AS MATERIALIZED (SELECT task FROM {each tasks(task TEXT)} AS k)"
_UNEXPIRED = "(j.expires_at IS NULL OR j.expires_at > {now})"
_READY_OF_TASK = f"""FROM {{jobs}} AS j WHERE j.queue = t.queue AND j.task = k.task
    AND j.partition_key = t.name AND j.state = 'ready' AND {_UNEXPIRED}
    ORDER BY j.rank, j.run_at"""


def _first(value: str, state: str) -> str:
    """`value` of the first job in `state` of the partition whose turn is `t`."""
    jobs = jobs_of("t.queue", "t.name", state)
    return f"(SELECT {value} {jobs} ORDER BY j.partition_position LIMIT 1)"


_NEXT_IN_ORDER = _first(
    f"CASE WHEN j.task IN (SELECT task FROM tasks) AND {_UNEXPIRED} THEN j.id END", "ready"
)
_HAS_OWN_JOB = f"""(SELECT 1 FROM tasks AS k WHERE (SELECT 1 {_READY_OF_TASK} LIMIT 1) = 1
    LIMIT 1) IS NOT NULL"""
_RUNNING = f"(SELECT count(*) {jobs_of('t.queue', 't.name', 'running')})"


def _is_stale(ordered: bool) -> str:
    is_repeated = f"(SELECT 1 {turns_of(':queue', 't.name')} AND p.source < t.source LIMIT 1) = 1"
    ready, delayed = (_first("j.partition_position", state) for state in ("ready", "delayed"))
    is_blocked = f"coalesce({delayed} < {ready}, FALSE)" if ordered else "FALSE"
    return f"""CASE WHEN t.name = '' THEN FALSE WHEN {_first("1", "ready")} IS NULL THEN TRUE
        WHEN {is_repeated} THEN TRUE ELSE {is_blocked} END"""


def _is_usable(ordered: bool, capped: bool) -> str:
    """Whether this worker can use the turn `t`: to claim a job, or to delete the turn."""
    return f"""CASE WHEN t.name = '' THEN {_HAS_OWN_JOB}
        {f"WHEN {_RUNNING} >= :cap THEN FALSE" * capped}
        WHEN {f"{_NEXT_IN_ORDER} IS NOT NULL" if ordered else _HAS_OWN_JOB} THEN TRUE
        ELSE {_is_stale(ordered)} END"""


def _mark(selection: str) -> str:
    return f"""WITH {_TASKS}, selected AS MATERIALIZED ({selection}),
        locked AS MATERIALIZED (
            SELECT id FROM {{partitions}} WHERE id {{in selected}} {{skip_locked}})
        UPDATE {{partitions}} SET turn_at = s.n - {_MARK_OFFSET},
            is_locked = CASE WHEN id IN (SELECT id FROM locked) THEN 1 ELSE 0 END
        FROM (SELECT id AS turn, row_number() OVER (ORDER BY turn_at) AS n FROM selected) AS s
        WHERE id = s.turn AND id {{in selected}} RETURNING 1"""


def _delete_stale(ordered: bool) -> str:
    return f"""WITH stale AS MATERIALIZED (
            SELECT id {_MARKED} AND is_locked = 1 AND {_is_stale(ordered)})
        DELETE FROM {{partitions}} WHERE id {{in stale}} RETURNING 1"""


_MOVE_TO_END = f"""UPDATE {{partitions}} SET turn_at = {{least}}({_DUE_BY}, turn_at + {_MARK_OFFSET}
        + {{greatest}}({{now}}, (SELECT t.turn_at {_DUE} ORDER BY t.turn_at DESC LIMIT 1)))
    WHERE queue = :queue AND turn_at < 0"""
_POSTPONE = f"""WITH waiting AS MATERIALIZED (
        SELECT (SELECT p.id {turns_of(":queue", "w.name")} ORDER BY p.source LIMIT 1) AS id, w.wait
        FROM {{each waits(name TEXT, wait BIGINT)}} AS w)
    UPDATE {{partitions}} AS t SET turn_at = {_DUE_BY} + w.wait
    FROM waiting AS w WHERE t.id = w.id AND t.id {{in waiting}}"""


@cache
def _find_sql(ordered: bool, capped: bool) -> str:
    return (
        f"WITH {_TASKS} SELECT 1 {_DUE} AND {_is_usable(ordered, capped)} ORDER BY turn_at LIMIT 1"
    )


def _take_sql(engine: str, ordered: bool, capped: bool, limited: bool, runs: bool) -> str:
    share = "(SELECT (:wanted + count(*) - 1) / {greatest}(count(*), 1) FROM turns)"
    first_jobs = f"{_READY_OF_TASK} LIMIT {share}"
    if engine == "sqlite":  # It has no lateral joins.
        join = f"{{jobs}} AS h ON h.rowid IN (SELECT j.rowid {first_jobs})"
    else:
        join = f"LATERAL (SELECT j.id, j.rank, j.run_at {first_jobs} {{skip_locked}}) AS h"
    heads = f"""SELECT h.id, t.turn_at, t.free,
            row_number() OVER (PARTITION BY t.turn_at ORDER BY h.rank, h.run_at) AS depth
        FROM turns AS t CROSS JOIN tasks AS k CROSS JOIN {join}"""
    if ordered:
        heads += f""" WHERE t.name = '' UNION ALL
            SELECT {_NEXT_IN_ORDER}, t.turn_at, t.free, 1 FROM turns AS t WHERE t.name <> ''"""
    free = f"{{least}}(:depth, :cap - {_RUNNING})" if capped else ":depth"
    # Position 0 keeps a job that has begun ahead of one whose commit was concurrent with its own.
    return f"""WITH {_TASKS}, turns AS MATERIALIZED (
            SELECT queue, name, turn_at, CASE WHEN name = '' THEN :wanted ELSE {free} END AS free
            {_MARKED} AND NOT {_is_stale(ordered)}),
        best AS MATERIALIZED (SELECT id FROM ({heads}) AS heads WHERE depth <= free
            ORDER BY depth, turn_at LIMIT {claims.claim_limit(limited)}),
        chosen AS MATERIALIZED (
            SELECT id FROM {{jobs}} WHERE id {{in best}} AND state || '' = 'ready' {{skip_locked}})
        {claims.claim_chosen(runs, ", partition_position = 0")}"""


@cache
def _claim_script(engine: str, ordered: bool, capped: bool, limited: bool, runs: bool) -> list[str]:
    first = f"""SELECT id, turn_at {_DUE} AND {_is_usable(ordered, capped)}
        ORDER BY turn_at LIMIT {claims.claim_limit(limited)}"""
    return [
        LOCK_QUEUE,
        _mark(first),
        _take_sql(engine, ordered, capped, limited, runs),
        _delete_stale(ordered),
        _MOVE_TO_END,
        _find_sql(ordered, capped),
    ]


@cache
def _tidy_script(ordered: bool) -> list[str]:
    first = f"SELECT id, queue, name, source, turn_at {_DUE} ORDER BY turn_at LIMIT :count"
    stale = f"SELECT id, turn_at FROM ({first}) AS t WHERE {_is_stale(ordered)}"
    return [LOCK_QUEUE, _mark(stale), _delete_stale(ordered), _MOVE_TO_END]


def _values(subscription: Subscription) -> dict[str, Any]:
    return {
        "queue": subscription.queue,
        "tasks": [(task,) for task in subscription.tasks],
        "cap": subscription.partitions.max_running,
    }


def has_turn(subscription: Subscription) -> Operation[bool]:
    """Finds whether `claim` would find a turn."""
    limits = subscription.partitions
    sql = _find_sql(limits.ordered, limits.max_running is not None)
    return Operation([(sql, _values(subscription))], lambda rows: bool(rows[0]), writes=False)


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
        _, turns, claimed, deleted, _, more = results
        return PartitionClaims(read_claims([claimed]), len(turns), len(deleted), bool(more))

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
