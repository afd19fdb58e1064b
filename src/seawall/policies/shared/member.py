"""A shared policy as one member of a group: the policies of one kind and name, in all processes.

Members send heartbeats to the store, which answers with the size of the group. During an outage,
each member divides the limit by the last size that it knows.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable

from seawall.core.durations import SECOND
from seawall.core.shared_state import Membership, SharedRecord

#: How long a member is counted after its last heartbeat. It sends one every second.
MEMBER_LEASE = 5 * SECOND


def new_id() -> str:
    """Return a random id, which is unique among all processes on a store."""
    return os.urandom(8).hex()


class Member(ABC):
    """The base class of `StoreClient`, which connects one shared policy to its store.

    It has what the `StoreMonitor` needs. The monitor sends the heartbeats and detects outages.
    *Peers* are the other members of the group.
    """

    def __init__(self, kind: str, name: str) -> None:
        self.name, self.group = name, f"{kind}:{name}"
        #: Whether the policy has read its state since the store was opened. The backend sets it.
        self.is_synced = False
        #: Called each time the monitor polls, with the breaker's stored state and the store's time.
        self.on_record: Callable[[SharedRecord | None, int], None] | None = None
        #: Called every second with a timeout, if there are peers, to read the permits they used.
        self.on_refresh: Callable[[int], None] | None = None

    def after_fork(self) -> None:
        """Become a new member, which has not joined yet."""
        self.member_id = new_id()
        #: The group as it was last counted. It is `None` until this member has joined.
        self.membership: Membership | None = None
        # When this member's first lease expires. A peer whose lease expires later has sent a
        # heartbeat since this member joined, so that peer has counted this member.
        self._first_lease_end, self._is_known_to_peers = 0, False

    @property
    @abstractmethod
    def timeout(self) -> int:
        """The policy's `store_timeout`, in nanoseconds."""

    @property
    def confirmed_membership(self) -> Membership | None:
        """The membership that sets this member's share in an outage, or `None` for no share.

        Until all peers have counted a new member, they divide the whole limit without it.
        """
        return self.membership if self._is_known_to_peers else None

    def update_membership(self, new: Membership, *, may_shrink: bool = True) -> None:
        """Record the store's answer to a heartbeat.

        Without `may_shrink`, an answer that has fewer members than before is ignored.
        """
        old = self.membership
        # Take the minimum, in case the store's clock was set back.
        self._first_lease_end = min(self._first_lease_end, new.expires) if old else new.expires
        if may_shrink or old is None or new.members >= old.members:
            self.membership = new
            self._is_known_to_peers |= new.oldest >= self._first_lease_end

    @abstractmethod
    def sync_outage_state(self) -> None:
        """Enter or leave an outage, to match what the monitor knows."""

    @abstractmethod
    def flush(self, until: int) -> None:
        """Wait until all queued requests have reached the store, unless the store is down."""
