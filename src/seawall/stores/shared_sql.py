"""Keeps the state of shared policies in a SQL store, as one table of records that expire.

A breaker, a rate limiter or a bulkhead with `store=` calls this through `store.shared`.
`SharedState`, in `core/shared_state.py`, documents the methods.

- A *record* is a named text with an expiry time. A *collection* is a group of records.
- A *sweep* deletes expired rows.

A record is changed by compare-and-swap: a read, and then a write that succeeds only if nobody else
wrote meanwhile. No lock outlasts a statement, and a rejection writes nothing. The column `board`
holds the name of the record's collection. A limiter's collection is `meters:{name}`.

See `dialect.py` for the SQL's `{macros}`.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.shared_state import (
    FOREVER,
    LimiterOp,
    LimiterResult,
    LimitSpec,
    Membership,
    PermitClaim,
    PermitGrant,
    RecordSnapshot,
    RecordWrite,
    SharedRecord,
    SharedState,
)
from seawall.stores import audit_sql
from seawall.stores.base import TIMEOUT
from seawall.stores.dialect import Execute, Statement
from seawall.stores.limiter_state import RESERVING_OPS, LimiterRecord, apply_op
from seawall.stores.schema import EngineStatement, Schema
from seawall.stores.semaphore import Holder, apply_claim
from seawall.stores.sql import SqlStore


def _definitions(*files: str) -> EngineStatement:
    """Join files of `plpgsql/` into one statement, so that a migration needs one round trip."""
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
_COMPARE_AND_SWAP = """INSERT INTO {shared} AS s (board, name, text, expires, revision)
    SELECT :board, r.name, r.text, r.expires, r.revision FROM
    {each records(name TEXT, text TEXT, expires BIGINT, revision BIGINT)} AS r
    WHERE true ORDER BY r.name
    ON CONFLICT (board, name) DO UPDATE
    SET text = excluded.text, expires = excluded.expires, revision = excluded.revision
    WHERE s.revision + 1 = excluded.revision OR s.expires <= :seen
    RETURNING name"""
_HEARTBEAT = """INSERT INTO {shared} (board, name, text, expires, revision)
    SELECT g.board, g.name, '', {now} / 1000 + :lease, 0
    FROM {each groups(board TEXT, name TEXT)} AS g WHERE true
    ON CONFLICT (board, name) DO UPDATE SET expires = excluded.expires"""
_MEMBERSHIPS = """SELECT g.name, count(*), count(CASE WHEN s.name < g.name THEN 1 END),
    max(CASE WHEN s.name = g.name THEN s.expires END), min(s.expires)
    FROM {each groups(board TEXT, name TEXT)} AS g JOIN {shared} AS s ON s.board = g.board
    WHERE s.expires > {now} / 1000 OR s.name = g.name GROUP BY g.name"""
# A writer that read a row before it expired must still find it, to see that it lost a race.
_SWEEP = """DELETE FROM {shared} WHERE (board, name) IN (
    SELECT board, name FROM {shared} WHERE expires < {now} / 1000 - 10000000
    LIMIT 1000 {skip_locked})"""
# Half of what one sweep removes, so that sweeping outruns writing.
NEW_ROWS_PER_SWEEP = 500
_SWEEP_EVERY = 10 * SECOND

encode_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(slots=True)
class KeyCount:
    """A cached count of a limiter's keys, and how many this process has `added` since."""

    keys: int
    counted_at: int
    added: int = 0

    @property
    def is_fresh(self) -> bool:
        """Whether the count is recent. A larger count is slower to make, so it is kept longer."""
        return self.keys > 1000 and SYSTEM_CLOCK.now() < self.counted_at + self.keys * 10_000

    def is_used_up(self, max_keys: int, new_keys: int) -> bool:
        """Whether to count again.

        Other processes add keys too, so this one recounts when it has used 1/16 of the free keys.
        """
        return 16 * (self.added + new_keys) > max_keys - self.keys


