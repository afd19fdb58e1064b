"""The circuit breaker, which stops calls to a failing dependency and probes for its recovery."""

import logging
from collections.abc import Callable
from typing import Any, Unpack

from seawall.core import deadline
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.events import Event
from seawall.core.gate import NO_RESULT, Gate
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.settings import Choice
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.breaker.backend import BreakerBackend, Ticket
from seawall.policies.breaker.events import (
    CircuitBreakerError,
    CircuitBreakerIgnoredError,
    CircuitBreakerReset,
    CircuitBreakerStateTransition,
    CircuitBreakerSuccess,
)
from seawall.policies.breaker.metrics import CircuitBreakerMetrics
from seawall.policies.breaker.outcomes import CallOutcome, classify_error, classify_result
from seawall.policies.breaker.settings import CircuitBreakerKeywords, CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import SILENT


class CircuitBreaker(Policy[CircuitBreakerSettings], Gate):
    """Rejects calls with `CallNotPermitted` once too many recent calls failed or were slow.

    After a wait, it admits a few calls as probes. Their outcomes close it or open it again. With a
    `store`, all the breakers of this name, in every process, open and close together.
    """

    __slots__ = ("_is_local", "_machine", "_now", "_successes", "backend")

    kind = "circuit_breaker"
    settings_type = CircuitBreakerSettings

    backend: BreakerBackend

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[CircuitBreakerKeywords],
    ) -> None:
        super().__init__(name, clock, settings)
        self._now, self._is_local = self.clock.now, store is None
        if store is None:
            self.backend = BreakerBackend(self)
        else:
            # Imported here, so that a local breaker loads no store code.
            from seawall.policies.overrides.standalone import follow_overrides
            from seawall.policies.shared.breaker import SharedBreakerBackend

            self.backend = shared = SharedBreakerBackend(self, store)
            follow_overrides(shared)
            shared.start()
        # The fast path reads these directly.
        self._machine, self._successes = self.backend.machine, self.backend.successes

    @property
    def store(self) -> Any:
        """The store through which processes share this breaker, or `None`."""
        return self.backend.store

    @property
    def state(self) -> State:
        """The current state. An open breaker stays open past its wait until a call arrives."""
        return self.backend.state

    @property
    def metrics(self) -> CircuitBreakerMetrics:
        """The current window, and totals since the breaker was built."""
        return self.backend.run(self.backend.snapshot)

    def transition_to(self, state: State | str) -> None:
        """Move to `state` by hand. With a store, the whole fleet moves.

        Entering any state but `OPEN` clears the window.
        """
        self.backend.transition_to(Choice(*State).check(f"{self.title}: state", state))

    def reset(self) -> None:
        """Close the breaker and clear its window. With a store, this happens in every process."""
        self.backend.transition_to(State.CLOSED, (CircuitBreakerReset,))

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._machine.phase.state}>"

    def try_admit(self) -> Ticket | None:
        phase, now = self._machine.phase, self._now
        if phase.admits_all and (self._is_local or self.backend.is_in_sync()):
            return phase, now()
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        return self.backend.admit()

    def on_success(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        phase, started = ticket
        clock = self._now
        duration = clock() - started
        if duration > phase.skip_window_limit:
            window = phase.window
            if duration > phase.fast_path_limit or (
                window.timed and started + duration >= window.fresh_until
            ):
                self._record(ticket, classify_result, result, None)
                return None if self._is_local else self.backend.after_call(phase)
            number = next(window.numbers)
            if self.has_routine_listeners:
                self.emit(CircuitBreakerSuccess, duration / SECOND)
            if number < window.check_until or number == window.all_successes_at:
                return self.backend.check_success(phase, duration)
        successes = self._successes
        successes.count += 1
        successes.total += duration
        return None

    def on_error(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        phase, started = ticket
        threshold = self._machine.settings.slow_call_duration_threshold
        failure = error if isinstance(error, Exception) else deadline.timeout_that_cancelled(error)
        if failure is not None:
            self._record(ticket, classify_error, failure, failure)
        elif not isinstance(error, GeneratorExit) and self._now() - started > nanos(threshold):
            # Otherwise, callers with their own timeouts would hide a dependency that hangs.
            self._record(ticket, classify_result, NO_RESULT, None)
        else:
            self.backend.release_probe(phase)
        # A cancelled or interrupted caller does not wait for a store. The monitor reports later.
        if self._is_local or not isinstance(error, Exception):
            return None
        return self.backend.after_call(phase, has_raised=True)

    def resume_timing(self, ticket: Ticket, duration: int) -> Ticket:
        return ticket[0], ticket[1] + duration

    def publish(self, event: Event) -> None:
        if isinstance(event, CircuitBreakerStateTransition):
            level = logging.WARNING if event.to_state is State.OPEN else logging.INFO
            log.log(level, "%s went from %s to %s", self.title, event.from_state, event.to_state)
        super().publish(event)

    def on_settings_changed(self, before: CircuitBreakerSettings) -> None:
        self._machine.apply_settings(self.settings, self._now())

    def refresh_fast_path(self) -> None:
        self.backend.refresh_fast_path()

    def after_fork(self) -> None:
        was_locked = not self.lock.acquire(blocking=False)
        super().after_fork()
        self.backend.after_fork(was_locked)

    def _record(
        self,
        ticket: Ticket,
        classify: Callable[[CircuitBreakerSettings, Any], CallOutcome],
        result_or_error: Any,
        error: Exception | None,
    ) -> None:
        backend, (phase, started) = self.backend, ticket
        settings, duration = self._machine.settings, self._now() - started
        try:
            outcome = classify(settings, result_or_error)
        except BaseException:
            backend.release_probe(phase)
            raise
        if phase.state not in SILENT and self.subscriptions:
            self._emit_outcome(outcome, duration / SECOND, error)
        if outcome is not CallOutcome.IGNORED:
            is_slow = duration > nanos(settings.slow_call_duration_threshold)
            backend.record(phase, duration, outcome is CallOutcome.FAILURE, is_slow)
            return
        with self.lock:
            backend.ignored.add(duration)
        if not phase.admits_all:
            backend.release_probe(phase)

    def _emit_outcome(self, outcome: CallOutcome, seconds: float, error: Exception | None) -> None:
        if outcome is CallOutcome.SUCCESS:
            self.emit(CircuitBreakerSuccess, seconds)
        elif outcome is CallOutcome.FAILURE:
            self.emit(CircuitBreakerError, seconds, error)
        else:
            self.emit(CircuitBreakerIgnoredError, seconds, error)
