"""Declares `TimeLimiter` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import Aggregation, ChartSeries, Measure, variants
from seawall.policies.timelimiter import events
from seawall.policies.timelimiter.policy import TimeLimiter

TIME_LIMITER = PolicyKind(
    TimeLimiter,
    order=LAST_ORDER - 2,
    events=event_classes(events),
    measures=(
        *variants(
            "calls_total",
            "Calls, by how they ended.",
            successful="successful_calls",
            failed="failed_calls",
            timeout="timed_out_calls",
        ),
        Measure(
            "abandoned_calls",
            Aggregation.SUM,
            "seawall_timelimiter_abandoned_calls",
            "Calls that timed out and still run.",
        ),
    ),
    series=(
        ChartSeries("in time", "good", "successful_calls"),
        ChartSeries("failed", "bad", "failed_calls"),
        ChartSeries("timed out", "refused", "timed_out_calls"),
    ),
    prefix="resilience4j_timelimiter",
    section="timelimiter",
)
