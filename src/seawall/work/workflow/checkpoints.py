"""A run's state as text, so that a long journal need not be read from its start at every claim.

A checkpoint is only a cache. One that another release wrote in another format is ignored.
"""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from seawall.work.workflow.entries import JournalEntry, RunStatus
from seawall.work.workflow.state import NO_RESULT, ApprovalRequest, RunState, StepState, StepStatus

#: Entries between two checkpoints, beyond the three that each step needs anyway.
EVERY = 32

# Raise the number when the meaning of a journal changes and these names do not.
_FORMAT = [
    1,
    *(field.name for kind in (RunState, StepState, ApprovalRequest) for field in fields(kind)),
    *StepStatus.__members__,
]


def is_due(progress: RunState) -> bool:
    """Whether a run that is being parked has grown enough to be worth a new checkpoint."""
    return progress.length - progress.checkpointed >= EVERY + 3 * len(progress.efforts)


def save(progress: RunState) -> str:
    """The checkpoint of `progress`."""
    state = _values(progress)
    state["efforts"] = [[*key, _saved(effort)] for key, effort in progress.efforts.items()]
    state["running"], state["pivots"] = list(progress.running), list(progress.pivots)
    state["requests"] = {name: _values(each) for name, each in progress.requests.items()}
    return json.dumps([_FORMAT, state], separators=(",", ":"))


def restore(checkpoint: str | None, entries: Iterable[JournalEntry]) -> RunState | None:
    """The state after `checkpoint` and the `entries` that follow it.

    Returns `None` if the checkpoint has another format. The whole journal must then be read.
    """
    if checkpoint is None:
        return RunState.of(entries)
    written_as, state = json.loads(checkpoint)
    if written_as != _FORMAT:
        return None
    progress = RunState(**state)
    efforts = {(subject, name): _restored(each) for subject, name, each in state["efforts"]}
    progress.efforts, progress.checkpointed = efforts, progress.length
    progress.running = {
        (subject, name): efforts[subject, name] for subject, name in state["running"]
    }
    progress.pivots = {name: efforts["step", name] for name in state["pivots"]}
    progress.requests = {name: ApprovalRequest(**each) for name, each in state["requests"].items()}
    progress.early = {name: JournalEntry(*each) for name, each in state["early"].items()}
    progress.ended = state["ended"] and RunStatus(state["ended"])
    for entry in entries:
        progress.apply(entry)
    return progress


def _values(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _saved(effort: StepState) -> dict[str, Any]:
    values = {name: value for name, value in _values(effort).items() if value is not NO_RESULT}
    return values | {"stage": effort.stage.name, "abandoned": sorted(effort.abandoned)}


def _restored(values: dict[str, Any]) -> StepState:
    values.update(stage=StepStatus[values["stage"]], abandoned=frozenset(values["abandoned"]))
    return StepState(**values)
