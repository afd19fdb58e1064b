"""Notices that the files of a SQLite database were deleted or replaced.

An open connection keeps writing to a deleted file, and reports success. No other process will ever
see those writes, so an enqueued job would be lost. `SqliteStore` prevents that with one
`StoreFiles` for the database, and one `FileCheck` for each connection.

There are three files: the database, its write-ahead *log* (`-wal`), and the log's index (`-shm`). A
file's *identity* is its device and inode.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from seawall.core.durations import MILLISECOND

# The device and inode of each file. `None` for one that is missing, and for an emptied database.
Identities: TypeAlias = tuple[tuple[int, int] | None, ...]

# The files are checked this often even if their folder seems unchanged.
_CHECK_EVERY = 50 * MILLISECOND
# Two changes within one tick of the file system's clock leave the same time on the folder.
_CLOCK_TICK = 20 * MILLISECOND


class StoreFiles:
    """The database file that a store opened. Once it is lost, it stays lost until `forget`."""

    def __init__(self, path: Path) -> None:
        self.folder = os.fsencode(path.parent)
        self._paths = (path, Path(f"{path}-wal"), Path(f"{path}-shm"))
        self.forget()

    def forget(self) -> None:
        """Accept whichever file is at the path when the next connection opens."""
        self._database: tuple[int, int] | None = None
        self.is_lost = False

    def is_intact(self) -> bool:
        """Whether the path still leads to the database that was first opened."""
        self.is_lost |= self._database not in (None, _identity(self._paths[0]))
        return not self.is_lost

    def record_open(self) -> Identities:
        """Returns what a connection has just opened: the database, its log and the log's index."""
        found = _read_identities(self._paths)
        self._database = self._database or found[0]
        return found

    def are_unchanged(self, identities: Identities) -> bool:
        """Whether a connection that is still open has the files that a new one would get."""
        if identities[0] == self._database:
            self.is_lost |= identities != _read_identities(self._paths)
            return not self.is_lost
        return False


class FileCheck:
    """Checks one connection's files after each use, usually with one `stat` of their folder.

    A `stat` of the log itself would slow down its next flush.
    """

    def __init__(self, files: StoreFiles) -> None:
        self._files = files
        self._identities_at_open = files.record_open()
        self._folder: tuple[int, int] | None = None
        self._check_at = 0

    def is_due(self, now: int) -> bool:
        """Whether the last check is too old, even for a read that accepts a recent one."""
        return now >= self._check_at or self._files.is_lost

    def passes(self) -> bool:
        """Whether the files are still the ones that the connection opened."""
        try:
            status = os.stat(self._files.folder)  # noqa: PTH116 - faster, on every commit
        except OSError:
            return self._files.are_unchanged(self._identities_at_open)
        folder, now = (status.st_ino, status.st_mtime_ns), time.monotonic_ns()
        if folder == self._folder and now < self._check_at:
            return True
        is_time_reliable = abs(time.time_ns() - status.st_mtime_ns) > _CLOCK_TICK
        self._folder, self._check_at = folder if is_time_reliable else None, now + _CHECK_EVERY
        return self._files.are_unchanged(self._identities_at_open)


def _read_identities(paths: Sequence[Path]) -> Identities:
    # The next process to open an emptied database deletes its log.
    return _identity(paths[0]), *(_identity(path, may_be_empty=True) for path in paths[1:])


def _identity(path: Path, *, may_be_empty: bool = False) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_size or may_be_empty else None
