"""Helpers for testing code that uses seawall."""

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
