"""Collects the steps that a user declares on a workflow, and checks them.

`@workflow.step` calls the workflow's `Builder`, and returns a `Step`. The user declares undos and
alternatives on that `Step`. When the workflow is first used, the builder makes its plan.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, Unpack, overload

from seawall.core.copies import SharedByCopies
from seawall.core.durations import nanos
from seawall.core.errors import ConfigError
from seawall.core.shapes import Shape, shape_of
from seawall.work.conversion import UNTYPED, Converter
from seawall.work.execution import retries
from seawall.work.ids import NAME
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import APPROVAL, CONDITION, DELAY, ITEMS, STEP, UNDO, Subject
from seawall.work.workflow.plan import (
    Action,
    ChildSpec,
    ChildWorkflow,
    Converters,
    Plan,
    PlanStep,
    StepOption,
)
from seawall.work.workflow.settings import WorkflowSettings
from seawall.work.workflow.step_functions import ChildInputs
from seawall.work.workflow.step_settings import (
    DEFAULT_MAX_RUNNING,
    AlternativeKeywords,
    AlternativeSettings,
    ChildSettings,
    StepFunction,
    StepSettings,
    UndoKeywords,
    UndoSettings,
)

R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[[StepContext], object])

MAX_STEPS = 500


class Step(SharedByCopies, Generic[R]):
    """A declared step or alternative. Use `undo` and `alternative` to declare more for it.

    Calling it calls the function directly, which is useful in a unit test.
    """

    def __init__(self, builder: "Builder", step: PlanStep, option: StepOption) -> None:
        functools.update_wrapper(self, option.action.fn, updated=())
        self.name = option.action.name
        self._builder, self._step, self._option = builder, step, option

    def __call__(self, ctx: StepContext) -> R:
        result: R = self._option.action.fn(ctx)
        return result

    @overload
    def undo(self, fn: F, /) -> F: ...
    @overload
    def undo(self, /, **settings: Unpack[UndoKeywords]) -> Callable[[F], F]: ...
    def undo(self, fn: Any = None, /, **settings: Any) -> Any:
        """Declare what undoes this step.

        It must also work if the step did nothing, or only a part.
        """

        def declare(fn: F) -> F:
            self._builder.add_undo(self._option, fn, settings)
            return fn

        return declare if fn is None else declare(fn)

    @overload
    def alternative(self, fn: Callable[[StepContext], T], /) -> "Step[T]": ...
    @overload
    def alternative(
        self, /, **settings: Unpack[AlternativeKeywords]
    ) -> Callable[[Callable[[StepContext], T]], "Step[T]"]: ...
    def alternative(self, fn: Any = None, /, **settings: Any) -> Any:
        """Declare what to try when this step, and each alternative declared so far, gives up."""
        declare = functools.partial(self._builder.add_alternative, self._step, settings)
        return declare if fn is None else declare(fn)

    def __repr__(self) -> str:
        return f"<Step {self.name!r}>"


class Builder:
    """Collects and checks a workflow's declarations. After `plan` is read, it accepts no more."""

    def __init__(self, title: str, settings: WorkflowSettings, converters: Converters) -> None:
        self._title, self._settings, self._converters = title, settings, converters
        self._steps: list[PlanStep] = []
        self._names: set[str] = set()
        self._own_settings: dict[Action, UndoSettings] = {}
        #: By the name of each signal and approval: which of the two it is.
        self._signal_kinds: dict[str, Subject] = {}

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan of the declared steps."""
        version, undo_order = self._settings.version, self._settings.undo_order
        return Plan(self._title, version, self._steps, undo_order, self._converters)

    def add_step(self, given: Mapping[str, Any], fn: Any) -> Step[Any]:
        """Declare `fn` as the next step, with the settings `given`."""
        name = self._name(fn, given)
        settings = StepSettings.build(f"{self._title}, step {name!r}", given)
        step = self._new_step(name, settings, settings.pivot)
        action = self._action(STEP, name, name, fn, settings, pivot=step.pivot)
        if settings.each is None:
            option = self._add_option(step, action, settings)
            self._steps.append(step)
            return Step(self, step, option)
        item_step = PlanStep(name, None, False, None, [StepOption(action)])
        converter = Converter.of_items(settings.each, settings.item)
        spec = ChildSpec(None, item_step, True, _max_running(settings), converter)
        self._add_children(step, spec, ChildInputs(settings.each, None, False, converter), settings)
        return Step(self, item_step, item_step.options[0])

    def add_child(self, workflow: ChildWorkflow, given: Mapping[str, Any]) -> Step[Any]:
        """Declare a run of `workflow`, or one for each item of a list, as the next step."""
        self._require_open()
        name = self._check_name(given.get("name") or workflow.name)
        settings = ChildSettings.build(f"{self._title}, child {name!r}", given)
        step = self._new_step(name, settings, False)
        spec = ChildSpec(workflow, None, settings.each is not None, _max_running(settings))
        inputs = ChildInputs(settings.each, settings.input, True, workflow.input_converter)
        return Step(self, step, self._add_children(step, spec, inputs, settings))

    def add_alternative(self, step: PlanStep, given: Mapping[str, Any], fn: Any) -> Step[Any]:
        """Declare `fn` as the next alternative of `step`."""
        name = self._name(fn, given)
        owner = f"{self._title}, alternative {name!r}"
        settings = AlternativeSettings.build(owner, given)
        if step not in self._steps and (settings.signal or settings.approval):
            raise ConfigError(f"{owner}: an item of a fan-out cannot wait for a signal or approval")
        if (spec := step.options[0].children) is not None and spec.each:
            raise ConfigError(
                f"{owner}: children with each= have no alternative. Declare it in their workflow"
            )
        action = self._action(STEP, name, step.name, fn, settings, pivot=step.pivot)
        return Step(self, step, self._add_option(step, action, settings))

    def add_undo(self, option: StepOption, fn: Any, given: Mapping[str, Any]) -> None:
        """Declare `fn` as the undo of `option`."""
        name, step = option.action.name, option.action.step
        owner = f"{self._title}, the undo of {name!r}"
        self._require_open()
        StepFunction().check(owner, fn)
        if option.children is not None:
            raise ConfigError(f"{owner}: a child is undone by the undos of its own steps")
        if option.undo is not None:
            raise ConfigError(f"{self._title}: step {name!r} has an undo already")
        option.undo = self._action(UNDO, name, step, fn, UndoSettings.build(owner, given))

    def _name(self, fn: Any, given: Mapping[str, Any]) -> str:
        self._require_open()
        StepFunction().check(f"{self._title}: a step", fn)
        name = given.get("name") or getattr(fn, "__name__", "<lambda>")
        if name == "<lambda>":
            raise ConfigError(f"{self._title}: a step whose function has no name needs name=")
        return self._check_name(name)

    def _check_name(self, name: str) -> str:
        if NAME.check(f"{self._title}: a step's name", name) in self._names:
            raise ConfigError(
                f"{self._title} has two steps named {name!r}. The journal tells steps apart by "
                "name, so rename one, or give it name="
            )
        if len(self._names) >= MAX_STEPS:
            raise ConfigError(f"{self._title} has more than {MAX_STEPS} steps and alternatives")
        return name

    def _new_step(self, name: str, settings: StepSettings | ChildSettings, pivot: bool) -> PlanStep:
        owner = f"{self._title}, step {name!r}"
        if settings.group is not None:
            if pivot:
                raise ConfigError(f"{owner}: a pivot cannot run in parallel with other steps")
            groups = [step.group for step in self._steps]
            if settings.group in groups and groups[-1] != settings.group:
                raise ConfigError(f"{owner}: the steps of a group must follow one another")
        step = PlanStep(name, settings.group, pivot, None)
        if settings.when is not None:
            step.condition = self._action(CONDITION, name, name, settings.when, settings)
        return step

    def _add_children(
        self, step: PlanStep, spec: ChildSpec, inputs: ChildInputs, settings: AlternativeSettings
    ) -> StepOption:
        """Complete `step` as one whose work is done by children."""
        is_async = any(fn and shape_of(fn) is Shape.COROUTINE for fn in (inputs.each, inputs.input))
        fn = inputs.call_async if is_async else inputs
        option = self._add_option(
            step, self._action(ITEMS, step.name, step.name, fn, settings), settings
        )
        option.children = spec
        self._steps.append(step)
        return option

    def _add_option(
        self, step: PlanStep, action: Action, settings: AlternativeSettings
    ) -> StepOption:
        """Add `action` as the next option of `step`, with the delay and the signal it waits for."""
        option = StepOption(action, signal=settings.signal or settings.approval)
        if settings.approval is not None:
            option.signal_kind = APPROVAL
        kind = option.signal_kind
        if option.signal and self._signal_kinds.setdefault(option.signal, kind) != kind:
            raise ConfigError(f"{self._title}: {option.signal!r} names a signal and an approval")
        if settings.timeout is not None:
            option.timeout = nanos(settings.timeout)
        if callable(settings.delay):
            option.delay = self._action(DELAY, action.name, step.name, settings.delay, settings)
        elif settings.delay is not None:
            option.delay = nanos(settings.delay)
        step.options.append(option)
        self._names.add(action.name)
        return option

    def _action(
        self,
        subject: Subject,
        name: str,
        step: str,
        fn: Any,
        own: UndoSettings,
        pivot: bool = False,
    ) -> Action:
        """Return the `Action` for `fn`. `own` is the settings that its decorator was given."""
        rules, limit = self._limits(subject, own)
        if isinstance(fn, Step):
            fn = fn._option.action.fn
        is_async = shape_of(fn) is Shape.COROUTINE
        result = Converter.of_result(fn) if subject == STEP else UNTYPED
        action = Action(subject, name, step, fn, is_async, rules, limit, pivot, result)
        self._own_settings[action] = own
        return action

    def _limits(self, subject: Subject, own: UndoSettings) -> tuple[retries.RetryRules, int]:
        """Return an action's retry rules and time limit: its own, or else the workflow's."""
        shared = self._settings
        if subject == UNDO:
            rules = retries.UNDOS.unless(own.retry or shared.undo_retry)
        else:
            rules = retries.STEPS.unless(own.retry or shared.retry)
        return rules, nanos(own.complete_by or shared.complete_by)

    def apply_settings(self, settings: WorkflowSettings) -> None:
        """Give new workflow settings to the steps that inherit them, from their next attempt."""
        self._settings = settings
        for action, own in list(self._own_settings.items()):
            action.rules, action.complete_by = self._limits(action.subject, own)

    def _require_open(self) -> None:
        if "plan" in vars(self):
            raise ConfigError(
                f"{self._title} is in use, so its steps are fixed. Declare them all before "
                "starting a run or a worker"
            )


def _max_running(settings: StepSettings | ChildSettings) -> int:
    return settings.max_running or DEFAULT_MAX_RUNNING
