"""The settings of queues and tasks, and the options of a single job.

`Queue`, `@queue.task` and `Task.options` build these classes from a user's keyword arguments. Each
`setting` has a default, a validator, and the description that the manual shows. Durations are in
seconds.
"""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, TypedDict

from seawall.core.durations import DAY, MILLISECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import (
    Boolean,
    Choice,
    Duration,
    Instance,
    Integer,
    Settings,
    Validator,
    setting,
)
from seawall.policies import RateLimiter, Retry
from seawall.work.ids import IdText
from seawall.work.jobs.claims import PartitionLimits
from seawall.work.jobs.new_job import NewJob, new_id
from seawall.work.jobs.schema import HIGHEST_PRIORITY
from seawall.work.schedules.timing import from_datetime

_MAX_DEBOUNCE = 365 * DAY


class Moment(Validator):
    """A point in time that the store can hold."""

    expects = "a datetime with a time zone, before the year 2200"

    def parse(self, value: Any) -> datetime:
        if not isinstance(value, datetime) or value.utcoffset() is None or value.year >= 2200:
            raise ValueError
        return value


def epoch_nanos(moment: datetime) -> int:
    """Return the nanoseconds from the epoch to `moment`, or 0 if it is before the epoch."""
    return max(from_datetime(moment), 0)


class Isolation(StrEnum):
    """Where a task's jobs run."""

    THREAD = "thread"
    PROCESS = "process"


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskSettings(Settings):
    """The settings of a task. Those that it does not set come from its queue."""

    retry: Retry | None = setting(
        None,
        Instance(Retry),
        "Which errors are retried, how often and how soon. Unset: transient errors are retried "
        "for a day. Other failures get 5 attempts.",
    )
    complete_by: float | None = setting(
        None, Duration(MILLISECOND), "An attempt that takes longer than this has failed."
    )
    isolation: Isolation = setting(
        Isolation.THREAD,
        Choice(*Isolation),
        "With `process`, a job runs in another process, which is killed at `complete_by`.",
    )


# No slots, so that it can be combined with another base class.
@dataclass(frozen=True, kw_only=True)
class PartitionSettings(Settings):
    """The limits of each partition of a queue or a workflow."""

    max_running_per_partition: int | None = setting(
        None, Integer(1, 10**9), "How many jobs or runs of a partition run at once, on all workers."
    )
    ordered: bool = setting(
        False, Boolean(), "A partition's jobs or runs go one at a time, in commit order."
    )
    rate_limiter_per_partition: RateLimiter | None = setting(
        None, Instance(RateLimiter), "A separate rate limit for each partition."
    )

    @property
    def partition_limits(self) -> PartitionLimits:
        """These settings, as a worker's claims need them."""
        max_running = 1 if self.ordered else self.max_running_per_partition
        return PartitionLimits(max_running, self.ordered, self.rate_limiter_per_partition)

    def check_consistency(self) -> None:
        if self.ordered and self.max_running_per_partition not in (None, 1):
            raise ConfigError(
                f"max_running_per_partition is {self.max_running_per_partition}, but an ordered "
                "partition runs one at a time. Leave out one of the two"
            )


class PartitionKeywords(TypedDict, total=False):
    """The keyword arguments for `PartitionSettings`, for type checkers."""

    max_running_per_partition: int | None
    ordered: bool
    rate_limiter_per_partition: RateLimiter | None


@dataclass(frozen=True, kw_only=True, slots=True)
class QueueSettings(PartitionSettings, TaskSettings):
    """The settings of a `Queue`."""

    lease: float = setting(
        15.0,
        Duration(100 * MILLISECOND),
        "How long until a dead or frozen worker's jobs are taken over.",
    )
    max_depth: int | None = setting(
        None, Integer(1, 10**9), "The maximum number of unfinished jobs in the queue."
    )
    max_running: int | None = setting(
        None, Integer(1, 10**9), "The maximum number of running jobs, across all workers."
    )
    rate_limiter: RateLimiter | None = setting(
        None, Instance(RateLimiter), "Each attempt takes a permit, counted across all workers."
    )
    retention: float = setting(
        86_400.0,
        Duration(),
        "How long a finished job keeps its result and its key. A dead one stays until it is "
        "retried or purged.",
    )

    @property
    def holds_slots(self) -> bool:
        """Whether a job counts toward a limit that all workers share, until its function ends."""
        return bool(self.max_running or self.partition_limits.max_running)


class QueueKeywords(PartitionKeywords, total=False):
    """The keyword arguments of `Queue`, for type checkers."""

    retry: Retry | None
    complete_by: DurationLike | None
    isolation: Literal["thread", "process"]
    lease: DurationLike
    max_depth: int | None
    max_running: int | None
    rate_limiter: RateLimiter | None
    retention: DurationLike


@dataclass(frozen=True, kw_only=True, slots=True)
class JobOptions(Settings):
    """The options of `Task.options` that apply to each job."""

    delay: float = setting(0.0, Duration(), "The job starts no sooner than this after enqueue.")
    at: datetime | None = setting(None, Moment(), "The job starts no sooner than this time.")
    partition: str | None = setting(
        None, IdText(), "The job's partition, such as a tenant. Partitions take turns."
    )
    priority: int = setting(
        0, Integer(-HIGHEST_PRIORITY, HIGHEST_PRIORITY), "Jobs with a higher number start first."
    )
    key: str | None = setting(
        None, IdText(), "If the task has a job with this key, that job is returned instead."
    )
    debounce: float | None = setting(
        None,
        Duration(MILLISECOND),
        "The job waits this long. An enqueue with its `key` replaces the arguments and restarts "
        "the wait.",
    )
    expires: float | None = setting(
        None, Duration(MILLISECOND), "No attempt starts later than this after enqueue."
    )
    wait: float = setting(
        0.0, Duration(), "How long `enqueue` waits for room before it raises `QueueFull`."
    )

    def check_consistency(self) -> None:
        if sum([self.delay > 0, self.at is not None, self.debounce is not None]) > 1:
            raise ConfigError("delay, at and debounce each say when the job starts; give only one")
        if nanos(self.debounce or 0) > _MAX_DEBOUNCE:
            raise ConfigError(f"debounce must be at most {describe(_MAX_DEBOUNCE)}")
        name, wait = ("delay", self.delay) if self.debounce is None else ("debounce", self.debounce)
        if self.expires is not None and self.expires <= wait:
            raise ConfigError(
                f"expires is {describe(nanos(self.expires))}, but must be longer than the {name} "
                f"of {describe(nanos(wait))}, or the job could never run"
            )

    def new_job(self, task: str, payload: str, metadata: str | None) -> NewJob:
        """Return a job with these options, and a new id."""
        is_debounced = self.debounce is not None
        # Checked only here, because a later call of `options` may add the key.
        if is_debounced and self.key is None:
            raise ConfigError(f"task {task!r}: debounce needs a key, which says what to combine")
        return NewJob(
            new_id(),
            task,
            payload,
            metadata,
            None if is_debounced else self.key,
            self.priority,
            nanos(self.debounce or self.delay),
            None if self.expires is None else nanos(self.expires),
            self.partition or "",
            0 if self.at is None else epoch_nanos(self.at),
            self.key if is_debounced else None,
        )
