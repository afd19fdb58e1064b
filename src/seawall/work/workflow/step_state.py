"""`StepState`: the progress of one step, undo or condition in one workflow run.

It is a part of the run's `RunState`, which updates it from the journal. Times are nanoseconds since
the epoch.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from seawall.work.workflow.entries import EntryData, EntryEvent

NO_RESULT: Any = object()


class StepStatus(Enum):
    """The status of one step, undo or condition."""

    DUE = auto()  # The next attempt may start at `StepState.until`.
    RUNNING = auto()
    ENDED = auto()  # An attempt has failed, and what follows is not decided yet.
    DONE = auto()
    GAVE_UP = auto()


@dataclass(slots=True)
class StepState:
    """The state of one step, undo or condition, across all its attempts."""

    status: StepStatus = StepStatus.DUE
    #: Attempts that count, and how many of them came before a person's last `retry`.
    attempts: int = 0
    attempts_before_retry: int = 0
    #: Attempts since then that failed with a transient error, and spent none of `max_attempts`.
    transient: int = 0
    #: How many attempts in a row were postponed (see `agent.py`), other than by `Later`.
    postponements: int = 0
    #: The earliest time of the next attempt.
    until: int = 0
    #: Whether `run_until_idle` waits for the next attempt.
    awaited: bool = True
    #: Of the latest attempt: the number of its entry, and its time limit.
    fence: int = 0
    due: int = 0
    #: When a cancellation ends the latest attempt.
    cutoff: int | None = None
    #: The `event` that ended the latest attempt.
    ending: EntryEvent | None = None
    error: str | None = None
    result: Any = NO_RESULT
    #: The fences of attempts that were abandoned, and that may still be running somewhere.
    abandoned: frozenset[int] = frozenset()
    #: What an abandoned attempt returned after all.
    late_result: Any = NO_RESULT
    #: Whether the step may have taken effect although no attempt said so.
    doubt: bool = False
    #: Whether the doubt comes only from a `failed` entry that does not say if there was an effect.
    doubt_is_assumed: bool = False
    #: Whether the latest attempt could not store its result, or could not load a stored value.
    ran: bool = False
    #: Whether a worker that started the step had an undo for it.
    undoable: bool = False
    #: Of an undo: how often it had to start over, and whether it must once this attempt ends.
    round: int = 0
    outdated: bool = False

    @property
    def spent(self) -> int:
        """The attempts that count toward `max_attempts`."""
        return self.attempts - self.attempts_before_retry - self.transient

    def update_doubt(self, data: EntryData) -> None:
        """Update the doubt with a `failed` entry. See `entries` for the values of its `doubt`."""
        if self.late_result is not NO_RESULT:
            self.doubt, self.doubt_is_assumed = True, False
        elif "doubt" not in data:
            self.doubt_is_assumed |= not self.doubt
            self.doubt = True
        else:
            self.doubt = self.doubt if data["doubt"] is None else data["doubt"]
            self.doubt_is_assumed = False
