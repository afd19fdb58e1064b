"""Declares `LastGood` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import ChartSeries, gauges, variants
from seawall.policies.last_good import events
from seawall.policies.last_good.policy import LastGood

LAST_GOOD = PolicyKind(
    LastGood,
    # Outermost, whatever orders a file gives to the other kinds.
    order=-LAST_ORDER - 2,
    events=event_classes(events),
    measures=(
        *gauges(entries="Saved results."),
        *variants(
            "calls_total",
            "Failed calls, by whether a saved result was returned.",
            served="served_calls",
            missed="missed_calls",
        ),
    ),
    series=(
        ChartSeries("served", "other", "served_calls"),
        ChartSeries("missed", "bad", "missed_calls"),
    ),
    plural="lastGood",
)
