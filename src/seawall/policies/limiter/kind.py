"""Declares `RateLimiter` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `old_names` maps Resilience4j's former keys to today's
settings. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import REJECTED_SERIES, Aggregation, Measure, Usage, gauges, rejections
from seawall.policies.limiter import events
from seawall.policies.limiter.policy import RateLimiter

RATE_LIMITER = PolicyKind(
    RateLimiter,
    order=LAST_ORDER - 3,
    events=event_classes(events),
    measures=(
        *gauges(
            Aggregation.POOL,
            available_permissions="Permits left for calls with no key. Below 0, some are owed.",
        ),
        Measure(
            "number_of_waiting_threads", Aggregation.SUM, "waiting_threads", "Calls that wait."
        ),
        rejections("seawall_ratelimiter_rejected_calls_total", events.RateLimiterFailedAcquire),
        Measure("settings.limit_for_period", Aggregation.POOL),
    ),
    series=REJECTED_SERIES,
    usage=lambda values: Usage(
        values["settings.limit_for_period"] - values["available_permissions"],
        values["settings.limit_for_period"],
        "permits",
    ),
    prefix="resilience4j_ratelimiter",
    section="ratelimiter",
    can_share=True,
    old_names={
        "limit_refresh_period_in_millis": ("limit_refresh_period",),
        "timeout_in_millis": ("timeout_duration",),
    },
)
