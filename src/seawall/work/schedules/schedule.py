"""`Schedule`: makes a job or a workflow run at fixed times, which are called *ticks*.

Users get one from `Task.schedule` or `Workflow.schedule`. `targets.py` has the subclass for each.
The methods marked "For workers" are for the `Ticker`, which is the worker's loop that fires
schedules. Times that are integers are nanoseconds since the epoch.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, Unpack

from seawall.core.copies import SharedByCopies
from seawall.core.durations import nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Integer
from seawall.stores.dialect import Execute
from seawall.stores.joined import JoinedKeywords, run_joined
from seawall.stores.sql import SqlStore
from seawall.work.schedules import records
from seawall.work.schedules.actions import apply_to_schedule
from seawall.work.schedules.records import ScheduleRecord
from seawall.work.schedules.settings import ScheduleSettings
from seawall.work.schedules.timing import Cron, Interval, Timing, from_datetime, to_datetime
from seawall.work.storage import schedules
from seawall.work.storage.schedules import ScheduleRow

#: The most schedules of one queue or workflow.
MAX_SCHEDULES = 10_000


class Tick(NamedTuple):
    """One due time of a schedule. `job` is the id of the job or run that it makes.

    That job is not retried at or after `retry_until`, which is the next tick.
    """

    schedule: "Schedule"
    time: int
    job: str
    retry_until: int


#: Adds the jobs of the given ticks within a transaction.
Insert: TypeAlias = Callable[[Execute, Sequence[Tick]], None]


class Schedule(SharedByCopies, ABC):
    """Makes a job or a run at each tick. Any worker that has its queue or workflow does that.

    `pause`, `resume` and `fire` act on all workers, through the store. Each writes an audit entry
    with `by` and `reason`, or returns false if it changes nothing.
    """

    def __init__(
        self,
        store: SqlStore,
        queue: str,
        task: str,
        version: int,
        name: str,
        given: Mapping[str, Any],
    ) -> None:
        owner = f"schedule {given.get('name') or name!r:.80}"
        self.settings = settings = ScheduleSettings.build(owner, given)
        self.store, self.queue, self.task, self.version = store, queue, task, version
        self.name = settings.name or name
        self.title = f"schedule {self.name!r}"
        self.id = schedules.id_of(queue, self.name)
        self.digest = ""
        try:
            self.timing: Timing = (
                Interval(nanos(settings.every or 0))
                if settings.cron is None
                else Cron(settings.cron, settings.tz or "UTC")
            )
        except ConfigError as error:
            raise ConfigError(f"{self.title}: {error}") from None

    def upcoming(self, count: int = 1, *, after: datetime | None = None) -> list[datetime]:
        """Return the next `count` ticks, in the schedule's zone. This does not query the store."""
        Integer(0, 1_000_000).check("count", count)
        if after is not None and not (
            isinstance(after, datetime) and after.utcoffset() is not None
        ):
            raise ConfigError(f"after is {after!r:.80}, but must be a datetime with a time zone")
        start = self.store.clock.wall() if after is None else from_datetime(after)
        ticks = islice(self.timing.ticks_after(start), count)
        return [to_datetime(tick, self.timing.zone) for tick in ticks]

    def record(self) -> ScheduleRecord | None:
        """Return the schedule's last and next ticks, or `None` if no worker has stored it."""
        return records.find(self.store, self.id)

    def pause(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Make no job until `resume`. The ticks in between do not count as missed."""
        return self._apply("pause", who)

    def resume(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Continue after `pause`, with the next tick from now."""
        return self._apply("resume", who)

    def fire(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Ask for one extra job or run, which a worker makes within seconds, even if paused."""
        return self._apply("fire", who)

    def new_row(self, now: int) -> ScheduleRow:
        """For workers: return the row of this schedule, if it is first stored at `now`."""
        return ScheduleRow(
            self.id,
            self.queue,
            self.name,
            self.task,
            self.digest,
            self.timing.stored,
            self.version,
            declared_since=0,
            declared_until=now,
            next_at=self.timing.after(now),
            # Not 0, so that a change meant for a deleted row does not match its successor.
            revision=now,
        )

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """For workers: the most schedules in one transaction, and the most ticks of each."""

    @abstractmethod
    def new_job_id(self, tick: int) -> str:
        """For workers: return an id for the job of `tick`."""

    @abstractmethod
    def prepare(self, ticks: Sequence[Tick]) -> Insert:
        """For workers: prepare to add `ticks`, which are all of this queue. It may block."""

    def committed(self, tick: Tick) -> None:
        """For workers: the job of `tick` has been stored."""

    def _apply(self, action: str, who: JoinedKeywords) -> bool:
        target = self.queue, self.name, self.new_row
        return run_joined(self.store, apply_to_schedule, action, *target, **who)

    def _declare(self, declared: dict[str, "Schedule"], owner: str, content: object) -> None:
        """Add the schedule to `declared`, and compute `digest`, the hash of its definition.

        `owner` names its queue or workflow. `content` is the arguments or the input of each job.
        """
        if self.name in declared:
            raise ConfigError(f"{owner} already has a {self.title}; give this one a name=")
        if len(declared) >= MAX_SCHEDULES:
            raise ConfigError(
                f"{owner} has {MAX_SCHEDULES:,} schedules, the most that one can have"
            )
        settings = self.settings
        parts = self.task, self.version, self.timing.stored, settings.missed, settings.overlap
        text = json.dumps([*parts, content], sort_keys=True, default=str)
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:24]
        declared[self.name] = self

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r} of {self.queue!r}>"
