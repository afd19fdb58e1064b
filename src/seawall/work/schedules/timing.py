"""Computes the *ticks* of a schedule: the times that its cron expression or interval names.

Each `Schedule` has a `Timing`. The schedule's row stores it as JSON, so that commands can compute
ticks without the application's code. Times are nanoseconds since the epoch.
"""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import takewhile

from seawall.core.durations import SECOND, describe
from seawall.core.errors import ConfigError
from seawall.core.wording import did_you_mean

#: Stands for a tick that never comes. It is the largest number that a store holds.
NEVER = 2**63 - 1
#: The key of the schedule's `tz` in a job's metadata.
ZONE_KEY = "seawall.tz"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def to_datetime(time: int, zone: tzinfo = UTC) -> datetime:
    """Return `time` as an aware datetime."""
    return (_EPOCH + timedelta(microseconds=time // 1000)).astimezone(zone)


def local_tick(time: int, tz: str | None) -> datetime:
    """Return a tick in the zone `tz` of its schedule, where its date is the one that was meant."""
    return to_datetime(time, UTC if tz is None else _zone(tz))


def from_datetime(moment: datetime) -> int:
    """Return an aware datetime as nanoseconds since the epoch."""
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


class Timing(ABC):
    """When a schedule ticks. `stored` is JSON, from which `load` builds an equal timing."""

    stored: str
    zone: tzinfo = UTC

    @abstractmethod
    def after(self, time: int) -> int:
        """Return the first tick that is later than `time`, or `NEVER`."""

    def ticks_after(self, time: int) -> Iterator[int]:
        """Yield the ticks that are later than `time`."""
        while (time := self.after(time)) < NEVER:
            yield time

    def latest(self, count: int, first: int, last: int) -> list[int]:
        """Return the latest `count` ticks from `first` to `last`, oldest first.

        It searches back from `last`, so the cost does not grow with the length of an outage.
        """
        span = SECOND
        while True:
            start = max(last - span, first)
            ticks = deque(takewhile(lambda tick: tick <= last, self.ticks_after(start - 1)), count)
            if len(ticks) == count or start == first:
                return list(ticks)
            span *= 4


class Interval(Timing):
    """Ticks at each multiple of `period` since the epoch, so that all processes agree on them."""

    def __init__(self, period: int) -> None:
        self._period = period
        self.stored = json.dumps({"period": period})

    def after(self, time: int) -> int:
        return min((time // self._period + 1) * self._period, NEVER)


class Cron(Timing):
    """Ticks when the local time in `tz` matches a cron expression.

    A *fixed* expression names its hours and minutes. If such a time occurs twice, it ticks at the
    first. If it does not exist, it ticks when the gap ends. Any other expression ticks whenever the
    local time matches.

    cronsim is given only naive times. Its own handling of zones assumes that clocks move by a whole
    hour, and can return a time that has passed.
    """

    def __init__(self, expression: str, tz: str) -> None:
        from cronsim import CronSim, CronSimError

        self._expression = _ALIASES.get(expression.strip().lower(), expression)
        self.stored = json.dumps({"expression": expression, "tz": tz})
        self.zone = _zone(tz)
        try:
            matches = next(CronSim(self._expression, datetime(2000, 1, 1)), None)
        except (CronSimError, ValueError) as error:
            raise ConfigError(
                f"cron is {expression!r}, but must be like '30 2 * * MON-FRI': minute, hour, "
                f"day of month, month and day of week ({str(error).lower():.40})"
            ) from None
        if matches is None:
            raise ConfigError(f"cron is {expression!r}, which matches no date")
        minute, hour = self._expression.split()[-5:-3]
        self._is_fixed = not (minute.startswith("*") or hour.startswith("*"))

    def after(self, time: int) -> int:
        second = time // SECOND
        local = self._local(second)
        tick = self._first_match(local, second)
        if not self._is_fixed and (again := self._second_of(local, fold=1)) > second:
            # The clocks are about to go back, so earlier local times come again.
            change = self._clock_change(second, again)
            tick = min(tick, self._first_match(self._local(change) - timedelta(seconds=1), second))
        return min(tick * SECOND, NEVER)

    def _first_match(self, local: datetime, second: int) -> int:
        """Return the first tick that is later than both `local` and the epoch's `second`."""
        from cronsim import CronSim

        for match in CronSim(self._expression, local):
            first, last = self._second_of(match, fold=0), self._second_of(match, fold=1)
            if first > last:  # This local time does not exist.
                ticks = [self._clock_change(last, first)] if self._is_fixed else []
            else:
                ticks = [first] if self._is_fixed else [first, last]
            for tick in ticks:
                if tick > second:
                    return tick
        return NEVER

    def _local(self, second: int) -> datetime:
        return to_datetime(second * SECOND, self.zone).replace(tzinfo=None, fold=0)

    def _second_of(self, local: datetime, fold: int) -> int:
        return int(local.replace(tzinfo=self.zone, fold=fold).timestamp())

    def _clock_change(self, before: int, after: int) -> int:
        """Return the first second at which the zone has the offset that it has at `after`."""

        def offset(second: int) -> timedelta | None:
            return to_datetime(second * SECOND, self.zone).utcoffset()

        seconds, final = range(before, after + 1), offset(after)
        return seconds[bisect_left(seconds, True, key=lambda each: offset(each) == final)]


def load(stored: str) -> Timing:
    """Return the timing whose `stored` is given."""
    fields = json.loads(stored)
    return Interval(**fields) if "period" in fields else Cron(**fields)


def describe_stored(stored: str) -> str:
    """Describe a stored timing. Unlike `load`, this works without the zone's data."""
    fields = json.loads(stored)
    if "period" in fields:
        return f"every {describe(fields['period'])}"
    return f"{fields['expression']} ({fields['tz']})"


def _zone(name: str) -> tzinfo:
    """Return the time zone called `name`, or raise `ConfigError`."""
    from zoneinfo import ZoneInfo, available_timezones

    if name == "UTC":
        return UTC
    try:
        # `localtime` is a file among the zones, but differs from one machine to the next.
        if name != "localtime":
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass

    known = available_timezones() - {"localtime"}
    raise ConfigError(
        f"tz is {name!r}, but must be a time zone such as 'Europe/Berlin'."
        + (
            did_you_mean(name, known)
            if known
            else " This system has no time zones: install tzdata."
        )
    )
