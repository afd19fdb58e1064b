"""The circuit breaker: stops calling a dependency that is failing, then probes for its return."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

from seawall.core import deadline
from seawall.core.atomics import HAS_GIL
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import CallNotPermitted, ConfigError
from seawall.core.events.base import Event
from seawall.core.events.policies import (
    CircuitBreakerError,
    CircuitBreakerIgnoredError,
    CircuitBreakerNotPermitted,
    CircuitBreakerReset,
    CircuitBreakerStateTransition,
    CircuitBreakerSuccess,
)
from seawall.core.gate import NO_RESULT, Gate
from seawall.core.log import log
from seawall.core.settings import Choice
from seawall.core.shapes import Args, Kwargs
from seawall.core.states import State
from seawall.core.waiting import Steps, ready
from seawall.policies.breaker.hold import Hold
from seawall.policies.breaker.machine import MEASURING, SILENT, Machine, Phase
from seawall.policies.breaker.metrics import CircuitBreakerMetrics, Stopwatch
from seawall.policies.breaker.outcomes import Outcome, judge_error, judge_result
from seawall.policies.breaker.settings import CircuitBreakerKeywords, CircuitBreakerSettings
from seawall.policies.shared.shareable import Shareable

if TYPE_CHECKING:
    from seawall.policies.overrides.obeying import Overrides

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
        self._machine = Machine(self._settings, self._now(), self.clock.random)
        self._successes, self._failures, self._ignored = Stopwatch(), Stopwatch(), Stopwatch()
        self._refusals = 0
        self._hold: Hold | None = None
        self._refresh()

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
        target: State = Choice(*State).check(f"{self._title}: state", state)

        def move(machine: Machine, now: int) -> State | None:
            if (machine.phase.state, target) in _ILLEGAL:
                return machine.phase.state
            machine.move(target, now)
            return None

        if (stuck := self._decide(move)) is not None:
            raise ConfigError(f"{self._title} cannot move from {stuck} to {target}")

    def reset(self) -> None:
        """Close the breaker and forget the calls in its window."""

        def close(machine: Machine, now: int) -> None:
            machine.move(State.CLOSED, now)
            machine.notices.append((CircuitBreakerReset,))

        self._decide(close)

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._machine.phase.state}>"

    def _impose(self, holder: object, state: State) -> bool:
        """Obey an override. Gives whether it moved, which is left for `_announce_moves`."""
        with self._lock:
            hold = self._hold = self._hold or Hold(self._machine.phase.state)
            hold.states[holder] = state
            has_moved = self._obey(hold.state, self._now())
            self._refresh()
            return has_moved

    def _lift(self, holder: object) -> bool:
        """An override has ended. Gives the same as `_impose`."""
        with self._lock:
            hold = self._hold
            if hold is None or hold.states.pop(holder, None) is None:
                return False
            if hold.states:
                return self._impose(*hold.states.popitem())
            self._hold = None
            self._go_back(hold.back_to, self._now())
            self._refresh()
            return True

    def _announce_moves(self) -> None:
        self._decide(lambda machine, now: None)

    def _obey(self, state: State, now: int) -> bool:
        moves = self._machine.phase.state is not state
        if moves:
            self._machine.move(state, now)
        return moves

    def _go_back(self, to: State, now: int) -> None:
        self._machine.move(to, now)

    def _overseen_by(self, overseer: "Overrides") -> "Overrides":
        """Note one who holds this breaker to the overrides. Gives the first who did."""
        return overseer

    def _enter(self) -> Ticket | None:
        phase, now = self._machine.phase, self._now
        return (phase, now()) if phase.admits_all else None

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        admitted, phase, now = self._decide(self._ask)
        if admitted:
            return ready((phase, now))
        if phase.state not in SILENT:
            self._emit(CircuitBreakerNotPermitted)
        raise self._refusal(phase, now)

    def _ok(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        phase, started = ticket
        clock = self._now
        took = clock() - started
        if took > phase.routine:
            window = phase.window
            if took > phase.quick or (window.timed and started + took >= window.fresh_until):
                self._finish(ticket, judge_result, result, None)
                return None
            number = next(window.numbers)
            if self._observed:
                self._emit(CircuitBreakerSuccess, took / SECOND)
            if number < window.watch_until or number == window.spotless_at:
                self._judge(phase)
        successes = self._successes
        successes.count += 1
        successes.total += took
        return None

    def _fail(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        failure = error if isinstance(error, Exception) else deadline.timeout_behind(error)
        if failure is not None:
            self._finish(ticket, judge_error, failure, failure)
        elif not isinstance(error, GeneratorExit) and self._is_slow(self._now() - ticket[1]):
            # Otherwise callers with timeouts of their own would hide a dependency that hangs.
            self._finish(ticket, judge_result, NO_RESULT, None)
        else:
            self._give_back(ticket[0])
        return None

    def _resume_timing(self, ticket: Ticket, duration: int) -> Ticket:
        return ticket[0], ticket[1] + duration

    def _is_slow(self, took: int) -> bool:
        return took > nanos(self._settings.slow_call_duration_threshold)

    def _finish(
        self,
        ticket: Ticket,
        judge: Callable[[CircuitBreakerSettings, Any], Outcome],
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
        if phase.state not in SILENT and self._subscriptions:
            self._announce(outcome, took / SECOND, error)

        if outcome is Outcome.IGNORED:
            with self._lock:
                self._ignored.add(took)
            if not phase.admits_all:
                self._give_back(phase)
            return

        def record(machine: Machine, now: int) -> None:
            failed = outcome is Outcome.FAILURE
            (self._failures if failed else self._successes).add(took)
            machine.record(phase, now, failed, self._is_slow(took))

        self._decide(record)

    def _judge(self, phase: Phase) -> None:
        self._decide(lambda machine, now: machine.judge(phase, now))

    def _give_back(self, phase: Phase) -> None:
        self._decide(lambda machine, now: machine.give_back(phase))

    def _ask(self, machine: Machine, now: int) -> tuple[bool, Phase, int]:
        admitted = machine.admit(now)
        self._refusals += not admitted
        return admitted, machine.phase, now

    def _decide(self, decision: Callable[[Machine, int], T]) -> T:
        """Run `decision` under the lock, then announce, outside it, whatever happened."""
        machine = self._machine
        with self._lock:
            now = self._now()
            machine.run_timers(now)
            result = decision(machine, now)
            self._refresh()
            notices, machine.notices = machine.notices, []
            for notice in notices:
                self._queue_event(*notice)
        self._deliver_events()
        return result

    def _publish(self, event: Event) -> None:
        if isinstance(event, CircuitBreakerStateTransition):
            level = logging.WARNING if event.to_state is State.OPEN else logging.INFO
            log.log(level, "%s went from %s to %s", self._title, event.from_state, event.to_state)
        super()._publish(event)

    def _announce(self, outcome: Outcome, seconds: float, error: Exception | None) -> None:
        if outcome is Outcome.SUCCESS:
            self._emit(CircuitBreakerSuccess, seconds)
        elif outcome is Outcome.FAILURE:
            self._emit(CircuitBreakerError, seconds, error)
        else:
            self._emit(CircuitBreakerIgnoredError, seconds, error)

    def _refusal(self, phase: Phase, now: int) -> CallNotPermitted:
        message, retry_after = f"{self._title} is {phase.state}", None
        if phase.state is State.OPEN and phase.ends is not None:
            left = max(phase.ends - now, 1)
            message, retry_after = f"{message} for another {describe(left)}", left / SECOND
        elif phase.state is State.HALF_OPEN:
            message += " and has admitted all of its probes"
        return CallNotPermitted(message, policy=self.name, retry_after=retry_after)

    def _snapshot(self, machine: Machine, now: int) -> CircuitBreakerMetrics:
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

    def _settings_changed(self, before: CircuitBreakerSettings) -> None:
        self._machine.retune(self._settings, self._now())

    def _refresh(self) -> None:
        phase, settings = self._machine.phase, self._settings
        quick = HAS_GIL and settings.record_result_predicate is None and phase.state in MEASURING
        # A call that sets a new record takes the long way too, which saves the others a test.
        limit = min(nanos(settings.slow_call_duration_threshold), self._successes.longest)
        phase.quick = limit if quick else -1
        phase.routine = phase.quick if phase.window.spotless and not self._observed else -1

    def _after_fork(self) -> None:
        torn = not self._lock.acquire(blocking=False)
        super()._after_fork()
        machine = self._machine
        state = machine.phase.state
        # Probes in flight on other threads will never report here, and a thread that held the
        # lock may have left the window half updated.
        if state is State.HALF_OPEN or (torn and state in MEASURING):
            machine.move(state, self._now())
            self._refresh()
