"""Reports one breaker's calls to the store in the background, and has the fleet's judged."""

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.shared_state import MICROSECOND
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state_machine import PendingEvent
from seawall.policies.shared.client import StoreClient
from seawall.policies.shared.fleet_window import CallLog, CallReport, CallSlice, judge
from seawall.policies.shared.monitor import BEAT

# How often calls are reported: if all were good, if some were bad, and if they reach a threshold.
_HEALTHY_INTERVAL, _MIXED_INTERVAL, _FAILING_INTERVAL = SECOND, BEAT, 50 * MILLISECOND
# How long after its last failing calls a process goes on judging, since the others report later.
_JUDGING_LASTS = 2 * SECOND


class Reporter:
    """Decides when to report and to judge. Its intervals are real time."""

    def __init__(self, link: StoreClient) -> None:
        self._link = link
        self._collection_keys = f"calls:{link.name}"
        self.log = CallLog()
        #: The earliest time at which a bad call wakes the background thread again.
        self.resumes_at = 0
        self._reported_at = self._judges_until = 0
        self._interval: int | None = None
        self._clock_offset: int | None = None

    @property
    def is_due(self) -> bool:
        """Whether there is something to report or to judge."""
        now = SYSTEM_CLOCK.now()
        return now < self._judges_until or self._must_report(now)

    def local_time(self) -> int:
        """The time for the log's slices. Unlike the store's, it never steps."""
        return self._link.state.clock.now() // MICROSECOND

    def set_store_time(self, now: int) -> None:
        self._clock_offset = now - self.local_time()

    def added(self, calls: CallSlice, settings: CircuitBreakerSettings) -> None:
        """Schedule a report for a new slice of the log."""
        if calls.exceeded(settings):
            self.hurry()
        else:
            interval = _HEALTHY_INTERVAL if calls.is_spotless else _MIXED_INTERVAL
            self._interval = interval if self._interval is None else min(interval, self._interval)

    def hurry(self) -> None:
        """Report at the next chance, and judge."""
        self._interval, self._judges_until = 0, SYSTEM_CLOCK.now() + _JUDGING_LASTS

    def stop_waiting(self) -> bool:
        """Make a scheduled report due. Returns whether there is one."""
        if self._interval is not None:
            self._interval = 0
        return self._interval is not None

    def postpone(self) -> None:
        self.resumes_at = SYSTEM_CLOCK.now() + _FAILING_INTERVAL

    def after_fork(self) -> None:
        """The calls so far are the parent's to report."""
        self.log.slices, self._interval, self._judges_until = [], None, 0

    def stop_judging(self) -> None:
        self._judges_until = 0

    def run(
        self, epoch: str | None, settings: CircuitBreakerSettings, timeout: int
    ) -> list[PendingEvent]:
        """Report and judge, if that is due. Returns events if the fleet should open."""
        link, now = self._link, SYSTEM_CLOCK.now()
        if self._must_report(now):
            self._interval, self._reported_at = None, now
            if self._clock_offset is None:
                self.set_store_time(
                    link.state.read(self._collection_keys, (link.member,), timeout).now
                )
            report = self._report(epoch, settings)
            link.state.put(self._collection_keys, link.member, report.record(settings), timeout)
        if now >= self._judges_until:
            return []
        seen = link.state.read(self._collection_keys, None, timeout)
        reports = {member: CallReport.read(record) for member, record in seen.records.items()}
        exceeded, is_widespread, callers = judge(reports, epoch, seen.now, settings)
        if exceeded and not is_widespread and callers == 1:
            # A process that has no peers is the fleet, and its successor should find it open.
            return exceeded if link.attend(timeout).members == 1 else []
        return exceeded if is_widespread else []

    def _must_report(self, now: int) -> bool:
        return self._interval is not None and now + BEAT // 2 >= self._reported_at + self._interval

    def _report(self, epoch: str | None, settings: CircuitBreakerSettings) -> CallReport:
        now, slices = self.local_time(), list(self.log.slices)
        interval = 0
        if slices and not slices[-1].exceeded(settings):
            interval = BEAT + (_HEALTHY_INTERVAL if slices[-1].is_spotless else 0)
        written = now + (self._clock_offset or 0)
        ages = [each._replace(time=now - each.time) for each in slices]
        return CallReport(epoch, written, written + interval // MICROSECOND, ages)
