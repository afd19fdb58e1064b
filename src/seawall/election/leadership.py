"""The block that `lead()` gives: wait to be elected, lead, resign."""

from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING

from seawall.core import classify
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.canceller import Canceller
from seawall.election.errors import LeadershipLost, NotElected
from seawall.election.events import LeaderElected
from seawall.election.renewer import LeaseRenewer
from seawall.election.settings import POLL, TIMEOUT_FRACTION
from seawall.election.term import Term
from seawall.stores.base import TIMEOUT
from seawall.stores.leases import LeaseHandle

if TYPE_CHECKING:
    from seawall.election.election import LeaderElection


class LeadershipContext:
    """One use of `LeaderElection.lead`, in a `with` or an `async with` block."""

    _keeper: LeaseRenewer
    _term: Term

    def __init__(
        self, election: "LeaderElection", timeout: int | None, *, may_be_called_off: bool = False
    ) -> None:
        self._election = election
        self._timeout = timeout
        self._may_be_called_off = may_be_called_off
        self._used = self._asked = False
        self._called_off = Signal()
        self._canceller: Canceller | None = None

    def __enter__(self) -> Term:
        return block(self.begin())

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block(self.end())

    async def __aenter__(self) -> Term:
        term = await wait(self.begin())
        self._canceller = Canceller(term)
        return term

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lost = self._canceller is not None and self._canceller.disarm(error)
        await wait(self.end())
        if lost:
            raise LeadershipLost(
                f"{self._election.title}: term {self._term.fence} ended, "
                f"because {self._term.ended_because}"
            ) from error

    def call_off(self) -> None:
        """From any thread: make `begin` raise `NotElected`, or resign the term that it gave."""
        self._called_off.set()
        if hasattr(self, "_term"):
            self._term.resign()

    def begin(self) -> Steps[Term]:
        if self._used:
            raise RuntimeError("a lead() object serves one block; call lead() for each use")
        self._used = True
        election = self._election
        lease = nanos(election.settings.lease)
        bid = LeaseHandle.open(election.store, election.name, election.holder, lease)
        try:
            self._term, asked_at = yield from self._stand(bid)
        except BaseException:
            # A call that failed or was interrupted may have won. Finding out may take a while.
            election.store.submit(bid.withdraw if self._asked else bid.close)
            raise
        if self._called_off.is_set:
            self._term.resign()
        log.info("%s: %r leads, in term %d", election.title, bid.holder, self._term.fence)
        election.emit(LeaderElected, bid.holder, self._term.fence)
        self._keeper = LeaseRenewer(election, bid, self._term, asked_at)
        return self._term

    def end(self) -> Steps[None]:
        return self._keeper.vacate()

    def _stand(self, bid: LeaseHandle) -> Steps[tuple[Term, int]]:
        election, clock = self._election, self._election.clock
        give_up_at = None if self._timeout is None else clock.now() + self._timeout
        outage: StoreUnavailable | None = None
        while not self._called_off.is_set:
            pause = int(POLL * (1 + clock.random()) / 2)
            try:
                outcome = yield bid.store.call(
                    partial(self._try, bid),
                    abandoned=lambda _: bid.withdraw(),
                    unless=self._called_off if self._may_be_called_off else None,
                )
            except StoreUnavailable as error:
                if not classify.is_transient(error):
                    raise
                if outage is None and not self._called_off.is_set:
                    log.warning("%s keeps trying: %s", election.title, error)
                outage = error
            else:
                if isinstance(outcome, tuple):
                    return outcome
                outage, pause = None, min(pause, outcome or pause)
            if give_up_at is not None:
                if clock.now() >= give_up_at:
                    break
                pause = min(pause, give_up_at - clock.now())
            yield Park(clock, self._called_off, clock.now() + pause)
        if outage is not None and not self._called_off.is_set:
            raise outage
        raise NotElected(f"{election.title}: not elected within {describe(self._timeout or 0)}")

    def _try(self, bid: LeaseHandle) -> tuple[Term, int] | int:
        """A term and when it was asked for, or else how long another's lease still runs."""
        election = self._election
        timeout = min(max(int(bid.lease * TIMEOUT_FRACTION), SECOND), TIMEOUT)
        if taken_for := bid.taken_for(timeout):
            return taken_for
        if self._called_off.is_set:
            return 0
        self._asked, asked_at = True, election.clock.now()
        if fence := bid.acquire(timeout):
            term = Term(
                election.name, fence, election.store, election.settings, election.clock, asked_at
            )
            # After a pause, the news of a win may be too old to act on.
            if term.active:
                return term, asked_at
        return 0
