"""`Queue`: the durable job queue on which users declare tasks.

Users decorate functions with `@queue.task`, enqueue jobs through those tasks, and give the queue to
a `Worker`. `BaseQueue` has the methods that inspect and manage jobs.
"""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, Instance, declared
from seawall.core.waits import Steps, block, wait
from seawall.election import Term
from seawall.policies import Retry
from seawall.stores.base import Store
from seawall.work.ids import NAME, Id, check_id
from seawall.work.jobs.claims import MAX_TASKS
from seawall.work.jobs.new_job import NewJob, new_id
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.celery_names import reject_celery_settings
from seawall.work.queues.job import Job
from seawall.work.queues.producer import EnqueueOptions, Producer
from seawall.work.queues.runner import QueueRunner
from seawall.work.queues.settings import QueueKeywords, TaskSettings
from seawall.work.queues.task import PreparedJob, Task, Tasks
from seawall.work.source import Runner, RunnerHost, Source

P = ParamSpec("P")
R = TypeVar("R")


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Task[P, R, R]: ...


class Queue(BaseQueue, Source):
    """A durable job queue. Jobs wait in `store` until a worker runs them, at least once each.

    Queues with the same name in the same store are one queue. Each process enforces the limits that
    it was given. So define the queue once, in a module that producers and workers both import.
    """

    def __init__(self, name: str, store: Store, **settings: Unpack[QueueKeywords]) -> None:
        super().__init__(name, store, **settings)
        self._tasks: dict[str, Task[Any, Any, Any]] = {}
        self._task_keywords: dict[str, Mapping[str, Any]] = {}
        self._producer = Producer(self)
        self.follow_configuration(self.settings)

    @property
    def tasks(self) -> Tasks:
        """The tasks that this process knows, by name."""
        return MappingProxyType(self._tasks)

    @overload
    def task(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def task(self, fn: Callable[P, R], /) -> Task[P, R, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        complete_by: DurationLike | None = None,
        isolation: Literal["thread", "process"] = ...,
    ) -> _Decorator: ...
    def task(self, fn: Any = None, /, *, name: str | None = None, **settings: Any) -> Any:
        """Make a plain or async function a task of this queue.

        Stored jobs find it by `name`, which is the function's own unless given. `retry`,
        `complete_by` and `isolation` replace the queue's.
        """
        if fn is None:
            return partial(self.task, name=name, **settings)
        if not callable(fn):
            raise ConfigError("queue.task takes a function; to name it, write queue.task(name=...)")
        name = NAME.check("the name of a task", name or getattr(fn, "__name__", None))
        if name in self._tasks:
            raise ConfigError(f"{self.title} already has a task {name!r}; give this one a name=")
        if len(self._tasks) >= MAX_TASKS:
            raise ConfigError(f"{self.title} has {MAX_TASKS} tasks, the most that one can have")
        reject_celery_settings(name, settings)
        own = self._task_settings(name, settings)
        self._tasks[name] = task = Task[Any, Any, Any](self._producer, fn, name, own)
        self._task_keywords[name] = settings
        return task

    def enqueue_many(
        self,
        jobs: Iterable[PreparedJob],
        *,
        wait: DurationLike = 0,
        conn: Any = None,
        term: Term | None = None,
    ) -> list[Job[Any]]:
        """Store jobs from `task.prepare(...)`, all in one commit or none at all."""
        return block(self._put(jobs, wait=wait, conn=conn, term=term))

    async def enqueue_many_async(
        self, jobs: Iterable[PreparedJob], **options: Any
    ) -> list[Job[Any]]:
        """Like `enqueue_many`, for a coroutine."""
        return await wait(self._put(jobs, **options))

    def get(self, id: Id) -> Job[Any]:
        """Return a handle on the job with this id. This does not query the store."""
        return Job(self, check_id("id", id))

    def _put(
        self,
        jobs: Iterable[PreparedJob],
        *,
        wait: DurationLike = 0,
        conn: Any = None,
        term: Term | None = None,
    ) -> Steps[list[Job[Any]]]:
        options = EnqueueOptions.checked(self, Duration().check("wait", wait), conn, term)
        return self._producer.put(map(self._new_job, jobs), options)

    def _new_job(self, prepared: PreparedJob) -> NewJob:
        if Instance(PreparedJob).check("a job", prepared).queue is not self:
            raise ConfigError(f"a job for {prepared.queue.title} cannot be put in {self.title}")
        # Its own id each time, so that a prepared job can be enqueued twice.
        return prepared.job._replace(id=new_id())

    def on_settings_changed(self) -> None:
        for name, given in list(self._task_keywords.items()):
            self._tasks[name].settings = self._task_settings(name, given)

    def _task_settings(self, name: str, given: Mapping[str, Any]) -> TaskSettings:
        inherited = {each: getattr(self.settings, each) for each in declared(TaskSettings)}
        return TaskSettings.build(f"task {name!r}", given, base=TaskSettings(**inherited))

    def create_runner(self, host: RunnerHost) -> Runner:
        if not self._tasks:
            raise ConfigError(f"{self.title} has no task; import the module that defines them")
        functions = {f"{task._title} of {self.title}": task.fn for task in self._tasks.values()}
        host.executor.require_unique((self.store.description, self.store.namespace), functions)
        return QueueRunner(self, self._tasks, host)

    def __repr__(self) -> str:
        return f"<Queue {self.name!r} in {self.store.label}>"
