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
    """One way to complete a step: its own function, or an alternative."""

    action: Action
    approval: str | None
    timeout: int | None
    undo: Action | None = None


@dataclass(slots=True, eq=False)
class PlanStep:
    """A declared step, with its options in the order in which they are tried."""

    name: str
    group: str | None
    pivot: bool
    condition: Action | None
    options: list[StepOption] = field(default_factory=list)


class Plan:
    """The complete steps of one version of a workflow, and the orders of running and undoing them.

    `Builder` creates it, and it never changes. Its `outline` is stored, so that a run's journal can
    be read without the workflow's code.
    """

    def __init__(
        self, title: str, version: int, steps: Sequence[PlanStep], undo_order: Sequence[str]
    ) -> None:
        from hashlib import sha256

        if not steps:
            raise ConfigError(f"{title} has no steps")
        self.steps = steps
        #: The steps of one stage run in parallel, and are undone in parallel.
        self.stages = _stages(steps)
        self.undo_stages = _undo_stages(title, self.stages, undo_order)
        self.actions = {
            (action.subject, action.name): action
            for step in steps
            for option in step.options
            for action in (step.condition, option.action, option.undo)
            if action is not None
        }
        #: All that reading a journal depends on. Code, undos, retries and limits are left out, so
        #: that they can be fixed under the same version.
        self.outline = json.dumps([_outline(step) for step in steps])
        self.step_of = steps_in(self.outline)
        #: Runs are jobs of this task, so a worker with other steps never even claims one.
        self.task = f"{version}:{sha256(self.outline.encode()).hexdigest()[:12]}"


def steps_in(outline: str) -> dict[str, str]:
    """Return the step that each option of a stored outline belongs to."""
    steps = json.loads(outline)
    return {name: step["options"][0][0] for step in steps for name, _ in step["options"]}


def approvals_in(outline: str) -> dict[str, str]:
    """Return the approval of each option of a stored outline that needs one."""
    options = (option for step in json.loads(outline) for option in step["options"])
    return {name: approval for name, approval in options if approval is not None}


def describe_outline(outline: str) -> str:
    """Return an outline as text: `flight|later_flight(approval traveller), pay(pivot)`."""

    def option(name: str, approval: str | None) -> str:
        return f"{name}(approval {approval})" if approval else name

    return ", ".join(
        "|".join(option(*each) for each in step["options"])
        + "".join(f"({mark})" for mark in ("pivot", "conditional") if step[mark])
        + (f"(group {step['group']})" if step["group"] else "")
        for step in json.loads(outline)
    )


def _outline(step: PlanStep) -> dict[str, Any]:
    return {
        "options": [[option.action.name, option.approval] for option in step.options],
        "group": step.group,
        "pivot": step.pivot,
        "conditional": step.condition is not None,
    }


def _stages(steps: Sequence[PlanStep]) -> list[list[PlanStep]]:
    stages: list[list[PlanStep]] = []
    for step in steps:
        if step.group is not None and stages and stages[-1][0].group == step.group:
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _undo_stages(
    title: str, stages: list[list[PlanStep]], first: Sequence[str]
) -> list[list[PlanStep]]:
    by_name = {step.name: step for stage in stages for step in stage}
    for name in first:
        if name not in by_name:
            raise ConfigError(
                f"{title}: undo_order names {name!r}, but the steps are {', '.join(by_name)}"
            )
    rest = ([step for step in stage if step.name not in first] for stage in reversed(stages))
    return [[by_name[name]] for name in first] + [stage for stage in rest if stage]
