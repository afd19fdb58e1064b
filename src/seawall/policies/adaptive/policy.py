"""`AdaptiveBulkhead`: limits concurrent calls to what the dependency can handle.

Users choose it over `Bulkhead` when they do not know the right limit. This file admits, queues and
rejects calls, by priority. `controller.py` computes the limit from the calls' latencies.

A call's *ticket* is a `CallSample`. `admit` returns it, and `on_success` or `on_error` gets it
back.

See `core/gate_hooks.py` for *gate*, `core/abandoned.py` for *abandoned*, and `core/waits.py` for
`Steps`.
"""

import math
from typing import Any, Unpack

from seawall.core import abandoned, classify, deadline
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import BulkheadFull
from seawall.core.gate import NO_RESULT, Gate
from seawall.core.matchers import matches
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Park, Steps
from seawall.policies.adaptive.controller import LimitController
from seawall.policies.adaptive.events import (
    AdaptiveBulkheadCallFinished,
    AdaptiveBulkheadCallPermitted,
    AdaptiveBulkheadCallRejected,
    AdaptiveBulkheadLimitChanged,
)
from seawall.policies.adaptive.priorities import CURRENT, Priority
from seawall.policies.adaptive.rounds import CallSample, LoadSignal, seconds_of
from seawall.policies.adaptive.settings import (
    AdaptiveBulkheadKeywords,
    AdaptiveBulkheadMetrics,
    AdaptiveBulkheadSettings,
)
from seawall.policies.wait_queue import Waiter, WaitQueue

# Calls of each priority may fill this multiple of the limit.
_SHARES = {Priority.CRITICAL: 1.5, Priority.HIGH: 1.25, Priority.NORMAL: 1.0, Priority.LOW: 0.75}


def _signal_of(result: Any) -> LoadSignal:
    """Classify a result. Most HTTP clients return a 503, whose speed is not the baseline."""
    status = classify.response_status(result)
    if status is None or not classify.is_transient_status(status):
        return LoadSignal.ANSWERED
    return LoadSignal.OVERLOADED if classify.is_overload_status(status) else LoadSignal.UNRELATED


