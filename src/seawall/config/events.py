"""The events of a `Registry`, which holds the policies that configuration files describe.

Users receive them with `registry.subscribe`. Metrics use them to follow the policies that a reload
adds or removes.
"""

from dataclasses import dataclass
from typing import Any

from seawall.core.events import Event


@dataclass(frozen=True)
class _EntryEvent(Event):
    """The base of the events about one policy, which is `entry`."""

    entry: Any

    def __post_init__(self) -> None:
        # The registry publishes the event, but it is about the policy.
        object.__setattr__(self, "policy", self.entry.name)


@dataclass(frozen=True)
class PolicyAdded(_EntryEvent):
    """The registry now holds `entry`, the policy named `policy`."""

    kind, type = "registry", "ADDED"


@dataclass(frozen=True)
class PolicyRemoved(_EntryEvent):
    """A reload or `remove` has taken `entry`, the policy named `policy`, out of the registry."""

    kind, type = "registry", "REMOVED"


@dataclass(frozen=True)
class ConfigReloaded(Event):
    """The sources were read again, and the keys in `changed` took effect."""

    kind, type = "registry", "RELOADED"
    changed: tuple[str, ...]


@dataclass(frozen=True)
class ConfigReloadFailed(Event):
    """A reload failed with `error`. The registry keeps its last valid configuration."""

    kind, type = "registry", "RELOAD_FAILED"
    error: Exception
