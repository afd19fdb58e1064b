"""A bounded pool of PostgreSQL connections.

The bound holds on the server too. PostgreSQL does not notice a closed socket while a statement
waits, so a connection whose caller has given up counts toward it until the server has finished.

Each `PostgresStore` has one pool. A caller takes a connection with `acquire`, and returns it with
`release`, or with `abandon` after an error or a timeout.

A pool is *starved* if it has no connection and the server refuses to open one.

See `sql.py` for *dedicated*.
"""

import time
from concurrent.futures import Future
from threading import Condition, RLock
from typing import Any
from weakref import WeakValueDictionary

import psycopg

from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.threads.start import start_thread
from seawall.stores.postgres_connection import PostgresConnection, open_connection

CONNECTION_ERRORS = (psycopg.Error, OSError, StoreUnavailable)

# A connection that has been idle for longer is tested before it is used.
_MAX_UNTESTED_IDLE = 30 * SECOND
_MIN_TEST_TIMEOUT = 250 * MILLISECOND
# While the server refuses new connections, callers share those that are open.
_REOPEN_AFTER = SECOND
# A reply that is only a little late does not cost the connection.
_CANCEL_AFTER = 100 * MILLISECOND
_PROBE_TIMEOUT = 2 * SECOND
_MAX_PROBE_INTERVAL = 4 * SECOND
# Behind a pooler a session cannot be identified, so any that could be the abandoned one counts.
_STILL_WAITING = """SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND state = 'active'
    AND application_name = current_setting('application_name')
    AND (wait_event_type = 'Lock' OR wait_event = 'SyncRep' OR wait_event ILIKE 'wal%')
    AND xact_start < statement_timestamp() - make_interval(secs => $1) LIMIT 1"""
_WAITS_FOR_STANDBY = "SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND wait_event = 'SyncRep'"


