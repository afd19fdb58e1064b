"""`Workflow`, on which users declare steps and start runs."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from seawall.core.durations import DurationLike
from seawall.core.waits import Steps, block, wait
from seawall.work import hooks
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.queues.settings import Name
from seawall.work.source import Runner, RunnerHost, Source
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.queries import RunSummary, find_run, list_runs
from seawall.work.workflow.run import Run
from seawall.work.workflow.scheduler import Scheduler
from seawall.work.workflow.settings import StepKeywords
from seawall.work.workflow.steps import Step

R = TypeVar("R")

_NAME = Name()


class Workflow(BaseWorkflow, Source):
    """A durable list of steps, each with an optional undo. This is also known as a saga.

    A run ends with all its steps done, with all of them undone, or waiting for a person to act.
    Declare the steps with `step`, `start` runs from any process, and give the workflow to a
    `Worker`.
    """

    @overload
    def step(self, fn: Callable[[StepContext], R], /) -> Step[R]: ...
    @overload
    def step(
        self, /, **settings: Unpack[StepKeywords]
    ) -> Callable[[Callable[[StepContext], R]], Step[R]]: ...
    def step(self, fn: Any = None, /, **settings: Any) -> Any:
        """Declare the next step: a plain or async function that takes a `StepContext`."""
        declare = partial(self._builder.add_step, settings)
        return declare if fn is None else declare(fn)

    def start(
        self,
        input: Any = None,
        *,
        id: str | None = None,
        deadline: DurationLike | None = None,
        by: str | None = None,
        conn: Any = None,
    ) -> Run:
        """Start a run. It is on disk when this returns, or when `conn` commits.

        `input` is a JSON value. The same `id` with the same input returns the existing run; with
        another input it raises `RunConflict`. `deadline` replaces the workflow's for this run.
        """
        return block(self._start(input, id, deadline, by, conn))

    async def start_async(
        self,
        input: Any = None,
        *,
        id: str | None = None,
        deadline: DurationLike | None = None,
        by: str | None = None,
        conn: Any = None,
    ) -> Run:
        """Like `start`, for a coroutine."""
        return await wait(self._start(input, id, deadline, by, conn))

    def get(self, id: str) -> Run:
        """Return the run with this id, of any version, or raise `RunNotFound`."""
        return find_run(self.store, id, workflow=self.name)

    async def get_async(self, id: str) -> Run:
        """Like `get`, for a coroutine."""
        return await wait(self.store.steps(partial(self.get, id)))

    def runs(self, status: RunStatus | str | None = None, limit: int = 100) -> list[RunSummary]:
        """List the newest runs, of any version."""
        return list_runs(self.store, workflow=self.name, status=status, limit=limit)

    def _start(
        self, input: Any, id: str | None, deadline: DurationLike | None, by: str | None, conn: Any
    ) -> Steps[Run]:
        store, queue, plan_version = self.store, WORKFLOW_PREFIX + self.name, self.plan_version
        data = self.start_data(input, deadline)
        # Ids that rise with time keep new rows together in the indexes.
        run_id = f"{self.clock.wall() // 1000:014x}{os.urandom(6).hex()}" if id is None else id
        _NAME.check("id", run_id)
        if by is not None:
            _NAME.check("by", by)
        if hooks.installed and (metadata := hooks.metadata_for(queue, "start")):
            data["metadata"] = json.loads(metadata)
        yield from plan_version.start(run_id, by, data, conn)
        return Run(store, self.name, run_id)

    def create_runner(self, host: RunnerHost) -> Runner:
        plan, title = self._builder.plan, f"{self.title}, version {self.settings.version},"
        functions = [action.fn for action in plan.actions.values()]
        owner = (self.store.description, self.store.namespace, plan.task)
        host.executor.require_unique(owner, {title: functions})
        return Scheduler(self, host)

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r} version={self.settings.version}>"
