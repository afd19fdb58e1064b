"""Declares `AdaptiveBulkhead` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import REJECTED_SERIES, Aggregation, Usage, counters, gauges, variants
from seawall.policies.adaptive import events
from seawall.policies.adaptive.policy import AdaptiveBulkhead

ADAPTIVE_BULKHEAD = PolicyKind(
    AdaptiveBulkhead,
    order=LAST_ORDER - 0.5,  # Just inside a bulkhead.
    events=event_classes(events),
    measures=(
        *gauges(
            limit="How many calls of normal priority may run at once.",
            running_calls="Calls that run.",
            waiting_calls="Calls that wait.",
        ),
        *counters(rejected_calls="Calls that were rejected."),
        *variants(
            "latency_seconds",
            "The latency without load and recently, or -1 until measured.",
            Aggregation.MAX,
            baseline="baseline_latency",
            recent="recent_latency",
        ),
    ),
    series=REJECTED_SERIES,
    usage=lambda values: Usage(values["running_calls"], values["limit"], "running"),
)
