"""The table and the SQL behind leader election.

`election/` holds leases through this module. Other features put `CURRENT` in a statement, so that
only the leader's write takes effect.

Invariants:
- A row is never deleted, so its fence only rises.
- The store's clock decides when a lease has expired.
- A statement may still run after its client has timed out. So no statement may shorten a lease that
  it does not end, or revive one that has ended.

See `docs/reference/glossary.md` for *lease*, *fence* and *term*, and `dialect.py` for the SQL's
`{macros}`.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.stores.schema import EngineStatement, Schema
from seawall.stores.sql import SqlStore, Statement

_CREATE_TABLE = [
    """CREATE TABLE {leases} (
                name TEXT PRIMARY KEY,
                holder TEXT NOT NULL,
                bid TEXT NOT NULL,
                fence BIGINT NOT NULL,
                elected_at BIGINT NOT NULL,
                expires_at BIGINT NOT NULL) {without_rowid}"""
]
_CHECKS_AT_COMMIT = [
    # Makes the fence part of a key, so that FOR KEY SHARE stops a takeover and not a renewal.
    "CREATE UNIQUE INDEX {leases_fences} ON {leases} (name, fence, bid)",
    # Always empty: a row is added and removed at once, only to queue the trigger.
    "CREATE TABLE {term_checks} (id {serial}, name TEXT NOT NULL, fence BIGINT NOT NULL)",
    """CREATE OR REPLACE FUNCTION {check_term}() RETURNS trigger LANGUAGE plpgsql AS $body$
    DECLARE held BIGINT;
    BEGIN
        EXECUTE format($query$SELECT fence FROM %I.{leases} WHERE name = $1 FOR KEY SHARE$query$,
            TG_TABLE_SCHEMA) INTO held USING NEW.name;
        IF held IS DISTINCT FROM NEW.fence THEN
            RAISE check_violation USING MESSAGE = format(
                'seawall: term %s of the election %L has a successor, so its work cannot commit',
                NEW.fence, NEW.name);
        END IF;
        RETURN NULL;
    END $body$""",
    """CREATE CONSTRAINT TRIGGER check_term AFTER INSERT ON {term_checks}
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {check_term}()""",
]
SCHEMA = Schema(
    "leases", [_CREATE_TABLE, [EngineStatement("postgresql", sql) for sql in _CHECKS_AT_COMMIT]]
)

#: A condition for another feature's statement, true while `:term_name` is held under
#: `:term_fence`. Its lock keeps a successor out until that statement's transaction has ended.
CURRENT = """EXISTS (SELECT 1 FROM {leases}
    WHERE name = :term_name AND fence = :term_fence AND expires_at > {now} {for_share})"""
# An old snapshot does not show renewals, so the expiry is compared with the transaction's start.
_CURRENT_UNLOCKED = """EXISTS (SELECT 1 FROM {leases}
    WHERE name = :term_name AND fence = :term_fence
    AND expires_at > CAST(date_part('epoch', transaction_timestamp()) * 1000000000 AS BIGINT))"""
_QUEUE_CHECK = (
    f"""INSERT INTO {{term_checks}} (name, fence) SELECT :term_name, :term_fence
    WHERE {_CURRENT_UNLOCKED}""",
    "DELETE FROM {term_checks} WHERE name = :term_name",
)

# Short, because a lease that cannot be released expires anyway.
RELEASE_TIMEOUT = 2 * SECOND

_HELD_BY_OTHER = """SELECT expires_at - {now} FROM {leases}
    WHERE name = :name AND bid <> :bid AND expires_at > {now}"""
_ACQUIRE = """INSERT INTO {leases} AS l (name, holder, bid, fence, elected_at, expires_at)
    VALUES (:name, :holder, :bid, 1, {now}, {now} + :lease)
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
    """The leader of the election `name`. `elected_at` is in seconds since the epoch.

    Unless it is renewed, the lease expires in `expires_in` seconds.
    """

    name: str
    holder: str
    fence: int
    elected_at: float
    expires_in: float


class LeaseHandle(NamedTuple):
    """One candidate's operations on one lease, for one term.

    The candidate chooses `id`, which is stored in the column `bid`. If the reply to `acquire` is
    lost, the same handle can therefore acquire the lease again at once. `lease` is in nanoseconds.
    """

    store: SqlStore
    name: str
    holder: str
    id: str
    lease: int

    @classmethod
    def open(cls, store: SqlStore, name: str, holder: str, lease: int) -> Self:
        """Return a handle with its own connections, which the caller must close."""
        return cls(store.dedicated(), name, holder, os.urandom(12).hex(), lease)

    def held_by_other_for(self, timeout: int) -> int:
        """Return the nanoseconds left of another's lease, or 0. It only reads, so it is cheap."""
        self.store.ensure(SCHEMA, timeout=timeout)
        rows = self.store.read(_HELD_BY_OTHER, self._parameters(), timeout=timeout)
        return rows[0][0] if rows else 0

    def acquire(self, timeout: int) -> int | None:
        """Acquire the lease if it is free. Returns its new fence, or else `None`."""
        self.store.ensure(SCHEMA, timeout=timeout)
        rows = self.store.execute(_ACQUIRE, self._parameters(), timeout=timeout)
        return rows[0][0] if rows else None

    def renew(self, fence: int, timeout: int) -> bool:
        """Extend the lease. Returns false if it has expired or has another holder."""
        parameters = {**self._parameters(), "fence": fence}
        return bool(self.store.execute(_RENEW, parameters, timeout=timeout))

    def release(self, timeout: int) -> None:
        """Release the lease, if this handle still holds it."""
        self.store.execute(_RELEASE, self._parameters(), timeout=timeout)

    def release_and_close(self) -> None:
        """Try to release the lease within `RELEASE_TIMEOUT`, and then `close`."""
        with suppress(StoreUnavailable):
            self.release(RELEASE_TIMEOUT)
        self.close()

    def close(self) -> None:
        """Close the connections, and let the lease expire."""
        self.store.close()

    def _parameters(self) -> dict[str, object]:
        return {"name": self.name, "holder": self.holder, "bid": self.id, "lease": self.lease}


def checked_at_commit(statements: Sequence[Statement]) -> Sequence[Statement]:
    """Rewrite statements that use `CURRENT`, for a PostgreSQL transaction of the caller's.

    Such a transaction can stay open for any time, and must hold up neither the leader's renewals
    nor a successor. So it takes no lock until it commits, and fails then if there is a successor.
    The statements that arrange this come last.
    """
    term = next((parameters for sql, parameters in statements if CURRENT in sql), None)
    if term is None:
        return statements
    unlocked = [(sql.replace(CURRENT, _CURRENT_UNLOCKED), values) for sql, values in statements]
    return [*unlocked, *((sql, term) for sql in _QUEUE_CHECK)]


def held(store: SqlStore, name: str | None = None) -> list[Leader]:
    """Return the leases that are held now, or only the one called `name`."""
    if not store.has(SCHEMA):
        return []
    sql = _HELD + (" ORDER BY name" if name is None else " AND name = :name")
    return [
        Leader(election, holder, fence, elected_at / SECOND, left / SECOND)
        for election, holder, fence, elected_at, left in store.read(sql, {"name": name})
    ]
