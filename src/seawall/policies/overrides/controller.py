"""`Overrides`: applies operators' overrides to the circuit breakers of this process.

Users reach it as `registry.overrides`, and the actuator (the HTTP API for operators) calls it too.
With a store, a background thread reads the overrides every 400 ms. The same thread writes a
*report* of the breakers' states, so that operators see which processes have followed.

See `storage.py` for *command*, `policies/shared/__init__.py` for *backend*, and
`policies/shared/monitor.py` for *monitor*.
"""

import itertools
import json
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from threading import Event, RLock
from typing import NamedTuple

from seawall.core.audit import Actor, AuditEntry, AuditQuery, NewEntry
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, DurationLike, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.outage import OutageTracker
from seawall.core.shared_state import MICROSECOND, SharedRecord, SharedState, shared_state
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.threads.start import start_timer
from seawall.core.waits import in_event_loop
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.state import State
from seawall.policies.overrides import holds, reports, storage
from seawall.policies.overrides.cache import DecisionCache
from seawall.policies.overrides.storage import (
    OVERRIDES,
    PROCESSES,
    FleetStatus,
    Override,
    OverrideRequest,
    OverrideResult,
    Process,
)
from seawall.policies.overrides.trail import LocalTrail
from seawall.policies.shared.audit import record_afterwards
from seawall.policies.shared.breaker import SharedBreakerBackend
from seawall.policies.shared.member import MEMBER_LEASE, new_id
from seawall.policies.shared.monitor import BACKGROUND_TIMEOUT, StoreMonitor, monitor_of

# Time for an application to load its settings, or for a test run to replace its database.
_DEFERRED_POLL_SECONDS = 2.0
_POLL_INTERVAL = 400 * MILLISECOND
_REPORT_INTERVAL = MEMBER_LEASE // 3
# A command to close that is older than this many seconds is ignored.
_MAX_COMMAND_AGE = 10
# With the pid, this identifies a process's reports. Containers can share a host name and pids.
_RUN_ID = new_id()


class _ActiveOverride(NamedTuple):
    """An override, and when it ends by this process's clock. So it ends in an outage too."""

    override: Override
    ends: int | None


