"""The backend of a circuit breaker that has a store.

Each process keeps its own window and its own copy of the state, so a call through a closed breaker
needs no round trip. The windows are reported in the background, and the fleet opens when its pooled
calls reach a threshold (see `fleet_window.py`). A process that changes the fleet's state writes it
to the store, and the others read it on the monitor's next tick.

A process whose own window fails, while the fleet's does not, is "isolated". It opens, probes and
closes by itself, until it has closed or the fleet's state changes.

A breaker is *pinned* while an operator's override or `initial_state` holds its state. It then
neither reads nor writes the fleet's state.

See `policies/breaker/state_machine.py` for *phase*, `breaker_state.py` for *epoch*, and `client.py`
for *client*.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from seawall.core.audit import Actor, NewEntry
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import CallNotPermitted
from seawall.core.policy import Policy
from seawall.core.shared_state import MICROSECOND, SharedRecord
from seawall.core.waits import Steps, block, in_event_loop
from seawall.policies.breaker.backend import BreakerBackend, Ticket
from seawall.policies.breaker.events import CircuitBreakerNotPermitted
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.breaker.state_machine import PendingEvent, Phase, StateMachine, pooled_cause
from seawall.policies.breaker.windows import SlidingWindow
from seawall.policies.shared.audit import record_afterwards
from seawall.policies.shared.breaker_state import (
    LocalUpdate,
    MergeResult,
    SharedBreakerState,
    merge,
)
from seawall.policies.shared.client import StoreClient
from seawall.policies.shared.monitor import BREAKERS, TICK
from seawall.policies.shared.reporter import Reporter
from seawall.policies.shared.settings import OnStoreError
from seawall.policies.shared.state_machine import FleetStateMachine


class FirstSyncHook(Protocol):
    """Other state in the store that must apply before a breaker's first call: the overrides."""

    def fetch_from_store(self, timeout: int) -> None:
        """Read the state, while the first call waits."""

    def apply_to(self, breakers: Sequence[BreakerBackend]) -> None:
        """Apply what was read. This may run listeners."""


class KeySync(Protocol):
    """The breaker's keys, which use its client and its thread."""

    @property
    def is_due(self) -> bool:
        """Whether `sync` has something to do."""

    def sync(self, timeout: int) -> None:
        """Exchange the keys' states with the store."""


