"""Declares `CircuitBreaker` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `old_names` maps Resilience4j's former keys to today's
settings. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import Aggregation, ChartSeries, Measure, gauges, variants
from seawall.policies.breaker import events
from seawall.policies.breaker.policy import CircuitBreaker


def _timer(aggregation: Aggregation, suffix: str, field: str, doc: str) -> tuple[Measure, ...]:
    """Return one part of the Micrometer timer of calls, for each outcome."""
    keys = {each: f"total_{each}.{field}" for each in ("successful", "failed", "ignored")}
    return variants(f"calls_seconds_{suffix}", doc, aggregation, **keys)


CIRCUIT_BREAKER = PolicyKind(
    CircuitBreaker,
    order=LAST_ORDER - 4,
    events=event_classes(events),
    measures=(
        *_timer(Aggregation.COUNTER, "count", "count", "Calls and their seconds, by outcome."),
        *_timer(Aggregation.COUNTER, "sum", "seconds", "Calls and their seconds, by outcome."),
        *_timer(Aggregation.MAX, "max", "longest", "The longest call of the last minute or two."),
        *variants(
            "not_permitted_calls_total",
            "Calls that were rejected.",
            not_permitted="total_not_permitted",
        ),
        *variants(
            "buffered_calls",
            "Calls in the window.",
            Aggregation.SUM,
            successful="successful_calls",
            failed="failed_calls",
        ),
        *variants(
            "slow_calls",
            "Slow calls in the window.",
            Aggregation.SUM,
            successful="slow_successful_calls",
            failed="slow_failed_calls",
        ),
        *gauges(
            Aggregation.MAX,
            failure_rate="The percentage of the window that failed, or -1 below the minimum.",
            slow_call_rate="The percentage of the window that was slow, or -1 below the minimum.",
        ),
        Measure("keys", Aggregation.MAX, "seawall_circuitbreaker_keys", "Keys that are held."),
        Measure(
            "open_keys",
            Aggregation.MAX,
            "seawall_circuitbreaker_open_keys",
            "Keys that are not closed.",
        ),
        Measure("not_permitted_calls", Aggregation.SUM),
        Measure("settings.failure_rate_threshold", Aggregation.MAX),
        Measure("settings.slow_call_rate_threshold", Aggregation.MAX),
    ),
    series=(
        ChartSeries("succeeded", "good", "total_successful.count"),
        ChartSeries("failed", "bad", "total_failed.count"),
        ChartSeries("refused", "refused", "total_not_permitted"),
    ),
    prefix="resilience4j_circuitbreaker",
    section="circuitbreaker",
    can_share=True,
    old_names={
        "ring_buffer_size_in_closed_state": ("sliding_window_size", "minimum_number_of_calls"),
        "ring_buffer_size_in_half_open_state": ("permitted_number_of_calls_in_half_open_state",),
        "wait_interval": ("wait_duration_in_open_state",),
    },
)
