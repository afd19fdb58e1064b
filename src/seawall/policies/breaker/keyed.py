"""`KeyedBreaker`: the guard that `CircuitBreaker.keyed_by` and `for_key` return.

With it, one tenant or host that fails does not stop the calls to the others. `admit` finds the
call's key, and asks that key's circuit. If the circuit is closed and up to date, that takes no
lock. The *generation* is a number that rises when the breaker's settings or listeners change, so
that each circuit knows when to refresh its copy.

See `core/gate_hooks.py` for *ticket*, `state_machine.py` for *phase*, and `core/waits.py` for
`Steps`.
"""

from collections.abc import Callable, Hashable
from typing import Any

from seawall.core.settings import Choice
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.breaker.backend import Ticket
from seawall.policies.breaker.gate import BreakerGate
from seawall.policies.breaker.keys import KeyCircuit, KeyCircuits
from seawall.policies.breaker.metrics import CircuitBreakerMetrics
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.keyed import KeyedPolicy

_CLOSED = State.CLOSED


class KeyedBreaker(KeyedPolicy[CircuitBreakerSettings], BreakerGate):
    """A circuit breaker that opens for one key at a time. The breaker itself holds the circuits.

    While the breaker is `FORCED_OPEN`, `DISABLED` or `METRICS_ONLY`, that applies to every key.
    """

    __slots__ = ("_is_local", "_keys", "_machine", "_now", "_successes", "backend")

    def __init__(
        self, keys: KeyCircuits, key: Hashable, key_of: Callable[..., Hashable] | None
    ) -> None:
        self._keys, self.backend = keys, keys.parent
        super().__init__(self.backend.policy, key, key_of)
        self._is_local, self._now = self.backend.store is None, self.policy.clock.now
        self._machine, self._successes = self.backend.machine, keys.successes

    @property
    def state(self) -> State:
        """The state of the key. Only a guard from `for_key` has one."""
        circuit, whole = self._peek(), self.backend.state
        return circuit.state if whole in AUTOMATIC else whole

    @property
    def metrics(self) -> CircuitBreakerMetrics:
        """The window of the key. The totals are those of all keys together."""
        circuit = self._peek()
        return circuit.run(circuit.snapshot)

    def transition_to(self, state: State | str) -> None:
        """Move the key to `state` by hand. With a store, it moves in every process."""
        target = Choice(*State).check(f"{self.policy.title}: state", state)
        self._keys.transition(self.fixed_key(), target)

    def reset(self) -> None:
        """Close the key and clear its window."""
        self.transition_to(State.CLOSED)

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        """Return a ticket at once if the key's circuit is closed. Otherwise return `Steps`."""
        keys, key_of = self._keys, self.key_of
        key = self.key if key_of is None else key_of(*args, **kwargs) if kwargs else key_of(*args)
        circuit = keys.circuits.get(key)
        if (
            circuit is not None
            and (phase := circuit.machine.phase).admits_all
            and circuit.generation == keys.generation
            and self._machine.phase.state is _CLOSED
            and (self._is_local or self.backend.is_in_sync())
        ):
            clock = self._now
            circuit.last_used = now = clock()
            return phase, now
        return self._admit_under_lock(key)

    def _admit_under_lock(self, key: Hashable) -> Steps[Ticket]:
        """Ask the key's circuit, or the whole breaker while that is held in a state."""
        key_decides = yield from self._keys.prepare()
        return (yield from (self._keys.get(key) if key_decides else self.backend).admit())

    def _peek(self) -> KeyCircuit:
        """Return the key's circuit for reading. An unknown key is not added to the table."""
        key = self.fixed_key()
        return self._keys.get(key) if key in self._keys.circuits else self._keys.create(key)
