"""A run and its journal, as people read them. Times are seconds since the epoch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.work.workflow.entries import (
    APPROVAL,
    CONDITION,
    RUN,
    SIGNAL,
    STEP,
    JournalEntry,
    RunStatus,
)
from seawall.work.workflow.plan import steps_in
from seawall.work.workflow.state import RunState

_TIMES = ("due", "until")
_INTERNAL = ("nonce", "grace", "metadata", "stuck", "doubt", "deadline", "awaited", "ran")
_MAX_VALUE_LENGTH = 120


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One entry of a journal, such as `step_started`, `undo_failed` or `approval_granted`.

    `by` is the worker, the supervisor or the person who wrote it, and `text` says it in words.
    """

    number: int
    time: float
    kind: str
    step: str | None
    by: str | None
    text: str
    details: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunRecord:
    """Everything that the store has about a run.

    `awaiting` lists the approvals that the run waits for. `errors` has the reason why it is being
    undone, and then whatever is stuck. `results` is by step name.
    """

    workflow: str
    id: str
    version: int
    status: RunStatus
    started_at: float
    updated_at: float
    input: Any
    results: dict[str, Any]
    awaiting: list[str]
    errors: list[str]
    history: list[HistoryEntry]
    tags: dict[str, str] = field(default_factory=dict)

    def timeline(self) -> str:
        """Return the history as plain text, with one line for each entry."""
        return "\n".join(
            f"{entry.time - self.started_at:+10.3f}s  {entry.text}" for entry in self.history
        )


def record_of(
    workflow: str, run_id: str, version: int, outline: str, entries: Sequence[JournalEntry]
) -> RunRecord:
    """Build the record of a run from its stored outline and its whole journal."""
    state = RunState.of(entries)
    return RunRecord(
        workflow,
        run_id,
        version,
        state.status,
        entries[0].at / SECOND,
        state.latest / SECOND,
        state.start["input"],
        state.results(steps_in(outline)),
        state.awaiting,
        state.trouble,
        [_history_entry(number, entry) for number, entry in enumerate(entries, 1)],
        state.start.get("tags", {}),
    )


def printable(text: str) -> str:
    """Escape control characters, so that `text` cannot control a terminal or add a false line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _history_entry(number: int, entry: JournalEntry) -> HistoryEntry:
    details = {
        key: value / SECOND if key in _TIMES and isinstance(value, int) else value
        for key, value in entry.data.items()
        if key not in _INTERNAL
    }
    kind, text = f"{entry.subject}_{entry.event}", printable(_in_words(entry))
    return HistoryEntry(number, entry.at / SECOND, kind, entry.name, entry.by, text, details)


def _in_words(entry: JournalEntry) -> str:
    event, data = entry.event, entry.data
    by = f" by {entry.by}" if entry.by else ""
    reason = f": {data['reason']}" if data.get("reason") else ""
    until = data.get("until")
    wait = "" if until is None else describe((until - entry.at) // MILLISECOND * MILLISECOND)
    if entry.subject == RUN:
        taker = "a stand-in for the supervisor" if data.get("stand_in") else "the supervisor"
        return {
            "started": f"started{by}",
            "compensating": f"undoing, because {data.get('cause')}",
            "completed": "completed",
            "compensated": "compensated",
            "needs_attention": "needs attention: " + "; ".join(data.get("errors", ())),
            "recovered": f"taken back by {taker}{reason}",
        }.get(event, f"{event}{by}{reason}")
    if entry.subject == SIGNAL:
        return f"signal {data['signal']} {event}"
    if entry.subject == APPROVAL:
        subject = f"approval {data['approval']}"
        if event == "requested" and data["answered"]:
            return f"{entry.name} needs {subject}, which is answered already"
        if event == "requested":
            return f"{entry.name} asks for {subject}" + (f", for up to {wait}" if wait else "")
        early = " in advance" if entry.name is None else ""
        return f"{subject} {event}" + ("" if event == "expired" else f"{early}{by}{reason}")
    subject = str(entry.name) if entry.subject == STEP else f"{entry.subject} of {entry.name}"
    if entry.subject == CONDITION and event == "succeeded":
        return f"{entry.name} is {'needed' if data['result'] else 'skipped'}"
    result = "" if data.get("result") is None else f": {_brief(data['result'])}"
    return f"{subject} " + {
        "started": f"started, attempt {data.get('attempt')}, on {entry.by}",
        "succeeded": f"succeeded{result}",
        "failed": f"failed: {data.get('error')}",
        "extended": "started late, and keeps its full time",
        "lost": "was cut off",
        "interrupted": "was handed back by a worker that stopped",
        "postponed": f"was refused, and waits {wait}: {data.get('error')}",
        "retrying": f"is tried again in {wait}" if until != entry.at else "is tried again",
        "late": f"came back too late{result}",
    }.get(event, event.replace("_", " "))


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."
