"""The errors of leader election.

`LeaderElection.lead` raises them. A *term* is one period in which this process is the leader.
"""

from seawall.core.errors import SeawallError


class NotElected(SeawallError, TimeoutError):
    """This process did not become the leader within the timeout."""


class LeadershipLost(SeawallError):
    """A term ended while work that needed it was still running."""
