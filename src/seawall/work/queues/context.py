"""`current_job()`, with which a task's function learns about the job that it is running.

A worker creates a `JobContext` for each attempt, and sets `CURRENT_JOB` before it calls the
function.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import SeawallError
from seawall.work.jobs.claims import Claim
from seawall.work.payloads import InvalidPayload, decode, encode
from seawall.work.schedules.timing import ZONE_KEY, local_tick

MAX_PROGRESS_BYTES = 4096


class JobContext:
    """The running attempt at a job, as `current_job()` returns it."""

    __slots__ = ("_claim", "_stopped", "queue")

    def __init__(self, queue: str, claim: Claim) -> None:
        #: The name of the queue.
        self.queue = queue
        self._claim = claim
        self._stopped = False

    @property
    def id(self) -> str:
        """The job's id. It is the same for every attempt, so use it as an idempotency key."""
        return self._claim.id

    @property
    def task(self) -> str:
        """The name of the task."""
        return self._claim.task

    @property
    def key(self) -> str | None:
        """The deduplication key that the job was enqueued with."""
        return self._claim.key

    @property
    def partition(self) -> str | None:
        """The partition that the job was enqueued with."""
        return self._claim.partition or None

    @property
    def scheduled_for(self) -> datetime | None:
        """The tick of the schedule that made this job, in its zone. `None` for any other job."""
        tick = self._claim.scheduled_for
        return None if tick is None else local_tick(tick, self.metadata.get(ZONE_KEY))

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self._claim.attempt

    @property
    def fence(self) -> int:
        """A fencing token: a number that is larger for every later claim of this job."""
        return self._claim.fence

    @property
    def metadata(self) -> Mapping[str, str]:
        """What tracing or a schedule attached to the job when it was enqueued."""
        metadata: dict[str, str] = decode(self._claim.metadata or "{}")
        return metadata

    @property
    def active(self) -> bool:
        """Whether the job should go on.

        It is false once the job is cancelled, past its `complete_by` or handed back, or its lease
        may have expired. A thread cannot be interrupted, so a long plain function should check this
        regularly.
        """
        return not self._stopped and SYSTEM_CLOCK.now() < self._claim.trusted_until

    def progress(self, value: Any) -> None:
        """Report progress, as a JSON value of up to 4 KiB. `job.record().progress` returns it.

        This never waits. The worker stores the latest value about ten times a second, and when the
        attempt ends.
        """
        text = encode(value, "the progress")
        if len(text.encode()) > MAX_PROGRESS_BYTES:
            raise InvalidPayload("the progress is over the limit of 4 KiB of JSON")
        if self._claim.on_progress is not None:
            self._claim.on_progress(self._claim, text)

    def __repr__(self) -> str:
        return f"<JobContext {self.id} task={self.task!r} attempt={self.attempt}>"


CURRENT_JOB: ContextVar[JobContext | None] = ContextVar("seawall.job", default=None)


def current_job() -> JobContext:
    """Return the job that the calling code runs in. Raises `SeawallError` outside a job."""
    job = CURRENT_JOB.get()
    if job is None:
        raise SeawallError(
            "current_job() was called outside a job that a worker runs. In a test, enqueue the "
            "task and call seawall.Worker(queue).run_until_idle()"
        )
    return job
