"""The settings and metrics of a retry.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `Retry`, or write them in a configuration file. `policy.py` explains what
the policy does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from seawall.core.durations import MILLISECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.matchers import ErrorPredicate, ExceptionEntry, ExceptionList
from seawall.core.policy import PolicySettings
from seawall.core.settings import (
    Boolean,
    Duration,
    Exceptions,
    Function,
    Instance,
    Integer,
    setting,
)
from seawall.policies.backoff import JITTER, MULTIPLIER, with_implied_flags
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.keywords import BackoffKeywords, PolicyKeywords

_UNLIMITED_ATTEMPTS = 10**15


@dataclass(frozen=True, kw_only=True, slots=True)
class RetrySettings(PolicySettings):
    """The settings of a `Retry`. Durations are in seconds."""

    max_attempts: int = setting(
        3,
        Integer(1),
        "How many attempts a call gets, the first included. With `max_total_duration`, `None` "
        "means no limit.",
    )
    wait_duration: float = setting(0.5, Duration(), "The wait after the first failed attempt.")
    enable_exponential_backoff: bool = setting(
        False,
        Boolean(),
        "Whether each wait is longer. In code, either of the next two settings turns it on.",
    )
    exponential_backoff_multiplier: float = setting(
        1.5, MULTIPLIER, "With backoff, each wait is this many times the one before."
    )
    exponential_max_wait_duration: float | None = setting(
        None, Duration(MILLISECOND), "With backoff, the longest wait."
    )
    enable_randomized_wait: bool = setting(
        False, Boolean(), "Whether waits are randomized. In code, the next setting turns it on."
    )
    randomized_wait_factor: float = setting(
        0.5, JITTER, "A randomized wait is up to this fraction shorter or longer."
    )
    interval_bi_function: Callable[[int, Any], DurationLike] | None = setting(
        None,
        Function("attempt", "error_or_result"),
        "Returns the wait after a failed attempt, in place of the settings above.",
    )
    enable_full_jitter: bool = setting(
        False,
        Boolean(),
        "Whether each wait is a random time between zero and its normal length.",
    )
    retry_after: Callable[[Any], object] | None = setting(
        None,
        Function("error_or_result"),
        "Returns the wait that the server asked for, if seawall cannot find it.",
    )
    max_retry_after: float = setting(
        60.0, Duration(), "A failure that asks for a longer wait than this is not retried."
    )
    max_total_duration: float | None = setting(
        None, Duration(1), "No attempt starts later than this after the first one did."
    )
    budget: RetryBudget | None = setting(
        None, Instance(RetryBudget), "A budget that each attempt after the first is taken from."
    )
    idempotent: bool = setting(
        False, Boolean(), "Whether an attempt may start while one that timed out is still running."
    )
    retry_exceptions: tuple[ExceptionEntry, ...] = setting(
        (),
        Exceptions(),
        "The errors to retry. With no list and no predicate, all but definite answers.",
    )
    retry_exception_predicate: ErrorPredicate | None = setting(
        None, Function("error"), "An error for which it returns true is retried too."
    )
    ignore_exceptions: tuple[ExceptionEntry, ...] = setting(
        (), Exceptions(), "Errors that are raised at once, whatever else matches."
    )
    result_predicate: Callable[[Any], object] | None = setting(
        None, Function("result"), "A result for which it returns true is retried."
    )
    consume_result_before_retry_attempt: Callable[[int, Any], object] | None = setting(
        None,
        Function("attempt", "result"),
        "Receives each result that is discarded, for example to close it.",
    )
    fail_after_max_attempts: bool = setting(
        False, Boolean(), "Raise `MaxRetriesExceeded` instead of returning the last bad result."
    )

    @classmethod
    def build(cls, owner: str, values: Mapping[str, Any], base: Self | None = None) -> Self:
        if values.get("max_attempts", 1) is None:
            if values.get("max_total_duration", base and base.max_total_duration) is None:
                raise ConfigError(
                    f"{owner}: max_attempts is None, but must be a whole number from 1. To retry "
                    "for a time, None needs max_total_duration"
                )
            values = {**values, "max_attempts": _UNLIMITED_ATTEMPTS}
        # `super()` needs its arguments in a dataclass with slots.
        return super(RetrySettings, cls).build(owner, with_implied_flags(values), base)

    def check_consistency(self) -> None:
        varies = self.enable_exponential_backoff or self.enable_randomized_wait
        if varies and nanos(self.wait_duration) < MILLISECOND:
            raise ConfigError(
                f"wait_duration is {describe(nanos(self.wait_duration))}, but must be at least 1ms "
                "with exponential backoff or a randomized wait"
            )


class RetryKeywords(PolicyKeywords, BackoffKeywords, total=False):
    """The keyword arguments of `Retry`, for type checkers."""

    max_attempts: int | None
    wait_duration: DurationLike
    exponential_max_wait_duration: DurationLike | None
    interval_bi_function: Callable[[int, Any], DurationLike] | None
    enable_full_jitter: bool
    retry_after: Callable[[Any], object] | None
    max_retry_after: DurationLike
    max_total_duration: DurationLike | None
    budget: RetryBudget | None
    idempotent: bool
    retry_exceptions: ExceptionList
    retry_exception_predicate: ErrorPredicate | None
    ignore_exceptions: ExceptionList
    result_predicate: Callable[[Any], object] | None
    consume_result_before_retry_attempt: Callable[[int, Any], object] | None
    fail_after_max_attempts: bool


@dataclass(frozen=True, slots=True)
class RetryMetrics:
    """The number of calls since the retry was created, by outcome."""

    successful_calls_without_retry: int
    successful_calls_with_retry: int
    failed_calls_without_retry: int
    failed_calls_with_retry: int
