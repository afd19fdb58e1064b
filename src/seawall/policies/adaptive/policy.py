"""The adaptive bulkhead: as many calls at a time as the dependency can take."""

import math
from collections import OrderedDict
from typing import Any, Unpack

from seawall.core import abandoned, classify, deadline
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import BulkheadFull
from seawall.core.events.overload import (
    AdaptiveBulkheadCallFinished,
    AdaptiveBulkheadCallPermitted,
    AdaptiveBulkheadCallRejected,
    AdaptiveBulkheadLimitChanged,
)
from seawall.core.gate import NO_RESULT, Gate
from seawall.core.matching import matches
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Kwargs
from seawall.core.waiting import Park, Signal, Steps
from seawall.policies.adaptive.governor import Governor
from seawall.policies.adaptive.priorities import CURRENT, Priority
from seawall.policies.adaptive.rounds import Call, Verdict, seconds_of
from seawall.policies.adaptive.settings import (
    AdaptiveBulkheadKeywords,
    AdaptiveBulkheadMetrics,
    AdaptiveBulkheadSettings,
)

# The part of the limit that calls of each priority may fill.
_SHARES = {Priority.CRITICAL: 1.5, Priority.HIGH: 1.25, Priority.NORMAL: 1.0, Priority.LOW: 0.75}


class _Waiter(Signal):
    call: Call | None = None


def _verdict_on(result: Any) -> Verdict:
    """Most HTTP clients return a 503 and do not raise it. Its speed is not the baseline."""
    status = classify.response_status(result)
    if status is None or not classify.is_transient_status(status):
        return Verdict.ANSWERED
    return Verdict.OVERLOADED if classify.is_overload_status(status) else Verdict.UNRELATED


