"""Shares the circuits of a breaker's keys through its store.

The store has a record only for a key that has failed lately, so healthy keys cost nothing. One
background round reads all records and writes the changed ones: two round trips, for any number of
keys. A record holds each process's window. The key opens everywhere when the pooled calls reach a
threshold, unless one process fails alone. Each process then sends its own probes, and the first
one that closes the key closes it for all.

`CircuitBreaker` uses `SharedKeyCircuits` in place of its local table of keys if it has a store.
Stored times are in microseconds, and local ones in nanoseconds.

See `policies/breaker/state_machine.py` for *phase*, `breaker_state.py` for *epoch*, and `client.py`
for *client*.
"""

import json
from collections.abc import Hashable
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.shared_state import FOREVER, MICROSECOND, SharedRecord
from seawall.core.waits import Steps, block
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.keys import KeyCircuit, KeyCircuits
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.breaker.state_machine import Phase, StateMachine
from seawall.policies.shared.breaker import SharedBreakerBackend
from seawall.policies.shared.fleet_window import CallSlice, total
from seawall.policies.shared.keys import digest
from seawall.policies.shared.member import new_id
from seawall.policies.shared.monitor import TICK
from seawall.policies.shared.settings import OnStoreError

_READ_INTERVAL = SECOND - TICK // 2
# How long the store keeps a count window's report, and a state after its wait has ended.
_LIFETIME = 300 * SECOND // MICROSECOND
_MAX_WRITES = 500


class WindowReport(NamedTuple):
    """One process's window for a key, which counts until `expires`."""

    calls: int
    failed: int
    slow: int
    expires: int


class KeyRecord(NamedTuple):
    """The fleet's state of one key. It is stored as a JSON list, so the order must not change.

    Each change of state has a new `epoch`. The epoch is empty until the first change. Times are the
    store's.
    """

    epoch: str = ""
    state: State = State.CLOSED
    ends: int | None = None
    openings: int = 0
    reports: dict[str, WindowReport] = {}  # noqa: RUF012

    @classmethod
    def read(cls, text: str) -> Self:
        epoch, state, ends, openings, reports = json.loads(text)[: len(cls._fields)]
        windows = {member: WindowReport(*each[:4]) for member, each in reports.items()}
        return cls(epoch, State(state), ends, openings, windows)

    @classmethod
    def of(cls, phase: Phase, local_now: int, now: int) -> Self:
        """Return a new epoch that copies a local phase."""
        ends = None if phase.ends is None else now + (phase.ends - local_now) // MICROSECOND
        return cls(new_id(), phase.state, ends, phase.openings)

    def stored(self, now: int) -> SharedRecord:
        """Encode the record. A state that was set by hand never expires."""
        reports = (each.expires for each in self.reports.values())
        expires = max([(self.ends or now) + _LIFETIME, now + _LIFETIME, *reports])
        text = json.dumps(self, separators=(",", ":"))
        return SharedRecord(text, expires if self.state in AUTOMATIC else now + FOREVER)


class SharedKeyCircuit(KeyCircuit):
    """A key's circuit, with its `name` in the store and the `epoch` that it has adopted."""

    __slots__ = ("epoch", "name")

    epoch: str
    name: str


