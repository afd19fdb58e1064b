"""The settings of a circuit breaker.

Each field declares its default, its valid values and its description. Keyword arguments,
configuration files and the tables in the docs all use this one declaration.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self, cast

from seawall.core.durations import MILLISECOND, DurationLike
from seawall.core.errors import ConfigError
from seawall.core.matchers import ErrorPredicate, ExceptionEntry, ExceptionList
from seawall.core.settings import (
    Boolean,
    Choice,
    Duration,
    Exceptions,
    Function,
    Integer,
    Number,
    declared,
    setting,
)
from seawall.policies.backoff import JITTER, MULTIPLIER, with_implied_flags
from seawall.policies.breaker.state import State
from seawall.policies.keywords import BackoffKeywords, HealthKeywords
from seawall.policies.shared.settings import LEASE, SharedKeywords, SharedSettings

_PERCENT = Number(0, 100, above=True)


class SlidingWindowType(StrEnum):
    """Whether the size of a breaker's window counts calls or seconds."""

    COUNT_BASED = "COUNT_BASED"
    TIME_BASED = "TIME_BASED"


@dataclass(frozen=True, kw_only=True, slots=True)
class CircuitBreakerSettings(SharedSettings):
    """The settings of a `CircuitBreaker`. Durations are seconds."""

    failure_rate_threshold: float = setting(
        50.0, _PERCENT, "The breaker opens when this percentage of the window has failed."
    )
    slow_call_rate_threshold: float = setting(
        100.0, _PERCENT, "The breaker opens when this percentage of the window was slow."
    )
    slow_call_duration_threshold: float = setting(
        60.0, Duration(1), "A call that takes longer than this is slow."
    )
    sliding_window_type: SlidingWindowType = setting(
        SlidingWindowType.COUNT_BASED,
        Choice(*SlidingWindowType),
        "Whether the window's size counts calls or seconds.",
    )
    sliding_window_size: int = setting(100, Integer(1), "The calls, or seconds, in the window.")
    minimum_number_of_calls: int = setting(
        100, Integer(1), "The calls needed to compute rates. A full count window is enough."
    )
    consecutive_failures: int | None = setting(
        None, Integer(1), "Open after this many failures in a row, not at a failure rate."
    )
    wait_duration_in_open_state: float = setting(
        60.0, Duration(MILLISECOND), "How long the breaker rejects calls before it probes."
    )
    enable_exponential_backoff: bool = setting(
        False, Boolean(), "Whether the open wait grows each time the probes fail."
    )
    exponential_backoff_multiplier: float = setting(
        1.5, MULTIPLIER, "With backoff, each open wait is this many times the one before."
    )
    exponential_max_wait_duration_in_open_state: float | None = setting(
        None, Duration(MILLISECOND), "With backoff, the longest open wait."
    )
    enable_randomized_wait: bool = setting(False, Boolean(), "Whether open waits are randomized.")
    randomized_wait_factor: float = setting(
        0.5, JITTER, "A randomized wait is up to this fraction shorter or longer."
    )
    automatic_transition_from_open_to_half_open_enabled: bool = setting(
        False, Boolean(), "Become half-open when the wait ends, not at the next call."
    )
    permitted_number_of_calls_in_half_open_state: int = setting(
        10, Integer(1), "How many probes a half-open breaker admits in all."
    )
    max_wait_duration_in_half_open_state: float = setting(
        0.0, Duration(), "How long the breaker may stay half-open. 0 means no limit."
    )
    transition_to_state_after_wait_duration: State = setting(
        State.OPEN, Choice(State.OPEN, State.CLOSED), "The state after too long in half-open."
    )
    initial_state: State = setting(State.CLOSED, Choice(*State), "The state of a new breaker.")
    record_exceptions: tuple[ExceptionEntry, ...] = setting(
        (),
        Exceptions(),
        "The errors that are failures; others are successes. With no list and no predicate, all "
        "but definite answers.",
    )
    record_failure_predicate: ErrorPredicate | None = setting(
        None, Function("error"), "An error for which it returns true is a failure too."
    )
    ignore_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "Errors that are not counted, whatever else matches."
    )
    ignore_exception_predicate: ErrorPredicate | None = setting(
        None, Function("error"), "An error for which it returns true is ignored too."
    )
    record_result_predicate: Callable[[Any], object] | None = setting(
        None,
        Function("result"),
        "If it returns true, the result is a failure, but is still returned.",
    )
    max_keys: int = setting(100_000, Integer(1), "How many keys have a circuit in one process.")
    log_keys: bool = setting(False, Boolean(), "Whether keys may appear in the log and the store.")
    lease: float = setting(10.0, LEASE, "With a store, how long a dead process keeps its probes.")
    register_health_indicator: bool = setting(
        False, Boolean(), "Whether the health report shows this breaker."
    )
    allow_health_indicator_to_fail: bool = setting(
        False, Boolean(), "Whether the health report is `DOWN` while this breaker is open."
    )

    @classmethod
    def build(cls, owner: str, values: Mapping[str, Any], base: Self | None = None) -> Self:
        # `super()` needs its arguments in a dataclass with slots.
        return super(CircuitBreakerSettings, cls).build(owner, with_implied_flags(values), base)

    def check_consistency(self) -> None:
        for name in _replaced_settings(self.consecutive_failures):
            if getattr(self, name) != declared(cast(type, type(self)))[name].default:
                raise ConfigError(f"{name} has no effect with consecutive_failures. Remove one")

    @property
    def counts_seconds(self) -> bool:
        """Whether the window's size is in seconds, and not in calls."""
        return self.sliding_window_type is SlidingWindowType.TIME_BASED

    @property
    def calls_needed(self) -> int:
        """How many calls are needed before the rates apply. A full window is always enough."""
        minimum = self.minimum_number_of_calls
        return minimum if self.counts_seconds else min(minimum, self.sliding_window_size)

    def effective(self) -> Self:
        """Return the settings for the state machine, which knows only windows and rates."""
        replaced = _replaced_settings(self.consecutive_failures)
        return replace(self, **replaced) if replaced else self


