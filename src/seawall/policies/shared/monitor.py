"""What a process does for all the policies on one store, on one thread.

It counts them in among their peers, watches the breakers' records, and finds out when a store that
was down is back, so that no call has to.
"""

import atexit
import math
import os
import sys
from threading import Event, RLock
from typing import TYPE_CHECKING
from weakref import WeakMethod, WeakSet, WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.shared_state import MICROSECOND, SharedState
from seawall.core.threads.background_loop import BackgroundLoop

if TYPE_CHECKING:
    from seawall.policies.shared.client import StoreClient

BEAT = 250 * MILLISECOND
# How long a member is counted after it last attended, which it does every second.
MEMBERSHIP = 5 * SECOND
# The least that background work waits for the store. Connecting and migrating take a while.
BACKGROUND_TIMEOUT = 2 * SECOND
# The longest wait for a store that has answered once, and may be creating its tables from far away.
_MAX_SETUP_TIME = 10 * SECOND
BREAKERS = "breakers"
_FIRST_RECOUNT = 10 * MILLISECOND
# The longest that closing a store, or exiting, waits for what is still to be told.
_FAREWELL = SECOND

_pulses: "WeakValueDictionary[int, StoreMonitor]" = WeakValueDictionary()


def pulse_of(state: SharedState) -> "StoreMonitor":
    pulse = _pulses.get(id(state)) or _pulses.setdefault(id(state), StoreMonitor(state))
    state.on_close = WeakMethod(pulse.rest)
    return pulse


@atexit.register
def _tell_the_rest() -> None:
    """A cancelled or interrupted call returns its permit without waiting for the store."""
    until = SYSTEM_CLOCK.now() + _FAREWELL
    for pulse in list(_pulses.values()):
        for link in pulse._living():
            link.flush(until)


def new_id() -> str:
    return os.urandom(8).hex()


def in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


