"""`WorkflowService`: the periodic work that a worker does for all its workflows in one store.

The worker's poller calls `maintain` about twice a second. It records which plans the worker has,
takes part in the election of the supervisor, and wakes runs that have received a signal.
"""

from collections.abc import Container

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.stores import leases
from seawall.stores.sql import SqlStore
from seawall.work.source import Runner
from seawall.work.storage import messages, plans
from seawall.work.storage.operations import Batch
from seawall.work.storage.schema import RUNS
from seawall.work.workflow import journal, plan_version
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.plan_version import PlanVersion
from seawall.work.workflow.supervisor import Supervisor

#: How often a worker registers its plans. A registration is valid for three times as long.
REGISTER_INTERVAL = 5 * SECOND


class WorkflowService:
    """The `Service` that registers the worker's plans in the store, and runs its `Supervisor`.

    A workflow whose steps have changed under the same version is not run, but the others are. It
    starts to run if the runs with the other steps are deleted.
    """

    def __init__(self, store: SqlStore, worker: str) -> None:
        self._store, self._worker = store, worker
        self._workflows: list[BaseWorkflow] = []
        self._claimed: list[Container[str]] = []
        self._unchecked: dict[PlanVersion, Runner] = {}
        self._served: list[PlanVersion] = []
        self._supervisor: Supervisor | None = None
        self._register_at = 0

    def add(self, workflow: BaseWorkflow, runner: Runner, claimed: Container[str]) -> None:
        """Add a workflow. `claimed` always has the job ids of the runs that `runner` holds."""
        self._claimed.append(claimed)
        self._workflows.append(workflow)
        self._unchecked[workflow.plan_version] = runner

    def maintain(self) -> None:
        if SYSTEM_CLOCK.now() >= self._register_at:
            for schema in (RUNS, leases.SCHEMA):
                self._store.ensure(schema)
            self._register_plans()
            self._register_at = SYSTEM_CLOCK.now() + REGISTER_INTERVAL
        if self._supervisor is None:
            if not self._served:
                return
            self._supervisor = Supervisor(self._store, self._worker, self._workflows, self._is_own)
            self._supervisor.campaign.start()
            self._supervisor.await_election()
        self._supervisor.stand_in()
        if any(version.plan.takes_messages for version in self._served):
            self._announce_signals()

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if self._supervisor is not None:
            self._supervisor.pause_sweeps()

    def close(self) -> None:
        if self._supervisor is not None:
            self._supervisor.campaign.stop()

    def _announce_signals(self) -> None:
        """Wake the runs whose messages were sent without a lock on them."""
        store = self._store
        for jobs in messages.find_unannounced(store):
            queues = {journal.queue_of(job) for job in jobs}
            messages.announce(jobs).notifying(store, *queues).run(store)

    def _is_own(self, job: str) -> bool:
        """Whether this worker holds the run whose job id is `job`."""
        return any(job in claimed for claimed in self._claimed)

    def _register_plans(self) -> None:
        """Check the plans that are new to this worker, and record that it serves the valid ones."""
        unchecked = self._unchecked
        errors = plan_version.find_changed(self._store, list(unchecked)) if unchecked else {}
        for version, error in errors.items():
            if unchecked[version].error is None:
                log.error("this worker will not run a workflow: %s", error)
            unchecked[version].error = error
        new = [version for version in unchecked if version not in errors]
        batch = Batch()
        if new:
            # A parent may start children whose own workers have never run.
            children = [each.plan_version for it in new for each in it.plan.child_workflows]
            batch.add(plans.declare(list({it.row[:2]: it.row for it in new + children}.values())))
        if rows := {each.row[:2]: each.row for each in (*self._served, *new)}:
            batch.add(plans.serve(list(rows.values()), 3 * REGISTER_INTERVAL))
            batch.send(self._store)
        for version in new:
            unchecked.pop(version).error = None
        self._served += new
