"""The state machine of a shared breaker, whose probes come from the store."""

from collections.abc import Callable

from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import Phase, StateMachine


class FleetStateMachine(StateMachine):
    """A machine that, unless it is `alone`, has only the probes that the store has granted it.

    It counts the probes that are `running`, and keeps their `outcomes` until they are told.
    Its window keeps the policy's time. Its waits are the fleet's, so they keep the store's `time`.
    `failed` and `slow` count all such calls that a closed breaker has recorded.
    """

    __slots__ = ("alone", "failed", "outcomes", "running", "slow", "time")

    def __init__(
        self, settings: CircuitBreakerSettings, time: Callable[[], int], random: Callable[[], float]
    ) -> None:
        self.alone, self.time = False, time
        self.failed = self.slow = 0
        super().__init__(settings, time(), random)

    def run_timers(self, now: int) -> None:
        super().run_timers(self.time())

    def transition_to(self, state: State, now: int) -> None:
        super().transition_to(state, self.time())
        self.running = 0
        self.outcomes: list[tuple[bool, bool]] = []
        if not self.alone:
            self.phase.probes_left = 0

    def admit(self, now: int) -> bool:
        admitted = super().admit(self.time())
        self.running += admitted and self.phase.state is State.HALF_OPEN
        return admitted

    def release_probe(self, phase: Phase) -> None:
        self.running = max(self.running - self._is_trial(phase), 0)
        super().release_probe(phase)

    def record(self, phase: Phase, now: int, failed: bool, slow: bool) -> None:
        if self._is_trial(phase):
            self.running = max(self.running - 1, 0)
            self.outcomes.append((failed, slow))
        elif phase is self.phase:
            self.failed += failed
            self.slow += slow
        super().record(phase, now, failed, slow)

    def check_thresholds(self, phase: Phase, now: int) -> None:
        """The store decides the fleet's trial, because it knows whose probes have failed."""
        if self.alone or phase.state is not State.HALF_OPEN:
            super().check_thresholds(phase, now)

    def forget_hung_probes(self) -> None:
        """Stop holding their places, so that the store can grant them again."""
        if super().probes_hang(self.phase, self.time()):
            self.running = 0

    def go_alone(self, alone: bool, now: int) -> None:
        self.alone, phase = alone, self.phase
        phase.probes_left = 0
        if alone and phase.state is State.HALF_OPEN:
            probes = self.settings.permitted_number_of_calls_in_half_open_state
            phase.probes_left = max(probes - self.running - phase.window.read(now).buffered, 0)
            if not phase.probes_left:
                self.check_thresholds(phase, now)

    def probes_hang(self, phase: Phase, now: int) -> bool:
        return self.alone and super().probes_hang(phase, now)

    def _is_trial(self, phase: Phase) -> bool:
        return phase is self.phase and phase.state is State.HALF_OPEN
