"""Summarizes a workflow run's journal as JSON: its attempts, its open waits, and its signals.

The HTTP endpoints in `run_details.py` and `runs.py` use it. The dashboard draws the attempts as a
timeline.
"""

from collections.abc import Collection
from typing import Any

from seawall.web.actuator.messages import iso_time
from seawall.web.actuator.searching import json_text, optional_time
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.work import Run, RunRecord, RunStatus
from seawall.work.workflow.records import HistoryEntry

_START_EVENTS = {"started": "running", "requested": "waiting"}
# Entries about an attempt that has ended already.
_FOLLOW_UP_EVENTS = ("retrying", "gave_up", "late", "extended", "told", "reported")
_WAITS = ("approval", "signal", "timer")
_MAX_BLOCKED = 20

_DETAILS_VIEW = fields(
    "attempt", "approval", "signal", "number", "status", "command", error=error_type
)
#: The fields of a run that a caller with the read-only token sees. An entry's `text` is hidden,
#: because it quotes results and errors. Tags, partitions and the keys of signals are hidden too,
#: because they are made from the run's data.
RUN_VIEW = fields(
    *("workflow", "id", "version", "status", "startedAt", "updatedAt", "stranded", "revision"),
    *("step", "index", "sleepsUntil", "scanned"),
    *("signalsOmitted", "blockedChildrenOmitted", "attemptsOmitted"),
    errors=each(error_type),
    awaiting=each(scalar),
    awaitingSignals=each(scalar),
    actions=each(fields("action", "name", "takesResult", steps=each(scalar), undos=each(scalar))),
    waits=each(fields("kind", "name", "step", "since", "until")),
    signals=each(fields("kind", "name", "outcome", "time", "by")),
    parent=fields("workflow", "id", "step", "index"),
    children=each(each(scalar)),
    blockedChildren=each(fields("workflow", "id", "status")),
    attempts=each(fields("about", "name", "start", "end", "outcome")),
    history=each(fields("number", "time", "kind", "step", "by", details=_DETAILS_VIEW)),
)


def attempts_json(history: list[HistoryEntry]) -> list[dict[str, Any]]:
    """Return the start, end and outcome of each attempt and wait, and of each step's children."""
    attempts: list[dict[str, Any]] = []
    unfinished: dict[tuple[str, str], dict[str, Any]] = {}
    # By signal or approval: the steps that wait for it, and the answers that came before any did.
    waiting: dict[str, list[str]] = {}
    early: dict[str, list[str]] = {}
    for entry in history:
        subject, _, event = entry.kind.partition("_")
        time, name = iso_time(entry.time), entry.step
        signal = entry.details.get(subject, "") if subject in _WAITS else ""
        if signal and name is None:
            steps = [step for step in waiting.get(signal, ()) if (subject, step) in unfinished]
            if not steps:
                early.setdefault(signal, []).append(event)
                continue
            name = steps[0]
        if entry.kind in ("run_cancelled", "run_compensating", "run_needs_attention"):
            is_stuck = event == "needs_attention"
            for key in list(unfinished):
                if key[0] == "children" or (key[0] in _WAITS and not is_stuck):
                    unfinished.pop(key).update(end=time, outcome=event if is_stuck else "withdrawn")
        elif name is None or event in _FOLLOW_UP_EVENTS:
            continue
        elif event not in _START_EVENTS:
            unfinished.pop((subject, name), {}).update(end=time, outcome=event)
        elif (subject, name) not in unfinished:
            outcome = "waiting" if subject in _WAITS else _START_EVENTS[event]
            attempts.append({"about": subject, "name": name, "start": time, "end": None})
            if early.get(signal):
                attempts[-1].update(end=time, outcome=early[signal].pop(0))
            else:
                attempts[-1]["outcome"], unfinished[subject, name] = outcome, attempts[-1]
                waiting.setdefault(signal, []).append(name)
    return attempts


def waits_json(history: list[HistoryEntry], attempts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the waits among `attempts` that have not ended."""
    latest = {(entry.kind, entry.step): entry.details for entry in history}
    waits = []
    for it in attempts:
        kind, step = it["about"], it["name"]
        if kind in _WAITS and it["end"] is None:
            details = latest[f"{kind}_{'started' if kind == 'timer' else 'requested'}", step]
            wait = {"kind": kind, "name": details.get(kind), "step": step, "since": it["start"]}
            waits.append({**wait, "until": optional_time(details.get("until"))})
    return waits


def answers_in(history: list[HistoryEntry]) -> list[HistoryEntry]:
    """Return the entries in which a signal came, an approval was answered, or either timed out."""
    about = (entry for entry in history if entry.kind.startswith(("signal_", "approval_")))
    return [entry for entry in about if not entry.kind.endswith("_requested")]


def answer_json(entry: HistoryEntry) -> dict[str, Any]:
    """Return the JSON of one of `answers_in`."""
    kind, _, outcome = entry.kind.partition("_")
    name, data = entry.details[kind], entry.details.get("data")
    return signal_json(kind, name, outcome, entry.time, entry.by, data)


def signal_json(
    kind: str, name: str, outcome: str, time: float, by: str | None, data: Any
) -> dict[str, Any]:
    """Return the JSON of a signal, or of the answer to an approval."""
    shown = {"kind": kind, "name": name, "outcome": outcome, "time": iso_time(time), "by": by}
    return {**shown, "dataJson": None if data is None else json_text(data)}


def blocked_children(run: Run, record: RunRecord) -> tuple[list[dict[str, Any]], int]:
    """Return the first children that need a person or that wait, and how many more there are."""
    shown, total = [], 0
    for status in (RunStatus.NEEDS_ATTENTION, RunStatus.WAITING) if record.children else ():
        children = run.children(status=status)
        total += len(children)
        for child in children[:_MAX_BLOCKED]:
            shown.append({"workflow": child.workflow, "id": child.id, "status": status})
    return shown, total - len(shown)


def actions_json(record: RunRecord, sent: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return the actions that apply to a run. `sent` has the signals that are on their way."""
    return [
        {
            "action": it.action,
            "name": it.name,
            "steps": it.steps,
            "undos": it.undos,
            "takesResult": it.takes_result,
        }
        for it in record.actions
        if not (it.action == "signal" and it.name in sent)
    ]