class AdaptiveBulkhead(Policy[AdaptiveBulkheadSettings], Gate):
    """A bulkhead that finds its own limit, from how latency changes with the calls in flight.

    Calls over the limit get `BulkheadFull`. Those with a low `seawall.priority` are rejected first.
    """

    __slots__ = ("_controller", "_limits", "_queues", "_rejected", "_running")

    kind = "adaptive_bulkhead"
    settings_type = AdaptiveBulkheadSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[AdaptiveBulkheadKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._rejected = 0
        self._reset()

    @property
    def metrics(self) -> AdaptiveBulkheadMetrics:
        """The limit, how much of it is in use, and the latencies that it is based on."""
        with self.lock:
            controller, limit = self._controller, self._limits[Priority.NORMAL]
            return AdaptiveBulkheadMetrics(
                limit=limit,
                available_concurrent_calls=max(limit - len(self._running), 0),
                running_calls=len(self._running),
                waiting_calls=sum(map(len, self._queues.values())),
                rejected_calls=self._rejected,
                baseline_latency=seconds_of(controller.baseline),
                recent_latency=seconds_of(controller.last.log_latency if controller.last else None),
            )

    def try_admit(self) -> CallSample | None:
        if self.has_routine_listeners or abandoned.RUNNING:
            return None
        with self.lock:
            return self._take(CURRENT.get())

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[CallSample]:
        """Take a permit, wait for one up to `max_wait_duration`, or raise `BulkheadFull`."""
        controller, level, waiter = self._controller, CURRENT.get(), Waiter()
        max_wait = deadline.within_deadline(nanos(self.current_settings.max_wait_duration))
        with self.lock:
            waiter.ticket, before = self._take(level), controller.limit
            if waiter.ticket is None:
                needed = math.ceil((len(self._running) + 1) / _SHARES[level])
                controller.record_denied(self.clock.now(), needed)
                self._queues[level].join(waiter)
                if controller.limit != before:
                    self._limit_changed(before)
                    self._grant_permits()
                if not max_wait:
                    self._leave_queue(level, waiter)
            waits = waiter.ticket is None and max_wait > 0
        self.deliver_events()
        if waits:
            try:
                yield Park(self.clock, waiter, self.clock.now() + max_wait)
            except BaseException:
                if (unused := self._leave_queue(level, waiter)) is not None:
                    self._finish(unused, LoadSignal.UNRELATED)
                raise
            self._leave_queue(level, waiter)
        call: CallSample | None = waiter.ticket
        if call is None:
            raise self._reject(level)
        self.emit(AdaptiveBulkheadCallPermitted, level)
        call.scope = abandoned.watch()
        return call

    def on_success(self, ticket: CallSample, result: Any) -> None:
        signal = LoadSignal.UNRELATED
        try:
            means_overload = self.current_settings.overload_predicate
            lost = means_overload is not None and result is not NO_RESULT and means_overload(result)
            signal = LoadSignal.OVERLOADED if lost else _signal_of(result)
        finally:
            self._finish_when_idle(ticket, signal, None)

    def on_error(self, ticket: CallSample, error: BaseException) -> None:
        """Decide what `error` says about the dependency's load, and end the call."""
        settings, signal = self.current_settings, LoadSignal.UNRELATED
        failure = error if isinstance(error, Exception) else deadline.timeout_that_cancelled(error)
        try:
            if failure is not None and (
                classify.is_overload(failure)
                or matches(failure, settings.overload_exceptions, settings.overload_predicate)
            ):
                signal = LoadSignal.OVERLOADED
            elif failure is not None and classify.is_definite(failure):
                signal = LoadSignal.ANSWERED
        finally:
            self._finish_when_idle(ticket, signal, error)

    def pause_timing(self, ticket: CallSample) -> None:
        ticket.is_paused = True

    def resume_timing(self, ticket: CallSample, duration: int) -> CallSample:
        with self.lock:
            ticket.started = min(ticket.started + duration, self.clock.now())
            ticket.is_paused = False
        return ticket

    def _finish_when_idle(
        self, call: CallSample, signal: LoadSignal, error: BaseException | None
    ) -> None:
        """Record the call's outcome, and release its permit once its abandoned work has ended."""
        if (work := abandoned.find_abandoned(call.scope, error)) is None:
            self._finish(call, signal)
            return
        with self.lock:
            call.ended, call.signal = self.clock.now(), signal
        work.add_done_callback(lambda _: self._finish(call, signal))

    def _take(self, level: Priority) -> CallSample | None:
        """Take a permit if one is free. The caller holds the lock.

        This overtakes no waiter, because calls wait only while their priority has no free permit.
        """
        running = self._running
        if len(running) >= self._limits[level]:
            return None
        call = CallSample(self.clock.now(), len(running) + 1)
        running.add(call)
        self._controller.round.started(call, _SHARES[level])
        return call

    def _finish(self, call: CallSample, signal: LoadSignal) -> None:
        """Release the call's permit, update the limit, and admit waiting calls."""
        controller = self._controller
        with self.lock:
            if call not in self._running:  # It started before a fork.
                return
            self._running.remove(call)
            now, before = self.clock.now(), controller.limit
            if call.ended is None:
                call.ended, call.signal = now, signal
            controller.call_ended(call, now, self.clock.wall())
            if controller.limit != before:
                self._limit_changed(before)
            self._grant_permits()
        if self.has_routine_listeners:
            self.emit(AdaptiveBulkheadCallFinished, (now - call.started) / SECOND)
        self.deliver_events()

    def _limit_changed(self, before: float) -> None:
        self._update_limits()
        if (after := int(self._controller.limit)) != int(before) and self.subscriptions:
            self.queue_event(AdaptiveBulkheadLimitChanged, int(before), after)

    def _grant_permits(self) -> None:
        """Give free permits to the waiters, highest priority first. The caller holds the lock."""
        for level, queue in self._queues.items():
            while queue and (call := self._take(level)) is not None:
                if not queue.grant(call):
                    call.signal = LoadSignal.UNRELATED
                    self._running.remove(call)

    def _leave_queue(self, level: Priority, waiter: Waiter) -> Any:
        with self.lock:
            return self._queues[level].leave(waiter)

    def _reject(self, level: Priority) -> BulkheadFull:
        with self.lock:
            self._rejected += 1
        self.emit(AdaptiveBulkheadCallRejected, level)
        return BulkheadFull(
            f"{self.title} is full: it allows {self._limits[level]} at once for now, "
            f"at {level} priority",
            policy=self.name,
        )

    def _update_limits(self) -> None:
        limit, max_limit = int(self._controller.limit), self.current_settings.max_limit
        # Rounded away from the limit, so that priorities differ under a small limit too.
        self._limits = {
            level: min(max((math.ceil if share > 1 else math.floor)(limit * share), 1), max_limit)
            for level, share in _SHARES.items()
        }

    def on_settings_changed(self, before: AdaptiveBulkheadSettings) -> None:
        self._controller.apply_settings(self.current_settings)
        self._update_limits()
        self._grant_permits()

    def _reset(self) -> None:
        self._controller = LimitController(self.current_settings)
        self._running: set[CallSample] = set()
        self._queues = {level: WaitQueue[Waiter]() for level in Priority}
        self._update_limits()

    def after_fork(self) -> None:
        super().after_fork()
        self._reset()
