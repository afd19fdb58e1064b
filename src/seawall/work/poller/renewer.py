"""`ClaimRenewer`: renews the leases of the jobs that a worker is running.

Each poller, the loop that claims a worker's jobs from a store, starts one. A renewal also tells the
worker which jobs it has lost, and which were cancelled. Times are in nanoseconds.
"""

from collections.abc import Callable
from threading import Event

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import Throttle, log
from seawall.stores.sql import SqlStore
from seawall.work.poller.sources import PolledSources
from seawall.work.storage import claims
from seawall.work.storage.operations import WORKER_TIMEOUT

# At most this, because a renewal is also how a running job learns that it is cancelled.
_MAX_INTERVAL = 2 * SECOND
_RETRY_INTERVAL = 250 * MILLISECOND

_THROTTLE = Throttle(per_minute=1)


class ClaimRenewer:
    """Renews all of a poller's claims in one round trip, on its own thread and connection.

    `is_working` is false until it has that connection, and after a renewal has failed. The poller
    claims nothing meanwhile: a job whose lease cannot be renewed would run twice.
    `is_outage()` is true while the poller itself reports that the store is down.
    """

    def __init__(self, sources: PolledSources, is_outage: Callable[[], bool]) -> None:
        self.is_working = False
        self._sources, self._is_outage = sources, is_outage
        self._stopped = Event()
        lease = min(source.subscription.lease for source in sources.all)
        self._interval = min(_MAX_INTERVAL, lease // 4)
        self._timeout = min(max(lease // 3, SECOND), WORKER_TIMEOUT)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopped.set()

    def run(self) -> None:
        """Renew leases until `stop` is called and the current call to the store has ended."""
        pause = failures = 0
        with self._sources.store.dedicated() as store:
            while not self._stopped.wait(pause / SECOND):
                try:
                    self._renew(store)
                except StoreUnavailable as error:
                    self.is_working, failures = False, failures + 1
                    pause = min(self._interval, _RETRY_INTERVAL)
                    if failures > 2 and not self._is_outage():
                        _warn(error)
                else:
                    pause, failures = self._interval, 0

    def _renew(self, store: SqlStore) -> None:
        """Renew the leases that are due, and tell the runners about lost and cancelled jobs."""
        held = self._sources.held
        # A job that has only just been claimed will most likely be over before it needs this.
        fresh = SYSTEM_CLOCK.now() - self._interval // 2
        owners = held.copy()
        due = {
            claim: source.subscription.lease
            for claim, source in owners.items()
            if 0 < claim.trusted_until <= fresh + source.subscription.lease
        }
        if due:
            lost, cancelled = claims.renew(store, due, self._timeout)
            for claim in lost:
                claim.trusted_until = 0
                if claim in held:
                    owners[claim].runner.lost(claim)
            for claim in cancelled:
                owners[claim].runner.cancel(claim)
        elif not self.is_working:
            claims.probe().run(store, WORKER_TIMEOUT)
        if self.is_working:
            store.unblock()  # Frees the locks of another client that has frozen.
        else:
            self.is_working = True
            self._sources.wakeup.set()


def _warn(error: StoreUnavailable) -> None:
    if (suffix := _THROTTLE.admit(None)) is not None:
        log.warning("a worker cannot renew leases, so it claims no jobs: %s%s", error, suffix)
