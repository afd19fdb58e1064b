"""The calls of a whole fleet as one sliding window, built from one report for each process.

Each process writes only its own report, so writers never race. Only a process whose calls are
failing reads the reports. Times are microseconds.

`reporter.py` uses this for a circuit breaker that processes share, to decide whether it should open
in all of them. A process samples its window into *slices*: the counts of the calls in one short
period. Its *report* is those slices. To *pool* is to add up the newest slices of all reports.

See `breaker_state.py` for *epoch*.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from seawall.core.shared_state import SharedRecord
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state_machine import PendingEvent, exceeded_thresholds
from seawall.policies.breaker.windows import WindowCounts

_SECOND = 1_000_000
_MAX_SLICES = 32
# A count window covers at least this long, so that it holds every busy process's last report.
_MIN_SPAN = _SECOND // 2
# How long a count window keeps the calls of a process that has gone quiet.
_REPORT_LIFETIME = 300 * _SECOND


class CallSlice(NamedTuple):
    """The calls of one process that ended between the slice before this one and `time`."""

    time: int
    calls: float
    failed: float
    slow: float

    @property
    def is_all_good(self) -> bool:
        return not (self.failed or self.slow)

    def scaled(self, calls: float) -> "CallSlice":
        """Return a slice of `calls` calls with the same rates."""
        part = calls / self.calls
        return CallSlice(self.time, calls, self.failed * part, self.slow * part)

    def exceeded(self, settings: CircuitBreakerSettings) -> list[PendingEvent]:
        """Return an event for each threshold that these calls reach."""
        if not self.calls:
            return []
        rates = 100 * self.failed / self.calls, 100 * self.slow / self.calls
        return exceeded_thresholds(settings, *rates)


def total(slices: Iterable[CallSlice]) -> CallSlice:
    """Return the sum of `slices`, with the highest of their times."""
    times, *counts = zip(CallSlice(0, 0, 0, 0), *slices, strict=True)
    return CallSlice(max(times), *map(sum, counts))


class CallLog:
    """One process's window as slices, oldest first. It is sampled, so it adds no cost to a call."""

    def __init__(self) -> None:
        self.slices: list[CallSlice] = []
        self._pool: object = None
        self._totals = (0, 0, 0)

    def sample(
        self, window: object, counts: WindowCounts, totals: tuple[int, int, int], now: int
    ) -> CallSlice | None:
        """Add a slice for the calls since the last sample, and return it.

        `totals` counts all calls, failed calls and slow calls. `counts` is what `window` holds.
        """
        calls, failed, slow = (new - old for new, old in zip(totals, self._totals, strict=True))
        self._totals = totals
        if window is not self._pool:
            self._pool, self.slices = window, []
            calls, failed, slow = counts[:3]
        if calls <= 0 or not counts.buffered:
            return None
        slices = [*self.slices, CallSlice(now, calls, failed, slow)]
        self.slices = _coalesce(_trim_to_window(slices, counts))
        return self.slices[-1]


def _trim_to_window(slices: list[CallSlice], counts: WindowCounts) -> list[CallSlice]:
    """Drop the slices that have left the window.

    A slice that is partly inside gets the rates of that part. If it is the only slice, it keeps its
    size, so that a busy process weighs more in the pool than a quiet one.
    """
    calls, failed, slow = map(float, counts[:3])
    for index in reversed(range(len(slices))):
        each = slices[index]
        if each.calls >= calls:
            part = CallSlice(each.time, calls, min(max(failed, 0), calls), min(max(slow, 0), calls))
            newer = slices[index + 1 :]
            return [part, *newer] if newer else [part.scaled(each.calls)]
        calls, failed, slow = calls - each.calls, failed - each.failed, slow - each.slow
    return slices


def _coalesce(slices: list[CallSlice]) -> list[CallSlice]:
    """If there are too many slices, merge the two that are closest in time for their age."""
    if len(slices) > _MAX_SLICES:
        now = slices[-1].time + 1

        def span(index: int) -> float:
            return (slices[index + 1].time - slices[index - 1].time) / (now - slices[index].time)

        index = min(range(1, len(slices) - 1), key=span)
        slices[index : index + 2] = [
            total(slices[index : index + 2])._replace(time=slices[index + 1].time)
        ]
    return slices


class CallReport(NamedTuple):
    """One process's calls in the fleet's `epoch`, as they are stored.

    The `time` of each slice is its age when the report was `written`. The report does not age until
    the next one is `due`, because a bad call would have been reported sooner.
    """

    epoch: str | None
    written: int
    due: int
    slices: list[CallSlice]

    @classmethod
    def read(cls, record: SharedRecord) -> Self:
        epoch, written, due, slices = json.loads(record.text)[:4]
        return cls(epoch, written, due, [CallSlice(*each) for each in slices])

    def record(self, settings: CircuitBreakerSettings) -> SharedRecord:
        lifetime = _REPORT_LIFETIME
        if settings.counts_seconds:
            lifetime = settings.sliding_window_size * _SECOND
        return SharedRecord(json.dumps(self, separators=(",", ":")), self.due + lifetime)

    def aged(self, now: int) -> list[CallSlice]:
        """Return the slices with their ages at `now`."""
        overdue = max(now - self.due, 0)
        return [each._replace(time=each.time + overdue) for each in self.slices]


class ThresholdResult(NamedTuple):
    """The thresholds that the pooled calls have `exceeded`, and how many `processes` reported.

    `exceeded` is empty below the minimum number of calls. `is_widespread` says that a threshold is
    still reached without the worst process.
    """

    exceeded: list[PendingEvent]
    is_widespread: bool
    processes: int


def check_thresholds(
    reports: Mapping[str, CallReport], epoch: str | None, now: int, settings: CircuitBreakerSettings
) -> ThresholdResult:
    """Pool the reports that are from `epoch`, and compare their rates with the thresholds."""
    calls = {
        member: report.aged(now)
        for member, report in reports.items()
        # A report from the future was written before the store's clock was set back.
        if report.epoch == epoch and report.slices and report.written < now + _SECOND
    }
    pooled = _pool(calls, settings)
    overall = total(pooled.values())
    if round(overall.calls) < settings.calls_needed or not (exceeded := overall.exceeded(settings)):
        return ThresholdResult([], False, len(calls))
    worst = max(pooled, key=lambda member: pooled[member].failed + pooled[member].slow)
    others = [each for member, each in pooled.items() if member != worst]
    # A process with no call in the window still counts as one good call, if it was healthy.
    latest = (slices[-1] for member, slices in calls.items() if member not in pooled)
    others += [each.scaled(1) for each in latest if not each.exceeded(settings)]
    return ThresholdResult(exceeded, bool(total(others).exceeded(settings)), len(calls))


def _pool(
    calls: Mapping[str, list[CallSlice]], settings: CircuitBreakerSettings
) -> dict[str, CallSlice]:
    """Return each process's part of the fleet's window."""
    size = settings.sliding_window_size
    span, capacity = (size * _SECOND, 0.0) if settings.counts_seconds else (_MIN_SPAN, float(size))
    parts: dict[str, list[CallSlice]] = {}
    newest_first = sorted((each, member) for member, slices in calls.items() for each in slices)
    for each, member in newest_first:
        inside = each.calls if each.time < span else min(each.calls, capacity)
        if inside <= 0:
            break
        parts.setdefault(member, []).append(each.scaled(inside))
        capacity -= inside
    return {member: total(slices) for member, slices in parts.items()}
