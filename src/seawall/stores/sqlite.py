"""`SqliteStore`: the store that `seawall.connect` returns for a file.

Queues, workflows, elections and shared policies run their SQL through it. `SqlStore`, in `sql.py`,
documents the public methods. The file is in WAL mode, and every commit is flushed to disk.

- The *log* is SQLite's write-ahead log. A *checkpoint* copies the log into the database file.
- An *advisory* read may take a moment to notice that the file was deleted (`sqlite_files.py`).
- A `Dialect` gives SQLite's text for the macros in seawall's SQL, such as `{now}`.

Timeouts are in nanoseconds.

See `sql.py` for *dedicated*.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Self, TypeVar
from weakref import WeakSet

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MILLISECOND, SECOND, describe
from seawall.core.errors import ConfigError, StoreUnavailable
from seawall.stores.base import DEFAULT_NAMESPACE, TIMEOUT, IncompatibleStore
from seawall.stores.calls import this_thread
from seawall.stores.dialect import Dialect, Execute, table_name
from seawall.stores.shared_sql import SqlSharedState
from seawall.stores.sql import Parameters, Rows, SqlStore, Statement
from seawall.stores.sqlite_files import FileCheck, StoreFiles

T = TypeVar("T")

_MIN_SQLITE_VERSION = (3, 35)
_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"
_COMMITS_PER_CHECKPOINT = 400
# The log is cut back to this size when it starts over, so a larger log needs a checkpoint. Counting
# commits would miss large commits, and processes that make only a few. The size is read only now
# and then, because that slows the next flush.
_MAX_WAL_BYTES = 16 * 2**20
_MEASURE_EVERY = 50 * MILLISECOND
# A connection keeps the statistics that it has read. See `_forget_statistics`.
_REOPEN_EVERY = 60 * SECOND
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_REASONS = {
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_READONLY: "the file, its folder or its disk is read-only",
    sqlite3.SQLITE_CANTOPEN: "the file cannot be opened; it and its folder must be writable",
    sqlite3.SQLITE_IOERR: "the disk is full or failing (disk I/O error)",
}


def _select_rows(parameter: str, columns: list[list[str]]) -> str:
    """Return a subquery that reads a JSON list of rows, from `parameter`, as a table."""
    picked = (f"json_extract(value, '$[{n}]') AS {name}" for n, (name, _) in enumerate(columns))
    return f"(SELECT {', '.join(picked)} FROM json_each({parameter}))"


class _ConnectionHandle:
    """Holds one connection, which is opened on first use, and the lock for using it."""

    files: FileCheck

    def __init__(self) -> None:
        self.lock = Lock()
        self.connection: sqlite3.Connection | None = None
        self.reopen_at = 0
        self.close_wanted = False
        with _handles_lock:
            _handles.add(self)

    def close_when_free(self) -> None:
        """Close the connection now, or else when its user has finished. This never waits."""
        self.close_wanted = True
        if self.lock.acquire(False):
            try:
                self.close_locked()
            finally:
                self.lock.release()

    def close_locked(self) -> None:
        """Close the connection. The caller holds `lock`."""
        self.close_wanted = False
        if self.connection is not None:
            self.connection.close()
            self.connection = None

    __del__ = close_locked


# A child inherits SQLite's record of the file locks that the process holds, but not the locks, so
# even a connection that it opened itself could lose commits. So none is open during a fork.
_handles: WeakSet[_ConnectionHandle] = WeakSet()
_handles_lock = Lock()
_locked_for_fork: list[_ConnectionHandle] = []


def _close_for_fork() -> None:
    """Close every connection before a fork, and keep them locked until it is over."""
    _handles_lock.acquire()
    for handle in list(_handles):
        handle.lock.acquire()
        _locked_for_fork.append(handle)
        handle.close_locked()


def _resume_after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().lock.release()
    _handles_lock.release()


def _resume_in_child() -> None:
    # New locks, because threads that no longer exist may have been waiting for the old ones.
    while _locked_for_fork:
        _locked_for_fork.pop().lock = Lock()
    _handles_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_in_child
    )


class SqliteStore(SqlStore):
    """A store in a SQLite file. Its time is the wall time of `clock`, which a test may replace.

    It has one connection for reads and one for writes, so a read never waits for a write. A third
    one copies the log into the file, while the connection for writes holds the lock.
    """

    engine = "sqlite"
    poll_interval = 5 * MILLISECOND
    _shared_state_class = SqlSharedState
    _dialect = Dialect(
        {
            "now": ":_now",
            "among": "IS NOT NULL",
            "in": "IN (SELECT id FROM {})",
            "unlocked": "IS NOT NULL",
            "ended": "1 = 1",
            "has_row_locks": "1 = 0",
            "for_update": "",
            "for_share": "",
            "skip_locked": "",
            "greatest": "max",
            "least": "min",
            "string_agg": "group_concat",
            "bytes": "length(CAST({} AS BLOB))",
            "bytewise": "",
            "serial": "INTEGER PRIMARY KEY",
            "without_rowid": "WITHOUT ROWID",
            "often_vacuumed": "",
        },
        "?{}",
        _select_rows,
    )

    def __init__(
        self,
        path: str,
        namespace: str = DEFAULT_NAMESPACE,
        clock: Clock = SYSTEM_CLOCK,
        *,
        create: bool = True,
    ) -> None:
        if path in ("", ":memory:") or "\0" in path:
            raise ConfigError("a SQLite store needs the path of a file, which processes can share")
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise ConfigError(f"seawall needs SQLite 3.35, and Python has {sqlite3.sqlite_version}")
        self._set_up(Path(path).expanduser().resolve(), namespace, clock)
        if not self.path.parent.is_dir():
            raise self.unavailable_error("its folder does not exist")
        if not (create or self.path.exists()):
            raise self.unavailable_error("there is no such file")
        self.read("SELECT 1")

    def _set_up(
        self, path: Path, namespace: str, clock: Clock, parent: "SqliteStore | None" = None
    ) -> None:
        """Set the attributes. `dedicated` calls this in place of the constructor."""
        super().__init__(f"sqlite:///{path}", namespace, parent)
        self.path = path
        self._files: StoreFiles = parent._files if parent else StoreFiles(path)
        self._is_dedicated = parent is not None
        self._wal = Path(f"{path}-wal")
        self._commits = self._measure_at = 0
        self._clock = clock
        self._reader, self._writer, self._checkpointer = (_ConnectionHandle() for _ in range(3))

    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return self._use(
            self._reader, lambda db: [self._run(db, *each) for each in statements], timeout
        )

    def read_advisory(self, sql: str, parameters: Parameters, *, timeout: int = TIMEOUT) -> Rows:
        return self._use(
            self._reader, lambda db: self._run(db, sql, parameters), timeout, is_advisory=True
        )

    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        if len(statements) == 1:
            return self._use(self._writer, lambda db: [self._run(db, *statements[0])], timeout)
        return self.transaction(lambda run: [run(*each) for each in statements], timeout=timeout)

    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        def attempt(db: sqlite3.Connection) -> T:
            try:
                # A deferred transaction that has read cannot wait for the write lock.
                db.execute("BEGIN IMMEDIATE")
                result = body(lambda sql, parameters: self._run(db, sql, parameters))
                db.execute("COMMIT")
            except BaseException:
                db.rollback()
                raise
            return result

        return self._use(self._writer, attempt, timeout)

    def dedicated(self) -> Self:
        store = object.__new__(type(self))
        store._set_up(self.path, self.namespace, self._clock, self)
        return store

    def close(self) -> None:
        super().close()
        for handle in (self._reader, self._writer, self._checkpointer):
            handle.close_when_free()
        if not self._is_dedicated and not self._files.is_intact():
            self._files.forget()
            self._current.clear()

    def has_table(self, name: str, execute: Execute) -> bool:
        find = "SELECT 1 FROM sqlite_master WHERE name = :name"
        return bool(execute(find, {"name": table_name(self.namespace, name)}))

    def _require_writable(self, timeout: int, pending: Mapping[str, int]) -> None:
        self.transaction(lambda _: None, timeout=timeout)

    def _run(
        self, db: sqlite3.Connection | sqlite3.Cursor, sql: str, parameters: Parameters
    ) -> Rows:
        compiled = self._compile(sql)
        values = compiled.values(parameters, self._clock.wall())
        return db.execute(compiled.text, values).fetchall()

    def _use(
        self,
        handle: _ConnectionHandle,
        work: Callable[[sqlite3.Connection], T],
        timeout: int,
        is_advisory: bool = False,
    ) -> T:
        """Run `work` on the handle's connection, and retry while another has the file locked."""
        started = time.monotonic_ns() - this_thread.waited
        if not handle.lock.acquire(True, max(timeout - this_thread.waited, 0) / SECOND):
            raise self.timeout_error(timeout)
        try:
            while True:
                try:
                    db = handle.connection
                    if db is None or started > handle.reopen_at:
                        db = self._reopen(handle)
                    result = work(db)
                    break
                except sqlite3.Error as error:
                    if _code(error) not in _BUSY:
                        self._require_same_files(handle)
                        handle.close_locked()
                        raise self._translate_error(error) from None
                self._sleep_before_retry(time.monotonic_ns() - started, timeout)
            # After the commit, so that no write is acknowledged that others cannot see.
            if not is_advisory or handle.files.is_due(started):
                self._require_same_files(handle)
            if handle is self._writer:
                self._commits += 1
                if self._commits >= _COMMITS_PER_CHECKPOINT or (
                    started >= self._measure_at and self._is_wal_too_large()
                ):
                    self._checkpoint(db)
            return result
        finally:
            handle.lock.release()
            if handle.close_wanted:
                handle.close_when_free()

    def _reopen(self, handle: _ConnectionHandle) -> sqlite3.Connection:
        self._require_same_files(handle)
        db = self._open()
        handle.close_locked()
        handle.connection, handle.files = db, FileCheck(self._files)
        handle.reopen_at = time.monotonic_ns() + _REOPEN_EVERY
        return db

    def _require_same_files(self, handle: _ConnectionHandle) -> None:
        """Raise if the connection's files have been deleted or replaced."""
        if handle.connection is not None and not handle.files.passes():
            handle.close_locked()
            raise self._file_lost_error()

    def _file_lost_error(self) -> IncompatibleStore:
        return IncompatibleStore(
            f"the store {self.description} was deleted or replaced while this process had it open, "
            "or its -wal or -shm file was. Restart the process to use what is there now"
        )

    def _sleep_before_retry(self, waited: int, timeout: int) -> None:
        """Pause briefly while the file is locked, or raise once `timeout` has passed.

        SQLite's own busy handler backs off to 100 ms, which starves whoever has waited longest.
        """
        if waited >= timeout:
            raise self.unavailable_error(
                f"another connection has kept it locked for {describe(timeout)}; "
                "a process may be paused, or in a long transaction. If the caller has a "
                "transaction open on this file, pass it as conn=, or commit first"
            )
        time.sleep(SYSTEM_CLOCK.random() * (0.002 if waited < SECOND else 0.02))

    def _open(self) -> sqlite3.Connection:
        """Open and configure a connection."""
        if not self._files.is_intact():
            raise self._file_lost_error()
        # SQLite would open it read-only, and leave -wal and -shm files that its owner cannot use.
        if self.path.exists() and not os.access(self.path, os.W_OK, effective_ids=os.name != "nt"):
            reason = _REASONS[sqlite3.SQLITE_READONLY]
            raise IncompatibleStore(f"the store {self.description} cannot be used: {reason}")
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            # For a new file only. A commit writes whole pages, and most commits here are small.
            db.execute("PRAGMA page_size = 2048")
            if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise self.unavailable_error(
                    "it cannot use a write-ahead log; keep it on a local disk"
                )
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive.
            db.execute("PRAGMA wal_autocheckpoint = 0")
            db.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
            # The first read opens the log.
            db.execute("PRAGMA schema_version")
            _forget_statistics(db)
        except BaseException:
            db.close()
            raise
        return db

    def _is_wal_too_large(self) -> bool:
        self._measure_at = time.monotonic_ns() + _MEASURE_EVERY
        try:
            return self._wal.stat().st_size > _MAX_WAL_BYTES
        except OSError:
            return False

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        """Copy the log into the file, while holding the write lock.

        Up to SQLite 3.51.2, a checkpoint that starts while another connection resets the log can
        corrupt the file. Automatic checkpoints run without the lock, so they are off. A failure
        here loses nothing, and the next commit tries again.
        """
        with suppress(sqlite3.Error, StoreUnavailable):
            try:
                db.execute("BEGIN IMMEDIATE")
                # With no timeout: a fork may hold that handle while it waits for the writer's.
                self._use(self._checkpointer, lambda other: other.execute(_CHECKPOINT).close(), 0)
                self._commits = 0
            finally:
                db.rollback()

    def _translate_error(self, error: sqlite3.Error) -> StoreUnavailable:
        if _code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return IncompatibleStore(
                f"{self.path} is not a seawall store, or is damaged ({error}). It was left as it is"
            )
        # The tables may have been dropped, or a backup without them restored into the file.
        self._current.clear()
        return self.unavailable_error(_REASONS.get(_code(error), str(error)))


def _forget_statistics(db: sqlite3.Connection) -> None:
    """Undo an application's `ANALYZE`, for seawall's tables only.

    Having once seen a table nearly empty, SQLite would read all of it for ever after.
    """
    ours = "FROM sqlite_stat1 WHERE tbl GLOB 'seawall_*'"
    with suppress(sqlite3.OperationalError):  # There are none, or the file is locked now.
        if db.execute(f"SELECT 1 {ours}").fetchall():
            db.execute(f"DELETE {ours}")
            db.execute("ANALYZE sqlite_master")


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
