"""What a process does for all the policies on one store, on one thread.

It counts them in among their peers, watches the breakers' records, and finds out when a store that
was down is back, so that no call has to.
"""

import math
import os
import sys
from threading import Event, RLock
from typing import TYPE_CHECKING
from weakref import WeakSet, WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.forking import renew_after_fork
from seawall.core.sharing import MICROSECOND, SharedState
from seawall.policies.shared.courier import Courier

if TYPE_CHECKING:
    from seawall.policies.shared.link import Link

BEAT = 250 * MILLISECOND
# How long a member is counted after it last attended, which it does every second.
MEMBERSHIP = 5 * SECOND
# The least that background work waits for the store. Connecting and migrating take a while.
PATIENCE = 2 * SECOND
BREAKERS = "breakers"
_FIRST_RECOUNT = 10 * MILLISECOND

_pulses: "WeakValueDictionary[int, Pulse]" = WeakValueDictionary()


def pulse_of(state: SharedState) -> "Pulse":
    return _pulses.get(id(state)) or _pulses.setdefault(id(state), Pulse(state))


def new_id() -> str:
    return os.urandom(8).hex()


def in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


class Pulse:
    """`silence` is how long the store has kept someone waiting in vain: 0 while all is well.

    A policy takes the store for down once that reaches its own timeout. So a stack of policies
    waits once, and an impatient policy does not cut off a patient one.
    """

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self.silence: float = 0
        self.reason = ""
        self._links: WeakSet[Link] = WeakSet()
        self._courier = Courier("pulse", self._beat, standing=True)
        self._attend_at = self._settled_at = 0
        self._attend_every = SECOND
        self._after_fork()
        renew_after_fork(self)

    def add(self, link: "Link") -> None:
        with self._lock:
            self._links.add(link)
        self._courier.kick()
        # So that no call pays for connecting and migrating.
        if not in_event_loop() and not self._met.wait(PATIENCE / SECOND):
            self.timed_out(PATIENCE)
        link.take_stock()

    def joined(self) -> None:
        """Workers start together, so a first count is soon too low: count often, then less so."""
        self._attend_at, self._attend_every = 0, _FIRST_RECOUNT
        self._courier.kick()

    def failed(self, error: StoreUnavailable) -> None:
        self._note(math.inf, str(error))

    def timed_out(self, timeout: int) -> None:
        if timeout > self.silence:
            self._note(timeout, f"the store did not answer within {describe(timeout)}")

    def _note(self, silence: float, reason: str) -> None:
        self.silence, self.reason = silence, reason
        self._met.set()
        for link in self._living():
            link.take_stock()

    def _living(self) -> list["Link"]:
        with self._lock:
            return list(self._links)

    def _beat(self) -> int | None:
        links = self._living()
        if not links:
            return None
        timeout = max(PATIENCE, *(link.timeout for link in links))
        try:
            if self.silence or not self._met.is_set():
                self._probe(links, timeout)
            self._attend([link for link in links if link.standing is not None], timeout)
            self._watch([link for link in links if link.watcher is not None], timeout)
        except StoreUnavailable as error:
            self.failed(error)
            return BEAT
        return min(self._attend_every, BEAT)

    def _probe(self, links: list["Link"], timeout: int) -> None:
        """A write, because a store that is locked, full or read-only still answers reads."""
        started = SYSTEM_CLOCK.now()
        self._state.attend([("probes", self._id)], BEAT // MICROSECOND, timeout)
        now = SYSTEM_CLOCK.now()
        if self.silence:
            self._settled_at = now + MEMBERSHIP
            slow = any(now - started >= link.timeout for link in links)
            self._note(min(now - started, self.silence) if slow else 0, self.reason)
        self._met.set()

    def _attend(self, links: list["Link"], timeout: int) -> None:
        now = SYSTEM_CLOCK.now()
        if not links:
            self._attend_every = SECOND
        if not links or now < self._attend_at:
            return
        groups = [(link.group, link.member) for link in links]
        standings = self._state.attend(groups, MEMBERSHIP // MICROSECOND, timeout)
        self._attend_at = now + self._attend_every
        self._attend_every = min(2 * self._attend_every, SECOND)
        for link, standing in zip(links, standings, strict=True):
            # Just after an outage, those who are missing may only be slower to come back.
            if now >= self._settled_at or not link.standing or standing[0] >= link.standing[0]:
                link.standing = standing

    def _watch(self, links: list["Link"], timeout: int) -> None:
        if links:
            records = self._state.read(BREAKERS, [link.name for link in links], timeout).records
            for link in links:
                if link.watcher is not None:
                    link.watcher(records.get(link.name))

    def _after_fork(self) -> None:
        self._lock = RLock()
        self._met = Event()
        self._id = new_id()
