"""Holds a registry's breakers to the overrides."""

from typing import TYPE_CHECKING

from seawall.core.clock import Clock
from seawall.core.events.config import PolicyAdded
from seawall.core.events.policies import CircuitBreakerStateTransition
from seawall.policies import CircuitBreaker
from seawall.policies.overrides.obeying import Overrides

if TYPE_CHECKING:
    from seawall.config.registry import Registry


class RegistryOverrides(Overrides):
    """`registry.overrides`. Through its listener, each breaker keeps it alive."""

    def __init__(self, registry: "Registry") -> None:
        self._registry = registry
        super().__init__()
        registry.subscribe(self._changed, PolicyAdded, CircuitBreakerStateTransition)

    def _changed(self, event: object) -> None:
        if isinstance(event, PolicyAdded):
            self._apply()
        super()._changed(event)

    def _breakers(self) -> list[CircuitBreaker]:
        return self._registry.policies(CircuitBreaker)

    def _own_clock(self) -> Clock:
        return self._registry.clock
