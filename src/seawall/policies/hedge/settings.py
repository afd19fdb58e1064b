"""The settings and metrics of a hedge.

Each `setting` gives a default, a validator and the description that the docs show. Users pass
settings as keywords to `Hedge`, or write them in a configuration file. `policy.py` explains what
the policy does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seawall.core.durations import DurationLike
from seawall.core.policy import PolicySettings
from seawall.core.settings import Duration, Function, Instance, Integer, Number, setting
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.keywords import PolicyKeywords


@dataclass(frozen=True, kw_only=True, slots=True)
class HedgeSettings(PolicySettings):
    """The settings of a `Hedge`. Durations are in seconds."""

    delay: float | None = setting(
        None, Duration(), "The wait before each hedge. Unset: it follows `delay_percentile`."
    )
    delay_percentile: float = setting(
        95.0,
        Number(50, 99.9),
        "With no `delay`, a call is hedged once it is slower than this share of recent ones.",
    )
    max_hedges: int = setting(1, Integer(0, 10), "The maximum hedges for one call.")
    percent_of_calls: float = setting(
        10.0, Number(0, 1000), "The maximum hedges for every 100 calls, after a burst of 10."
    )
    budget: RetryBudget | None = setting(
        None, Instance(RetryBudget), "A budget that each hedge is also taken from."
    )
    result_predicate: Callable[[Any], object] | None = setting(
        None,
        Function("result"),
        "A result for which it returns true does not win while another attempt runs. "
        "Unset: HTTP responses with a transient status.",
    )
    discard_result: Callable[[Any], object] | None = setting(
        None,
        Function("result"),
        "Receives each result that loses. Unset: HTTP responses and streams are closed.",
    )
    max_abandoned_calls: int = setting(
        100, Integer(1), "While this many attempts have lost and still run, no call is hedged."
    )


class HedgeKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `Hedge`, for type checkers."""

    delay: DurationLike | None
    delay_percentile: float
    max_hedges: int
    percent_of_calls: float
    budget: RetryBudget | None
    result_predicate: Callable[[Any], object] | None
    discard_result: Callable[[Any], object] | None
    max_abandoned_calls: int


@dataclass(frozen=True, slots=True)
class HedgeMetrics:
    """Totals since the hedge was created. `abandoned_calls` lost and are still running.

    `delay` is the current delay in seconds, or `None` until enough calls have been timed.
    """

    calls: int
    started_hedges: int
    won_hedges: int
    suppressed_hedges: int
    abandoned_calls: int
    delay: float | None
