"""`BreakerGate`: records how each call that a circuit breaker has admitted ends.

seawall calls `on_success` or `on_error` once for each such call. A call's *ticket* is the phase
that admitted it and its start time, in nanoseconds.

`on_success` runs for almost every call, so it does as little as it can. A success within
`skip_window_limit` would not change the window, and only adds to the totals. One within
`fast_path_limit` takes a number in the window, without the lock. Any other call goes through
`_record`, which takes the lock.

See `core/gate_hooks.py` for *gate*, `state_machine.py` for *phase*, and
`policies/shared/__init__.py` for *backend*.
"""

from collections.abc import Callable
from typing import Any

from seawall.core import deadline
from seawall.core.durations import SECOND, nanos
from seawall.core.gate import Gate
from seawall.core.waits import Steps
from seawall.policies.breaker.backend import BreakerBackend, Ticket
from seawall.policies.breaker.events import (
    CircuitBreakerError,
    CircuitBreakerIgnoredError,
    CircuitBreakerSuccess,
)
from seawall.policies.breaker.metrics import DurationRecorder
from seawall.policies.breaker.outcomes import (
    FAILURE,
    IGNORED,
    SUCCESS,
    CallOutcome,
    classify_error,
    classify_result,
)
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state_machine import SILENT, Phase, StateMachine


class BreakerGate(Gate):
    """The base of `CircuitBreaker` and `KeyedBreaker`, which admit calls in their own ways.

    A call's outcome goes to the phase in its ticket. That is a phase of `backend`, or of a key.
    """

    __slots__ = ()

    backend: BreakerBackend
    # Copies from the backend and the clock, which the fast path reads directly.
    _is_local: bool
    _machine: StateMachine
    _now: Callable[[], int]
    _successes: DurationRecorder

    def on_success(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        """Record a call that returned. It may still count as slow, or as a failure."""
        phase, started = ticket
        clock = self._now
        duration = clock() - started
        if duration > phase.skip_window_limit:
            return self._add_to_window(phase, started, duration, result)
        successes = self._successes
        successes.count += 1
        successes.total += duration
        return None

    def _add_to_window(
        self, phase: Phase, started: int, duration: int, result: Any
    ) -> Steps[None] | None:
        """Record a call that returned. Most successes need no lock for that."""
        window, outcome = phase.window, SUCCESS
        if self._machine.settings.record_result_predicate is not None:
            outcome = self._classify(phase, classify_result, result)
        if (
            outcome is not SUCCESS
            or duration > phase.fast_path_limit
            or (window.timed and started + duration >= window.fresh_until)
        ):
            self._record(phase, duration, outcome, None)
            return None if self._is_local else self._backend_of(phase).after_call(phase)
        number = next(window.numbers)
        if (policy := self.backend.policy).has_routine_listeners:
            policy.emit(CircuitBreakerSuccess, duration / SECOND)
        if number < window.check_until or number == window.all_successes_at:
            return self._backend_of(phase).check_success(phase, duration)
        successes = self._successes
        successes.count += 1
        successes.total += duration
        return None

    def on_error(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        """Record a call that raised. A cancelled call counts only if it was slow or timed out."""
        phase, started = ticket
        duration = self._now() - started
        threshold = self._machine.settings.slow_call_duration_threshold
        failure = error if isinstance(error, Exception) else deadline.timeout_that_cancelled(error)
        if failure is not None:
            self._record(phase, duration, self._classify(phase, classify_error, failure), failure)
        elif not isinstance(error, GeneratorExit) and duration > nanos(threshold):
            # Otherwise, callers with their own timeouts would hide a dependency that hangs.
            self._record(phase, duration, SUCCESS, None)
        else:
            self._backend_of(phase).release_probe(phase)
        # A cancelled or interrupted caller does not wait for a store. The monitor reports later.
        if self._is_local or not isinstance(error, Exception):
            return None
        return self._backend_of(phase).after_call(phase, has_raised=True)

    def resume_timing(self, ticket: Ticket, duration: int) -> Ticket:
        return ticket[0], ticket[1] + duration

    def _backend_of(self, phase: Phase) -> BreakerBackend:
        return phase.key_backend or self.backend

    def _classify(
        self,
        phase: Phase,
        classify: Callable[[CircuitBreakerSettings, Any], CallOutcome],
        result_or_error: Any,
    ) -> CallOutcome:
        """Return a call's outcome. If a user's predicate raises, the call is not recorded."""
        try:
            return classify(self._machine.settings, result_or_error)
        except BaseException:
            self._backend_of(phase).release_probe(phase)
            raise

    def _record(
        self, phase: Phase, duration: int, outcome: CallOutcome, error: Exception | None
    ) -> None:
        """Emit a call's event, and add the call to the window under the lock."""
        backend, settings = phase.key_backend or self.backend, self._machine.settings
        if phase.state not in SILENT and backend.policy.subscriptions:
            self._emit_outcome(outcome, duration / SECOND, error)
        if outcome is not IGNORED:
            is_slow = duration > nanos(settings.slow_call_duration_threshold)
            backend.record(phase, duration, outcome is FAILURE, is_slow)
            return
        with backend.policy.lock:
            backend.ignored.add(duration)
        if not phase.admits_all:
            backend.release_probe(phase)

    def _emit_outcome(self, outcome: CallOutcome, seconds: float, error: Exception | None) -> None:
        emit = self.backend.policy.emit
        if outcome is SUCCESS:
            emit(CircuitBreakerSuccess, seconds)
        elif outcome is FAILURE:
            emit(CircuitBreakerError, seconds, error)
        else:
            emit(CircuitBreakerIgnoredError, seconds, error)
