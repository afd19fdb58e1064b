"""A handle on a job, for whoever waits for it or cancels it."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import LONGEST, MILLISECOND, SECOND, DurationLike, describe, nanos
from seawall.core.errors import SeawallError, StoreUnavailable, TimeLimitExceeded
from seawall.core.events.queue import JobCancelled
from seawall.core.settings import Duration
from seawall.core.waiting import Sleep, Steps, block, wait
from seawall.stores.base import TIMEOUT, IncompatibleStore
from seawall.work.jobs import records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import SCHEMA, JobState

if TYPE_CHECKING:
    from seawall.work.queues.queue import Queue

R_co = TypeVar("R_co", covariant=True)

_IS_FINISHED = "SELECT finished_at FROM {jobs} WHERE id = :id"


class JobNotFound(SeawallError, LookupError):
    """No job has that id: it is not committed, was purged, or has passed its retention."""


class JobFailed(SeawallError):
    """A job ended without a result. `record` says how, and has the error and its traceback."""

    def __init__(self, message: str = "", *, record: JobRecord | None = None) -> None:
        super().__init__(message)
        self.record = record


def pauses(patience: int) -> Iterator[Sleep]:
    """Ever longer pauses between looks at a store, for `patience` nanoseconds in all."""
    give_up_at, pause = SYSTEM_CLOCK.now() + patience, 2 * MILLISECOND
    while (left := give_up_at - SYSTEM_CLOCK.now()) > 0:
        yield Sleep(SYSTEM_CLOCK, min(pause, left))
        pause = min(pause * 3 // 2, 100 * MILLISECOND)


class Job(Generic[R_co]):
    """The job `id` of `queue`. Another process gets its own handle from `queue.get(id)`.

    `duplicate` is true if `enqueue` found this job by its key, and stored nothing.
    """

    __slots__ = ("duplicate", "id", "queue")

    def __init__(self, queue: "Queue", id: str, duplicate: bool = False) -> None:
        self.queue = queue
        self.id = id
        self.duplicate = duplicate

    @property
    def state(self) -> JobState:
        """The job's state now. This asks the store; a coroutine uses `record_async`."""
        return self.record().state

    def record(self) -> JobRecord:
        """All that the store has about the job, or `JobNotFound`."""
        record = records.find_job(self.queue.store, self.id)
        if record is None or record.queue != self.queue.name:
            raise JobNotFound(
                f"{self.queue._title} has no job {self.id!r}: it is not committed, was purged, "
                "or has passed its retention"
            )
        return record

    async def record_async(self) -> JobRecord:
        """Like `record`."""
        return await wait(self.queue.store.steps(self.record))

    def result(self, timeout: DurationLike | None = None) -> R_co:
        """Wait for what the task returned, through retries and store outages.

        Raises `JobFailed` if the job is dead, cancelled or expired, and `TimeoutError` if it is
        still unfinished after `timeout`.
        """
        return block(self._result(timeout))

    async def result_async(self, timeout: DurationLike | None = None) -> R_co:
        """Like `result`."""
        return await wait(self._result(timeout))

    def cancel(self) -> bool:
        """Cancel the job, and give true, if it is waiting.

        A running job is asked to stop and is not retried, but it may still succeed.
        """
        task = self.record().task
        cancelled = records.cancel(self.queue.store, self.id)
        if cancelled:
            self.queue._emit(JobCancelled, self.id, task)
        return cancelled

    async def cancel_async(self) -> bool:
        """Like `cancel`."""
        return await wait(self.queue.store.steps(self.cancel))

    def _result(self, timeout: DurationLike | None) -> Steps[R_co]:
        limit = LONGEST if timeout is None else nanos(Duration().check("timeout", timeout))
        patience = within_deadline(limit)
        look = partial(self._finished, min(max(patience, SECOND), TIMEOUT))
        waits = pauses(patience)
        while True:
            pause = None
            try:
                record: JobRecord | None = yield self.queue.store.call(look)
            except StoreUnavailable as error:
                if isinstance(error, IncompatibleStore) or not (pause := next(waits, None)):
                    raise
            else:
                if record is not None:
                    return self._outcome(record)
            if not (pause := pause or next(waits, None)):
                raise TimeLimitExceeded(
                    f"job {self.id} of {self.queue._title} did not finish in {describe(patience)}",
                    policy=self.queue.name,
                    limit=patience / SECOND,
                )
            yield pause

    def _finished(self, timeout: int) -> JobRecord | None:
        store = self.queue.store
        store.ensure(SCHEMA, timeout=timeout)
        if store.read(_IS_FINISHED, {"id": self.id}, timeout=timeout) == [(None,)]:
            return None
        record = self.record()
        return None if record.finished_at is None else record

    def _outcome(self, record: JobRecord) -> R_co:
        if record.state is JobState.SUCCEEDED:
            return cast(R_co, record.result)
        cause = f": {record.error}" if record.state is JobState.DEAD else ""
        raise JobFailed(
            f"job {self.id} of task {record.task!r} is {record.state}{cause}", record=record
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id} of {self.queue._title}>"
