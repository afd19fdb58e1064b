"""A worker's side of one store. Its round trips do not grow with its queues and workflows."""

from seawall.work.poller.poller import Poller
from seawall.work.poller.slots import SlotAllocator

__all__ = ["Poller", "SlotAllocator"]
