"""The backend of a circuit breaker, which holds its state and decides which calls it admits.

`CircuitBreaker` owns the settings and the events, and classifies how calls end. `BreakerBackend`
keeps the state in this process, and `shared/breaker.py` extends it to keep that state in sync with
a store. Each backend has one state and one sliding window.

A *phase* is the time from one state transition to the next. A *probe* is a trial call that a
half-open breaker admits. The *fast path* is the code that counts a success without taking the lock.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

from seawall.core.atomics import HAS_GIL
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import CallNotPermitted, ConfigError
from seawall.core.policy import Policy
from seawall.core.waits import Steps, ready
from seawall.policies.breaker.cause import BY_HAND, OpenCause
from seawall.policies.breaker.events import CircuitBreakerNotPermitted
from seawall.policies.breaker.metrics import CircuitBreakerMetrics, DurationRecorder
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import (
    MEASURING,
    SILENT,
    PendingEvent,
    Phase,
    StateMachine,
)

T = TypeVar("T")

#: The phase that admitted a call, and when the call started.
Ticket: TypeAlias = tuple[Phase, int]

_ILLEGAL_TRANSITIONS = {
    (State.CLOSED, State.HALF_OPEN),
    (State.METRICS_ONLY, State.OPEN),
    (State.METRICS_ONLY, State.HALF_OPEN),
}


class BreakerBackend:
    """A breaker's state machine and call totals, protected by the policy's lock.

    The breaker's fast path reads `machine.phase` and adds to `successes` without the lock.
    `refresh_fast_path` decides when that is safe.
    """

    __slots__ = (
        "__weakref__",
        "failures",
        "ignored",
        "machine",
        "policy",
        "rejections",
        "sample_open_keys",
        "successes",
    )

    #: The store that holds the state, or `None`.
    store: Any = None

    def __init__(self, policy: Policy[CircuitBreakerSettings]) -> None:
        self.policy = policy
        settings, clock = policy.settings.effective(), policy.clock
        self.machine = StateMachine(settings, clock.now(), clock.random)
        self.successes, self.failures, self.ignored = (DurationRecorder() for _ in range(3))
        self.rejections = 0
        #: `KeyCircuits.sample_open_keys`, once the breaker has keys.
        self.sample_open_keys: Callable[[int], tuple[int, dict[Hashable, State]]] | None = None
        self.refresh_fast_path()

    @property
    def state(self) -> State:
        """The current state, after any timed transition that is due."""
        return self.run(lambda machine, now: machine.phase.state)

    def run(self, operation: Callable[[StateMachine, int], T]) -> T:
        """Run `operation(machine, now)` under the lock. Then deliver its events, outside it."""
        policy, machine = self.policy, self.machine
        with policy.lock:
            now = policy.clock.now()
            machine.run_timers(now)
            result = operation(machine, now)
            self.refresh_fast_path()
            events, machine.pending_events = machine.pending_events, []
            for event in events:
                self.queue_event(event)
        policy.deliver_events()
        return result

    def queue_event(self, event: PendingEvent) -> None:
        """Queue an event of the state machine. Runs under the lock."""
        phase = self.machine.phase
        if phase.cause is not None:
            phase.cause = phase.cause.decided_here(self.policy.clock.wall() / SECOND)
        self.policy.queue_event(*event)

    def state_and_cause(self) -> tuple[State, OpenCause | None]:
        """Return the state, and the cause that `StateMachine.cause` gives for it."""
        state, cause = self.run(lambda machine, now: (machine.phase.state, machine.cause(now)))
        return state, cause and cause.decided_here(self.policy.clock.wall() / SECOND)

    @property
    def title(self) -> str:
        """The name that a rejection uses for this circuit."""
        return self.policy.title

    def deliver_transitions(self) -> None:
        """Deliver the events of transitions that were made outside `run`."""
        self.run(lambda machine, now: None)

    def is_in_sync(self) -> bool:
        """Return whether the current phase is enough to admit a call. If not, `admit` decides."""
        return True

    def admit(self) -> Steps[Ticket]:
        """Return a ticket, or raise `CallNotPermitted`."""
        is_admitted, phase, now = self.run(self._try_admit)
        if is_admitted:
            return ready((phase, now))
        if phase.state not in SILENT:
            self.policy.emit(CircuitBreakerNotPermitted)
        raise self.rejection(phase, now)

    def rejection(self, phase: Phase, now: int) -> CallNotPermitted:
        """Return the error for a call that `phase` has rejected."""
        message, retry_after = f"{self.title} is {phase.state}", None
        if phase.state is State.OPEN and phase.ends is not None:
            left = max(phase.ends - now, 1)
            message, retry_after = f"{message} for another {describe(left)}", left / SECOND
        elif phase.state is State.HALF_OPEN:
            message += " and has admitted all of its probes"
        return CallNotPermitted(message, policy=self.policy.name, retry_after=retry_after)

    def record(self, phase: Phase, duration: int, failed: bool, slow: bool) -> None:
        """Count a call that `phase` admitted, and change state if it reaches a threshold."""

        def record(machine: StateMachine, now: int) -> None:
            (self.failures if failed else self.successes).add(duration)
            machine.record(phase, now, failed, slow)

        self.run(record)

    def check_success(self, phase: Phase, duration: int) -> Steps[None] | None:
        """Count a success that is already in the window, and check the thresholds."""
        self.successes.add(duration)
        self.run(lambda machine, now: machine.check_thresholds(phase, now))
        return self.after_call(phase)

    def release_probe(self, phase: Phase) -> None:
        """End a call without recording an outcome. If it was a probe, allow another probe."""
        self.run(lambda machine, now: machine.release_probe(phase))

    def after_call(self, phase: Phase, has_raised: bool = False) -> Steps[None] | None:
        """Return steps for the caller to wait for after its outcome is recorded, or `None`.

        Only a shared breaker has such steps, because it writes to its store.
        """
        return None

    def audited(
        self, action: str, by: str | None, reason: str | None, **details: str
    ) -> AbstractContextManager[None]:
        """Record the block's action in the store's audit trail. A local breaker has no store."""
        return nullcontext()

    def transition_to(self, target: State, *events: PendingEvent) -> None:
        """Make a transition that the user asks for, and emit `events` after its own."""

        def transition(machine: StateMachine, now: int) -> State | None:
            if (machine.phase.state, target) in _ILLEGAL_TRANSITIONS:
                return machine.phase.state
            machine.transition_to(target, now)
            if target is State.OPEN:
                machine.phase.cause = BY_HAND.decided_here(self.policy.clock.wall() / SECOND)
            machine.pending_events += events
            return None

        if (current := self.run(transition)) is not None:
            raise ConfigError(f"{self.title} cannot move from {current} to {target}")

    def pin(self, state: State) -> bool:
        """Enter `state` for an override, in this process only. Return whether the state changed.

        Call it under the policy's lock, and call `deliver_transitions` after releasing the lock.
        """
        has_changed = self.machine.phase.state is not state
        if has_changed:
            self.machine.transition_to(state, self.policy.clock.now())
        self.refresh_fast_path()
        return has_changed

    def unpin(self, state: State) -> None:
        """End `pin` and enter `state`. Call it in the same way as `pin`."""
        self.machine.transition_to(state, self.policy.clock.now())
        self.refresh_fast_path()

    def snapshot(self, machine: StateMachine, now: int) -> CircuitBreakerMetrics:
        """Return the metrics. Pass this method to `run`."""
        counts = machine.phase.window.read(now)
        return CircuitBreakerMetrics(
            failure_rate=counts.failure_rate,
            slow_call_rate=counts.slow_call_rate,
            buffered_calls=counts.buffered,
            successful_calls=counts.buffered - counts.failed,
            failed_calls=counts.failed,
            slow_calls=counts.slow,
            slow_successful_calls=counts.slow - counts.slow_failed,
            slow_failed_calls=counts.slow_failed,
            not_permitted_calls=machine.phase.not_permitted,
            total_successful=self.successes.read(now),
            total_failed=self.failures.read(now),
            total_ignored=self.ignored.read(now),
            total_not_permitted=self.rejections,
        )

    def refresh_fast_path(self) -> None:
        """Recompute which successes may skip the lock. Runs under the lock."""
        phase, settings = self.machine.phase, self.machine.settings
        is_safe = HAS_GIL and phase.state in MEASURING
        # A call that is longer than all earlier ones takes the lock, so that the fast path never
        # has to update `successes.longest`.
        limit = min(nanos(settings.slow_call_duration_threshold), self.successes.longest)
        phase.fast_path_limit = limit if is_safe else -1
        may_skip = (
            phase.window.all_successes
            and not self.policy.has_routine_listeners
            and settings.record_result_predicate is None
        )
        phase.skip_window_limit = phase.fast_path_limit if may_skip else -1

    def after_fork(self, was_locked: bool) -> None:
        """Repair the state in a forked child. `was_locked` is whether a thread held the lock."""
        state = self.machine.phase.state
        # Probes that run on other threads will never end here. A thread that held the lock may
        # have left the window half updated.
        if state is State.HALF_OPEN or (was_locked and state in MEASURING):
            self.machine.transition_to(state, self.policy.clock.now())
            self.refresh_fast_path()

    def _try_admit(self, machine: StateMachine, now: int) -> tuple[bool, Phase, int]:
        """Return whether the call is admitted, the phase that decided, and the time."""
        is_admitted = machine.admit(now)
        self.rejections += not is_admitted
        return is_admitted, machine.phase, now
