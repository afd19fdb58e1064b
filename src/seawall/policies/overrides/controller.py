"""Keeps a process's breakers in line with the overrides, and tells the store how they stand."""

import itertools
import json
import os
import socket
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from threading import Event, RLock
from typing import NamedTuple

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, DurationLike, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.shared_state import MICROSECOND, SharedRecord, SharedState, shared_state
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.breaker.state import State
from seawall.policies.overrides import storage
from seawall.policies.overrides.cache import DecisionCache
from seawall.policies.overrides.storage import (
    OVERRIDES,
    PROCESSES,
    FleetStatus,
    Override,
    OverrideRequest,
    Process,
)
from seawall.policies.shared.monitor import (
    BACKGROUND_TIMEOUT,
    MEMBERSHIP,
    StoreMonitor,
    in_event_loop,
    new_id,
    pulse_of,
)

_POLL = 400 * MILLISECOND
# An order to close that is older than this many seconds is no longer carried out.
_NOTICE = 10
_REPORT_EVERY = MEMBERSHIP // 3
# With the pid, it tells which reports are one process's. Containers can share a host name and pids.
_RUN = new_id()


class _ActiveOverride(NamedTuple):
    """An override, and when it ends by this process's clock, which needs no store to tell."""

    override: Override
    ends: int | None


