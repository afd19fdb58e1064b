"""`RunState`: the state of a workflow run, computed by applying its journal's entries in order.

`entries.py` lists them. The state needs neither the workflow's code nor a database, so workers and
operators' commands all compute the same one. An outcome is *late* if it comes after its attempt was
recorded as timed out or lost. Times are nanoseconds since the epoch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, Unpack

from seawall.work.workflow.children import Children, ChildStatus
from seawall.work.workflow.entries import (
    APPROVAL,
    CHILDREN,
    ITEMS,
    RUN,
    SIGNAL,
    STEP,
    TIMER,
    UNDO,
    ChildCommand,
    EntryData,
    EntryEvent,
    JournalEntry,
    RunStatus,
    Subject,
)
from seawall.work.workflow.step_state import StepState, StepStatus
from seawall.work.workflow.waits import Waits

#: Identifies a step, an undo or another of a step's functions: its `subject` and its `name`.
ActionKey: TypeAlias = tuple[Subject, str]

_MAX_NAME_IN_ID = 100


@dataclass(slots=True)
class RunState:
    """The state of a run after the first `length` entries of its journal.

    Only `apply` changes it. A new field must also survive `checkpoints`, which stores it as JSON.
    """

    length: int = 0
    #: The time of the last entry.
    latest: int = 0
    #: The data of the run's `started` entry.
    start: EntryData = field(default_factory=EntryData)
    #: Whether this is the run of one item of a fan-out.
    is_item: bool = False
    #: When the run may begin, and when it has to be done.
    begins_at: int = 0
    deadline: int | None = None
    #: By `subject` and `name`, from the first attempt on.
    step_states: dict[ActionKey, StepState] = field(default_factory=dict)
    running: dict[ActionKey, StepState] = field(default_factory=dict)
    pivots: dict[str, StepState] = field(default_factory=dict)
    waits: Waits = field(default_factory=Waits)
    #: By the name of their step, from when the list of their inputs is known.
    children: dict[str, Children] = field(default_factory=dict)
    #: Of a child run: the number of its parent's latest command, and why the parent cancels it.
    command: int = 0
    parent_cause: str | None = None
    #: Of a child run: the status, `past_pivot` and `command` of its latest report.
    reported: tuple[str, bool, int] = (ChildStatus.RUNNING, False, 0)
    #: Whether the run has ever completed. A late result can open it again.
    has_completed: bool = False
    #: The results of steps that a person has carried out by hand.
    resolved: dict[str, Any] = field(default_factory=dict)
    #: Why the run is to be undone. Once this is set, no further step starts.
    cause: str | None = None
    compensating: bool = False
    ended: RunStatus | None = None
    #: While it needs attention: `[subject, name, step]` of each thing that is stuck, and why.
    stuck: list[list[Any]] = field(default_factory=list)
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
        if not (self.waits.requests or self.waits.timers):
            return RunStatus.RUNNING if self.step_states else RunStatus.PENDING
        is_working = self.running or any(each.active for each in self.children.values())
        return RunStatus.WAITING if self.waits.is_waiting and not is_working else RunStatus.RUNNING

    @property
    def awaiting(self) -> list[str]:
        """The signals and approvals that steps wait for."""
        return self.waits.awaited if self.waits.requests and self.cause is None else []

    @property
    def depth(self) -> int:
        """How many parents are above this run."""
        return self.start["parent"]["depth"] if "parent" in self.start else 0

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
        """Whether a pivot has succeeded or was resolved by a person, here or in a child."""
        if not (self.pivots or self.children):
            return False
        return any(each.past_pivot for each in self.children.values()) or any(
            step_state.status is StepStatus.DONE or name in self.resolved
            for name, step_state in self.pivots.items()
        )

    @property
    def moves_only_forward(self) -> bool:
        """Whether a failure must not undo the run: it is past a pivot, or its fan-out is."""
        return self.past_pivot or (self.is_item and self.start["parent"]["past_pivot"])

    @property
    def committed(self) -> bool:
        """Whether the run must not be undone: a pivot has happened, or is in doubt and retried."""
        return self.past_pivot or any(
            step_state.status is StepStatus.RUNNING
            or step_state.ran
            or (step_state.doubt and step_state.status != StepStatus.GAVE_UP)
            for step_state in self.pivots.values()
        )

    def child_id(self, name: str, number: int) -> str:
        """Return the run id of a child of the step `name`. No other run has it.

        The ids of one step's children are in order, which keeps their rows together in the indexes.
        """
        return f"{name[:_MAX_NAME_IN_ID]}-{self._derive(f'{CHILDREN}:{name}')[:20]}-{number:05}"

    def child_nonce(self, name: str, number: int) -> str:
        """Return the nonce of a child of the step `name`, from which its keys are derived."""
        return self._derive(f"child:{number}:{name}")

    def _derive(self, text: str) -> str:
        """Derive a value from the nonce. Unfinished runs depend on this, so never change it."""
        from uuid import UUID, uuid5

        return uuid5(UUID(self.start["nonce"]), text).hex

    def gave_up_on(self, subject: Subject, name: str, fence: int) -> bool:
        """Whether the attempt `fence` was recorded as timed out or lost, with no outcome since."""
        step_state = self.step_states.get((subject, name))
        return step_state is not None and fence in step_state.abandoned

    def results(self, step_of: Mapping[str, str]) -> dict[str, Any]:
        """Return the results by step and by alternative. `step_of` maps options to their steps."""
        return {name: self.result_of(source) for name, source in self.sources(step_of).items()}

    def result_of(self, name: str) -> Any:
        """Return the result of a step or an alternative that has succeeded or was resolved."""
        step_state = self.step_states.get((STEP, name))
        if step_state is not None and step_state.status is StepStatus.DONE:
            return step_state.result
        return self.resolved[name]

    def sources(self, step_of: Mapping[str, str]) -> dict[str, str]:
        """Return, for each key of `results`, the step or alternative that has that result."""
        sources = {name: name for name in self.resolved}
        for (subject, name), step_state in self.step_states.items():
            if subject == STEP and step_state.status is StepStatus.DONE:
                sources[name] = sources[step_of[name]] = name
        return sources

    def apply(self, entry: JournalEntry) -> None:
        """Update the state with the journal's next entry."""
        self.length += 1
        self.latest = entry.at
        if entry.subject == RUN:
            self._apply_to_run(entry)
        elif entry.subject in (APPROVAL, SIGNAL, TIMER):
            self.waits.apply(entry)
        elif entry.subject == CHILDREN:
            self._apply_to_children(entry)
        elif entry.event == "started":
            self._apply_started(entry)
        elif entry.event == "late":
            self._apply_late(entry)
        elif entry.event == "extended":
            self.running[entry.subject, entry.name or ""].due = entry.data["due"]
        else:
            self._apply_outcome(entry)

    def _apply_to_run(self, entry: JournalEntry) -> None:
        """Apply an entry about the run as a whole, such as its start or its cancellation."""
        event, data = entry.event, entry.data
        if event == "started":
            self.start, self.begins_at = data, entry.at + data.get("delay", 0)
            self.is_item = "parent" in data and data["parent"]["item"]
            self.deadline = self.begins_at + data["deadline"] if "deadline" in data else None
        elif event == "cancelled":
            self.cause = data.get("cause", f"cancelled by {entry.by}" if entry.by else "cancelled")
            self._reopen()
            latest = entry.at + self.start["grace"]
            for step_state in self.running.values():
                step_state.due, step_state.cutoff = min(step_state.due, latest), latest
        elif event == "compensating":
            self.cause, self.compensating = data["cause"], True
        elif event in ("retried", "resolved"):
            for subject, name, step in self.stuck:
                self._repair(subject, name, step, entry)
            self._reopen()
        elif event == "told":
            self.command, self.parent_cause = data["number"], data.get("cause", self.parent_cause)
        elif event == "reported":
            self.reported = data["status"], "past_pivot" in data, self.command
        elif event != "recovered":
            self.ended = RunStatus(event)
            self.has_completed |= event == "completed"
            self.stuck, self.errors = data.get("stuck", []), data.get("errors", [])

    def _repair(self, subject: Subject, name: str, step: str, entry: JournalEntry) -> None:
        """Apply a person's `retried` or `resolved` entry to one thing that is stuck."""
        is_retry, result = entry.event == "retried", entry.data.get("result")
        if subject == UNDO:  # A worker that lacks the undo has not attempted it.
            self.step_states.setdefault((UNDO, name), StepState())
        if subject == CHILDREN:
            command: ChildCommand = "retry" if is_retry else "resolve"
            self.children[name].repair(command, result, is_undoing=self.cause is not None)
        elif is_retry and subject in (APPROVAL, SIGNAL):
            del self.waits.requests[name]
        elif is_retry:
            step_state = self.step_states[subject, name]
            step_state.status, step_state.until = StepStatus.DUE, 0
            step_state.attempts_before_retry, step_state.transient = step_state.attempts, 0
        elif subject == UNDO:
            self.step_states[UNDO, name].status = StepStatus.DONE
        else:
            self.resolved[step] = result
            if name in self.pivots:
                self.resolved[name] = result

    def _reopen(self) -> None:
        """Let a run that has ended go on."""
        self.ended, self.stuck, self.errors = None, [], []

    def _apply_to_children(self, entry: JournalEntry) -> None:
        name = entry.name or ""
        children = self.children[name]
        if entry.event == "succeeded":
            results = children.results()
            result = results if entry.data["each"] else results[0]
            self.step_states[STEP, name] = StepState(StepStatus.DONE, result=result)
            return
        children.apply(entry, self.length)
        # A person or a late result can change a child after its parent has ended.
        self._reopen()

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
        """Apply an entry that ends an attempt, or that decides about its retry."""
        key, event, data = (entry.subject, entry.name or ""), entry.event, entry.data
        step_state = self.step_states[key]
        if event == "retrying":
            step_state.status, step_state.until = StepStatus.DUE, data["until"] or 0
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
            if entry.subject == ITEMS:
                self.children[key[1]], step_state.result = Children(data["result"]), None
        elif event in ("postponed", "interrupted"):
            step_state.status, step_state.until = StepStatus.DUE, data.get("until") or 0
            step_state.awaited = data.get("awaited", True)
            step_state.attempts -= 1
        else:
            step_state.status, step_state.error = StepStatus.ENDED, data["error"]
            step_state.ran = "ran" in data
        was_refused = event == "postponed" and "later" not in data
        step_state.postponements = step_state.postponements + 1 if was_refused else 0
        if event in ("timed_out", "lost", "interrupted"):
            step_state.abandoned |= {step_state.fence}
            step_state.doubt, step_state.doubt_is_assumed = True, False
        elif event == "failed":
            step_state.update_doubt(data)
        elif "doubt" in data:
            step_state.doubt, step_state.doubt_is_assumed = True, False
        if step_state.outdated:
            self._restart_undo(key[1])

    def _apply_late(self, entry: JournalEntry) -> None:
        """Apply a late outcome. If the step's undo has begun, the undo has to run again."""
        name = entry.name or ""
        step_state = self.step_states[entry.subject, name]
        step_state.abandoned -= {entry.data.get("fence")}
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


class JournalDraft:
    """New entries for a run, all with one time and author. Each is applied to `state` at once."""

    def __init__(self, state: RunState, now: int, by: str | None) -> None:
        self.state, self.by = state, by
        self.now = max(now, state.latest)
        #: The length of the journal that these entries follow.
        self.base = state.length
        self.entries: list[JournalEntry] = []

    def write(
        self,
        subject: Subject,
        event: EntryEvent,
        name: str | None = None,
        /,
        **data: Unpack[EntryData],
    ) -> None:
        """Add an entry, and apply it."""
        entry = JournalEntry(self.now, subject, event, name, self.by, data)
        self.entries.append(entry)
        self.state.apply(entry)

    def time_out(self, subject: Subject, name: str) -> None:
        """Close the running attempt at `name` as timed out."""
        self.write(subject, "timed_out", name, error="it did not finish in time")
