"""Renews the leases that a worker holds in one store."""

from collections.abc import Callable
from threading import Event

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import Throttle, log
from seawall.stores.sql import SqlStore
from seawall.work.poller.sources import PolledSources
from seawall.work.storage import claims
from seawall.work.storage.operations import TIMEOUT

# At most this, because a renewal is also how a running job hears that it is cancelled.
_MAX_INTERVAL = 2 * SECOND
_RETRY_INTERVAL = 250 * MILLISECOND

_THROTTLE = Throttle(per_minute=1)


class ClaimRenewer:
    """Runs on a thread and a connection that nothing else uses, with one round trip for all leases.

    `is_working` is false until it has that connection, and after a renewal has failed. The poller
    claims nothing meanwhile: a job whose lease cannot be renewed would run twice.
    """

    def __init__(self, lanes: PolledSources, is_outage: Callable[[], bool]) -> None:
        self.is_working = False
        self._lanes, self._is_outage = lanes, is_outage
        self._stopped = Event()
        lease = min(lane.subscription.lease for lane in lanes.all)
        self._interval = min(_MAX_INTERVAL, lease // 4)
        self._timeout = min(max(lease // 3, SECOND), TIMEOUT)

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        """Returns after `stop`, when the call to the store that is under way has ended."""
        pause = failures = 0
        with self._lanes.store.dedicated() as store:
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
        held = self._lanes.held
        # A job that has only just been claimed will most likely be over before it needs this.
        fresh = SYSTEM_CLOCK.now() - self._interval // 2
        owners = held.copy()
        due = {
            claim: lane.subscription.lease
            for claim, lane in owners.items()
            if 0 < claim.trusted_until <= fresh + lane.subscription.lease
        }
        if due:
            lost, cancelled = claims.renew(due).run(store, self._timeout)
            for claim in lost:
                claim.trusted_until = 0
                if claim in held:
                    owners[claim].runner.lost(claim)
            for claim in cancelled:
                owners[claim].runner.cancel(claim)
        elif not self.is_working:
            claims.probe().run(store, TIMEOUT)
        if self.is_working:
            store.unblock()
        else:
            self.is_working = True
            self._lanes.wakeup.set()


def _warn(error: StoreUnavailable) -> None:
    if (suffix := _THROTTLE.admit(None)) is not None:
        log.warning("a worker cannot renew leases, so it claims no jobs: %s%s", error, suffix)
