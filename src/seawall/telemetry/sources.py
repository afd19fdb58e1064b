"""`MetricSources`: the registry, health checks and store that an exporter reads.

The Prometheus exporter, the OpenTelemetry exporter and the HTTP API all check their arguments with
it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from seawall.config import Registry, default_registry
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError, StoreUnavailable
from seawall.core.settings import Instance
from seawall.core.waits import block
from seawall.stores import Store
from seawall.telemetry import samples, store_stats
from seawall.telemetry.snapshots import Observer

#: A Prometheus scrape times out after 10 s by default, and a check's own timeout may be longer.
CHECK_TIMEOUT = 3 * SECOND


class MetricSources(NamedTuple):
    """What one exporter reads. The `observer` reads the metrics of the registry's policies.

    `health` is a `Health` or `None`. It has no type here, because `telemetry` and `health` may not
    import each other (see the layers in `pyproject.toml`).
    """

    observer: Observer
    health: Any
    store: Store | None

    @classmethod
    def checked(cls, registry: Registry | None, health: Any, store: Store | None) -> Self:
        """Validate a user's arguments. The defaults are the default registry and its store."""
        if registry is None:
            registry = default_registry()
        Instance(Registry).check("registry", registry)
        if health is not None and getattr(health, "kind", None) != "health":
            raise ConfigError("health must be a seawall.Health")
        if store is not None and not isinstance(store, Store):
            # The value is not shown: it is probably a URL, with its password.
            raise ConfigError("store must be what seawall.connect returns")
        return cls(Observer.of(registry), health, store or registry.store)

    def health_and_store_samples(self) -> Iterator[samples.Sample]:
        """Run the health checks and query the store, and yield their samples."""
        if self.health is not None:
            yield from samples.of_health(
                block(self.health.collect_report(None, None, CHECK_TIMEOUT))
            )
        if self.store is not None:
            stats = None  # In an outage, the only sample says that the store is down.
            with suppress(StoreUnavailable):
                stats = store_stats.read(self.store)
            yield from store_stats.samples(stats)
