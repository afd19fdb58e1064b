"""Named leases with fences, on which leader election stands.

A row is never deleted, so its fence only rises. The store's clock decides when a lease has lapsed.
A statement that its client gave up on may still run later, so none may shorten a lease that it
does not end, or revive one that has ended.
"""

from dataclasses import dataclass
from typing import NamedTuple

from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import Schema, SqlStore

SCHEMA = Schema(
    "leases",
    [
        [
            """CREATE TABLE {leases} (
                name TEXT PRIMARY KEY,
                holder TEXT NOT NULL,
                bid TEXT NOT NULL,
                fence BIGINT NOT NULL,
                elected_at BIGINT NOT NULL,
                expires_at BIGINT NOT NULL) {without_rowid}"""
        ]
    ],
)

#: A condition for another feature's statement, true while `:term_name` is held under
#: `:term_fence`. Its lock keeps a successor out until that statement's transaction has ended.
CURRENT = """EXISTS (SELECT 1 FROM {leases}
    WHERE name = :term_name AND fence = :term_fence AND expires_at > {now} {for_share})"""

_TAKEN = """SELECT expires_at - {now} FROM {leases}
    WHERE name = :name AND bid <> :bid AND expires_at > {now}"""
_ACQUIRE = """INSERT INTO {leases} AS l VALUES (:name, :holder, :bid, 1, {now}, {now} + :lease)
    ON CONFLICT (name) DO UPDATE SET
        holder = excluded.holder, bid = excluded.bid, fence = l.fence + 1,
        elected_at = excluded.elected_at,
        expires_at = {greatest}(l.expires_at, excluded.expires_at)
    WHERE l.expires_at <= {now} OR l.bid = excluded.bid
    RETURNING fence"""
_RENEW = """UPDATE {leases} SET expires_at = {greatest}(expires_at, {now} + :lease)
    WHERE name = :name AND fence = :fence AND bid = :bid AND expires_at > {now} RETURNING fence"""
_RELEASE = "UPDATE {leases} SET expires_at = 0 WHERE name = :name AND bid = :bid"
_HELD = """SELECT name, holder, fence, elected_at, expires_at - {now} FROM {leases}
    WHERE expires_at > {now}"""


@dataclass(frozen=True, slots=True)
class Leader:
    """Who leads the election `name`, since `elected_at` seconds after the epoch.

    Unless it is renewed, the lease lapses in `expires_in` seconds.
    """

    name: str
    holder: str
    fence: int
    elected_at: float
    expires_in: float


class Bid(NamedTuple):
    """One candidate's claim to one term.

    `id` is made by the candidate, which lets it take a lease again at once if the reply to an
    `acquire` was lost. `lease` is in nanoseconds.
    """

    store: SqlStore
    name: str
    holder: str
    id: str
    lease: int

    def taken_for(self, timeout: int) -> int:
        """The nanoseconds left of somebody else's lease. Only reads, so standbys cost little."""
        self.store.ensure(SCHEMA, timeout=timeout)
        rows = self.store.read(_TAKEN, self._parameters(), timeout=timeout)
        return rows[0][0] if rows else 0

    def acquire(self, timeout: int) -> int | None:
        """Take the lease if it is free, and give its new fence."""
        self.store.ensure(SCHEMA, timeout=timeout)
        rows = self.store.execute(_ACQUIRE, self._parameters(), timeout=timeout)
        return rows[0][0] if rows else None

    def renew(self, fence: int, timeout: int) -> bool:
        """Extend the lease, unless it has lapsed or passed on."""
        parameters = {**self._parameters(), "fence": fence}
        return bool(self.store.execute(_RENEW, parameters, timeout=timeout))

    def release(self, timeout: int) -> None:
        """Free the lease, if this bid still has it."""
        self.store.execute(_RELEASE, self._parameters(), timeout=timeout)

    def _parameters(self) -> dict[str, object]:
        return {"name": self.name, "holder": self.holder, "bid": self.id, "lease": self.lease}


def held(store: SqlStore, name: str | None = None, timeout: int = TIMEOUT) -> list[Leader]:
    """The leases that are held now, or the one of that name."""
    if not store.has(SCHEMA, timeout=timeout):
        return []
    sql = _HELD + (" ORDER BY name" if name is None else " AND name = :name")
    return [
        Leader(election, holder, fence, elected_at / SECOND, left / SECOND)
        for election, holder, fence, elected_at, left in store.read(
            sql, {"name": name}, timeout=timeout
        )
    ]
