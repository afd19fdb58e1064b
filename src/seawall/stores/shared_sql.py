"""Shared state on SQLite and PostgreSQL: one table of records that expire.

A record is changed by a read, and a write that only succeeds if nobody else wrote meanwhile. Over
a network, such writers would keep losing to each other, so PostgreSQL runs the arithmetic of
limiters and bulkheads itself, in the functions in `plpgsql/`. Either way no lock outlasts a
statement, and a refusal writes nothing.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from zlib import crc32

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.shared_state import (
    FOREVER,
    LimiterOp,
    LimiterResult,
    LimitSpec,
    Membership,
    OpCode,
    PermitClaim,
    PermitGrant,
    RecordSnapshot,
    SharedRecord,
    SharedState,
)
from seawall.stores.base import TIMEOUT
from seawall.stores.limiter_state import BOOKING_VERBS, LimiterRecord, carry_out
from seawall.stores.schema import EngineStatement, Schema
from seawall.stores.semaphore import Holder, seat
from seawall.stores.sql import SqlStore


def _definitions(*files: str) -> EngineStatement:
    """Files in `plpgsql/` as one statement, so that they cost a migration one round trip."""
    folder = resources.files(__package__) / "plpgsql"
    text = "".join((folder / file).read_text(encoding="utf-8") for file in files)
    return EngineStatement(
        "postgresql", f"DO $definitions$ BEGIN{re.sub(r' *--.*', '', text)}END $definitions$"
    )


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
        ],
        [_definitions("limiter.sql", "reserve_now.sql", "semaphore.sql")],
    ],
)

_LIVE = """SELECT {now} / 1000, s.name, s.text, s.expires, s.revision FROM (SELECT 1) AS one
    LEFT JOIN {shared} AS s ON s.board = :board AND s.expires > {now} / 1000"""
_READ_ONE = _LIVE + " AND s.name = :name"
_READ_SOME = _LIVE + " AND s.name IN (SELECT name FROM {each names(name TEXT)} AS n)"
_COUNT = """SELECT count(*) FROM {shared}
    WHERE board = :board AND name <> '' AND expires > {now} / 1000"""
# Rows are locked in the order of their names, so that two writers cannot deadlock.
_SWAP = """INSERT INTO {shared} AS s (board, name, text, expires, revision)
    SELECT :board, r.name, r.text, r.expires, r.revision FROM
    {each records(name TEXT, text TEXT, expires BIGINT, revision BIGINT)} AS r
    WHERE true ORDER BY r.name
    ON CONFLICT (board, name) DO UPDATE
    SET text = excluded.text, expires = excluded.expires, revision = excluded.revision
    WHERE s.revision + 1 = excluded.revision OR s.expires <= :seen
    RETURNING name"""
_ATTEND = """INSERT INTO {shared} (board, name, text, expires, revision)
    SELECT g.board, g.name, '', {now} / 1000 + :lease, 0
    FROM {each groups(board TEXT, name TEXT)} AS g WHERE true
    ON CONFLICT (board, name) DO UPDATE SET expires = excluded.expires"""
_STANDINGS = """SELECT g.name, count(*), count(CASE WHEN s.name < g.name THEN 1 END),
    max(CASE WHEN s.name = g.name THEN s.expires END), min(s.expires)
    FROM {each groups(board TEXT, name TEXT)} AS g JOIN {shared} AS s ON s.board = g.board
    WHERE s.expires > {now} / 1000 OR s.name = g.name GROUP BY g.name"""
# A writer that read a row before it expired must still find it, to see that it lost a race.
_SWEEP = """DELETE FROM {shared} WHERE (board, name) IN (
    SELECT board, name FROM {shared} WHERE expires < {now} / 1000 - 10000000
    LIMIT 1000 {skip_locked})"""
_METER = """SELECT {meter}(:board, CAST(:lock AS INTEGER), CAST(:stripes AS INTEGER[]),
    :kind, :limit, :period, :max_keys, CAST(:room AS BIGINT), CAST(:orders AS jsonb))"""
# Bookings for one key. The general function runs only if the quick one declines.
_BOOK = """SELECT coalesce(
    {meter_book_now}(:board, CAST(:lock AS INTEGER), CAST(:stripe AS INTEGER),
        :kind, :limit, :period, :key, :amount, :may_add = 1),
    {meter}(:board, CAST(:lock AS INTEGER), ARRAY[CAST(:stripe AS INTEGER)],
        :kind, :limit, :period, :max_keys, CAST(:room AS BIGINT), CAST(:orders AS jsonb)))"""
_HOLD = """SELECT granted, taken FROM {hold}(
    :name, CAST(:lock AS INTEGER), :holder, :held, :wanted, :waits, :limit, :lease)"""
# The keys of a limiter share this many advisory locks, since the server has room for only so many.
_STRIPES = 16
# Keeps a statement under 8 kB, which is sent in one piece: a paused client then holds no lock.
_MAX_ORDERS_PER_STATEMENT = 100
# Half of what one sweep removes, so that sweeping outruns writing.
_NEW_ROWS_PER_SWEEP = 500
_SWEEP_EVERY = 10 * SECOND

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(slots=True)
class _KeyCount:
    """A count of a limiter's keys, and the keys that this process has `added` since."""

    keys: int
    taken_at: int
    added: int = 0

    @property
    def is_fresh(self) -> bool:
        """Counting takes time for each key, so the more there are, the longer a count serves."""
        return self.keys > 1000 and SYSTEM_CLOCK.now() < self.taken_at + self.keys * 10_000

    def is_used_up(self, max_keys: int, newcomers: int) -> bool:
        """Other processes add keys too, so a count serves for only a sixteenth of the room."""
        return 16 * (self.added + newcomers) > max_keys - self.keys


