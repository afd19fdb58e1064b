"""The format of a run's journal. This is a stored format: add to it, and change nothing.

A run's journal is the append-only list of *entries* that record what has happened to it. Each entry
has a subject, an event and some data:

| `subject` | `event`, with its `data` |
|---|---|
| `run` | `started` (input, nonce, grace, deadline, delay, metadata, parent), `cancelled` |
| | (reason, cause), `recovered` (reason, stand_in), `compensating` (cause), `completed`, |
| | `compensated` (unused), `needs_attention` (stuck, errors), `retried` (reason), `resolved` |
| | (reason, result); in a child: `told` (command, number, cause), `reported` (status, past_pivot) |
| `step`, `undo`, | `started` (attempt, due, pivot), `succeeded` (result), `failed` (error, |
| `condition`, | traceback, doubt, ran), `timed_out`, `lost`, `interrupted`, `postponed` (error, |
| `delay`, `items` | until, doubt, later, awaited), `retrying` (until, transient, awaited), |
| | `gave_up`, |
| | `extended` (due), `late` (fence, result or error; or leftover) |
| `approval` | `requested` (approval, until, answered), `granted`, `refused` |
| | (approval, reason, data), `expired` (approval) |
| `signal` | `requested` (signal, until, answered), `received` (signal, data, key, late), |
| | `expired` (signal) |
| `timer` | `started` (until), `fired` |
| `children` | `started` (numbers), `told` (command, numbers, result), `reported` (number, |
| | status, past_pivot, result, errors), `succeeded` (each) |

`condition`, `delay` and `items` are attempts at the functions that a step has as `when=`, as
`delay=`, and as `each=` or `input=`. The result of `items` is the list of its children's inputs.

A run's `nonce` is a random value, so it differs from that of an earlier run with the same id. Its
`grace` is how long a running attempt may continue after the run is cancelled. An attempt's
`fence` is the position of its `started` entry. Times are the store's, in nanoseconds since the
epoch.

The `doubt` of a `failed` entry is true if the attempt may have taken effect, null if it did not,
and false if no attempt so far did. Without the key, the release that wrote the entry could not
tell. `ran` marks a step that returned a result which cannot be stored, or that cannot load a stored
value. Either one needs a person. A step's `started` entry has `undoable`
if its worker had an undo for it.

To add an event, list it here and in `EntryEvent` and `EntryData`, apply it in `state`, write it in
`decider` or `commands`, describe it in `timeline`, and, if listeners need it, emit it in
`dispatcher`.
"""

from enum import StrEnum
from typing import Any, Final, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

Subject: TypeAlias = (
    Literal["run", "step", "undo", "condition", "delay", "items"]
    | Literal["approval", "signal", "timer", "children"]
)
RUN: Final = "run"
STEP: Final = "step"
UNDO: Final = "undo"
CONDITION: Final = "condition"
DELAY: Final = "delay"
ITEMS: Final = "items"
APPROVAL: Final = "approval"
SIGNAL: Final = "signal"
TIMER: Final = "timer"
CHILDREN: Final = "children"

#: Every `event` in the table. The type checker rejects any other, in a write or in a comparison.
EntryEvent: TypeAlias = (
    Literal["started", "cancelled", "recovered", "compensating", "completed", "compensated"]
    | Literal["needs_attention", "retried", "resolved"]
    | Literal["succeeded", "failed", "timed_out", "lost", "interrupted", "postponed"]
    | Literal["retrying", "gave_up", "extended", "late"]
    | Literal["requested", "granted", "refused", "expired", "received", "fired"]
    | Literal["told", "reported"]
)
ChildCommand: TypeAlias = Literal["undo", "retry", "resolve"]


class ParentLink(TypedDict):
    """Where a child run comes from. `depth` counts its ancestors. An item is not a level."""

    workflow: str
    id: str
    step: str
    number: int
    index: int
    depth: int
    #: Whether it is an item of a fan-out. If so, the parent's nonce and state at its start follow.
    item: bool
    nonce: NotRequired[str]
    past_pivot: NotRequired[bool]


class EntryData(TypedDict, total=False):
    """The fields of entries. The type checker rejects any other name or type.

    A field of the type `Literal[True]` is either true or left out.
    """

    # The start of a run.
    input: Any
    nonce: str
    grace: int
    deadline: int
    delay: int
    priority: int
    partition: str
    tags: dict[str, str]
    scheduled_for: int
    tz: str
    metadata: dict[str, str]
    parent: ParentLink
    # The rest of a run's own entries. Each of `stuck` is a subject, a name and a step.
    reason: str | None
    cause: str
    #: Whether a worker that is not the elected supervisor recovered the run.
    stand_in: bool
    stuck: list[list[Any]]
    errors: list[str]
    #: The names of the signals that came in time, and that no step took.
    unused: list[str]
    # Attempts.
    attempt: int
    #: When the attempt's time limit ends.
    due: int
    pivot: Literal[True]
    undoable: Literal[True]
    result: Any
    error: str
    traceback: str
    doubt: bool | None
    ran: Literal[True]
    #: The function raised `Later`, to be called again.
    later: Literal[True]
    #: When the next attempt may start, or when a wait or a timer ends.
    until: int | None
    transient: Literal[True]
    #: Whether `Worker.run_until_idle` waits for the next attempt.
    awaited: bool
    fence: int
    #: What ended late is a call that the step left running, and not the attempt itself.
    leftover: Literal[True]
    # Signals and approvals.
    approval: str
    signal: str
    #: Whether the signal or the answer had come before the step asked for it.
    answered: bool
    data: Any
    key: str | None
    #: The signal came too late for any step to take it.
    late: Literal[True]
    # Parents and children. `told` records a command (`messages.py`). `children.py` explains the
    # numbers of children and of commands.
    command: ChildCommand
    number: int
    numbers: list[int]
    status: str
    past_pivot: Literal[True]
    #: Whether the step's result is the list of its children's results, and not a single one.
    each: bool


class RunStatus(StrEnum):
    """The status of a run. The last three change only if a person or a late result changes them."""

    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    COMPENSATING = "compensating"
    COMPLETED = "completed"
    COMPENSATED = "compensated"
    NEEDS_ATTENTION = "needs_attention"

    @property
    def is_final(self) -> bool:
        """Whether no worker has anything left to do."""
        return self in ("completed", "compensated", "needs_attention")


class JournalEntry(NamedTuple):
    """One entry of a journal. `name` is the step or alternative that it concerns, if any.

    `at` is the store's time, and `by` is the worker or the person who wrote the entry.
    """

    at: int
    subject: Subject
    event: EntryEvent
    name: str | None
    by: str | None
    data: EntryData
