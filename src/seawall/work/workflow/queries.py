"""Finds, lists and counts the workflow runs in a store.

`Workflow`, `seawall runs`, the HTTP API and the metrics use these functions. They need none of the
workflows' code, and they block.
"""

from seawall.core.settings import Number
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import require_durable
from seawall.work.ids import Id, check_id
from seawall.work.storage import plans, run_search, runs
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow import journal
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunConflict, RunNotFound
from seawall.work.workflow.run import Run
from seawall.work.workflow.search import RunSummary, search_runs, workflow_names
from seawall.work.workflow.tags import Tags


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
    until = None if before is None else Number(0, 9e9).check("before", before)
    found = search_runs(
        store, workflow=workflow, status=status, tags=tags, until=until, limit=limit
    )
    return found.items


def count_runs(store: Store) -> dict[str, dict[RunStatus, int]]:
    """Return how many runs have each status, for each workflow."""
    sql = require_durable(store, "a workflow")
    names = workflow_names(sql, None)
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
    names = {journal.job_of(name, id): name for name in workflow_names(sql, workflow)}
    lengths = runs.lengths(names).run(sql, TIMEOUT) if names else {}
    found = [name for job, name in names.items() if lengths[job] is not None]
    if len(found) > 1:
        raise RunConflict(f"the workflows {', '.join(found)} each have a run {id!r}; name one")
    if found:
        return Run(sql, found[0], id)
    if workflow is not None and ":" not in workflow:
        raise journal.not_found(journal.job_of(workflow, id))
    raise RunNotFound(f"there is no run {id!r} in the namespace {store.namespace!r}")
