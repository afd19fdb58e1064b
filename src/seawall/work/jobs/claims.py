"""`Claim`, a worker's right to run one job, and `JobResult`, which ends that claim.

`storage/claims.py` creates claims from the database's rows, and stores results. A claim lasts for a
*lease*, which the worker renews. Times are in nanoseconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from seawall.policies import RateLimiter
from seawall.work.jobs.schema import JobState

#: The claim statement has a subquery for each task, and SQLite allows 500 in one statement.
MAX_TASKS = 400


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this worker has claimed.

    Until `trusted_until`, on the system clock, no other worker can have the job.
    """

    id: str
    fence: int
    attempt: int
    task: str
    key: str | None
    metadata: str | None
    #: A job's arguments, or the whole journal of a run that has not begun.
    payload: str | None
    #: Whether the job was put back in front, because its last worker died or stopped.
    recovered: bool
    trusted_until: int
    transient_failures: int = 0
    deferrals: int = 0
    #: The bytes of a job's arguments. If they are many, `payload` is read after the claim.
    size: int = 0
    #: Of a run: when it started and when it was claimed, by the store's clock.
    times: tuple[int, int] = (0, 0)
    #: Empty if the job has none.
    partition: str = ""
    is_debounced: bool = False
    #: Of a schedule's job: its tick, and how long after the claim a retry may still start.
    scheduled_for: int | None = None
    retry_window: int | None = None
    #: Takes this claim and the JSON of its job's progress, on any thread.
    on_progress: "Callable[[Claim, str], None] | None" = None


class PartitionLimits(NamedTuple):
    """The limits of each partition of a queue. If it is `ordered`, `max_running` is 1."""

    max_running: int | None = None
    ordered: bool = False
    rate_limiter: RateLimiter | None = None


class JobResult(NamedTuple):
    """How a claim ends: the job's next state, and what to store with it.

    `refund` is 1 if the claim spent no attempt. `front` is 1 if the job goes ahead of all others.
    `wait` is the delay of a delayed job.

    With the state `RUNNING`, the job counts as running until `wait` has passed, and is then
    recovered with this error. A worker uses that if it stops while the job's thread still runs.
    """

    id: str
    fence: int
    state: JobState
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    wait: int = 0
    refund: int = 0
    front: int = 0
    #: The job's new counts. `None` leaves one as it is.
    transient_failures: int | None = None
    deferrals: int | None = None
    #: Which workers' `run_until_idle` waits for a delayed job. "others" are all but this one.
    awaited: Literal["all", "none", "others"] = "all"
