"""`Task`: a function that a queue can run, with the methods that enqueue its jobs.

`@queue.task` returns one. A task checks and encodes the arguments of each call. The queue's
`Producer` then stores the job.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
)

from seawall.core.copies import SharedByCopies
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.shapes import Args, Kwargs, Shape, shape_of
from seawall.core.waits import Steps, block, wait
from seawall.election import Term
from seawall.work import hooks
from seawall.work.conversion import ArgumentConverter, Converter
from seawall.work.ids import Id, check_id
from seawall.work.jobs.new_job import NewJob
from seawall.work.payloads import InvalidPayload
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.celery_names import CeleryMethod
from seawall.work.queues.job import Job
from seawall.work.queues.producer import EnqueueOptions, Producer
from seawall.work.queues.settings import JobOptions, TaskSettings
from seawall.work.schedules.schedule import Schedule
from seawall.work.schedules.settings import ScheduleKeywords
from seawall.work.schedules.targets import TaskSchedule

P = ParamSpec("P")
# What a call of the function returns, and its job's result. They differ for a coroutine function.
C = TypeVar("C")
R = TypeVar("R")


class PreparedJob(NamedTuple):
    """A job that `Task.prepare` has checked, for `Queue.enqueue_many`."""

    queue: BaseQueue
    job: NewJob


class Task(SharedByCopies, Generic[P, C, R]):
    """A function declared with `@queue.task`. `enqueue` stores a job that a worker runs later.

    Calling the task directly runs the function at once, with no queue.
    """

    if not TYPE_CHECKING:  # A type checker must still report them as missing.
        delay = CeleryMethod("task.enqueue(...)")
        apply_async = CeleryMethod("task.options(delay=..., at=...).enqueue(...)")

    def __init__(
        self, producer: Producer, fn: Callable[P, C], name: str, settings: TaskSettings
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.queue, self._producer = producer.queue, producer
        self.fn = fn
        self.name = name
        self.settings = settings
        self._title = f"task {name!r}"
        shape = shape_of(fn)
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise ConfigError(f"{self._title} is a {shape.value}, whose body a call would not run")
        self._is_async = shape is Shape.COROUTINE
        self._arguments = ArgumentConverter(fn, self._title)
        self._result = self.queue.result_converters[name] = Converter.of_result(fn)
        self._options = JobOptions()
        self._enqueue_options = EnqueueOptions()
        # The fast path does not warn about a job that lacks the partition that an order needs.
        self._is_plain = not self.queue.settings.ordered

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> C:
        return self.fn(*args, **kwargs)

    def get(self, id: Id) -> Job[R]:
        """Like `Queue.get`, for a job of this task, so that type checkers know its result."""
        return Job(self.queue, check_id("id", id))

    def options(
        self,
        *,
        delay: DurationLike | None = None,
        at: datetime | None = None,
        partition: Id | None = None,
        priority: int | None = None,
        key: Id | None = None,
        debounce: DurationLike | None = None,
        expires: DurationLike | None = None,
        wait: DurationLike | None = None,
        conn: Any = None,
        term: Term | None = None,
    ) -> Self:
        """Return a copy of this task that enqueues jobs with these options.

        With `conn`, a connection to the store's database, a job commits or rolls back with the
        caller's transaction. With `term`, a job is stored only while that leadership term is
        current; otherwise `LeadershipLost` is raised.
        """
        given: dict[str, Any] = {"delay": delay, "at": at, "debounce": debounce, "expires": expires}
        given |= {"partition": partition, "priority": priority, "key": key, "wait": wait}
        chosen = {name: value for name, value in given.items() if value is not None}
        task = copy.copy(self)
        task._is_plain = False
        task._options = JobOptions.build(self._title, chosen, base=self._options)
        task._enqueue_options = EnqueueOptions.checked(
            self.queue,
            task._options.wait,
            self._enqueue_options.conn if conn is None else conn,
            self._enqueue_options.term if term is None else term,
        )
        return task

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job that calls the function with these arguments. It is on disk on return."""
        payload, metadata = self._arguments.encode(args, kwargs), self._metadata()
        if self._is_plain and (job := self._producer.put_plain(self.name, payload, metadata)):
            return job
        return block(self._put([self._options.new_job(self.name, payload, metadata)]))[0]

    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Like `enqueue`, for a coroutine."""
        return (await wait(self._put([self._new_job(args, kwargs)])))[0]

    def enqueue_many(self, calls: Iterable[Any]) -> list[Job[R]]:
        """Store a job for each of `calls`, all in one commit or none at all.

        A tuple is a call's arguments; anything else is its only argument.
        """
        return block(self._put(self._new_jobs(calls)))

    async def enqueue_many_async(self, calls: Iterable[Any]) -> list[Job[R]]:
        """Like `enqueue_many`, for a coroutine."""
        return await wait(self._put(self._new_jobs(calls)))

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> PreparedJob:
        """Check a job without storing it, for a `Queue.enqueue_many` of mixed tasks or options."""
        if self._enqueue_options != EnqueueOptions():
            raise ConfigError("give wait, conn and term to Queue.enqueue_many, not to each job")
        return PreparedJob(self.queue, self._new_job(args, kwargs))

    def schedule(
        self,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **settings: Unpack[ScheduleKeywords],
    ) -> Schedule:
        """Make a job with these arguments at each tick of `cron` or `every`.

        Call this where the task is declared. Any worker that has the task runs the schedule.
        """
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
            raise ConfigError(
                f"{self._title}: a schedule's args must be a tuple, and kwargs a dict"
            )
        if self._enqueue_options != EnqueueOptions():
            raise ConfigError(f"{self._title}: a schedule cannot have wait, conn or term")
        return TaskSchedule(self.queue, self._new_job(tuple(args), dict(kwargs or {})), settings)

    def _put(self, jobs: Iterable[NewJob]) -> Steps[list[Job[R]]]:
        return self._producer.put(jobs, self._enqueue_options)

    def _new_jobs(self, calls: Iterable[Any]) -> Iterable[NewJob]:
        if isinstance(calls, str | bytes | dict):
            raise InvalidPayload(
                f"enqueue_many takes a list of calls, not a {type(calls).__name__}"
            )
        if self._options.key is not None:
            raise ConfigError(
                f"{self._title}: jobs with one key would be one job. Give each its own, with "
                "queue.enqueue_many(task.options(key=...).prepare(...) for ...)"
            )
        return (self._new_job(call if type(call) is tuple else (call,), {}) for call in calls)

    def _new_job(self, args: Args, kwargs: Kwargs) -> NewJob:
        payload = self._arguments.encode(args, kwargs)
        return self._options.new_job(self.name, payload, self._metadata())

    def _metadata(self) -> str | None:
        return hooks.metadata_for(self.queue.name, self.name) if hooks.installed else None

    def __repr__(self) -> str:
        return f"<Task {self.name!r} of {self.queue.title}>"


#: The tasks of one queue, by name.
Tasks: TypeAlias = Mapping[str, Task[Any, Any, Any]]
