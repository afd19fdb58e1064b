"""The SQL of the table `plans`, and the queries with which the supervisor finds lost runs.

A *plan* is the list of steps of one version of a workflow. Its name, `VERSION:HASH`, is the task of
its runs' jobs. A plan is *declared* when its row is added, and *served* while a live worker has it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from seawall.stores.sql import Rows, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage.locks import LEASE_HAS_EXPIRED, NOT_LOCKED_RECENTLY
from seawall.work.storage.operations import WORKER_TIMEOUT, Operation, last_rows, query
from seawall.work.storage.runs import ITEMS_SUFFIX

#: The runs that one of the supervisor's statements takes on.
SWEEP_SIZE = 200


class PlanRow(NamedTuple):
    """A row of `plans`. `retention` is how many nanoseconds a run is kept after it has ended."""

    workflow: str
    plan: str
    version: int
    #: The steps as JSON, without their code. See `workflow/plan.py`.
    outline: str
    retention: int


_GIVEN = "{each given(workflow TEXT, plan TEXT, version BIGINT, outline TEXT, retention BIGINT)}"
# Rows are locked in a fixed order, so that two workers cannot deadlock.
_DECLARE = f"""INSERT INTO {{plans}} (workflow, plan, version, outline, retention, served_until)
    SELECT workflow, plan, version, outline, retention, 0 FROM {_GIVEN} AS g WHERE 1 = 1
    ORDER BY workflow, plan ON CONFLICT (workflow, plan) DO NOTHING"""
_SERVE = """INSERT INTO {plans} (workflow, plan, version, outline, retention, served_until)
    SELECT workflow, plan, 0, '', retention, {now} + :period
    FROM {each given(workflow TEXT, plan TEXT, retention BIGINT)} AS g
    WHERE (SELECT 1 FROM {plans} AS p WHERE p.workflow = g.workflow AND p.plan = g.plan) = 1
    ORDER BY workflow, plan ON CONFLICT (workflow, plan) DO UPDATE
    SET served_until = excluded.served_until, retention = excluded.retention"""
_USED = "(SELECT 1 FROM {runs} AS r WHERE r.workflow = g.workflow AND r.plan = %s LIMIT 1)"
# Two plans that started under one version at the same moment both have runs. Neither counts as
# a conflict, because both need their workers.
_CONFLICTS = f"""SELECT workflow, plan, outline FROM (
        SELECT g.workflow, g.plan, (SELECT p.outline FROM {{plans}} AS p
            WHERE p.workflow = g.workflow AND p.version = g.version AND p.plan <> g.plan
            AND {_USED % "p.plan"} = 1 LIMIT 1) AS outline
        FROM {{each given(workflow TEXT, plan TEXT, version BIGINT)}} AS g) AS g
    WHERE CASE WHEN outline IS NOT NULL THEN {_USED % "g.plan"} IS NULL END"""

_WORKFLOWS = "SELECT DISTINCT workflow FROM {plans} ORDER BY workflow"
_VERSIONS = """SELECT workflow, plan, version, CASE WHEN served_until < {now} THEN 1 ELSE 0 END
    FROM {plans}"""
_PLAN_OF = f"""SELECT version, outline FROM {{runs}} AS r CROSS JOIN {{plans}} AS p
    WHERE job = :job AND p.workflow = replace(r.workflow, '{ITEMS_SUFFIX}', '')
    AND p.plan = r.plan"""

_QUEUE = f"'{WORKFLOW_PREFIX}' || p.workflow"
_STALE_CLAIMS = f"""SELECT id, fence, worker, CASE WHEN {LEASE_HAS_EXPIRED} THEN 1 ELSE 0 END
    FROM {{jobs}} WHERE state = 'running' AND queue >= ''
    AND substr(queue, 1, {len(WORKFLOW_PREFIX)}) = '{WORKFLOW_PREFIX}'
    AND (lease_until + :age <= {{now}} AND {LEASE_HAS_EXPIRED}
        OR (SELECT due FROM {{runs}} WHERE job = id) + :leeway + :age <= {{now}}
            AND {NOT_LOCKED_RECENTLY})
    LIMIT {SWEEP_SIZE}"""
# If a workflow has no worker at all, nobody makes its delayed jobs ready.
_STRANDED = f"""SELECT workflow, version FROM {{plans}} AS p WHERE served_until < {{now}} AND (
    EXISTS (SELECT 1 FROM {{jobs}} WHERE queue = {_QUEUE} AND task = p.plan AND state = 'ready')
    OR EXISTS (SELECT 1 FROM {{jobs}} WHERE queue = {_QUEUE} AND task = p.plan
        AND state = 'delayed' AND run_at <= {{now}}))"""


def declare(plans: Sequence[PlanRow]) -> Operation[Rows]:
    """Adds those of `plans` that are new. A plan is declared before its first run starts."""
    return Operation([(_DECLARE, {"given": plans})], last_rows)


def serve(plans: Sequence[PlanRow], period: int) -> Operation[Rows]:
    """Notes that a worker serves `plans`, which are declared, for the coming `period`."""
    given = [(each.workflow, each.plan, each.retention) for each in plans]
    return Operation([(_SERVE, {"given": given, "period": period})], last_rows)


def find_conflicts(plans: Sequence[PlanRow]) -> Operation[Rows]:
    """Finds those of `plans` whose version has runs with other steps, and none with theirs.

    A row has the workflow, the plan, and the outline of those other steps.
    """
    return query(_CONFLICTS, {"given": [each[:3] for each in plans]}, list)


def workflows(store: SqlStore) -> list[str]:
    """Return the names of all workflows."""
    return [name for (name,) in store.read(_WORKFLOWS)]


def versions(store: SqlStore) -> dict[tuple[str, str], tuple[int, bool]]:
    """By workflow and plan, returns the version and whether no worker serves it."""
    return {row[:2]: (row[2], bool(row[3])) for row in store.read(_VERSIONS)}


def plan_of(store: SqlStore, job: str) -> tuple[int, str] | None:
    """Returns the version and the outline of a run, if it exists."""
    rows = store.read(_PLAN_OF, {"job": job})
    return (rows[0][0], rows[0][1]) if rows else None


def find_expired_or_overdue(leeway: int, age: int) -> Operation[Rows]:
    """Finds claims that expired, or had an attempt `leeway` overdue, at least `age` ago.

    A row has the job, the fence, the worker, and whether the claim has expired.
    """
    return query(_STALE_CLAIMS, {"leeway": leeway, "age": age}, list)


def stranded(store: SqlStore) -> Rows:
    """Returns the workflows and versions that have runs ready, and no worker."""
    return store.read(_STRANDED, timeout=WORKER_TIMEOUT)
