"""The settings of a workflow's steps, alternatives, undos and child workflows.

`@workflow.step(...)` and the other decorators build these classes from a user's keyword arguments.
Each `setting` has a default, a validator, and the description that the manual shows.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

from seawall.core.durations import MILLISECOND, DurationLike
from seawall.core.errors import ConfigError
from seawall.core.settings import Boolean, Duration, Instance, Integer, Settings, Validator, setting
from seawall.core.shapes import Shape, shape_of
from seawall.policies.retry.policy import Retry
from seawall.work.ids import NAME

#: The children of one step that run at the same time, unless the step sets another number.
DEFAULT_MAX_RUNNING = 100


class StepFunction(Validator):
    """Accepts a function that can be a step, an undo or a condition."""

    expects = "a plain or async function that takes one argument, the context"

    def parse(self, value: Any) -> Any:
        try:
            if shape_of(value) not in (Shape.PLAIN, Shape.COROUTINE):
                raise ValueError
            inspect.signature(value).bind(None)
        except TypeError:
            raise ValueError from None
        return value


class _Delay(Validator):
    expects = "a duration, or a function of the context that returns a duration or a datetime"

    def parse(self, value: Any) -> Any:
        return (StepFunction() if callable(value) else Duration()).parse(value)


class _Annotation(Validator):
    expects = "a type annotation"

    def parse(self, value: Any) -> Any:
        return value


@dataclass(frozen=True, kw_only=True, slots=True)
class UndoSettings(Settings):
    """The settings of an undo. Alternatives and steps have these too."""

    retry: Retry | None = setting(
        None, Instance(Retry), "Which errors are retried, how often and how soon."
    )
    complete_by: float | None = setting(
        None, Duration(MILLISECOND), "An attempt that takes longer than this has failed."
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class AlternativeSettings(UndoSettings):
    """The settings of an alternative. Steps have these too."""

    name: str | None = setting(None, NAME, "The name in the journal. Unset: the function's.")
    delay: float | Callable[[Any], Any] | None = setting(
        None, _Delay(), "How long the step waits before it runs, or until when."
    )
    signal: str | None = setting(None, NAME, "The signal that the step waits for.")
    approval: str | None = setting(None, NAME, "The approval that the step waits for.")
    timeout: float | None = setting(
        None, Duration(MILLISECOND), "The step fails if its signal or approval takes longer."
    )

    def check_consistency(self) -> None:
        if self.signal is not None and self.approval is not None:
            raise ConfigError(
                "a step waits for a signal or for an approval; for both, use two steps"
            )
        if self.timeout is not None and self.approval is None and self.signal is None:
            raise ConfigError(
                "timeout limits the wait for an approval or a signal, and there is none. "
                "To limit the function, use complete_by"
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class _SequenceSettings(AlternativeSettings):
    """The settings that steps and child workflows share."""

    when: Callable[[Any], object] | None = setting(
        None, StepFunction(), "The step is skipped unless this returns true. The result is stored."
    )
    group: str | None = setting(
        None, NAME, "Steps that follow one another with the same group run in parallel."
    )
    each: Callable[[Any], Any] | None = setting(
        None, StepFunction(), "Returns a list. The step runs once for each item of it."
    )
    max_running: int | None = setting(
        None,
        Integer(1, 10_000),
        f"How many items of one run may run, or be undone, at once. Unset: {DEFAULT_MAX_RUNNING}.",
    )

    def check_consistency(self) -> None:
        AlternativeSettings.check_consistency(self)
        if self.max_running is not None and self.each is None:
            raise ConfigError("max_running limits the items of each=, and there is none")


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSettings(_SequenceSettings):
    """The settings of a step."""

    pivot: bool = setting(False, Boolean(), "Once this step is done, the run only moves forward.")
    item: Any = setting(
        None, _Annotation(), "The type of `ctx.item`. Unset: from the annotation of `each`."
    )

    def check_consistency(self) -> None:
        _SequenceSettings.check_consistency(self)
        if self.item is not None and self.each is None:
            raise ConfigError("item is the type of the items of each=, and there is none")
        if self.pivot and self.each is not None:
            raise ConfigError(
                "a step with each= cannot be a pivot. Put a pivot before it, so that no item is "
                "ever undone"
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class ChildSettings(_SequenceSettings):
    """The settings of a step that is a child workflow."""

    input: Callable[[Any], Any] | None = setting(
        None, StepFunction(), "Returns the child's input. Unset: the item, or the parent's input."
    )

    def check_consistency(self) -> None:
        _SequenceSettings.check_consistency(self)
        if self.retry is not None or self.complete_by is not None:
            raise ConfigError(
                "a child takes no retry or complete_by. Set retry, complete_by or deadline on its "
                "own workflow"
            )


class UndoKeywords(TypedDict, total=False):
    """The keyword arguments of `Step.undo`, for type checkers."""

    retry: Retry | None
    complete_by: DurationLike | None


class _WaitKeywords(TypedDict, total=False):
    name: str | None
    delay: DurationLike | Callable[[Any], Any] | None
    signal: str | None
    approval: str | None
    timeout: DurationLike | None


class _SequenceKeywords(_WaitKeywords, total=False):
    when: Callable[[Any], object] | None
    group: str | None
    each: Callable[[Any], Any] | None
    max_running: int | None


class AlternativeKeywords(UndoKeywords, _WaitKeywords, total=False):
    """The keyword arguments of `Step.alternative`, for type checkers."""


class StepKeywords(UndoKeywords, _SequenceKeywords, total=False):
    """The keyword arguments of `Workflow.step`, for type checkers."""

    pivot: bool
    item: Any


class ChildKeywords(_SequenceKeywords, total=False):
    """The keyword arguments of `Workflow.child`, for type checkers."""

    input: Callable[[Any], Any] | None
