"""The state of a run, which is nothing but its journal read in order.

Reading needs neither the workflow's code nor a store, so a scheduler, the supervisor and an
operator all see the same.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from seawall.work.workflow.entries import APPROVAL, RUN, STEP, UNDO, JournalEntry, RunStatus

NO_RESULT: Any = object()


class StepStatus(Enum):
    DUE = auto()  # The next attempt may start at `StepState.until`.
    RUNNING = auto()
    ENDED = auto()  # An attempt has failed, and what follows is not decided yet.
    DONE = auto()
    GAVE_UP = auto()


@dataclass(slots=True)
class StepState:
    """The attempts at one step, undo or condition."""

    stage: StepStatus = StepStatus.DUE
    #: Attempts that count, and how many of them came before a person's last `retry`.
    attempts: int = 0
    forgiven: int = 0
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
    ending: str = ""
    error: str | None = None
    result: Any = NO_RESULT
    #: The fences of attempts that were given up on, and that may still be running somewhere.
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
        return self.attempts - self.forgiven - self.transient


@dataclass(slots=True)
class ApprovalRequest:
    """A step's request for an approval. `answer` is `granted`, `refused` or `expired`."""

    approval: str
    until: int | None
    answer: str | None = None
    by: str | None = None


@dataclass(slots=True)
class RunState:
    """A run, as of its first `length` entries."""

    length: int = 0
    latest: int = 0
    start: dict[str, Any] = field(default_factory=dict)
    deadline: int | None = None
    #: By `subject` and `name`, from the first attempt on.
    efforts: dict[tuple[str, str], StepState] = field(default_factory=dict)
    running: dict[tuple[str, str], StepState] = field(default_factory=dict)
    pivots: dict[str, StepState] = field(default_factory=dict)
    #: By the name of the step that asks; and answers that came first, by the approval's name.
    requests: dict[str, ApprovalRequest] = field(default_factory=dict)
    early: dict[str, JournalEntry] = field(default_factory=dict)
    #: The results of steps that a person has carried out by hand.
    resolved: dict[str, Any] = field(default_factory=dict)
    #: Why the run is to be undone. Once set, it only moves backward.
    cause: str | None = None
    compensating: bool = False
    ended: RunStatus | None = None
    #: While it needs attention: `[subject, name, step]` of each thing in the way, and why.
    stuck: list[list[str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: The `length` of the latest checkpoint.
    checkpointed: int = field(default=0, compare=False)

    @classmethod
    def of(cls, entries: Iterable[JournalEntry]) -> "RunState":
        progress = cls()
        for entry in entries:
            progress.apply(entry)
        return progress

    @property
    def status(self) -> RunStatus:
        if self.ended is not None:
            return self.ended
        if self.cause is not None:
            return RunStatus.COMPENSATING
        if not self.running and self.awaiting:
            return RunStatus.WAITING
        return RunStatus.RUNNING if self.efforts or self.requests else RunStatus.PENDING

    @property
    def awaiting(self) -> list[str]:
        """The approvals that are asked for and not answered."""
        if not self.requests or self.cause is not None:
            return []
        return [each.approval for each in self.requests.values() if each.answer is None]

    @property
    def trouble(self) -> list[str]:
        """Why the run is being undone, then what is stuck."""
        return self.errors or ([] if self.cause is None else [self.cause])

    @property
    def due(self) -> int | None:
        """When the first of the running attempts is overdue."""
        return min([effort.due for effort in self.running.values()]) if self.running else None

    @property
    def past_pivot(self) -> bool:
        return any(
            effort.stage is StepStatus.DONE or name in self.resolved
            for name, effort in self.pivots.items()
        )

    @property
    def committed(self) -> bool:
        """Whether a pivot has happened, or may have and is still being tried."""
        return bool(self.pivots) and (
            self.past_pivot
            or any(
                effort.stage is StepStatus.RUNNING
                or effort.ran
                or (effort.doubt and effort.stage != StepStatus.GAVE_UP)
                for effort in self.pivots.values()
            )
        )

    def gave_up_on(self, subject: str, name: str, fence: int) -> bool:
        """Whether that attempt was closed without its outcome, which has not come since."""
        effort = self.efforts.get((subject, name))
        return effort is not None and fence in effort.abandoned

    def results(self, steps: Mapping[str, str]) -> dict[str, Any]:
        """By step, and by the alternative that gave it. `steps` has the step of each option."""
        results = dict(self.resolved)
        for (subject, name), effort in self.efforts.items():
            if subject == STEP and effort.stage is StepStatus.DONE:
                results[name] = results[steps[name]] = effort.result
        return results

    def apply(self, entry: JournalEntry) -> None:
        self.length += 1
        self.latest = entry.at
        if entry.subject == RUN:
            self._apply_to_run(entry)
        elif entry.subject == APPROVAL:
            self._apply_to_approval(entry)
        elif entry.event == "started":
            self._begin(entry)
        elif entry.event == "late":
            self._note_late(entry)
        elif entry.event == "extended":
            self.running[entry.subject, entry.name or ""].due = entry.data["due"]
        else:
            self._conclude(entry)

    def _apply_to_run(self, entry: JournalEntry) -> None:
        event, data = entry.event, entry.data
        if event == "started":
            self.start = data
            self.deadline = entry.at + data["deadline"] if "deadline" in data else None
        elif event == "cancelled":
            self.cause = f"cancelled by {entry.by}" if entry.by else "cancelled"
            self._reopen()
            latest = entry.at + self.start["grace"]
            for effort in self.running.values():
                effort.due, effort.cutoff = min(effort.due, latest), latest
        elif event == "compensating":
            self.cause, self.compensating = data["cause"], True
        elif event in ("retried", "resolved"):
            for subject, name, step in self.stuck:
                if subject == UNDO:  # A worker that lacks the undo has not attempted it.
                    self.efforts.setdefault((UNDO, name), StepState())
                if event == "retried":
                    self._try_again(subject, name)
                elif subject == UNDO:
                    self.efforts[UNDO, name].stage = StepStatus.DONE
                else:
                    self.resolved[step] = data.get("result")
                    if name in self.pivots:
                        self.resolved[name] = data.get("result")
            self._reopen()
        elif event != "recovered":
            self.ended = RunStatus(event)
            self.stuck, self.errors = data.get("stuck", []), data.get("errors", [])

    def _try_again(self, subject: str, name: str) -> None:
        if subject == APPROVAL:
            del self.requests[name]
        else:
            effort = self.efforts[subject, name]
            effort.stage, effort.until, effort.forgiven = StepStatus.DUE, 0, effort.attempts
            effort.transient = 0

    def _reopen(self) -> None:
        self.ended, self.stuck, self.errors = None, [], []

    def _apply_to_approval(self, entry: JournalEntry) -> None:
        approval = entry.data["approval"]
        if entry.name is None:
            self.early[approval] = entry
        elif entry.event == "requested":
            request = self.requests[entry.name] = ApprovalRequest(approval, entry.data.get("until"))
            if (answer := self.early.pop(approval, None)) is not None:
                request.answer, request.by = answer.event, answer.by
        else:
            request = self.requests[entry.name]
            request.answer, request.by = entry.event, entry.by

    def _begin(self, entry: JournalEntry) -> None:
        key, data = (entry.subject, entry.name or ""), entry.data
        effort = self.efforts.get(key) or self.efforts.setdefault(key, StepState())
        effort.stage, effort.attempts, effort.fence = (
            StepStatus.RUNNING,
            data["attempt"],
            self.length,
        )
        effort.due, effort.cutoff, effort.awaited = data["due"], None, True
        self.running[key] = effort
        effort.undoable |= "undoable" in data
        if "pivot" in data:
            self.pivots[key[1]] = effort

    def _conclude(self, entry: JournalEntry) -> None:
        key, event, data = (entry.subject, entry.name or ""), entry.event, entry.data
        effort = self.efforts[key]
        if event == "retrying":
            effort.stage, effort.until = StepStatus.DUE, data["until"]
            effort.transient += "transient" in data
            effort.awaited = data.get("awaited", True)
            return
        if event == "gave_up":
            effort.stage = StepStatus.GAVE_UP
            # Whoever wrote that `failed` entry has gone on as if there was no effect.
            if effort.doubt_is_assumed:
                effort.doubt = effort.doubt_is_assumed = False
            return
        del self.running[key]
        effort.ending = event
        if event == "succeeded":
            effort.stage, effort.result = StepStatus.DONE, data.get("result")
        elif event in ("postponed", "interrupted"):
            effort.stage, effort.until = StepStatus.DUE, data.get("until", 0)
            effort.attempts -= 1
        else:
            effort.stage, effort.error = StepStatus.ENDED, data["error"]
            effort.ran = "ran" in data
        effort.postponements = effort.postponements + 1 if event == "postponed" else 0
        if event in ("timed_out", "lost", "interrupted"):
            effort.abandoned |= {effort.fence}
            effort.doubt, effort.doubt_is_assumed = True, False
        elif event == "failed":
            _weigh_failure(effort, data)
        elif "doubt" in data:
            effort.doubt, effort.doubt_is_assumed = True, False
        if effort.outdated:
            self._start_over(key[1])

    def _note_late(self, entry: JournalEntry) -> None:
        name = entry.name or ""
        effort = self.efforts[entry.subject, name]
        effort.abandoned -= {entry.data["fence"]}
        if entry.subject != STEP:
            return
        effort.late_result = entry.data.get("result", effort.late_result)
        # The late attempt may have landed after any undo that has begun by now.
        undo = self.efforts.get((UNDO, name))
        if undo is not None and undo.stage is StepStatus.RUNNING:
            undo.outdated = True
        elif undo is not None:
            self._start_over(name)
            self._reopen()
        elif name in self.pivots and "result" in entry.data and name not in self.resolved:
            # It did happen. Unless the run keeps it, an undo is owed even if there is none to run.
            self.efforts[UNDO, name] = StepState()
            if effort.stage is not StepStatus.DONE and (
                self.cause or self.ended is RunStatus.COMPLETED
            ):
                self._reopen()

    def _start_over(self, name: str) -> None:
        before = self.efforts[UNDO, name]
        self.efforts[UNDO, name] = StepState(round=before.round + 1, abandoned=before.abandoned)


def _weigh_failure(effort: StepState, data: dict[str, Any]) -> None:
    """Update the doubt with a `failed` entry. See `entries` for the values of its `doubt`."""
    if effort.late_result is not NO_RESULT:
        effort.doubt, effort.doubt_is_assumed = True, False
    elif "doubt" not in data:
        effort.doubt_is_assumed |= not effort.doubt
        effort.doubt = True
    else:
        effort.doubt = effort.doubt if data["doubt"] is None else data["doubt"]
        effort.doubt_is_assumed = False


class JournalDraft:
    """New entries for a run, all of one moment and author. Each changes `progress` at once."""

    __slots__ = ("base", "by", "entries", "now", "progress")

    def __init__(self, progress: RunState, now: int, by: str | None) -> None:
        self.progress, self.by = progress, by
        self.now = max(now, progress.latest)
        #: The length of the journal that these entries follow.
        self.base = progress.length
        self.entries: list[JournalEntry] = []

    def write(self, subject: str, event: str, name: str | None = None, /, **data: Any) -> None:
        entry = JournalEntry(self.now, subject, event, name, self.by, data)
        self.entries.append(entry)
        self.progress.apply(entry)

    def time_out_overdue(self) -> None:
        for (subject, name), effort in list(self.progress.running.items()):
            if effort.due <= self.now:
                self.time_out(subject, name)

    def time_out(self, subject: str, name: str) -> None:
        self.write(subject, "timed_out", name, error="it did not finish in time")
