"""What a worker does once for all its workflows in one store."""

from collections.abc import Container

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.stores import leases
from seawall.stores.sql import SqlStore
from seawall.work.source import Runner
from seawall.work.storage import plans
from seawall.work.storage.operations import Batch
from seawall.work.storage.schema import RUNS
from seawall.work.workflow import plan_version
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.plan_version import PlanVersion
from seawall.work.workflow.supervisor import Supervisor

#: A worker says this often that it serves a plan, and is believed for three times as long.
SERVE_INTERVAL = 5 * SECOND


class WorkflowService:
    """A `Service` that tells the store which plans the worker has, and stands for supervisor.

    A workflow whose steps have changed under its version is left out, and the others go on. It
    joins them if the runs with the other steps are deleted.
    """

    def __init__(self, store: SqlStore, worker: str) -> None:
        self._store, self._worker = store, worker
        self._workflows: list[BaseWorkflow] = []
        self._held: list[Container[str]] = []
        self._unchecked: dict[PlanVersion, Runner] = {}
        self._served: list[PlanVersion] = []
        self._supervisor: Supervisor | None = None
        self._serve_at = 0

    def add(self, workflow: BaseWorkflow, runner: Runner, held: Container[str]) -> None:
        """`held` always has the jobs of the runs that `runner` drives."""
        self._held.append(held)
        self._workflows.append(workflow)
        self._unchecked[workflow.plan_version] = runner

    def maintain(self) -> None:
        if SYSTEM_CLOCK.now() >= self._serve_at:
            for schema in (RUNS, leases.SCHEMA):
                self._store.ensure(schema)
            self._serve()
            self._serve_at = SYSTEM_CLOCK.now() + SERVE_INTERVAL
        if self._supervisor is None:
            if not self._served:
                return
            self._supervisor = Supervisor(self._store, self._worker, self._workflows, self._is_own)
            self._supervisor.campaign.start()
            self._supervisor.await_election()
        self._supervisor.stand_in()

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if self._supervisor is not None:
            self._supervisor.hold_off()

    def close(self) -> None:
        if self._supervisor is not None:
            self._supervisor.campaign.stop()

    def _is_own(self, job: str) -> bool:
        return any(job in held for held in self._held)

    def _serve(self) -> None:
        unchecked = self._unchecked
        errors = plan_version.changed(self._store, list(unchecked)) if unchecked else {}
        for listing, error in errors.items():
            if unchecked[listing].error is None:
                log.error("this worker runs none of a workflow's runs: %s", error)
            unchecked[listing].error = error
        new = [listing for listing in unchecked if listing not in errors]
        batch = Batch()
        if new:
            batch.add(plans.declare([listing.row for listing in new]))
        if rows := {each.row[:2]: each.row for each in (*self._served, *new)}:
            batch.add(plans.serve(list(rows.values()), 3 * SERVE_INTERVAL))
            batch.send(self._store)
        for listing in new:
            unchecked.pop(listing).error = None
        self._served += new
