"""Helpers for testing code that uses seawall."""

from seawall.testing.clock import ManualClock
from seawall.testing.registry import isolated_registry
from seawall.testing.rehearsal import Fault, Rehearsal, rehearse

__all__ = ["Fault", "ManualClock", "Rehearsal", "isolated_registry", "rehearse"]
