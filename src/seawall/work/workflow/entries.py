"""What a journal is made of. This is a stored format: add to it, and change nothing.

| `subject` | `event`, with its `data` |
|---|---|
| `run` | `started` (input, nonce, grace, deadline, metadata), `cancelled` (reason), `recovered` |
| | (reason, stand_in), `compensating` (cause), `completed`, `compensated`, `needs_attention` |
| | (stuck, errors), `retried` (reason), `resolved` (reason, result) |
| `step`, `undo`, | `started` (attempt, due, pivot), `succeeded` (result), `failed` (error, |
| `condition` | traceback, doubt, ran), `timed_out`, `lost`, `interrupted`, `postponed` (error, |
| | until, doubt), `retrying` (until, transient, awaited), `gave_up`, `extended` (due), |
| | `late` (fence, result or error) |
| `approval` | `requested` (approval, until, answered), `granted`, `refused` |
| | (approval, reason), `expired` (approval) |

Times are the store's, in nanoseconds since the epoch.

The `doubt` of a `failed` entry is true if the attempt may have taken effect, null if it did not,
and false if no attempt so far did. Without the key, the release that wrote the entry could not
tell. `ran` marks a step that returned a result which cannot be stored. A step's `started` entry
has `undoable` if its worker had an undo for it.

To add an event, list it here and in `EntryEvent`, apply it in `state`, write it in `decider` or
`commands`, describe it in `records`, and, if listeners need it, emit it in `dispatcher`.
"""

from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeAlias

RUN, STEP, UNDO, CONDITION, APPROVAL = "run", "step", "undo", "condition", "approval"

#: Every `event` in the table. The type checker rejects any other, in a write or in a comparison.
EntryEvent: TypeAlias = (
    Literal["started", "cancelled", "recovered", "compensating", "completed", "compensated"]
    | Literal["needs_attention", "retried", "resolved"]
    | Literal["succeeded", "failed", "timed_out", "lost", "interrupted", "postponed"]
    | Literal["retrying", "gave_up", "extended", "late"]
    | Literal["requested", "granted", "refused", "expired"]
)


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
    subject: str
    event: EntryEvent
    name: str | None
    by: str | None
    data: dict[str, Any]
