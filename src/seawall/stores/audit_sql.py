"""The table and the SQL of the audit trail, for SQLite and PostgreSQL.

An action adds the statements of `record` to its own transaction. Those statements also delete a few
old entries, so the table stays bounded with no background work.

- `level` is 0 for an operator's action, 1 for an application's own call, and 2 for a *part*: one
  object's row of a bulk action.
- `sequence` counts the entries of a group, so that the oldest can be deleted. Two concurrent
  writers may use the same `sequence`, which is harmless.
- `token` is a random id that marks the rows of one write.

See `core/audit/actors.py` for *bulk*, `core/audit/entries.py` for *group*, and `dialect.py` for the
SQL's `{macros}`.
"""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.audit.entries import NOTABLE, PART, RETENTION_SECONDS
from seawall.core.durations import SECOND
from seawall.stores.dialect import NO_PARAMETERS, Parameters, Statement
from seawall.stores.schema import Schema
from seawall.stores.sql import SqlStore

#: The entries that each group keeps.
MAX_PER_GROUP = 20_000
# This is more entries than one write adds, so the table shrinks faster than it grows.
_MAX_DELETED = 2000

SCHEMA = Schema(
    "audit",
    [
        [
            """CREATE TABLE {audit} (
                number {serial},
                at BIGINT NOT NULL,
                token TEXT NOT NULL,
                level BIGINT NOT NULL,
                grouped TEXT NOT NULL,
                sequence BIGINT NOT NULL,
                action TEXT NOT NULL,
                kind TEXT NOT NULL,
                name TEXT NOT NULL,
                id TEXT NOT NULL,
                actor TEXT NOT NULL,
                reason TEXT NOT NULL,
                source TEXT NOT NULL,
                details TEXT NOT NULL,
                count BIGINT NOT NULL) {often_vacuumed}""",
            "CREATE INDEX {audit_by_token} ON {audit} (token)",
            "CREATE INDEX {audit_by_group} ON {audit} (grouped, sequence)",
            "CREATE INDEX {audit_by_id} ON {audit} (id, number) WHERE id <> ''",
            "CREATE INDEX {audit_by_name} ON {audit} (name, kind, number) WHERE level < 2",
            "CREATE INDEX {audit_listed} ON {audit} (number) WHERE level < 2",
            "CREATE INDEX {audit_notable} ON {audit} (number) WHERE level = 0",
        ]
    ],
)

#: The ids of the objects for which `record` has just written an entry. Use it with `Write.values`.
RECORDED = "SELECT id FROM {audit} WHERE token = :audit_token"

_ONE = "SELECT CAST(:audit_name AS TEXT) AS name, CAST(:audit_id AS TEXT) AS id"
_LAST = "(SELECT coalesce(max(sequence), 0) FROM {audit} WHERE grouped = :audit_group)"
_INSERT = f"""WITH subjects AS MATERIALIZED (%s)
    INSERT INTO {{audit}} (at, token, level, grouped, sequence, action, kind, name, id, actor,
        reason, source, details, count)
    SELECT {{now}}, :audit_token, :audit_level, :audit_group, {_LAST} + row_number() OVER (),
        :audit_action, :audit_kind, s.name, s.id, :audit_by, :audit_reason, :audit_source,
        :audit_details, :audit_count
    FROM subjects AS s RETURNING id"""
_PARTS = "(SELECT count(*) FROM {audit} WHERE token = :part_token)"
_START_BULK = _INSERT % (
    f"{_ONE} WHERE {_PARTS} > 0 AND (SELECT 1 FROM {{audit}} WHERE token = :audit_token) IS NULL"
)
# A bulk action has the name of a queue or workflow only while all its objects belong to that one.
_COUNT_PARTS = """UPDATE {audit} AS whole SET count = whole.count + parts.total,
        name = CASE WHEN parts.lowest = parts.highest
            AND (whole.count = 0 OR whole.name = parts.lowest) THEN parts.lowest ELSE '' END
    FROM (SELECT count(*) AS total, min(name || '') AS lowest, max(name || '') AS highest
        FROM {audit} WHERE token = :part_token) AS parts
    WHERE whole.token = :audit_token AND parts.total > 0"""
_DELETE = """WITH old AS MATERIALIZED (SELECT number AS id FROM {audit} WHERE %s {skip_locked})
    DELETE FROM {audit} WHERE number {in old}"""
