"""The context manager that `LeaderElection.lead()` returns.

On entry it polls the store until it gets the lease, and starts a `LeaseRenewer`. On exit it
resigns, and releases the lease. An outage of the store does not end the wait.

A `LeaseHandle` runs the SQL for one attempt to lead (`stores/leases.py`).

See `core/waits.py` for `Steps`.
"""

from functools import partial

from seawall.core import classify
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.event_loops import require_asyncio
from seawall.core.log import log
from seawall.core.outage import OutageTracker
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.canceller import Canceller
from seawall.election.candidate import Candidate
from seawall.election.errors import LeadershipLost, NotElected
from seawall.election.events import LeaderElected
from seawall.election.renewer import LeaseRenewer
from seawall.election.settings import POLL_INTERVAL, TIMEOUT_FRACTION
from seawall.election.term import Term
from seawall.stores.base import TIMEOUT
from seawall.stores.leases import LeaseHandle


class LeadershipContext:
    """One use of `LeaderElection.lead`, in a `with` or an `async with` block.

    A `Campaign` (`campaign.py`) leads again and again, and calls `begin` and `end` itself. Its
    contexts are `cancellable`: their store calls run on another thread, so that `cancel` does not
    wait for a store that does not answer.
    """

    _renewer: LeaseRenewer
    _term: Term

    def __init__(
        self, election: Candidate, timeout: int | None, *, cancellable: bool = False
    ) -> None:
        self._election = election
        self._timeout = timeout
        self._cancellable = cancellable
        self._used = self._may_hold_lease = False
        self._cancelled = Signal()
        self._canceller: Canceller | None = None

    def __enter__(self) -> Term:
        return block(self.begin())

    def __exit__(self, *_: object) -> None:
        block(self.end())

    async def __aenter__(self) -> Term:
        require_asyncio("leader election")
        term = await wait(self.begin())
        self._canceller = Canceller(term)
        return term

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        lost = self._canceller is not None and self._canceller.disarm(error)
        await wait(self.end())
        if lost:
            raise LeadershipLost(
                f"{self._election.title}: term {self._term.fence} ended, "
                f"because {self._term.ended_because}"
            ) from error

    def cancel(self) -> None:
        """Make `begin` raise `NotElected`, or resign its term. Any thread may call this."""
        self._cancelled.set()
        if hasattr(self, "_term"):
            self._term.resign()

    def begin(self) -> Steps[Term]:
        """Wait until this process is elected, and start renewing the lease."""
        if self._used:
            raise RuntimeError("a lead() object serves one block; call lead() for each use")
        self._used = True
        election = self._election
        lease = nanos(election.settings.lease)
        handle = LeaseHandle.open(election.store, election.name, election.holder, lease)
        try:
            self._term, requested_at = yield from self._acquire(handle)
        except BaseException:
            # A failed or interrupted call may have acquired the lease. Releasing it can be slow.
            election.store.thread_pool.submit(
                handle.release_and_close if self._may_hold_lease else handle.close
            )
            raise
        if self._cancelled.is_set:
            self._term.resign()
        log.info("%s: %r leads, in term %d", election.title, handle.holder, self._term.fence)
        election.emit(LeaderElected, handle.holder, self._term.fence)
        self._renewer = LeaseRenewer(election, handle, self._term, requested_at)
        return self._term

    def end(self) -> Steps[None]:
        """Resign, and release the lease."""
        return self._renewer.release()

    def _acquire(self, handle: LeaseHandle) -> Steps[tuple[Term, int]]:
        """Try until elected, cancelled or timed out. Returns the term and when it was requested."""
        election, clock = self._election, self._election.clock
        give_up_at = None if self._timeout is None else clock.now() + self._timeout
        title = election.title
        outage = OutageTracker(f"{title} keeps trying", f"{title} can use its store again")
        while not self._cancelled.is_set:
            pause = int(POLL_INTERVAL * (1 + clock.random()) / 2)
            try:
                outcome = yield handle.store.call(
                    partial(self._try_acquire, handle),
                    # If the call ends after we stopped waiting, it may have taken the lease.
                    abandoned=lambda _: handle.release_and_close(),
                    unless=self._cancelled if self._cancellable else None,
                )
            except StoreUnavailable as error:
                if not classify.is_transient(error):
                    raise
                if not self._cancelled.is_set:
                    outage.failed(error)
            else:
                outage.succeeded()
                if isinstance(outcome, tuple):
                    return outcome
                pause = min(pause, outcome or pause)
            if give_up_at is not None:
                if clock.now() >= give_up_at:
                    break
                pause = min(pause, give_up_at - clock.now())
            yield Park(clock, self._cancelled, clock.now() + pause)
        if outage.error is not None and not self._cancelled.is_set:
            raise outage.error
        raise NotElected(f"{title}: not elected within {describe(self._timeout or 0)}")

    def _try_acquire(self, handle: LeaseHandle) -> tuple[Term, int] | int:
        """Return a term and when it was requested, or else the time left of another's lease.

        0 means that there is no term, and that the time left is not known.
        """
        election = self._election
        timeout = min(max(int(handle.lease * TIMEOUT_FRACTION), SECOND), TIMEOUT)
        if time_left := handle.held_by_other_for(timeout):
            return time_left
        if self._cancelled.is_set:
            return 0
        self._may_hold_lease, requested_at = True, election.clock.now()
        if fence := handle.acquire(timeout):
            term = Term(election, fence, requested_at)
            # If the process was paused during the call, the term may be over already.
            if term.active:
                return term, requested_at
        return 0
