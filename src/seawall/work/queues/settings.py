"""The settings of a queue, and the options of a job."""

from dataclasses import dataclass
from typing import Any, TypedDict

from seawall.core.durations import MILLISECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, Instance, Integer, Settings, Validator, setting
from seawall.policies import RateLimiter, Retry
from seawall.work.ids import IdText
from seawall.work.jobs.schema import HIGHEST_PRIORITY


class Name(Validator):
    """Text that is safe to index, log and print."""

    expects = "printable text of 1 to 255 characters"

    def parse(self, value: Any) -> str:
        if not (isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()):
            raise ValueError
        return str.__str__(value)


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


@dataclass(frozen=True, kw_only=True, slots=True)
class QueueSettings(TaskSettings):
    """The settings of a `Queue`."""

    lease: float = setting(
        15.0, Duration(100 * MILLISECOND), "How long a dead or frozen worker keeps its jobs."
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


class QueueKeywords(TypedDict, total=False):
    """The keyword arguments of `Queue`, for type checkers."""

    retry: Retry | None
    complete_by: DurationLike | None
    lease: DurationLike
    max_depth: int | None
    max_running: int | None
    rate_limiter: RateLimiter | None
    retention: DurationLike


@dataclass(frozen=True, kw_only=True, slots=True)
class JobOptions(Settings):
    """The options of `Task.options` that apply to each job."""

    delay: float = setting(0.0, Duration(), "The job starts no sooner than this after enqueue.")
    priority: int = setting(
        0, Integer(-HIGHEST_PRIORITY, HIGHEST_PRIORITY), "Of the ready jobs, higher ones go first."
    )
    key: str | None = setting(
        None, IdText(), "If the task has a job with this key, that job is returned instead."
    )
    expires: float | None = setting(
        None, Duration(MILLISECOND), "No attempt starts later than this after enqueue."
    )
    wait: float = setting(
        0.0, Duration(), "How long `enqueue` waits for room before it raises `QueueFull`."
    )

    def check_consistency(self) -> None:
        if self.expires is not None and self.expires <= self.delay:
            raise ConfigError(
                f"expires is {describe(nanos(self.expires))}, but must be longer than the delay "
                f"of {describe(nanos(self.delay))}, or the job could never run"
            )
