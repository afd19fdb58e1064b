"""The part of a worker that uses one store. Its round trips do not grow with its sources.

`poller` runs the rounds. `backlog` decides what to claim, and `slots` how much. `partitions` claims
from partitions in turn. `renewer` renews the leases, and `maintenance` sweeps.
They share the state in `sources`.
"""

from seawall.work.poller.poller import Poller
from seawall.work.poller.slots import SlotAllocator

__all__ = ["Poller", "SlotAllocator"]
