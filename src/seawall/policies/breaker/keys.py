"""The circuits of a breaker's keys: one state and one sliding window for each key.

A key is a value such as a tenant or a host. A `CircuitBreaker` creates one `KeyCircuits` table when
`keyed_by` or `for_key` is first used. The table holds a `KeyCircuit` for each key, up to the
setting `max_keys`.

See `policies/shared/__init__.py` for *backend*, `state_machine.py` for *phase*, and `backend.py`
for *fast path*.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice

from seawall.core.durations import SECOND
from seawall.core.log import Throttle, log
from seawall.core.waits import Steps, ready
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.events import (
    CircuitBreakerKeyStateTransition,
    CircuitBreakerStateTransition,
)
from seawall.policies.breaker.metrics import CallTotals, CircuitBreakerMetrics, DurationRecorder
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.breaker.state_machine import PendingEvent, Phase, StateMachine

# A closed key counts as idle after this long without a call.
_IDLE_AFTER = 600 * SECOND
# How many old keys are examined for each new one. It is more than one, so the table shrinks.
_EXAMINED, _EXAMINED_WHEN_FULL = 2, 32
_LOG_THROTTLE = Throttle(per_minute=1)


class KeyCircuit(BreakerBackend):
    """The backend of one key. It uses the breaker's lock, and the totals of all keys.

    A change to the breaker's settings or listeners does not update each key at once. It increases
    the table's `generation`. A key with an older generation calls `refresh` before its next call.
    """

    __slots__ = ("generation", "key", "last_used", "table")

    def __init__(self, table: "KeyCircuits", key: Hashable) -> None:
        self.table, self.key, self.policy = table, key, table.parent.policy
        self.last_used = now = self.policy.clock.now()
        self.machine = machine = StateMachine(table.parent.machine.settings, now, table.random)
        machine.phase.key_backend = self
        # A key always starts closed. The setting `initial_state` is only for the whole breaker.
        if machine.phase.state is not State.CLOSED:
            machine.transition_to(State.CLOSED, now)
            machine.pending_events.clear()
        self.successes, self.failures, self.ignored = table.successes, table.failures, table.ignored
        self.rejections = 0
        self.refresh()

    @property
    def title(self) -> str:
        return f"this key of {self.policy.title}"

    def refresh(self) -> None:
        """Catch up with the breaker's settings and listeners. Runs under the lock."""
        if self.machine.settings is not (settings := self.table.parent.machine.settings):
            self.machine.apply_settings(settings, self.policy.clock.now())
        self.generation = self.table.generation
        self.refresh_fast_path()

    def queue_event(self, event: PendingEvent) -> None:
        """Queue a state transition as an event of this key, and drop all other events.

        The others do not name a key, so they would seem to be about the whole breaker.
        """
        if event[0] is CircuitBreakerStateTransition:
            self.policy.queue_event(CircuitBreakerKeyStateTransition, *event[1:], self.key)
            self.table.on_changed(self)

    def record(self, phase: Phase, duration: int, failed: bool, slow: bool) -> None:
        """Count a call. A failed or slow one also puts the key back in the table."""
        if not (failed or slow):
            return super().record(phase, duration, failed, slow)
        with self.policy.lock:
            # The key looked healthy while this call ran, so it may have been dropped.
            circuit = self.table.get(self.key)
            if circuit is not self and circuit.machine.phase.state is State.CLOSED:
                phase = circuit.machine.phase
            circuit.last_used = self.policy.clock.now()
        BreakerBackend.record(circuit, phase, duration, failed, slow)
        with self.policy.lock:
            self.table.on_changed(circuit)

    def _try_admit(self, machine: StateMachine, now: int) -> tuple[bool, Phase, int]:
        self.last_used = now
        is_admitted, phase, _ = super()._try_admit(machine, now)
        self.table.rejections += not is_admitted
        return is_admitted, phase, now


