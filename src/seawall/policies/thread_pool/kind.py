"""Declares `ThreadPoolBulkhead` to configuration files, metrics and the dashboard.

`policies/kinds.py` registers this declaration. `measures` are the exported numbers, and `series`
are the lines of the dashboard's chart. `order` is the position among the configured policies around
one function: a lower order is further out. `core/kinds.py` explains every field.
"""

from seawall.core.events import event_classes
from seawall.core.kinds import LAST_ORDER, PolicyKind
from seawall.core.measures import REJECTED_SERIES, Aggregation, Measure, Usage, gauges, rejections
from seawall.policies.bulkhead import events
from seawall.policies.thread_pool.policy import ThreadPoolBulkhead

THREAD_POOL_BULKHEAD = PolicyKind(
    ThreadPoolBulkhead,
    order=LAST_ORDER - 1,
    events=event_classes(events),
    measures=(
        *gauges(
            queue_depth="Calls that wait for a thread.",
            queue_capacity="How many calls may wait for a thread.",
            thread_pool_size="Threads that exist.",
            max_thread_pool_size="The maximum number of threads.",
            core_thread_pool_size="Threads used before calls are queued.",
            active_thread_count="Threads that run a call.",
        ),
        Measure(
            "available_concurrent_calls",
            Aggregation.SUM,
            "available_thread_count",
            "How many more threads could run a call.",
        ),
        rejections("seawall_threadpool_rejected_calls_total", events.BulkheadCallRejected),
    ),
    series=REJECTED_SERIES,
    usage=lambda values: Usage(
        values["active_thread_count"], values["max_thread_pool_size"], "threads"
    ),
    prefix="resilience4j_bulkhead",
    singular="bulkhead",
    role="bulkhead",
)
