"""The circuit breaker: stops calling a dependency that is failing, then probes for its return."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

from seawall.core import deadline
from seawall.core.atomics import HAS_GIL
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import CallNotPermitted, ConfigError
from seawall.core.events import Event
from seawall.core.gate import NO_RESULT, Gate
from seawall.core.log import log
from seawall.core.settings import Choice
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps, ready
from seawall.policies.breaker.events import (
    CircuitBreakerError,
    CircuitBreakerIgnoredError,
    CircuitBreakerNotPermitted,
    CircuitBreakerReset,
    CircuitBreakerStateTransition,
    CircuitBreakerSuccess,
)
from seawall.policies.breaker.metrics import CircuitBreakerMetrics, DurationRecorder
from seawall.policies.breaker.outcomes import CallOutcome, judge_error, judge_result
from seawall.policies.breaker.override_state import OverrideState
from seawall.policies.breaker.settings import CircuitBreakerKeywords, CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import MEASURING, SILENT, Phase, StateMachine
from seawall.policies.shared.shareable import Shareable

if TYPE_CHECKING:
    from seawall.policies.overrides.controller import Overrides

T = TypeVar("T")

# The phase that admitted a call, and when the call started.
Ticket: TypeAlias = tuple[Phase, int]

_ILLEGAL = {
    (State.CLOSED, State.HALF_OPEN),
    (State.METRICS_ONLY, State.OPEN),
    (State.METRICS_ONLY, State.HALF_OPEN),
}


class CircuitBreaker(Shareable[CircuitBreakerSettings], Gate):
    """Refuses calls with `CallNotPermitted` once too many recent ones failed or were slow.

    After a wait it admits a few probes, whose outcomes close it or open it again. With a `store`,
    all the breakers of this name, in every process, open and close together.
    """

    __slots__ = ("_failures", "_hold", "_ignored", "_machine", "_now", "_refusals", "_successes")

    kind = "circuit_breaker"
    settings_type = CircuitBreakerSettings

    @staticmethod
    def _shared_type() -> type[Any]:
        from seawall.policies.shared.breaker import SharedCircuitBreaker

        return SharedCircuitBreaker

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[CircuitBreakerKeywords],
    ) -> None:
        super().__init__(name, store, clock, settings)
        self._now = self.clock.now
        self._machine = StateMachine(self._settings, self._now(), self.clock.random)
        self._successes, self._failures, self._ignored = (
            DurationRecorder(),
            DurationRecorder(),
            DurationRecorder(),
        )
        self._refusals = 0
        self._hold: OverrideState | None = None
        self.refresh_fast_path()

    @property
    def state(self) -> State:
        """The current state. An open breaker stays open past its wait until a call arrives."""
        return self._decide(lambda machine, now: machine.phase.state)

    @property
    def metrics(self) -> CircuitBreakerMetrics:
        """The current window, and totals since the breaker was built."""
        return self._decide(self._snapshot)

    def transition_to(self, state: State | str) -> None:
        """Move to `state` by hand. Entering any state but `OPEN` clears the window."""
        target: State = Choice(*State).check(f"{self.title}: state", state)

        def move(machine: StateMachine, now: int) -> State | None:
            if (machine.phase.state, target) in _ILLEGAL:
                return machine.phase.state
            machine.transition_to(target, now)
            return None

        if (stuck := self._decide(move)) is not None:
            raise ConfigError(f"{self.title} cannot move from {stuck} to {target}")

    def reset(self) -> None:
        """Close the breaker and forget the calls in its window."""

        def close(machine: StateMachine, now: int) -> None:
            machine.transition_to(State.CLOSED, now)
            machine.pending_events.append((CircuitBreakerReset,))

        self._decide(close)

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._machine.phase.state}>"

    def apply_override(self, holder: object, state: State) -> bool:
        """Obey an override. Gives whether it moved, which is left for `deliver_transitions`."""
        with self.lock:
            hold = self._hold = self._hold or OverrideState(self._machine.phase.state)
            hold.states[holder] = state
            has_moved = self._obey(hold.state, self._now())
            self.refresh_fast_path()
            return has_moved

    def clear_override(self, holder: object) -> bool:
        """An override has ended. Gives the same as `apply_override`."""
        with self.lock:
            hold = self._hold
            if hold is None or hold.states.pop(holder, None) is None:
                return False
            if hold.states:
                return self.apply_override(*hold.states.popitem())
            self._hold = None
            self._go_back(hold.back_to, self._now())
            self.refresh_fast_path()
            return True

    def deliver_transitions(self) -> None:
        """Deliver the events of transitions that an override has made."""
        self._decide(lambda machine, now: None)

    def _obey(self, state: State, now: int) -> bool:
        moves = self._machine.phase.state is not state
        if moves:
            self._machine.transition_to(state, now)
        return moves

    def _go_back(self, to: State, now: int) -> None:
        self._machine.transition_to(to, now)

    def register_overrides(self, overseer: "Overrides") -> "Overrides":
        """Note one who holds this breaker to the overrides. Gives the first who did."""
        return overseer

    def try_admit(self) -> Ticket | None:
        phase, now = self._machine.phase, self._now
        return (phase, now()) if phase.admits_all else None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        admitted, phase, now = self._decide(self._ask)
        if admitted:
            return ready((phase, now))
        if phase.state not in SILENT:
            self.emit(CircuitBreakerNotPermitted)
        raise self._refusal(phase, now)

    def on_success(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        phase, started = ticket
        clock = self._now
        took = clock() - started
        if took > phase.skip_window_limit:
            window = phase.window
            if took > phase.fast_path_limit or (
                window.timed and started + took >= window.fresh_until
            ):
                self._finish(ticket, judge_result, result, None)
                return None
            number = next(window.numbers)
            if self.has_routine_listeners:
                self.emit(CircuitBreakerSuccess, took / SECOND)
            if number < window.watch_until or number == window.spotless_at:
                self._judge(phase)
        successes = self._successes
        successes.count += 1
        successes.total += took
        return None

    def on_error(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        failure = error if isinstance(error, Exception) else deadline.timeout_that_cancelled(error)
        if failure is not None:
            self._finish(ticket, judge_error, failure, failure)
        elif not isinstance(error, GeneratorExit) and self._is_slow(self._now() - ticket[1]):
            # Otherwise callers with timeouts of their own would hide a dependency that hangs.
            self._finish(ticket, judge_result, NO_RESULT, None)
        else:
            self._give_back(ticket[0])
        return None

    def resume_timing(self, ticket: Ticket, duration: int) -> Ticket:
        return ticket[0], ticket[1] + duration

    def _is_slow(self, took: int) -> bool:
        return took > nanos(self._settings.slow_call_duration_threshold)

    def _finish(
        self,
        ticket: Ticket,
        judge: Callable[[CircuitBreakerSettings, Any], CallOutcome],
        subject: Any,
        error: Exception | None,
    ) -> None:
        phase, started = ticket
        took = self._now() - started
        try:
            outcome = judge(self._settings, subject)
        except BaseException:
            self._give_back(phase)
            raise
        if phase.state not in SILENT and self.subscriptions:
            self._announce(outcome, took / SECOND, error)

        if outcome is CallOutcome.IGNORED:
            with self.lock:
                self._ignored.add(took)
            if not phase.admits_all:
                self._give_back(phase)
            return

        def record(machine: StateMachine, now: int) -> None:
            failed = outcome is CallOutcome.FAILURE
            (self._failures if failed else self._successes).add(took)
            machine.record(phase, now, failed, self._is_slow(took))

        self._decide(record)

    def _judge(self, phase: Phase) -> None:
        self._decide(lambda machine, now: machine.check_thresholds(phase, now))

    def _give_back(self, phase: Phase) -> None:
        self._decide(lambda machine, now: machine.release_probe(phase))

    def _ask(self, machine: StateMachine, now: int) -> tuple[bool, Phase, int]:
        admitted = machine.admit(now)
        self._refusals += not admitted
        return admitted, machine.phase, now

    def _decide(self, decision: Callable[[StateMachine, int], T]) -> T:
        """Run `decision` under the lock, then announce, outside it, whatever happened."""
        machine = self._machine
        with self.lock:
            now = self._now()
            machine.run_timers(now)
            result = decision(machine, now)
            self.refresh_fast_path()
            notices, machine.pending_events = machine.pending_events, []
            for notice in notices:
                self.queue_event(*notice)
        self.deliver_events()
        return result

    def publish(self, event: Event) -> None:
        if isinstance(event, CircuitBreakerStateTransition):
            level = logging.WARNING if event.to_state is State.OPEN else logging.INFO
            log.log(level, "%s went from %s to %s", self.title, event.from_state, event.to_state)
        super().publish(event)

    def _announce(self, outcome: CallOutcome, seconds: float, error: Exception | None) -> None:
        if outcome is CallOutcome.SUCCESS:
            self.emit(CircuitBreakerSuccess, seconds)
        elif outcome is CallOutcome.FAILURE:
            self.emit(CircuitBreakerError, seconds, error)
        else:
            self.emit(CircuitBreakerIgnoredError, seconds, error)

    def _refusal(self, phase: Phase, now: int) -> CallNotPermitted:
        message, retry_after = f"{self.title} is {phase.state}", None
        if phase.state is State.OPEN and phase.ends is not None:
            left = max(phase.ends - now, 1)
            message, retry_after = f"{message} for another {describe(left)}", left / SECOND
        elif phase.state is State.HALF_OPEN:
            message += " and has admitted all of its probes"
        return CallNotPermitted(message, policy=self.name, retry_after=retry_after)

    def _snapshot(self, machine: StateMachine, now: int) -> CircuitBreakerMetrics:
        tally = machine.phase.window.read(now)
        return CircuitBreakerMetrics(
            failure_rate=tally.failure_rate,
            slow_call_rate=tally.slow_call_rate,
            buffered_calls=tally.buffered,
            successful_calls=tally.buffered - tally.failed,
            failed_calls=tally.failed,
            slow_calls=tally.slow,
            slow_successful_calls=tally.slow - tally.slow_failed,
            slow_failed_calls=tally.slow_failed,
            not_permitted_calls=machine.phase.not_permitted,
            total_successful=self._successes.read(now),
            total_failed=self._failures.read(now),
            total_ignored=self._ignored.read(now),
            total_not_permitted=self._refusals,
        )

    def on_settings_changed(self, before: CircuitBreakerSettings) -> None:
        self._machine.apply_settings(self._settings, self._now())

    def refresh_fast_path(self) -> None:
        phase, settings = self._machine.phase, self._settings
        quick = HAS_GIL and settings.record_result_predicate is None and phase.state in MEASURING
        # A call that sets a new record takes the long way too, which saves the others a test.
        limit = min(nanos(settings.slow_call_duration_threshold), self._successes.longest)
        phase.fast_path_limit = limit if quick else -1
        phase.skip_window_limit = (
            phase.fast_path_limit
            if phase.window.all_successes and not self.has_routine_listeners
            else -1
        )

    def after_fork(self) -> None:
        torn = not self.lock.acquire(blocking=False)
        super().after_fork()
        machine = self._machine
        state = machine.phase.state
        # Probes in flight on other threads will never report here, and a thread that held the
        # lock may have left the window half updated.
        if state is State.HALF_OPEN or (torn and state in MEASURING):
            machine.transition_to(state, self._now())
            self.refresh_fast_path()
