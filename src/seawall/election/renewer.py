"""Renews a term's lease on a thread and a connection of its own, and frees it afterwards."""

from threading import Thread
from typing import TYPE_CHECKING

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.core.waits import Park, Signal, Steps
from seawall.election.events import LeaderDeposed, LeaderResigned
from seawall.election.settings import POLL, RENEW_AFTER, TIMEOUT_FRACTION
from seawall.election.term import FORKED, RESIGNED, Term
from seawall.stores.leases import WITHDRAW_TIMEOUT, LeaseHandle

if TYPE_CHECKING:
    from seawall.election.election import LeaderElection


class LeaseRenewer:
    """Keeps one term alive."""

    def __init__(
        self, election: "LeaderElection", bid: LeaseHandle, term: Term, asked_at: int
    ) -> None:
        self._election, self._bid, self._term = election, bid, term
        self._asked_at = asked_at
        self._vacated, self._released = Signal(), Signal()
        Thread(target=self._serve, name="seawall-leader", daemon=True).start()

    def vacate(self) -> Steps[None]:
        """The leader's work has stopped: let a successor in."""
        self._term.resign()
        if self._term.ended_because != FORKED:
            self._vacated.set()
            yield Park(SYSTEM_CLOCK, self._released, SYSTEM_CLOCK.now() + WITHDRAW_TIMEOUT)

    def _serve(self) -> None:
        try:
            self._renew_while_active()
            self._announce_end()
            # Work that ignores the end of its term gets the rest of the lease, and no more.
            until = SYSTEM_CLOCK.now() + self._bid.lease
            if Park(SYSTEM_CLOCK, self._vacated, until).block():
                self._bid.withdraw()
        finally:
            self._bid.close()
            self._released.set()

    def _renew_while_active(self) -> None:
        term, lease, clock = self._term, self._bid.lease, self._election.clock
        interval, ended = int(lease * RENEW_AFTER), Signal()
        term._watch(ended.set)
        renew_at = self._asked_at + interval
        while left := term._left():
            asked_at = clock.now()
            if asked_at < renew_at:
                Park(clock, ended, min(renew_at, asked_at + left)).block()
                continue
            try:
                renewed = self._bid.renew(term.fence, min(left, int(lease * TIMEOUT_FRACTION)))
            except StoreUnavailable:
                renew_at = clock.now() + min(interval // 4, POLL)
                continue
            if renewed:
                term._renewed(asked_at)
                renew_at = asked_at + interval
            elif term.active:
                term._end("the store no longer holds its lease")

    def _announce_end(self) -> None:
        election, fence, reason = self._election, self._term.fence, self._term.ended_because
        if reason == RESIGNED:
            log.info("%s: resigned term %d", election.title, fence)
            election.emit(LeaderResigned, self._bid.holder, fence)
        else:
            log.warning("%s: lost term %d, because %s", election.title, fence, reason)
            election.emit(LeaderDeposed, self._bid.holder, fence, reason)
