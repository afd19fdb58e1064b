"""Keeps the place in `max_running` of a job whose function outlives its worker.

The stopping worker leaves such a job running, on a short lease. A thread renews that lease until
the function ends or the process does. Then it lapses, and any worker recovers the job.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from threading import Thread

from seawall.core import classify
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.stores.sql import SqlStore
from seawall.work.execution import WorkAttempt
from seawall.work.jobs.claims import Claim
from seawall.work.storage import claims

LAST_LEASE = 3 * SECOND


def renew_until_ended(store: SqlStore, attempts: Mapping[Claim, WorkAttempt], lease: int) -> None:
    """Starts the thread. Without one, the leases just lapse."""
    args = (store, dict(attempts), lease)
    with suppress(RuntimeError):
        Thread(target=_renew, args=args, name="seawall-last-lease", daemon=True).start()


def _renew(store: SqlStore, attempts: dict[Claim, WorkAttempt], lease: int) -> None:
    while True:
        time.sleep(lease / 4 / SECOND)
        leases = {claim: lease for claim, each in attempts.items() if each.ended_at is None}
        if not leases:
            return
        try:
            lost, _ = claims.renew(leases).run(store)
        except StoreUnavailable as error:
            if not classify.is_transient(error):
                return
        else:
            for claim in lost:
                del attempts[claim]
