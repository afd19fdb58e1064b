"""How configuration and telemetry see `RetryBudget`."""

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
