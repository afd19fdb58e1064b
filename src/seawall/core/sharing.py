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
from seawall.core.durations import LONGEST
from seawall.core.errors import ConfigError

T = TypeVar("T")

MICROSECOND = 1000
# No record is kept longer than this.
FOREVER = LONGEST // MICROSECOND


class Kind(IntEnum):
    """The arithmetic of a meter. The numbers are stored."""

    CYCLES = 1
    TOKEN_BUCKET = 2
    SLIDING_LOG = 3


class Verb(IntEnum):
    """What an order does, and what its `time` means."""

    BOOK = 1  # The longest wait that is acceptable.
    REFUND = 2  # When the permits were booked for.
    CHARGE = 3
    DRAIN = 4
    PAUSE = 5  # How long.
    READ = 6
    TAKE = 7  # Unused. It books as many of the permits as are free now.
    ADVANCE = 8  # When the permits were booked for. It moves them to an earlier time if it can.


class Tariff(NamedTuple):
    """The limiter `name`, as the asking process has it configured."""

    name: str
    kind: Kind
    limit: int
    period: int
    max_keys: int


class Order(NamedTuple):
    """One operation on the meter of `key`. The empty key is the limiter's own.

    `mark` is for `ADVANCE`, and comes from the receipt of the booking.
    """

    key: str
    verb: Verb
    permits: int = 0
    time: int = 0
    mark: int = 0

    @property
    def is_repeatable(self) -> bool:
        """Whether it is safe to send again after a lost reply: it never frees permits."""
        return self.verb not in (Verb.REFUND, Verb.ADVANCE)


class Receipt(NamedTuple):
    """`permits` were booked or drained, to be used after `wait`, and `available` are left.

    Permits that `TAKE` booked are for now, and `wait` is for how long they stay valid. If
    `ADVANCE` moved none, `wait` is when to try again. `mark` is from `Meter.mark`.
    """

    permits: int
    wait: int
    now: int
    available: int
    mark: int = 0


class Claim(NamedTuple):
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


class Grant(NamedTuple):
    """The holder may start `permits` more calls. With them, the fleet holds `taken`."""

    permits: int
    taken: int


class Record(NamedTuple):
    """Text that is kept until `expires`. `revision` is the store's, to detect a race by."""

    text: str
    expires: int
    revision: int = 0


# Having seen this record, at this time, a writer wins against whatever is stored.
_ANY_RECORD, _END_OF_TIME = Record("\0", 0), 2**62


class Snapshot(NamedTuple):
    """Records that had not expired at the time `now`, by name."""

    now: int
    records: Mapping[str, Record]


class Standing(NamedTuple):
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

    def closing(self) -> None:
        """For the store to call before it closes its connections."""
        if self.on_close is not None and (rest := self.on_close()) is not None:
            rest()

    @abstractmethod
    def meter(
        self, tariff: Tariff, orders: Sequence[Order], timeout: int
    ) -> Sequence[Receipt | None]:
        """Carry out `orders` in turn. `None` is one that lost a race and must be given again."""

    def book_at_once(self, tariff: Tariff, order: Order, timeout: int) -> Receipt | None:
        """Carry out a booking, if that takes one round trip that is sure to end in time."""
        return None

    @abstractmethod
    def count_keys(self, limiter: str, timeout: int) -> int:
        """How many keys of `limiter` have permits in use."""

    @abstractmethod
    def hold(self, claim: Claim, timeout: int) -> Grant | None:
        """Record `claim` and renew its lease. `None` if it lost a race and must be made again."""

    @abstractmethod
    def attend(self, groups: Sequence[tuple[str, str]], lease: int, timeout: int) -> list[Standing]:
        """For each group and member, count the member in for the time `lease`."""

    @abstractmethod
    def read(self, board: str, names: Sequence[str] | None, timeout: int) -> Snapshot:
        """The records of `board` that have these names, or all of them."""

    @abstractmethod
    def swap(
        self, board: str, seen: Snapshot, records: Mapping[str, Record], timeout: int
    ) -> set[str]:
        """Write the `records` that nobody else has written since `seen`, and give their names."""

    def put(self, board: str, name: str, record: Record, timeout: int) -> None:
        """Write a record that no other process writes, in one round trip."""
        self.swap(board, Snapshot(_END_OF_TIME, {name: _ANY_RECORD}), {name: record}, timeout)

    def change(
        self,
        board: str,
        name: str,
        decide: Callable[[Record | None, int], tuple[Record | None, T]],
        timeout: int,
    ) -> T:
        """Replace a record with the first of `decide(record, now)`, and give the second.

        `None` leaves the record as it is. No lock is held meanwhile, so a paused process stops
        nobody; instead `decide` runs again whenever another process has come first.
        """
        while True:
            seen = self.read(board, (name,), timeout)
            record, result = decide(seen.records.get(name), seen.now)
            if record is None or self.swap(board, seen, {name: record}, timeout):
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
