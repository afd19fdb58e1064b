"""One entry for each kind of policy. Everything that an operator sees of it follows from here."""

from seawall.core.events import Event
from seawall.policies import events, overload_events
from seawall.policies.events import BulkheadCallRejected, RateLimiterFailedAcquire
from seawall.policies.shared import events as shared_events
from seawall.telemetry.measures import (
    Aggregation,
    ChartSeries,
    Measure,
    MetricsKind,
    Usage,
    variants,
)

COUNTER, SUM, MAX, POOL = Aggregation.COUNTER, Aggregation.SUM, Aggregation.MAX, Aggregation.POOL

_OUTCOMES = ("successful", "failed", "ignored")
_REFUSED = ChartSeries("refused", "refused", "rejected_calls")


def _timer(merge: Aggregation, suffix: str, field: str, doc: str) -> tuple[Measure, ...]:
    keys = {outcome: f"total_{outcome}.{field}" for outcome in _OUTCOMES}
    return variants(merge, f"calls_seconds_{suffix}", doc, **keys)


def _same_name(merge: Aggregation, **docs: str) -> tuple[Measure, ...]:
    suffix = "_total" if merge is COUNTER else ""
    return tuple(Measure(key, merge, key + suffix, doc) for key, doc in docs.items())


def _rejections(metric: str, event: type[Event]) -> Measure:
    return Measure("rejected_calls", COUNTER, metric, "Calls that were refused.", event=event)


_BULKHEAD_REJECTIONS = _rejections("seawall_bulkhead_rejected_calls_total", BulkheadCallRejected)

