"""Leader election: of many processes, one at a time does a job.

Users create a `LeaderElection` with the same name in each process, and do the job inside
`with election.lead() as term:`. Start reading at `election.py`.
"""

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
