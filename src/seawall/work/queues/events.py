"""The events of job queues, which users receive with `queue.subscribe`.

Each is emitted in the process where it happened, after the database has recorded it. An event's
`policy` is the queue's name, and `type` is its name in the HTTP API. `routine` marks an event that
every successful job emits.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class JobEvent(Event):
    """Something happened to the job with the id `job`."""

    kind, type = "queue", "JOB"
    job: str
    task: str


@dataclass(frozen=True)
class JobEnqueued(JobEvent):
    """A job was stored. With a `conn=` other than Django's, the caller may yet roll it back."""

    type, routine = "ENQUEUED", True


@dataclass(frozen=True)
class JobSucceeded(JobEvent):
    """Attempt number `attempt` returned after `elapsed` seconds."""

    type, routine = "SUCCEEDED", True
    attempt: int
    elapsed: float


@dataclass(frozen=True)
class JobRetryScheduled(JobEvent):
    """Attempt number `attempt` failed. The next is due in `wait` seconds."""

    type = "RETRY"
    attempt: int
    wait: float
    error: BaseException


@dataclass(frozen=True)
class JobDeferred(JobEvent):
    """The job waits `wait` seconds, and has not spent an attempt.

    `error` is the policy's rejection or the `Later`, or `None` if the worker handed the job back.
    """

    type = "DEFERRED"
    wait: float
    error: BaseException | None


@dataclass(frozen=True)
class JobDead(JobEvent):
    """The job failed for the last time. `error` is `None` if its worker died during the attempt."""

    type = "DEAD"
    attempts: int
    error: BaseException | None


@dataclass(frozen=True)
class JobCancelled(JobEvent):
    """The job was cancelled, and will not run again.

    A waiting job that is cancelled in a caller's transaction has this event at the commit, which
    only Django reports. With any other `conn=`, it has none.
    """

    type = "CANCELLED"


@dataclass(frozen=True)
class JobExpired(JobEvent):
    """The job was still waiting when it expired."""

    type = "EXPIRED"


@dataclass(frozen=True)
class JobRecovered(JobEvent):
    """This worker took the job from one whose lease had expired."""

    type = "RECOVERED"


@dataclass(frozen=True)
class JobLeaseLost(JobEvent):
    """The store rejected this worker's result, because the claim with `fence` had expired."""

    type = "LEASE_LOST"
    fence: int


@dataclass(frozen=True)
class QueueRefused(Event):
    """An enqueue of `jobs` jobs was rejected with `QueueFull`."""

    kind, type = "queue", "FULL"
    jobs: int


@dataclass(frozen=True)
class QueueUnknownTask(Event):
    """Jobs are waiting for a `task` that this worker does not have."""

    kind, type = "queue", "UNKNOWN_TASK"
    task: str


@dataclass(frozen=True)
class QueueStoreLost(Event):
    """A worker cannot use the queue's store, and keeps trying."""

    kind, type = "queue", "STORE_LOST"
    error: Exception


@dataclass(frozen=True)
class QueueStoreRestored(Event):
    """The worker can use the store again."""

    kind, type = "queue", "STORE_RESTORED"
