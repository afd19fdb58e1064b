"""How configuration and telemetry see `TimeLimiter`."""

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
