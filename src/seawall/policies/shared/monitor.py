"""The store monitor: one background thread for all of a process's policies on one store.

It sends their heartbeats and reads the breakers' records. During an outage it probes the store, so
that no call has to wait to find out that the store is back.

A *member* is one shared policy in this process. Its *heartbeat* tells the store that it is alive,
and the answer says how many processes share the policy. A *poller* is another background loop that
uses the same store, such as the one that reads operators' overrides. A *tick* is one run of the
monitor. Times are in nanoseconds.
"""

import atexit
import math
from threading import Event, RLock
from weakref import WeakMethod, WeakSet, WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.shared_state import MICROSECOND, SharedState
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.waits import in_event_loop
from seawall.policies.shared.member import MEMBER_LEASE, Member, new_id

#: How often the monitor runs.
TICK = 250 * MILLISECOND
#: The shortest timeout for background work, because connecting and migrating take a while.
BACKGROUND_TIMEOUT = 2 * SECOND
#: The store's collection of breaker states.
BREAKERS = "breakers"
# The longest wait for a store that has answered once. It may be creating tables over a slow link.
_MAX_SETUP_TIME = 10 * SECOND
_FIRST_HEARTBEAT_INTERVAL = 10 * MILLISECOND
# How long closing a store, or exiting, waits for unsent requests.
_FLUSH_TIMEOUT = SECOND

_monitors: "WeakValueDictionary[int, StoreMonitor]" = WeakValueDictionary()


def monitor_of(state: SharedState) -> "StoreMonitor":
    """Return this process's monitor of a store. The first call creates it."""
    monitor = _monitors.get(id(state)) or _monitors.setdefault(id(state), StoreMonitor(state))
    state.on_close = WeakMethod(monitor.suspend)
    return monitor


@atexit.register
def _flush_at_exit() -> None:
    """Send what is queued. A cancelled call, for example, releases its permit without waiting."""
    until = SYSTEM_CLOCK.now() + _FLUSH_TIMEOUT
    for monitor in list(_monitors.values()):
        for member in monitor._live_members():
            member.flush(until)


