"""Makes a shared breaker that was built in code obey overrides, with no registry to do it."""

from weakref import WeakSet, WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.breaker.override_state import built_by_registry
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.overrides.controller import Overrides

_by_store: "WeakValueDictionary[int, _StandaloneOverrides]" = WeakValueDictionary()


def oversee(breaker: CircuitBreaker) -> Overrides | None:
    """Hold `breaker` to the overrides in its store, and give whoever now does that."""
    if built_by_registry.get():
        return None
    key = id(breaker.store)
    overseer = _by_store.get(key) or _by_store.setdefault(key, _StandaloneOverrides())
    overseer.add(breaker)
    return overseer


class _StandaloneOverrides(Overrides):
    """The overrides of one store. It lives as long as one of its breakers does."""

    def __init__(self) -> None:
        self._members: WeakSet[CircuitBreaker] = WeakSet()
        super().__init__()

    def add(self, breaker: CircuitBreaker) -> None:
        with self._lock:
            self._members.add(breaker)
        breaker.subscribe(self.on_breaker_changed, CircuitBreakerStateTransition)
        self._join(breaker.store)

    def managed_breakers(self) -> list[CircuitBreaker]:
        with self._lock:
            return list(self._members)

    def local_clock(self) -> Clock:
        return SYSTEM_CLOCK