class PostgresPool:
    """Up to `size` connections, of which up to `max_writers` write at once.

    Commits can wait for ever, as for a standby that is down. The connection that writers may not
    use then serves reads, and tells whether those commits still wait. If `size` leaves none, one
    more is opened for that question alone.

    Each connection is opened on a thread of its own: looking up a host cannot be interrupted, and
    a handshake that outlasts one caller's timeout still serves the next.
    """

    def __init__(self, options: dict[str, Any], size: int, max_writers: int) -> None:
        self._options = options
        self._size, self._max_writers = size, max_writers
        # Times on the monotonic clock, like every deadline here.
        self._failed_at = self._closed_at = self._reopen_at = 0
        #: When the server last refused it a connection while it had none.
        self.starved_at = 0
        self.after_fork()
        register_after_fork(self)

    @property
    def has_connections(self) -> bool:
        """Whether a connection is idle, or held by a caller."""
        with self._lock:
            return bool(self._idle or self._in_use)

    @property
    def is_starved(self) -> bool:
        """Whether it has no connection, and has just been refused one."""
        return time.monotonic_ns() < self.starved_at + _REOPEN_AFTER and not self.has_connections

    def acquire(
        self, deadline: int, *, writes: bool, is_urgent: bool = False
    ) -> PostgresConnection:
        """Returns a connection, for `release` or `abandon`. Raises `TimeoutError` if late.

        An urgent caller gets the next connection that is free, however many are writing.
        """
        writes = writes and not is_urgent
        if writes:
            self._add_writer(deadline)
        try:
            connection = self._acquire_tested(deadline, self._size, is_urgent)
        except BaseException:
            if writes:
                with self._lock:
                    self._remove_writer()
            raise
        connection.writes = writes
        return connection

    def release(self, connection: PostgresConnection) -> None:
        """Take back a connection whose use succeeded."""
        with self._lock:
            self._release_writer(connection)
            if self._count > self._size or (
                connection.taken_at < self._closed_at and not self._waiting
            ):
                self._discard(connection)
            else:
                self._idle.append(connection)
                if self._waiting:
                    self._changed.notify(self._waiting if self._urgent else 1)

    def abandon(self, connection: PostgresConnection) -> None:
        """Take back a connection whose use ended in an error.

        Its transaction is rolled back, unless the commit has been sent.
        """
        if not connection.in_flight:
            if connection.is_broken:
                self.retest_idle_connections()
            self._discard(connection)
            return
        self.retest_idle_connections()
        try:
            start_thread("seawall-cancel", self._finish_abandoned, connection)
        except RuntimeError:
            self._discard(connection)

    def retest_idle_connections(self) -> None:
        """Have each connection that is idle now tested before its next use."""
        self._failed_at = time.monotonic_ns()

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back. Never waits."""
        with self._lock:
            self._closed_at = time.monotonic_ns()
            self._discard_idle(self._closed_at)

    def _add_writer(self, deadline: int) -> None:
        """Wait until one more caller may write, and count it. Raises `TimeoutError` if late."""
        with self._lock:
            while self._writers >= self._max_writers:
                if (left := deadline - time.monotonic_ns()) <= 0:
                    raise TimeoutError
                self._writer_left.wait(left / SECOND)
            self._writers += 1

    def _remove_writer(self) -> None:
        self._writers -= 1
        self._writer_left.notify()

    def _acquire_tested(
        self, deadline: int, limit: int, is_urgent: bool = False
    ) -> PostgresConnection:
        """Return a connection that works. One that may have been lost is tested first."""
        while True:
            connection = self._acquire_any(deadline, limit, is_urgent)
            now = connection.taken_at = time.monotonic_ns()
            if connection.answered_at > max(self._failed_at, now - _MAX_UNTESTED_IDLE):
                return connection
            timeout = min(max(5 * connection.round_trip, _MIN_TEST_TIMEOUT), (deadline - now) // 2)
            try:
                connection.exchange([], now + timeout)
            except BaseException as error:
                self._discard(connection)
                if not isinstance(error, CONNECTION_ERRORS):
                    raise
                # The other idle connections have most likely been lost in the same way.
                self._discard_idle(now)
            else:
                return connection

    def _acquire_any(self, deadline: int, limit: int, is_urgent: bool) -> PostgresConnection:
        """Take an idle connection, open one if there are fewer than `limit`, or wait."""
        opening: Future[None] | None = None
        connect_error: BaseException | None = None
        with self._lock:
            while True:
                while len(self._idle) > (0 if is_urgent else self._urgent):
                    connection = self._idle.pop()
                    if not connection.is_stale:
                        self._in_use.add(connection)
                        return connection
                    self._discard(connection)
                if opening is not None and opening.done():
                    # If it succeeded, another caller took the connection.
                    connect_error, opening = opening.exception(), None
                    if connect_error is not None and not self.has_connections:
                        self.starved_at = time.monotonic_ns()
                        raise connect_error
                now = time.monotonic_ns()
                if now >= deadline:
                    raise connect_error or TimeoutError
                wake_at = deadline
                if opening is None and self._count < limit:
                    if self.has_connections and now < self._reopen_at:
                        wake_at = min(deadline, self._reopen_at)
                    else:
                        opening = self._start_opening()
                self._waiting += 1
                self._urgent += is_urgent
                try:
                    self._changed.wait((wake_at - now) / SECOND)
                finally:
                    self._waiting -= 1
                    self._urgent -= is_urgent

    def _start_opening(self) -> Future[None]:
        opening: Future[None] = Future()
        start_thread("seawall-connect", self._open, opening)
        self._count += 1
        return opening

    def _open(self, opening: Future[None]) -> None:
        """The body of a thread that opens one connection, and adds it to the idle ones."""
        started_at = time.monotonic_ns()
        try:
            connection = open_connection(self._options)
        except Exception as error:
            with self._lock:
                self._count -= 1
                self._reopen_at = time.monotonic_ns() + _REOPEN_AFTER
                opening.set_exception(error)
                self._changed.notify_all()
        else:
            connection.taken_at = started_at
            with self._lock:
                # `release` would close one that `_has_row` has opened beyond the pool's size.
                (self._idle.append if self._waiting else self.release)(connection)
                opening.set_result(None)
                self._changed.notify_all()

    def _finish_abandoned(self, connection: PostgresConnection) -> None:
        """Cancel an abandoned statement, and count its connection while the server runs it.

        A commit is never cancelled. That would show its rows before a synchronous standby has
        them, and a repeated enqueue would then acknowledge a job that a failover can lose.
        """
        abandoned_at, interval = time.monotonic_ns(), SECOND // 2
        with self._lock:
            self._in_use.discard(connection)
        reusable = False
        try:
            if connection.drain(abandoned_at + _CANCEL_AFTER):
                reusable = connection.is_reusable
                return
            while True:
                # A synchronous standby may have been required only just before the commit.
                if connection.is_commit_unreported and self._has_row(
                    _WAITS_FOR_STANDBY, connection.backend_pid
                ):
                    connection.mark_committing()
                if not connection.is_committing:
                    connection.cancel(_PROBE_TIMEOUT)
                if (
                    connection.drain(time.monotonic_ns() + interval)
                    or abandoned_at < self._closed_at
                ):
                    return
                if not self._may_still_run(connection, abandoned_at):
                    return
                interval = min(2 * interval, _MAX_PROBE_INTERVAL)
        finally:
            (self.release if reusable else self._discard)(connection)

    def _may_still_run(self, abandoned: PostgresConnection, since: int) -> bool:
        """Whether the server still runs the statement, as opposed to the connection being lost."""
        waiting = self._has_row(_STILL_WAITING, (time.monotonic_ns() - since) / SECOND)
        return abandoned.is_committing if waiting is None else waiting

    def _has_row(self, sql: str, value: float) -> bool | None:
        """Whether `sql` returns a row, on another connection. `None` if there is no answer."""
        deadline = time.monotonic_ns() + _PROBE_TIMEOUT
        try:
            connection = self._acquire_tested(deadline, max(self._size, self._max_writers + 1))
        except CONNECTION_ERRORS:
            return None
        try:
            [rows] = connection.exchange([(sql, (value,))], deadline)
        except CONNECTION_ERRORS:
            self._discard(connection)
            return None
        self.release(connection)
        return bool(rows)

    def _discard(self, connection: PostgresConnection) -> None:
        connection.close()
        with self._lock:
            self._count -= 1
            self._release_writer(connection)
            self._changed.notify()

    def _discard_idle(self, answered_before: int) -> None:
        with self._lock:
            for connection in [each for each in self._idle if each.answered_at <= answered_before]:
                self._idle.remove(connection)
                self._discard(connection)

    def _release_writer(self, connection: PostgresConnection) -> None:
        self._in_use.discard(connection)
        if connection.writes:
            connection.writes = False
            self._remove_writer()

    def after_fork(self) -> None:
        """Start with no connections. The constructor also uses this."""
        self._lock = RLock()
        self._changed = Condition(self._lock)
        # A `Semaphore` is slower, and the `SimpleQueue` of CPython 3.11 can miss a timeout.
        self._writers, self._writer_left = 0, Condition(self._lock)
        self._idle: list[PostgresConnection] = []
        # Those that callers hold, and will soon release.
        self._in_use: set[PostgresConnection] = set()
        # Also counts those that are being opened, or that run an abandoned statement.
        self._count = 0
        self._waiting = self._urgent = 0


class PoolGroup:
    """The pools of a store and of its `dedicated` stores.

    At the server's connection limit, a pool that gets no connection borrows from one that has some.
    So a process keeps its leases and goes on working with a single connection, whoever opened it.
    """

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[int, PostgresPool] = WeakValueDictionary()

    def add(self, pool: PostgresPool) -> None:
        """Add a pool. The group does not keep it alive."""
        self._pools[id(pool)] = pool

    @property
    def starved_at(self) -> int:
        """When the server last refused a connection to one of the pools that had none."""
        return max((pool.starved_at for pool in self._live_pools()), default=0)

    def acquire(
        self, own: PostgresPool, deadline: int, *, writes: bool, is_urgent: bool
    ) -> tuple[PostgresPool, PostgresConnection]:
        """Returns a connection of `own` or else a borrowed one, and the pool to release it to."""
        lender = self._lender() if own.is_starved else None
        if lender is None:
            try:
                return own, own.acquire(deadline, writes=writes)
            except psycopg.OperationalError:
                if (lender := self._lender()) is None:
                    raise
        return lender, lender.acquire(deadline, writes=writes, is_urgent=is_urgent)

    def _lender(self) -> PostgresPool | None:
        return next((pool for pool in self._live_pools() if pool.has_connections), None)

    def _live_pools(self) -> list[PostgresPool]:
        return [pool for each in self._pools.valuerefs() if (pool := each()) is not None]
