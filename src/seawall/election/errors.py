"""The errors of leader election."""

from seawall.core.errors import SeawallError


class NotElected(SeawallError, TimeoutError):
    """This process did not become the leader within the timeout."""


class LeadershipLost(SeawallError):
    """A term ended while work that needed it was still running."""
