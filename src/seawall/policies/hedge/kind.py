"""Declares `Hedge` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import Aggregation, ChartSeries, Measure, counters, gauges, variants
from seawall.policies.hedge import events
from seawall.policies.hedge.policy import Hedge

HEDGE = PolicyKind(
    Hedge,
    # Each hedge takes its own permits and time limit, and a retry sees the race as one attempt.
    order=LAST_ORDER - 4.5,
    events=event_classes(events),
    measures=(
        *counters(calls="Calls that could be hedged."),
        *variants(
            "attempts_total",
            "Hedges that started, that won, and that were suppressed.",
            started="started_hedges",
            won="won_hedges",
            suppressed="suppressed_hedges",
        ),
        *gauges(abandoned_calls="Attempts that lost and still run."),
        Measure(
            "delay", Aggregation.MAX, "delay_seconds", "The wait before a hedge, or -1 until known."
        ),
    ),
    series=(
        ChartSeries("calls", "good", "calls"),
        ChartSeries("hedges", "other", "started_hedges"),
        ChartSeries("held back", "refused", "suppressed_hedges"),
    ),
    uses_budget=True,
)
