"""`RunRecord`: a workflow run and its history, in the form that users read.

`Run.record()` returns it, and `seawall runs show` and the HTTP API print it. Times are seconds
since the epoch.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.wording import printable
from seawall.work.workflow.actions import RunAction, applicable, revision_of
from seawall.work.workflow.children import Children
from seawall.work.workflow.entries import SIGNAL, JournalEntry, RunStatus
from seawall.work.workflow.plan import steps_in
from seawall.work.workflow.state import RunState
from seawall.work.workflow.timeline import in_words

_TIMES = ("due", "until", "delay", "scheduled_for")
_INTERNAL = ("nonce", "grace", "metadata", "stuck", "doubt", "deadline", "awaited", "ran", "parent")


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

    `awaiting` lists the signals and approvals that the run waits for, and `awaiting_signals` only
    the signals. `errors` has the reason why it is being undone, and then whatever is stuck.
    `results` is by step name. Values are plain JSON.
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
    awaiting_signals: list[str] = field(default_factory=list)
    #: When the earliest delay ends, if the run waits for one.
    sleeps_until: float | None = None
    #: For each step with items or child runs: how many have each status. Those that never start,
    #: because the run is undone, are `skipped`.
    children: dict[str, dict[str, int]] = field(default_factory=dict)
    #: Of a child run or an item: the `workflow`, `id` and `step` of its parent, and its `index`.
    parent: dict[str, Any] | None = None
    #: Names this state of the run, for an action's `if_revision`.
    revision: str = ""
    #: The actions that apply to the run now.
    actions: list[RunAction] = field(default_factory=list)

    def timeline(self) -> str:
        """Return the history as plain text, with one line for each entry."""
        return "\n".join(
            f"{entry.time - self.started_at:+10.3f}s  {entry.text}" for entry in self.history
        )


def record_of(
    workflow: str,
    run_id: str,
    version: int,
    outline: str,
    entries: Sequence[JournalEntry],
    now: int = 0,
) -> RunRecord:
    """Build a run's record at the time `now`, from its stored outline and its whole journal."""
    state = RunState.of(entries)
    steps = {step["options"][0][0]: step for step in json.loads(outline)}
    nouns = {name: step.get("child", "item") for name, step in steps.items()}
    lists = {name for name, step in steps.items() if step.get("each")}
    signals = {wait.signal for wait in state.waits.requests.values() if wait.subject == SIGNAL}
    link: Any = state.start.get("parent")
    return RunRecord(
        workflow,
        run_id,
        version,
        state.status,
        entries[0].at / SECOND,
        state.latest / SECOND,
        state.start["input"],
        state.results(steps_of_run(outline, state)),
        state.awaiting,
        state.trouble,
        [
            _history_entry(n, entry, in_words(entry, state, nouns, lists))
            for n, entry in enumerate(entries, 1)
        ],
        state.start.get("tags", {}),
        [name for name in state.awaiting if name in signals],
        _sleeps_until(state),
        {name: _counts(children, state) for name, children in state.children.items()},
        link and {key: link[key] for key in ("workflow", "id", "step", "index")},
        revision_of(state),
        applicable(state, max(now, state.latest)),
    )


def steps_of_run(outline: str, state: RunState) -> dict[str, str]:
    """Return the step that each step or alternative belongs to.

    In an item's run, they all belong to the parent's fan-out step.
    """
    if not state.is_item:
        return steps_in(outline)
    return {name: state.start["parent"]["step"] for _, name in state.step_states}


def _counts(children: Children, state: RunState) -> dict[str, int]:
    counts = children.counts()
    if state.cause is not None and "pending" in counts:
        counts["skipped"] = counts.pop("pending")
    return counts


def _sleeps_until(state: RunState) -> float | None:
    times = [until for until in state.waits.timers.values() if until is not None]
    if state.status is RunStatus.PENDING and "delay" in state.start:
        times.append(state.begins_at)
    return min(times) / SECOND if times and state.cause is None else None


def _history_entry(number: int, entry: JournalEntry, text: str) -> HistoryEntry:
    details = {
        key: value / SECOND if key in _TIMES and isinstance(value, int) else value
        for key, value in entry.data.items()
        if key not in _INTERNAL
    }
    kind, text = f"{entry.subject}_{entry.event}", printable(text)
    return HistoryEntry(number, entry.at / SECOND, kind, entry.name, entry.by, text, details)