class Overrides(ABC):
    """Holds breakers in a state, in the whole fleet once it follows a store.

    Without a store it reaches this process only. With one, its methods block on the store.
    """

    def __init__(
        self,
    ) -> None:
        self._store: object = None
        self._shared: SharedState | None = None
        self._pulse: StoreMonitor | None = None
        # The store's, once there has been one.
        self._clock: Clock | None = None
        self._in_force: dict[str, _ActiveOverride] = {}
        self._memory = DecisionCache()
        # The orders that act once and that have been seen, and those still to be carried out.
        self._noticed: set[Override] = set()
        self._notices: dict[str, Override] = {}
        self._held: weakref.WeakSet[CircuitBreaker] = weakref.WeakSet()
        # Readings and amendments are numbered as they begin, and an older one replaces no newer.
        self._numbers, self._as_of = itertools.count(1), 0
        self._run, self._reported, self._report_at = _RUN, "", 0
        self._background: BackgroundLoop | None = None
        self._is_failing = self._has_left = False
        self.after_fork()
        register_after_fork(self)

    @property
    def reaches_fleet(self) -> bool:
        """Whether other processes obey too."""
        return self._store is not None

    def follow(self, store: object) -> None:
        """Obey the overrides in `store` from now on. A registry does this for its own store.

        Outside an event loop it waits briefly to learn them, so that they hold from the first call.
        """
        give_up_at = SYSTEM_CLOCK.now() + BACKGROUND_TIMEOUT
        if self._join(store) and not in_event_loop():
            self._first_poll.wait((give_up_at - SYSTEM_CLOCK.now()) / SECOND)

    def force(
        self,
        name: str,
        state: State | str = State.FORCED_OPEN,
        *,
        duration: DurationLike | None = None,
        by: str = "",
        reason: str = "",
    ) -> Override:
        """See `set_override`. This process has obeyed by the time it returns."""
        if self._store is None:
            override = OverrideRequest.checked(name, state, duration, by, reason).given_at(
                self._wall()
            )
        else:
            override = storage.set_override(
                self._store, name, state, duration=duration, by=by, reason=reason
            )
        self._amend(override)
        return override

    def release(self, name: str, *, by: str = "", reason: str = "") -> Override | None:
        """See `release_override`. This process has obeyed by the time it returns."""
        order = OverrideRequest.to_release(name, by, reason)
        if self._store is None:
            released = self.status().overrides.get(name)
        else:
            released = storage.release_override(self._store, name, by=by, reason=reason)
        self._amend(order.given_at(self._wall()))
        return released

    def status(self) -> FleetStatus:
        """See `fleet_status`. Without a store, it lists this process alone."""
        if self._store is not None:
            return storage.fleet_status(self._store)
        self.apply_all()
        held = {name: each.override for name, each in sorted(self._in_force.items())}
        return FleetStatus(self._wall(), held, (self._describe(),))

    @abstractmethod
    def managed_breakers(self) -> list[CircuitBreaker]:
        """Those that it keeps in line. Each must call `on_breaker_changed` when it moves."""

    @abstractmethod
    def local_clock(self) -> Clock:
        """The clock to go by without a store."""

    def _join(self, store: object) -> bool:
        """Start polling `store`. False if it does already."""
        shared = shared_state(store, "overrides")
        with self._lock:
            if store is self._store:
                return False
            self._store, self._shared, self._first_poll = store, shared, Event()
            self._pulse = pulse = pulse_of(shared)
            self._clock = shared.clock
            self._as_of, self._in_force, self._memory = next(self._numbers), {}, DecisionCache()
            self._has_read = self._has_left = False
        # A registry builds a policy at its first call, which must not be the one to wait.
        pulse.follow(self._wake())
        return True

    def detach_store(self) -> None:
        """Stop asking the store. What is in force lasts until it expires."""
        if self._pulse is not None and self._background is not None:
            self._pulse.unfollow(self._background)
        self._has_left = self._has_left or self.reaches_fleet
        self._store = self._shared = self._pulse = None
        self.apply_all()

    def _wake(self) -> BackgroundLoop:
        with self._lock:
            if self._background is None:
                # The thread ends when this object is collected, and through the listener every
                # breaker keeps it alive, even if the application has let go of the registry.
                poll = weakref.WeakMethod(self._poll)
                self._background = BackgroundLoop(
                    "overrides", lambda: _call(poll()), restart_after_fork=True
                )
        self._background.wake()
        return self._background

    def on_breaker_changed(self, event: object) -> None:
        if self._background is not None:
            self._background.wake()

    def _amend(self, override: Override) -> None:
        with self._lock:
            self._as_of = next(self._numbers)
            if self._store is not None:
                self._memory.add(override)
            self._noticed.discard(override)
            self._note(override, override.since)
        self.apply_all()
        self._wake()
        if (pulse := self._pulse) is not None:
            pulse.resume()
            for other in {each.register_overrides(self) for each in self.managed_breakers()} - {
                self
            }:
                with suppress(StoreUnavailable):
                    other.fetch_from_store(BACKGROUND_TIMEOUT)
                    other.apply_all()

    def _note(self, override: Override, now: float) -> None:
        until = override.until
        if override.holds_at(now):
            ends = None if until is None else self._now() + nanos(until - now)
            self._in_force[override.name] = _ActiveOverride(override, ends)
        elif until == override.since > now - _NOTICE and override not in self._noticed:
            self._in_force.pop(override.name, None)
            self._noticed.add(override)
            self._notices[override.name] = override

    def _poll(self) -> int | None:
        shared, pulse, first_poll = self._shared, self._pulse, self._first_poll
        if shared is None or pulse is None or pulse.resting:
            self.apply_all()
            if shared is None:
                self._noticed.clear()
            return _POLL if self._in_force else None
        try:
            try:
                for breaker in self.managed_breakers():
                    breaker.register_overrides(self)
                self.fetch_from_store(BACKGROUND_TIMEOUT)
            finally:
                self.apply_all()
                first_poll.set()
            self._report(shared)
        except StoreUnavailable as error:
            if not self._is_failing:
                log.warning("overrides stay as they were last seen, because %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        return _POLL

    def fetch_from_store(self, timeout: int) -> None:
        with self._lock:
            shared, number = self._shared, next(self._numbers)
        if shared is None:
            return
        asked_at = shared.clock.now()
        seen = shared.read(OVERRIDES, None, timeout)
        answered_at = shared.clock.now()
        with self._lock:
            if number < self._as_of:
                return
            lost = self._memory.merge(seen, asked_at, answered_at)
            found = self._memory.overrides()
            # What was ordered once before this process started was not meant for it.
            self._noticed = self._noticed & found if self._has_read else {*found}
            self._as_of, self._has_read = number, True
            self._in_force = {}
            for override in found:
                self._note(override, seen.now * MICROSECOND / SECOND)
        if lost:
            # The store has restarted empty or from a backup, or a process restored an older record.
            shared.compare_and_swap(OVERRIDES, seen, lost, timeout)

    def _report(self, shared: SharedState) -> None:
        process, now = self._describe(), SYSTEM_CLOCK.now()
        text = json.dumps([self._run, process.host, process.pid, process.breakers])
        if text != self._reported or now >= self._report_at:

            def renewed(_: SharedRecord | None, now: int) -> tuple[SharedRecord, None]:
                return SharedRecord(text, now + MEMBERSHIP // MICROSECOND), None

            shared.update_record(PROCESSES, self._id, renewed, BACKGROUND_TIMEOUT)
            self._reported, self._report_at = text, now + _REPORT_EVERY

    def apply_all(self) -> None:
        """Bring every breaker in line. It also undoes a change by hand to one that is held."""
        if self._in_force or self._held or self._notices:
            breakers = self.managed_breakers()
            with self._lock:
                notices, self._notices = self._notices, {}
                everyone = {*breakers, *self._held}
            self.apply_to(everyone, notices)

    def apply_to(self, breakers: Iterable[CircuitBreaker], notices: Mapping[str, Override]) -> None:
        now = self._now()
        # States change under the lock, so that two threads cannot apply out of order. Listeners
        # run outside it, since they may wait for a thread that is building a breaker.
        with self._lock:
            self._in_force = {
                name: each
                for name, each in self._in_force.items()
                if each.ends is None or now < each.ends
            }
            moved = [(each, self._align(each)) for each in breakers]
        for breaker, (has_moved, override) in moved:
            notice = notices.get(breaker.name)
            if has_moved:
                breaker.deliver_transitions()
                what = "is released" if override is None else f"is held {override.state}"
                _log(breaker, what, override or notice)
            if override is None and notice is not None and notice.state is State.CLOSED:
                breaker.transition_to(State.CLOSED)
                _log(breaker, "is closed", notice)

    def _align(self, breaker: CircuitBreaker) -> tuple[bool, Override | None]:
        """Gives whether the breaker has moved, and the override that holds it."""
        in_force = self._in_force.get(breaker.name)
        # A closed registry would never hear of a release, so it leaves a breaker to one who will.
        if in_force is None or (self._has_left and breaker.register_overrides(self) is not self):
            self._held.discard(breaker)
            return breaker.clear_override(self), None
        self._held.add(breaker)
        return breaker.apply_override(self, in_force.override.state), in_force.override

    def _describe(self) -> Process:
        states = {breaker.name: breaker.state for breaker in self.managed_breakers()}
        return Process(socket.gethostname(), os.getpid(), states)

    def _now(self) -> int:
        return (self._clock or self.local_clock()).now()

    def _wall(self) -> float:
        return self.local_clock().wall() / SECOND

    def after_fork(self) -> None:
        self._lock = RLock()
        self._first_poll = Event()
        self._id, self._reported = new_id(), ""
        self._has_read = False


def _call(poll: Callable[[], int | None] | None) -> int | None:
    return None if poll is None else poll()


def _log(breaker: CircuitBreaker, what: str, order: Override | None) -> None:
    if order is None:
        log.warning("%s %s", breaker.title, what)
    else:
        log.warning("%s %s by %r: %r", breaker.title, what, order.by, order.reason)