_DELETE_SURPLUS = _DELETE % (
    f"grouped = :audit_group AND sequence <= {_LAST} - :audit_limit LIMIT {_MAX_DELETED}"
)
_IS_KEPT = f"at > {{now}} - {RETENTION_SECONDS * SECOND}"
_OLDEST = "(SELECT min(number) FROM {audit})"
_DELETE_EXPIRED = _DELETE % f"number BETWEEN {_OLDEST} AND {_OLDEST} + 20 AND NOT ({_IS_KEPT})"
_SELECT = f"""SELECT number, at, action, kind, name, id, actor, reason, source, details, count
    FROM {{audit}} WHERE number < :before AND {_IS_KEPT} AND %s ORDER BY number DESC LIMIT :limit"""


class Write(NamedTuple):
    """The statements that record an action. The first returns the id of each entry's object."""

    statements: list[Statement]
    values: Parameters


def record(entry: NewEntry, condition: str = "1 = 1", values: Parameters = NO_PARAMETERS) -> Write:
    """Return the statements that write `entry` if the SQL `condition` holds with `values`."""
    return record_each(entry, f"{_ONE} WHERE {condition}", values)


def record_each(entry: NewEntry, subjects: str, values: Parameters) -> Write:
    """Like `record`, with one entry for each `name` and `id` that the query `subjects` returns."""
    bulk = entry.actor.bulk
    own = {**values, **_values(entry, PART if bulk else entry.level, os.urandom(12).hex())}
    statements: list[Statement] = [(_INSERT % subjects, own)]
    if bulk is not None:
        whole = entry._replace(name="", id="", details=bulk.details)
        shared = _values(whole, entry.level, bulk.token)
        shared.update(audit_count=0, part_token=own["audit_token"])
        statements += [(sql, shared) for sql in (_START_BULK, _COUNT_PARTS, _DELETE_SURPLUS)]
    return Write([*statements, (_DELETE_SURPLUS, own), (_DELETE_EXPIRED, own)], own)


def has_entry(statements: Sequence[Statement]) -> bool:
    """Whether `statements` include one of `record`."""
    return any("audit_group" in values for _, values in statements)


def without_reads(store: SqlStore, statements: Sequence[Statement]) -> list[Statement]:
    """Rewrite the statements of `record` for a PostgreSQL transaction of the caller's. This blocks.

    Above READ COMMITTED, transactions that read or delete the same entries abort each other, though
    their work is unrelated. So the store's own connection does that now, and theirs only inserts.
    """
    deletes = [each for each in statements if each[0] in (_DELETE_SURPLUS, _DELETE_EXPIRED)]
    groups = {values["audit_group"]: values for _, values in statements if "audit_group" in values}
    results = store.batch([*((f"SELECT {_LAST}", values) for values in groups.values()), *deletes])
    last = {group: rows[0][0] for group, rows in zip(groups, results, strict=False)}

    def rewritten(sql: str, values: Parameters) -> Statement:
        if (sql, values) in deletes:
            return "SELECT 1", NO_PARAMETERS  # The caller finds results by their positions.
        if _LAST not in sql:
            return sql, values
        known = {**values, "audit_last": last[values["audit_group"]]}
        return sql.replace(_LAST, "CAST(:audit_last AS BIGINT)"), known

    return [rewritten(*each) for each in statements]


def read(store: SqlStore, query: AuditQuery, timeout: int) -> list[AuditEntry]:
    """Return the entries that match, newest first. It creates no table."""
    if not store.has(SCHEMA, timeout=timeout):
        return []
    store.ensure(SCHEMA, timeout=timeout)
    filters = query.filters()
    # These are spelled as in the partial indexes.
    levels = f"level = {NOTABLE}" if query.only_notable else f"level < {PART}"
    conditions = ["id <> ''" if query.id else levels, *(f"{each} = :{each}" for each in filters)]
    values = {**filters, "before": query.before, "limit": query.limit}
    rows = store.read(_SELECT % " AND ".join(conditions), values, timeout=timeout)
    return [
        AuditEntry(number, at / SECOND, *texts, json.loads(details), count)  # type: ignore[call-arg]
        for number, at, *texts, details, count in rows
    ]


def _values(entry: NewEntry, level: int, token: str) -> dict[str, object]:
    """Return the SQL parameters for one row of `entry`."""
    *texts, details = entry.fields()
    names = ("action", "kind", "name", "id", "by", "reason", "source")
    return {
        **{f"audit_{name}": text for name, text in zip(names, texts, strict=True)},
        "audit_details": json.dumps(details),
        "audit_token": token,
        "audit_level": level,
        "audit_group": entry.group(level),
        "audit_limit": MAX_PER_GROUP,
        "audit_count": 1,
    }
