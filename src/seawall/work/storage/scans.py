"""`Scan`: pages through an index, at a cost that does not grow with the table.

The searches for jobs and for workflow runs build scans, and read them with `merged`. These
functions block.

A *scan* reads a part of one index in order, a few rows at a time. It continues after the *key* of
the last row: the values of the index's columns, and then the row's id. So a late page costs the
same as the first, and rows that are added or deleted do not shift the others.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from seawall.stores.sql import Rows, SqlStore, Statement

Key: TypeAlias = tuple[Any, ...]
Row: TypeAlias = tuple[Any, ...]

MIN_INTEGER, MAX_INTEGER = -(2**63) + 1, 2**63 - 1
#: The most rows that one statement returns.
MAX_ROWS = 1000
#: A search does not read a job's arguments or a run's input if they are larger than this, so that a
#: statement's rows stay small.
MAX_SEARCHED_BYTES = 16 * 1024
# Ids are printable, so each one sorts before this.
_AFTER_ALL_IDS = "\U0010ffff"


def distinct(column: str, table: str, where: str) -> str:
    """Return a query for the different values of `column`, which takes one step for each value.

    An index must give the rows that fit `where` in the order of `column`.
    """
    first = f"SELECT {column} FROM {table} WHERE {where}"
    return f"""SELECT value FROM (WITH RECURSIVE found (value) AS (
            SELECT ({first} ORDER BY {column} LIMIT 1)
            UNION ALL SELECT ({first} AND {column} > found.value ORDER BY {column} LIMIT 1)
            FROM found WHERE found.value IS NOT NULL)
        SELECT value FROM found WHERE value IS NOT NULL) AS different"""


class Scan(NamedTuple):
    """The rows of `source` that come after `start`. Each has its key, and then `columns`."""

    #: A table and a `WHERE`, whose parameters are in `values`.
    source: str
    values: Mapping[str, Any]
    #: The columns that an index is sorted by, and values for them that come before the first row.
    order: tuple[str, ...]
    start: Key
    descending: bool
    id: str
    columns: str
    #: A condition on `order` that ends the scan. It is not in `source`, because the statement for
    #: ties must leave it out. There SQLite would search by this range, and not by the equal key.
    bound: str = "1 = 1"

    def key_of(self, row: Row) -> Key:
        """Return the key of one of this scan's rows."""
        return row[: len(self.order) + 1]

    def statements(self, after: Key | None, limit: int) -> list[Statement]:
        """Return the statements for the rows that tie with `after`, if given, and for later ones.

        They are separate because the id is not in the index. Asked to sort by both, a planner may
        read and sort every row.
        """
        sign, direction = ("<", " DESC") if self.descending else (">", "")
        names = [f"key{n}" for n in range(len(self.order))]
        values = {**self.values, **dict(zip(names, after or self.start, strict=False))}
        values.update(last_id=after and after[-1], limit=limit)
        order = ", ".join(self.order)
        select = f"SELECT {order}, {self.id}, {self.columns} FROM {self.source}"
        later = f"""{select} AND {self.bound} AND ({order}) {sign} (:{", :".join(names)})
            ORDER BY {", ".join(each + direction for each in self.order)} LIMIT :limit"""
        if after is None:
            return [(later, values)]
        same = " AND ".join(f"{it} = :{name}" for it, name in zip(self.order, names, strict=True))
        # `|| ''` keeps the planner from using the id's index. `stores/dialect.py` has `{bytewise}`.
        by_id = f"({self.id} || '') {{bytewise}}"
        tied = f"""{select} AND {same} AND {by_id} {sign} :last_id
            ORDER BY {by_id}{direction} LIMIT :limit"""
        return [(tied, values), (later, values)]


def merged(store: SqlStore, scans: Sequence[Scan], after: Key | None, wanted: int) -> Iterator[Row]:
    """Yield the rows of `scans` that come after the key `after`, in one order.

    `wanted` is how many the caller expects to take. Several scans must be ordered by numbers,
    because the database and Python may order text differently.
    """
    if not scans:
        return
    # One extra row shows that there is a next page, and a second that the last key has no tie.
    size = min(wanted + 2, MAX_ROWS)
    first_size = min(size, 2 * size // len(scans) + 3)
    scripts = [scan.statements(after, first_size) for scan in scans]
    results = iter(store.read_batch([each for script in scripts for each in script]))
    streams = [
        _rows(store, scan, [next(results) for _ in script], first_size, size)
        for scan, script in zip(scans, scripts, strict=True)
    ]
    key_of = scans[0].key_of
    # A row that moves from one scan to another while they are read is in both.
    for _, same in groupby(heapq.merge(*streams, key=key_of, reverse=scans[0].descending), key_of):
        yield next(same)


def _rows(store: SqlStore, scan: Scan, results: list[Rows], limit: int, size: int) -> Iterator[Row]:
    """Yield a scan's rows. `results` are those of its first statements, which had `limit`."""
    width = len(scan.order)
    while True:
        tied, later = results if len(results) == 2 else ([], results[0])
        yield from tied
        if len(tied) == limit:
            after = scan.key_of(tied[-1])
        else:
            groups = [list(rows) for _, rows in groupby(later, lambda row: row[:width])]
            is_last = len(later) < limit
            # The limit may have cut the last group, so the next read starts with all of it.
            for group in groups if is_last else groups[:-1]:
                yield from sorted(group, key=lambda row: row[width], reverse=scan.descending)
            if is_last:
                return
            after = (*later[-1][:width], _AFTER_ALL_IDS if scan.descending else "")
        limit, size = size, min(size * 4, MAX_ROWS)
        results = store.read_batch(scan.statements(after, limit))


def smallest(store: SqlStore, choices: Sequence[Sequence[Scan]]) -> Sequence[Scan]:
    """Return the choice whose scans have the fewest rows. Each is counted up to `MAX_ROWS`.

    The `choices` are different ways to make one search, such as by status or by a tag.
    """
    if len(choices) == 1:
        return choices[0]
    reads = [
        scan._replace(columns="1").statements(None, MAX_ROWS)[0] for it in choices for scan in it
    ]
    counting = [(f"SELECT count(*) FROM ({sql}) AS head", values) for sql, values in reads]
    counts = (rows[0][0] for rows in store.read_batch(counting))
    sizes = [sum(next(counts) for _ in choice) for choice in choices]
    return choices[sizes.index(min(sizes))]
