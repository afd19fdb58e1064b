"""Helpers for testing code that uses seawall."""

from seawall.testing.clock import ManualClock
from seawall.testing.registry import isolated_registry

__all__ = ["ManualClock", "isolated_registry"]
