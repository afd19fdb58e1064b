"""`Children`: what a workflow run knows about the child runs of one of its steps.

It is a part of the parent's `RunState`, and is computed from the parent's journal.

A *child* is a run that a step starts: a run of another workflow, or one item of a fan-out. The
parent learns about a child only from its reports, and changes it only with commands. See
`messages`. Applying an entry takes the same time however many children there are.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from seawall.work.workflow.entries import ChildCommand, EntryData, JournalEntry


class ChildStatus(StrEnum):
    """The status of a child, as its parent sees it. The values are stored in journals."""

    RUNNING = "running"
    COMPLETED = "completed"
    #: It needs attention, and is not being undone.
    STUCK = "needs_attention"
    UNDOING = "compensating"
    #: It needs attention while it is being undone.
    STUCK_UNDOING = "stuck_compensating"
    UNDONE = "compensated"
    #: It has ended, and a person has replaced its outcome.
    REPLACED = "replaced"


@dataclass(slots=True)
class Child:
    """One child. `index` is the position of its input in the step's list."""

    index: int
    status: ChildStatus = ChildStatus.RUNNING
    #: The number of the latest command. A report from before the child saw it is out of date.
    command: int = 0
    is_cancelled: bool = False
    is_replaced: bool = False
    result: Any = None
    errors: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Children:
    """The children of one step. A child's *number* is its position in `started`.

    The number is also its index, except for a child that a person's `retry` has started in place
    of one that failed.
    """

    inputs: list[Any]
    started: list[Child] = field(default_factory=list)
    #: The numbers of the children that have each status, in the order in which they got it.
    by_status: dict[ChildStatus, dict[int, None]] = field(
        default_factory=lambda: {status: {} for status in ChildStatus}
    )
    #: The numbers of the children that are past a pivot.
    past_pivot: set[int] = field(default_factory=set)
    #: The indexes whose child failed, and has to be started again.
    restarts: list[int] = field(default_factory=list)
    #: By index: the results that a person has given for children that failed.
    resolved: dict[int, Any] = field(default_factory=dict)
    #: A person's command and its result, until it is passed on to the children that are stuck.
    pending: tuple[ChildCommand, Any] | None = None

    def having(self, *statuses: ChildStatus) -> list[int]:
        """Return the numbers of the children that have one of `statuses`."""
        return [number for status in statuses for number in self.by_status[status]]

    def count(self, *statuses: ChildStatus) -> int:
        """Return how many children have one of `statuses`."""
        return sum(len(self.by_status[status]) for status in statuses)

    def counts(self) -> dict[str, int]:
        """Return how many children have each status of a run. `pending` ones have not started."""
        found = Counter({str(status): self.count(status) for status in ChildStatus})
        found["needs_attention"] += found.pop(ChildStatus.STUCK_UNDOING)
        found["pending"] = self.unstarted
        found["completed"] += len(self.resolved)
        del found[ChildStatus.REPLACED]
        return dict(+found)

    @property
    def unstarted(self) -> int:
        """How many children are still to be started."""
        return max(len(self.inputs) - len(self.started), 0) + len(self.restarts)

    @property
    def active(self) -> int:
        """How many children are running or being undone."""
        return self.count(ChildStatus.RUNNING, ChildStatus.UNDOING)

    @property
    def stuck(self) -> list[int]:
        """The numbers of the children that need attention."""
        return self.having(ChildStatus.STUCK, ChildStatus.STUCK_UNDOING)

    @property
    def has_failed(self) -> bool:
        """Whether a child is undone, or is being undone."""
        return self.count(ChildStatus.UNDOING, ChildStatus.STUCK_UNDOING, ChildStatus.UNDONE) > 0

    @property
    def is_complete(self) -> bool:
        """Whether every input has its result."""
        return self.count(ChildStatus.COMPLETED) + len(self.resolved) == len(self.inputs)

    def results(self) -> list[Any]:
        """Return the result for each input, in order. A child that replaces another comes later."""
        found = {child.index: child.result for child in self.started} | self.resolved
        return [found[index] for index in range(len(self.inputs))]

    def apply(self, entry: JournalEntry, position: int) -> None:
        """Update the children with the journal's entry at `position`."""
        if entry.event == "started":
            for _ in entry.data["numbers"]:
                number = len(self.started)
                index = number if number < len(self.inputs) else self.restarts.pop(0)
                self.started.append(Child(index))
                self.by_status[ChildStatus.RUNNING][number] = None
        elif entry.event == "told":
            self._apply_command(entry.data["command"], entry.data["numbers"], position)
        else:
            self._apply_report(entry.data)

    def repair(self, command: ChildCommand, result: Any, is_undoing: bool) -> None:
        """Apply a person's `retry` or `resolve` of the parent."""
        self.pending = command, result
        if not is_undoing:
            for number in self.having(ChildStatus.UNDONE):
                index = self._replace(number).index
                if command == "retry":
                    self.restarts.append(index)
                else:
                    self.resolved[index] = result
        elif command == "resolve":
            for number in self.past_pivot & self.by_status[ChildStatus.COMPLETED].keys():
                self._replace(number)

    def _replace(self, number: int) -> Child:
        self._set_status(number, ChildStatus.REPLACED)
        self.past_pivot.discard(number)
        self.started[number].is_replaced = True
        return self.started[number]

    def _apply_command(self, command: ChildCommand, numbers: list[int], position: int) -> None:
        if command != "undo":
            self.pending = None
        for number in numbers:
            child = self.started[number]
            child.command = position
            child.is_cancelled |= command == "undo"
            is_forward = child.status in (ChildStatus.RUNNING, ChildStatus.STUCK)
            self._set_status(number, ChildStatus.RUNNING if is_forward else ChildStatus.UNDOING)

    def _apply_report(self, data: EntryData) -> None:
        """Update a child's status, result and errors from its report."""
        number, status = data["number"], ChildStatus(data["status"])
        child = self.started[number]
        if child.is_replaced and status in (ChildStatus.COMPLETED, ChildStatus.UNDONE):
            status = ChildStatus.REPLACED
        self._set_status(number, status)
        child.errors = data.get("errors", [])
        if status is ChildStatus.COMPLETED:
            child.result = data.get("result")
        if "past_pivot" in data and not child.is_replaced:
            self.past_pivot.add(number)
        else:
            self.past_pivot.discard(number)

    def _set_status(self, number: int, status: ChildStatus) -> None:
        child = self.started[number]
        del self.by_status[child.status][number]
        child.status = status
        self.by_status[status][number] = None
