"""What a worker asks of a queue or a workflow, and what it offers them.

The worker claims jobs, counts them against its concurrency and renews their leases until they are
released. Running a job and writing down how it ended is the runner's part.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

from seawall.core.errors import StoreUnavailable
from seawall.stores.sql import SqlStore
from seawall.work.execution import Executor
from seawall.work.jobs.claims import Claim, Claimer


class Host(Protocol):
    """The worker, as a runner sees it. Any thread may call these."""

    #: Unique to this run of this worker.
    id: str
    concurrency: int
    executor: Executor

    def claims(self) -> list[Claim]:
        """The claims that are not released."""

    def release(self, claims: Iterable[Claim]) -> None:
        """Stop renewing `claims`, and free their places. Releasing one twice does no harm."""

    def is_ending(self) -> bool:
        """Whether the worker has been told to stop, though it may not have noticed yet."""

    def wake(self) -> None:
        """Have the worker take another turn now."""

    def free(self) -> int:
        """How many places are free."""


class Runner(ABC):
    """Runs the jobs of one source for one run of a worker.

    The worker's own thread calls these, except `lost` and `cancel`, which come from the thread
    that renews leases. Only `exchange`, `upkeep` and `close` may wait.
    """

    queue: str
    #: The tasks to claim; at least one.
    tasks: Sequence[str]
    #: Nanoseconds.
    lease: int
    max_running: int | None = None
    #: The most jobs to claim in one commit.
    most_claims = 10_000
    #: If in the future on the monotonic clock, when it is next worth asking for jobs.
    resume_at = 0

    @abstractmethod
    def take(self, claims: list[Claim]) -> None:
        """Start these jobs. Each must be released in the end."""

    @abstractmethod
    def lost(self, claim: Claim) -> None:
        """The store no longer counts `claim` as running, perhaps because it was just settled."""

    @abstractmethod
    def close(self) -> None:
        """The worker is ending: hand back what is held, and end the threads."""

    def cancel(self, claim: Claim) -> None:  # noqa: B027
        """The job has been asked to stop."""

    def drain(self) -> None:  # noqa: B027
        """The worker claims no more, and its grace period has begun."""

    def store_changed(self, error: StoreUnavailable | None) -> None:  # noqa: B027
        """The store has stopped answering, or with `None`, answers again."""

    def spare(self) -> int:
        """Places to add to the worker's count: one for each finished job that is not released."""
        return 0

    def exchange(self, claimer: Claimer, wanted: int, expected: bool) -> list[Claim]:
        """Claim up to `wanted` jobs, maybe 0. Unless some are `expected`, look before writing."""
        if wanted and not expected:
            wanted = claimer.available(wanted)
        return claimer.exchange(wanted)[0]

    def upkeep(self, claimer: Claimer) -> bool:
        """Called about twice a second while the store answers. True asks for another call soon."""
        return False


class Source(ABC):
    """A queue or a workflow: what `Worker` takes, and `seawall worker` finds in a module."""

    name: str
    store: SqlStore

    @abstractmethod
    def _attach(self, host: Host) -> Runner:
        """Get ready to run jobs for `host`, without using the store."""
