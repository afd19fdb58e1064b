"""Applies operators' overrides to shared circuit breakers that were built in code.

A registry applies the overrides to the breakers that it builds from configuration. A plain
`CircuitBreaker("pay", store=store)` is in no registry, so its constructor calls `follow_overrides`.

See `controller.py` for *controller*.
"""

from weakref import WeakSet, WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.overrides.controller import Overrides
from seawall.policies.overrides.holds import built_by_registry
from seawall.policies.shared.breaker import SharedBreakerBackend

_by_store: "WeakValueDictionary[int, _StandaloneOverrides]" = WeakValueDictionary()


def follow_overrides(breaker: SharedBreakerBackend) -> None:
    """Make `breaker` follow the overrides in its store, unless a registry is going to do that."""
    if not built_by_registry.get():
        key = id(breaker.store)
        controller = _by_store.get(key) or _by_store.setdefault(key, _StandaloneOverrides())
        controller.add(breaker)


class _StandaloneOverrides(Overrides):
    """The controller for one store. It lives for as long as one of its breakers does."""

    def __init__(self) -> None:
        self._breakers: WeakSet[BreakerBackend] = WeakSet()
        super().__init__(self._list_breakers, lambda: SYSTEM_CLOCK)

    def add(self, breaker: SharedBreakerBackend) -> None:
        """Control `breaker` from now on. Its first call waits until the overrides are read."""
        breaker.first_sync_hook = self
        with self._lock:
            self._breakers.add(breaker)
        breaker.policy.subscribe(self.on_breaker_changed, CircuitBreakerStateTransition)
        self._attach_store(breaker.store)

    def _list_breakers(self) -> list[BreakerBackend]:
        with self._lock:
            return list(self._breakers)
