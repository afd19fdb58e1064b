"""A workflow's steps, as the scheduler reads them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from seawall.core.errors import ConfigError
from seawall.work.execution.retries import RetryRules


@dataclass(frozen=True, slots=True, eq=False)
class Action:
    """A function that an agent runs: a step, an undo or a condition, as `subject` says.

    `name` is that of the option which it belongs to, and `step` that of the option's step.
    """

    subject: str
    name: str
    step: str
    fn: Callable[[Any], Any]
    is_async: bool
    rules: RetryRules
    complete_by: int
    pivot: bool = False


@dataclass(slots=True, eq=False)
class StepOption:
    """One way to get a step done: its own function, or an alternative."""

    action: Action
    approval: str | None
    timeout: int | None
    undo: Action | None = None


@dataclass(slots=True, eq=False)
class PlanStep:
    """A place in the list of steps, with the options that can fill it, in order."""

    name: str
    group: str | None
    pivot: bool
    condition: Action | None
    options: list[StepOption] = field(default_factory=list)


class Plan:
    """A finished list of steps."""

    def __init__(
        self, title: str, version: int, slots: Sequence[PlanStep], undo_order: Sequence[str]
    ) -> None:
        from hashlib import sha256

        if not slots:
            raise ConfigError(f"{title} has no steps")
        self.slots = slots
        #: The steps of one stage run side by side, and so do those of one wave of undoing.
        self.stages = _stages(slots)
        self.waves = _waves(title, self.stages, undo_order)
        self.actions = {
            (action.subject, action.name): action
            for slot in slots
            for option in slot.options
            for action in (slot.condition, option.action, option.undo)
            if action is not None
        }
        #: All that reading a journal depends on. Code, undos, retries and limits are left out, so
        #: that they can be mended under the same version.
        self.outline = json.dumps([_outline(slot) for slot in slots])
        self.steps = steps_in(self.outline)
        #: Runs are jobs of this task, so a worker with other steps never even claims one.
        self.task = f"{version}:{sha256(self.outline.encode()).hexdigest()[:12]}"


def steps_in(outline: str) -> dict[str, str]:
    """The step that each option of a stored outline belongs to."""
    slots = json.loads(outline)
    return {name: slot["options"][0][0] for slot in slots for name, _ in slot["options"]}


def approvals_in(outline: str) -> dict[str, str]:
    """The approval that each option of a stored outline needs, if any."""
    options = (option for slot in json.loads(outline) for option in slot["options"])
    return {name: approval for name, approval in options if approval is not None}


def sketch(outline: str) -> str:
    """An outline for a message: `flight|later_flight(approval traveller), pay(pivot)`."""

    def option(name: str, approval: str | None) -> str:
        return f"{name}(approval {approval})" if approval else name

    return ", ".join(
        "|".join(option(*each) for each in slot["options"])
        + "".join(f"({mark})" for mark in ("pivot", "conditional") if slot[mark])
        + (f"(group {slot['group']})" if slot["group"] else "")
        for slot in json.loads(outline)
    )


def _outline(slot: PlanStep) -> dict[str, Any]:
    return {
        "options": [[option.action.name, option.approval] for option in slot.options],
        "group": slot.group,
        "pivot": slot.pivot,
        "conditional": slot.condition is not None,
    }


def _stages(slots: Sequence[PlanStep]) -> list[list[PlanStep]]:
    stages: list[list[PlanStep]] = []
    for slot in slots:
        if slot.group is not None and stages and stages[-1][0].group == slot.group:
            stages[-1].append(slot)
        else:
            stages.append([slot])
    return stages


def _waves(title: str, stages: list[list[PlanStep]], first: Sequence[str]) -> list[list[PlanStep]]:
    by_name = {slot.name: slot for stage in stages for slot in stage}
    for name in first:
        if name not in by_name:
            raise ConfigError(
                f"{title}: undo_order names {name!r}, but the steps are {', '.join(by_name)}"
            )
    rest = ([slot for slot in stage if slot.name not in first] for stage in reversed(stages))
    return [[by_name[name]] for name in first] + [wave for wave in rest if wave]
