"""What an exporter reads from."""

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

#: Prometheus gives up on a whole scrape after 10 s, and a check may be allowed longer than that.
CHECK_TIMEOUT = 3 * SECOND


class MetricSources(NamedTuple):
    observer: Observer
    health: Any
    store: Store | None

    @classmethod
    def checked(cls, registry: Registry | None, health: Any, store: Store | None) -> Self:
        """Without a registry, the default one; without a store, the registry's."""
        if registry is None:
            registry = default_registry()
        Instance(Registry).check("registry", registry)
        if health is not None and getattr(health, "kind", None) != "health":
            raise ConfigError("health must be a seawall.Health")
        if store is not None and not isinstance(store, Store):
            # The value is not shown: it is probably a URL, with its password.
            raise ConfigError("store must be what seawall.connect returns")
        return cls(Observer.of(registry), health, store or registry.store)

    def others(self) -> Iterator[samples.Sample]:
        """Everything but the policies. It runs the checks and asks the store."""
        if self.health is not None:
            yield from samples.of_health(
                block(self.health.collect_report(None, None, CHECK_TIMEOUT))
            )
        if self.store is not None:
            contents = None
            with suppress(StoreUnavailable):
                contents = store_stats.read(self.store)
            yield from store_stats.samples(contents)
