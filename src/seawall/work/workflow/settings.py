"""The settings of a workflow, its steps and its runs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from seawall.core.durations import MILLISECOND, DurationLike
from seawall.core.errors import ConfigError
from seawall.core.settings import Boolean, Duration, Instance, Integer, Settings, Validator, setting
from seawall.core.shapes import Shape, shape_of
from seawall.policies.retry.policy import Retry
from seawall.work.queues.settings import Name


class _NameList(Validator):
    expects = "a list of step names, each given once"

    def parse(self, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple):
            raise ValueError
        names = tuple(map(Name().parse, value))
        if len(set(names)) < len(names):
            raise ValueError
        return names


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


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkflowSettings(Settings):
    """The settings of a `Workflow`."""

    version: int = setting(1, Integer(0), "A worker takes only the runs of its own version.")
    lease: float = setting(
        15.0, Duration(100 * MILLISECOND), "How long a dead or frozen worker keeps its runs."
    )
    deadline: float | None = setting(
        None, Duration(MILLISECOND), "A run that is unfinished this long after `start` is undone."
    )
    complete_by: float = setting(
        300.0, Duration(MILLISECOND), "The time for an attempt, unless its step sets another."
    )
    retry: Retry | None = setting(
        None,
        Instance(Retry),
        "For steps that set none. Unset: transient errors are retried for 15 minutes, or for a day "
        "past a pivot. Other failures get 3 attempts.",
    )
    undo_retry: Retry | None = setting(
        None,
        Instance(Retry),
        "For undos that set none. Unset: transient errors are retried for a day. Other failures "
        "get 5 attempts.",
    )
    undo_order: tuple[str, ...] = setting(
        (), _NameList(), "Steps to undo first, in this order. The rest follow, last first."
    )
    retention: float = setting(
        30 * 86_400.0,
        Duration(),
        "How long a completed or compensated run keeps its journal and its id.",
    )
    max_abandoned_steps: int = setting(
        100,
        Integer(1, 10_000),
        "A worker takes no runs while this many attempts that it gave up on have not returned.",
    )


class WorkflowKeywords(TypedDict, total=False):
    """The keyword arguments of `Workflow`, for type checkers."""

    version: int
    lease: DurationLike
    deadline: DurationLike | None
    complete_by: DurationLike
    retry: Retry | None
    undo_retry: Retry | None
    undo_order: Sequence[str]
    retention: DurationLike
    max_abandoned_steps: int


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

    name: str | None = setting(None, Name(), "The name in the journal. Unset: the function's.")
    approval: str | None = setting(None, Name(), "The approval to wait for before it runs.")
    timeout: float | None = setting(
        None, Duration(MILLISECOND), "An approval that takes longer than this counts as refused."
    )

    def check_consistency(self) -> None:
        if self.timeout is not None and self.approval is None:
            raise ConfigError(
                "timeout limits the wait for an approval, and there is none. "
                "To limit the function, use complete_by"
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSettings(AlternativeSettings):
    """The settings of a step."""

    when: Callable[[Any], object] | None = setting(
        None, StepFunction(), "The step is skipped unless this is true. The answer is journaled."
    )
    group: str | None = setting(
        None, Name(), "Steps that follow one another with the same group run in parallel."
    )
    pivot: bool = setting(False, Boolean(), "Once this step is done, the run only moves forward.")


class UndoKeywords(TypedDict, total=False):
    """The keyword arguments of `Step.undo`, for type checkers."""

    retry: Retry | None
    complete_by: DurationLike | None


class AlternativeKeywords(UndoKeywords, total=False):
    """The keyword arguments of `Step.alternative`, for type checkers."""

    name: str | None
    approval: str | None
    timeout: DurationLike | None


class StepKeywords(AlternativeKeywords, total=False):
    """The keyword arguments of `Workflow.step`, for type checkers."""

    when: Callable[[Any], object] | None
    group: str | None
    pivot: bool
