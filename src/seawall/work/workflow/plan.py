"""`Plan`: the fixed list of steps of one version of a workflow.

`steps.py` builds it from the user's declarations, and workers follow it. The functions at the end
read an outline, for code that has a stored run and not its workflow.

An *option* is one way to do a step: its own function, or an alternative. A *stage* is one step, or
a group of steps that run in parallel. The *outline* is the stored JSON that describes the steps,
without their code.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Protocol

from seawall.core.errors import ConfigError
from seawall.work.conversion import UNTYPED, Converter
from seawall.work.execution.retries import RetryRules
from seawall.work.workflow.entries import APPROVAL, SIGNAL, Subject
from seawall.work.workflow.state import ActionKey, RunState


class Converters(Protocol):
    """The types of a workflow's input and signals."""

    @property
    def input_converter(self) -> Converter: ...
    def signal_converter(self, name: str) -> Converter: ...


class ChildWorkflow(Converters, Protocol):
    """What a parent needs from a workflow that it starts."""

    @property
    def name(self) -> str: ...
    @property
    def settings(self) -> Any: ...
    @property
    def plan_version(self) -> Any: ...


@dataclass(slots=True, eq=False)
class Action:
    """One function of a step. `subject` says which: the step itself, its undo or another.

    `name` is the name of its option, and `step` is the name of that option's step. `complete_by` is
    its time limit in nanoseconds.
    """

    subject: Subject
    name: str
    step: str
    fn: Callable[[Any], Any]
    is_async: bool
    rules: RetryRules
    complete_by: int
    pivot: bool
    #: Of a step: the type of its result.
    result: Converter


@dataclass(frozen=True, slots=True, eq=False)
class ChildSpec:
    """The children that a step starts: runs of `workflow`, or items that each run `item_step`."""

    workflow: ChildWorkflow | None
    item_step: "PlanStep | None"
    #: Whether the step has a list of children, and not exactly one.
    each: bool
    max_running: int
    item_converter: Converter = UNTYPED


@dataclass(slots=True, eq=False)
class StepOption:
    """One way to complete a step: its own function, or an alternative.

    It first waits for its `delay`, and then for its `signal`. If it has `children`, they do its
    work, and its `action` makes the list of their inputs.
    """

    action: Action
    delay: int | Action | None = None
    signal: str | None = None
    #: `signal`, or `approval` if the signal says yes or no.
    signal_kind: Subject = SIGNAL
    timeout: int | None = None
    children: ChildSpec | None = None
    undo: Action | None = None

    def actions(self) -> list[Action]:
        """Return its functions."""
        return [each for each in (self.delay, self.action, self.undo) if isinstance(each, Action)]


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
        self,
        title: str,
        version: int,
        steps: Sequence[PlanStep],
        undo_order: Sequence[str],
        converters: Converters,
        item_converter: Converter = UNTYPED,
    ) -> None:
        from hashlib import sha256

        if not steps:
            raise ConfigError(f"{title} has no steps")
        self.steps, self.converters, self.item_converter = steps, converters, item_converter
        #: The steps of one stage run in parallel, and are undone in parallel.
        self.stages = _stages(steps)
        self.undo_stages = _undo_stages(title, self.stages, undo_order)
        self._options = {option.action.name: option for step in steps for option in step.options}
        options = self._options.items()
        #: By option: the signal or approval that it waits for, and the children that it starts.
        self.signal_of = {name: each.signal for name, each in options if each.signal is not None}
        self.child_specs = {name: each.children for name, each in options if each.children}
        self.child_workflows = [it.workflow for it in self.child_specs.values() if it.workflow]
        #: Whether its runs get messages, even if they have no parent.
        self.takes_messages = any(
            each.children or (each.signal and each.signal_kind == SIGNAL) for _, each in options
        )
        self._item_plans = {
            name: Plan(title, version, [spec.item_step], (), converters, spec.item_converter)
            for name, spec in self.child_specs.items()
            if spec.item_step is not None
        }
        actions = [step.condition for step in steps if step.condition is not None]
        actions += [action for _, option in options for action in option.actions()]
        actions += [each for plan in self._item_plans.values() for each in plan.actions.values()]
        self.actions: dict[ActionKey, Action] = {
            (action.subject, action.name): action for action in actions
        }
        #: All that reading a journal depends on. Code, undos, retries and limits are left out, so
        #: that they can be fixed under the same version.
        self.outline = json.dumps([_outline(step) for step in steps])
        self.step_of = steps_in(self.outline)
        #: Runs are jobs of this task, so a worker with other steps never even claims one.
        self.task = f"{version}:{sha256(self.outline.encode()).hexdigest()[:12]}"

    def for_run(self, state: RunState) -> "Plan":
        """Return the plan that a run of this workflow follows. An item's has only its own step."""
        return self._item_plans[state.start["parent"]["step"]] if state.is_item else self

    def steps_before(self, name: str) -> set[str]:
        """Return the steps that are done before the step `name` begins."""
        names = [{step.name for step in stage} for stage in self.stages]
        position = next(index for index, stage in enumerate(names) if name in stage)
        return set[str]().union(*names[:position])

    @cached_property
    def has_typed_values(self) -> bool:
        """Whether a run may have stored values that need conversion."""
        plans = [self]
        for plan in plans:  # It grows. A workflow can be its own child.
            converters = [plan.converters.input_converter, plan.item_converter]
            converters += map(plan.converters.signal_converter, plan.signal_of.values())
            converters += [spec.item_converter for spec in plan.child_specs.values()]
            converters += [action.result for action in plan.actions.values()]
            if not all(each.is_plain for each in converters):
                return True
            children = {each.plan_version.plan for each in plan.child_workflows}
            plans += children.difference(plans)
        return False

    def load_result(self, name: str, stored: Any) -> Any:
        """Return a stored result of the step or alternative `name`, as its declared type."""
        option = self._options[name]
        if stored is None:  # A person has resolved the step, or a child has skipped all its steps.
            return None
        if (spec := option.children) is None:
            return option.action.result.load(stored, f"the stored result of {name!r}")
        plan = self._item_plans[name] if spec.workflow is None else spec.workflow.plan_version.plan
        if spec.each and isinstance(stored, list):
            return [plan.load_run_result(each) for each in stored]
        return plan.load_run_result(stored)

    def load_run_result(self, stored: Any) -> Any:
        """Return a whole run's stored result.

        It has its declared type if only one function can have returned it. Otherwise it is JSON.
        """
        last = self.steps[-1]
        if last.condition is None and len(last.options) == 1:
            return self.load_result(last.name, stored)
        return UNTYPED.load(stored, "the stored result")


