"""What a store offers to shared policies. `stores/` implements it and `policies/` uses it.

Every operation is synchronous and atomic, and raises `StoreUnavailable` rather than a driver's
error. A `timeout` is nanoseconds of this process's time. Every other time is the store's own, in
microseconds: its clocks give no more, and Lua's numbers hold no more.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar
from weakref import WeakMethod

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MAX_DURATION
from seawall.core.errors import ConfigError

T = TypeVar("T")

MICROSECOND = 1000
# No record is kept longer than this.
FOREVER = MAX_DURATION // MICROSECOND


class AlgorithmCode(IntEnum):
    """The arithmetic of a meter. The numbers are stored."""

    CYCLES = 1
    TOKEN_BUCKET = 2
    SLIDING_LOG = 3


class OpCode(IntEnum):
    """What an order does, and what its `time` means."""

    BOOK = 1  # The longest wait that is acceptable.
    REFUND = 2  # When the permits were booked for.
    CHARGE = 3
    DRAIN = 4
    PAUSE = 5  # How long.
    READ = 6
    TAKE = 7  # Unused. It books as many of the permits as are free now.
    ADVANCE = 8  # When the permits were booked for. It moves them to an earlier time if it can.


class LimitSpec(NamedTuple):
    """The limiter `name`, as the asking process has it configured."""

    name: str
    kind: AlgorithmCode
    limit: int
    period: int
    max_keys: int


class LimiterOp(NamedTuple):
    """One operation on the meter of `key`. The empty key is the limiter's own.

    `mark` is for `ADVANCE`, and comes from the receipt of the booking.
    """

    key: str
    code: OpCode
    permits: int = 0
    time: int = 0
    mark: int = 0

    @property
    def is_repeatable(self) -> bool:
        """Whether it is safe to send again after a lost reply: it never frees permits."""
        return self.code not in (OpCode.REFUND, OpCode.ADVANCE)


class LimiterResult(NamedTuple):
    """`permits` were booked or drained, to be used after `wait`, and `available` are left.

    Permits that `TAKE` booked are for now, and `wait` is for how long they stay valid. If
    `ADVANCE` moved none, `wait` is when to try again. `mark` is from `RateAlgorithm.mark`.
    """

    permits: int
    wait: int
    now: int
    available: int
    mark: int = 0


class PermitClaim(NamedTuple):
    """`holder` runs `held` calls under the bulkhead `name`, and has `wanted` more to start.

    It states totals, so a claim that is lost or repeated is put right by the next one. If the
    holder `waits`, what it does not get keeps its place in the fleet's line.
    """

    name: str
    holder: str
    held: int
    wanted: int
    waits: bool
    limit: int
    lease: int


class PermitGrant(NamedTuple):
    """The holder may start `permits` more calls. With them, the fleet holds `taken`."""

    permits: int
    taken: int


class SharedRecord(NamedTuple):
    """Text that is kept until `expires`. `revision` is the store's, to detect a race by."""

    text: str
    expires: int
    revision: int = 0


# Having seen this record, at this time, a writer wins against whatever is stored.
_ANY_RECORD, _END_OF_TIME = SharedRecord("\0", 0), 2**62


class RecordSnapshot(NamedTuple):
    """Records that had not expired at the time `now`, by name."""

    now: int
    records: Mapping[str, SharedRecord]


class Membership(NamedTuple):
    """A group has so many live `members`, of which `rank` sort before the one that asked.

    That one's lease runs until `expires`, and the one that was renewed longest ago until `oldest`.
    """

    members: int
    rank: int
    expires: int
    oldest: int

    def share_of(self, total: int) -> int:
        """This member's part of `total`. All the parts add up to it, so some may be 0."""
        share, remainder = divmod(total, self.members)
        return share + (self.rank < remainder)


class SharedState(ABC):
    """Meters, leased permits, presence, and records that are grouped in boards."""

    #: When, by `SYSTEM_CLOCK`, the store first answered this process, or last took a write.
    answered_at = 0
    #: A clock of this process that runs at the pace of the store's.
    clock: Clock = SYSTEM_CLOCK
    #: Ends the background work on this store. It is weak, so that the work can be collected.
    on_close: "WeakMethod[Callable[[], None]] | None" = None

    def active_at(self) -> int:
        """Like `answered_at`, or later if the store is known to have served others since."""
        return self.answered_at

    def before_close(self) -> None:
        """For the store to call before it closes its connections."""
        if self.on_close is not None and (rest := self.on_close()) is not None:
            rest()

    @abstractmethod
    def apply_limiter_ops(
        self, spec: LimitSpec, orders: Sequence[LimiterOp], timeout: int
    ) -> Sequence[LimiterResult | None]:
        """Carry out `orders` in turn. `None` is one that lost a race and must be given again."""

    def reserve_at_once(
        self, spec: LimitSpec, order: LimiterOp, timeout: int
    ) -> LimiterResult | None:
        """Carry out a booking, if that takes one round trip that is sure to end in time."""
        return None

    @abstractmethod
    def count_keys(self, limiter: str, timeout: int) -> int:
        """How many keys of `limiter` have permits in use."""

    @abstractmethod
    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant | None:
        """Record `claim` and renew its lease. `None` if it lost a race and must be made again."""

    @abstractmethod
    def heartbeat(
        self, groups: Sequence[tuple[str, str]], lease: int, timeout: int
    ) -> list[Membership]:
        """For each group and member, count the member in for the time `lease`."""

    @abstractmethod
    def read(self, collection: str, names: Sequence[str] | None, timeout: int) -> RecordSnapshot:
        """The records of `collection` that have these names, or all of them."""

    @abstractmethod
    def compare_and_swap(
        self,
        collection: str,
        seen: RecordSnapshot,
        records: Mapping[str, SharedRecord],
        timeout: int,
    ) -> set[str]:
        """Write the `records` that nobody else has written since `seen`, and give their names."""

    def put(self, collection: str, name: str, record: SharedRecord, timeout: int) -> None:
        """Write a record that no other process writes, in one round trip."""
        self.compare_and_swap(
            collection, RecordSnapshot(_END_OF_TIME, {name: _ANY_RECORD}), {name: record}, timeout
        )

    def update_record(
        self,
        collection: str,
        name: str,
        decide: Callable[[SharedRecord | None, int], tuple[SharedRecord | None, T]],
        timeout: int,
    ) -> T:
        """Replace a record with the first of `decide(record, now)`, and give the second.

        `None` leaves the record as it is. No lock is held meanwhile, so a paused process stops
        nobody; instead `decide` runs again whenever another process has come first.
        """
        while True:
            seen = self.read(collection, (name,), timeout)
            record, result = decide(seen.records.get(name), seen.now)
            if record is None or self.compare_and_swap(collection, seen, {name: record}, timeout):
                return result


def shared_state(store: object, owner: str) -> SharedState:
    """The shared state of `store`, which `owner`, as in "bulkhead 'db'", was given."""
    state = getattr(store, "shared", None)
    if not isinstance(state, SharedState):
        # The value is not shown: it is most likely the URL.
        raise ConfigError(
            f"{owner}: store is a {type(store).__name__}, but must come from seawall.connect(url)"
        )
    return state
