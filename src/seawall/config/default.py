"""The default registry, `seawall.configure`, and decorators such as `@seawall.retry("name")`.

A *registry* holds the policies that configuration files describe. Most applications have only this
one. They fill it at start-up with `configure`, and refer to its policies by name.

A decorator runs at import, which may be before `configure`. So it returns a `NamedPipeline`, which
knows only the name and gets its policies later.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakSet

from seawall.config.named_pipeline import KindsLike, NamedPipeline
from seawall.config.registry import Registry
from seawall.config.sources import Source
from seawall.core.clock import Clock
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.fork import register_after_fork
from seawall.core.unlisted import UnlistedPolicies
from seawall.policies import Pipeline
from seawall.policies.fallback import FallbackLike

if TYPE_CHECKING:
    from seawall.stores import Store

F = TypeVar("F", bound=Callable[..., Pipeline])

_OWN_KEYWORDS = {"name", "fallback"}


class _DefaultRegistry:
    """Holds the current default registry and the `pipelines` that follow it.

    `configure` must find policies for the `required` pipelines. Those are all of them, except
    inside `temporary_default`, where they are only the ones created in the block.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self.registry = _empty_registry()
        self.registry.unlisted = UnlistedPolicies.current
        self.pipelines: WeakSet[NamedPipeline] = WeakSet()
        self.required: WeakSet[NamedPipeline] = WeakSet()
        register_after_fork(self)

    def switch_to(self, registry: Registry) -> Registry:
        """Make `registry` the default, and return the previous one."""
        before, self.registry = self.registry, registry
        UnlistedPolicies.current = registry.unlisted
        registry._work_overrides.apply()
        before._work_overrides.withdraw()
        for pipeline in list(self.pipelines):
            registry._adopt(pipeline)
        return before

    def after_fork(self) -> None:
        self.lock = RLock()


def _empty_registry() -> Registry:
    registry = Registry.__new__(Registry)
    registry._init_empty()
    return registry


_default = _DefaultRegistry()


def default_registry() -> Registry:
    """Return the decorators' registry. The first `configure` fills it; a second replaces it."""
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
        registry._configure(sources, profiles, names, store, clock, watch, _default.required)
        if registry is not before:
            registry.unlisted, before.unlisted = before.unlisted, registry.unlisted
            registry.unlisted.follow(registry.subscriptions)
            _default.switch_to(registry)
            for pipeline in list(_default.required):
                registry._bind(pipeline)
    if registry is not before:
        before.close()
    return registry


@contextmanager
def temporary_default() -> Iterator[None]:
    """Use an empty default registry for the length of a block. `seawall.testing` calls this."""
    with _default.lock:
        required, _default.required = _default.required, WeakSet()
        outer = _default.switch_to(_empty_registry())
    try:
        yield
    finally:
        with _default.lock:
            _default.required = required
            inner = _default.switch_to(outer)
            for pipeline in list(required) if outer._is_configured else ():
                # A reload in the meantime may have removed its name. Its next call then raises.
                with suppress(ConfigError, TypeError):
                    outer._bind(pipeline)
        inner.close()


def protect(
    name: str, *, fallback: FallbackLike | None = None, kinds: KindsLike | None = None
) -> Pipeline:
    """Guard a function with every policy that is listed under `name`, or with exactly `kinds`."""
    with _default.lock:
        pipeline = _default.registry._protect(name, kinds, fallback)
        _default.pipelines.add(pipeline)
        _default.required.add(pipeline)
    return pipeline


def _takes_a_name(decorator: F) -> F:
    """Explain the mistake of using `decorator` like those of other libraries, with settings."""
    kind = decorator.__name__

    @functools.wraps(decorator)
    def checked(*args: Any, **keywords: Any) -> Any:
        name = args[0] if args else keywords.get("name")
        if name is None or callable(name) or keywords.keys() - _OWN_KEYWORDS:
            settings = "".join(f", {each}=..." for each in keywords if each not in _OWN_KEYWORDS)
            raise TypeError(
                f'@seawall.{kind}("name") takes the name of a policy in a configuration file, and '
                "no settings. To give settings in code, use the class: "
                f'@seawall.{kind.title().replace("_", "")}("name"{settings})'
            )
        return decorator(*args, **keywords)

    return cast(F, checked)


@_takes_a_name
def retry(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the retry of this name."""
    return protect(name, fallback=fallback, kinds="retry")


@_takes_a_name
def circuit_breaker(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the circuit breaker of this name."""
    return protect(name, fallback=fallback, kinds="circuit_breaker")


@_takes_a_name
def rate_limiter(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the rate limiter of this name."""
    return protect(name, fallback=fallback, kinds="rate_limiter")


@_takes_a_name
def bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="bulkhead")


@_takes_a_name
def thread_pool_bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the thread-pool bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="thread_pool_bulkhead")


@_takes_a_name
def time_limiter(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the time limiter of this name."""
    return protect(name, fallback=fallback, kinds="time_limiter")


@_takes_a_name
def hedge(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the hedge of this name."""
    return protect(name, fallback=fallback, kinds="hedge")


@_takes_a_name
def adaptive_bulkhead(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the adaptive bulkhead of this name."""
    return protect(name, fallback=fallback, kinds="adaptive_bulkhead")


@_takes_a_name
def last_good(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the last-good fallback of this name."""
    return protect(name, fallback=fallback, kinds="last_good")


@_takes_a_name
def chaos(name: str, *, fallback: FallbackLike | None = None) -> Pipeline:
    """Guard a function with the chaos policy of this name."""
    return protect(name, fallback=fallback, kinds="chaos")
