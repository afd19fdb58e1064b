"""`Job`: the handle that `enqueue` returns, with which a user waits for a job or cancels it.

A handle holds only the job's id. Each method reads or changes the job in the store, so it works in
any process.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar, Unpack, cast

from seawall.core.audit import ActionKeywords
from seawall.core.durations import SECOND, DurationLike, describe
from seawall.core.errors import SeawallError, TimeLimitExceeded
from seawall.core.waits import Steps, block, wait
from seawall.stores.joined import JoinedKeywords, after_commit, call_joined
from seawall.stores.sql import SqlStore
from seawall.work.conversion import UNTYPED
from seawall.work.execution import without_slot
from seawall.work.jobs import actions, records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import decode
from seawall.work.poll import max_wait, poll_until
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.events import JobCancelled
from seawall.work.storage import jobs
from seawall.work.storage.schema import JOBS

R_co = TypeVar("R_co", covariant=True)

_FAILED = (JobState.DEAD, JobState.CANCELLED, JobState.EXPIRED)


class JobNotFound(SeawallError, LookupError):
    """No job has that id: it is not committed, was purged, or has passed its retention."""


class JobFailed(SeawallError):
    """A job ended without a result. `record` says how, and has the error and its traceback."""

    def __init__(self, message: str = "", *, record: JobRecord | None = None) -> None:
        super().__init__(message)
        self.record = record


class Job(Generic[R_co]):
    """A handle on a stored job, to read its state, wait for its result or cancel it.

    Another process gets its own handle from `queue.get(id)`. `duplicate` is true if `enqueue` found
    an existing job with the same key, and stored no new one.
    """

    __slots__ = ("duplicate", "id", "queue")

    def __init__(self, queue: BaseQueue, id: str, duplicate: bool = False) -> None:
        self.queue = queue
        self.id = id
        self.duplicate = duplicate

    @property
    def state(self) -> JobState:
        """The job's current state. This queries the store, so a coroutine uses `record_async`."""
        return self.record().state

    def record(self) -> JobRecord:
        """Read everything that the store has about the job, or raise `JobNotFound`."""
        return block(call_joined(self.queue.store, self._record))

    async def record_async(self) -> JobRecord:
        """Like `record`, for a coroutine."""
        return await wait(call_joined(self.queue.store, self._record))

    def result(self, timeout: DurationLike | None = None) -> R_co:
        """Wait for what the task returned, through retries and store outages.

        Raises `JobFailed` if the job is dead, cancelled or expired, and `TimeoutError` if it is
        still unfinished after `timeout`. Raises `StoredValueMismatch` if the result does not fit
        the task's annotation.
        """
        return block(self._result(timeout))

    async def result_async(self, timeout: DurationLike | None = None) -> R_co:
        """Like `result`, for a coroutine."""
        return await wait(self._result(timeout))

    def cancel(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Cancel the job. Returns true if it was waiting, and so will not run.

        A running job is asked to stop and is not retried, but it may still succeed.
        """
        return block(self._joined(self._cancel, **who))

    async def cancel_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `cancel`, for a coroutine."""
        return await wait(self._joined(self._cancel, **who))

    def retry(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Run a dead job again with new attempts, or make a delayed job due now.

        A delayed job keeps its attempts and its place in an ordered partition. Returns false for a
        job in any other state.
        """
        return block(self._joined(self._retry, **who))

    async def retry_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `retry`, for a coroutine."""
        return await wait(self._joined(self._retry, **who))

    def delete(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Delete the job with its arguments, result and error. Returns false if there is none.

        A job that was waiting does not run, and its key is free. Raises `JobRunning` if it runs.
        """
        return block(self._joined(self._delete, **who))

    async def delete_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `delete`, for a coroutine."""
        return await wait(self._joined(self._delete, **who))

    def _joined(self, action: Callable[..., bool], conn: Any = None, **who: Any) -> Steps[bool]:
        return call_joined(self.queue.store, partial(action, who), conn)

    def _cancel(self, who: ActionKeywords, store: SqlStore) -> bool:
        task = self._record(store).task
        state = actions.apply_to_job(store, "cancel", self.queue.name, self.id, **who)
        cancelled = state is JobState.CANCELLED
        if cancelled:
            after_commit(store, partial(self.queue.emit, JobCancelled, self.id, task))
        return cancelled

    def _retry(self, who: ActionKeywords, store: SqlStore) -> bool:
        self._record(store)
        return actions.apply_to_job(store, "retry", self.queue.name, self.id, **who) is not None

    def _delete(self, who: ActionKeywords, store: SqlStore) -> bool:
        return actions.apply_to_job(store, "delete", self.queue.name, self.id, **who) is not None

    def _record(self, store: SqlStore) -> JobRecord:
        record = records.find_job(store, self.id)
        if record is None or record.queue != self.queue.name:
            raise self._not_found()
        return record

    def _result(self, timeout: DurationLike | None) -> Steps[R_co]:
        limit = max_wait(timeout)
        ended, result = yield from without_slot(
            poll_until(self.queue.store, self._read_result, itemgetter(0), limit)
        )
        if not ended:
            raise TimeLimitExceeded(
                f"job {self.id} of {self.queue.title} did not finish in {describe(limit)}",
                policy=self.queue.name,
                limit=limit / SECOND,
            )
        return cast(R_co, result)

    def _read_result(self, timeout: int) -> tuple[bool, Any]:
        """Return whether the job has succeeded, and its result. Raises if it never will succeed."""
        store = self.queue.store
        store.ensure(JOBS, timeout=timeout)
        row = jobs.outcome(store, self.queue.name, self.id, timeout)
        if row is None:
            raise self._not_found()
        state, result, task = row
        if state == JobState.SUCCEEDED:
            data = None if result is None else decode(result)
            converter = self.queue.result_converters.get(task, UNTYPED)
            name = f"the stored result of job {self.id} of task {task!r}"
            return True, data if converter.is_plain else converter.load(data, name)
        # A dead job may be retried between the two reads.
        if state in _FAILED and (record := self._record(store)).state in _FAILED:
            cause = f": {record.error}" if record.state is JobState.DEAD else ""
            raise JobFailed(
                f"job {self.id} of task {record.task!r} is {record.state}{cause}", record=record
            )
        return False, None

    def _not_found(self) -> JobNotFound:
        return JobNotFound(
            f"{self.queue.title} has no job {self.id!r}: it is not committed, was purged, "
            "or has passed its retention"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id} of {self.queue.title}>"
