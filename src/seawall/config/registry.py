"""`Registry`: builds named policies from configuration, and updates them on a reload.

Users create one directly, or through `seawall.configure`. They then get policies by name, or
decorate functions with `protect(name)`. Metrics and the dashboard list its policies.

See `sources.py` for *source*, `core/kinds.py` for *kind*, and `configuration.py` for *listed*.
"""

import gc
from collections.abc import Iterable, Mapping
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING, Any, Self, overload
from weakref import WeakSet

from seawall.config.accessors import Accessors, P
from seawall.config.configuration import Configuration
from seawall.config.events import (
    ConfigReloaded,
    ConfigReloadFailed,
    PolicyAdded,
    PolicyRemoved,
)
from seawall.config.gc_pause import collector_paused
from seawall.config.named_pipeline import KindsLike, NamedPipeline, PipelineOwner, checked_name
from seawall.config.names import NameResolver
from seawall.config.policy_set import PolicySet
from seawall.config.problems import ConfigProblem, invalid, listing
from seawall.config.sources import Source, SourceContents, Sources
from seawall.config.values import plain
from seawall.config.watcher import Watcher, intervals
from seawall.config.work_overrides import WorkOverrides
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.events import Event, Subscription
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.settings import Instance
from seawall.core.unlisted import UnlistedPolicies
from seawall.policies import CircuitBreaker, Pipeline
from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.fallback import FallbackLike
from seawall.policies.kinds import all_kinds, kind_of

if TYPE_CHECKING:
    from seawall.policies.overrides.controller import Overrides
    from seawall.stores import Store

_MAX_LOGGED_ITEMS = 20