def steps_in(outline: str) -> dict[str, str]:
    """Return the step that each option of a stored outline belongs to."""
    steps = json.loads(outline)
    return {name: step["options"][0][0] for step in steps for name, _ in step["options"]}


def approvals_in(outline: str) -> dict[str, str]:
    """Return the approval of each option of a stored outline that needs one."""
    options = (option for step in json.loads(outline) for option in step["options"])
    return {name: approval for name, approval in options if approval is not None}


def signals_in(outline: str) -> dict[str, str]:
    """Return the signal of each option of a stored outline that waits for one."""
    steps = json.loads(outline)
    return {name: signal for step in steps for name, signal in step.get("signals", {}).items()}


def last_step(outline: str, state: RunState) -> str | None:
    """Return the option that has the run's result: that of the last declared step that ran."""
    step_of = _cached_steps_in(outline)
    sources = state.sources(step_of)
    return next((sources[step] for step in reversed(step_of.values()) if step in sources), None)


def result_of(outline: str, state: RunState) -> Any:
    """Return the stored result of a run, or `None` if it skipped all its steps."""
    name = last_step(outline, state)
    return None if name is None else state.result_of(name)


_cached_steps_in = lru_cache(maxsize=256)(steps_in)


def describe_outline(outline: str) -> str:
    """Return an outline as text: `flight|later_flight(approval traveller), pay(pivot)`."""

    def option(step: dict[str, Any], name: str, approval: str | None) -> str:
        signal = step.get("signals", {}).get(name)
        marks = ["delay"] * (name in step.get("delays", ()))
        marks += [f"approval {approval}"] if approval else [f"signal {signal}"] if signal else []
        return name + "".join(f"({mark})" for mark in marks)

    return ", ".join(
        "|".join(option(step, *each) for each in step["options"])
        + "".join(f"|{name}" for name in step.get("item_alternatives", ()))
        + "".join(f"({mark})" for mark in ("pivot", "conditional", "each") if step.get(mark))
        + "".join(f"({mark} {step[mark]})" for mark in ("child", "group") if step.get(mark))
        for step in json.loads(outline)
    )


def _outline(step: PlanStep) -> dict[str, Any]:
    """Return one step's part of the outline."""
    options = {option.action.name: option for option in step.options}
    approvals = {name: it.signal for name, it in options.items() if it.signal_kind == APPROVAL}
    added: dict[str, Any] = {
        "signals": {n: it.signal for n, it in options.items() if it.signal and n not in approvals},
        "delays": [name for name, option in options.items() if option.delay is not None],
    }
    if (spec := step.options[0].children) is not None:
        alternatives = spec.item_step.options[1:] if spec.item_step else []
        added["each"], added["child"] = spec.each, spec.workflow and spec.workflow.name
        added["item_alternatives"] = [option.action.name for option in alternatives]
    # The text identifies a plan. So a key that is empty is left out, if older releases lack it.
    return {
        "options": [[name, approvals.get(name)] for name in options],
        "group": step.group,
        "pivot": step.pivot,
        "conditional": step.condition is not None,
    } | {key: value for key, value in added.items() if value}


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
    """Return the stages in the order of undoing: the steps in `first`, then the rest in reverse."""
    by_name = {step.name: step for stage in stages for step in stage}
    for name in first:
        if name not in by_name:
            raise ConfigError(
                f"{title}: undo_order names {name!r}, but the steps are {', '.join(by_name)}"
            )
    rest = ([step for step in stage if step.name not in first] for stage in reversed(stages))
    return [[by_name[name]] for name in first] + [stage for stage in rest if stage]
