"""Connects a registry to the code that applies operators' overrides to circuit breakers.

A *registry* holds the policies that configuration files describe, and creates one
`RegistryOverrides`. An *override* is an order to hold every breaker of one name in a state, such as
forced open. The base class, in `policies/overrides/controller.py`, does the work. This class only
tells it which breakers exist, and when one is added.
"""

from collections.abc import Callable

from seawall.config.events import PolicyAdded
from seawall.core.clock import Clock
from seawall.core.events import Emitter
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.overrides.controller import Overrides


class RegistryOverrides(Overrides):
    """The object behind `registry.overrides`. Each breaker keeps it alive through its listener."""

    def __init__(self, registry: Emitter, breakers: Callable[[], list[CircuitBreaker]]) -> None:
        self._registry, self._breakers = registry, breakers
        super().__init__()
        registry.subscribe(self.on_breaker_changed, PolicyAdded, CircuitBreakerStateTransition)

    def on_breaker_changed(self, event: object) -> None:
        if isinstance(event, PolicyAdded):
            self.apply_all()
        super().on_breaker_changed(event)

    def managed_breakers(self) -> list[BreakerBackend]:
        return [each.backend for each in self._breakers()]

    def local_clock(self) -> Clock:
        return self._registry.clock
