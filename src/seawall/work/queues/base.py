"""`BaseQueue`: the part of a job queue that does not depend on its tasks.

Users call these methods on a `Queue`, to inspect and manage its jobs. A method that changes
something takes `by` and `reason`, and writes them to the audit trail. With `conn`, it commits or
rolls back with that connection's transaction.
"""

from functools import partial
from typing import Unpack

from seawall.core.errors import ConfigError
from seawall.stores.base import Store
from seawall.stores.joined import JoinedAuthor, JoinedKeywords, run_joined
from seawall.stores.sql import require_durable
from seawall.work.conversion import Converter
from seawall.work.ids import NAME
from seawall.work.jobs import actions, records
from seawall.work.jobs.records import JobRecord, PartitionStats, QueueStats
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.jobs.search import JobConditions, JobSearch
from seawall.work.live_settings import Configurable
from seawall.work.paging import Page
from seawall.work.queues.settings import QueueKeywords, QueueSettings
from seawall.work.schedules.schedule import Schedule


class BaseQueue(Configurable[QueueSettings]):
    """A queue's name, store, settings and events, and the operations that manage its jobs.

    `Queue` adds the tasks. Job handles, the producer and the runner need only this part.
    """

    kind = "queue"

    def __init__(self, name: str, store: Store, **settings: Unpack[QueueKeywords]) -> None:
        super().__init__(NAME.check("the name of a queue", name))
        if name.lower().startswith(WORKFLOW_PREFIX):
            raise ConfigError(f"the name of a queue cannot start with {WORKFLOW_PREFIX!r}")
        self.store = require_durable(store, self.title)
        self.settings = QueueSettings.build(self.title, settings)
        #: By the name of the task. A job's handle needs them to load its result.
        self.result_converters: dict[str, Converter] = {}
        self.schedules: dict[str, Schedule] = {}

    def stats(self) -> QueueStats:
        """Return the queue's depth, age and rates, across all processes."""
        return records.stats_of(self.store, self.name)

    def partitions(self, limit: int = 50) -> list[PartitionStats]:
        """List the partitions that have the most unfinished jobs, largest first."""
        return records.partition_stats(self.store, self.name, limit)

    def jobs(self, state: JobState | str, limit: int = 50) -> list[JobRecord]:
        """List the jobs in `state`: waiting ones by priority, finished ones latest first."""
        return records.list_jobs(self.store, self.name, state, limit)

    def search(
        self,
        *,
        limit: int = 50,
        cursor: str | None = None,
        max_scanned: int | None = None,
        **conditions: Unpack[JobConditions],
    ) -> Page[JobRecord]:
        """Return a page of the jobs that fit all of `conditions`, as `search_jobs` does."""
        return JobSearch(self.store, self.name, conditions).records(limit, cursor, max_scanned)

    def retry_dead(self, id: str | None = None, **who: Unpack[JoinedKeywords]) -> int:
        """Run the dead job `id`, or every dead job, again with new attempts. Returns how many."""
        if id is not None:
            retry = partial(actions.apply_to_job, only=JobState.DEAD)
            return int(run_joined(self.store, retry, "retry", self.name, id, **who) is not None)
        if who.pop("if_revision", None) is not None:
            raise ConfigError("if_revision needs the id of a job")
        return run_joined(self.store, actions.retry_dead, self.name, **who)

    def pause(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Make every worker stop starting jobs. Returns false if the queue was already paused.

        Running jobs finish, and `enqueue` still works.
        """
        return run_joined(self.store, actions.set_paused, self.name, True, **who)

    def resume(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Let workers start jobs again after `pause`. Returns false if it was not paused."""
        return run_joined(self.store, actions.set_paused, self.name, False, **who)

    def purge(self, state: JobState | str, **who: Unpack[JoinedAuthor]) -> int:
        """Delete the jobs in `state`, which must not be `running`. Returns how many."""
        return run_joined(self.store, actions.purge, self.name, state, **who)
