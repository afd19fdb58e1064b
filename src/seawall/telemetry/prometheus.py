"""Exports seawall's metrics to Prometheus, under the names that Resilience4j uses.

A user whose application already serves metrics registers a `PrometheusCollector`. The actuator
calls `exposition` for its own endpoint.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from seawall.config import Registry
from seawall.core.extras import needs_extra
from seawall.core.settings import Tags
from seawall.stores import Store
from seawall.telemetry import samples
from seawall.telemetry.samples import Sample
from seawall.telemetry.sources import MetricSources

with needs_extra("prometheus", "Prometheus export"):
    from prometheus_client import generate_latest
    from prometheus_client.metrics_core import Metric
    from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class PrometheusCollector(Collector):
    """Adds the actuator's metrics to a `prometheus_client` registry that the application serves.

    It exports the policies of `registry` (by default, the default registry), the checks of
    `health`, and the queues, runs and leaders in `store`. `tags` are labels for every series.
    """

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        health: Any = None,
        store: Store | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._sources = MetricSources.checked(registry, health, store)
        self._tags = dict(Tags().check("tags", tags or {}))

    def collect(self) -> Iterable[Metric]:
        """Read all metrics. This runs the health checks and queries the store."""
        policies = samples.of_snapshot(self._sources.observer.snapshot())
        return _families((*policies, *self._sources.health_and_store_samples()), self._tags)

    def describe(self) -> Iterable[Metric]:
        """Return nothing, so that registering the collector runs no check and no query."""
        return ()


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(found: Iterable[Sample], tags: Mapping[str, str]) -> bytes:
    """Encode samples in Prometheus's text format."""
    return generate_latest(_Collected(_families(found, tags)))


def _families(found: Iterable[Sample], tags: Mapping[str, str]) -> Iterator[Metric]:
    """Group samples into Prometheus metric families, and add `tags` to their labels."""
    common = samples.tag_labels(tags)
    families: dict[str, Metric] = {}
    for sample in found:
        name, metric_type = _family_of(sample)
        if name not in families:
            families[name] = Metric(name, sample.doc, metric_type)
        families[name].add_sample(sample.metric, {**common, **sample.labels}, float(sample.value))
    for family in families.values():
        if family.type == "summary":
            # OpenMetrics requires the count and the sum of one series to be adjacent.
            family.samples.sort(key=lambda sample: sorted(sample.labels.items()))
    return iter(families.values())


def _family_of(sample: Sample) -> tuple[str, str]:
    """Return the name and the type of a sample's metric family."""
    stem, _, suffix = sample.metric.rpartition("_")
    if sample.is_counter:
        return stem, "counter" if suffix == "total" else "summary"
    # Two of Resilience4j's gauges end in `_count`, which promtool accepts only without a type.
    return sample.metric, "unknown" if suffix == "count" else "gauge"
