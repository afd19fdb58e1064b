"""The registry: named policies, built from configuration and kept in step with it."""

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
from seawall.config.named_pipeline import KindsLike, NamedPipeline, checked_name
from seawall.config.names import NameResolver
from seawall.config.policy_set import PolicySet
from seawall.config.problems import ConfigProblem, invalid, listing
from seawall.config.sources import Source, SourceContents, Sources
from seawall.config.subscriptions import SubscriptionForwarder
from seawall.config.values import plain
from seawall.config.watcher import Watcher, intervals
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.events import Emitter, Event
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.settings import Instance
from seawall.policies import CircuitBreaker, Pipeline
from seawall.policies.fallback import FallbackLike
from seawall.policies.kinds import all_kinds, kind_of

if TYPE_CHECKING:
    from seawall.policies.overrides.controller import Overrides
    from seawall.stores import Store

_MAX_LOGGED = 20


class Registry(Accessors, Emitter):
    """The policies that `sources` describe. Later sources win, and the environment wins over all.

    A source is a path, a mapping or a `ConfigServer`. `names` gives the exception classes and
    functions that the sources refer to, and `store` serves instances with `shared: true`. With
    `watch`, which is `True` or an interval, a thread reloads the registry when a source changes.

    `subscribe` hears the registry's own events and those of every policy, present and future.
    """

    kind = "registry"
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
        self._begin_empty()
        self._configure(sources, profiles, names, store, clock, watch)

    @overload
    def get(self, kind: type[P], name: str) -> P: ...
    @overload
    def get(self, kind: str, name: str) -> Policy[Any]: ...
    def get(self, kind: type[Policy[Any]] | str, name: str) -> Policy[Any]:
        """The policy of this kind and name. One that is not listed is built from the configs."""
        key = kind_of(kind), checked_name(name)
        policy = self._contents.policies.get(key)
        if policy is None:
            with self.lock:
                policy = self._configured_contents(name).get(*key)
                self._take_in_fresh()
            self._announce()
        return policy

    @overload
    def find(self, kind: type[P], name: str) -> P | None: ...
    @overload
    def find(self, kind: str, name: str) -> Policy[Any] | None: ...
    def find(self, kind: type[Policy[Any]] | str, name: str) -> Policy[Any] | None:
        """The policy of this kind and name, if the registry holds it. Builds nothing."""
        return self._contents.policies.get((kind_of(kind), name))

    @overload
    def policies(self, kind: type[P]) -> list[P]: ...
    @overload
    def policies(self, kind: str | None = None) -> list[Policy[Any]]: ...
    def policies(self, kind: type[Policy[Any]] | str | None = None) -> list[Any]:
        """Every policy that the registry holds, or those of one kind, by kind and then by name."""
        wanted = all_kinds() if kind is None else (kind_of(kind),)
        with self.lock:
            held = [each for each in self._contents.policies.items() if each[0][0] in wanted]
        held.sort(key=lambda each: (wanted.index(each[0][0]), each[0][1]))
        return [policy for _, policy in held]

    def add(self, policy: P) -> P:
        """Hold a policy that was built in code, and return it. Reloads leave it as it is."""
        Instance(Policy).check("policy", policy)
        key = kind_of(policy.kind), policy.name
        with self.lock:
            contents = self._contents
            if contents.policies.get(key) is policy:
                return policy
            if key in contents.policies or key in contents.configuration.instances:
                raise ConfigError(f"the registry already has a {policy.title}")
            contents.policies[key] = policy
            affected = [each for each in self._guards if each._name == policy.name and each._bound]
            try:
                resolved = {each: each._resolve(contents) for each in affected}
            except (ConfigError, TypeError):
                del contents.policies[key]
                raise
            contents.fresh.append(policy)
            self._take_in_fresh()
            for guard, layers in resolved.items():
                guard._rebind(layers)
        self._announce()
        return policy

    def remove(self, policy: Policy[Any]) -> bool:
        """Forget a policy, so that metrics and endpoints stop showing it. It goes on working.

        Returns whether the registry held it. Raises `ConfigError` if the sources list it, or if a
        pipeline from `protect` uses it.
        """
        Instance(Policy).check("policy", policy)
        key = kind_of(policy.kind), policy.name
        with self.lock:
            if self._contents.policies.get(key) is not policy:
                return False
            if key in self._contents.configuration.instances:
                raise ConfigError(f"{policy.title} is configured; remove it there, and reload")
            if self._is_in_use(policy):
                gc.collect()  # A guard that nothing can reach any more has no say.
                if self._is_in_use(policy):
                    raise ConfigError(f"{policy.title} is in use by a decorator or by protect()")
            self._contents.forget(key)
            self._relays.detach(policy)
            self._news.append((PolicyRemoved, policy))
        self._announce()
        return True

    def protect(
        self, name: str, *, fallback: FallbackLike | None = None, kinds: KindsLike | None = None
    ) -> Pipeline:
        """A pipeline of every policy that is listed under `name`, which follows reloads.

        With `kinds`, it has exactly those kinds, taken from the configs where `name` is not listed.
        """
        return self._protect(name, kinds, fallback)

    def reload(self) -> list[str]:
        """Read the sources again, and return the keys that changed. Policies keep their state.

        It is all or nothing: on a `ConfigError`, the last good configuration stays in force.
        """
        return self._reload(routine=False)

    def describe(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The settings in force, by kind and name, in a form that JSON can hold."""
        described: dict[str, dict[str, dict[str, Any]]] = {}
        for policy in self.policies():
            settings = policy.settings
            described.setdefault(policy.kind, {})[policy.name] = {
                name: plain(each.rule, getattr(settings, name))
                for name, each in kind_of(policy.kind).settings.items()
            }
        return described

    @property
    def store(self) -> "Store | None":
        """The store of the shared policies, or `None`."""
        return self._contents.store

    @property
    def overrides(self) -> "Overrides":
        """Holds breakers in a state: in every process if there is a store, or else in this one."""
        from seawall.config.overrides import RegistryOverrides

        with self.lock:
            self._overrides = self._overrides or RegistryOverrides(
                self, lambda: self.policies(CircuitBreaker)
            )
            return self._overrides

    @property
    def profiles(self) -> tuple[str, ...]:
        """The active profiles."""
        return tuple(self._contents.configuration.reading.profiles)

    def close(self) -> None:
        """Stop watching the sources, and the store for overrides. The policies go on working."""
        if self._overrides is not None:
            self._overrides.detach_store()
        if self._watcher is not None:
            self._watcher.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Registry of {len(self._contents.policies)} policies>"

    def _begin_empty(self) -> None:
        """The default registry exists in this state until `configure` fills it."""
        self._reloading = RLock()
        self._is_configured = self.is_isolated = False
        self._sources, self._names = Sources((), None), NameResolver(None)
        self._contents = PolicySet(Configuration(SourceContents(), self._names), None, SYSTEM_CLOCK)
        self._guards: WeakSet[NamedPipeline] = WeakSet()
        self._relays = SubscriptionForwarder()
        self._news: list[tuple[type[Event], Policy[Any]]] = []
        self._watcher: Watcher | None = None
        self._overrides = None
        self._last_failure: str | None = None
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
        """Load the sources, unless one of the `required` guards would be left without policies."""
        every, sources, known = intervals(watch), Sources(given, profiles), NameResolver(names)
        clock = SYSTEM_CLOCK if clock is None else Instance(Clock).check("clock", clock)
        _check_store(store)
        with collector_paused():
            configuration = Configuration(sources.read(), known)
            if configuration.fatal:
                raise invalid(*configuration.fatal)
            with self.lock:
                self._install(
                    PolicySet(configuration, store, clock, self.is_isolated), WeakSet(required)
                )
                self._sources, self._names, self.clock = sources, known, clock
                self._is_configured = True
        _log_problems(configuration.problems)
        if store is not None:
            self.overrides.follow(store)
        self._announce()
        if every is not None:
            self._watcher = Watcher(self._reload_unasked, sources, every)

    def _reload_unasked(self) -> None:
        with suppress(Exception):  # It has been reported, and the watcher must live on.
            self._reload(routine=True)

    def _reload(self, *, routine: bool) -> list[str]:
        """A `routine` reload is the watcher's.

        It reports only what the last one did not, and refuses what may be an accident.
        """
        with self._reloading:
            before, failure = self._contents.configuration, self._last_failure
            try:
                configuration = Configuration(self._sources.read(before.reading), self._names)
                new_problems = configuration.problems_since(before)
                if routine and (lost := [*configuration.reading.losses_since(before.reading)]):
                    raise invalid(*lost)
                with self.lock:
                    in_use = WeakSet(each for each in self._guards if each._bound)
                    contents = PolicySet(configuration, self.store, self.clock, self.is_isolated)
                    removed = self._install(contents, in_use)
            except Exception as error:
                self._last_failure = why = (
                    str(error) if isinstance(error, ConfigError) else type(error).__name__
                )
                if not routine or why != failure:
                    log.error("reload failed; the last good configuration stays in force: %s", why)
                    self.emit(ConfigReloadFailed, error)
                raise
            self._last_failure = None
            changed = configuration.changes_since(before)
            _log_problems(new_problems)
            for policy in removed:
                log.warning("%s is no longer configured", policy.title)
            self._announce()
            if changed or failure or not routine:
                log.info("configuration reloaded; changed: %r", changed[:_MAX_LOGGED])
                self.emit(ConfigReloaded, tuple(changed))
            return changed

    def _install(self, contents: PolicySet, required: WeakSet[NamedPipeline]) -> list[Policy[Any]]:
        """Put `contents` in force, or raise and change nothing. Runs under the lock.

        Returns the policies that are left out.
        """
        updates = contents.follow(self._contents)
        if _faults(required, contents):
            gc.collect()  # A guard that nothing can reach any more has no say.
            if faults := _faults(required, contents):
                heading = "the configuration does not serve every decorated function:"
                raise ConfigError(listing(faults, heading))
        contents.apply_chaos_switch(contents.policies.values())
        for policy, changes in updates:
            policy.update(**changes)
        before, self._contents = self._contents, contents
        removed = [each for key, each in before.policies.items() if key not in contents.policies]
        for policy in removed:
            self._news.append((PolicyRemoved, policy))
            self._relays.detach(policy)
        self._take_in_fresh()
        for guard in list(self._guards):
            guard._rebind(guard._resolve(contents) if guard in required else None)
        return removed

    def _is_in_use(self, policy: Policy[Any]) -> bool:
        return any(policy in (each._bound or ()) for each in self._guards)

    def _protect(
        self, name: str, kinds: KindsLike | None, fallback: FallbackLike | None
    ) -> NamedPipeline:
        guard = NamedPipeline(self, name, kinds, fallback)
        self._adopt(guard)
        if self._is_configured:
            self._bind(guard)
        return guard

    def _adopt(self, guard: NamedPipeline) -> None:
        """Make `guard` follow this registry, whichever it followed before."""
        with guard._registry.lock:
            guard._registry._guards.discard(guard)
            guard._registry = self
            guard._rebind(None)
        with self.lock:
            self._guards.add(guard)

    def _bind(self, guard: NamedPipeline) -> None:
        try:
            with self.lock:
                try:
                    if guard._registry is self:
                        guard._bound = guard._resolve(self._configured_contents(guard._name))
                finally:
                    self._take_in_fresh()
        finally:
            self._announce()

    def _configured_contents(self, name: str) -> PolicySet:
        contents = self._contents
        if not self._is_configured and all(each != name for _, each in contents.policies):
            raise ConfigError(f"{name!r} is used before seawall.configure() has been called")
        return contents

    def _take_in_fresh(self) -> None:
        """Give fresh policies the registry's listeners. Runs under the lock."""
        fresh, self._contents.fresh = self._contents.fresh, []
        self._contents.apply_chaos_switch(fresh)
        for policy in fresh:
            self._news.append((PolicyAdded, policy))
            self._relays.attach(policy)

    def refresh_fast_path(self) -> None:
        """Repeat on every policy what `subscribe`, or its unsubscriber, just did here."""
        self._relays.match(self.subscriptions, self._contents.policies.values())

    def _announce(self) -> None:
        with self.lock:
            news, self._news = self._news, []
        for event_type, policy in news:
            self.emit(event_type, policy)

    def after_fork(self) -> None:
        super().after_fork()
        if not self._reloading.acquire(blocking=False):
            self._sources.forget()
        self._reloading = RLock()


def _check_store(store: object) -> None:
    if store is not None:
        from seawall.stores import Store

        # The message leaves out the value, which is most likely a URL with a password.
        if not isinstance(store, Store):
            raise ConfigError("store must be a Store, such as seawall.connect(url) returns")


def _faults(guards: Iterable[NamedPipeline], contents: PolicySet) -> list[str]:
    faults = set()
    for guard in guards:
        try:
            guard._resolve(contents)
        except (ConfigError, TypeError) as error:
            faults.add(str(error))
    return sorted(faults)


def _log_problems(problems: list[ConfigProblem]) -> None:
    for problem in problems[:_MAX_LOGGED]:
        log.warning("%s", problem)
    if len(problems) > _MAX_LOGGED:
        log.warning("`seawall check` lists %d more problems", len(problems) - _MAX_LOGGED)
