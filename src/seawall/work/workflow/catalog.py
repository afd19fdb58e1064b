"""The lists of steps that a store has seen, which of them a worker serves, and their upkeep."""

from typing import Any, NamedTuple

from seawall.core.durations import SECOND
from seawall.election.term import Term
from seawall.stores import leases
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.workflow.errors import WorkflowChanged
from seawall.work.workflow.journal import SCHEMA, TIMEOUT
from seawall.work.workflow.plan import Plan, sketch

#: A worker says this often that it serves a plan, and is believed for three times as long.
SERVE_EVERY = 5 * SECOND
#: The runs that one of the supervisor's statements takes on.
SWEEP_SIZE = 200

_ADD = """INSERT INTO {plans} VALUES (:workflow, :plan, :version, :outline, :retention, %s)
    ON CONFLICT (workflow, plan) DO %s"""
_DECLARE = _ADD % ("0", "NOTHING")
_SERVE = _ADD % (
    f"{{now}} + {3 * SERVE_EVERY}",
    "UPDATE SET served_until = excluded.served_until, retention = excluded.retention",
)
_USED = "EXISTS (SELECT 1 FROM {runs} AS r WHERE r.workflow = :workflow AND r.plan = %s)"
_OTHERS = """SELECT plan, outline FROM {plans}
    WHERE workflow = :workflow AND version = :version AND plan <> :plan"""
_IS_USED = "SELECT 1 WHERE " + _USED % ":plan"

_QUEUE = f"'{WORKFLOW_PREFIX}' || p.workflow"
_TROUBLED = f"""SELECT id, fence, worker, CASE WHEN lease_until <= {{now}} THEN 1 ELSE 0 END
    FROM {{jobs}} WHERE state = 'running' AND queue IN (SELECT {_QUEUE} FROM {{plans}} AS p)
    AND (lease_until + :age <= {{now}}
        OR (SELECT due FROM {{runs}} WHERE job = id) + :leeway + :age <= {{now}})
    LIMIT {SWEEP_SIZE}"""
# Nobody promotes the delayed jobs of a workflow that has no worker at all.
_STRANDED = f"""SELECT workflow, version FROM {{plans}} AS p WHERE served_until < {{now}} AND (
    EXISTS (SELECT 1 FROM {{jobs}} WHERE queue = {_QUEUE} AND task = p.plan AND state = 'ready')
    OR EXISTS (SELECT 1 FROM {{jobs}} WHERE queue = {_QUEUE} AND task = p.plan
        AND state = 'delayed' AND run_at <= {{now}}))"""
_RETENTIONS = "SELECT workflow, max(retention) FROM {plans} GROUP BY workflow"
_STALE = f"""SELECT id FROM {{jobs}} WHERE queue = :queue AND state = 'succeeded'
    AND finished_at <= {{now}} - :retention LIMIT {SWEEP_SIZE}"""
_LISTED = "WITH stale AS (SELECT id FROM {each stale(id TEXT)} AS s)"
_GONE = "job {in stale} AND (SELECT 1 FROM {jobs} WHERE id = job) IS NULL"
_PRUNE = (
    f"""{_LISTED} DELETE FROM {{jobs}} WHERE id {{in stale}} AND state || '' = 'succeeded'
        AND finished_at + :retention <= {{now}} AND {leases.CURRENT}""",
    f"{_LISTED} DELETE FROM {{runs}} WHERE {_GONE}",
    f"{_LISTED} DELETE FROM {{journal}} WHERE {_GONE}",
)


class Listing(NamedTuple):
    """One workflow's row in the catalog."""

    workflow: str
    version: int
    plan: Plan
    retention: int

    def check(self, store: SqlStore) -> None:
        """Raise `WorkflowChanged` if this version's runs in the store have other steps."""
        if not store.has(SCHEMA):
            return
        values = self._values()
        for other, outline in store.read(_OTHERS, values):
            # Two lists that began at the same moment both have runs, and both need their workers.
            if store.read(_IS_USED, {**values, "plan": other}) and not store.read(_IS_USED, values):
                raise WorkflowChanged(
                    f"workflow {self.workflow!r} has changed under version {self.version}: its "
                    f"stored runs have the steps [{sketch(outline)}], and this code has "
                    f"[{sketch(self.plan.outline)}]. Give the new steps a new version, and keep "
                    "a worker for the old ones until their runs have ended"
                )

    def declaration(self) -> Statement:
        return _DECLARE, self._values()

    def serve(self, store: SqlStore) -> None:
        store.execute(_SERVE, self._values(), timeout=TIMEOUT)

    def _values(self) -> dict[str, Any]:
        return {**self._asdict(), "plan": self.plan.task, "outline": self.plan.outline}


def troubled(store: SqlStore, leeway: int, age: int) -> Rows:
    """Claims that lapsed, or had an attempt `leeway` overdue, at least `age` ago.

    Gives the job, fence and worker of each, and whether it has lapsed.
    """
    return store.read(_TROUBLED, {"leeway": leeway, "age": age}, timeout=TIMEOUT)


def stranded(store: SqlStore) -> Rows:
    """The workflows and versions that have runs ready, and no worker."""
    return store.read(_STRANDED, timeout=TIMEOUT)


def prune(store: SqlStore, term: Term) -> bool:
    """Delete some runs whose retention has ended. True if more are left."""
    more = False
    for workflow, retention in store.read(_RETENTIONS, timeout=TIMEOUT):
        values = {"queue": WORKFLOW_PREFIX + workflow, "retention": retention}
        if stale := store.read(_STALE, values, timeout=TIMEOUT):
            values |= {"stale": stale, "term_name": term.name, "term_fence": term.fence}
            store.batch([(sql, values) for sql in _PRUNE], timeout=TIMEOUT)
            more = more or len(stale) == SWEEP_SIZE
    return more
