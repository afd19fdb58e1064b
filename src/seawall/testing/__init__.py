"""Helpers for testing code that uses seawall.

- `ManualClock` makes a policy's waits and timeouts take no real time.
- `isolated_registry` gives a test its own configuration of policies.
- `isolated_store` gives a test an empty database for queues and workflows.
- `rehearse` runs a workflow with a fault at each step in turn.
"""

from seawall.testing.clock import ManualClock
from seawall.testing.registry import isolated_registry
from seawall.testing.rehearsal import Fault, Rehearsal, rehearse
from seawall.testing.store import IsolatedStore, isolated_store

__all__ = [
    "Fault",
    "IsolatedStore",
    "ManualClock",
    "Rehearsal",
    "isolated_registry",
    "isolated_store",
    "rehearse",
]
