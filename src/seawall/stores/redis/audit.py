"""The audit trail in Redis: builds the arguments of its two Lua scripts, and reads the replies.

`RedisStore` calls `to_add` to write an entry, and `read` to list entries. A *group* is the entries
of one type, such as releases of a breaker from the dashboard. Redis's times are in microseconds.
"""

import json
from collections.abc import Callable

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.audit.entries import MAX_PAGE_SIZE, RETENTION_SECONDS

#: The entries that each group keeps. It is small, because Redis keeps them in memory.
MAX_PER_GROUP = 1000
KEY = "audit"
_PER_SECOND = 1_000_000
_RETENTION = b"%d" % (RETENTION_SECONDS * _PER_SECOND)


def to_add(entry: NewEntry) -> tuple[list[str], list[bytes]]:
    """Return the keys and the arguments of `audit_add.lua` that write `entry`.

    If the audited action also changes a stored record, the caller adds those of that write.
    """
    keys = [KEY, f"{KEY}:{entry.group(entry.level)}"]
    return keys, [json.dumps(entry.fields()).encode(), b"%d" % MAX_PER_GROUP, _RETENTION]


def read(query: AuditQuery, run_script: Callable[[list[bytes]], list[bytes]]) -> list[AuditEntry]:
    """Return the entries that match, newest first. `run_script(arguments)` runs `audit_read.lua`.

    The script does not filter, so this reads one page after another until it has enough.
    """
    found: list[AuditEntry] = []
    before, size = query.before, MAX_PAGE_SIZE if query.filters() else query.limit
    while True:
        page = [
            AuditEntry(number, at / _PER_SECOND, *fields)
            for number, at, fields in map(
                json.loads, run_script([b"%d" % before, b"%d" % size, _RETENTION])
            )
        ]
        found += filter(query.matches, page)
        if len(found) >= query.limit or len(page) < size:
            return found[: query.limit]
        before = page[-1].number
