"""Declaring steps, their undos and their alternatives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, Unpack, overload

from seawall.core.durations import nanos
from seawall.core.errors import ConfigError
from seawall.core.shapes import Shape, shape_of
from seawall.work.execution import retries
from seawall.work.queues.settings import Name
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.entries import CONDITION, STEP, UNDO
from seawall.work.workflow.plan import Action, Plan, PlanStep, StepOption
from seawall.work.workflow.settings import (
    AlternativeKeywords,
    AlternativeSettings,
    StepFunction,
    StepSettings,
    UndoKeywords,
    UndoSettings,
    WorkflowSettings,
)

R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[[StepContext], object])

MAX_STEPS = 500


class Step(Generic[R]):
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

    def __init__(self, title: str, settings: WorkflowSettings) -> None:
        self._title, self._settings = title, settings
        self._steps: list[PlanStep] = []
        self._names: set[str] = set()

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan of the declared steps."""
        return Plan(self._title, self._settings.version, self._steps, self._settings.undo_order)

    def add_step(self, given: Mapping[str, Any], fn: Any) -> Step[Any]:
        """Declare `fn` as the next step, with the settings `given`."""
        name = self._name(fn, given)
        owner = f"{self._title}, step {name!r}"
        settings = StepSettings.build(owner, given)
        if settings.group is not None:
            if settings.pivot:
                raise ConfigError(f"{owner}: a pivot cannot run in parallel with other steps")
            groups = [step.group for step in self._steps]
            if settings.group in groups and groups[-1] != settings.group:
                raise ConfigError(f"{owner}: the steps of a group must follow one another")
        step = PlanStep(name, settings.group, settings.pivot, None)
        if settings.when is not None:
            step.condition = self._action(CONDITION, name, name, settings.when, settings)
        self._steps.append(step)
        return self._add_option(step, name, fn, settings)

    def add_alternative(self, step: PlanStep, given: Mapping[str, Any], fn: Any) -> Step[Any]:
        """Declare `fn` as the next alternative of `step`."""
        name = self._name(fn, given)
        settings = AlternativeSettings.build(f"{self._title}, alternative {name!r}", given)
        return self._add_option(step, name, fn, settings)

    def add_undo(self, option: StepOption, fn: Any, given: Mapping[str, Any]) -> None:
        """Declare `fn` as the undo of `option`."""
        name, step = option.action.name, option.action.step
        owner = f"{self._title}, the undo of {name!r}"
        self._require_open()
        StepFunction().check(owner, fn)
        if option.undo is not None:
            raise ConfigError(f"{self._title}: step {name!r} has an undo already")
        option.undo = self._action(UNDO, name, step, fn, UndoSettings.build(owner, given))

    def _name(self, fn: Any, given: Mapping[str, Any]) -> str:
        self._require_open()
        StepFunction().check(f"{self._title}: a step", fn)
        name = given.get("name") or getattr(fn, "__name__", "<lambda>")
        if name == "<lambda>":
            raise ConfigError(f"{self._title}: a step whose function has no name needs name=")
        if Name().check(f"{self._title}: a step's name", name) in self._names:
            raise ConfigError(
                f"{self._title} has two steps named {name!r}. The journal tells steps apart by "
                "name, so rename one, or give it name="
            )
        if len(self._names) >= MAX_STEPS:
            raise ConfigError(f"{self._title} has more than {MAX_STEPS} steps and alternatives")
        return name

    def _add_option(
        self, step: PlanStep, name: str, fn: Any, settings: AlternativeSettings
    ) -> Step[Any]:
        action = self._action(STEP, name, step.name, fn, settings, pivot=step.pivot)
        timeout = None if settings.timeout is None else nanos(settings.timeout)
        step.options.append(StepOption(action, settings.approval, timeout))
        self._names.add(name)
        return Step(self, step, step.options[-1])

    def _action(
        self, subject: str, name: str, step: str, fn: Any, own: UndoSettings, pivot: bool = False
    ) -> Action:
        shared = self._settings
        if subject == UNDO:
            rules = retries.UNDOS.unless(own.retry or shared.undo_retry)
        else:
            rules = retries.STEPS.unless(own.retry or shared.retry)
        limit = nanos(own.complete_by or shared.complete_by)
        if isinstance(fn, Step):
            fn = fn._option.action.fn
        return Action(subject, name, step, fn, shape_of(fn) is Shape.COROUTINE, rules, limit, pivot)

    def _require_open(self) -> None:
        if "plan" in vars(self):
            raise ConfigError(
                f"{self._title} is in use, so its steps are fixed. Declare them all before "
                "starting a run or a worker"
            )