class StoreMonitor:
    """`silence` is how long the store has kept someone waiting in vain: 0 while all is well.

    A policy takes the store for down once that reaches its own timeout. So a stack of policies
    waits once, and an impatient policy does not cut off a patient one.

    It is `resting` from when the store is closed until a policy needs the store again.
    """

    _born: int
    _met_at: int

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self.silence: float = 0
        self.reason = ""
        self.resting = False
        self._links: WeakSet[StoreClient] = WeakSet()
        # Other work that polls this store, and rests when this does.
        self._followers: WeakSet[BackgroundLoop] = WeakSet()
        self._background = BackgroundLoop("pulse", self._beat, restart_after_fork=True)
        self._attend_at = self._settled_at = self._refresh_at = 0
        self._attend_every = SECOND
        self.after_fork()
        register_after_fork(self)

    def add(self, link: "StoreClient") -> None:
        with self._lock:
            self._links.add(link)
        self._meet()
        link.take_stock()

    def follow(self, background: BackgroundLoop) -> None:
        with self._lock:
            self._followers.add(background)
        self._meet()

    def unfollow(self, background: BackgroundLoop) -> None:
        with self._lock:
            self._followers.discard(background)

    def ready_since(self) -> int:
        """When the waits of calls began to count.

        Nobody can wait for the first meeting ahead of the calls on an event loop or in a forked
        child. So the calls do, for a while, provided that the store has shown itself to be alive.
        """
        if self._met.is_set():
            return self._met_at
        alive = self._state.answered_at and not self.silence
        return min(SYSTEM_CLOCK.now(), self._born + _MAX_SETUP_TIME) if alive else 0

    def resume(self) -> None:
        if self.resting:
            self._born, self.resting = SYSTEM_CLOCK.now(), False
        for background in self._couriers():
            background.wake()

    def rest(self) -> None:
        """Finish what is under way, and ask nothing more."""
        self.resting, until = True, SYSTEM_CLOCK.now() + _FAREWELL
        for link in self._living():
            link.is_current = False
            link.flush(until)
        for background in self._couriers():
            background.wake()
            background.flush(0 if self.silence else until)

    def joined(self) -> None:
        """Workers start together, so a first count is soon too low: count often, then less so."""
        self._attend_at, self._attend_every = 0, _FIRST_RECOUNT
        self._background.wake()

    def failed(self, error: StoreUnavailable) -> None:
        self._note(math.inf, str(error))

    def timed_out(self, timeout: int) -> None:
        if timeout > self.silence:
            self._note(timeout, f"the store did not answer within {describe(timeout)}")

    def _meet(self) -> None:
        """Wait for the first answer, so that no call pays for connecting and migrating."""
        self.resume()
        if in_event_loop() or self._met.wait(BACKGROUND_TIMEOUT / SECOND):
            return
        if not (
            self._state.answered_at
            and self._met.wait((_MAX_SETUP_TIME - BACKGROUND_TIMEOUT) / SECOND)
        ):
            self.timed_out(BACKGROUND_TIMEOUT)

    def _note(self, silence: float, reason: str) -> None:
        self.silence, self.reason = silence, reason
        self._met.set()
        for link in self._living():
            link.take_stock()

    def _living(self) -> list["StoreClient"]:
        with self._lock:
            return list(self._links)

    def _couriers(self) -> list[BackgroundLoop]:
        with self._lock:
            return [self._background, *self._followers]

    def _beat(self) -> int | None:
        links = self._living()
        must_probe = self.silence or not self._met.is_set()
        if self.resting or not (links or (must_probe and self._followers)):
            return None
        timeout = max([BACKGROUND_TIMEOUT, *(link.timeout for link in links)])
        try:
            if must_probe:
                self._probe(links, timeout)
            self._attend([link for link in links if link.standing is not None], timeout)
            self._watch([link for link in links if link.watcher is not None], timeout)
        except StoreUnavailable as error:
            self.failed(error)
            return BEAT
        return min(self._attend_every, BEAT)

    def _probe(self, links: list["StoreClient"], timeout: int) -> None:
        """A write, because a store that is locked, full or read-only still answers reads."""
        started = SYSTEM_CLOCK.now()
        self._state.heartbeat([("probes", self._id)], BEAT // MICROSECOND, timeout)
        now = SYSTEM_CLOCK.now()
        if self.silence:
            self._settled_at = now + MEMBERSHIP
            slow = any(now - started >= link.timeout for link in links)
            self._note(min(now - started, self.silence) if slow else 0, self.reason)
        elif not self._met.is_set():
            self._met_at = min(now, self._born + _MAX_SETUP_TIME)
        self._met.set()

    def _attend(self, links: list["StoreClient"], timeout: int) -> None:
        now = SYSTEM_CLOCK.now()
        if not links:
            self._attend_every = SECOND
        if not links or now < self._attend_at:
            return
        groups = [(link.group, link.member) for link in links]
        standings = self._state.heartbeat(groups, MEMBERSHIP // MICROSECOND, timeout)
        self._attend_at = now + self._attend_every
        self._attend_every = min(2 * self._attend_every, SECOND)
        if any(link.share is None for link in links):
            self._attend_at = min(self._attend_at, now + BEAT)
        for link, standing in zip(links, standings, strict=True):
            # Just after an outage, those who are missing may only be slower to come back.
            link.counted(standing, may_shrink=now >= self._settled_at)
        if now >= self._refresh_at:
            self._refresh_at = now + SECOND - BEAT // 2
            for link, standing in zip(links, standings, strict=True):
                if link.refresher is not None and standing.members > 1:
                    link.refresher(timeout)

    def _watch(self, links: list["StoreClient"], timeout: int) -> None:
        if links:
            now, records = self._state.read(BREAKERS, [link.name for link in links], timeout)
            for link in links:
                if link.watcher is not None:
                    link.watcher(records.get(link.name), now)

    def after_fork(self) -> None:
        self._lock = RLock()
        self._met, self._born, self._met_at = Event(), SYSTEM_CLOCK.now(), 0
        # A server that closes its connections before it forks still wants its workers to obey.
        self.resting = self.resting and not self._followers
        self._id = new_id()
