"""Leader election: of many processes, one at a time does a job."""

from seawall.election.campaign import Campaign
from seawall.election.election import LeaderElection, leaders
from seawall.election.errors import LeadershipLost, NotElected
from seawall.election.term import Term
from seawall.stores.leases import Leader

__all__ = [
    "Campaign",
    "Leader",
    "LeaderElection",
    "LeadershipLost",
    "NotElected",
    "Term",
    "leaders",
]
