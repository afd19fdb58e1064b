"""A bounded cache of the policies that a `hosts=` function has returned for each host."""

import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import Any

from seawall import config
from seawall.config.named_pipeline import NamedPipeline
from seawall.core import unlisted
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import ConfigError, Rejected
from seawall.core.fork import register_after_fork
from seawall.core.guard import Guard
from seawall.core.policy import Policy
from seawall.policies.idle import is_idle
from seawall.policies.keyed import KeyedPolicy

# When the table has this many hosts, idle ones are dropped.
MAX_IDLE_HOSTS = 1024
# When it has this many and no idle one is found, a request to a new host is rejected.
MAX_HOSTS = 50_000
# The most policies that a table adds to a registry. Each one adds time series to the metrics.
MAX_REGISTERED = 4096
# How many old hosts are examined for each new one. It is more than one, so the table shrinks.
_EXAMINED = 4
_EXAMINED_WHEN_FULL = 256

Registered = dict[Policy[Any], config.Registry]

# The registered policies of tables that were garbage-collected. A finalizer can run in the middle
# of a registry's work, so it only lists them here. The next new host removes them.
_ORPHANS: deque[Registered] = deque()


class _HostEntry:
    __slots__ = ("clock", "guard", "last_used", "layers", "requests")

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        # The policies of a `NamedPipeline` belong to the registry, so this table ignores them.
        self.layers = () if isinstance(guard, NamedPipeline) else tuple(guard.layers())
        clocks = (each.clock for each in self.layers if isinstance(each, Policy | KeyedPolicy))
        self.clock = next(clocks, SYSTEM_CLOCK)
        self.last_used = self.clock.now()
        self.requests = 0


class HostTable:
    """The guard of each host, for one `Router`.

    A guard is never dropped while it is in use, or while it has state such as spent permits.
    """

    def __init__(self, choose: Callable[[str], Guard], registry: config.Registry | None) -> None:
        self._choose, self._registry = choose, registry
        self._hosts: OrderedDict[str, _HostEntry] = OrderedDict()
        # How many hosts use each policy. If another host also uses a policy, dropping this host
        # does not lose the policy's state.
        self._users: Counter[int] = Counter()
        self._registered: Registered = {}
        self._lock = RLock()
        register_after_fork(self)
        weakref.finalize(self, _orphan, self._registered)

    def acquire(self, name: str) -> Guard:
        """Return the host's guard, which is kept at least until `release`."""
        # Under the lock, or two first requests would each get a limiter of their own.
        with self._lock:
            host = self._hosts.get(name) or self._add(name)
            self._hosts.move_to_end(name)
            host.requests += 1
            return host.guard

    def release(self, name: str) -> None:
        with self._lock:
            if (host := self._hosts.get(name)) and host.requests:
                host.requests -= 1
                host.last_used = host.clock.now()

    def _add(self, name: str) -> _HostEntry:
        _unregister_orphans()
        self._drop_idle()
        if len(self._hosts) >= MAX_HOSTS:
            raise Rejected(f"the policies of {MAX_HOSTS:,} other hosts are in use", policy=name)
        with unlisted.hidden():  # `_register` decides which new policies appear in metrics.
            host = self._hosts[name] = _HostEntry(self._choose(name))
        for layer in host.layers:
            self._users[_identity(layer)] += 1
            self._register(_policy_of(layer), name)
        return host

    def _drop_idle(self) -> None:
        for _ in range(_EXAMINED_WHEN_FULL if len(self._hosts) >= MAX_HOSTS else _EXAMINED):
            if len(self._hosts) < MAX_IDLE_HOSTS:
                return
            name, host = next(iter(self._hosts.items()))
            if not self._is_idle(host):
                self._hosts.move_to_end(name)
                continue
            del self._hosts[name]
            for layer in host.layers:
                self._forget(layer)

    def _is_idle(self, host: _HostEntry) -> bool:
        if host.requests:
            return False
        unused_for = host.clock.now() - host.last_used
        own = Counter(map(_identity, host.layers))
        return all(
            self._users[_identity(layer)] > own[_identity(layer)] or is_idle(layer, unused_for)
            for layer in host.layers
        )

    def _forget(self, layer: Guard) -> None:
        identity = _identity(layer)
        self._users[identity] -= 1
        if not self._users[identity]:
            del self._users[identity]
            policy = _policy_of(layer)
            if isinstance(policy, Policy) and policy in self._registered:
                _unregister(policy, self._registered.pop(policy))

    def _register(self, policy: Guard, host: str) -> None:
        """Add `policy` to the registry, so that metrics and endpoints show it.

        They identify a policy by its name, so it is added only if its name contains the host.
        """
        if not isinstance(policy, Policy) or host not in policy.name:
            return
        registry = self._registry or config.default_registry()
        if len(self._registered) < MAX_REGISTERED:
            with suppress(ConfigError):  # Another client or the configuration has the name.
                if registry.find(policy.kind, policy.name) is None:
                    self._registered[registry.add(policy)] = registry

    def after_fork(self) -> None:
        self._lock = RLock()
        for host in self._hosts.values():
            host.requests = 0


def _policy_of(layer: Guard) -> Guard:
    """Return the policy that a keyed or weighted `layer` wraps, or else `layer` itself."""
    return layer.policy if isinstance(layer, KeyedPolicy) else getattr(layer, "limiter", layer)


def _identity(layer: Guard) -> int:
    return id(_policy_of(layer))


def _orphan(registered: Registered) -> None:
    if registered:
        _ORPHANS.append(registered)


def _unregister_orphans() -> None:
    with suppress(IndexError):
        while True:
            for policy, registry in _ORPHANS.popleft().items():
                _unregister(policy, registry)


def _unregister(policy: Policy[Any], registry: config.Registry) -> None:
    with suppress(ConfigError):  # It stays if the application now uses it by name.
        registry.remove(policy)
