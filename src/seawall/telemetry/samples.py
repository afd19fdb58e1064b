"""Converts seawall's numbers into *samples*: values with a metric name and labels.

The Prometheus and OpenTelemetry exporters both use this module, which imports neither library. The
number of series and the length of labels are bounded.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seawall.core.measures import Aggregation
from seawall.policies.breaker.state import State
from seawall.policies.kinds import KINDS
from seawall.telemetry import attempts
from seawall.telemetry.snapshots import MetricsSnapshot, PolicySnapshot
from seawall.work.execution import SourceStatus, WorkerStatus

MAX_LABEL_LENGTH = 128
MAX_PER_KIND = 2000
_OWN_LABELS = {"name", "kind", "state", "status", "le", "quantile"}


class Gauge(NamedTuple):
    """A gauge that no kind of policy declares."""

    name: str
    doc: str

    def sample(self, value: float, **labels: str) -> "Sample":
        """Return a sample of this gauge."""
        bounded = {label: label_value(text) for label, text in labels.items()}
        return Sample(self.name, self.doc, False, bounded, value)


class Sample(NamedTuple):
    """The current value of one series."""

    metric: str
    doc: str
    is_counter: bool
    labels: Mapping[str, str]
    value: float


BREAKER_STATE = Gauge("resilience4j_circuitbreaker_state", "1 for the breaker's `state`.")
_OMITTED = Gauge("seawall_omitted_policies", "Policies left out by the export limit.")
_WORKERS = Gauge("seawall_workers", "Workers whose `status` is answering or silent.")
_STATUS = Gauge("seawall_health_status", "1 for the service's `status`: up, degraded or down.")
_CHECK_STATUS = Gauge("seawall_health_check_status", "1 for the check's `status`.")
_CHECK_TIME = Gauge("seawall_health_check_response_seconds", "How long the check last took.")
_CONCURRENCY = Gauge("seawall_worker_concurrency", "How many attempts may run at once.")
_STALLED = Gauge("seawall_worker_stalled", "Workers in which no attempt starts or ends.")
_RUNNING = Gauge("seawall_worker_running_attempts", "Attempts that run, by queue or workflow.")
_HUNG = Gauge("seawall_worker_hung_attempts", "Attempts that hang, by queue or workflow.")
_OLDEST = Gauge("seawall_worker_oldest_attempt_seconds", "The age of the oldest running attempt.")
_BLOCKED = Gauge("seawall_worker_blocked", "Workers that take no work because of hung attempts.")
GAUGES = (
    *(BREAKER_STATE, _OMITTED, _WORKERS, _STATUS, _CHECK_STATUS, _CHECK_TIME),
    *(_CONCURRENCY, _STALLED, _RUNNING, _HUNG, _OLDEST, _BLOCKED),
)


def of_snapshot(snapshot: MetricsSnapshot) -> Iterator[Sample]:
    """Yield the samples of the policies, attempts and workers of all server processes."""
    yield from of_policies(snapshot.policies)
    yield from of_attempts(snapshot.attempts)
    yield from of_workers(snapshot.statuses)
    yield _WORKERS.sample(snapshot.processes, status="answering")
    yield _WORKERS.sample(snapshot.unresponsive, status="silent")


def of_policies(policies: list[PolicySnapshot]) -> Iterator[Sample]:
    """Yield the measures that each policy's kind declares, for `MAX_PER_KIND` policies at most."""
    seen: Counter[str] = Counter()
    for policy in policies:
        seen[policy.kind] += 1
        if seen[policy.kind] > MAX_PER_KIND:
            continue
        kind, state = KINDS[policy.kind], policy.state
        labels = {**tag_labels(policy.tags), "name": label_value(policy.name)}
        for each in State if state is not None else ():
            with_state = {**labels, "state": each.lower()}
            yield Sample(*BREAKER_STATE, False, with_state, each is state)
        for measure in (measure for measure in kind.measures if measure.metric):
            yield Sample(
                kind.metric_name(measure),
                measure.doc,
                measure.aggregation is Aggregation.COUNTER,
                {**labels, "kind": measure.variant} if measure.variant else labels,
                policy.values[measure.key],
            )
    yield _OMITTED.sample(sum(max(count - MAX_PER_KIND, 0) for count in seen.values()))


def of_attempts(counts: Mapping[str, float]) -> Iterator[Sample]:
    """Yield the counters of attempts, ended runs and dead jobs.

    All of a queue's or workflow's counters start at 0, or `rate` would miss the first failure.
    """
    keys = (key.split(" ", 2) for key in counts)
    sources = sorted({(metric.split("_")[1], name) for metric, _, name in keys})
    for kind, name in sources[:MAX_PER_KIND]:
        series = [
            (f"seawall_{kind}_attempts_seconds_{part}", outcome, {"kind": outcome})
            for part in ("count", "sum")
            for outcome in attempts.OUTCOMES
        ]
        if kind == "workflow":
            series += [(attempts.ENDED_RUNS, each, {"status": each}) for each in attempts.ENDINGS]
        else:
            series.append((attempts.DEAD_JOBS, "dead", {}))
        for metric, outcome, labels in series:
            count = counts.get(f"{metric} {outcome} {name}", 0)
            named = {"name": label_value(name), **labels}
            yield Sample(metric, attempts.METRICS[metric], True, named, count)


def of_workers(statuses: list[WorkerStatus]) -> Iterator[Sample]:
    """Yield the gauges of each `Worker`, summed. A process without a `Worker` has none."""
    if not statuses:
        return
    yield _CONCURRENCY.sample(sum(each.concurrency for each in statuses))
    yield _STALLED.sample(sum(each.stalled for each in statuses))
    by_source: dict[tuple[str, str], list[SourceStatus]] = {}
    for source in (source for each in statuses for source in each.sources):
        by_source.setdefault((source.kind, source.name), []).append(source)
    for (kind, name), found in sorted(by_source.items())[:MAX_PER_KIND]:
        yield _RUNNING.sample(sum(each.running for each in found), kind=kind, name=name)
        yield _HUNG.sample(sum(each.hung for each in found), kind=kind, name=name)
        yield _OLDEST.sample(max(each.oldest_seconds for each in found), kind=kind, name=name)
        yield _BLOCKED.sample(sum(not each.accepting for each in found), kind=kind, name=name)


def of_health(report: Any) -> Iterator[Sample]:
    """Yield the samples of a `HealthReport`. This package may not import that class."""
    for status in type(report.status):
        yield _STATUS.sample(status is report.status, status=status.lower())
        for name, result in report.checks.items():
            yield _CHECK_STATUS.sample(status is result.status, name=name, status=status.lower())
    for name, result in report.checks.items():
        yield _CHECK_TIME.sample(result.response_time, name=name)


def tag_labels(tags: Mapping[str, str]) -> dict[str, str]:
    """Convert tags to valid label names that do not clash with seawall's own.

    For example, `team.name` becomes `team_name`, and `state` becomes `tag_state`.
    """
    labels = {}
    for tag, value in tags.items():
        label = re.sub(r"[^A-Za-z0-9_]", "_", tag)
        is_free = label[:1].isalpha() and label not in _OWN_LABELS
        labels[label if is_free else f"tag_{label}"] = label_value(value)
    return labels


def label_value(text: str) -> str:
    """Shorten a long label value to its start and a hash, so that values stay distinct."""
    encoded = text.encode(errors="backslashreplace")
    if len(text) <= MAX_LABEL_LENGTH:
        return encoded.decode()
    return f"{encoded.decode()[: MAX_LABEL_LENGTH - 9]}~{hashlib.sha256(encoded).hexdigest()[:8]}"
