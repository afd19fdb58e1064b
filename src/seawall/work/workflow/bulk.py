"""`apply_to_runs`: retries, cancels or deletes many workflow runs at once.

The HTTP API and `seawall runs` call it, after they have shown the user which runs it will change.
It blocks.
"""

from collections.abc import Sequence

from seawall.core.audit import bulk_action, check_revision
from seawall.stores.sql import SqlStore
from seawall.work.paging import check_action
from seawall.work.workflow.errors import RunConflict, RunNotFound
from seawall.work.workflow.journal import job_of
from seawall.work.workflow.run import Run
from seawall.work.workflow.search import ACTION_STATUSES


def apply_to_runs(
    store: SqlStore,
    action: str,
    runs: Sequence[tuple[str, str, str]],
    *,
    by: str | None = None,
    reason: str | None = None,
) -> list[str]:
    """Retry, cancel or delete runs, each given by workflow, id and revision.

    They share one audit entry. Returns a sentence about each run that it left alone.
    """
    check_action(action, ACTION_STATUSES)
    skipped: list[str] = []
    for _, _, revision in runs:
        check_revision(revision)
    with bulk_action():
        # In one transaction of Django's, each stays locked. All lock in this order.
        for workflow, id, revision in sorted(runs, key=lambda run: job_of(*run[:2])):
            title = f"run {id!r} of workflow {workflow!r}"
            if ":" in workflow:  # It would address a run of another workflow.
                skipped.append(f"{title}: there is no such workflow")
                continue
            apply = getattr(Run(store, workflow, id), action)
            try:
                if apply(by=by, reason=reason, if_revision=revision) is False:
                    skipped.append(f"{title}: it is already being undone")
            except (RunConflict, RunNotFound) as error:
                skipped.append(str(error) if repr(id) in str(error) else f"{title}: {error}")
    return skipped