class Overrides:
    """Holds circuit breakers in a state that an operator chooses. This is `registry.overrides`.

    With a store, an override reaches the whole fleet, and the methods block until the store has
    answered. Without one, it reaches only this process.

    `breakers()` returns the breakers to control. Each must call `on_breaker_changed` when its
    state changes. `clock()` returns the clock to use while there is no store.
    """

    def __init__(
        self, breakers: Callable[[], list[BreakerBackend]], clock: Callable[[], Clock]
    ) -> None:
        self._managed_breakers, self._local_clock = breakers, clock
        #: The audit trail while there is no store.
        self.local_trail = LocalTrail()
        self._store: object = None
        self._shared: SharedState | None = None
        self._monitor: StoreMonitor | None = None
        self._store_clock: Clock | None = None
        self._active: dict[str, _ActiveOverride] = {}
        self._cache = DecisionCache()
        self._seen_commands: set[Override] = set()
        self._pending_commands: dict[str, Override] = {}
        self._holder = object()
        self._held: weakref.WeakSet[BreakerBackend] = weakref.WeakSet()
        # Reads and local changes are numbered as they start. An older one never replaces a newer.
        self._versions, self._version = itertools.count(1), 0
        self._run_id, self._last_report, self._report_at = _RUN_ID, "", 0
        self._has_published = False
        self._loop: BackgroundLoop | None = None
        self._outage = OutageTracker(
            "overrides stay as they were last seen", "overrides are read from the store again"
        )
        self._is_detached = False
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        self._lock, self._first_poll = RLock(), Event()
        self._id, self._last_report, self._has_read = new_id(), "", False

    @property
    def reaches_fleet(self) -> bool:
        """Whether an override reaches other processes too."""
        return self._store is not None

    def follow(self, store: object) -> None:
        """Apply the overrides in `store` from now on. A registry does this for its own store.

        Outside an event loop, it waits briefly to read them, so that they apply to the first call.
        """
        give_up_at = SYSTEM_CLOCK.now() + BACKGROUND_TIMEOUT
        if not self._attach_store(store):
            return
        if (state := shared_state(store, "overrides")).is_deferred:
            # No call may ever use this store, and the overrides must still be read.
            start_timer("seawall-overrides", _DEFERRED_POLL_SECONDS, monitor_of(state).resume)
        elif not in_event_loop():
            self._first_poll.wait((give_up_at - SYSTEM_CLOCK.now()) / SECOND)

    def force(
        self,
        name: str,
        state: State | str = State.FORCED_OPEN,
        *,
        duration: DurationLike | None = None,
        by: str = "",
        reason: str = "",
        if_revision: str | None = None,
    ) -> Override:
        """Hold every breaker called `name` in `state`, for `duration` or until it is released.

        This process has applied the override when the method returns. See `set_override`.
        """
        request = OverrideRequest.checked(name, state, duration, by, reason, if_revision)
        return self.submit(request).override

    def release(
        self, name: str, *, by: str = "", reason: str = "", if_revision: str | None = None
    ) -> Override | None:
        """End the override of `name` and return it, or `None` if there was none.

        This process has released its breakers when the method returns. See `release_override`.
        """
        return self.submit(OverrideRequest.to_release(name, by, reason, if_revision)).before

    def status(self) -> FleetStatus:
        """Return the active overrides and the live processes: without a store, only this one."""
        if self._store is not None:
            return storage.fleet_status(self._store)
        # Read first, so that a revision is never newer than the override that is shown with it.
        serials = self.local_trail.serials()
        return FleetStatus(self._wall(), self.last_seen(), (self._describe(),), serials)

    def submit(self, request: OverrideRequest) -> OverrideResult:
        """For the actuator: do what `force` and `release` do, and return what has changed."""
        if self._store is not None:
            result = storage.submit(self._store, request)
            self._apply_own(result.stored)
            return result
        with self.local_trail.locked():
            status, name = self.status(), request.name
            held, serial = status.overrides.get(name), status.serials.get(name, 0)
            if not request.would_change(held, serial, self.local_trail.read):
                return OverrideResult(False, held, None)
            self.local_trail.add(request.entry(), status.now)
            return OverrideResult(True, held, self.repeat(request))

    def repeat(self, request: OverrideRequest) -> Override:
        """For the actuator: apply to this process a request that is already in the audit trail."""
        self._apply_own(override := request.starting_at(self._wall()))
        return override

    def audit_reload(self, actor: Actor, changed: Iterable[str]) -> None:
        """For the registry and the actuator: record a reload that has changed these keys."""
        entry = NewEntry(actor, "refresh", "configuration", "", "", {"changed": ", ".join(changed)})
        if self._shared is None:
            self.local_trail.add(entry, self._wall())
        else:
            record_afterwards(self._shared, entry)

    def read_audit(self, query: AuditQuery) -> list[AuditEntry]:
        """For the actuator: read the audit trail, in the store or else in memory."""
        if self._shared is None:
            return self.local_trail.read(query)
        return self._shared.read_audit(query, storage.TIMEOUT)

    def last_seen(self) -> dict[str, Override]:
        """Return the overrides that this process applies, without asking the store."""
        self.apply_all()
        return {name: each.override for name, each in sorted(self._active.items())}

    def detach_store(self) -> None:
        """Stop polling the store. Active overrides last until they expire."""
        if self._monitor is not None and self._loop is not None:
            self._monitor.remove_poller(self._loop)
        self._is_detached |= self.reaches_fleet
        self._store = self._shared = self._monitor = None
        self.apply_all()

    def on_breaker_changed(self, event: object) -> None:
        """Apply and report soon. This is a listener for the breakers' transitions."""
        if self._loop is not None:
            self._loop.wake()

    def fetch_from_store(self, timeout: int) -> None:
        """Read the overrides without applying them, and restore any that the store has lost."""
        with self._lock:
            shared, version = self._shared, next(self._versions)
        if shared is None:
            return
        sent_at = shared.clock.now()
        seen = shared.read(OVERRIDES, None, timeout)
        answered_at = shared.clock.now()
        with self._lock:
            if version < self._version:
                return
            lost = self._cache.merge(seen, sent_at, answered_at)
            found = self._cache.overrides()
            # A command from before this process started was not meant for it.
            self._seen_commands = self._seen_commands & found if self._has_read else {*found}
            self._version, self._has_read, self._active = version, True, {}
            for override in found:
                self._remember(override, seen.now * MICROSECOND / SECOND)
        if lost:
            # The store has restarted empty or from a backup, or a process restored an older record.
            shared.compare_and_swap(OVERRIDES, seen, lost, timeout)

    def apply_all(self) -> None:
        """Apply the overrides to every breaker. This undoes a change by hand to a held breaker."""
        if self._active or self._held or self._pending_commands:
            managed = self._managed_breakers()
            with self._lock:
                commands, self._pending_commands = self._pending_commands, {}
                breakers = {*managed, *self._held}
            self.apply_to(breakers, commands)

    def apply_to(
        self, breakers: Iterable[BreakerBackend], commands: Mapping[str, Override] = {}
    ) -> None:
        """Apply the active overrides, and then `commands`, to these breakers."""
        now = self._now()
        # States change under the lock, so that two threads cannot apply them out of order.
        # Listeners run outside it, because they may wait for a thread that is building a breaker.
        with self._lock:
            self._active = {
                name: each
                for name, each in self._active.items()
                if each.ends is None or now < each.ends
            }
            results = [(each, *self._hold_or_release(each)) for each in breakers]
        for breaker, has_changed, override in results:
            command = commands.get(breaker.policy.name)
            if has_changed:
                breaker.deliver_transitions()
                what = "is released" if override is None else f"is held {override.state}"
                _log(breaker, what, override or command)
            if override is None and command is not None and command.state is State.CLOSED:
                breaker.transition_to(State.CLOSED)
                _log(breaker, "is closed", command)

    def _attach_store(self, store: object) -> bool:
        """Start to poll `store`. Returns false if it is already being polled."""
        shared = shared_state(store, "overrides")
        with self._lock:
            if store is self._store:
                return False
            self._store, self._shared, self._first_poll = store, shared, Event()
            self._monitor = monitor = monitor_of(shared)
            self._store_clock = shared.clock
            self._version, self._active, self._cache = next(self._versions), {}, DecisionCache()
            self._has_read = self._is_detached = False
        # This connects now. A registry builds a policy at its first call, which must not wait.
        monitor.add_poller(self._wake())
        return True

    def _wake(self) -> BackgroundLoop:
        """Make the background thread poll now, and return its loop. The first call creates it."""
        with self._lock:
            if self._loop is None:
                # The thread ends when this object is collected. Each breaker keeps this object
                # alive through its listener, even if the application has dropped the registry.
                poll = weakref.WeakMethod(self._poll)
                self._loop = BackgroundLoop(
                    "overrides", lambda: (method := poll()) and method(), restart_after_fork=True
                )
        self._loop.wake()
        return self._loop

    def _apply_own(self, override: Override | None) -> None:
        """Apply an override that this process has just made, without waiting for the next poll.

        `None` means that another process had already made it.
        """
        if override is None:
            self.fetch_from_store(storage.TIMEOUT)
        else:
            with self._lock:
                self._version = next(self._versions)
                if self._store is not None:
                    self._cache.add(override)
                self._seen_commands.discard(override)
                self._remember(override, override.since)
        self.apply_all()
        self._wake()
        if (monitor := self._monitor) is not None:
            monitor.resume()
            for other in {*map(self._first_controller_of, self._managed_breakers())} - {self}:
                with suppress(StoreUnavailable):
                    other.fetch_from_store(BACKGROUND_TIMEOUT)
                    other.apply_all()

    def _first_controller_of(self, breaker: BreakerBackend) -> "Overrides":
        """Return the controller that a shared breaker's first call waits for.

        If the breaker has none yet, this controller takes that role.
        """
        if not isinstance(breaker, SharedBreakerBackend):
            return self
        first = breaker.first_sync_hook = breaker.first_sync_hook or self
        return first if isinstance(first, Overrides) else self

    def _remember(self, override: Override, now: float) -> None:
        """Note an override as active, or a new command as pending. `now` is in epoch seconds."""
        until = override.until
        is_recent_command = until == override.since > now - _MAX_COMMAND_AGE
        if override.holds_at(now):
            ends = None if until is None else self._now() + nanos(until - now)
            self._active[override.name] = _ActiveOverride(override, ends)
        elif is_recent_command and override not in self._seen_commands:
            self._active.pop(override.name, None)
            self._seen_commands.add(override)
            self._pending_commands[override.name] = override

    def _poll(self) -> int | None:
        """Read, apply and report once. Returns the nanoseconds until the next poll, if any."""
        shared, monitor, first_poll = self._shared, self._monitor, self._first_poll
        if shared is None or monitor is None or monitor.is_suspended:
            self.apply_all()
            if shared is None:
                self._seen_commands.clear()
            return _POLL_INTERVAL if self._active else None
        try:
            try:
                for breaker in self._managed_breakers():
                    self._first_controller_of(breaker)
                self.fetch_from_store(BACKGROUND_TIMEOUT)
            finally:
                self.apply_all()
                first_poll.set()
            self._report(shared)
        except StoreUnavailable as error:
            self._outage.failed(error)
        else:
            self._outage.succeeded()
        return _POLL_INTERVAL

    def _report(self, shared: SharedState) -> None:
        """Write this process's breaker states, if they have changed or will soon expire."""
        process, now = self._describe(), SYSTEM_CLOCK.now()
        text = json.dumps([self._run_id, process.host, process.pid, process.breakers])
        if text != self._last_report or now >= self._report_at:
            found = reports.reports_of(self._managed_breakers(), with_secret_keys=False)
            if found or self._has_published:
                self._publish(shared, reports.COLLECTION, json.dumps(found))
            self._has_published = bool(found)
            self._publish(shared, PROCESSES, text)
            self._last_report, self._report_at = text, now + _REPORT_INTERVAL

    def _publish(self, shared: SharedState, collection: str, text: str) -> None:
        """Store this process's record. It expires if the next report is overdue."""

        def renew(_: SharedRecord | None, now: int) -> tuple[SharedRecord, None]:
            return SharedRecord(text, now + MEMBER_LEASE // MICROSECOND), None

        shared.update_record(collection, self._id, renew, BACKGROUND_TIMEOUT)

    def _hold_or_release(self, breaker: BreakerBackend) -> tuple[bool, Override | None]:
        """Return whether the breaker's state has changed, and the override that holds it."""
        active = self._active.get(breaker.policy.name)
        # A closed registry would never see a release, so it leaves the breaker to one that will.
        if active is None or (self._is_detached and self._first_controller_of(breaker) is not self):
            self._held.discard(breaker)
            return holds.release(breaker, self._holder), None
        self._held.add(breaker)
        return holds.hold(breaker, self._holder, active.override.state), active.override

    def _describe(self) -> Process:
        """Return this process, with the state of each of its breakers."""
        states = {each.policy.name: each.state for each in self._managed_breakers()}
        return Process(socket.gethostname(), os.getpid(), states)

    def _now(self) -> int:
        return (self._store_clock or self._local_clock()).now()

    def _wall(self) -> float:
        return self._local_clock().wall() / SECOND


def _log(breaker: BreakerBackend, what: str, cause: Override | None) -> None:
    if cause is None or not (cause.by or cause.reason):
        log.warning("%s %s", breaker.policy.title, what)
    else:
        log.warning("%s %s by %r: %r", breaker.policy.title, what, cause.by, cause.reason)