class SharedBreakerBackend(BreakerBackend):
    """Keeps a breaker's local state in sync with the fleet's state in a store.

    Only the client's thread talks to the store. A caller waits for that thread in three cases:
    before the first call, when it needs a probe, and when its outcome concerns the fleet.
    """

    machine: FleetStateMachine

    def __init__(self, policy: Policy[CircuitBreakerSettings], store: object) -> None:
        super().__init__(policy)
        self.store = store
        self.client = client = StoreClient(policy, store, self._sync, self._on_outage_changed)
        client.on_record, client.on_flush = self._on_record, self._flush
        self.machine = FleetStateMachine(
            policy.settings.effective(), client.state.clock.now, policy.clock.random
        )
        self.first_sync_hook: FirstSyncHook | None = None
        self.keys: KeySync | None = None
        self._reporter = Reporter(client)
        # The fleet's epoch as last seen, its record's text, and the local phase that mirrors it.
        self._epoch: str | None = None
        self._record_text: str | None = None
        self._shared_phase = self.machine.phase
        # The last phase that was entered for the whole fleet: by hand, or for the pooled calls.
        self._phase_for_fleet: Phase | None = None
        # A state from `initial_state` or an override is neither read from the store nor written.
        self._is_pinned = policy.settings.initial_state not in AUTOMATIC
        # Whether a transition by hand must replace the fleet's state, whatever that is by now.
        self._force_write = False
        # Whether the fleet's record has changed since this process adopted it.
        self._is_stale = False
        self._is_isolated = False
        self._probe_waiters = self._request_probe_at = 0
        self.refresh_fast_path()

    def start(self) -> None:
        """Connect to the store. Outside an event loop, also wait for the fleet's state."""
        self.client.monitor.add(self.client)
        if not (in_event_loop() or self.client.state.is_deferred):
            block(self.first_sync())

    def is_in_sync(self) -> bool:
        return self.client.is_synced and not self.client.is_down

    def admit(self) -> Steps[Ticket]:
        """Admit or reject a call. If it could be a probe, first ask the store for one."""
        if not self.client.is_synced:
            yield from self.first_sync()
        if not self.run(self._wait_for_probe):
            return (yield from self._admit_now())
        try:
            yield from self.client.request()
            return (yield from self._admit_now())
        finally:
            with self.policy.lock:
                self._probe_waiters -= 1

    def rejection(self, phase: Phase, now: int) -> CallNotPermitted:
        return super().rejection(phase, self.machine.store_time())

    def record(self, phase: Phase, duration: int, failed: bool, slow: bool) -> None:
        machine, reporter = self.machine, self._reporter
        bad_calls = machine.failed + machine.slow
        super().record(phase, duration, failed, slow)
        is_bad = machine.failed + machine.slow > bad_calls
        if is_bad and not self._is_pinned and SYSTEM_CLOCK.now() >= reporter.next_wake_at:
            reporter.postpone_wake()
            self.client.wake()

    def after_call(self, phase: Phase, has_raised: bool = False) -> Steps[None] | None:
        if not has_raised and phase is self.machine.phase and phase.admits_all:
            return None
        # The caller waits, so that a process which opens the breaker and exits has told its peers.
        is_fleet_probe = phase.state is State.HALF_OPEN and not self._is_isolated
        must_sync = is_fleet_probe or self._has_unsent_phase()
        return self.client.request() if must_sync and not self._is_pinned else None

    @contextmanager
    def audited(
        self, action: str, by: str | None, reason: str | None, **details: str
    ) -> Iterator[None]:
        entry = NewEntry(
            Actor.checked(by, reason), action, "breaker", self.policy.name, "", details
        )
        yield
        # In an outage, the action has changed only this process.
        if not self.client.is_down:
            record_afterwards(self.client.state, entry)

    def transition_to(self, target: State, *events: PendingEvent) -> None:
        """Make the transition for the whole fleet, and wait until the store has it."""
        super().transition_to(target, *events)
        with self.policy.lock:
            self._is_pinned, self._force_write = False, not self.client.is_down
            self._phase_for_fleet = self.machine.phase
            self._set_isolated(False)
        block(self.client.request())

    def pin(self, state: State) -> bool:
        self._is_pinned = True
        self._set_isolated(False)
        return super().pin(state)

    def unpin(self, state: State) -> None:
        self._is_pinned = state is self.policy.settings.initial_state and state not in AUTOMATIC
        super().unpin(state if self._is_pinned else State.CLOSED)
        self._shared_phase, self._epoch, self._is_stale = self.machine.phase, None, True
        self.client.is_synced = False
        self.client.wake()

    def after_fork(self, was_locked: bool) -> None:
        was_in_sync = self.machine.phase is self._shared_phase
        super().after_fork(was_locked)
        if was_in_sync:
            self._shared_phase = self.machine.phase
        self._probe_waiters, self._force_write = 0, False
        self._reporter.after_fork()

    def first_sync(self) -> Steps[None]:
        """Wait until this process has read the fleet's state."""
        yield from self.client.request()
        self.client.is_synced = True

    def _admit_now(self) -> Steps[Ticket]:
        """Decide from the local state or, while the store is down, by `on_store_error`."""
        client, policy = self.client, self.policy
        if client.is_down and self.machine.phase.state in AUTOMATIC:
            if client.on_store_error is OnStoreError.REJECT:
                with policy.lock:
                    self.rejections += 1
                policy.emit(CircuitBreakerNotPermitted)
                raise client.rejection(CallNotPermitted)
            if client.on_store_error is OnStoreError.ALLOW:
                # This phase is not the machine's, so the call is counted but changes no state.
                return Phase(State.METRICS_ONLY, SlidingWindow(1, 1), 0), policy.clock.now()
        return (yield from super().admit())

    def _wait_for_probe(self, machine: StateMachine, _: int) -> bool:
        """Return whether this call should ask the store for a probe. If so, count it as waiting."""
        phase, now = machine.phase, self.machine.store_time()
        if self.machine.is_local:
            return False
        if phase.state is State.OPEN and phase.ends is not None and now > phase.ends:
            machine.transition_to(State.HALF_OPEN, now)
        elif phase.state is not State.HALF_OPEN or phase.probes_left > self._probe_waiters:
            return False
        if not self._has_unsent_phase() and SYSTEM_CLOCK.now() < self._request_probe_at:
            return False
        self._probe_waiters += 1
        return True

    def _has_unsent_phase(self) -> bool:
        """Return whether the current phase still has to be synced with the store."""
        phase = self.machine.phase
        return phase.state is State.CLOSED if self._is_isolated else phase is not self._shared_phase

    def _set_isolated(self, is_isolated: bool) -> None:
        """Start or end this process's isolation from the fleet. Runs under the lock."""
        if is_isolated != self._is_isolated:
            self._is_isolated = is_isolated
            self.machine.set_local(is_isolated or self.client.is_down, self.policy.clock.now())

    def _on_record(self, record: SharedRecord | None, now: int) -> None:
        """Take the record that the monitor has read, and start a sync if one is needed."""
        if self._is_pinned:
            return
        self._reporter.set_store_time(now)
        self._sample()
        self._is_stale |= (record and record.text) != self._record_text
        is_due = self._reporter.is_due or (self.keys is not None and self.keys.is_due)
        if self._is_stale or self._has_unsent_phase() or is_due:
            self.client.wake()

    def _flush(self) -> None:
        """Report the last calls. Otherwise a short-lived process would report only its failures."""
        self._sample()
        if not self._is_pinned and (self._reporter.make_due() or self.keys is not None):
            self.client.wake()

    def _sample(self) -> None:
        """Log the calls since the last sample. An open breaker keeps the window that opened it."""
        machine, reporter = self.machine, self._reporter
        with self.policy.lock:
            phase = machine.phase
            if self._shared_phase.state is not State.CLOSED:
                reporter.stop_checking()
            elif phase.state is State.CLOSED or phase.window is self._shared_phase.window:
                totals = self.successes.count + self.failures.count, machine.failed, machine.slow
                counts, now = phase.window.read(self.policy.clock.now()), reporter.local_time()
                if (calls := reporter.log.sample(phase.window, counts, totals, now)) is not None:
                    reporter.schedule(calls, machine.settings)

    def _on_outage_changed(self) -> None:
        self._force_write, self._is_stale = False, True
        client = self.client
        self.run(lambda _, now: self.machine.set_local(client.is_down or self._is_isolated, now))
        client.wake()

    def _sync(self, requests: Sequence[None], timeout: int) -> tuple[list[bool], int | None]:
        """Run one round with the store, on the client's thread."""
        # The hook also runs after the store was closed.
        hook = None if self.client.is_synced else self.first_sync_hook
        if hook is not None:
            hook.fetch_from_store(timeout)
        has_probes = False
        if not self._is_pinned:
            self.client.join(timeout)
            failed_alone = self._check_pooled_calls(timeout)
            is_probing = self.machine.phase.state is State.HALF_OPEN and not self._is_isolated
            must_write = self._has_unsent_phase() or self._force_write
            if requests or is_probing or self._is_stale or must_write:
                has_probes = self._merge_with_store(timeout)
            # Only after the merge, which may show that the fleet has opened already.
            if failed_alone is not None:
                self._isolate(failed_alone)
        if self.keys is not None and (self.keys.is_due or not self.client.is_synced):
            self.keys.sync(timeout)
        self.client.mark_answered()
        self.deliver_transitions()
        if hook is not None:
            hook.apply_to([self])
        return [True] * len(requests), TICK if has_probes else None

    def _check_pooled_calls(self, timeout: int) -> Phase | None:
        """While the fleet is closed, open it if its pooled calls reach a threshold.

        If they do not, but this process's own calls do, return this process's phase.
        """
        machine, closed, seen = self.machine, self._shared_phase, self.machine.phase
        is_for_fleet = seen is self._phase_for_fleet or seen.state not in AUTOMATIC
        if closed.state is not State.CLOSED or (is_for_fleet and self._has_unsent_phase()):
            return None
        self._sample()
        if self._has_unsent_phase():
            self._reporter.report_soon()
        exceeded = self._reporter.run(self._epoch, machine.settings, timeout)
        with self.policy.lock:
            phase = machine.phase
            was_changed_by_hand = phase is not closed and phase is self._phase_for_fleet
            if self._is_pinned or was_changed_by_hand or self._shared_phase is not closed:
                return None
            if exceeded:
                self._open_fleet(exceeded)
            elif phase.state is State.CLOSED:
                self._shared_phase = phase
                self._set_isolated(False)
            elif phase is seen:
                return phase
            self.refresh_fast_path()
        return None

    def _isolate(self, phase: Phase) -> None:
        """Let this process open, probe and close by itself, if it is still in `phase`."""
        with self.policy.lock:
            is_for_fleet = phase is self._shared_phase or phase is self._phase_for_fleet
            if self.machine.phase is phase and not is_for_fleet:
                self._set_isolated(True)
                self.refresh_fast_path()

    def _open_fleet(self, exceeded: list[PendingEvent]) -> None:
        """Open the breaker here, and mark that phase as the fleet's. Runs under the lock."""
        machine = self.machine
        self._set_isolated(False)
        if machine.phase.state is State.CLOSED:
            machine.pending_events += exceeded
        if machine.phase.state is not State.OPEN:
            machine.transition_to(State.OPEN, self.policy.clock.now())
            machine.phase.cause = pooled_cause(exceeded)
        self._phase_for_fleet = machine.phase

    def _merge_with_store(self, timeout: int) -> bool:
        """Merge the local changes into the store's record. Returns the same as `_adopt`."""
        policy, self._is_stale = self.policy, False
        # Not through `run`, because the time that listeners take would count as the store's.
        with policy.lock:
            self.machine.run_timers(policy.clock.now())
            if self._is_pinned:
                return False
            update, shared_phase = self._take_update(), self._shared_phase
            self.refresh_fast_path()

        def decide(old: SharedRecord | None, now: int) -> tuple[SharedRecord | None, MergeResult]:
            stored = None if old is None else SharedBreakerState.read(old, now)
            result = merge(update, stored, now, self.machine.settings, policy.clock.random)
            new = None if result.shared is None else result.shared.record(now)
            self._record_text = None if new is None else new.text
            return None if old is not None and old.text == self._record_text else new, result

        result = self.client.state.update_record(BREAKERS, policy.name, decide, timeout)
        self._reporter.set_store_time(result.now)
        self.client.mark_answered()
        # An override that has ended meanwhile has replaced `_shared_phase`, and will merge again.
        return self.run(
            lambda *_: self._shared_phase is shared_phase and self._adopt(update, result)
        )

    def _take_update(self) -> LocalUpdate:
        """Collect what has changed since the last merge. Runs under the lock."""
        machine, client = self.machine, self.client
        phase, now = machine.phase, machine.store_time()
        outcomes, machine.outcomes = machine.outcomes, []
        force, self._force_write = self._force_write, False
        is_for_fleet = force or phase is self._phase_for_fleet or phase.state not in AUTOMATIC
        if self._shared_phase.state is State.CLOSED and not is_for_fleet:
            # Only the pooled calls open a closed fleet, so a local transition is not sent.
            return LocalUpdate(client.member_id, self._epoch, self._shared_phase, now)
        machine.forget_hung_probes()
        # Probes that no local call waits for go back to the fleet.
        phase.probes_left = min(phase.probes_left, self._probe_waiters)
        return LocalUpdate(
            client.member_id,
            self._epoch,
            phase,
            now,
            is_new_phase=self._has_unsent_phase(),
            force=force,
            outcomes=outcomes,
            held=machine.running + phase.probes_left,
            wanted=self._probe_waiters - phase.probes_left,
            has_peers=client.membership is not None and client.membership.members > 1,
        )

    def _adopt(self, update: LocalUpdate, result: MergeResult) -> bool:
        """Copy the fleet's state. Returns whether this process holds probes that need a lease."""
        machine, shared, now = self.machine, result.shared, self.machine.store_time()
        if self._is_pinned or self._force_write:
            return False
        if shared is None:
            self._epoch = None
            return False
        if result.is_accepted:
            self._shared_phase = update.phase
        elif shared.epoch != update.seen_epoch:
            self._set_isolated(False)
            machine.transition_to(shared.state, now)
            phase = self._shared_phase = machine.phase
            phase.openings, phase.cause, ends = shared.openings, shared.cause, shared.ends
            phase.ends = None if ends is None else now + (ends - result.now) * MICROSECOND
        self._epoch = shared.epoch
        if self._has_unsent_phase() or self._is_isolated:
            return False
        machine.phase.probes_left += result.probes
        self._request_probe_at = SYSTEM_CLOCK.now() + TICK if result.probes < update.wanted else 0
        return machine.running + machine.phase.probes_left > 0
