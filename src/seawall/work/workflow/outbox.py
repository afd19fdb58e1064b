"""Finds the child runs to start and the messages to send, from a run's new journal entries.

A worker calls `collect`, and stores the result in the same commit as the entries. So a child starts
exactly once. A parent sends *commands* to its children, and a child sends *reports* of its status.
"""

from typing import Any, NamedTuple

from seawall.core.durations import nanos
from seawall.work.workflow.children import ChildStatus
from seawall.work.workflow.entries import CHILDREN, RUN, EntryData, JournalEntry, ParentLink
from seawall.work.workflow.messages import COMMAND, REPORT, Message
from seawall.work.workflow.plan import Plan, result_of
from seawall.work.workflow.state import JournalDraft, RunState

_MAX_REPORTED_ERRORS = 5


class NewChild(NamedTuple):
    """A child run to start. `task` identifies its plan, and `start` is its first entry's data."""

    workflow: str
    id: str
    task: str
    start: EntryData


class Outbox(NamedTuple):
    """The runs to start, and the messages to send, each after its target's workflow and run id."""

    children: list[NewChild]
    messages: list[tuple[str, str, Message]]


def collect(plan: Plan, workflow: str, run_id: str, draft: JournalDraft) -> Outbox:
    """Return what the entries of `draft` start and send."""
    state, outbox = draft.state, Outbox([], [])
    for position, entry in enumerate(draft.entries, draft.base + 1):
        if entry.subject == RUN and entry.event == "reported":
            parent = state.start["parent"]
            outbox.messages.append((parent["workflow"], parent["id"], _report(plan, state, entry)))
        elif entry.subject == CHILDREN and entry.event == "started":
            outbox.children.extend(
                _new_child(plan, workflow, run_id, state, entry.name or "", number)
                for number in entry.data["numbers"]
            )
        elif entry.subject == CHILDREN and entry.event == "told":
            name, command = entry.name or "", _command(state, entry, position)
            child = plan.child_specs[name].workflow
            target = workflow if child is None else child.name
            outbox.messages.extend(
                (target, state.child_id(name, number), command) for number in entry.data["numbers"]
            )
    return outbox


def _new_child(
    plan: Plan, workflow: str, run_id: str, state: RunState, name: str, number: int
) -> NewChild:
    """Return the child `number` of the step `name`, with the data of its first entry."""
    children, child = state.children[name], plan.child_specs[name].workflow
    index = children.started[number].index
    link: ParentLink = {
        "workflow": workflow,
        "id": run_id,
        "step": name,
        "number": number,
        "index": index,
        "depth": state.depth + (child is not None),
        "item": child is None,
    }
    start: EntryData = {
        "input": children.inputs[index],
        "nonce": state.child_nonce(name, number),
        "grace": state.start["grace"],
        "parent": link,
    }
    if "metadata" in state.start:
        start["metadata"] = state.start["metadata"]
    new_id = state.child_id(name, number)
    if child is None:
        link["nonce"], link["past_pivot"] = state.start["nonce"], state.past_pivot
        return NewChild(workflow, new_id, plan.task, start)
    if "scheduled_for" in state.start:
        start["scheduled_for"] = state.start["scheduled_for"]
    if "tz" in state.start:
        start["tz"] = state.start["tz"]
    start["grace"] = nanos(child.settings.lease)
    if child.settings.deadline is not None:
        start["deadline"] = nanos(child.settings.deadline)
    return NewChild(child.name, new_id, child.plan_version.plan.task, start)


def _command(state: RunState, entry: JournalEntry, position: int) -> Message:
    """Return the message for a `told` entry. The entry's `position` is the command's number."""
    command = entry.data["command"]
    data: dict[str, Any] = {"command": command, "number": position}
    if command == "undo":
        data["cause"] = state.cause
    elif command == "resolve":
        data["result"] = entry.data.get("result")
    return Message(COMMAND, command, data)


def _report(plan: Plan, state: RunState, entry: JournalEntry) -> Message:
    """Return the message for a child's `reported` entry, with its result or its errors."""
    parent, status = state.start["parent"], entry.data["status"]
    data: dict[str, Any] = {"number": parent["number"], "status": status, "seen": state.command}
    if "past_pivot" in entry.data:
        data["past_pivot"] = True
    if status == ChildStatus.COMPLETED:
        data["result"] = result_of(plan.outline, state)
    elif state.trouble:
        data["errors"] = state.trouble[:_MAX_REPORTED_ERRORS]
    return Message(REPORT, parent["step"], data)
