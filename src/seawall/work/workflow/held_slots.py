"""`HeldSlots`: counts a run toward `max_running` until its abandoned steps have ended.

Without it, a step that timed out and still runs would let more steps run than the limit allows.
Each workflow in a worker has one. It keeps a row in the database, a *held slot*, for each such run
that is parked (waits, with no claim) or has ended. `storage/held_slots.py` has the SQL.
"""

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.work.execution import AttemptGroup, Executor, WorkAttempt
from seawall.work.jobs.claims import Claim
from seawall.work.storage import held_slots
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import Batch

_CHECK_INTERVAL = 50 * MILLISECOND


class HeldSlots:
    """The held slots of one workflow in one worker. Only the poller's thread uses it."""

    def __init__(self, executor: Executor, group: AttemptGroup) -> None:
        self._executor, self._group = executor, group
        #: The job and the partition of each attempt that holds a slot.
        self._held: dict[WorkAttempt, tuple[str, str]] = {}
        #: What the store has, or `None` if that is unknown.
        self._stored: set[tuple[str, str]] | None = set()
        self._renew_at = 0

    def hold(self, subscription: Subscription, claim: Claim, attempts: list[WorkAttempt]) -> None:
        """Keep the slot of `claim`, which is about to end, while one of `attempts` runs."""
        if subscription.max_running or (claim.partition and subscription.partitions.max_running):
            self._held.update(dict.fromkeys(attempts, (claim.id, claim.partition)))

    def due_in(self) -> int | None:
        """Return the nanoseconds until `add_writes` should be called, if it should."""
        return _CHECK_INTERVAL if self._held or self._stored != set() else None

    def add_writes(self, batch: Batch, subscription: Subscription) -> None:
        """Store the slots that are held, if they have changed or their lease needs renewal."""
        if self.due_in() is None:
            return
        running, now = set(self._executor.running()), SYSTEM_CLOCK.now()
        self._held = {attempt: run for attempt, run in self._held.items() if attempt in running}
        # So that `seawall worker` replaces its process if such an attempt never ends.
        self._group.holds_slots = bool(self._held)
        slots = set(self._held.values())
        if slots == self._stored and (not slots or now < self._renew_at):
            return
        self._stored, self._renew_at = None, now + subscription.lease // 4
        # Two versions of a workflow can share a queue and a worker.
        owner = f"{subscription.worker} {subscription.tasks[0]}"
        write = held_slots.replace(subscription.queue, owner, list(slots), subscription.lease)

        def stored(_: object) -> None:
            self._stored = slots

        batch.add(write, stored)