class KeyCircuits:
    """The table of a breaker's keys, under the breaker's lock. `parent` is the breaker's backend.

    Only a closed key is ever dropped. It must also be idle, and have no failed or slow call in its
    window. When the table is full, one of these two conditions is enough. Old keys are dropped
    when a new key is added, so the table needs no thread.
    """

    def __init__(self, parent: BreakerBackend) -> None:
        self.parent, self.random = parent, parent.policy.clock.random
        #: Oldest first. The fast path reads it without the lock.
        self.circuits: OrderedDict[Hashable, KeyCircuit] = OrderedDict()
        self.generation = self.rejections = 0
        self.successes, self.failures, self.ignored = (DurationRecorder() for _ in range(3))
        self._not_closed: set[KeyCircuit] = set()
        parent.sample_open_keys = self.sample_open_keys

    def get(self, key: Hashable, *, is_forced: bool = False) -> KeyCircuit:
        """Return the key's circuit, and add it if it is new.

        If the table stays full, the circuit is not kept, so the key's calls are all admitted. One
        that `is_forced` into a state by hand is always kept.
        """
        policy = self.parent.policy
        with policy.lock:
            if (circuit := self.circuits.get(key)) is not None:
                circuit.refresh()
                return circuit
            has_room = self._make_room(policy.settings.max_keys) or is_forced
            circuit = self.create(key)
            if has_room:
                self.circuits[key] = circuit
                if circuit.machine.phase.state is not State.CLOSED:
                    self._not_closed.add(circuit)
        if not has_room and _LOG_THROTTLE.admit(policy.title) is not None:
            log.warning("%s has max_keys failing keys, and cannot guard new ones", policy.title)
        return circuit

    def create(self, key: Hashable) -> KeyCircuit:
        """Return a new circuit for `key`, without adding it."""
        return KeyCircuit(self, key)

    def prepare(self) -> Steps[bool]:
        """Return whether the key's circuit decides if the next call is admitted.

        It does not while the whole breaker is in a state set by hand, such as `FORCED_OPEN`.
        """
        return ready(self.parent.state in AUTOMATIC)

    def on_changed(self, circuit: KeyCircuit) -> None:
        """Note that a key changed state, or had a failed or slow call. Runs under the lock."""
        if circuit.machine.phase.state is State.CLOSED:
            self._not_closed.discard(circuit)
        elif self.circuits.get(circuit.key) is circuit:
            self._not_closed.add(circuit)

    def transition(self, key: Hashable, target: State) -> None:
        """Move one key to `target` by hand."""
        self.get(key, is_forced=True).transition_to(target)

    def reset(self) -> None:
        """Close every key, and forget its calls."""
        with self.parent.policy.lock:
            to_close = list(self._not_closed)
            self.circuits = OrderedDict((each.key, each) for each in to_close)
        for circuit in to_close:
            circuit.transition_to(State.CLOSED)

    def open_keys(self) -> dict[Hashable, State]:
        """Return the keys that are not closed."""
        with self.parent.policy.lock:
            circuits = list(self._not_closed)
        return {each.key: state for each in circuits if (state := each.state) is not State.CLOSED}

    def sample_open_keys(self, limit: int) -> tuple[int, dict[Hashable, State]]:
        """Return how many keys are not closed, and up to `limit` of them."""
        with self.parent.policy.lock:
            some = islice(self._not_closed, limit)
            return len(self._not_closed), {each.key: each.machine.phase.state for each in some}

    def add_to(self, own: CircuitBreakerMetrics) -> CircuitBreakerMetrics:
        """Return the breaker's `own` metrics, with the totals of its keys added."""
        policy = self.parent.policy
        with policy.lock:
            now = policy.clock.now()
            # `read` can lower `successes.longest`. Each key's `fast_path_limit` is computed from
            # that value, so every key must refresh.
            self.generation += 1
            return replace(
                own,
                total_successful=_sum(own.total_successful, self.successes.read(now)),
                total_failed=_sum(own.total_failed, self.failures.read(now)),
                total_ignored=_sum(own.total_ignored, self.ignored.read(now)),
                total_not_permitted=own.total_not_permitted + self.rejections,
                keys=len(self.circuits),
                open_keys=len(self._not_closed),
            )

    def after_fork(self, was_locked: bool) -> None:
        """Repair the keys in a forked child, as `BreakerBackend.after_fork` does."""
        for circuit in list(self.circuits.values() if was_locked else self._not_closed):
            circuit.after_fork(was_locked)

    def _make_room(self, max_keys: int) -> bool:
        """Drop some of the oldest keys, if they may go. Returns whether a new key fits."""
        circuits, now = self.circuits, self.parent.policy.clock.now()
        for examined in range(min(_EXAMINED_WHEN_FULL, len(circuits))):
            is_full = len(circuits) >= max_keys
            if examined >= _EXAMINED and not is_full:
                break
            key, circuit = next(iter(circuits.items()))
            if _may_drop(circuit, now, is_full):
                del circuits[key]
            else:
                circuits.move_to_end(key)
        return len(circuits) < max_keys


def _may_drop(circuit: KeyCircuit, now: int, is_full: bool) -> bool:
    """Whether a closed key can be forgotten. A full table is less strict."""
    phase, is_idle = circuit.machine.phase, now - circuit.last_used >= _IDLE_AFTER
    if phase.state is not State.CLOSED or not (is_idle or is_full):
        return False
    counts = phase.window.read(now)
    # In a count-based window, only new calls remove a failure. So a full table must drop idle keys
    # that have failures, or keys that failed once and were never used again would fill it.
    return (is_idle and is_full) or not (counts.failed or counts.slow)


def _sum(first: CallTotals, second: CallTotals) -> CallTotals:
    longest = max(first.longest, second.longest)
    return CallTotals(first.count + second.count, first.seconds + second.seconds, longest)