class AdaptiveBulkhead(Policy[AdaptiveBulkheadSettings], Gate):
    """A bulkhead that finds its own limit, from how latency answers to the calls in flight.

    Calls over the limit get `BulkheadFull`, those of a low `seawall.priority` first.
    """

    __slots__ = ("_ceilings", "_governor", "_lines", "_rejected", "_running")

    kind = "adaptive_bulkhead"
    settings_type = AdaptiveBulkheadSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[AdaptiveBulkheadKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._rejected = 0
        self._start_afresh()

    @property
    def metrics(self) -> AdaptiveBulkheadMetrics:
        """The limit, its use, and the latencies that it was found from."""
        with self._lock:
            governor, limit = self._governor, self._ceilings[Priority.NORMAL]
            return AdaptiveBulkheadMetrics(
                limit=limit,
                available_concurrent_calls=max(limit - len(self._running), 0),
                running_calls=len(self._running),
                waiting_calls=sum(map(len, self._lines.values())),
                rejected_calls=self._rejected,
                baseline_latency=seconds_of(governor.baseline),
                recent_latency=seconds_of(governor.last.cost if governor.last else None),
            )

    def _enter(self) -> Call | None:
        if self._observed or abandoned.RUNNING:
            return None
        with self._lock:
            return self._take(CURRENT.get())

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[Call]:
        governor, level, waiter = self._governor, CURRENT.get(), _Waiter()
        patience = deadline.within_deadline(nanos(self._settings.max_wait_duration))
        with self._lock:
            waiter.call, before = self._take(level), governor.limit
            if waiter.call is None:
                needed = math.ceil((len(self._running) + 1) / _SHARES[level])
                governor.held_back(self.clock.now(), needed)
                self._lines[level][waiter] = None
                if governor.limit != before:
                    self._limit_changed(before)
                    self._hand_out()
                if not patience:
                    self._leave_line(level, waiter)
            waits = waiter.call is None and patience > 0
        self._deliver_events()
        if waits:
            try:
                yield Park(self.clock, waiter, self.clock.now() + patience)
            except BaseException:
                if (unused := self._leave_line(level, waiter)) is not None:
                    self._finish(unused, Verdict.UNRELATED)
                raise
            self._leave_line(level, waiter)
        if waiter.call is None:
            raise self._refusal(level)
        self._emit(AdaptiveBulkheadCallPermitted, level)
        waiter.call.scope = abandoned.watch()
        return waiter.call

    def _ok(self, ticket: Call, result: Any) -> None:
        verdict = Verdict.UNRELATED
        try:
            means_overload = self._settings.overload_predicate
            lost = means_overload is not None and result is not NO_RESULT and means_overload(result)
            verdict = Verdict.OVERLOADED if lost else _verdict_on(result)
        finally:
            self._finish_when_idle(ticket, verdict, None)

    def _fail(self, ticket: Call, error: BaseException) -> None:
        settings, verdict = self._settings, Verdict.UNRELATED
        failure = error if isinstance(error, Exception) else deadline.timeout_behind(error)
        try:
            if failure is not None and (
                classify.is_overload(failure)
                or matches(failure, settings.overload_exceptions, settings.overload_predicate)
            ):
                verdict = Verdict.OVERLOADED
            elif failure is not None and classify.is_definite(failure):
                verdict = Verdict.ANSWERED
        finally:
            self._finish_when_idle(ticket, verdict, error)

    def _stop_timing(self, ticket: Call) -> None:
        ticket.is_paused = True

    def _resume_timing(self, ticket: Call, duration: int) -> Call:
        with self._lock:
            ticket.started = min(ticket.started + duration, self.clock.now())
            ticket.is_paused = False
        return ticket

    def _finish_when_idle(self, call: Call, verdict: Verdict, error: BaseException | None) -> None:
        """The caller has its outcome, but work that it abandoned keeps the permit."""
        if (work := abandoned.left_running(call.scope, error)) is None:
            self._finish(call, verdict)
            return
        with self._lock:
            call.ended, call.verdict = self.clock.now(), verdict
        work.add_done_callback(lambda _: self._finish(call, verdict))

    def _take(self, level: Priority) -> Call | None:
        """Runs under the lock. Nobody is overtaken: a line waits only while its ceiling is met."""
        running = self._running
        if len(running) >= self._ceilings[level]:
            return None
        call = Call(self.clock.now(), len(running) + 1)
        running.add(call)
        self._governor.round.started(call, _SHARES[level])
        return call

    def _finish(self, call: Call, verdict: Verdict) -> None:
        governor = self._governor
        with self._lock:
            if call not in self._running:  # It started before a fork.
                return
            self._running.remove(call)
            now, before = self.clock.now(), governor.limit
            if call.ended is None:
                call.ended, call.verdict = now, verdict
            governor.call_ended(call, now, self.clock.wall())
            if governor.limit != before:
                self._limit_changed(before)
            self._hand_out()
        if self._observed:
            self._emit(AdaptiveBulkheadCallFinished, (now - call.started) / SECOND)
        self._deliver_events()

    def _limit_changed(self, before: float) -> None:
        self._set_ceilings()
        if (after := int(self._governor.limit)) != int(before) and self._subscriptions:
            self._queue_event(AdaptiveBulkheadLimitChanged, int(before), after)

    def _hand_out(self) -> None:
        for level, line in self._lines.items():
            while line and (call := self._take(level)) is not None:
                waiter, _ = line.popitem(last=False)
                waiter.call = call
                if not waiter.set():
                    waiter.call, call.verdict = None, Verdict.UNRELATED
                    self._running.remove(call)

    def _leave_line(self, level: Priority, waiter: _Waiter) -> Call | None:
        with self._lock:
            self._lines[level].pop(waiter, None)
            return waiter.call

    def _refusal(self, level: Priority) -> BulkheadFull:
        with self._lock:
            self._rejected += 1
        self._emit(AdaptiveBulkheadCallRejected, level)
        return BulkheadFull(
            f"{self._title} is full: it allows {self._ceilings[level]} at once for now, "
            f"at {level} priority",
            policy=self.name,
        )

    def _set_ceilings(self) -> None:
        limit, most = int(self._governor.limit), self._settings.max_limit
        # Rounded away from the limit, so that priorities differ under a small limit too.
        self._ceilings = {
            level: min(max((math.ceil if share > 1 else math.floor)(limit * share), 1), most)
            for level, share in _SHARES.items()
        }

    def _settings_changed(self, before: AdaptiveBulkheadSettings) -> None:
        self._governor.retune(self._settings)
        self._set_ceilings()
        self._hand_out()

    def _start_afresh(self) -> None:
        self._governor = Governor(self._settings)
        self._running: set[Call] = set()
        self._lines: dict[Priority, OrderedDict[_Waiter, None]]
        self._lines = {level: OrderedDict() for level in Priority}
        self._set_ceilings()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._start_afresh()
