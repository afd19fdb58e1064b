"""Declares `Retry` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import ChartSeries, variants
from seawall.policies.retry import events
from seawall.policies.retry.policy import Retry

RETRY = PolicyKind(
    Retry,
    order=LAST_ORDER - 5,
    events=event_classes(events),
    measures=variants(
        "calls_total",
        "Calls, by how they ended.",
        successful_without_retry="successful_calls_without_retry",
        successful_with_retry="successful_calls_with_retry",
        failed_without_retry="failed_calls_without_retry",
        failed_with_retry="failed_calls_with_retry",
    ),
    series=(
        ChartSeries("first try", "good", "successful_calls_without_retry"),
        ChartSeries("rescued", "other", "successful_calls_with_retry"),
        ChartSeries("gave up", "bad", "failed_calls_with_retry"),
        ChartSeries("not retried", "refused", "failed_calls_without_retry"),
    ),
    prefix="resilience4j_retry",
    plural="retries",
    old_names={"max_retry_attempts": ("max_attempts",)},
    key_hints={
        "max_wait_duration": "The cap on backoff is exponentialMaxWaitDuration.",
        "randomization_factor": "Write enableRandomizedWait: true and randomizedWaitFactor.",
    },
    uses_budget=True,
)
