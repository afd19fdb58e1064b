"""`LocalTrail`: the audit trail of a process that has no shared database.

The *audit trail* lists operators' actions, such as forcing a circuit breaker open. `Overrides` (in
`controller.py`) keeps it here if it has no database to write to. An entry's *source* is where the
action came from: the dashboard, the HTTP API, the command line or code.

The number of a breaker's latest entry is its *serial*. It is part of the breaker's revision, with
which an action can detect that somebody else has acted first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.fork import register_after_fork

#: The entries that are kept of each source.
MAX_PER_SOURCE = 200


class LocalTrail:
    """Keeps the latest entries in this process's memory.

    A subclass can keep them elsewhere, by overriding `locked`, `entries` and `replace`.
    """

    def __init__(self) -> None:
        self._entries: list[AuditEntry] = []
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        self._lock = RLock()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other actions out, from the check of a revision until the action is applied."""
        with self._lock:
            yield

    def entries(self) -> list[AuditEntry]:
        """Return all entries, newest first."""
        return self._entries

    def add(self, entry: NewEntry, now: float) -> None:
        """Add an entry with the time `now`."""
        with self.locked():
            entries = self.entries()
            # From the time, so that a revision from before a restart matches none after it.
            number = max(round(now * 1e6), entries[0].number + 1 if entries else 1)
            entries = [AuditEntry(number, now, *entry.fields()), *entries]
            surplus = [it for it in entries if it.source == entry.actor.source][MAX_PER_SOURCE:]
            self.replace([each for each in entries if each not in surplus])

    def replace(self, entries: list[AuditEntry]) -> None:
        """Store these entries in place of the old ones. Call it within `locked`."""
        self._entries = entries

    def serials(self) -> dict[str, int]:
        """Return the number of each breaker's latest entry, by the breaker's name."""
        return {it.name: it.number for it in reversed(self.entries()) if it.kind == "breaker"}

    def read(self, query: AuditQuery) -> list[AuditEntry]:
        """Return the entries that match, newest first."""
        return list(filter(query.matches, self.entries()))[: query.limit]
