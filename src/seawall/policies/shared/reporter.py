"""Reports a shared breaker's calls to the store, and checks the fleet's pooled calls.

A circuit breaker with `store=` opens in all processes when their calls together reach a threshold.
So each process writes a *report* of its recent calls, and `fleet_window.py` *pools* the reports,
which means that it adds them up. `SharedBreakerBackend` owns one `Reporter`, and calls `run` on its
background thread. A *bad* call is one that failed or was slow. A *slice* is the counts of the calls
in one short period.

See `breaker_state.py` for *epoch*, `client.py` for *client*, and `monitor.py` for *monitor*.
"""

from collections import deque

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.shared_state import MICROSECOND
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state_machine import PendingEvent
from seawall.policies.shared.client import StoreClient
from seawall.policies.shared.fleet_window import CallLog, CallReport, CallSlice, check_thresholds
from seawall.policies.shared.monitor import TICK

# How often calls are reported: if all were good, if some were bad, and if they reach a threshold.
_HEALTHY_INTERVAL, _MIXED_INTERVAL, _FAILING_INTERVAL = SECOND, TICK, 50 * MILLISECOND
# How long a process keeps checking after its last failing calls, because its peers report later.
_CHECK_DURATION = 2 * SECOND


class Reporter:
    """Decides when a breaker's backend writes its report, and when it reads all the reports.

    A healthy process only writes, once a second. A process with failing calls writes sooner, and
    also reads. The intervals are real time, whatever the policy's clock.
    """

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._collection = f"calls:{client.name}"
        self.log = CallLog()
        #: The earliest time at which a bad call wakes the background thread again.
        self.next_wake_at = 0
        self._reported_at = self._check_until = 0
        self._interval: int | None = None
        # The latest readings of the store's time minus the local time. A reading is too low if this
        # process was paused while the reply arrived, so the highest one is used.
        self._clock_offsets: deque[int] = deque(maxlen=4)

    @property
    def is_due(self) -> bool:
        """Whether `run` has something to do."""
        now = SYSTEM_CLOCK.now()
        return now < self._check_until or self._must_report(now)

    def local_time(self) -> int:
        """Return the time for the log's slices. Unlike the store's time, it never jumps."""
        return self._client.state.clock.now() // MICROSECOND

    def set_store_time(self, now: int) -> None:
        """Record the store's current time in microseconds, for the reports' timestamps."""
        self._clock_offsets.append(now - self.local_time())

    def schedule(self, calls: CallSlice, settings: CircuitBreakerSettings) -> None:
        """Schedule a report for a new slice of the log."""
        if calls.exceeded(settings):
            self.report_soon()
        else:
            interval = _HEALTHY_INTERVAL if calls.is_all_good else _MIXED_INTERVAL
            self._interval = interval if self._interval is None else min(interval, self._interval)

    def report_soon(self) -> None:
        """Report at the next chance, and check the pooled calls for a while."""
        self._interval, self._check_until = 0, SYSTEM_CLOCK.now() + _CHECK_DURATION

    def make_due(self) -> bool:
        """Make a scheduled report due, as the store closes. Returns whether there is one."""
        if self._interval is not None:
            self._interval = 0
        return self._interval is not None

    def postpone_wake(self) -> None:
        """Keep further bad calls from waking the background thread for a moment."""
        self.next_wake_at = SYSTEM_CLOCK.now() + _FAILING_INTERVAL

    def after_fork(self) -> None:
        """Forget the calls so far, which the parent reports."""
        self.log.slices, self._interval, self._check_until = [], None, 0

    def stop_checking(self) -> None:
        self._check_until = 0

    def run(
        self, epoch: str | None, settings: CircuitBreakerSettings, timeout: int
    ) -> list[PendingEvent]:
        """Report and check, if that is due. Returns events if the fleet should open."""
        client, now = self._client, SYSTEM_CLOCK.now()
        if self._must_report(now):
            self._interval, self._reported_at = None, now
            if not self._clock_offsets:
                self.set_store_time(
                    client.state.read(self._collection, (client.member_id,), timeout).now
                )
            report = self._report(epoch, settings)
            client.state.put(self._collection, client.member_id, report.record(settings), timeout)
        if now >= self._check_until:
            return []
        seen = client.state.read(self._collection, None, timeout)
        reports = {member: CallReport.read(record) for member, record in seen.records.items()}
        exceeded, is_widespread, processes = check_thresholds(reports, epoch, seen.now, settings)
        if exceeded and not is_widespread and processes == 1:
            # A process with no peers is the whole fleet. It opens the breaker in the store, for the
            # processes that start later.
            return exceeded if client.heartbeat(timeout).members == 1 else []
        return exceeded if is_widespread else []

    def _must_report(self, now: int) -> bool:
        return self._interval is not None and now + TICK // 2 >= self._reported_at + self._interval

    def _report(self, epoch: str | None, settings: CircuitBreakerSettings) -> CallReport:
        now, slices = self.local_time(), list(self.log.slices)
        interval = 0
        if slices and not slices[-1].exceeded(settings):
            interval = TICK + (_HEALTHY_INTERVAL if slices[-1].is_all_good else 0)
        written = now + max(self._clock_offsets.copy())
        ages = [each._replace(time=now - each.time) for each in slices]
        return CallReport(epoch, written, written + interval // MICROSECOND, ages)
