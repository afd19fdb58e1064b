"""A worker's side of one store. Its round trips do not grow with its queues and workflows."""

from seawall.work.poller.places import Places
from seawall.work.poller.poller import Poller

__all__ = ["Places", "Poller"]