KINDS: dict[str, MetricsKind] = {
    "circuit_breaker": MetricsKind(
        "circuitBreaker",
        "circuitBreakers",
        "resilience4j_circuitbreaker",
        (
            *_timer(COUNTER, "count", "count", "Calls and their seconds, by outcome."),
            *_timer(COUNTER, "sum", "seconds", "Calls and their seconds, by outcome."),
            *_timer(MAX, "max", "longest", "The longest call of the last minute or two."),
            *variants(
                COUNTER,
                "not_permitted_calls_total",
                "Calls that were refused.",
                not_permitted="total_not_permitted",
            ),
            *variants(
                SUM,
                "buffered_calls",
                "Calls in the window.",
                successful="successful_calls",
                failed="failed_calls",
            ),
            *variants(
                SUM,
                "slow_calls",
                "Slow calls in the window.",
                successful="slow_successful_calls",
                failed="slow_failed_calls",
            ),
            *_same_name(
                MAX,
                failure_rate="The percentage of the window that failed, or -1 below the minimum.",
                slow_call_rate="The percentage of the window that was slow, or -1 likewise.",
            ),
            Measure("not_permitted_calls", SUM),
            Measure("settings.failure_rate_threshold", MAX),
            Measure("settings.slow_call_rate_threshold", MAX),
        ),
        (
            ChartSeries("succeeded", "good", "total_successful.count"),
            ChartSeries("failed", "bad", "total_failed.count"),
            ChartSeries("refused", "refused", "total_not_permitted"),
        ),
    ),
    "retry": MetricsKind(
        "retry",
        "retries",
        "resilience4j_retry",
        variants(
            COUNTER,
            "calls_total",
            "Calls, by how they ended.",
            successful_without_retry="successful_calls_without_retry",
            successful_with_retry="successful_calls_with_retry",
            failed_without_retry="failed_calls_without_retry",
            failed_with_retry="failed_calls_with_retry",
        ),
        (
            ChartSeries("first try", "good", "successful_calls_without_retry"),
            ChartSeries("rescued", "other", "successful_calls_with_retry"),
            ChartSeries("gave up", "bad", "failed_calls_with_retry"),
            ChartSeries("not retried", "refused", "failed_calls_without_retry"),
        ),
    ),
    "rate_limiter": MetricsKind(
        "rateLimiter",
        "rateLimiters",
        "resilience4j_ratelimiter",
        (
            *_same_name(POOL, available_permissions="Permits left. Below 0, later ones are taken."),
            Measure("number_of_waiting_threads", SUM, "waiting_threads", "Calls that wait."),
            _rejections("seawall_ratelimiter_rejected_calls_total", RateLimiterFailedAcquire),
            Measure("settings.limit_for_period", POOL),
        ),
        (_REFUSED,),
        lambda v: Usage(
            v["settings.limit_for_period"] - v["available_permissions"],
            v["settings.limit_for_period"],
            "permits",
        ),
    ),
    "bulkhead": MetricsKind(
        "bulkhead",
        "bulkheads",
        "resilience4j_bulkhead",
        (
            *_same_name(
                POOL,
                available_concurrent_calls="Permits that are free.",
                max_allowed_concurrent_calls="How many calls may run at once.",
            ),
            Measure("waiting_calls", SUM, "seawall_bulkhead_waiting_calls", "Calls that wait."),
            _BULKHEAD_REJECTIONS,
        ),
        (_REFUSED,),
        lambda v: Usage(
            v["max_allowed_concurrent_calls"] - v["available_concurrent_calls"],
            v["max_allowed_concurrent_calls"],
            "running",
        ),
    ),
    "thread_pool_bulkhead": MetricsKind(
        "bulkhead",
        "bulkheads",
        "resilience4j_bulkhead",
        (
            *_same_name(
                SUM,
                queue_depth="Calls that wait for a thread.",
                queue_capacity="How many calls may wait for a thread.",
                thread_pool_size="Threads that exist.",
                max_thread_pool_size="The most threads.",
                core_thread_pool_size="Threads used before calls are queued.",
                active_thread_count="Threads that run a call.",
            ),
            Measure(
                "available_concurrent_calls",
                SUM,
                "available_thread_count",
                "How many more threads could run a call.",
            ),
            _rejections("seawall_threadpool_rejected_calls_total", BulkheadCallRejected),
        ),
        (_REFUSED,),
        lambda v: Usage(v["active_thread_count"], v["max_thread_pool_size"], "threads"),
    ),
    "time_limiter": MetricsKind(
        "timeLimiter",
        "timeLimiters",
        "resilience4j_timelimiter",
        (
            *variants(
                COUNTER,
                "calls_total",
                "Calls, by how they ended.",
                successful="successful_calls",
                failed="failed_calls",
                timeout="timed_out_calls",
            ),
            Measure(
                "abandoned_calls",
                SUM,
                "seawall_timelimiter_abandoned_calls",
                "Calls that timed out and still run.",
            ),
        ),
        (
            ChartSeries("in time", "good", "successful_calls"),
            ChartSeries("failed", "bad", "failed_calls"),
            ChartSeries("timed out", "refused", "timed_out_calls"),
        ),
    ),
    "adaptive_bulkhead": MetricsKind(
        "adaptiveBulkhead",
        "adaptiveBulkheads",
        "seawall_adaptivebulkhead",
        (
            *_same_name(
                SUM,
                limit="How many calls of normal priority may run at once.",
                running_calls="Calls that run.",
                waiting_calls="Calls that wait.",
            ),
            *_same_name(COUNTER, rejected_calls="Calls that were refused."),
            *variants(
                MAX,
                "latency_seconds",
                "The latency without load and of late, or -1 until measured.",
                baseline="baseline_latency",
                recent="recent_latency",
            ),
        ),
        (_REFUSED,),
        lambda v: Usage(v["running_calls"], v["limit"], "running"),
    ),
    "hedge": MetricsKind(
        "hedge",
        "hedges",
        "seawall_hedge",
        (
            *_same_name(COUNTER, calls="Calls that could be hedged."),
            *variants(
                COUNTER,
                "attempts_total",
                "Hedges that started, that won, and that were held back.",
                started="started_hedges",
                won="won_hedges",
                suppressed="suppressed_hedges",
            ),
            *_same_name(SUM, abandoned_calls="Attempts that lost and still run."),
            Measure("delay", MAX, "delay_seconds", "The wait before a hedge, or -1 until known."),
        ),
        (
            ChartSeries("calls", "good", "calls"),
            ChartSeries("hedges", "other", "started_hedges"),
            ChartSeries("held back", "refused", "suppressed_hedges"),
        ),
    ),
    "retry_budget": MetricsKind(
        "retryBudget",
        "retryBudgets",
        "seawall_retrybudget",
        (
            *_same_name(SUM, available_attempts="Extra attempts that could be spent now."),
            *_same_name(COUNTER, calls="Calls that earned attempts."),
            *variants(
                COUNTER,
                "attempts_total",
                "Extra attempts that were asked for.",
                permitted="permitted_attempts",
                denied="denied_attempts",
            ),
        ),
        (
            ChartSeries("permitted", "other", "permitted_attempts"),
            ChartSeries("denied", "refused", "denied_attempts"),
        ),
    ),
    "chaos": MetricsKind(
        "chaos",
        "chaos",
        "seawall_chaos",
        (
            *_same_name(MAX, enabled="1 while faults are being injected."),
            *variants(
                COUNTER,
                "faults_total",
                "Faults that were injected.",
                error="injected_errors",
                latency="injected_delays",
            ),
        ),
        (
            ChartSeries("errors", "bad", "injected_errors"),
            ChartSeries("delays", "other", "injected_delays"),
        ),
    ),
    "last_good": MetricsKind(
        "lastGood",
        "lastGood",
        "seawall_lastgood",
        (
            *_same_name(SUM, entries="Results that are kept."),
            *variants(
                COUNTER,
                "calls_total",
                "Failed calls, by whether a kept result stood in.",
                served="served_calls",
                missed="missed_calls",
            ),
        ),
        (
            ChartSeries("served", "other", "served_calls"),
            ChartSeries("missed", "bad", "missed_calls"),
        ),
    ),
}


def event_types(*, routine: bool) -> list[type[Event]]:
    """The events of policies. Those of an ordinary success are left out, unless `routine`."""
    modules = (events, overload_events, shared_events)
    classes = (getattr(module, name) for module in modules for name in module.__all__)
    return [
        each
        for each in classes
        if issubclass(each, Event) and getattr(each, "kind", None) in KINDS
        if routine or not each.routine
    ]
