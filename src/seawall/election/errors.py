"""The errors of leader election."""

from seawall.core.errors import SeawallError


class NotElected(SeawallError, TimeoutError):
    """Another process led for as long as the caller was willing to wait."""


class LeadershipLost(SeawallError):
    """A term ended before the work that needed it did."""
