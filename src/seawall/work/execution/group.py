"""The executor's state for each queue or workflow, and for each attempt."""

from typing import TYPE_CHECKING, Any

from seawall.core.clock import Clock
from seawall.core.waits import Signal
from seawall.work.execution.attempt import WorkAttempt
from seawall.work.execution.rejections import RejectionBackoff

if TYPE_CHECKING:
    from asyncio import Task
    from concurrent.futures import Future


class AttemptGroup:
    """The attempts of one queue or workflow in one worker.

    With `holds_slots`, an abandoned attempt keeps a slot that all workers share, such as one of
    `max_running`. With `wants_late_results`, its outcome is still recorded.
    """

    def __init__(
        self,
        kind: str,
        name: str,
        max_abandoned: int,
        clock: Clock,
        *,
        holds_slots: bool = False,
        wants_late_results: bool = False,
    ) -> None:
        self.kind, self.name = kind, name
        self.title = f"{kind} {name!r}"
        self.max_abandoned = max_abandoned
        self.holds_slots, self.wants_late_results = holds_slots, wants_late_results
        #: Attempts that nobody waits for, and whose functions have not ended.
        self.abandoned: set[WorkAttempt] = set()
        self.rejections = RejectionBackoff(clock)

    @property
    def accepting(self) -> bool:
        """False while so many attempts are abandoned that the worker should start no more."""
        return len(self.abandoned) < self.max_abandoned


class AttemptState:
    """The state of a submitted attempt. It changes only under the executor's lock."""

    __slots__ = (
        "attempt",
        "cancelled",
        "executor",
        "group",
        "has_ended",
        "has_slot",
        "is_reported",
        "is_suspended",
        "resumed",
        "task",
        "thread_calls",
        "waits",
    )

    def __init__(self, attempt: WorkAttempt, group: AttemptGroup, executor: Any) -> None:
        self.attempt, self.group, self.executor = attempt, group, executor
        self.has_slot = self.has_ended = self.cancelled = self.is_suspended = False
        #: Whether the monitor has logged that it hangs.
        self.is_reported = False
        #: How many of its threads or tasks wait for other jobs or runs.
        self.waits = 0
        #: Set when it has a slot again after such a wait.
        self.resumed: Signal | None = None
        #: This reference keeps the task alive, because a loop has only a weak one.
        self.task: Task[None] | None = None
        #: The unfinished calls that its coroutines have made with `asyncio.to_thread`.
        self.thread_calls: set[Future[Any]] | None = None
