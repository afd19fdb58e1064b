"""Finding runs in a store, without their workflows' code."""

from dataclasses import dataclass, field
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.settings import Choice, Integer, Number
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore, require_durable
from seawall.work.ids import Id, check_id
from seawall.work.queues.settings import Name
from seawall.work.storage import plans, run_search, runs
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow import journal
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunConflict, RunNotFound
from seawall.work.workflow.run import Run
from seawall.work.workflow.tags import Tags, check_tags


@dataclass(frozen=True, slots=True)
class RunSummary:
    """A run in a list of runs.

    `stranded` means that it is unfinished, and no worker has its version.
    """

    workflow: str
    id: str
    version: int
    status: RunStatus
    started_at: float
    updated_at: float
    awaiting: list[str]
    errors: list[str]
    stranded: bool
    tags: dict[str, str] = field(default_factory=dict)


def list_runs(
    store: Store,
    *,
    workflow: str | None = None,
    status: RunStatus | str | None = None,
    tags: Tags | None = None,
    limit: int = 100,
    before: float | None = None,
) -> list[RunSummary]:
    """List runs, newest first. With `tags`, list only those that have all of them.

    For the next page, pass the last one's `started_at` as `before`.
    """
    sql = require_durable(store, "a workflow")
    statuses = list(RunStatus) if status is None else [Choice(*RunStatus).check("status", status)]
    limit, until = Integer(1, 100_000).check("limit", limit), 2**63 - 1
    if before is not None:
        # Seconds as a float are exact only to about a quarter of a microsecond.
        until = int(Number(0, 9e9).check("before", before) * SECOND) - 500
    wanted, names = check_tags(tags), _workflows(sql, workflow)
    if wanted:
        only = None if status is None else str(statuses[0])
        rows = run_search.newest_tagged(sql, names, wanted, only, until, limit)
    else:
        rows = run_search.newest(sql, names, statuses, until, limit)
    versions = plans.versions(sql) if rows else {}
    # A run that moved on between two of the reads may be there twice.
    latest = {row[1]: row for row in sorted(rows, key=lambda row: row[4])}
    newest = sorted(latest.values(), key=lambda row: row[:2], reverse=True)[:limit]
    tags_of = run_search.tags_of(sql, [row[1] for row in newest])
    return [_summary(row, versions, tags_of[row[1]]) for row in newest]


def count_runs(store: Store) -> dict[str, dict[RunStatus, int]]:
    """Return how many runs have each status, for each workflow."""
    sql = require_durable(store, "a workflow")
    names = _workflows(sql, None)
    return {
        name: {status: found.get(status, 0) for status in RunStatus}
        for name, found in zip(names, run_search.count(sql, names), strict=True)
    }


def stranded_versions(store: Store) -> list[tuple[str, int]]:
    """Return the workflows and versions that have runs ready, and no worker."""
    sql = require_durable(store, "a workflow")
    found = plans.stranded(sql) if is_used(sql, RUNS, TIMEOUT) else []
    return sorted({(workflow, version) for workflow, version in found})


def find_run(store: Store, id: Id, *, workflow: str | None = None) -> Run:
    """Return the run with this id, or raise `RunNotFound`.

    `workflow` is needed only if several workflows have a run with this id.
    """
    sql = require_durable(store, "a workflow")
    id = check_id("id", id)
    names = {journal.job_of(name, id): name for name in _workflows(sql, workflow)}
    lengths = runs.lengths(names).run(sql, TIMEOUT) if names else {}
    found = [name for job, name in names.items() if lengths[job] is not None]
    if len(found) > 1:
        raise RunConflict(f"the workflows {', '.join(found)} each have a run {id!r}; name one")
    if found:
        return Run(sql, found[0], id)
    if workflow is not None and ":" not in workflow:
        raise journal.not_found(journal.job_of(workflow, id))
    raise RunNotFound(f"there is no run {id!r} in the namespace {store.namespace!r}")


def _workflows(store: SqlStore, only: str | None) -> list[str]:
    if not is_used(store, RUNS, TIMEOUT):
        return []
    if only is not None:
        return [] if ":" in Name().check("workflow", only) else [only]
    return plans.workflows(store)


def _summary(
    row: tuple[Any, ...], versions: dict[tuple[str, str], tuple[int, bool]], tags: dict[str, str]
) -> RunSummary:
    started_at, job, plan, stored_status, updated_at, awaiting, trouble = row
    workflow, run_id = journal.run_of(job)
    version, unserved = versions[workflow, plan]
    status = RunStatus(stored_status)
    return RunSummary(
        workflow,
        run_id,
        version,
        status,
        started_at / SECOND,
        updated_at / SECOND,
        journal.decode_list(awaiting),
        journal.decode_list(trouble),
        unserved and not status.is_final,
        tags,
    )
