"""Declares `RetryBudget` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import ChartSeries, counters, gauges, variants
from seawall.policies.budget import events
from seawall.policies.budget.policy import RetryBudget

BUDGET = PolicyKind(
    RetryBudget,
    order=LAST_ORDER,
    events=event_classes(events),
    measures=(
        *gauges(available_attempts="Extra attempts that could be spent now."),
        *counters(calls="Calls that earned attempts."),
        *variants(
            "attempts_total",
            "Extra attempts that were asked for.",
            permitted="permitted_attempts",
            denied="denied_attempts",
        ),
    ),
    series=(
        ChartSeries("permitted", "other", "permitted_attempts"),
        ChartSeries("denied", "refused", "denied_attempts"),
    ),
    is_layer=False,
)
