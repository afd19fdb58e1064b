"""A job that a worker has claimed, and how that claim ends."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from seawall.work.jobs.schema import JobState

#: A claim looks at each task's line, and SQLite takes 500 parts in one statement.
MAX_TASKS = 400


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this worker holds, for certain until `trusted_until` on the system's clock."""

    id: str
    fence: int
    attempt: int
    task: str
    key: str | None
    metadata: str | None
    #: A job's arguments, or the whole journal of a run that has not begun.
    payload: str | None
    #: Whether the attempt before this one never reported back.
    recovered: bool
    trusted_until: int
    transient_failures: int = 0
    deferrals: int = 0
    #: The bytes of a job's arguments. If they are many, `payload` is read after the claim.
    size: int = 0
    #: Of a run: when it started and when it was claimed, by the store's clock.
    times: tuple[int, int] = (0, 0)


class JobResult(NamedTuple):
    """How a claim ends. `refund` is 1 if it spent no attempt; `wait` is for a delayed job.

    With the state `RUNNING`, the job keeps its place until `wait` has passed, and is then
    recovered with this error. That is for a worker that stops while the job's thread lives on.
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
