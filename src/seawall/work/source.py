"""The interface between a worker and its *sources*, which are the queues and workflows it runs.

Each `Source` creates a `Runner` for the worker. The worker claims jobs and gives them to the
runner. The runner runs them, records their results, and then releases the claims through its
`RunnerHost`. A runner never uses the database itself. It adds its reads and writes to batches,
which the `Poller`, the worker's one thread for a store, sends in rounds. A runner's *turn* is its
part of a round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import SeawallError, StoreUnavailable
from seawall.stores.sql import SqlStore
from seawall.work.execution import Executor
from seawall.work.jobs.claims import Claim, PartitionLimits
from seawall.work.queues.permits import PermitBuffer, QueuePermits
from seawall.work.schedules.schedule import Schedule
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import Batch
from seawall.work.storage.sweeps import SweepResult


class Service(Protocol):
    """Work that a worker does once for each store. It runs on the poller's thread, and may wait."""

    def maintain(self) -> None:
        """Called before the first claim, and then about twice a second while the store answers."""

    def store_changed(self, error: StoreUnavailable | None) -> None:
        """The store has stopped answering, or with `None`, answers again."""

    def close(self) -> None:
        """The worker is ending."""


S = TypeVar("S", bound=Service)


class RunnerHost(Protocol):
    """What a runner needs from its worker. Any thread may call these methods."""

    #: Unique to this run of this worker.
    id: str
    executor: Executor

    def release(self, claims: Iterable[Claim]) -> None:
        """Stops renewing `claims`, and frees their slots. Releasing one twice does no harm."""

    def is_ending(self) -> bool:
        """Whether the worker has been told to stop, though it may not have noticed yet."""

    def wake(self) -> None:
        """Ask the poller to give this runner a turn in its next round."""

    def expect(self, attempts: int) -> None:
        """Report that attempts will start, so that the quickest can be recorded in one round."""

    def free(self) -> int:
        """Returns how many slots are free."""

    def service(self, kind: Callable[[SqlStore, str], S]) -> S:
        """Returns the one service of that kind for this store and this worker's id."""


class Runner(ABC):
    """Runs the jobs of one source for one run of a worker.

    The poller's thread calls these methods, unless one says otherwise. A runner has a turn in a
    round only if it has called `RunnerHost.wake`, has just taken claims, or is due. So an idle one
    costs nothing. A turn is `add_reads`, their results, `add_writes`, and their results.
    """

    subscription: Subscription
    #: How long finished jobs are kept. With `None`, the poller never sweeps the queue.
    retention: int | None = None
    #: Why this worker can run none of the source's jobs, until somebody changes something.
    error: SeawallError | None = None
    #: Whether the poller must check for jobs before it claims. A claim takes a rate limit's
    #: permits.
    must_poll_first = False
    #: Until this time on the system clock, the rate limit lets no job start.
    resume_at = 0
    #: The same time on the store's clock. It is set only if a test controls that clock.
    rate_limited_until = 0
    #: The permits that this worker has taken from the source's rate limiter, if there is one.
    permit_buffer: PermitBuffer | None = None

    def allowance(self, wanted: int, backlog: int) -> int:
        """Return how many of `wanted` jobs may be claimed now. About `backlog` jobs are waiting."""
        if self.permit_buffer is None:
            return wanted
        allowed = self.permit_buffer.available(wanted, backlog)
        self.resume_at = 0 if allowed else self.permit_buffer.resume_at
        self.rate_limited_until = 0 if allowed else self.permit_buffer.limited_until
        return allowed

    @abstractmethod
    def take(self, claims: list[Claim]) -> None:
        """Starts these jobs. Each must be released in the end."""

    def slots_soon_free(self) -> int:
        """After `add_writes`: returns how many of its claims should end in the next round."""
        return 0

    def prefetch(self, claims: list[Claim]) -> None:
        """Like `take`, for claims that have no slot yet. They were made for `slots_soon_free`."""
        self.take(claims)

    @abstractmethod
    def add_reads(self, batch: Batch) -> None:
        """Adds what the runner has to know before it can go on."""

    @abstractmethod
    def add_writes(self, batch: Batch) -> int:
        """Adds what the runner has to record. Returns how many claims that ends."""

    @abstractmethod
    def round_failed(self) -> None:
        """The round's operations got no answer. They may have taken effect."""

    @abstractmethod
    def due_in(self) -> int | None:
        """Returns the nanoseconds until the runner needs its next turn, if it knows of one."""

    @abstractmethod
    def spare(self) -> int:
        """On any thread: return by how much the runner's claims exceed the slots that it uses.

        A finished job has a claim and uses no slot. A run with parallel steps uses several slots.
        """

    def blocked(self) -> int:
        """On any thread: return how many claims use a slot, but only wait for the database."""
        return 0

    def has_runs_to_wake(self) -> bool:
        """Whether it will make jobs ready that the store does not count as work yet."""
        return False

    @abstractmethod
    def lost(self, claim: Claim) -> None:
        """On any thread: the store no longer has `claim` as running. It may have just completed."""

    def apply_settings(self) -> None:  # noqa: B027
        """Between rounds: the source's settings may have changed. The lease stays as it is."""

    def cancel(self, claim: Claim) -> None:  # noqa: B027
        """On any thread: the job has been asked to stop."""

    def store_changed(self, error: StoreUnavailable | None) -> None:  # noqa: B027
        """The store has stopped answering, or with `None`, answers again."""

    def swept(self, swept: SweepResult) -> None:  # noqa: B027
        """The poller has swept the queue."""

    def found_unknown(self, task: str) -> None:  # noqa: B027
        """The queue has ready jobs of `task`, which no source of this worker has."""

    @abstractmethod
    def abandon(self) -> None:
        """On the worker's thread, without waiting: the grace period is over, so start nothing."""

    @abstractmethod
    def close(self) -> None:
        """Ends every claim in the coming rounds."""

    def join(self, deadline: float) -> None:  # noqa: B027
        """On the worker's thread: ends the runner's threads by `deadline`, on `time.monotonic`."""

    def apply_limits(
        self, max_running: int | None, partitions: PartitionLimits, permits: QueuePermits | None
    ) -> None:
        """Use the source's current limits on running jobs, and its rate limit."""
        self.subscription = self.subscription._replace(
            max_running=max_running, partitions=partitions
        )
        self.permit_buffer = PermitBuffer.replacing(self.permit_buffer, permits)
        self.must_poll_first, self.resume_at = self.permit_buffer is not None, 0

    def or_refund_in(self, delay: int | None) -> int | None:
        """Return `delay`, or the time until unused permits must be refunded if that is shorter."""
        if self.permit_buffer is None or (expires_at := self.permit_buffer.expires_at) is None:
            return delay
        refund_in = expires_at - SYSTEM_CLOCK.now()
        return refund_in if delay is None else min(delay, refund_in)


class Source(ABC):
    """A queue or a workflow: what `Worker` takes, and `seawall worker` finds in a module."""

    name: str
    store: SqlStore
    #: By name.
    schedules: dict[str, Schedule]

    @abstractmethod
    def create_runner(self, host: RunnerHost) -> Runner:
        """Return a runner for `host`. This must not use the store or start a thread."""
