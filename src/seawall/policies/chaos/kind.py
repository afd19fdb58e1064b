"""Declares `Chaos` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import Aggregation, ChartSeries, gauges, variants
from seawall.policies.chaos import events
from seawall.policies.chaos.policy import Chaos

CHAOS = PolicyKind(
    Chaos,
    # Innermost, whatever orders a file gives to the other kinds.
    order=LAST_ORDER + 1,
    events=event_classes(events),
    measures=(
        *gauges(Aggregation.MAX, enabled="1 while faults are being injected."),
        *variants(
            "faults_total",
            "Faults that were injected.",
            error="injected_errors",
            latency="injected_delays",
        ),
    ),
    series=(
        ChartSeries("errors", "bad", "injected_errors"),
        ChartSeries("delays", "other", "injected_delays"),
    ),
    plural="chaos",
)
