"""The state of a run, computed by applying its journal's entries in order.

This needs neither the workflow's code nor a store, so a scheduler, the supervisor and an operator
all compute the same state.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from seawall.work.workflow.entries import (
    APPROVAL,
    RUN,
    STEP,
    UNDO,
    EntryEvent,
    JournalEntry,
    RunStatus,
)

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
    postponements: int = 0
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
    late_result: Any = NO_RESULT
    #: Whether the step may have taken effect although no attempt said so.
    doubt: bool = False
    #: Whether the doubt comes only from a `failed` entry that does not say if there was an effect.
    doubt_is_assumed: bool = False
    #: Whether the latest attempt returned, but its result could not be stored.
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


@dataclass(slots=True)
class ApprovalRequest:
    """A step's request for an approval. `answer` is `granted`, `refused` or `expired`."""

    approval: str
    until: int | None
    answer: str | None = None
    by: str | None = None


@dataclass(slots=True)
class RunState:
    """The state of a run after the first `length` entries of its journal.

    Only `apply` changes it. A new field must also survive `checkpoints`, which stores it as JSON.
    """

    length: int = 0
    latest: int = 0
    start: dict[str, Any] = field(default_factory=dict)
    deadline: int | None = None
    #: By `subject` and `name`, from the first attempt on.
    step_states: dict[tuple[str, str], StepState] = field(default_factory=dict)
    running: dict[tuple[str, str], StepState] = field(default_factory=dict)
    pivots: dict[str, StepState] = field(default_factory=dict)
    #: By the name of the step that asks; and answers that came first, by the approval's name.
    requests: dict[str, ApprovalRequest] = field(default_factory=dict)
    early_answers: dict[str, JournalEntry] = field(default_factory=dict)
    #: The results of steps that a person has carried out by hand.
    resolved: dict[str, Any] = field(default_factory=dict)
    #: Why the run is to be undone. Once this is set, no further step starts.
    cause: str | None = None
    compensating: bool = False
    ended: RunStatus | None = None
    #: While it needs attention: `[subject, name, step]` of each thing that is stuck, and why.
    stuck: list[list[str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: The `length` of the latest checkpoint.
    checkpointed: int = field(default=0, compare=False)

    @classmethod
    def of(cls, entries: Iterable[JournalEntry]) -> "RunState":
        """Return the state after `entries`, which start at the beginning of a journal."""
        state = cls()
        for entry in entries:
            state.apply(entry)
        return state

    @property
    def status(self) -> RunStatus:
        """The status that users see."""
        if self.ended is not None:
            return self.ended
        if self.cause is not None:
            return RunStatus.COMPENSATING
        if not self.running and self.awaiting:
            return RunStatus.WAITING
        return RunStatus.RUNNING if self.step_states or self.requests else RunStatus.PENDING

    @property
    def awaiting(self) -> list[str]:
        """The approvals that are asked for and not answered."""
        if not self.requests or self.cause is not None:
            return []
        return [each.approval for each in self.requests.values() if each.answer is None]

    @property
    def trouble(self) -> list[str]:
        """Why the run is being undone, then what is stuck. It is stored in the column `trouble`."""
        return self.errors or ([] if self.cause is None else [self.cause])

    @property
    def due(self) -> int | None:
        """When the first of the running attempts is overdue."""
        return min([each.due for each in self.running.values()]) if self.running else None

    @property
    def past_pivot(self) -> bool:
        """Whether a pivot has succeeded, or was resolved by a person."""
        return any(
            step_state.status is StepStatus.DONE or name in self.resolved
            for name, step_state in self.pivots.items()
        )

    @property
    def committed(self) -> bool:
        """Whether a pivot has happened, or may have and is still being tried."""
        return bool(self.pivots) and (
            self.past_pivot
            or any(
                step_state.status is StepStatus.RUNNING
                or step_state.ran
                or (step_state.doubt and step_state.status != StepStatus.GAVE_UP)
                for step_state in self.pivots.values()
            )
        )

    def gave_up_on(self, subject: str, name: str, fence: int) -> bool:
        """Whether that attempt was closed without its outcome, which has not come since."""
        step_state = self.step_states.get((subject, name))
        return step_state is not None and fence in step_state.abandoned

    def results(self, step_of: Mapping[str, str]) -> dict[str, Any]:
        """Return the results by step and by alternative. `step_of` maps options to their steps."""
        results = dict(self.resolved)
        for (subject, name), step_state in self.step_states.items():
            if subject == STEP and step_state.status is StepStatus.DONE:
                results[name] = results[step_of[name]] = step_state.result
        return results

    def apply(self, entry: JournalEntry) -> None:
        """Update the state with the journal's next entry."""
        self.length += 1
        self.latest = entry.at
        if entry.subject == RUN:
            self._apply_to_run(entry)
        elif entry.subject == APPROVAL:
            self._apply_to_approval(entry)
        elif entry.event == "started":
            self._apply_started(entry)
        elif entry.event == "late":
            self._apply_late(entry)
        elif entry.event == "extended":
            self.running[entry.subject, entry.name or ""].due = entry.data["due"]
        else:
            self._apply_outcome(entry)

    def _apply_to_run(self, entry: JournalEntry) -> None:
        event, data = entry.event, entry.data
        if event == "started":
            self.start = data
            self.deadline = entry.at + data["deadline"] if "deadline" in data else None
        elif event == "cancelled":
            self.cause = f"cancelled by {entry.by}" if entry.by else "cancelled"
            self._reopen()
            latest = entry.at + self.start["grace"]
            for step_state in self.running.values():
                step_state.due, step_state.cutoff = min(step_state.due, latest), latest
        elif event == "compensating":
            self.cause, self.compensating = data["cause"], True
        elif event in ("retried", "resolved"):
            for subject, name, step in self.stuck:
                if subject == UNDO:  # A worker that lacks the undo has not attempted it.
                    self.step_states.setdefault((UNDO, name), StepState())
                if event == "retried":
                    self._reset_attempts(subject, name)
                elif subject == UNDO:
                    self.step_states[UNDO, name].status = StepStatus.DONE
                else:
                    self.resolved[step] = data.get("result")
                    if name in self.pivots:
                        self.resolved[name] = data.get("result")
            self._reopen()
        elif event != "recovered":
            self.ended = RunStatus(event)
            self.stuck, self.errors = data.get("stuck", []), data.get("errors", [])

    def _reset_attempts(self, subject: str, name: str) -> None:
        if subject == APPROVAL:
            del self.requests[name]
        else:
            step_state = self.step_states[subject, name]
            step_state.status, step_state.until = StepStatus.DUE, 0
            step_state.attempts_before_retry, step_state.transient = step_state.attempts, 0

    def _reopen(self) -> None:
        self.ended, self.stuck, self.errors = None, [], []

    def _apply_to_approval(self, entry: JournalEntry) -> None:
        approval = entry.data["approval"]
        if entry.name is None:
            self.early_answers[approval] = entry
        elif entry.event == "requested":
            request = self.requests[entry.name] = ApprovalRequest(approval, entry.data.get("until"))
            if (answer := self.early_answers.pop(approval, None)) is not None:
                request.answer, request.by = answer.event, answer.by
        else:
            request = self.requests[entry.name]
            request.answer, request.by = entry.event, entry.by

    def _apply_started(self, entry: JournalEntry) -> None:
        key, data = (entry.subject, entry.name or ""), entry.data
        step_state = self.step_states.get(key) or self.step_states.setdefault(key, StepState())
        step_state.status = StepStatus.RUNNING
        step_state.attempts, step_state.fence = data["attempt"], self.length
        step_state.due, step_state.cutoff, step_state.awaited = data["due"], None, True
        self.running[key] = step_state
        step_state.undoable |= "undoable" in data
        if "pivot" in data:
            self.pivots[key[1]] = step_state

    def _apply_outcome(self, entry: JournalEntry) -> None:
        key, event, data = (entry.subject, entry.name or ""), entry.event, entry.data
        step_state = self.step_states[key]
        if event == "retrying":
            step_state.status, step_state.until = StepStatus.DUE, data["until"]
            step_state.transient += "transient" in data
            step_state.awaited = data.get("awaited", True)
            return
        if event == "gave_up":
            step_state.status = StepStatus.GAVE_UP
            # Whoever wrote that `failed` entry has gone on as if there was no effect.
            if step_state.doubt_is_assumed:
                step_state.doubt = step_state.doubt_is_assumed = False
            return
        del self.running[key]
        step_state.ending = event
        if event == "succeeded":
            step_state.status, step_state.result = StepStatus.DONE, data.get("result")
        elif event in ("postponed", "interrupted"):
            step_state.status, step_state.until = StepStatus.DUE, data.get("until", 0)
            step_state.attempts -= 1
        else:
            step_state.status, step_state.error = StepStatus.ENDED, data["error"]
            step_state.ran = "ran" in data
        step_state.postponements = step_state.postponements + 1 if event == "postponed" else 0
        if event in ("timed_out", "lost", "interrupted"):
            step_state.abandoned |= {step_state.fence}
            step_state.doubt, step_state.doubt_is_assumed = True, False
        elif event == "failed":
            _update_doubt(step_state, data)
        elif "doubt" in data:
            step_state.doubt, step_state.doubt_is_assumed = True, False
        if step_state.outdated:
            self._restart_undo(key[1])

    def _apply_late(self, entry: JournalEntry) -> None:
        name = entry.name or ""
        step_state = self.step_states[entry.subject, name]
        step_state.abandoned -= {entry.data["fence"]}
        if entry.subject != STEP:
            return
        step_state.late_result = entry.data.get("result", step_state.late_result)
        # The late attempt may have taken effect after any undo that has begun by now.
        undo = self.step_states.get((UNDO, name))
        if undo is not None and undo.status is StepStatus.RUNNING:
            undo.outdated = True
        elif undo is not None:
            self._restart_undo(name)
            self._reopen()
        elif name in self.pivots and "result" in entry.data and name not in self.resolved:
            # The pivot did happen. Unless the run keeps it, it needs an undo, even if it has none.
            self.step_states[UNDO, name] = StepState()
            if step_state.status is not StepStatus.DONE and (
                self.cause or self.ended is RunStatus.COMPLETED
            ):
                self._reopen()

    def _restart_undo(self, name: str) -> None:
        before = self.step_states[UNDO, name]
        self.step_states[UNDO, name] = StepState(round=before.round + 1, abandoned=before.abandoned)


def _update_doubt(step_state: StepState, data: dict[str, Any]) -> None:
    """Update the doubt with a `failed` entry. See `entries` for the values of its `doubt`."""
    if step_state.late_result is not NO_RESULT:
        step_state.doubt, step_state.doubt_is_assumed = True, False
    elif "doubt" not in data:
        step_state.doubt_is_assumed |= not step_state.doubt
        step_state.doubt = True
    else:
        step_state.doubt = step_state.doubt if data["doubt"] is None else data["doubt"]
        step_state.doubt_is_assumed = False


class JournalDraft:
    """New entries for a run, all with one time and author. Each is applied to `state` at once."""

    def __init__(self, state: RunState, now: int, by: str | None) -> None:
        self.state, self.by = state, by
        self.now = max(now, state.latest)
        #: The length of the journal that these entries follow.
        self.base = state.length
        self.entries: list[JournalEntry] = []

    def write(
        self, subject: str, event: EntryEvent, name: str | None = None, /, **data: Any
    ) -> None:
        """Add an entry, and apply it."""
        entry = JournalEntry(self.now, subject, event, name, self.by, data)
        self.entries.append(entry)
        self.state.apply(entry)

    def time_out(self, subject: str, name: str) -> None:
        """Close the running attempt at `name` as timed out."""
        self.write(subject, "timed_out", name, error="it did not finish in time")
