"""An operator's overrides, which hold circuit breakers in a state across a fleet."""

from seawall.policies.overrides.storage import (
    FleetStatus,
    Override,
    Process,
    fleet_status,
    release_override,
    set_override,
)

__all__ = ["FleetStatus", "Override", "Process", "fleet_status", "release_override", "set_override"]
