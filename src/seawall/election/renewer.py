"""Renews a leader's lease in the background, and releases it after the term.

`LeadershipContext` starts one `LeaseRenewer` each time that this process is elected.

See `core/waits.py` for `Steps`.
"""

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.core.threads.start import start_thread
from seawall.core.waits import Park, Signal, Steps
from seawall.election.candidate import Candidate
from seawall.election.events import LeaderDeposed, LeaderResigned
from seawall.election.settings import POLL_INTERVAL, RENEW_FRACTION, TIMEOUT_FRACTION
from seawall.election.term import FORKED, RESIGNED, Term
from seawall.stores.leases import RELEASE_TIMEOUT, LeaseHandle

_NOT_HELD = "the store no longer holds its lease"


class LeaseRenewer:
    """Renews the lease of one term, on a thread and a connection that nothing else uses.

    The lease is released only after the leader's work has stopped, so a successor does not overlap
    with it. If the work does not stop, the lease expires.
    """

    def __init__(
        self, election: Candidate, handle: LeaseHandle, term: Term, requested_at: int
    ) -> None:
        self._election, self._handle, self._term = election, handle, term
        self._requested_at = requested_at
        self._work_stopped, self._released = Signal(), Signal()
        start_thread("seawall-leader", self._run)

    def release(self) -> Steps[None]:
        """Report that the leader's work has stopped, and wait briefly for the lease's release."""
        self._term.resign()
        if self._term.ended_because != FORKED:
            self._work_stopped.set()
            yield Park(SYSTEM_CLOCK, self._released, SYSTEM_CLOCK.now() + RELEASE_TIMEOUT)

    def _run(self) -> None:
        """The thread's body: renew during the term, and release once the work has stopped."""
        try:
            self._renew_while_active()
            self._emit_end()
            # Work that ignores the end of its term gets the rest of the lease, and no more.
            until = SYSTEM_CLOCK.now() + self._handle.lease
            if Park(SYSTEM_CLOCK, self._work_stopped, until).block():
                self._handle.release_and_close()
        finally:
            self._handle.close()
            self._released.set()

    def _renew_while_active(self) -> None:
        """Renew at each interval, and sooner after a failure, until the term ends."""
        term, lease, clock = self._term, self._handle.lease, self._election.clock
        interval, ended = int(lease * RENEW_FRACTION), Signal()
        term._on_end(ended.set)
        renew_at = self._requested_at + interval
        while left := term._remaining_ns():
            requested_at = clock.now()
            if requested_at < renew_at:
                Park(clock, ended, min(renew_at, requested_at + left)).block()
                continue
            try:
                renewed = self._handle.renew(term.fence, min(left, int(lease * TIMEOUT_FRACTION)))
            except StoreUnavailable:
                renew_at = clock.now() + min(interval // 4, POLL_INTERVAL)
                continue
            if renewed:
                term._extend(requested_at)
                renew_at = requested_at + interval
            elif term.active:
                term._end(_NOT_HELD)

    def _emit_end(self) -> None:
        election, fence, reason = self._election, self._term.fence, self._term.ended_because
        if reason == RESIGNED:
            log.info("%s: resigned term %d", election.title, fence)
            election.emit(LeaderResigned, self._handle.holder, fence)
        else:
            # A test that skips time moves only the store's clock, so every lease expires.
            is_skip = (
                reason == _NOT_HELD
                and election.store.clock.is_manual
                and not election.clock.is_manual
            )
            report = log.debug if is_skip else log.warning
            report("%s: lost term %d, because %s", election.title, fence, reason)
            election.emit(LeaderDeposed, self._handle.holder, fence, reason)
