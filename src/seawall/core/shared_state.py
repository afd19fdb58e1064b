"""`SharedState`: the interface between shared policies and the database that they share.

A policy with `store=` keeps its state in a *store* (SQLite, PostgreSQL or Redis), so that one limit
holds for the *fleet*: all the processes that use that store. `stores/` implements this interface,
and `policies/shared/` calls it. There are five groups of operations:
- Rate limits: `apply_limiter_ops` runs the algorithms of `rate_algorithms.py` in the store.
- Bulkheads: `lease_permits` grants permits, which expire unless the process renews them.
- Membership: `heartbeat` counts the live processes, so that each knows its share of a limit.
- Records: named texts in a *collection*, such as the states of circuit breakers.
- The audit trail, which has an entry for each action of an operator.

Every operation is synchronous and atomic, and raises `StoreUnavailable` instead of a driver's
error.

A `timeout` is in nanoseconds of this process's time. Every other time is the store's, in
microseconds, because neither the stores' clocks nor the numbers in Redis's scripts are more
precise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar
from weakref import WeakMethod

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MAX_DURATION
from seawall.core.errors import ConfigError

T = TypeVar("T")

MICROSECOND = 1000
# No record is kept longer than this.
FOREVER = MAX_DURATION // MICROSECOND


class AlgorithmCode(IntEnum):
    """A rate algorithm, as the number that is stored."""

    FIXED_WINDOW = 1
    TOKEN_BUCKET = 2
    SLIDING_LOG = 3


class OpCode(IntEnum):
    """What a `LimiterOp` does with its `permits` and its `time`. See `rate_algorithms.py`."""

    RESERVE = 1  # Reserve the permits, if the wait for them is at most `time`.
    REFUND = 2  # Give back unused permits that were reserved for `time`.
    CHARGE = 3  # Count permits that were already used, even if that exceeds the limit.
    DRAIN = 4  # Discard the free permits, except for `permits` of them.
    PAUSE = 5  # Grant no permit for the duration `time`.
    READ = 6  # Only report the free permits, and the wait for one.
    TAKE = 7  # Take as many of the permits as are free now.
    ADVANCE = 8  # Move a reservation for `time` earlier, if refunds have made room.


class LimitSpec(NamedTuple):
    """The settings of the limiter `name`, as the requesting process has them."""

    name: str
    kind: AlgorithmCode
    limit: int
    period: int
    max_keys: int


class LimiterOp(NamedTuple):
    """One operation on the permits of `key`. The empty key is the limiter without a key.

    `mark` is for `ADVANCE`, and comes from the result of the reservation.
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
    """The result of a `LimiterOp`, at the store's time `now`.

    `permits` were reserved or drained, and `available` are left. Reserved permits may be used after
    `wait`. For `TAKE`, `wait` is how long they stay valid. For an `ADVANCE` that moved none, it is
    when to try again. `mark` is a number that the algorithm needs to move this reservation earlier.
    The caller only passes it back in an `ADVANCE`.
    """

    permits: int
    wait: int
    now: int
    available: int
    mark: int = 0


class PermitClaim(NamedTuple):
    """One process's request for permits of the shared bulkhead `name`.

    The process is `holder`. It is using `held` permits, and asks for `wanted` more. `limit` is the
    bulkhead's size, and the permits expire after `lease`. The numbers are totals, so the next claim
    corrects one that was lost or repeated. If `waits` is true, the process keeps its position in
    the fleet's queue for the permits that it does not get.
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
    """Text that is kept until `expires`. The store sets `revision`, to detect races."""

    text: str
    expires: int
    revision: int = 0


# `put` passes these to `compare_and_swap` as what it has seen. That write never loses a race.
_ANY_RECORD, _END_OF_TIME = SharedRecord("\0", 0), 2**62


class RecordSnapshot(NamedTuple):
    """Records that had not expired at the time `now`, by name."""

    now: int
    records: Mapping[str, SharedRecord]


class RecordWrite(NamedTuple):
    """The write of one record, which succeeds only if nobody has written it since `seen`."""

    collection: str
    seen: RecordSnapshot
    name: str
    record: SharedRecord


class Membership(NamedTuple):
    """The answer to a heartbeat: the group has this many live `members`.

    `rank` of them sort before the member that asked, whose lease runs until `expires`. The lease
    that was renewed longest ago runs until `oldest`.
    """

    members: int
    rank: int
    expires: int
    oldest: int

    def share_of(self, total: int) -> int:
        """Return this member's part of `total`. The parts add up to it, so some may be 0."""
        share, remainder = divmod(total, self.members)
        return share + (self.rank < remainder)


