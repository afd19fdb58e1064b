"""Holds a registry's breakers to the overrides."""

from typing import TYPE_CHECKING

from seawall.config.events import PolicyAdded
from seawall.core.clock import Clock
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.overrides.controller import Overrides

if TYPE_CHECKING:
    from seawall.config.registry import Registry


class RegistryOverrides(Overrides):
    """`registry.overrides`. Through its listener, each breaker keeps it alive."""

    def __init__(self, registry: "Registry") -> None:
        self._registry = registry
        super().__init__()
        registry.subscribe(self.on_breaker_changed, PolicyAdded, CircuitBreakerStateTransition)

    def on_breaker_changed(self, event: object) -> None:
        if isinstance(event, PolicyAdded):
            self.apply_all()
        super().on_breaker_changed(event)

    def managed_breakers(self) -> list[CircuitBreaker]:
        return self._registry.policies(CircuitBreaker)

    def local_clock(self) -> Clock:
        return self._registry.clock