class Registry(Accessors, PipelineOwner):
    """The policies that `sources` describe. Later sources win, and the environment wins over all.

    A source is a path, a mapping or a `ConfigServer`. `names` holds the exception classes and
    functions that the sources refer to. `store` is for instances with `shared: true`. If `watch` is
    `True` or an interval, a thread reloads the registry when a source changes.

    A listener from `subscribe` receives the registry's own events and those of all its policies,
    including policies that are added later.
    """

    kind = "registry"
    # A load queues one event for each policy, and they are all delivered before it returns.
    max_queued_events = max_deliveries_per_caller = 1_000_000
    _overrides: "Overrides | None"

    def __init__(
        self,
        *sources: Source,
        profiles: str | Iterable[str] | None = None,
        names: Mapping[str, Any] | None = None,
        store: "Store | None" = None,
        clock: Clock | None = None,
        watch: bool | DurationLike = False,
    ) -> None:
        self._init_empty()
        self._configure(sources, profiles, names, store, clock, watch)

    @overload
    def get(self, kind: type[P], name: str) -> P: ...
    @overload
    def get(self, kind: str, name: str) -> Policy[Any]: ...
    def get(self, kind: type[Policy[Any]] | str, name: str) -> Policy[Any]:
        """Return the policy of this kind and name. If it is not listed, build it from `configs`."""
        key = kind_of(kind), checked_name(name)
        policy = self._policy_set.policies.get(key)
        if policy is None:
            with self.lock:
                policy = self._configured_policy_set(name).get(*key)
                self._attach_new_policies()
            self._deliver()
        return policy

    @overload
    def find(self, kind: type[P], name: str) -> P | None: ...
    @overload
    def find(self, kind: str, name: str) -> Policy[Any] | None: ...
    def find(self, kind: type[Policy[Any]] | str, name: str) -> Policy[Any] | None:
        """Return the policy of this kind and name, or `None`. This never builds a policy."""
        return self._policy_set.policies.get((kind_of(kind), name))

    @overload
    def policies(self, kind: type[P]) -> list[P]: ...
    @overload
    def policies(self, kind: str | None = None) -> list[Policy[Any]]: ...
    def policies(self, kind: type[Policy[Any]] | str | None = None) -> list[Any]:
        """Return the registry's policies, or those of one kind, sorted by kind and name."""
        wanted = all_kinds() if kind is None else (kind_of(kind),)
        with self.lock:
            held = [each for each in self._policy_set.policies.items() if each[0][0] in wanted]
        held.sort(key=lambda each: (wanted.index(each[0][0]), each[0][1]))
        return [policy for _, policy in held]

    def add(self, policy: P) -> P:
        """Add a policy that was built in code, and return it. Reloads do not change it."""
        Instance(Policy).check("policy", policy)
        key = kind_of(policy.kind), policy.name
        with self.lock:
            policy_set = self._policy_set
            if policy_set.policies.get(key) is policy:
                return policy
            if key in policy_set.policies or key in policy_set.configuration.instances:
                raise ConfigError(f"the registry already has a {policy.title}")
            policy_set.policies[key] = policy
            affected = [
                each for each in self._pipelines if each._name == policy.name and each._layers
            ]
            try:
                resolved = {each: each._resolve(policy_set) for each in affected}
            except (ConfigError, TypeError):
                del policy_set.policies[key]
                raise
            policy_set.fresh.append(policy)
            self._attach_new_policies()
            for pipeline, layers in resolved.items():
                pipeline._rebind(layers)
        self._deliver()
        return policy

    def remove(self, policy: Policy[Any]) -> bool:
        """Remove a policy, so that metrics and endpoints stop showing it. It keeps working.

        Returns whether the registry had it. Raises `ConfigError` if the sources list it, or if a
        pipeline from `protect` uses it.
        """
        Instance(Policy).check("policy", policy)
        key = kind_of(policy.kind), policy.name
        with self.lock:
            if self._policy_set.policies.get(key) is not policy:
                return False
            if key in self._policy_set.configuration.instances:
                raise ConfigError(f"{policy.title} is configured; remove it there, and reload")
            if self._is_in_use(policy):
                gc.collect()  # An unreachable pipeline must not count.
                if self._is_in_use(policy):
                    raise ConfigError(f"{policy.title} is in use by a decorator or by protect()")
            self._policy_set.forget(key)
            policy.inherit(self._forwarded, ())
            self.queue_event(PolicyRemoved, policy)
        self._deliver()
        return True

    def protect(
        self, name: str, *, fallback: FallbackLike | None = None, kinds: KindsLike | None = None
    ) -> Pipeline:
        """Return a pipeline of every policy that is listed under `name`. It follows reloads.

        With `kinds`, the pipeline has exactly those kinds. A kind that does not list `name` builds
        its policy from `configs`.
        """
        return self._protect(name, kinds, fallback)

    def reload(self, *, by: str | None = None, reason: str | None = None) -> list[str]:
        """Read the sources again, and return the keys that changed. Policies keep their state.

        It is all or nothing: on a `ConfigError`, the last good configuration stays in force. A
        reload that changes something goes into the audit trail, with `by` and `reason`.
        """
        from seawall.core.audit import Actor

        actor, changed = Actor.checked(by, reason), self.reload_unaudited()
        # With neither a store nor an actuator, there are no overrides and nobody reads a trail.
        if changed and self._overrides is not None:
            self._overrides.audit_reload(actor, changed)
        return changed

    def reload_unaudited(self) -> list[str]:
        """For the actuator, which makes one audit entry for the reloads of all its processes."""
        return self._reload(from_watcher=False)

    def describe(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return the current settings, by kind and name, as values that JSON can hold."""
        described: dict[str, dict[str, dict[str, Any]]] = {}
        for policy in self.policies():
            settings = policy.settings
            described.setdefault(policy.kind, {})[policy.name] = {
                name: plain(each.validator, getattr(settings, name))
                for name, each in kind_of(policy.kind).settings.items()
            }
        return described

    @property
    def store(self) -> "Store | None":
        """The store of the shared policies, or `None`."""
        return self._policy_set.store

    @property
    def overrides(self) -> "Overrides":
        """Forces breakers into a state: in every process if there is a store, else in this one."""
        from seawall.policies.overrides.controller import Overrides

        with self.lock:
            if (overrides := self._overrides) is None:
                overrides = Overrides(self._built_breakers, lambda: self.clock)
                # Through these listeners, each breaker keeps the overrides alive.
                self.subscribe(lambda _: overrides.apply_all(), PolicyAdded)
                self.subscribe(
                    overrides.on_breaker_changed, PolicyAdded, CircuitBreakerStateTransition
                )
                self._overrides = overrides
            return overrides

    @property
    def profiles(self) -> tuple[str, ...]:
        """The active profiles."""
        return tuple(self._policy_set.configuration.contents.profiles)

    def close(self) -> None:
        """Stop watching the sources and the store's overrides. The policies keep working.

        Queues and workflows go back to the settings of their code.
        """
        if self._overrides is not None:
            self._overrides.detach_store()
        if self._watcher is not None:
            self._watcher.stop()
        self._work_overrides.withdraw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Registry of {len(self._policy_set.policies)} policies>"

    def _init_empty(self) -> None:
        """Create the state of a registry with no sources, as the default one is at first."""
        self._reload_lock = RLock()
        self._is_configured = self.is_isolated = False
        self._sources, self._names = Sources((), None), NameResolver(None)
        self._policy_set = PolicySet(
            Configuration(SourceContents(), self._names), None, SYSTEM_CLOCK
        )
        #: Policies that were built in code and never added. Only the default registry has any.
        self.unlisted = UnlistedPolicies()
        self._work_overrides = WorkOverrides(self._policy_set)
        self._pipelines = WeakSet()
        # The registry's subscriptions, as they were last copied to its policies.
        self._forwarded: tuple[Subscription, ...] = ()
        self._watcher: Watcher | None = None
        self._overrides = None
        self._last_reload_error: str | None = None
        super().__init__("registry")

    def _configure(
        self,
        given: Iterable[Source],
        profiles: str | Iterable[str] | None,
        names: Mapping[str, Any] | None,
        store: "Store | None",
        clock: Clock | None,
        watch: bool | DurationLike,
        required: Iterable[NamedPipeline] = (),
    ) -> None:
        """Load the sources. Raises if a `required` pipeline would be left without policies."""
        interval = intervals(watch)
        sources = Sources(given, profiles)
        resolver = NameResolver(names)
        clock = SYSTEM_CLOCK if clock is None else Instance(Clock).check("clock", clock)
        _check_store(store)
        with collector_paused():
            configuration = Configuration(sources.read(), resolver)
            if configuration.fatal:
                raise invalid(*configuration.fatal)
            with self.lock:
                self._install(
                    PolicySet(configuration, store, clock, self.is_isolated), WeakSet(required)
                )
                self._sources, self._names, self.clock = sources, resolver, clock
                self._is_configured = True
        _log_problems(configuration.problems)
        if store is not None:
            self.overrides.follow(store)
        self._deliver()
        if interval is not None:
            self._watcher = Watcher(self._reload_from_watcher, sources, interval)

    def _reload_from_watcher(self) -> None:
        with suppress(Exception):  # It has been logged, and the watcher must continue.
            self._reload(from_watcher=True)

    def _reload(self, *, from_watcher: bool) -> list[str]:
        """Reload the sources.

        A reload `from_watcher` reports a failure only once. It also rejects a change that may be an
        accident, such as a file that has become empty.
        """
        with self._reload_lock:
            before, failure = self._policy_set.configuration, self._last_reload_error
            try:
                configuration = Configuration(self._sources.read(before.contents), self._names)
                new_problems = configuration.problems_since(before)
                if from_watcher and (
                    lost := [*configuration.contents.losses_since(before.contents)]
                ):
                    raise invalid(*lost)
                with self.lock:
                    in_use = WeakSet(each for each in self._pipelines if each._layers)
                    policy_set = PolicySet(configuration, self.store, self.clock, self.is_isolated)
                    removed = self._install(policy_set, in_use)
            except Exception as error:
                self._last_reload_error = reason = (
                    str(error) if isinstance(error, ConfigError) else type(error).__name__
                )
                if not from_watcher or reason != failure:
                    log.error(
                        "reload failed; the last good configuration stays in force: %s", reason
                    )
                    self._emit_in_order(ConfigReloadFailed, error)
                raise
            self._last_reload_error = None
            changed = configuration.changes_since(before)
            _log_problems(new_problems)
            for policy in removed:
                log.warning("%s is no longer configured", policy.title)
            self._deliver()
            if changed or failure or not from_watcher:
                log.info("configuration reloaded; changed: %r", changed[:_MAX_LOGGED_ITEMS])
                self._emit_in_order(ConfigReloaded, tuple(changed))
            return changed

    def _install(
        self, policy_set: PolicySet, required: WeakSet[NamedPipeline]
    ) -> list[Policy[Any]]:
        """Start to use `policy_set`, or raise and change nothing. Runs under the lock.

        Returns the policies that were removed.
        """
        updates = policy_set.follow(self._policy_set)
        if _resolve_errors(required, policy_set):
            gc.collect()  # An unreachable pipeline must not count.
            if errors := _resolve_errors(required, policy_set):
                heading = "the configuration does not serve every decorated function:"
                raise ConfigError(listing(errors, heading))
        work_overrides = WorkOverrides(policy_set)
        policy_set.apply_chaos_switch(policy_set.policies.values())
        for policy, changes in updates:
            policy.update(**changes)
        # In this order, so that a queue is not without its limits for a moment.
        work_overrides.apply()
        self._work_overrides.withdraw()
        self._work_overrides = work_overrides
        before, self._policy_set = self._policy_set, policy_set
        removed = [each for key, each in before.policies.items() if key not in policy_set.policies]
        for policy in removed:
            self.queue_event(PolicyRemoved, policy)
            policy.inherit(self._forwarded, ())
        self._attach_new_policies()
        for pipeline in list(self._pipelines):
            pipeline._rebind(pipeline._resolve(policy_set) if pipeline in required else None)
        return removed

    def _built_breakers(self) -> list[BreakerBackend]:
        found = self.unlisted.beside(self.policies(CircuitBreaker), CircuitBreaker.kind)
        # A breaker whose constructor is still running has no backend yet.
        return [each.backend for each in found if hasattr(each, "backend")]

    def _is_in_use(self, policy: Policy[Any]) -> bool:
        return any(policy in (each._layers or ()) for each in self._pipelines)

    def _protect(
        self, name: str, kinds: KindsLike | None, fallback: FallbackLike | None
    ) -> NamedPipeline:
        pipeline = NamedPipeline(self, name, kinds, fallback)
        self._adopt(pipeline)
        if self._is_configured:
            self._bind(pipeline)
        return pipeline

    def _adopt(self, pipeline: NamedPipeline) -> None:
        """Make `pipeline` follow this registry instead of its previous one."""
        with pipeline._registry.lock:
            pipeline._registry._pipelines.discard(pipeline)
            pipeline._registry = self
            pipeline._rebind(None)
        with self.lock:
            self._pipelines.add(pipeline)

    def _bind(self, pipeline: NamedPipeline) -> None:
        """Give `pipeline` its policies, and build any that are missing. May raise."""
        try:
            with self.lock:
                try:
                    if pipeline._registry is self:
                        pipeline._layers = pipeline._resolve(
                            self._configured_policy_set(pipeline._name)
                        )
                finally:
                    self._attach_new_policies()
        finally:
            self._deliver()

    def _configured_policy_set(self, name: str) -> PolicySet:
        policy_set = self._policy_set
        if not self._is_configured and all(each != name for _, each in policy_set.policies):
            raise ConfigError(f"{name!r} is used before seawall.configure() has been called")
        return policy_set

    def _attach_new_policies(self) -> None:
        """Subscribe the registry's listeners to new policies. Runs under the lock."""
        fresh, self._policy_set.fresh = self._policy_set.fresh, []
        self._policy_set.apply_chaos_switch(fresh)
        for policy in fresh:
            UnlistedPolicies.current.discard(policy)
            self.queue_event(PolicyAdded, policy)
            policy.inherit((), self._forwarded)

    def refresh_fast_path(self) -> None:
        """Copy a change in the registry's subscriptions to every policy."""
        before, self._forwarded = self._forwarded, self.subscriptions
        for policy in self._policy_set.policies.values():
            policy.inherit(before, self._forwarded)
        self.unlisted.follow(self.subscriptions)

    def _emit_in_order(self, event_type: type[Event], field: object) -> None:
        with self.lock:
            self.queue_event(event_type, field)
        self._deliver()

    def _deliver(self) -> None:
        self.deliver_events()
        # Events that are still queued are being delivered by another thread. A new breaker cannot
        # wait for that, because it needs its override before its first call.
        if self.has_queued_events and self._overrides is not None:
            self._overrides.apply_all()

    def after_fork(self) -> None:
        super().after_fork()
        if not self._reload_lock.acquire(blocking=False):
            self._sources.forget()
        self._reload_lock = RLock()


def _check_store(store: object) -> None:
    if store is not None:
        from seawall.stores import Store

        # The message leaves out the value, which is most likely a URL with a password.
        if not isinstance(store, Store):
            raise ConfigError("store must be a Store, such as seawall.connect(url) returns")


def _resolve_errors(pipelines: Iterable[NamedPipeline], policy_set: PolicySet) -> list[str]:
    errors = set()
    for pipeline in pipelines:
        try:
            pipeline._resolve(policy_set)
        except (ConfigError, TypeError) as error:
            errors.add(str(error))
    return sorted(errors)


def _log_problems(problems: list[ConfigProblem]) -> None:
    for problem in problems[:_MAX_LOGGED_ITEMS]:
        log.warning("%s", problem)
    if len(problems) > _MAX_LOGGED_ITEMS:
        log.warning("`seawall check` lists %d more problems", len(problems) - _MAX_LOGGED_ITEMS)
