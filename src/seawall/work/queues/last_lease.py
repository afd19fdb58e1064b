"""Keeps a job counted toward `max_running` while its function still runs after its worker stopped.

Python cannot kill a thread, so that can happen. `JobAttempts.close` then calls `renew_until_ended`.

The stopping worker leaves such a job `running`, with a short lease. A background loop renews the
lease until the function or the process ends. Then the lease expires, and any worker recovers the
job.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from seawall.core import classify
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.stores.sql import SqlStore
from seawall.work.execution import WorkAttempt
from seawall.work.jobs.claims import Claim
from seawall.work.storage import claims

LAST_LEASE = 3 * SECOND


def renew_until_ended(store: SqlStore, attempts: Mapping[Claim, WorkAttempt], lease: int) -> None:
    """Start to renew the claims of `attempts`. If no thread can be started, they just expire."""
    with suppress(RuntimeError):
        BackgroundLoop("last-lease", partial(_renew, store, dict(attempts), lease)).start(
            lease // 4
        )


def _renew(store: SqlStore, attempts: dict[Claim, WorkAttempt], lease: int) -> int | None:
    """Renew the leases of the functions that still run. Returns the next wait, or `None` to end."""
    leases = {claim: lease for claim, each in attempts.items() if each.ended_at is None}
    if not leases:
        return None
    try:
        lost, _ = claims.renew(store, leases)
    except StoreUnavailable as error:
        return lease // 4 if classify.is_transient(error) else None
    for claim in lost:
        del attempts[claim]
    return lease // 4