class SharedState(ABC):
    """A store's rate limits, leased permits, group members and collections of records."""

    #: When, by `SYSTEM_CLOCK`, the store last answered this process, or 0. After its first answer,
    #: a SQL store counts only writes. Callers use it to tell a busy store from one that is down.
    answered_at = 0
    #: A clock of this process that runs at the pace of the store's.
    clock: Clock = SYSTEM_CLOCK
    #: Ends the background work on this store. It is weak, so that the work can be collected.
    on_close: "WeakMethod[Callable[[], None]] | None" = None

    @property
    def is_deferred(self) -> bool:
        """Whether background work must not connect yet, because the URL may still be unknown.

        Such a store, for example Django's, is opened by the first guarded call.
        """
        return False

    def active_at(self) -> int:
        """Return `answered_at`, or a later time when the store is known to have served others."""
        return self.answered_at

    def before_close(self) -> None:
        """Stop the background work. The store calls this before it closes its connections."""
        if self.on_close is not None and (suspend := self.on_close()) is not None:
            suspend()

    @abstractmethod
    def apply_limiter_ops(
        self, spec: LimitSpec, ops: Sequence[LimiterOp], timeout: int
    ) -> Sequence[LimiterResult | None]:
        """Apply the operations in order.

        A result is `None` if its operation lost a race. That operation must be sent again.
        """

    def reserve_at_once(self, spec: LimitSpec, op: LimiterOp, timeout: int) -> LimiterResult | None:
        """An optional fast path: reserve permits in one round trip, on the caller's thread.

        `None` means that the caller must use `apply_limiter_ops`, as when no connection is idle.
        """
        return None

    @abstractmethod
    def count_keys(self, limiter: str, timeout: int) -> int:
        """Return how many keys of `limiter` have permits in use."""

    @abstractmethod
    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant | None:
        """Record `claim` and renew its lease. `None` if it lost a race and must be made again."""

    @abstractmethod
    def heartbeat(
        self, groups: Sequence[tuple[str, str]], lease: int, timeout: int
    ) -> list[Membership]:
        """For each group and member, renew the membership for `lease`, and count the group."""

    @abstractmethod
    def read(self, collection: str, names: Sequence[str] | None, timeout: int) -> RecordSnapshot:
        """Return the records of `collection` that have these names, or all of them."""

    @abstractmethod
    def compare_and_swap(
        self,
        collection: str,
        seen: RecordSnapshot,
        records: Mapping[str, SharedRecord],
        timeout: int,
    ) -> set[str]:
        """Write the `records` that nobody else has written since `seen`, and return their names."""

    @abstractmethod
    def add_audit(self, entry: NewEntry, write: RecordWrite | None, timeout: int) -> bool:
        """Add `entry` to the audit trail and do `write`. If `write` lost a race, do neither."""

    @abstractmethod
    def read_audit(self, query: AuditQuery, timeout: int) -> list[AuditEntry]:
        """Return the entries of the audit trail that match, newest first."""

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
        """Read a record, change it and write it back. `decide(record, now)` returns two values.

        The first is the new record, or `None` to keep the old one. The second is returned. No lock
        is held, so a paused process blocks nobody. Instead, `decide` runs again after a lost race.
        """
        while True:
            seen = self.read(collection, (name,), timeout)
            record, result = decide(seen.records.get(name), seen.now)
            if record is None or self.compare_and_swap(collection, seen, {name: record}, timeout):
                return result


def shared_state(store: object, owner: str) -> SharedState:
    """Return the shared state of `store`. `owner` is for the error, as in "bulkhead 'db'"."""
    state = getattr(store, "shared", None)
    if not isinstance(state, SharedState):
        # The value is not shown: it is most likely the URL.
        raise ConfigError(
            f"{owner}: store is a {type(store).__name__}, but must come from seawall.connect(url)"
        )
    return state
