"""Messages: how a user's signals reach a run, and how a parent run and its children talk.

A worker calls `receive` for each message that waits for a run that it has claimed.

| `kind` | From | `name` | `data` |
|---|---|---|---|
| `signal` | a user | the signal | the user's data |
| `report` | a child | the parent's step | that of the parent's `reported` entry, and `seen` |
| `command` | a parent | `undo`, `retry` or `resolve` | that of the child's `told` entry |

A report's `seen` is the number of the latest command that the child has received.

A message is stored in the commit that causes it, and is removed in the commit that writes it to the
journal. So it takes effect exactly once. This is a stored format.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from seawall.work.workflow import commands
from seawall.work.workflow.entries import CHILDREN, RUN, SIGNAL, EntryData, RunStatus
from seawall.work.workflow.errors import RunConflict
from seawall.work.workflow.state import JournalDraft

REPORT, COMMAND = "report", "command"


class Message(NamedTuple):
    """A message to a run. A signal with the `key` of an earlier one is never stored."""

    kind: str
    name: str
    data: Any
    sender: str | None = None
    key: str | None = None


def receive(draft: JournalDraft, message: Message) -> None:
    """Write the entries for a message that the run takes."""
    if message.kind == REPORT:
        _receive_report(draft, message)
        return
    writer, draft.by = draft.by, message.sender
    if message.kind == SIGNAL:
        data: EntryData = {"signal": message.name, "data": message.data, "key": message.key}
        if draft.state.cause is not None or draft.state.ended is RunStatus.COMPLETED:
            data["late"] = True
        draft.write(SIGNAL, "received", **data)
    else:
        _receive_command(draft, message)
    draft.by = writer


def _receive_report(draft: JournalDraft, message: Message) -> None:
    data = dict(message.data)
    child = draft.state.children[message.name].started[data["number"]]
    # A child answers every command with another report.
    if data.pop("seen") >= child.command:
        draft.write(CHILDREN, "reported", message.name, **data)


def _receive_command(draft: JournalDraft, message: Message) -> None:
    data = dict(message.data)
    result = data.pop("result", None)
    draft.write(RUN, "told", **data)
    # A person may have repaired the child itself in the meantime.
    with suppress(RunConflict):
        if message.name == "retry":
            commands.retry(draft, "the parent was retried")
        elif message.name == "resolve":
            result = result if commands.takes_result(draft.state) else None
            commands.resolve(draft, "the parent was resolved", result)
