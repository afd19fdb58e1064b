"""`Workflow`: the class on which users declare steps, and with which they start and find runs.

It checks the user's arguments and stores new runs. A `Worker` then calls the steps. `steps.py`
collects the declarations, and `run.py` has the handle that `start` returns.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, Integer
from seawall.core.waits import Steps, block, wait
from seawall.stores.base import Store
from seawall.stores.joined import call_joined
from seawall.work import hooks
from seawall.work.ids import NAME, Id, check_id
from seawall.work.jobs.schema import HIGHEST_PRIORITY, WORKFLOW_PREFIX
from seawall.work.paging import Page
from seawall.work.schedules.schedule import Schedule
from seawall.work.schedules.settings import ScheduleKeywords
from seawall.work.schedules.targets import WorkflowSchedule
from seawall.work.source import Runner, RunnerHost, Source
from seawall.work.storage.runs import NewStart
from seawall.work.unordered import warn_unordered
from seawall.work.workflow import journal, signals
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.queries import find_run, list_runs
from seawall.work.workflow.run import Run, stored_plan
from seawall.work.workflow.scheduler import Scheduler
from seawall.work.workflow.search import RunConditions, RunSearch, RunSummary
from seawall.work.workflow.step_settings import ChildKeywords, StepKeywords
from seawall.work.workflow.steps import Step
from seawall.work.workflow.tags import Tags, check_tags

R = TypeVar("R")

_DELAY = Duration()
_PRIORITY = Integer(-HIGHEST_PRIORITY, HIGHEST_PRIORITY)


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

    def child(self, workflow: "Workflow", /, **settings: Unpack[ChildKeywords]) -> Step[Any]:
        """Declare the next step as a run of `workflow`. The child's result is the step's.

        With `each=`, there is one run for each item of a list. Some worker must have `workflow`.
        """
        if not isinstance(workflow, Workflow):
            raise ConfigError(f"{self.title}: a child must be a Workflow")
        if self.store is not workflow.store and _identity(self.store) != _identity(workflow.store):
            raise ConfigError(f"{self.title}: the child {workflow.name!r} must use the same store")
        return self._builder.add_child(workflow, settings)

    def start(
        self,
        input: Any = None,
        *,
        id: Id | None = None,
        tags: Tags | None = None,
        delay: DurationLike = 0,
        priority: int = 0,
        partition: Id | None = None,
        deadline: DurationLike | None = None,
        by: str | None = None,
        conn: Any = None,
    ) -> Run:
        """Start a run. It is on disk when this returns, or when `conn` commits.

        The same `id` with the same input returns the existing run, unchanged; with another input
        it raises `RunConflict`. `runs` finds the run by its `tags`. Its first step starts no sooner
        than `delay`, and ahead of ready runs with a lower `priority`. The runs of a `partition`
        share its limits. `deadline` replaces the workflow's, and counts from the end of the delay.
        """
        how = _new_start(id, tags, delay, priority, partition)
        return block(self._start(input, id, how, deadline, by, conn))

    async def start_async(
        self,
        input: Any = None,
        *,
        id: Id | None = None,
        tags: Tags | None = None,
        delay: DurationLike = 0,
        priority: int = 0,
        partition: Id | None = None,
        deadline: DurationLike | None = None,
        by: str | None = None,
        conn: Any = None,
    ) -> Run:
        """Like `start`, for a coroutine."""
        how = _new_start(id, tags, delay, priority, partition)
        return await wait(self._start(input, id, how, deadline, by, conn))

    def schedule(self, *, input: Any = None, **settings: Unpack[ScheduleKeywords]) -> Schedule:
        """Start a run with `input` at each tick of `cron` or `every`.

        Call this where the workflow is declared. Any worker that has it runs the schedule.
        """
        return WorkflowSchedule(self, input, settings)

    def signal(
        self,
        id: Id,
        name: str,
        data: Any = None,
        *,
        key: Id | None = None,
        by: str | None = None,
        reason: str | None = None,
        conn: Any = None,
    ) -> None:
        """Send the signal `name` to the run `id`. It is on disk on return, or when `conn` commits.

        It is kept until a step takes it, even if the run has yet to start. A signal with the name
        and `key` of an earlier one changes nothing. Any other raises `RunEnded` if the run has
        ended or is being undone. A signal with a `reason` is also written to the audit trail.
        """
        block(self._signal(id, name, data, key, by, reason, conn))

    async def signal_async(
        self,
        id: Id,
        name: str,
        data: Any = None,
        *,
        key: Id | None = None,
        by: str | None = None,
        reason: str | None = None,
        conn: Any = None,
    ) -> None:
        """Like `signal`, for a coroutine."""
        await wait(self._signal(id, name, data, key, by, reason, conn))

    def get(self, id: Id) -> Run:
        """Return the run with this id, of any version, or raise `RunNotFound`."""
        return block(self._get(id))

    async def get_async(self, id: Id) -> Run:
        """Like `get`, for a coroutine."""
        return await wait(self._get(id))

    def runs(
        self,
        status: RunStatus | str | None = None,
        limit: int = 100,
        *,
        tags: Tags | None = None,
        before: float | None = None,
    ) -> list[RunSummary]:
        """List the newest runs, of any version. With `tags`, only those that have all of them.

        For the next page, pass the last one's `started_at` as `before`.
        """
        return list_runs(
            self.store, workflow=self.name, status=status, tags=tags, limit=limit, before=before
        )

    async def runs_async(
        self,
        status: RunStatus | str | None = None,
        limit: int = 100,
        *,
        tags: Tags | None = None,
        before: float | None = None,
    ) -> list[RunSummary]:
        """Like `runs`, for a coroutine."""
        search = partial(self.runs, status, limit, tags=tags, before=before)
        return await wait(self.store.steps(search))

    def search(
        self,
        *,
        limit: int = 50,
        cursor: str | None = None,
        max_scanned: int | None = None,
        **conditions: Unpack[RunConditions],
    ) -> Page[RunSummary]:
        """Return a page of the runs that fit all of `conditions`, as `search_runs` does."""
        return RunSearch(self.store, self.name, conditions).summaries(limit, cursor, max_scanned)

    def _get(self, id: Id) -> Steps[Run]:
        found = yield from call_joined(self.store, partial(find_run, id=id, workflow=self.name))
        return Run(self.store, self.name, found.id, self)

    def _start(
        self,
        input: Any,
        id: Id | None,
        how: NewStart,
        deadline: DurationLike | None,
        by: str | None,
        conn: Any,
    ) -> Steps[Run]:
        """Store a new run. `start` and `start_async` share these steps."""
        store, queue, plan_version = self.store, WORKFLOW_PREFIX + self.name, self.plan_version
        data = self.start_data(input, deadline)
        # Ids that rise with time keep new rows together in the indexes.
        run_id = f"{self.clock.wall() // 1000:014x}{os.urandom(6).hex()}" if id is None else id
        run_id = check_id("id", run_id)
        for option in ("tags", "delay", "priority", "partition"):
            if value := getattr(how, option):
                data[option] = value
        if by is not None:
            NAME.check("by", by)
        if self.settings.ordered and not how.partition:
            warn_unordered(self.title, "run")
        if hooks.installed and (metadata := hooks.metadata_for(queue, "start")):
            data["metadata"] = json.loads(metadata)
        how = how._replace(deadline=data.get("deadline"))
        yield from plan_version.start(run_id, by, data, how, conn)
        return Run(store, self.name, run_id, self)

    def _signal(
        self,
        id: Id,
        name: str,
        data: Any,
        key: Id | None,
        by: str | None,
        reason: str | None,
        conn: Any,
    ) -> Steps[None]:
        """Check and send a signal. `signal` and `signal_async` share these steps."""
        job, outline = journal.job_of(self.name, check_id("id", id)), self.plan_version.plan.outline
        try:
            signals.require_known(self.title, outline, name)
        except ConfigError:
            # The run may be of another version.
            if (other := (yield self.store.call(partial(stored_plan, self.store, job)))) is None:
                raise
            signals.require_known(self.title, other[1], name)
        signal = signals.NewSignal.checked(name, data, self.signal_converter(name), key, by)
        yield from signals.send(self.store, job, signal, conn, reason)

    def create_runner(self, host: RunnerHost) -> Runner:
        plan, title = self._builder.plan, f"{self.title}, version {self.settings.version},"
        functions = [action.fn for action in plan.actions.values()]
        owner = (self.store.description, self.store.namespace, plan.task)
        host.executor.require_unique(owner, {title: functions})
        return Scheduler(self, host)

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r} version={self.settings.version}>"


def _identity(store: Store) -> tuple[str, str]:
    return store.description, store.namespace


def _new_start(
    id: Id | None, tags: Tags | None, delay: DurationLike, priority: int, partition: Id | None
) -> NewStart:
    return NewStart(
        check_tags(tags),
        nanos(_DELAY.check("delay", delay)),
        _PRIORITY.check("priority", priority),
        "" if partition is None else check_id("partition", partition),
        is_named=id is not None,
    )
