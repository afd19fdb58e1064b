"""`ProgressReports`: stores the progress that a queue's running jobs report.

A job calls `current_job().progress(value)`, which ends in `report`. The queue's `QueueRunner`
writes the latest value of each job about ten times a second.
"""

from collections.abc import Callable, Iterable

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.work.jobs.claims import Claim
from seawall.work.storage import claims
from seawall.work.storage.operations import Batch, size_of

_INTERVAL = 100 * MILLISECOND


class ProgressReports:
    """The reports that are not stored yet.

    Any thread may call `report`. Only the poller's thread calls the other methods.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._latest: dict[Claim, str] = {}
        self._sent: dict[Claim, str] = {}
        self._write_at = 0
        #: Whether the poller will ask for a turn by itself. Otherwise a report must wake it.
        self._is_scheduled = False

    def report(self, claim: Claim, text: str) -> None:
        """Replace the progress of `claim`'s job."""
        self._latest[claim] = text
        if not self._is_scheduled:
            self._is_scheduled = True
            self._wake()

    def due_in(self) -> int | None:
        """Return the nanoseconds until the next write, if there is something to write."""
        self._is_scheduled = False
        if not self._latest:
            return None
        self._is_scheduled = True
        return self._write_at - SYSTEM_CLOCK.now()

    def add_writes(self, batch: Batch, ending: Iterable[Claim]) -> None:
        """Add the reports that are due, and those of the claims that `batch` is about to end."""
        latest = self._latest
        if not latest:
            return
        sent = {claim: latest.pop(claim) for claim in ending if claim in latest}
        if SYSTEM_CLOCK.now() >= self._write_at:
            self._write_at = SYSTEM_CLOCK.now() + _INTERVAL
            sent.update({claim: latest.pop(claim) for claim in list(latest)})
        if sent:
            self._sent = sent
            batch.size += size_of(*sent.values())
            reports = [(claim.id, claim.fence, text) for claim, text in sent.items()]
            # Results of all queues share one statement, which may be in the batch already.
            batch.add_first(claims.set_progress(reports), self._stored)

    def _stored(self, locked: set[str]) -> None:
        self._sent = {claim: text for claim, text in self._sent.items() if claim.id in locked}
        self.round_failed()

    def round_failed(self) -> None:
        """Keep the reports that were sent, unless there are newer ones."""
        while self._sent:
            self._latest.setdefault(*self._sent.popitem())
