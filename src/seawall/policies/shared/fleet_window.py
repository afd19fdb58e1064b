"""The calls of a fleet as one sliding window, put together from a report of each process.

Each process writes only its own report, so writers never race. Only a process whose calls are
failing reads the reports. Times are microseconds.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from seawall.core.shared_state import SharedRecord
from seawall.policies.breaker.settings import CircuitBreakerSettings, SlidingWindowType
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
    def is_spotless(self) -> bool:
        return not (self.failed or self.slow)

    def scaled(self, calls: float) -> "CallSlice":
        """So many calls with the same rates."""
        part = calls / self.calls
        return CallSlice(self.time, calls, self.failed * part, self.slow * part)

    def exceeded(self, settings: CircuitBreakerSettings) -> list[PendingEvent]:
        """An event for each threshold that these calls reach."""
        if not self.calls:
            return []
        rates = 100 * self.failed / self.calls, 100 * self.slow / self.calls
        return exceeded_thresholds(settings, *rates)


def total(slices: Iterable[CallSlice]) -> CallSlice:
    times, *counts = zip(CallSlice(0, 0, 0, 0), *slices, strict=True)
    return CallSlice(max(times), *map(sum, counts))


class CallLog:
    """One process's window as slices, oldest first. It is sampled, so a call costs it nothing."""

    def __init__(self) -> None:
        self.slices: list[CallSlice] = []
        self._window: object = None
        self._totals = (0, 0, 0)

    def sample(
        self, window: object, tally: WindowCounts, totals: tuple[int, int, int], now: int
    ) -> CallSlice | None:
        """Add a slice for the calls since the last sample, and return it.

        `totals` counts all calls, failed calls and slow calls. `tally` is what `window` holds.
        """
        calls, failed, slow = (new - old for new, old in zip(totals, self._totals, strict=True))
        self._totals = totals
        if window is not self._window:
            self._window, self.slices = window, []
            calls, failed, slow = tally[:3]
        if calls <= 0 or not tally.buffered:
            return None
        self.slices = _coalesced(
            _within([*self.slices, CallSlice(now, calls, failed, slow)], tally)
        )
        return self.slices[-1]


def _within(slices: list[CallSlice], tally: WindowCounts) -> list[CallSlice]:
    """Drop the slices that have left the window.

    The one that is leaving takes the rates of its part that is still inside. If that is the only
    one, it keeps its size, so that a busy process weighs more in the pool than a quiet one.
    """
    calls, failed, slow = map(float, tally[:3])
    for index in reversed(range(len(slices))):
        each = slices[index]
        if each.calls >= calls:
            part = CallSlice(each.time, calls, min(max(failed, 0), calls), min(max(slow, 0), calls))
            newer = slices[index + 1 :]
            return [part, *newer] if newer else [part.scaled(each.calls)]
        calls, failed, slow = calls - each.calls, failed - each.failed, slow - each.slow
    return slices


def _coalesced(slices: list[CallSlice]) -> list[CallSlice]:
    """Join the two neighbours that are closest in time for their age, if there are too many."""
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
    """A process's calls in the fleet's `epoch`. The `time` of each slice is its age at `written`.

    The report does not age until the next is `due`: a bad call would have brought that one sooner.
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
        if settings.sliding_window_type is SlidingWindowType.TIME_BASED:
            lifetime = settings.sliding_window_size * _SECOND
        return SharedRecord(json.dumps(self, separators=(",", ":")), self.due + lifetime)

    def aged(self, now: int) -> list[CallSlice]:
        """The slices with their ages at `now`."""
        overdue = max(now - self.due, 0)
        return [each._replace(time=each.time + overdue) for each in self.slices]


class ThresholdResult(NamedTuple):
    """The thresholds that the pooled calls have `exceeded`, if they are enough to judge.

    `is_widespread` says that the calls of all but the worst process reach a threshold too.
    """

    exceeded: list[PendingEvent]
    is_widespread: bool
    callers: int


def judge(
    reports: Mapping[str, CallReport], epoch: str | None, now: int, settings: CircuitBreakerSettings
) -> ThresholdResult:
    """Judge the calls of the reports that are from `epoch`."""
    calls = {
        member: report.aged(now)
        for member, report in reports.items()
        # A report from the future was written before the store's clock was set back.
        if report.epoch == epoch and report.slices and report.written < now + _SECOND
    }
    pooled, minimum = _window(calls, settings)
    whole = total(pooled.values())
    if round(whole.calls) < minimum or not (exceeded := whole.exceeded(settings)):
        return ThresholdResult([], False, len(calls))
    worst = max(pooled, key=lambda member: pooled[member].failed + pooled[member].slow)
    others = [each for member, each in pooled.items() if member != worst]
    # A process that is too quiet to be in the window still speaks for the dependency.
    latest = (slices[-1] for member, slices in calls.items() if member not in pooled)
    others += [each.scaled(1) for each in latest if not each.exceeded(settings)]
    return ThresholdResult(exceeded, bool(total(others).exceeded(settings)), len(calls))


def _window(
    calls: Mapping[str, list[CallSlice]], settings: CircuitBreakerSettings
) -> tuple[dict[str, CallSlice], int]:
    """Each process's part of the fleet's window, and the least number of calls to judge."""
    size, minimum = settings.sliding_window_size, settings.minimum_number_of_calls
    timed = settings.sliding_window_type is SlidingWindowType.TIME_BASED
    span, room = (size * _SECOND, 0.0) if timed else (_MIN_SPAN, float(size))
    parts: dict[str, list[CallSlice]] = {}
    newest_first = sorted((each, member) for member, slices in calls.items() for each in slices)
    for each, member in newest_first:
        inside = each.calls if each.time < span else min(each.calls, room)
        if inside <= 0:
            break
        parts.setdefault(member, []).append(each.scaled(inside))
        room -= inside
    pooled = {member: total(slices) for member, slices in parts.items()}
    return pooled, minimum if timed else min(minimum, size)
