"""The settings of a schedule.

`Task.schedule` and `Workflow.schedule` build `ScheduleSettings` from a user's keyword arguments.
Each `setting` has a default, a validator, and the description that the manual shows.
"""

from dataclasses import dataclass
from datetime import UTC, tzinfo
from enum import StrEnum
from typing import Any, Literal, TypedDict

from seawall.core.durations import MILLISECOND, DurationLike
from seawall.core.errors import ConfigError
from seawall.core.settings import Boolean, Choice, Duration, Settings, setting
from seawall.work.ids import NAME, Name


class Missed(StrEnum):
    """Which of the ticks that passed while no worker ran still make a job."""

    LATEST = "latest"
    ALL = "all"
    SKIP = "skip"


class _ZoneName(Name):
    expects = "the name of a time zone, such as 'Europe/Berlin', or a ZoneInfo"

    def parse(self, value: Any) -> str:
        return "UTC" if value is UTC else super().parse(getattr(value, "key", value))


@dataclass(frozen=True, kw_only=True, slots=True)
class ScheduleSettings(Settings):
    """The settings of a `Schedule`."""

    cron: str | None = setting(None, NAME, "A cron expression. Give this or `every`.")
    tz: str | None = setting(None, _ZoneName(), "The time zone of `cron`. Unset: UTC.")
    every: float | None = setting(None, Duration(10 * MILLISECOND), "The time between ticks.")
    name: str | None = setting(
        None, NAME, "Unique in its queue or workflow. Unset: the task's or workflow's name."
    )
    missed: Missed = setting(
        Missed.LATEST, Choice(*Missed), "Which ticks still run if they passed while no worker ran."
    )
    overlap: bool = setting(
        False, Boolean(), "Whether a tick runs while the last job or run is unfinished."
    )

    def check_consistency(self) -> None:
        if (self.cron is None) == (self.every is None):
            raise ConfigError("give either cron, such as '0 2 * * *', or every, such as '5m'")
        if self.every is not None and self.tz is not None:
            raise ConfigError("an interval has no time zone. For a local time of day, use cron")


class ScheduleKeywords(TypedDict, total=False):
    """The keyword arguments of `schedule`, for type checkers."""

    cron: str | None
    tz: str | tzinfo | None
    every: DurationLike | None
    name: str | None
    missed: Literal["latest", "all", "skip"]
    overlap: bool
