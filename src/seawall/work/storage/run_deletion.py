"""The SQL that deletes workflow runs. These functions block.

`Run.delete` calls `delete`. One elected worker calls `prune`, for runs that ended longer ago than
their *retention*. A run's *children* are the runs that its steps have started. A *plan* is one
version of a workflow (`plans.py`).

A run is deleted in one transaction, with its job, journal, tags and messages. Its children become
*orphans* in that transaction, and later transactions delete them. So no transaction is large. A
child is never deleted before its parent, so a run that still exists has all its children.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from seawall.core.audit import NewEntry
from seawall.stores import audit_sql, leases
from seawall.stores.sql import SqlStore, Statement
from seawall.work.storage import messages
from seawall.work.storage.locks import FREE_OF_WANTED, IN_LOCK_ORDER, LOCK
from seawall.work.storage.operations import WORKER_TIMEOUT

#: The `parent` of a run whose parent has been deleted.
ORPHAN = ""
#: The runs that one transaction deletes.
BATCH_SIZE = 200
_MAX_NEW_ORPHANS = 10_000
_PLANS_PRUNED_AT_ONCE = 10

_WITH_STALE_RUNS = f"""SELECT workflow, plan, retention FROM {{plans}} AS p WHERE (
        SELECT ended_at FROM {{runs}} AS r WHERE r.workflow = p.workflow AND r.plan = p.plan
        AND ended_at IS NOT NULL ORDER BY ended_at LIMIT 1) <= {{now}} - retention
    LIMIT {_PLANS_PRUNED_AT_ONCE}"""
_CHILDREN = "(SELECT count(*) FROM {runs} AS c WHERE c.parent = r.job)"
# A child that has ended can go on again: a step that timed out may succeed late, and need an undo.
# The parent may not know that yet, and must be kept until the child has ended again.
_NO_OPEN_CHILD = """(SELECT 1 FROM {runs} AS c WHERE c.parent = %s
    AND c.status NOT IN ('completed', 'compensated') LIMIT 1) IS NULL"""
_IS_OVER = f"""(SELECT state FROM {{jobs}} WHERE id = r.job) = 'succeeded'
    AND {_NO_OPEN_CHILD % "r.job"}"""
_STALE = f"""SELECT job, {_CHILDREN} FROM {{runs}} AS r WHERE workflow = :workflow AND plan = :plan
    AND ended_at <= {{now}} - :retention AND {_IS_OVER} ORDER BY ended_at LIMIT :limit"""
_ORPHANS = f"""SELECT job, {_CHILDREN} FROM {{runs}} AS r WHERE parent = '{ORPHAN}' AND {_IS_OVER}
    LIMIT {BATCH_SIZE}"""
_STANDING = "SELECT status, parent FROM {runs} WHERE job = :job"

# Whoever changes a run's row holds its job, so that workers know to pass over it.
_LOCK_CHILDREN = f"""WITH children AS (SELECT job AS id FROM {{runs}} WHERE parent = :job)
    SELECT 1 FROM {{jobs}} WHERE id {{in children}} {IN_LOCK_ORDER}"""
_DELETE_JOBS = f"""{FREE_OF_WANTED} DELETE FROM {{jobs}} WHERE id {{in free}}
    AND state || '' = 'succeeded' AND {_NO_OPEN_CHILD % "id"} AND %s RETURNING 1"""
_DELETE_STALE = _DELETE_JOBS % f"finished_at + :retention <= {{now}} AND {leases.CURRENT}"
_DELETE_ORPHANS = _DELETE_JOBS % f"(SELECT parent FROM {{runs}} WHERE job = id) = '{ORPHAN}'"
# The same text as `workflow.actions.revision_of` makes.
_REVISION = "(CAST(length AS TEXT) || '-' || CAST(updated_at AS TEXT))"
_DELETE_UNLESS_CHILD = _DELETE_JOBS % (
    f"""(SELECT 1 FROM {{runs}} WHERE job = id AND coalesce(parent, '{ORPHAN}') = '{ORPHAN}'
        AND coalesce(:seen, {_REVISION}) = {_REVISION}) = 1"""
)
# The runs that have just lost their job. Their row in `runs` marks them, so it is deleted last. An
# id with no such row keeps its messages: they are signals for a future run with that id.
_GONE = """WITH gone AS MATERIALIZED (SELECT id FROM {each wanted(id TEXT)} AS w
    WHERE (SELECT 1 FROM {jobs} AS j WHERE j.id = w.id) IS NULL
    AND (SELECT 1 FROM {runs} WHERE job = w.id) = 1)"""
_JUST_DELETED = """(SELECT 1 FROM {jobs} WHERE id = :job) IS NULL
    AND (SELECT 1 FROM {runs} WHERE job = :job) = 1"""
_DELETE_THE_REST = (
    f"{_GONE} UPDATE {{runs}} SET parent = '{ORPHAN}' WHERE parent {{in gone}}",
    *(
        f"{_GONE} DELETE FROM {{{table}}} WHERE job {{in gone}}"
        for table in ("journal", "run_tags", "messages", "runs")
    ),
)


def delete(store: SqlStore, job: str, revision: str | None, entry: NewEntry) -> bool:
    """Deletes a run and its descendants, and writes the audit `entry`.

    Returns false unless the run has ended, has no parent, and has the `revision`, if one is given.
    """
    store.ensure(audit_sql.SCHEMA)
    audit = audit_sql.record(entry, _JUST_DELETED, {"job": job}).statements
    values = {"seen": revision, "job": job}
    if not _delete(store, _DELETE_UNLESS_CHILD, [job], values, audit, (LOCK, _LOCK_CHILDREN)):
        return False
    while _delete_orphans(store):
        pass
    return True


def status_and_parent(store: SqlStore, job: str) -> tuple[Any, ...] | None:
    """Returns the status of a run and the job of its parent, if the run exists."""
    return next(iter(store.read(_STANDING, {"job": job})), None)


def prune(store: SqlStore, term: tuple[str, int]) -> bool:
    """Deletes some orphans, expired signals, and runs past their own version's retention.

    `term` is the name and fence of the caller's election. Runs past their retention are deleted
    only while it is the leader. Returns whether more may be left.
    """
    more = bool(_delete_orphans(store)) | messages.drop_expired(store)
    found = store.read(_WITH_STALE_RUNS, timeout=WORKER_TIMEOUT)
    for workflow, plan, retention in found:
        values = {"workflow": workflow, "plan": plan, "retention": retention}
        values.update(limit=BATCH_SIZE // len(found), term_name=term[0], term_fence=term[1])
        stale = store.read(_STALE, values, timeout=WORKER_TIMEOUT)
        more |= bool(_delete(store, _DELETE_STALE, _with_few_children(stale), values))
    return more


def _delete_orphans(store: SqlStore) -> int:
    orphans = store.read(_ORPHANS, timeout=WORKER_TIMEOUT)
    return _delete(store, _DELETE_ORPHANS, _with_few_children(orphans), {})


def _with_few_children(runs: Sequence[tuple[Any, ...]]) -> list[str]:
    """Returns the jobs of the first run, and of more while their children are few in all."""
    jobs: list[str] = []
    total = 0
    for job, children in runs:
        total += children
        if jobs and total > _MAX_NEW_ORPHANS:
            break
        jobs.append(job)
    return jobs


def _delete(
    store: SqlStore,
    first: str,
    jobs: Sequence[str],
    more: Mapping[str, Any],
    audit: Sequence[Statement] = (),
    locks: Sequence[str] = (),
) -> int:
    """Delete `jobs` with the statement `first`, and then their runs' rows. Returns how many.

    A job that is locked is left, unless the statements `locks` wait for it.
    """
    if not jobs:
        return 0
    values = {**more, "wanted": [(job,) for job in jobs]}
    statements: list[Statement] = [*((sql, values) for sql in (*locks, first)), *audit]
    statements += [(sql, values) for sql in _DELETE_THE_REST]
    return len(store.batch(statements, timeout=WORKER_TIMEOUT)[len(locks)])
