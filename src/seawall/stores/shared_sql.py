"""Shared state on SQLite and PostgreSQL: one table of records that expire.

The arithmetic runs in this process, between a read and a write that only succeeds if nobody else
wrote meanwhile. So no lock outlasts a statement, and a refusal writes nothing.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.sharing import (
    FOREVER,
    Claim,
    Grant,
    Order,
    Receipt,
    Record,
    SharedState,
    Snapshot,
    Standing,
    Tariff,
)
from seawall.stores.base import TIMEOUT
from seawall.stores.metering import BOOKING_VERBS, Stored, carry_out
from seawall.stores.seating import Seat, seat
from seawall.stores.sql import Schema, SqlStore

# The version covers what the records hold as well as the table.
SCHEMA = Schema(
    "shared",
    [
        [
            """CREATE TABLE {shared} (
                board TEXT NOT NULL, name TEXT NOT NULL, text TEXT NOT NULL,
                expires BIGINT NOT NULL, revision BIGINT NOT NULL,
                PRIMARY KEY (board, name)) {without_rowid}""",
            "CREATE INDEX {shared_by_expiry} ON {shared} (expires)",
        ]
    ],
)

_LIVE = """SELECT {now} / 1000, s.name, s.text, s.expires, s.revision FROM (SELECT 1) AS one
    LEFT JOIN {shared} AS s ON s.board = :board AND s.expires > {now} / 1000"""
_READ_ONE = _LIVE + " AND s.name = :name"
_READ_SOME = _LIVE + " AND s.name IN (SELECT name FROM {each names(name TEXT)} AS n)"
_COUNT = """SELECT count(*) FROM {shared}
    WHERE board = :board AND name <> '' AND expires > {now} / 1000"""
# Rows are locked in the order of their names, so that two writers cannot deadlock.
_SWAP = """INSERT INTO {shared} AS s SELECT :board, r.* FROM
    {each records(name TEXT, text TEXT, expires BIGINT, revision BIGINT)} AS r
    WHERE true ORDER BY r.name
    ON CONFLICT (board, name) DO UPDATE
    SET text = excluded.text, expires = excluded.expires, revision = excluded.revision
    WHERE s.revision + 1 = excluded.revision OR s.expires <= :seen
    RETURNING name"""
_ATTEND = """INSERT INTO {shared} SELECT g.board, g.name, '', {now} / 1000 + :lease, 0
    FROM {each groups(board TEXT, name TEXT)} AS g WHERE true
    ON CONFLICT (board, name) DO UPDATE SET expires = excluded.expires"""
_STANDINGS = """SELECT g.name, count(*), count(CASE WHEN s.name < g.name THEN 1 END)
    FROM {each groups(board TEXT, name TEXT)} AS g JOIN {shared} AS s ON s.board = g.board
    WHERE s.expires > {now} / 1000 OR s.name = g.name GROUP BY g.name"""
# A writer that read a row before it expired must still find it, to see that it lost a race.
_SWEEP = """DELETE FROM {shared} WHERE (board, name) IN (
    SELECT board, name FROM {shared} WHERE expires < {now} / 1000 - 10000000
    LIMIT 1000 {skip_locked})"""
# Half of what one sweep removes, so that sweeping outruns writing.
_NEW_ROWS_PER_SWEEP = 500
_SWEEP_EVERY = 10 * SECOND

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(slots=True)
class _Census:
    """A count of a limiter's keys, and the keys that this process has `added` since."""

    keys: int
    taken_at: int
    added: int = 0

    @property
    def is_fresh(self) -> bool:
        """Counting takes time for each key, so the more there are, the longer a count serves."""
        return self.keys > 1000 and SYSTEM_CLOCK.now() < self.taken_at + self.keys * 10_000


