"""The two kinds of schedule: one adds jobs to a queue, and one starts runs of a workflow.

`Task.schedule` and `Workflow.schedule` create them. `Schedule` documents the methods, which a
worker calls to store the jobs of the ticks that are due.
"""

import json
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from seawall.core.errors import ConfigError, QueueFull
from seawall.stores.dialect import Execute
from seawall.work.jobs.new_job import NewJob, new_id
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.events import JobEnqueued
from seawall.work.schedules.schedule import Insert, Schedule, Tick
from seawall.work.schedules.timing import ZONE_KEY, to_datetime
from seawall.work.storage import inserts, schedules
from seawall.work.workflow import journal
from seawall.work.workflow.base import BaseWorkflow

# A transaction holds the locks of its schedules, so it must stay short.
_MAX_JOBS = 100
_MAX_RUNS = 20


class TaskSchedule(Schedule):
    """A schedule whose ticks each add a copy of `job` to `queue`."""

    def __init__(self, queue: BaseQueue, job: NewJob, settings: Mapping[str, Any]) -> None:
        super().__init__(queue.store, queue.name, job.task, 0, job.task, settings)
        if job.key or job.debounce_key or job.at:
            raise ConfigError(
                f"{self.title} cannot have the options key, debounce or at: each tick makes a "
                "job of its own"
            )
        self._queue, self._job = queue, job._replace(id="", metadata=None)
        content = {name: value for name, value in self._job._asdict().items() if value}
        self._declare(queue.schedules, queue.title, content)
        if self.settings.tz is not None:
            self._job = self._job._replace(metadata=json.dumps({ZONE_KEY: self.settings.tz}))

    @property
    def batch_size(self) -> int:
        # A batch is stored whole or not at all, so a large one might never fit under `max_depth`.
        return _MAX_JOBS if self._queue.settings.max_depth is None else 1

    def new_job_id(self, tick: int) -> str:
        return new_id()

    def prepare(self, ticks: Sequence[Tick]) -> Insert:
        return self._insert

    def committed(self, tick: Tick) -> None:
        if self._queue.has_routine_listeners:
            self._queue.emit(JobEnqueued, tick.job, self.task)

    def _insert(self, execute: Execute, ticks: Sequence[Tick]) -> None:
        jobs = [
            schedule._job._replace(id=job)
            for schedule, _, job, _ in ticks
            if isinstance(schedule, TaskSchedule)
        ]
        queue = self._queue
        add = inserts.add(queue.name, jobs, queue.settings.max_depth, None, queue.settings.ordered)
        if add.run_in(execute).full:
            raise QueueFull(f"{queue.title} is at its max_depth", policy=queue.name)
        schedules.mark_jobs([(t.job, t.time, t.retry_until) for t in ticks]).run_in(execute)


class WorkflowSchedule(Schedule):
    """A schedule whose ticks each start a run of `workflow` with `input`."""

    def __init__(self, workflow: BaseWorkflow, input: Any, settings: Mapping[str, Any]) -> None:
        name, version = workflow.name, workflow.settings.version
        super().__init__(workflow.store, WORKFLOW_PREFIX + name, "", version, name, settings)
        content = workflow.start_data(input)["input"]
        self._workflow, self._input = workflow, deepcopy(input)
        self._declare(workflow.schedules, workflow.title, content)

    @property
    def batch_size(self) -> int:
        return _MAX_RUNS

    def new_job_id(self, tick: int) -> str:
        # The random part keeps it apart from the ids that users give to `start`.
        run_id = f"{self.name[:200]}-{to_datetime(tick):%Y%m%dT%H%M%SZ}-{os.urandom(4).hex()}"
        return journal.job_of(self._workflow.name, run_id)

    def prepare(self, ticks: Sequence[Tick]) -> Insert:
        starts = {}
        for schedule, time, job, _ in ticks:
            if isinstance(schedule, WorkflowSchedule):
                workflow, (_, run_id) = schedule._workflow, journal.run_of(job)
                data = workflow.start_data(schedule._input) | {"scheduled_for": time}
                if schedule.settings.tz is not None:
                    data["tz"] = schedule.settings.tz
                starts[job] = workflow.plan_version.start_operation(run_id, schedule.title, data)

        def insert(execute: Execute, accepted: Sequence[Tick]) -> None:
            for tick in accepted:
                starts[tick.job].run_in(execute)

        return insert
