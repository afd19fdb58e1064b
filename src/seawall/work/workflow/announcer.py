"""`Announcer`: wakes the runs that were locked or claimed when they were sent a message.

That is common, and brief: the items of a fan-out report to one parent from several workers. So the
scheduler that sent it tries again in its next batches. After a second it leaves the message to
`WorkflowService`, which looks for such messages twice a second. See `storage/messages.py`.
"""

from collections.abc import Iterable

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.stores.sql import SqlStore
from seawall.work.poll import interval_after
from seawall.work.storage import messages
from seawall.work.storage.operations import Batch
from seawall.work.workflow import journal

_GIVE_UP_AFTER = SECOND


class Announcer:
    """The runs that one scheduler has yet to wake. Only the poller's thread uses it."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store
        #: By job: when its last message was sent, on the system clock.
        self._sent_at: dict[str, int] = {}
        self._retry_at = 0

    def __bool__(self) -> bool:
        return bool(self._sent_at)

    def add(self, jobs: Iterable[str]) -> None:
        """Note that these runs have just been sent a message, and were not woken."""
        for job in jobs:
            self._sent_at[job] = now = SYSTEM_CLOCK.now()
            self._retry_at = min(self._retry_at, now + interval_after(0))

    def or_due_in(self, delay: int | None) -> int | None:
        """Return `delay`, or the time until the next try if that is shorter."""
        if not self._sent_at:
            return delay
        retry_in = self._retry_at - SYSTEM_CLOCK.now()
        return retry_in if delay is None else min(delay, retry_in)

    def add_writes(self, batch: Batch) -> None:
        """Add a try, if one is due."""
        if not self._sent_at or (now := SYSTEM_CLOCK.now()) < self._retry_at:
            return
        self._retry_at = now + interval_after(now - max(self._sent_at.values()))
        jobs = list(self._sent_at)
        queues = {journal.queue_of(job) for job in jobs}

        def announced(left: set[str]) -> None:
            for job in jobs:
                sent_at = self._sent_at[job]
                if sent_at <= now and (job not in left or now - sent_at > _GIVE_UP_AFTER):
                    del self._sent_at[job]

        batch.add(messages.announce(jobs).notifying(self._store, *queues), announced)
