"""Tracks *unlisted* policies: those that were built in code, and that no registry holds.

A registry holds the policies that come from configuration. A plain `Retry("pay")` is in none, but
users still expect to see it in metrics and on the dashboard. So every policy's constructor adds the
policy here, and the default registry reads this table. The references are weak, so tracking keeps
no policy alive.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from seawall.core.context import using
from seawall.core.events import Emitter, Subscription
from seawall.core.fork import register_after_fork
from seawall.core.log import log

E = TypeVar("E", bound=Emitter)

MAX_UNLISTED = 1000
# More than one, because a new app, as in each test, builds a policy while the old one exists.
_MAX_PER_NAME = 8

_is_hidden = ContextVar("seawall.unlisted.hidden", default=False)


class UnlistedPolicies:
    """Up to `MAX_UNLISTED` policies, which inherit the subscriptions of one registry."""

    #: The table that new policies join. It belongs to the default registry.
    current: "UnlistedPolicies"

    def __init__(self) -> None:
        # By kind, name and a slot number, oldest first.
        self._policies: WeakValueDictionary[tuple[str, str, int], Emitter] = WeakValueDictionary()
        self._subscriptions: tuple[Subscription, ...] = ()
        #: Returns further subscriptions for one new policy. Metrics count its events with them.
        self.subscriptions_for: Callable[[Any], Iterable[Subscription]] = lambda _: ()
        self._has_warned = False
        self.after_fork()
        register_after_fork(self)

    def add(self, policy: Emitter) -> None:
        """Track a policy, if there is room. Its constructor calls this."""
        if _is_hidden.get():
            return
        with self._lock:
            if len(self._policies) < MAX_UNLISTED:
                if free := [key for key in _keys(policy) if key not in self._policies]:
                    entries = (*self.subscriptions_for(policy), *self._subscriptions)
                    policy.inherit((), entries, is_built=False)
                    self._policies[free[0]] = policy
                return
            has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            log.warning(
                "metrics leave out %s and later policies, because %d that were built in code are "
                "shown already. Use for_key, or registry.add for those that matter",
                policy.title,
                MAX_UNLISTED,
            )

    def discard(self, policy: Emitter) -> None:
        """Stop tracking a policy, because a registry has taken it."""
        with self._lock:
            key = next((it for it in _keys(policy) if self._policies.get(it) is policy), None)
            if key is None:
                return
            del self._policies[key]
        policy.inherit(self._subscriptions, ())

    def find(self, kind: str, name: str) -> Any:
        """Return a policy of this kind and name, or `None`."""
        found = (self._policies.get((kind, name, slot)) for slot in range(_MAX_PER_NAME))
        return next((each for each in found if each is not None), None)

    def beside(self, listed: Sequence[E], kind: str | None = None) -> list[E]:
        """Return `listed`, followed by the unlisted policies whose kind and name are not in it.

        Of several with the same kind and name, only the oldest is returned. `kind` filters them.
        """
        by_name: dict[tuple[str, str], Any] = {(each.kind, each.name): each for each in listed}
        for policy in self.all():
            if kind in (None, policy.kind):
                by_name.setdefault((policy.kind, policy.name), policy)
        return list(by_name.values())

    def follow(self, subscriptions: Sequence[Subscription]) -> None:
        """Give every policy, present and future, these subscriptions in place of the last ones."""
        before, self._subscriptions = self._subscriptions, tuple(subscriptions)
        # Outside the lock, because one policy may build another while it holds its own lock.
        for policy in self.all():
            policy.inherit(before, subscriptions)

    def all(self) -> list[Any]:
        """Return every policy, oldest first."""
        with self._lock:
            return list(self._policies.values())

    def after_fork(self) -> None:
        self._lock = RLock()


UnlistedPolicies.current = UnlistedPolicies()


def hidden() -> AbstractContextManager[None]:
    """Do not track the policies that this block builds. They are parts of something else."""
    return using(_is_hidden, True)


def _keys(policy: Emitter) -> list[tuple[str, str, int]]:
    return [(policy.kind, policy.name, slot) for slot in range(_MAX_PER_NAME)]
