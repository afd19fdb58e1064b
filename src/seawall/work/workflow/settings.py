"""The settings of a workflow, which `Workflow(...)` builds from a user's keyword arguments.

Each `setting` has a default, a validator, and the description that the manual shows. Durations are
in seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seawall.core.durations import MILLISECOND, DurationLike
from seawall.core.settings import Duration, Instance, Integer, Validator, setting
from seawall.policies import RateLimiter, Retry
from seawall.work.ids import NAME
from seawall.work.queues.settings import PartitionKeywords, PartitionSettings


class _NameList(Validator):
    expects = "a list of step names, each given once"

    def parse(self, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple):
            raise ValueError
        names = tuple(map(NAME.parse, value))
        if len(set(names)) < len(names):
            raise ValueError
        return names


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkflowSettings(PartitionSettings):
    """The settings of a `Workflow`."""

    version: int = setting(1, Integer(0), "A worker takes only the runs of its own version.")
    lease: float = setting(
        15.0,
        Duration(100 * MILLISECOND),
        "How long until a dead or frozen worker's runs are taken over.",
    )
    deadline: float | None = setting(
        None, Duration(MILLISECOND), "A run that is unfinished this long after `start` is undone."
    )
    complete_by: float = setting(
        300.0, Duration(MILLISECOND), "The timeout of an attempt, unless its step sets one."
    )
    retry: Retry | None = setting(
        None,
        Instance(Retry),
        "For steps that set none. Unset: transient errors are retried for 15 minutes, or for a day "
        "past a pivot. Other failures get 3 attempts.",
    )
    undo_retry: Retry | None = setting(
        None,
        Instance(Retry),
        "For undos that set none. Unset: transient errors are retried for a day. Other failures "
        "get 5 attempts.",
    )
    undo_order: tuple[str, ...] = setting(
        (), _NameList(), "Steps to undo first, in this order. The rest follow, last first."
    )
    retention: float = setting(
        30 * 86_400.0,
        Duration(),
        "How long a completed or compensated run keeps its journal and its id.",
    )
    max_running: int | None = setting(
        None,
        Integer(1, 10**9),
        "The maximum number of runs and items with a running step, across all workers.",
    )
    rate_limiter: RateLimiter | None = setting(
        None,
        Instance(RateLimiter),
        "Each run and each item takes a permit when it begins, counted across all workers.",
    )
    max_abandoned_steps: int = setting(
        100,
        Integer(1, 10_000),
        "A worker takes no runs while this many timed-out attempts are still running.",
    )


class WorkflowKeywords(PartitionKeywords, total=False):
    """The keyword arguments of `Workflow`, for type checkers."""

    version: int
    lease: DurationLike
    deadline: DurationLike | None
    complete_by: DurationLike
    retry: Retry | None
    undo_retry: Retry | None
    undo_order: Sequence[str]
    retention: DurationLike
    max_running: int | None
    rate_limiter: RateLimiter | None
    max_abandoned_steps: int
