"""Helpers for testing code that uses seawall."""

from seawall.testing.clock import ManualClock

__all__ = ["ManualClock"]