def _replaced_settings(consecutive_failures: int | None) -> dict[str, Any]:
    """Return the settings that express "N failures in a row" as a window and a rate.

    The window has N calls, and all of them must fail. A half-open breaker admits one probe.
    """
    if consecutive_failures is None:
        return {}
    return {
        "failure_rate_threshold": 100.0,
        "sliding_window_type": SlidingWindowType.COUNT_BASED,
        "sliding_window_size": consecutive_failures,
        "minimum_number_of_calls": consecutive_failures,
        "permitted_number_of_calls_in_half_open_state": 1,
    }


class CircuitBreakerKeywords(HealthKeywords, BackoffKeywords, SharedKeywords, total=False):
    """The keyword arguments of `CircuitBreaker`, for type checkers."""

    failure_rate_threshold: float
    slow_call_rate_threshold: float
    slow_call_duration_threshold: DurationLike
    sliding_window_type: SlidingWindowType | str
    sliding_window_size: int
    minimum_number_of_calls: int
    consecutive_failures: int | None
    max_keys: int
    log_keys: bool
    wait_duration_in_open_state: DurationLike
    exponential_max_wait_duration_in_open_state: DurationLike | None
    automatic_transition_from_open_to_half_open_enabled: bool
    permitted_number_of_calls_in_half_open_state: int
    max_wait_duration_in_half_open_state: DurationLike
    transition_to_state_after_wait_duration: State | str
    initial_state: State | str
    lease: DurationLike
    record_exceptions: ExceptionList
    record_failure_predicate: ErrorPredicate | None
    ignore_exceptions: ExceptionList
    ignore_exception_predicate: ErrorPredicate | None
    record_result_predicate: Callable[[Any], object] | None
