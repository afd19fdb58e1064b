"""Copies a registry's event listeners to each of its policies.

`registry.subscribe(listener)` must deliver the events of all the registry's policies, also those
that a reload adds. The `Registry` keeps one `SubscriptionForwarder` for that.

Each policy gets the same listener with the same event types, so it builds no event that nobody
asked for. The registry's lock guards every method.
"""

from collections.abc import Collection, Iterable
from typing import TypeAlias

from seawall.core.events import Emitter, Event, Listener, Unsubscribe

Subscription: TypeAlias = tuple[Listener, tuple[type[Event], ...]]


class SubscriptionForwarder:
    """Keeps the subscriptions of a registry's policies equal to those of the registry."""

    def __init__(self) -> None:
        # By identity, because one listener may be subscribed twice.
        self._held: dict[int, tuple[Subscription, dict[Emitter, Unsubscribe]]] = {}

    def match(self, subscriptions: Iterable[Subscription], policies: Collection[Emitter]) -> None:
        """Follow a change in the registry's subscriptions."""
        current = {id(each): each for each in subscriptions}
        for gone in self._held.keys() - current.keys():
            for unsubscribe in self._held.pop(gone)[1].values():
                unsubscribe()
        for key, entry in current.items():
            if key not in self._held:
                listener, types = entry
                self._held[key] = entry, {it: it.subscribe(listener, *types) for it in policies}

    def attach(self, policy: Emitter) -> None:
        """Add the registry's subscriptions to `policy`."""
        for (listener, types), unsubscribers in self._held.values():
            unsubscribers[policy] = policy.subscribe(listener, *types)

    def detach(self, policy: Emitter) -> None:
        """Remove the registry's subscriptions from `policy`."""
        for _, unsubscribers in self._held.values():
            unsubscribers.pop(policy)()
