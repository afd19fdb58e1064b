"""`PlanVersion`: registers one version of a workflow in its store, and stores that version's runs.

`Workflow.start` and schedules use it. It protects stored runs from code whose steps have changed
while the version number has not. To *declare* a plan is to add its row to the store.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from seawall.core.waits import Steps
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import (
    batch_in_transaction,
    check_connection,
    connection_to_join,
)
from seawall.stores.sql import Rows, SqlStore
from seawall.work.storage import plans, runs
from seawall.work.storage.operations import Operation
from seawall.work.storage.plans import PlanRow
from seawall.work.storage.schema import RUNS, SCHEMAS
from seawall.work.workflow import journal
from seawall.work.workflow.errors import RunConflict, WorkflowChanged
from seawall.work.workflow.plan import Plan, describe_outline


class PlanVersion:
    """A workflow's plan and version number, as one row of the store's `plans` table.

    The row is written before the first run starts. `WorkflowChanged` is raised instead if the
    version already has runs with other steps.
    """

    def __init__(
        self, store: SqlStore, workflow: str, version: int, plan: Plan, retention: int
    ) -> None:
        self.plan = plan
        self.row = PlanRow(workflow, plan.task, version, plan.outline, retention)
        self._store = store
        # A lazy store can change its database between tests.
        self._checked_in: SqlStore | None = None
        self._declared_in: SqlStore | None = None

    @property
    def _declared(self) -> bool:
        return self._declared_in is self._store.resolve()

    def start(
        self, run_id: str, by: str | None, data: dict[str, Any], how: runs.NewStart, conn: Any
    ) -> Steps[None]:
        """Stores a run whose first entry has `data`, unless it exists with the same input."""
        store, job = self._store, journal.job_of(self.row.workflow, run_id)
        page = journal.opening_page(by, data)
        start = runs.start(job, self.row.workflow, self.row.plan, page, how)
        conn = yield from connection_to_join(store, conn)
        if conn is None:
            yield store.call(partial(self._commit, start, job, data))
            return
        check_connection(store, conn)
        first = []
        if store.engine == "sqlite" and not self._declared:
            # The caller may hold the one write lock, for which another connection would wait.
            yield store.call(self.check)
            first = list(plans.declare([self.row]).statements)
        elif not self._declared:
            # Apart from the caller's transaction, or every other start would wait for its end.
            yield store.call(self._declare)
        while True:
            results = yield from batch_in_transaction(
                store, conn, SCHEMAS, [*first, *start.statements]
            )
            if start.result(results[len(first) :]):
                return
            [earlier] = yield from batch_in_transaction(
                store, conn, SCHEMAS, runs.first_page(job).statements
            )
            if self._is_repeat(earlier, job, data):
                return

    def start_operation(self, run_id: str, by: str | None, data: dict[str, Any]) -> Operation[bool]:
        """Return the operation that adds a run with no options, for a batch of the caller's own.

        This may block, to declare the plan. The result is false if the run was there before.
        """
        if not self._declared:
            self._declare()
        workflow, how = self.row.workflow, runs.NewStart({}, 0, 0, "", is_named=True)
        job, page = journal.job_of(workflow, run_id), journal.opening_page(by, data)
        return runs.start(job, workflow, self.row.plan, page, how)

    def _commit(self, start: Operation[bool], job: str, data: dict[str, Any]) -> None:
        """Store the run in a transaction of its own, unless it exists with the same input."""
        store = self._store
        if not self._declared:
            self._declare()
        for schema in SCHEMAS:
            store.ensure(schema)
        while not start.notifying(store, journal.queue_of(job)).run(store, TIMEOUT):
            if self._is_repeat(runs.first_page(job).run(store, TIMEOUT), job, data):
                return

    def _is_repeat(self, earlier: Rows, job: str, data: dict[str, Any]) -> bool:
        """Whether a run with this id and input exists. False if it has just been deleted.

        Raises `RunConflict` if it has another input.
        """
        for (page,) in earlier:
            inputs = journal.entries_in(page, 0)[0].data["input"], data["input"]
            if (where := self.plan.converters.input_converter.compare(*inputs)) is not None:
                workflow, run_id = journal.run_of(job)
                raise RunConflict(
                    f"workflow {workflow!r} already has a run {run_id!r}, with another input"
                    f"{where}. That run is unchanged; use a new id to start another"
                )
        return bool(earlier)

    def check(self) -> None:
        """Raise `WorkflowChanged` if this version has runs with other steps. It only reads."""
        store = self._store.resolve()
        if self._checked_in is not store and self._store.has(RUNS):
            for error in find_changed(self._store, [self]).values():
                raise error
        self._checked_in = store

    def _declare(self) -> None:
        self.check()
        for schema in SCHEMAS:
            self._store.ensure(schema)
        plans.declare([self.row]).run(self._store, TIMEOUT)
        self._declared_in = self._store.resolve()


def find_changed(
    store: SqlStore, versions: Sequence[PlanVersion]
) -> dict[PlanVersion, WorkflowChanged]:
    """Return an error for each of `versions` whose stored runs have other steps."""
    conflicts = {
        row[:2]: row[2] for row in plans.find_conflicts([each.row for each in versions]).run(store)
    }
    return {
        each: WorkflowChanged(
            f"workflow {each.row.workflow!r} has changed under version {each.row.version}: its "
            f"stored runs have the steps [{describe_outline(conflicts[each.row[:2]])}], and this "
            f"code has [{describe_outline(each.row.outline)}]. Give the new steps a new version, "
            "and keep a worker for the old ones until their runs have ended"
        )
        for each in versions
        if each.row[:2] in conflicts
    }