class SqlSharedState(SharedState):
    """`SharedState` in SQL that both engines run. SQLite uses it as it is."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store
        store.register_schemas(SCHEMA)
        self.clock = store._clock
        self._key_counts: dict[str, KeyCount] = {}
        self._new_rows = self._sweep_at = 0

    def active_at(self) -> int:
        """Also counts other processes' commits to SQLite, which show in the log file's time.

        SQLite's write lock has no queue, so a writer can wait long for a store that is working.
        """
        if (path := getattr(self._store, "path", None)) is not None:
            with suppress(OSError):
                age = SYSTEM_CLOCK.wall() - Path(f"{path}-wal").stat().st_mtime_ns
                if age >= 0:
                    return max(self.answered_at, SYSTEM_CLOCK.now() - age)
        return self.answered_at

    def apply_limiter_ops(
        self, spec: LimitSpec, ops: Sequence[LimiterOp], timeout: int
    ) -> Sequence[LimiterResult | None]:
        """Read the keys' records, apply `ops` in Python, and write back those that changed."""
        collection = f"meters:{spec.name}"
        seen = self.read(collection, list({op.key for op in ops}), timeout)
        states = {
            key: LimiterRecord(*json.loads(record.text)) for key, record in seen.records.items()
        }
        now = self._time_after(seen, (each.written for each in states.values()), timeout)
        new_keys = {each.key for each in ops if each.key and each.code in RESERVING_OPS}
        new_keys.difference_update(states)
        free_keys = self._free_keys(spec, len(new_keys), timeout) if new_keys else 0
        changed: dict[str, LimiterRecord] = {}
        results = []
        for op in ops:
            before = states.get(op.key)
            after, result = apply_op(op, spec, before, now, not before and free_keys <= 0)
            results.append(result)
            if after is not None:
                free_keys -= before is None and op.key != ""
                states[op.key] = changed[op.key] = after
        records = {
            key: SharedRecord(encode_json(each), min(each.idle_at, now + FOREVER))
            for key, each in changed.items()
        }
        lost = (
            records.keys() - self.compare_and_swap(collection, seen, records, timeout)
            if records
            else ()
        )
        return [None if op.key in lost else result for op, result in zip(ops, results, strict=True)]

    def count_keys(self, limiter: str, timeout: int) -> int:
        key_count = self._key_counts.get(limiter)
        if key_count is None or not key_count.is_fresh:
            [(keys,)] = self._ready(timeout).read(
                _COUNT, {"board": f"meters:{limiter}"}, timeout=timeout
            )
            key_count = self._key_counts[limiter] = KeyCount(keys, SYSTEM_CLOCK.now())
        return key_count.keys

    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant | None:
        """Read the bulkhead's holders, apply `claim` in Python, and write them back."""
        seen = self.read("bulkheads", (claim.name,), timeout)
        record = seen.records.get(claim.name)
        stored = {} if record is None else json.loads(record.text)
        before = {holder: Holder(*each) for holder, each in stored.items()}
        now = self._time_after(seen, (each.written for each in before.values()), timeout)
        holders, grant = apply_claim(claim, before, now)
        if holders is None:
            return grant
        # A record with no holders is kept too. If it expired, a writer that had read it earlier
        # could overwrite it without noticing the change.
        expires = max([now + claim.lease, *(each.expires for each in holders.values())])
        won = self.compare_and_swap(
            "bulkheads", seen, {claim.name: SharedRecord(encode_json(holders), expires)}, timeout
        )
        return grant if won else None

    def heartbeat(
        self, groups: Sequence[tuple[str, str]], lease: int, timeout: int
    ) -> list[Membership]:
        rows = [(f"members:{group}", member) for group, member in groups]
        parameters = {"groups": rows, "lease": lease}
        _, counted = self._ready(timeout).batch(
            [(_HEARTBEAT, parameters), (_MEMBERSHIPS, parameters)], timeout=timeout
        )
        self.answered_at = SYSTEM_CLOCK.now()
        self._sweep_if_due(timeout)
        memberships = {member: Membership(*numbers) for member, *numbers in counted}
        return [memberships[member] for _, member in groups]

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
        store = self._ready(timeout)
        self._sweep_if_due(timeout)
        written = store.execute(*self._swap(collection, seen, records), timeout=timeout)
        self.answered_at = SYSTEM_CLOCK.now()
        return {name for (name,) in written}

    def add_audit(self, entry: NewEntry, write: RecordWrite | None, timeout: int) -> bool:
        swap = write and self._swap(write.collection, write.seen, {write.name: write.record})

        def add(execute: Execute) -> bool:
            if swap and not execute(*swap):
                return False
            for statement in audit_sql.record(entry).statements:
                execute(*statement)
            return True

        self._store.ensure(audit_sql.SCHEMA, timeout=timeout)
        return self._store.transaction(add, timeout=timeout)

    def read_audit(self, query: AuditQuery, timeout: int) -> list[AuditEntry]:
        return audit_sql.read(self._store, query, timeout)

    def _swap(
        self, collection: str, seen: RecordSnapshot, records: Mapping[str, SharedRecord]
    ) -> Statement:
        """Return the statement that writes `records`, if they have not changed since `seen`."""
        rows = []
        for name, record in records.items():
            old = seen.records.get(name)
            self._new_rows += old is None
            # A new row gets a random revision, so that its write cannot pass for an update of a row
            # that another process has just added.
            revision = int.from_bytes(os.urandom(7)) if old is None else old.revision + 1
            rows.append((name, record.text, record.expires, revision))
        return _COMPARE_AND_SWAP, {"board": collection, "records": rows, "seen": seen.now}

    def _time_after(self, seen: RecordSnapshot, written: Iterable[int], timeout: int) -> int:
        """Return a time that was read after the records were written.

        It is earlier than one of them only if the store's clock was set back.
        """
        if any(time > seen.now for time in written):
            return self.read("", ("",), timeout).now
        return seen.now

    def _free_keys(self, spec: LimitSpec, new_keys: int, timeout: int) -> int:
        """Return how many keys may be added, and count `new_keys` against that number."""
        key_count = self._key_counts.get(spec.name)
        if key_count is None or key_count.is_used_up(spec.max_keys, new_keys):
            self.count_keys(spec.name, timeout)
            key_count = self._key_counts[spec.name]
        free_keys = spec.max_keys - key_count.keys - key_count.added
        key_count.added += max(min(new_keys, free_keys), 0)
        return free_keys

    def _sweep_if_due(self, timeout: int) -> None:
        now = SYSTEM_CLOCK.now()
        if self._new_rows >= NEW_ROWS_PER_SWEEP or now >= self._sweep_at:
            self._new_rows, self._sweep_at = 0, now + _SWEEP_EVERY
            self._store.execute(_SWEEP, timeout=timeout)

    def _ready(self, timeout: int) -> SqlStore:
        if not self.answered_at:
            # Record that the store answers, before a migration that may have to wait for a lock.
            self._store.read("SELECT 1", timeout=timeout)
            self.answered_at = SYSTEM_CLOCK.now()
        self._store.ensure(SCHEMA, timeout=max(timeout, TIMEOUT))
        return self._store