class SqlSharedState(SharedState):
    """See `SharedState`."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self.clock = store._clock
        self._censuses: dict[str, _Census] = {}
        self._new_rows = self._sweep_at = 0

    def active_at(self) -> int:
        """SQLite's lock has no line, so a writer can lose it for long. Commits touch the log."""
        if (path := getattr(self._store, "path", None)) is not None:
            with suppress(OSError):
                age = SYSTEM_CLOCK.wall() - Path(f"{path}-wal").stat().st_mtime_ns
                if age >= 0:
                    return max(self.answered_at, SYSTEM_CLOCK.now() - age)
        return self.answered_at

    def meter(self, tariff: Tariff, orders: Sequence[Order], timeout: int) -> list[Receipt | None]:
        board = f"meters:{tariff.name}"
        seen = self.read(board, list({order.key for order in orders}), timeout)
        meters = {key: Stored(*json.loads(record.text)) for key, record in seen.records.items()}
        newcomers = {each.key for each in orders if each.key and each.verb in BOOKING_VERBS}
        newcomers.difference_update(meters)
        room = self._room(tariff, len(newcomers), timeout) if newcomers else 0
        changed: dict[str, Stored] = {}
        receipts = []
        for order in orders:
            before = meters.get(order.key)
            after, receipt = carry_out(order, tariff, before, seen.now, not before and room <= 0)
            receipts.append(receipt)
            if after is not None:
                room -= before is None and order.key != ""
                meters[order.key] = changed[order.key] = after
        records = {
            key: Record(_encode(each), min(each.idle_at, seen.now + FOREVER))
            for key, each in changed.items()
        }
        lost = records.keys() - self.swap(board, seen, records, timeout) if records else ()
        return [
            None if order.key in lost else receipt
            for order, receipt in zip(orders, receipts, strict=True)
        ]

    def count_keys(self, limiter: str, timeout: int) -> int:
        census = self._censuses.get(limiter)
        if census is None or not census.is_fresh:
            [(keys,)] = self._ready(timeout).read(
                _COUNT, {"board": f"meters:{limiter}"}, timeout=timeout
            )
            census = self._censuses[limiter] = _Census(keys, SYSTEM_CLOCK.now())
        return census.keys

    def hold(self, claim: Claim, timeout: int) -> Grant | None:
        seen = self.read("bulkheads", (claim.name,), timeout)
        record = seen.records.get(claim.name)
        stored = {} if record is None else json.loads(record.text)
        seats, grant = seat(claim, {key: Seat(*each) for key, each in stored.items()}, seen.now)
        if seats is None:
            return grant
        # Kept while empty too, or a writer that saw it full would take the empty row for absent.
        expires = max([seen.now + claim.lease, *(each.expires for each in seats.values())])
        won = self.swap("bulkheads", seen, {claim.name: Record(_encode(seats), expires)}, timeout)
        return grant if won else None

    def attend(self, groups: Sequence[tuple[str, str]], lease: int, timeout: int) -> list[Standing]:
        rows = [(f"members:{group}", member) for group, member in groups]
        parameters = {"groups": rows, "lease": lease}
        _, counted = self._ready(timeout).batch(
            [(_ATTEND, parameters), (_STANDINGS, parameters)], timeout=timeout
        )
        self.answered_at = SYSTEM_CLOCK.now()
        self._sweep_if_due(timeout)
        standings = {member: Standing(members, rank) for member, members, rank in counted}
        return [standings[member] for _, member in groups]

    def read(self, board: str, names: Sequence[str] | None, timeout: int) -> Snapshot:
        if names is None:
            sql, chosen = _LIVE, {}
        elif len(names) == 1:
            sql, chosen = _READ_ONE, dict[str, object](name=names[0])
        else:
            sql, chosen = _READ_SOME, {"names": [(name,) for name in names]}
        rows = self._ready(timeout).read(sql, {"board": board, **chosen}, timeout=timeout)
        return Snapshot(
            rows[0][0], {row[1]: Record(*row[2:]) for row in rows if row[1] is not None}
        )

    def swap(
        self, board: str, seen: Snapshot, records: Mapping[str, Record], timeout: int
    ) -> set[str]:
        self._sweep_if_due(timeout)
        rows = []
        for name, record in records.items():
            old = seen.records.get(name)
            self._new_rows += old is None
            # A new row starts at random, so that it is never mistaken for the next of another.
            revision = int.from_bytes(os.urandom(7)) if old is None else old.revision + 1
            rows.append((name, record.text, record.expires, revision))
        parameters = {"board": board, "records": rows, "seen": seen.now}
        written = self._store.execute(_SWAP, parameters, timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        return {name for (name,) in written}

    def _room(self, tariff: Tariff, newcomers: int, timeout: int) -> int:
        """How many keys may be added. Others add too, so a sixteenth of the room ends a count."""
        census = self._censuses.get(tariff.name)
        if census is None or 16 * (census.added + newcomers) > tariff.max_keys - census.keys:
            self.count_keys(tariff.name, timeout)
            census = self._censuses[tariff.name]
        room = tariff.max_keys - census.keys - census.added
        census.added += max(min(newcomers, room), 0)
        return room

    def _sweep_if_due(self, timeout: int) -> None:
        now = SYSTEM_CLOCK.now()
        if self._new_rows >= _NEW_ROWS_PER_SWEEP or now >= self._sweep_at:
            self._new_rows, self._sweep_at = 0, now + _SWEEP_EVERY
            self._store.execute(_SWEEP, timeout=timeout)

    def _ready(self, timeout: int) -> SqlStore:
        if not self.answered_at:
            # A sign of life, ahead of a migration that may have to wait its turn.
            self._store.read("SELECT 1", timeout=timeout)
            self.answered_at = SYSTEM_CLOCK.now()
        self._store.ensure(SCHEMA, timeout=max(timeout, TIMEOUT))
        return self._store
