"""Saves a run's `RunState` as JSON, so that a worker need not read a long journal again.

Such a saved state is a *checkpoint*. A worker stores one when it parks a run whose journal has
grown. The next worker reads the checkpoint, and only the entries after it. A checkpoint is only a
cache. If another release wrote it in another format, it is ignored.
"""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from seawall.work.workflow.children import Child, Children, ChildStatus
from seawall.work.workflow.entries import JournalEntry, RunStatus
from seawall.work.workflow.state import RunState
from seawall.work.workflow.step_state import NO_RESULT, StepState, StepStatus
from seawall.work.workflow.waits import Signal, Wait, Waits

#: Entries between two checkpoints, beyond the three that each step or child needs anyway.
MIN_ENTRIES = 32

_KINDS = (RunState, StepState, Waits, Wait, Children, Child)
# Raise the number when the meaning of a journal changes and these names do not.
_FORMAT = [
    1,
    *(field.name for kind in _KINDS for field in fields(kind)),
    *StepStatus.__members__,
]


def is_due(state: RunState) -> bool:
    """Whether the journal of a run that is being parked has grown enough for a new checkpoint."""
    parts = len(state.step_states) + sum(len(each.inputs) for each in state.children.values())
    return state.length - state.checkpointed >= MIN_ENTRIES + 3 * parts


def save(state: RunState) -> str:
    """Return the checkpoint of `state`."""
    saved = _values(state)
    saved["step_states"] = [
        [*key, _save_step(step_state)] for key, step_state in state.step_states.items()
    ]
    saved["running"], saved["pivots"] = list(state.running), list(state.pivots)
    requests = {name: _values(each) for name, each in state.waits.requests.items()}
    saved["waits"] = _values(state.waits) | {"requests": requests}
    saved["children"] = {name: _save_children(each) for name, each in state.children.items()}
    return json.dumps([_FORMAT, saved], separators=(",", ":"))


def restore(checkpoint: str | None, entries: Iterable[JournalEntry]) -> RunState | None:
    """Return the state after `checkpoint` and the `entries` that follow it.

    Returns `None` if the checkpoint has another format. The whole journal must then be read.
    """
    if checkpoint is None:
        return RunState.of(entries)
    written_as, saved = json.loads(checkpoint)
    if written_as != _FORMAT:
        return None
    state = RunState(**saved)
    step_states = {
        (subject, name): _restore_step(each) for subject, name, each in saved["step_states"]
    }
    state.step_states, state.checkpointed = step_states, state.length
    state.running = {
        (subject, name): step_states[subject, name] for subject, name in saved["running"]
    }
    state.pivots = {name: step_states["step", name] for name in saved["pivots"]}
    state.waits, state.reported = _restore_waits(saved["waits"]), tuple(saved["reported"])
    state.children = {name: _restore_children(each) for name, each in saved["children"].items()}
    state.ended = saved["ended"] and RunStatus(saved["ended"])
    for entry in entries:
        state.apply(entry)
    return state


def _values(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _save_step(step_state: StepState) -> dict[str, Any]:
    values = {name: value for name, value in _values(step_state).items() if value is not NO_RESULT}
    return values | {"status": step_state.status.name, "abandoned": sorted(step_state.abandoned)}


def _restore_step(values: dict[str, Any]) -> StepState:
    values.update(status=StepStatus[values["status"]], abandoned=frozenset(values["abandoned"]))
    return StepState(**values)


def _restore_waits(values: dict[str, Any]) -> Waits:
    requests = {
        name: Wait(**each | {"answer": each["answer"] and Signal(*each["answer"])})
        for name, each in values["requests"].items()
    }
    kept = {name: [Signal(*each) for each in signals] for name, signals in values["kept"].items()}
    return Waits(requests, kept, values["timers"])


def _save_children(children: Children) -> dict[str, Any]:
    return _values(children) | {
        "started": [_values(child) for child in children.started],
        "by_status": {status: list(numbers) for status, numbers in children.by_status.items()},
        "past_pivot": sorted(children.past_pivot),
        "resolved": list(children.resolved.items()),
    }


def _restore_children(values: dict[str, Any]) -> Children:
    by_status = values["by_status"].items()
    values.update(
        started=[Child(**it | {"status": ChildStatus(it["status"])}) for it in values["started"]],
        by_status={ChildStatus(status): dict.fromkeys(numbers) for status, numbers in by_status},
        past_pivot=set(values["past_pivot"]),
        resolved=dict(values["resolved"]),
        pending=values["pending"] and tuple(values["pending"]),
    )
    return Children(**values)
