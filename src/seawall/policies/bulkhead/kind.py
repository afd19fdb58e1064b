"""Declares `Bulkhead` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import REJECTED_SERIES, Aggregation, Measure, Usage, gauges, rejections
from seawall.policies.bulkhead import events
from seawall.policies.bulkhead.policy import Bulkhead

BULKHEAD = PolicyKind(
    Bulkhead,
    order=LAST_ORDER - 1,
    events=event_classes(events),
    measures=(
        *gauges(
            Aggregation.POOL,
            available_concurrent_calls="Permits that are free.",
            max_allowed_concurrent_calls="How many calls may run at once.",
        ),
        Measure(
            "waiting_calls", Aggregation.SUM, "seawall_bulkhead_waiting_calls", "Calls that wait."
        ),
        Measure("keys", Aggregation.MAX, "seawall_bulkhead_keys", "Keys that are in use."),
        rejections("seawall_bulkhead_rejected_calls_total", events.BulkheadCallRejected),
    ),
    series=REJECTED_SERIES,
    usage=lambda values: Usage(
        values["max_allowed_concurrent_calls"] - values["available_concurrent_calls"],
        values["max_allowed_concurrent_calls"],
        "running",
    ),
    prefix="resilience4j_bulkhead",
    role="bulkhead",
    can_share=True,
    old_names={
        "max_concurrent_call": ("max_concurrent_calls",),
        "max_wait_time": ("max_wait_duration",),
    },
)