class SqlSharedState(SharedState):
    """See `SharedState`."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self.clock = store._clock
        self._censuses: dict[str, _KeyCount] = {}
        self._new_rows = self._sweep_at = 0

    def active_at(self) -> int:
        """SQLite's lock has no line, so a writer can lose it for long. Commits touch the log."""
        if (path := getattr(self._store, "path", None)) is not None:
            with suppress(OSError):
                age = SYSTEM_CLOCK.wall() - Path(f"{path}-wal").stat().st_mtime_ns
                if age >= 0:
                    return max(self.answered_at, SYSTEM_CLOCK.now() - age)
        return self.answered_at

    def apply_limiter_ops(
        self, spec: LimitSpec, orders: Sequence[LimiterOp], timeout: int
    ) -> Sequence[LimiterResult | None]:
        collection = f"meters:{spec.name}"
        seen = self.read(collection, list({order.key for order in orders}), timeout)
        meters = {
            key: LimiterRecord(*json.loads(record.text)) for key, record in seen.records.items()
        }
        now = self._time_after(seen, (each.written for each in meters.values()), timeout)
        newcomers = {each.key for each in orders if each.key and each.code in BOOKING_VERBS}
        newcomers.difference_update(meters)
        room = self._room(spec, len(newcomers), timeout) if newcomers else 0
        changed: dict[str, LimiterRecord] = {}
        receipts = []
        for order in orders:
            before = meters.get(order.key)
            after, receipt = carry_out(order, spec, before, now, not before and room <= 0)
            receipts.append(receipt)
            if after is not None:
                room -= before is None and order.key != ""
                meters[order.key] = changed[order.key] = after
        records = {
            key: SharedRecord(_encode(each), min(each.idle_at, now + FOREVER))
            for key, each in changed.items()
        }
        lost = (
            records.keys() - self.compare_and_swap(collection, seen, records, timeout)
            if records
            else ()
        )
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
            census = self._censuses[limiter] = _KeyCount(keys, SYSTEM_CLOCK.now())
        return census.keys

    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant | None:
        seen = self.read("bulkheads", (claim.name,), timeout)
        record = seen.records.get(claim.name)
        stored = {} if record is None else json.loads(record.text)
        before = {holder: Holder(*each) for holder, each in stored.items()}
        now = self._time_after(seen, (each.written for each in before.values()), timeout)
        seats, grant = seat(claim, before, now)
        if seats is None:
            return grant
        # Kept while empty too, or a writer that saw it full would take the empty row for absent.
        expires = max([now + claim.lease, *(each.expires for each in seats.values())])
        won = self.compare_and_swap(
            "bulkheads", seen, {claim.name: SharedRecord(_encode(seats), expires)}, timeout
        )
        return grant if won else None

    def heartbeat(
        self, groups: Sequence[tuple[str, str]], lease: int, timeout: int
    ) -> list[Membership]:
        rows = [(f"members:{group}", member) for group, member in groups]
        parameters = {"groups": rows, "lease": lease}
        _, counted = self._ready(timeout).batch(
            [(_ATTEND, parameters), (_STANDINGS, parameters)], timeout=timeout
        )
        self.answered_at = SYSTEM_CLOCK.now()
        self._sweep_if_due(timeout)
        standings = {member: Membership(*numbers) for member, *numbers in counted}
        return [standings[member] for _, member in groups]

    def read(self, collection: str, names: Sequence[str] | None, timeout: int) -> RecordSnapshot:
        if names is None:
            sql, chosen = _LIVE, {}
        elif len(names) == 1:
            sql, chosen = _READ_ONE, dict[str, object](name=names[0])
        else:
            sql, chosen = _READ_SOME, {"names": [(name,) for name in names]}
        rows = self._ready(timeout).read_advisory(
            sql, {"board": collection, **chosen}, timeout=timeout
        )
        return RecordSnapshot(
            rows[0][0], {row[1]: SharedRecord(*row[2:]) for row in rows if row[1] is not None}
        )

    def compare_and_swap(
        self,
        collection: str,
        seen: RecordSnapshot,
        records: Mapping[str, SharedRecord],
        timeout: int,
    ) -> set[str]:
        self._sweep_if_due(timeout)
        rows = []
        for name, record in records.items():
            old = seen.records.get(name)
            self._new_rows += old is None
            # A new row starts at random, so that it is never mistaken for the next of another.
            revision = int.from_bytes(os.urandom(7)) if old is None else old.revision + 1
            rows.append((name, record.text, record.expires, revision))
        parameters = {"board": collection, "records": rows, "seen": seen.now}
        written = self._store.execute(_SWAP, parameters, timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        return {name for (name,) in written}

    def _time_after(self, seen: RecordSnapshot, written: Iterable[int], timeout: int) -> int:
        """A time that was read after the records, so it precedes one only if the clock stepped."""
        if any(time > seen.now for time in written):
            return self.read("", ("",), timeout).now
        return seen.now

    def _room(self, spec: LimitSpec, newcomers: int, timeout: int) -> int:
        """How many keys may be added."""
        census = self._censuses.get(spec.name)
        if census is None or census.is_used_up(spec.max_keys, newcomers):
            self.count_keys(spec.name, timeout)
            census = self._censuses[spec.name]
        room = spec.max_keys - census.keys - census.added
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


class PostgresSharedState(SqlSharedState):
    """Decides for limiters and bulkheads in one round trip, which never has to be repeated."""

    def apply_limiter_ops(
        self, spec: LimitSpec, orders: Sequence[LimiterOp], timeout: int
    ) -> list[LimiterResult]:
        receipts: list[LimiterResult] = []
        for first in range(0, len(orders), _MAX_ORDERS_PER_STATEMENT):
            some = orders[first : first + _MAX_ORDERS_PER_STATEMENT]
            receipts += self._carry_out(spec, some, timeout)
        return receipts

    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant:
        parameters = {**claim._asdict(), "lock": self._lock_id(f"bulkheads:{claim.name}")}
        [row] = self._ready(timeout).execute(_HOLD, parameters, timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        return PermitGrant(*row)

    def _carry_out(
        self, spec: LimitSpec, orders: Sequence[LimiterOp], timeout: int
    ) -> list[LimiterResult]:
        store = self._ready(timeout)
        if self._new_rows >= _NEW_ROWS_PER_SWEEP:
            self._sweep_if_due(timeout)
        by_key: dict[str, list[int]] = {}
        for place, order in enumerate(orders):
            by_key.setdefault(order.key, []).append(place)
        amount = _permits_to_book(orders) if len(by_key) == 1 else 0
        parameters = self._parameters(spec, orders, by_key, amount)
        is_quick = 0 < amount <= spec.limit
        [(reply,)] = store.execute(_BOOK if is_quick else _METER, parameters, timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        numbers = [*map(int, reply.split(","))]
        if len(numbers) == 3:
            now, left, added = numbers
            self._note_keys(spec.name, -1, added)
            left += amount
            return [
                LimiterResult(each.permits, 0, now, left := left - each.permits) for each in orders
            ]
        counted, added, *numbers = numbers
        self._note_keys(spec.name, counted, added)
        places = (place for group in by_key.values() for place in group)
        receipts = {
            place: LimiterResult(*numbers[5 * n : 5 * n + 5]) for n, place in enumerate(places)
        }
        return [receipts[place] for place in range(len(orders))]

    def _parameters(
        self,
        spec: LimitSpec,
        orders: Sequence[LimiterOp],
        by_key: dict[str, list[int]],
        amount: int,
    ) -> dict[str, object]:
        """The parameters of `_METER` and `_BOOK`. `by_key` has the places of a key's orders."""
        collection, key = f"meters:{spec.name}", orders[0].key
        stripes = sorted({crc32(each.encode()) % _STRIPES for each in by_key})
        census, room = self._censuses.get(spec.name), None
        if census and (census.is_fresh or not census.is_used_up(spec.max_keys, len(by_key))):
            room = spec.max_keys - census.keys - census.added
        return {
            "board": collection,
            "lock": self._lock_id(collection),
            "stripe": stripes[0],
            "stripes": "{" + ",".join(map(str, stripes)) + "}",
            "kind": int(spec.kind),
            "limit": spec.limit,
            "period": spec.period,
            "max_keys": spec.max_keys,
            "room": room,
            "orders": _encode([(each, [orders[n][1:] for n in at]) for each, at in by_key.items()]),
            "key": key,
            "amount": amount,
            "may_add": int(not key or (room or 0) > 0),
        }

    def _note_keys(self, limiter: str, counted: int, added: int) -> None:
        """`counted` is -1 if the server did not count the limiter's keys."""
        if counted >= 0:
            self._censuses[limiter] = _KeyCount(counted, self.answered_at)
        if added and limiter in self._censuses:
            self._censuses[limiter].added += added
        self._new_rows += added

    def _lock_id(self, name: str) -> int:
        """The first half of an advisory lock's key. Names that collide only take turns."""
        return crc32(f"{self._store.namespace}:{name}".encode()) - 2**31


def _permits_to_book(orders: Sequence[LimiterOp]) -> int:
    """The sum of their permits if all are bookings, and not only questions about the wait, or 0."""
    if all(each.code is OpCode.BOOK and each.time >= 0 for each in orders):
        return sum([each.permits for each in orders])
    return 0


def shared_state_of(store: SqlStore) -> SqlSharedState:
    """The shared state that suits the store's engine."""
    return (PostgresSharedState if store.engine == "postgresql" else SqlSharedState)(store)