class SharedKeyCircuits(KeyCircuits):
    """The keys of a breaker that has a store. The breaker's client runs `sync` on its thread."""

    parent: SharedBreakerBackend

    def __init__(self, parent: BreakerBackend) -> None:
        super().__init__(parent)
        self._client = self.parent.client
        self._collection = f"keys:{self._client.name}"
        self._by_name: WeakValueDictionary[str, SharedKeyCircuit] = WeakValueDictionary()
        # The records as last read, with their texts, and the store's time minus the policy's.
        self._records: dict[str, tuple[str, KeyRecord]] = {}
        self._clock_offset = self._read_at = 0
        # What is still to be written: keys that changed by themselves or by hand, and a reset.
        self._changed: dict[str, SharedKeyCircuit] = {}
        self._forced: dict[str, SharedKeyCircuit] = {}
        self._must_reset = False
        self.parent.keys, self._client.is_synced = self, False

    @property
    def is_due(self) -> bool:
        has_writes = self._changed or self._forced or self._must_reset
        return bool(has_writes) or SYSTEM_CLOCK.now() >= self._read_at + _READ_INTERVAL

    def create(self, key: Hashable) -> KeyCircuit:
        circuit = SharedKeyCircuit(self, key)
        circuit.name, circuit.epoch = digest(key), ""
        if circuit.name in self._records:
            self._adopt(circuit, self._records[circuit.name][1])
            circuit.machine.pending_events.clear()
        self._by_name.setdefault(circuit.name, circuit)
        return circuit

    def get(self, key: Hashable, *, is_forced: bool = False) -> KeyCircuit:
        with self.parent.policy.lock:
            circuit = super().get(key, is_forced=is_forced)
            assert isinstance(circuit, SharedKeyCircuit)
            self._by_name[circuit.name] = circuit
            return circuit

    def prepare(self) -> Steps[bool]:
        client = self._client
        if not client.is_synced:
            yield from self.parent.first_sync()
        if client.is_down and client.on_store_error is not OnStoreError.LOCAL:
            return False
        return (yield from super().prepare())

    def on_changed(self, circuit: KeyCircuit) -> None:
        super().on_changed(circuit)
        if isinstance(circuit, SharedKeyCircuit) and self.circuits.get(circuit.key) is circuit:
            self._changed[circuit.name] = circuit
            if len(self._changed) > self.parent.policy.settings.max_keys:
                del self._changed[next(iter(self._changed))]

    def transition(self, key: Hashable, target: State) -> None:
        """Move one key to `target` by hand, and wait until the store has the change."""
        circuit = self.get(key, is_forced=True)
        assert isinstance(circuit, SharedKeyCircuit)
        with self.parent.policy.lock:
            # Until it is written, no record may replace the new state.
            self._forced[circuit.name] = circuit
        try:
            circuit.transition_to(target)
        except ConfigError:
            with self.parent.policy.lock:
                self._forced.pop(circuit.name, None)
            raise
        with self.parent.policy.lock:
            # The background thread may have written the old state meanwhile.
            self._forced[circuit.name] = circuit
        block(self._client.request())

    def reset(self) -> None:
        with self.parent.policy.lock:
            self._must_reset, self._records = True, {}
        super().reset()

    def after_fork(self, was_locked: bool) -> None:
        super().after_fork(was_locked)
        self._changed, self._forced, self._must_reset = {}, {}, False

    def sync(self, timeout: int) -> None:
        """Adopt the fleet's changes and write this process's. What is not written stays due."""
        state, policy = self._client.state, self.parent.policy
        seen = state.read(self._collection, None, timeout)
        known = self._records
        records = {
            name: known[name] if known.get(name, ("",))[0] == text else (text, KeyRecord.read(text))
            for name, (text, *_) in seen.records.items()
        }
        writes: dict[str, tuple[KeyRecord, Phase | None]] = {}
        with policy.lock:
            self._records, self._read_at = records, SYSTEM_CLOCK.now()
            self._clock_offset = seen.now - policy.clock.now() // MICROSECOND
            is_reset = self._must_reset
            for name in {**self._forced, **self._changed, **records}:
                old = records[name][1] if name in records else KeyRecord()
                circuit = self._forced.get(name) or self._by_name.get(name)
                if is_reset and (old.state is not State.CLOSED or old.reports):
                    new: KeyRecord | None = KeyRecord(new_id())
                else:
                    new = None if circuit is None else self._decide(circuit, old, seen.now)
                if new is None:
                    self._changed.pop(name, None)
                elif len(writes) < _MAX_WRITES:
                    writes[name] = new, None if circuit is None else circuit.machine.phase
                    self._changed.pop(name, None)
        stored = {name: new.stored(seen.now) for name, (new, _) in writes.items()}
        written: set[str] = set()
        try:
            if stored:
                written = state.compare_and_swap(self._collection, seen, stored, timeout)
        finally:
            with policy.lock:
                is_done = len(written) == len(writes) < _MAX_WRITES
                self._must_reset &= not (is_reset and is_done)
                for name, (new, phase) in writes.items():
                    self._after_write(name, new if name in written else None, phase)
        if not is_done:
            self._client.wake()

    def _decide(self, circuit: SharedKeyCircuit, old: KeyRecord, now: int) -> KeyRecord | None:
        """Return the key's new record, or `None` to keep `old`. Runs under the lock."""
        local_now = self.parent.policy.clock.now()
        if circuit.name in self._forced:
            return KeyRecord.of(circuit.machine.phase, local_now, now)
        self._adopt_and_emit(circuit, old)
        phase, has_changed = circuit.machine.phase, circuit.name in self._changed
        if old.state is State.CLOSED:
            return self._report(phase, old, now, has_changed)
        if phase.state is State.CLOSED:
            return KeyRecord(new_id())
        # Its probes still fail, so the record must not expire.
        return old if has_changed and phase.state is State.OPEN else None

    def _report(
        self, phase: Phase, old: KeyRecord, now: int, has_changed: bool
    ) -> KeyRecord | None:
        """Add this process's window to a closed record, and open it if the fleet's calls fail."""
        settings, policy = self.parent.machine.settings, self.parent.policy
        counts, member = phase.window.read(policy.clock.now()), self._client.member_id
        span = settings.sliding_window_size * SECOND // MICROSECOND
        lifetime = span if settings.counts_seconds else _LIFETIME
        mine = WindowReport(counts.buffered, counts.failed, counts.slow, now + lifetime)
        reports = {name: each for name, each in old.reports.items() if each.expires > now}
        is_same = member in old.reports and old.reports[member][:3] == mine[:3]
        is_healthy = not any(each.failed or each.slow for each in (mine, *reports.values()))
        if is_healthy or not mine.calls or (is_same and not has_changed):
            return None
        reports[member] = mine
        if not self._fleet_fails(list(reports.values())):
            return old._replace(reports=reports)
        if phase.state is State.OPEN:
            return KeyRecord.of(phase, policy.clock.now(), now)
        machine = StateMachine(settings, 0, self.random)
        machine.phase.openings = phase.openings
        machine.transition_to(State.OPEN, 0)
        return KeyRecord.of(machine.phase, 0, now)

    def _fleet_fails(self, reports: list[WindowReport]) -> bool:
        """Whether the pooled calls reach a threshold, also without those of the worst process."""
        settings, membership = self.parent.machine.settings, self._client.membership

        worst_last = sorted(reports, key=lambda each: each.failed + each.slow)
        calls = [CallSlice(0, each.calls, each.failed, each.slow) for each in worst_last]
        if (pooled := total(calls)).calls < settings.calls_needed or not pooled.exceeded(settings):
            return False
        is_alone = len(reports) == 1 and membership is not None and membership.members == 1
        return is_alone or bool(total(calls[:-1]).exceeded(settings))

    def _after_write(self, name: str, new: KeyRecord | None, phase: Phase | None) -> None:
        """`new` is `None` if the write failed. `phase` is the key's when the write was decided."""
        if new is not None:
            self._records[name] = "", new
        if (circuit := self._forced.get(name) or self._by_name.get(name)) is None:
            return
        if new is None:
            self._changed[name] = circuit
        elif name not in self._forced:
            self._adopt_and_emit(circuit, new)
        elif circuit.machine.phase is phase and phase.state is new.state:
            circuit.epoch = new.epoch
            del self._forced[name]

    def _adopt_and_emit(self, circuit: SharedKeyCircuit, record: KeyRecord) -> None:
        has_changed = circuit.name in self._changed
        self._adopt(circuit, record)
        events, circuit.machine.pending_events = circuit.machine.pending_events, []
        for event in events:
            circuit.queue_event(event)
        if not has_changed:  # The fleet's own change needs no write.
            self._changed.pop(circuit.name, None)

    def _adopt(self, circuit: SharedKeyCircuit, record: KeyRecord) -> None:
        """Copy a state that this process has not seen yet. Runs under the lock."""
        is_new, circuit.epoch = record.epoch not in ("", circuit.epoch), record.epoch
        if is_new:
            circuit.machine.transition_to(record.state, self.parent.policy.clock.now())
            phase = circuit.machine.phase
            phase.openings = record.openings
            if record.ends is not None:
                phase.ends = (record.ends - self._clock_offset) * MICROSECOND
            circuit.refresh_fast_path()
