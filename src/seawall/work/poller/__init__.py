"""The part of a worker that claims jobs from one database, and stores their results.

It uses the same few round trips however many queues and workflows the worker has.

- `poller` runs the loop. `sources` has the state that the other modules share.
- `backlog` decides which jobs to claim, and `slots` how many. `partitions` claims for tenants in
  turn.
- `renewer` renews leases, `heartbeat` reports that the worker is alive, and `maintenance` cleans
  up.

The *poller* is the worker's one thread for a store, and a *round* is one pass of its loop. It
*hands back* a job by making it ready again, without counting the attempt.
"""

from seawall.work.poller.poller import Poller
from seawall.work.poller.slots import SlotAllocator

__all__ = ["Poller", "SlotAllocator"]
