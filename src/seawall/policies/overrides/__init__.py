"""Overrides: an operator's orders to hold circuit breakers in a state, in all processes.

For example, an operator forces the breaker `payments` open for ten minutes. `storage.py` writes
that to the database that the processes share. In each process, `controller.py` polls the database
and applies what it finds.
"""

from seawall.policies.overrides.storage import (
    FleetStatus,
    Override,
    Process,
    fleet_status,
    release_override,
    set_override,
)

__all__ = ["FleetStatus", "Override", "Process", "fleet_status", "release_override", "set_override"]
