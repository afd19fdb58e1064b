"""The settings and metrics of `LastGood`.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `LastGood`, or write them in a configuration file. `policy.py` explains what
the policy does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Required, TypeAlias

from seawall.core.durations import DurationLike
from seawall.core.matchers import ExceptionEntry, ExceptionList
from seawall.core.policy import PolicySettings
from seawall.core.settings import (
    REQUIRED,
    Boolean,
    Duration,
    Exceptions,
    Function,
    Integer,
    setting,
)
from seawall.core.shapes import Args, Kwargs
from seawall.policies.keywords import PolicyKeywords

Key: TypeAlias = Callable[[Args, Kwargs], object] | Literal["arguments"]


class _Key(Function):
    """Validates `key`, which is "arguments" or a function."""

    #: A configuration file gives these as they are, and not through `names=`.
    words = ("arguments",)

    @property
    def expects(self) -> str:
        return f"'arguments', if the result depends on nothing else, or {super().expects}"

    def parse(self, value: Any) -> Any:
        return value if isinstance(value, str) and value in self.words else super().parse(value)


@dataclass(frozen=True, kw_only=True, slots=True)
class LastGoodSettings(PolicySettings):
    """The settings of a `LastGood`. Durations are in seconds."""

    key: Key = setting(
        REQUIRED, _Key("args", "kwargs"), "Calls with the same key may get each other's result."
    )
    max_age: float = setting(300.0, Duration(1), "An older result is never returned.")
    max_entries: int = setting(
        1000, Integer(1), "How many results are saved. The oldest is deleted first."
    )
    serve_on_exceptions: tuple[ExceptionEntry, ...] = setting(
        (),
        Exceptions(),
        "Errors that get the saved result, as rejections do. Unset: transient errors.",
    )
    ignore_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "Errors that are always raised, whatever else matches."
    )
    result_predicate: Callable[[Any], object] | None = setting(
        None, Function("result"), "If it returns true, the result is a failure and is not saved."
    )
    copy_results: bool = setting(
        True, Boolean(), "Save and return deep copies, so that no caller sees another's changes."
    )


class LastGoodKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `LastGood`, for type checkers."""

    key: Required[Key]
    max_age: DurationLike
    max_entries: int
    serve_on_exceptions: ExceptionList
    ignore_exceptions: ExceptionList
    result_predicate: Callable[[Any], object] | None
    copy_results: bool


@dataclass(frozen=True, slots=True)
class LastGoodMetrics:
    """`entries` is the number of stored results, and the other fields are totals.

    `unkept_results` counts the results that could not be stored, such as those that cannot be
    copied.
    """

    entries: int
    served_calls: int
    missed_calls: int
    unkept_results: int
