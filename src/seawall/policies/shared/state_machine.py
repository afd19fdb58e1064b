"""The state machine of a shared breaker, whose probes come from the store.

`SharedBreakerBackend` uses it in place of the local `StateMachine`. The number of probes is a limit
for all processes together, so a process has none until the store grants it some. A process is
*isolated* if its own calls fail while the fleet's do not.

See `policies/breaker/state_machine.py` for *phase*.
"""

from collections.abc import Callable

from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import Phase, StateMachine


class FleetStateMachine(StateMachine):
    """A state machine that has only the probes that the store has granted to this process.

    While it `is_local` (in an outage, or isolated), it admits and judges its own probes instead. It
    counts the probes that are `running`, and keeps their `outcomes` until they are sent. `failed`
    and `slow` count all such calls outside half-open.

    The window uses the policy's clock. The waits belong to the fleet, so they use `store_time`.
    """

    __slots__ = ("failed", "is_local", "outcomes", "running", "slow", "store_time")

    def __init__(
        self,
        settings: CircuitBreakerSettings,
        store_time: Callable[[], int],
        random: Callable[[], float],
    ) -> None:
        self.is_local, self.store_time = False, store_time
        self.failed = self.slow = 0
        super().__init__(settings, store_time(), random)

    def run_timers(self, now: int) -> None:
        super().run_timers(self.store_time())

    def transition_to(self, state: State, now: int) -> None:
        super().transition_to(state, self.store_time())
        self.running = 0
        self.outcomes: list[tuple[bool, bool]] = []
        if not self.is_local:
            self.phase.probes_left = 0

    def admit(self, now: int) -> bool:
        admitted = super().admit(self.store_time())
        self.running += admitted and self.phase.state is State.HALF_OPEN
        return admitted

    def release_probe(self, phase: Phase) -> None:
        self.running = max(self.running - self._is_probing(phase), 0)
        super().release_probe(phase)

    def record(self, phase: Phase, now: int, failed: bool, slow: bool) -> None:
        if self._is_probing(phase):
            self.running = max(self.running - 1, 0)
            self.outcomes.append((failed, slow))
        elif phase is self.phase:
            self.failed += failed
            self.slow += slow
        super().record(phase, now, failed, slow)

    def check_thresholds(self, phase: Phase, now: int) -> None:
        """Leave the fleet's half-open phase to `merge`, which knows whose probes have failed."""
        if self.is_local or phase.state is not State.HALF_OPEN:
            super().check_thresholds(phase, now)

    def forget_hung_probes(self) -> None:
        """Stop counting probes that hang, so that the store can grant new ones."""
        if super().probes_hang(self.phase, self.store_time()):
            self.running = 0

    def set_local(self, is_local: bool, now: int) -> None:
        """Switch between this process's own probes and those from the store."""
        self.is_local, phase = is_local, self.phase
        phase.probes_left = 0
        if is_local and phase.state is State.HALF_OPEN:
            probes = self.settings.permitted_number_of_calls_in_half_open_state
            phase.probes_left = max(probes - self.running - phase.window.read(now).buffered, 0)
            if not phase.probes_left:
                self.check_thresholds(phase, now)

    def probes_hang(self, phase: Phase, now: int) -> bool:
        return self.is_local and super().probes_hang(phase, now)

    def _is_probing(self, phase: Phase) -> bool:
        return phase is self.phase and phase.state is State.HALF_OPEN
