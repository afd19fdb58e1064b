"""The executor's records: an `AttemptGroup` for each queue or workflow, and an `AttemptState`.

The executor changes them, and its monitor reads them to find attempts that hang.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from seawall.core.abandoned import find_abandoned
from seawall.core.waits import Signal
from seawall.work.execution.attempt import WorkAttempt
from seawall.work.execution.rejections import RejectionBackoff

if TYPE_CHECKING:
    from asyncio import Task
    from concurrent.futures import Future


@dataclass(eq=False)
class AttemptGroup:
    """The attempts of one queue or workflow in one worker.

    With `holds_slots`, an abandoned attempt still counts toward a limit that all workers share,
    such as `max_running`. With `wants_late_results`, the result of an abandoned attempt is still
    recorded.
    """

    kind: str
    name: str
    max_abandoned: int
    rejections: RejectionBackoff
    holds_slots: bool = False
    wants_late_results: bool = False
    #: Attempts that nobody waits for, and whose functions have not ended.
    abandoned: set[WorkAttempt] = field(default_factory=set)

    @property
    def title(self) -> str:
        """How messages refer to the queue or the workflow."""
        return f"{self.kind} {self.name!r}"

    @property
    def accepting(self) -> bool:
        """False while so many attempts are abandoned that the worker should start no more."""
        return len(self.abandoned) < self.max_abandoned


@dataclass(slots=True, eq=False)
class AttemptState:
    """The state of a submitted attempt. It changes only under the executor's lock."""

    attempt: WorkAttempt
    group: AttemptGroup
    executor: Any
    has_slot: bool = False
    has_ended: bool = False
    cancelled: bool = False
    is_suspended: bool = False
    #: Whether the monitor has logged that it hangs.
    is_reported: bool = False
    #: How many of its threads or tasks wait for other jobs or runs.
    waits: int = 0
    #: Set when it has a slot again after such a wait.
    resumed: Signal | None = None
    #: This reference keeps the task alive, because a loop has only a weak one.
    task: "Task[None] | None" = None
    #: The unfinished calls that its coroutines have made with `asyncio.to_thread`.
    thread_calls: "set[Future[Any]] | None" = None

    def leftover_calls(self, error: BaseException | None) -> list[Any]:
        """Return futures for the calls that the function started on threads, and did not await."""
        calls: list[Any] = list(self.thread_calls or ())
        with suppress(Exception):  # It reads the error's attributes, which can raise.
            calls += filter(None, [find_abandoned(None, error)])
        return calls
