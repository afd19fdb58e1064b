"""`Heartbeat`: keeps a worker's row in the database up to date, to show that the worker is alive.

The poller calls `add_to` in each round, and `remove` when the worker stops. `seawall workers` and
the dashboard read the rows. The list of a worker's tasks is sent only when its hash, the *digest*,
has changed.
"""

import json
import os
from contextlib import suppress
from functools import partial
from hashlib import sha256

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.version import installed_version
from seawall.work.poller.sources import PolledSources
from seawall.work.storage import workers
from seawall.work.storage.operations import Batch
from seawall.work.storage.workers import Activity, Identity

INTERVAL = workers.LOST_AFTER // 3
_PRUNE_INTERVAL = 60 * SECOND
# A worker that stops does not wait long for a store that may be down.
_REMOVE_TIMEOUT = SECOND
# A heartbeat lists this many of the worker's running attempts, the oldest first.
_MAX_LISTED_ATTEMPTS = 20

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Heartbeat:
    """Adds a worker's heartbeats to the batches that its poller sends anyway.

    So a heartbeat needs no thread and no round trip, and it proves that the thread which claims
    jobs can reach the store. Only the poller's thread uses this object.
    """

    def __init__(self, sources: PolledSources) -> None:
        self._sources, self._started_at = sources, SYSTEM_CLOCK.now()
        #: Tells this poller's row from those of the worker's other pollers.
        self._poller = os.urandom(8).hex()
        self._due_at = self._prune_at = 0
        #: The digest of the tasks in the stored row. `None` if the row may not exist.
        self._stored_digest: str | None = None
        self._may_have_row = self._is_shown_stopping = False

    def add_to(self, batch: Batch) -> None:
        """Add a heartbeat to `batch`, if one is due. It stays due until a batch is answered."""
        now, worker = SYSTEM_CLOCK.now(), self._sources.worker
        # A worker that begins to stop sends one heartbeat early, to show that. One with no claimed
        # jobs does not, because it ends at once and removes its row.
        if now < self._due_at and (
            self._is_shown_stopping or not (worker.is_ending() and self._sources.held)
        ):
            return
        status = worker.executor.monitor.status()
        identity, activity = self._identity(status.concurrency), self._activity(status.stalled)
        if identity.digest == self._stored_digest:
            operation = workers.beat(worker.id, self._poller, activity)
        else:
            operation = workers.register(identity, self._poller, activity, now - self._started_at)
        self._may_have_row = True
        batch.add(operation, partial(self._after_beat, now, identity.digest, activity))
        if now >= self._prune_at:
            self._prune_at = now + _PRUNE_INTERVAL
            batch.add(workers.prune())

    def remove(self) -> None:
        """Delete the worker's row. If that fails, the worker will be shown as lost."""
        if self._may_have_row:
            with suppress(StoreUnavailable):
                removal = workers.remove(self._sources.worker.id, self._poller)
                removal.run(self._sources.store, _REMOVE_TIMEOUT)

    def _after_beat(self, sent_at: int, digest: str, activity: Activity, has_row: bool) -> None:
        self._is_shown_stopping = bool(activity.stopping)
        self._stored_digest, self._due_at = (digest, sent_at + INTERVAL) if has_row else (None, 0)

    def _identity(self, concurrency: int) -> Identity:
        worker = self._sources.worker
        tasks = {
            queue: sorted({task for it in polled if it.runner.error is None for task in it.tasks})
            for queue, polled in sorted(self._sources.by_queue.items())
        }
        sources = _encode(tasks)
        return Identity(
            worker.id,
            _host_of(worker.id),
            os.getpid(),
            installed_version(),
            worker.app_release,
            concurrency,
            sha256(sources.encode()).hexdigest()[:16],
            sources,
        )

    def _activity(self, is_stalled: bool) -> Activity:
        worker = self._sources.worker
        attempts = [
            (execution.queue, execution.id, execution.attempt, age)
            for execution, age in worker.executor.monitor.oldest(_MAX_LISTED_ATTEMPTS)
            if execution.queue in self._sources.by_queue
        ]
        return Activity(int(worker.is_ending()), int(is_stalled), _encode(attempts))


def _host_of(worker: str) -> str:
    """A worker's id is its host, its process id and a random part."""
    return worker.rsplit(":", 2)[0]