class StoreMonitor:
    """Tracks whether one store is available, for all the policies that use it.

    `unresponsive_for` is the longest timeout that the store has missed: 0 while it answers, and
    infinite after an error. A policy treats the store as down when that reaches its own timeout.
    So a pipeline of shared policies waits only once, and a policy with a short timeout does not
    start an outage for one with a long timeout.

    The monitor `is_suspended` from when the store is closed until a policy needs it again. It
    also starts that way if the store's URL may not be known yet.
    """

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self.unresponsive_for: float = 0
        #: Why the store counts as down.
        self.reason = ""
        self.is_suspended = self._was_deferred = False
        self._members: WeakSet[Member] = WeakSet()
        self._pollers: WeakSet[BackgroundLoop] = WeakSet()
        self._loop = BackgroundLoop("store-monitor", self._tick, restart_after_fork=True)
        self._heartbeat_at = self._stable_at = self._refresh_at = 0
        self._heartbeat_interval = SECOND
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        self._lock, self._first_contact = RLock(), Event()
        self._started_at, self._first_contact_at = SYSTEM_CLOCK.now(), 0
        # A server may close its connections before it forks. Its children must still see overrides.
        self.is_suspended = self.is_suspended and not self._pollers
        self._id = new_id()

    def add(self, member: Member) -> None:
        """Start to serve a policy. Outside an event loop, this waits for the store's answer."""
        with self._lock:
            self._members.add(member)
        self._await_first_contact()
        member.sync_outage_state()

    def add_poller(self, loop: BackgroundLoop) -> None:
        """Suspend and resume another loop that polls this store, together with the monitor."""
        with self._lock:
            self._pollers.add(loop)
        self._await_first_contact()

    def remove_poller(self, loop: BackgroundLoop) -> None:
        """Undo `add_poller`."""
        with self._lock:
            self._pollers.discard(loop)

    def ready_since(self) -> int:
        """Return the time from which a call's wait counts toward its timeout.

        A policy normally connects when it is built. On an event loop or in a forked child it cannot
        wait for that, so its first calls do. They get extra time if the store has answered once.
        So do those that open a lazy store, which also has to import its driver.
        """
        if self._first_contact.is_set():
            return self._first_contact_at
        is_alive = (self._state.answered_at or self._was_deferred) and not self.unresponsive_for
        return min(SYSTEM_CLOCK.now(), self._started_at + _MAX_SETUP_TIME) if is_alive else 0

    def resume(self) -> None:
        """Wake the background loops, also after `suspend`."""
        if self.is_suspended:
            self._started_at, self.is_suspended = SYSTEM_CLOCK.now(), False
        for loop in self._loops():
            loop.wake()

    def suspend(self) -> None:
        """Finish the requests that are in flight, and then stop using the store."""
        self.is_suspended, until = True, SYSTEM_CLOCK.now() + _FLUSH_TIMEOUT
        for member in self._live_members():
            member.is_synced = False
            member.flush(until)
        for loop in self._loops():
            loop.wake()
            loop.flush(0 if self.unresponsive_for else until)

    def recount_soon(self) -> None:
        """Send heartbeats often for a while. Processes start together, so a first count is low."""
        self._heartbeat_at, self._heartbeat_interval = 0, _FIRST_HEARTBEAT_INTERVAL
        self._loop.wake()

    def report_failure(self, error: StoreUnavailable) -> None:
        """Start an outage for every policy."""
        self._set_unresponsive(math.inf, str(error))

    def report_timeout(self, timeout: int) -> None:
        """Start an outage for the policies whose own timeout is at most `timeout`."""
        if timeout > self.unresponsive_for:
            self._set_unresponsive(timeout, f"the store did not answer within {describe(timeout)}")

    def _await_first_contact(self) -> None:
        """Wait for the store's first answer, so that no call pays for connecting and migrating."""
        if self._state.is_deferred:
            self.is_suspended = self._was_deferred = True
            return
        self.resume()
        if in_event_loop() or self._first_contact.wait(BACKGROUND_TIMEOUT / SECOND):
            return
        extra_seconds = (_MAX_SETUP_TIME - BACKGROUND_TIMEOUT) / SECOND
        if not (self._state.answered_at and self._first_contact.wait(extra_seconds)):
            self.report_timeout(BACKGROUND_TIMEOUT)

    def _set_unresponsive(self, duration: float, reason: str) -> None:
        self.unresponsive_for, self.reason = duration, reason
        self._first_contact.set()
        for member in self._live_members():
            member.sync_outage_state()

    def _live_members(self) -> list[Member]:
        with self._lock:
            return list(self._members)

    def _loops(self) -> list[BackgroundLoop]:
        with self._lock:
            return [self._loop, *self._pollers]

    def _tick(self) -> int | None:
        """Run once. Returns the delay until the next run, or `None` to wait for a wake."""
        members = self._live_members()
        must_probe = self.unresponsive_for or not self._first_contact.is_set()
        if self.is_suspended or not (members or (must_probe and self._pollers)):
            return None
        timeout = max([BACKGROUND_TIMEOUT, *(each.timeout for each in members)])
        try:
            if must_probe:
                self._probe(members, timeout)
            self._heartbeat([each for each in members if each.membership is not None], timeout)
            self._read_records([each for each in members if each.on_record is not None], timeout)
        except StoreUnavailable as error:
            self.report_failure(error)
            return TICK
        return min(self._heartbeat_interval, TICK)

    def _probe(self, members: list[Member], timeout: int) -> None:
        """Test the store with a write. A locked, full or read-only store still answers reads."""
        started = SYSTEM_CLOCK.now()
        self._state.heartbeat([("probes", self._id)], TICK // MICROSECOND, timeout)
        now = SYSTEM_CLOCK.now()
        if self.unresponsive_for:
            self._stable_at = now + MEMBER_LEASE
            is_slow = any(now - started >= each.timeout for each in members)
            delay = min(now - started, self.unresponsive_for) if is_slow else 0
            self._set_unresponsive(delay, self.reason)
        elif not self._first_contact.is_set():
            self._first_contact_at = min(now, self._started_at + _MAX_SETUP_TIME)
        self._first_contact.set()

    def _heartbeat(self, members: list[Member], timeout: int) -> None:
        """Renew the members and count their peers, if that is due."""
        now = SYSTEM_CLOCK.now()
        if not members:
            self._heartbeat_interval = SECOND
        if not members or now < self._heartbeat_at:
            return
        groups = [(each.group, each.member_id) for each in members]
        memberships = self._state.heartbeat(groups, MEMBER_LEASE // MICROSECOND, timeout)
        self._heartbeat_at = now + self._heartbeat_interval
        self._heartbeat_interval = min(2 * self._heartbeat_interval, SECOND)
        if any(each.confirmed_membership is None for each in members):
            self._heartbeat_at = min(self._heartbeat_at, now + TICK)
        for member, membership in zip(members, memberships, strict=True):
            # Just after an outage, a missing peer may only be slower to come back.
            member.update_membership(membership, may_shrink=now >= self._stable_at)
        if now >= self._refresh_at:
            self._refresh_at = now + SECOND - TICK // 2
            for member, membership in zip(members, memberships, strict=True):
                if member.on_refresh is not None and membership.members > 1:
                    member.on_refresh(timeout)

    def _read_records(self, members: list[Member], timeout: int) -> None:
        if members:
            now, records = self._state.read(BREAKERS, [each.name for each in members], timeout)
            for member in members:
                if member.on_record is not None:
                    member.on_record(records.get(member.name), now)
