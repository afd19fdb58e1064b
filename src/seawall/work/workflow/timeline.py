"""Describes each entry of a run's journal in one line of English, such as `pay succeeded`.

`records.py` puts these lines in a run's history, which `seawall runs show` and the dashboard print.
`entries.py` lists the entries and their data.
"""

import json
from collections.abc import Container
from typing import Any

from seawall.core.durations import MILLISECOND, describe
from seawall.core.wording import counted
from seawall.work.workflow.entries import (
    APPROVAL,
    CHILDREN,
    CONDITION,
    DELAY,
    ITEMS,
    RUN,
    SIGNAL,
    STEP,
    TIMER,
    JournalEntry,
)
from seawall.work.workflow.state import RunState

_MAX_VALUE_LENGTH = 120
_MAX_LISTED = 5
_CHILD_STATUSES = {
    "completed": "completed",
    "compensating": "is being undone",
    "compensated": "is undone",
    "needs_attention": "needs attention",
    "stuck_compensating": "needs attention while it is undone",
}


def in_words(
    entry: JournalEntry, state: RunState, nouns: dict[str, str], lists: Container[str]
) -> str:
    """Describe `entry` of the run that ends in `state`.

    `nouns` has what the children of each step are: `item`, or the name of their workflow. `lists`
    are the steps that have `each`.
    """
    if entry.subject == RUN:
        return _about_run(entry)
    if entry.subject in (APPROVAL, SIGNAL):
        return _about_signal(entry)
    if entry.subject == TIMER:
        is_start = entry.event == "started"
        return f"{entry.name} " + (f"waits for {_wait(entry)}" if is_start else "has waited")
    if entry.subject == CHILDREN:
        return _about_children(entry, state, nouns[entry.name or ""])
    return _about_attempt(entry, entry.name in lists)


def _about_run(entry: JournalEntry) -> str:
    event, data = entry.event, entry.data
    if event == "started":
        text = f"started{_by(entry)}"
        if parent := data.get("parent"):
            text += f" by the step {parent['step']} of run {parent['id']} of {parent['workflow']}"
        return text + (f", to begin in {describe(data['delay'])}" if "delay" in data else "")
    if event == "cancelled" and "cause" in data:
        return f"cancelled, because {data['cause']}"
    taker = "a stand-in for the supervisor" if data.get("stand_in") else "the supervisor"
    unused = ", ".join(data.get("unused", ()))
    ending = event + (f"; no step took the signals: {unused}" if unused else "")
    return {
        "compensating": f"undoing, because {data.get('cause')}",
        "completed": ending,
        "compensated": ending,
        "needs_attention": "needs attention: " + "; ".join(data.get("errors", ())),
        "recovered": f"taken back by {taker}{_reason(entry)}",
        "told": f"told by its parent to {data.get('command')}",
        "reported": f"told its parent that it {_child_status(entry)}",
    }.get(event, f"{event}{_by(entry)}{_reason(entry)}")


def _about_signal(entry: JournalEntry) -> str:
    event, data, is_signal = entry.event, entry.data, entry.subject == SIGNAL
    subject = f"signal {data['signal']}" if is_signal else f"approval {data['approval']}"
    if event == "requested" and data["answered"]:
        return f"{entry.name} needs {subject}, which " + (
            "has come already" if is_signal else "is answered already"
        )
    if event == "requested":
        limit = f", for up to {_wait(entry)}" if _wait(entry) else ""
        return f"{entry.name} {'waits' if is_signal else 'asks'} for {subject}{limit}"
    if event == "expired":
        return f"{subject} " + ("did not come in time" if is_signal else "expired")
    if not is_signal:
        early = " in advance" if entry.name is None else ""
        given = f" with {_brief(data['data'])}" if "data" in data else ""
        return f"{subject} {event}{early}{_by(entry)}{given}{_reason(entry)}"
    late, sender = " too late" if "late" in data else "", f" from {entry.by}" if entry.by else ""
    return f"{subject} received{late}{sender}{_value(data.get('data'))}"


def _about_children(entry: JournalEntry, state: RunState, noun: str) -> str:
    name, data = entry.name or "", entry.data
    if entry.event == "succeeded":
        return f"{name} succeeded"
    children = state.children[name]
    numbers = data["numbers"] if "numbers" in data else [data["number"]]
    indexes = [children.started[number].index for number in numbers]
    if noun == "item":
        who = f"item{'s' * (len(indexes) != 1)} {_listed(indexes)}"
    elif len(numbers) == 1:
        who = f"run {state.child_id(name, numbers[0])} of {noun}"
    else:
        who = f"{len(numbers):,} runs of {noun}"
    if entry.event == "started":
        return f"{name} started {who}"
    if entry.event == "told":
        return f"{name} told {who if numbers else 'nobody'} to {data['command']}"
    errors = ": " + "; ".join(data["errors"]) if "errors" in data else ""
    return f"{name}: {who} {_child_status(entry)}{_value(data.get('result'))}{errors}"


def _about_attempt(entry: JournalEntry, has_list: bool) -> str:
    event, data, wait = entry.event, entry.data, _wait(entry)
    function = ("list" if has_list else "input") if entry.subject == ITEMS else entry.subject
    subject = str(entry.name) if entry.subject == STEP else f"{function} of {entry.name}"
    if event == "succeeded" and entry.subject == CONDITION:
        return f"{entry.name} is {'needed' if data['result'] else 'skipped'}"
    if event == "succeeded" and entry.subject == ITEMS:
        count = counted(len(data["result"]), "input")
        return f"{subject} has {count}" if has_list else f"{subject} is ready"
    if "later" in data:
        return f"{subject} asked to come back in {wait}"
    if "leftover" in data:
        return f"{subject} had left a call running, which has ended"
    result = "" if entry.subject == DELAY else _value(data.get("result"))
    return f"{subject} " + {
        "started": f"started, attempt {data.get('attempt')}, on {entry.by}",
        "succeeded": f"succeeded{result}",
        "failed": f"failed: {data.get('error')}",
        "extended": "started late, and keeps its full time",
        "lost": "was cut off",
        "interrupted": "was handed back by a worker that stopped",
        "postponed": f"was refused, and waits {wait}: {data.get('error')}",
        "retrying": "is tried again" + (f" in {wait}" if data.get("until") != entry.at else ""),
        "late": f"came back too late{result}",
    }.get(event, event.replace("_", " "))


def _child_status(entry: JournalEntry) -> str:
    is_past_pivot = "past_pivot" in entry.data
    running = "is past its pivot" if is_past_pivot else "is running"
    return _CHILD_STATUSES.get(entry.data.get("status", ""), running)


def _listed(indexes: list[int]) -> str:
    ordered = sorted(indexes)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"{ordered[0]} to {ordered[-1]}"
    more = f" and {len(ordered) - _MAX_LISTED:,} more" if len(ordered) > _MAX_LISTED else ""
    return ", ".join(map(str, ordered[:_MAX_LISTED])) + more


def _by(entry: JournalEntry) -> str:
    return f" by {entry.by}" if entry.by else ""


def _reason(entry: JournalEntry) -> str:
    return f": {entry.data['reason']}" if entry.data.get("reason") else ""


def _wait(entry: JournalEntry) -> str:
    until = entry.data.get("until")
    return "" if until is None else describe((until - entry.at) // MILLISECOND * MILLISECOND)


def _value(value: Any) -> str:
    return "" if value is None else f": {_brief(value)}"


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."
