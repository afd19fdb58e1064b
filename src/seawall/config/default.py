"""The default registry, and the decorators that follow it even if they run before `configure`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from seawall.config.named_pipeline import KindsLike, NamedPipeline
from seawall.config.registry import Registry
from seawall.config.sources import Source
from seawall.core.clock import Clock
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.fork import register_after_fork
from seawall.policies import Pipeline
from seawall.policies.fallback import FallbackLike

if TYPE_CHECKING:
    from seawall.stores import Store


class _DefaultRegistry:
    """`seen` has the guards that `configure` must serve: all, except in an isolated block."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.registry = _empty_registry()
        self.following: WeakSet[NamedPipeline] = WeakSet()
        self.seen: WeakSet[NamedPipeline] = WeakSet()
        register_after_fork(self)

    def switch_to(self, registry: Registry) -> Registry:
        """Returns the registry that was the default."""
        before, self.registry = self.registry, registry
        for guard in list(self.following):
            registry._adopt(guard)
        return before

    def after_fork(self) -> None:
        self.lock = RLock()


def _empty_registry() -> Registry:
    registry = Registry.__new__(Registry)
    registry._begin_empty()
    return registry


_default = _DefaultRegistry()


def default_registry() -> Registry:
    """The registry behind the decorators. The first `configure` fills it; a second replaces it."""
    return _default.registry


def configure(
    *sources: Source,
    profiles: str | Iterable[str] | None = None,
    names: Mapping[str, Any] | None = None,
    store: "Store | None" = None,
    clock: Clock | None = None,
    watch: bool | DurationLike = False,
) -> Registry:
    """Set up the default registry and return it. The arguments are those of `Registry`.

    Raises `ConfigError`, and changes nothing, if a decorator has used a name that the sources lack.
    """
    with _default.lock:
        before = _default.registry
        registry = _empty_registry() if before._is_configured else before
        registry._configure(sources, profiles, names, store, clock, watch, _default.seen)
        if registry is not before:
            _default.switch_to(registry)
            for guard in list(_default.seen):
                registry._bind(guard)
    if registry is not before:
        before.close()
    return registry


@contextmanager
def temporary_default() -> Iterator[None]:
    """Put an empty default registry in place for the length of a block."""
    with _default.lock:
        seen, _default.seen = _default.seen, WeakSet()
        outer = _default.switch_to(_empty_registry())
    try:
        yield
    finally:
        with _default.lock:
            _default.seen = seen
            inner = _default.switch_to(outer)
            for guard in list(seen) if outer._is_configured else ():
                # A reload in the meantime may have taken its name away; its next call says so.
                with suppress(ConfigError, TypeError):
                    outer._bind(guard)
        inner.close()


def protect(
    name: str, *, fallback: FallbackLike | None = None, kinds: KindsLike | None = None
) -> Pipeline:
    """Guard a function with every policy that is listed under `name`, or with exactly `kinds`."""
    with _default.lock:
        guard = _default.registry._protect(name, kinds, fallback)
        _default.following.add(guard)
        _default.seen.add(guard)
    return guard


def retry(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the retry of this name."""
    return protect(name, fallback=fallback, kinds="retry")


def circuit_breaker(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the circuit breaker of this name."""
    return protect(name, fallback=fallback, kinds="circuit_breaker")


def rate_limiter(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the rate limiter of this name."""
    return protect(name, fallback=fallback, kinds="rate_limiter")


def bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="bulkhead")


def thread_pool_bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the thread-pool bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="thread_pool_bulkhead")


def time_limiter(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the time limiter of this name."""
    return protect(name, fallback=fallback, kinds="time_limiter")


def hedge(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the hedge of this name."""
    return protect(name, fallback=fallback, kinds="hedge")


def adaptive_bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the adaptive bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="adaptive_bulkhead")


def last_good(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the last-good fallback of this name."""
    return protect(name, fallback=fallback, kinds="last_good")


def chaos(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the chaos policy of this name."""
    return protect(name, fallback=fallback, kinds="chaos")
