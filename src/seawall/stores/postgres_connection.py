"""One PostgreSQL connection, driven through libpq so that every wait has a deadline.

psycopg's cursors wait for ever on a server that is frozen or cut off.

`PostgresPool` holds these connections, and `PostgresStore` calls `exchange` on them. That method
sends several statements in one round trip, with libpq's pipeline mode.

A *pooler* is a proxy such as PgBouncer, which may run each transaction in another session.
"""

import selectors
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import psycopg
from psycopg import pq

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.stores.base import TIMEOUT, IncompatibleStore
from seawall.stores.dialect import Rows

Command: TypeAlias = tuple[str, Sequence[Any]]

_OIDS = {int: 20, bool: 20, float: 701, type(None): 0}
_TEXT = 25
_DECODERS: dict[int, Callable[[bytes], Any]] = {
    16: lambda value: int(value == b"t"),
    **dict.fromkeys((20, 21, 23), int),
    **dict.fromkeys((700, 701), float),
    1700: lambda value: float(value) if b"." in value else int(value),
}
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_SYNC, _ROWS, _FAILED = (
    pq.ExecStatus.PIPELINE_SYNC,
    pq.ExecStatus.TUPLES_OK,
    pq.ExecStatus.FATAL_ERROR,
)

BEGIN: Command = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
COMMIT: Command = ("COMMIT", ())

_SESSION_INFO = """SELECT pg_backend_pid(), current_setting('default_transaction_isolation'),
    current_setting('transaction_read_only')"""
# A kept plan may date from when a table was empty, so it must not depend on the table's size.
# The limits free what a client held that has died or been cut off. What the user has set for them
# stays, and so does any setting in the URL. A pooler makes up the process id that it reports, and
# its sessions are left as they are.
_CONFIGURE_SESSION = """SELECT count(set_config(name, value, false)) FROM (VALUES
    ('enable_seqscan', 'off', false), ('enable_bitmapscan', 'off', false),
    ('enable_hashjoin', 'off', false), ('enable_mergejoin', 'off', false), ('jit', 'off', false),
    ('plan_cache_mode', 'force_generic_plan', false), ('lock_timeout', '60s', true),
    ('tcp_keepalives_idle', '30', true), ('tcp_keepalives_interval', '10', true),
    ('tcp_keepalives_count', '3', true)) AS ours (name, value, is_limit)
    JOIN pg_settings USING (name)
    WHERE pg_backend_pid() = $1 AND source <> 'client' AND (source = 'default' OR NOT is_limit)"""


class _DriverConnection(psycopg.Connection[Any]):
    """psycopg's connection, without its clean-up at garbage collection."""

    def __del__(self, *_: Any) -> None:
        """libpq's handle closes itself, except in a forked child, where it must not."""


def open_connection(options: dict[str, Any]) -> "PostgresConnection":
    """Connect. Of several addresses behind one name, the primary's is preferred."""
    connection = PostgresConnection(options)
    if connection.read_only and "target_session_attrs" not in options:
        connection.close()
        try:
            return PostgresConnection({**options, "target_session_attrs": "read-write"})
        except psycopg.OperationalError:
            return PostgresConnection(options)
    return connection


class PostgresConnection:
    """A connection in pipeline mode. Deadlines are on the monotonic clock.

    After an error, only `drain`, `cancel` and `close` may be called.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._driver = _DriverConnection.connect(autocommit=True, **options)
        self._pg = self._driver.pgconn
        #: False behind a pooler, where the next transaction may run in another session.
        self.is_direct = False
        #: Whether the server has a request whose reply has not been read to its end.
        self.in_flight = False
        self.answered_at = 0
        # Set by the pool for the current use.
        self.taken_at, self.writes = 0, False
        self._prepared: dict[tuple[object, ...], bytes] = {}
        #: Whether the last request did not ask the server to reply before its commit.
        #: `is_committing` then cannot tell that the commit has begun.
        self.is_commit_unreported = False
        self._refresh_at, self._has_standby = 0, True
        self._sending = self._failed = False
        self._results: list[pq.abc.PGresult] = []
        # How many results precede the commit, in a request that has one.
        self._before_commit: int | None = None
        self._unreplicated: list[None] = []
        self._driver.add_notice_handler(partial(_record_unreplicated, self._unreplicated))
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up(self) -> None:
        """Enter pipeline mode, configure the session, and find out if there is a pooler."""
        # If the encoding could not hold one job's result, every commit of its worker would fail.
        encoding = self._driver.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise IncompatibleStore(
                f"the store's database has the encoding {encoding}, which cannot hold all text. "
                "Use one that was created with ENCODING 'UTF8'"
            )
        self._selector = _Selector()
        self._selector.register(self._pg.socket, selectors.EVENT_READ)
        self._pg.enter_pipeline_mode()
        reported_pid, started_at = self._pg.backend_pid, time.monotonic_ns()
        [(backend_pid, isolation, read_only)], _ = self.exchange(
            [(_SESSION_INFO, ()), (_CONFIGURE_SESSION, (reported_pid,))], started_at + TIMEOUT
        )
        self.round_trip = self.answered_at - started_at
        self.reads_committed: bool = isolation == "read committed"
        self.read_only: bool = read_only == "on"
        self.backend_pid: int = backend_pid
        self.is_direct = backend_pid == reported_pid

    @property
    def is_stale(self) -> bool:
        """Whether an idle connection has input. A server only sends that when it disconnects."""
        return bool(self._selector.select(0))

    @property
    def is_broken(self) -> bool:
        """Whether libpq knows that the connection is lost."""
        return self._pg.status != pq.ConnStatus.OK

    @property
    def is_committing(self) -> bool:
        """Whether every statement of the request in flight has run, and only its commit is left."""
        before = self._before_commit
        return before is not None and not self._sending and len(self._results) >= before

    @property
    def is_reusable(self) -> bool:
        """After `drain`: whether the request succeeded and left no transaction open."""
        is_idle = self._pg.transaction_status == pq.TransactionStatus.IDLE
        return is_idle and not (self._failed or self.in_flight)

    def exchange(
        self, commands: Sequence[Command], deadline: int, *, commits: bool = False
    ) -> list[Rows]:
        """Send `commands` together; outside a `BEGIN` they are one transaction.

        `commits` says that they commit a write, by a last `COMMIT` or by being outside a `BEGIN`.
        If it has a synchronous standby, the server then reports before it commits, which
        `is_committing` reads. That costs a second wake-up, so it is not asked for otherwise.
        """
        pg, now = self._pg, time.monotonic_ns()
        wanted: list[bool] = []
        self._before_commit = None
        refreshes = self.is_direct and now > self._refresh_at
        self.is_commit_unreported = commits and not (self._has_standby or refreshes)
        commits = commits and not self.is_commit_unreported
        for command in commands:
            if command is COMMIT and commits:
                self._mark_commit(len(wanted))
            text, values = command
            encoded = _encode(values)
            if not (self.is_direct and values):
                pg.send_query_params(text.encode(), encoded, _oids(values))
            else:
                key = (text, *map(type, values))
                name = self._prepared.get(key)
                if name is None:
                    name = self._prepared[key] = b"seawall%d" % len(self._prepared)
                    pg.send_prepare(name, text.encode(), _oids(values))
                    wanted.append(False)
                pg.send_query_prepared(name, encoded)
            wanted.append(True)
        if refreshes:
            self._refresh_at = now + SECOND
            # A plan that suited an empty table must not outlive a burst.
            pg.send_query_params(b"DISCARD PLANS", None)
            pg.send_query_params(b"SHOW synchronous_standby_names", None)
            wanted += (False, False)
        if commits and self._before_commit is None:
            self._mark_commit(len(wanted))
        self.in_flight = self._sending = True
        try:
            pg.pipeline_sync()
            self._flush(deadline)
            self._sending = False
            results = self._receive(deadline)
        except psycopg.Error:
            self.in_flight = False
            raise
        if refreshes:
            self._has_standby = bool(results[-1].get_value(0, 0))
        return [*map(_decode, compress(results, wanted))]

    def drain(self, deadline: int) -> bool:
        """Wait for the end of the request in flight, and return whether it has come."""
        if self._sending:  # Reading would also send the rest, and so commit it.
            return False
        try:
            self._receive(deadline)
        except TimeoutError:
            return False
        except psycopg.Error:
            self._failed = True
        return True

    def mark_committing(self) -> None:
        """Record that another connection has seen the request in flight wait for the standby."""
        self._before_commit = 0

    def cancel(self, timeout: int) -> None:
        """Ask the server to cancel the running statement. The request may not arrive."""
        # Before libpq 17, a cancellation has no timeout and blocks the whole process.
        if psycopg.capabilities.has_cancel_safe():
            with suppress(psycopg.Error):
                self._driver.cancel_safe(timeout=timeout / SECOND)

    def notifications(self, timeout: int) -> set[str]:
        """The payloads that have arrived, or that arrive within `timeout`."""
        with suppress(TimeoutError):
            self._wait_for_socket(time.monotonic_ns() + timeout)
        return {each.extra.decode(errors="replace") for each in iter(self._pg.notifies, None)}

    def close(self) -> None:
        """Close the socket, without waiting for the server."""
        self._pg.finish()

    def _mark_commit(self, results_before: int) -> None:
        self._before_commit = results_before
        if results_before:
            self._pg.send_flush_request()

    def _flush(self, deadline: int) -> None:
        if self._pg.flush():
            self._selector.modify(self._pg.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pg.flush():
                self._wait_for_socket(deadline)
            self._selector.modify(self._pg.socket, selectors.EVENT_READ)

    def _receive(self, deadline: int) -> list[pq.abc.PGresult]:
        """Read the results of the request in flight, or raise its first error."""
        pg, results = self._pg, self._results
        while True:
            while pg.is_busy():
                self._wait_for_socket(deadline)
            result = pg.get_result()
            if result is None:
                if pg.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == _SYNC:
                self.in_flight, self.answered_at, self._results = False, time.monotonic_ns(), []
                if self._unreplicated:
                    raise psycopg.OperationalError("a commit did not reach the synchronous standby")
                return results
            elif result.status == _FAILED:
                raise psycopg.errors.error_from_result(result)
            else:
                results.append(result)

    def _wait_for_socket(self, deadline: int) -> None:
        if not self._selector.select((deadline - time.monotonic_ns()) / SECOND):
            raise TimeoutError
        self._pg.consume_input()


def _record_unreplicated(notes: list[None], notice: psycopg.errors.Diagnostic) -> None:
    """If a commit's wait for the standby is cancelled, the server warns and reports success."""
    if notice.source_function == "SyncRepWaitForLSN" and notice.severity_nonlocalized == "WARNING":
        notes.append(None)


def _oids(values: Sequence[Any]) -> list[int]:
    return [_OIDS.get(type(value), _TEXT) for value in values]


def _encode(values: Sequence[Any]) -> list[bytes | None]:
    """Return the parameters in PostgreSQL's text format."""
    encoded: list[bytes | None] = []
    for value in values:
        if isinstance(value, str):
            if "\0" in value:  # libpq would cut the text there.
                raise ConfigError("a store cannot keep text that holds a NUL character")
            encoded.append(value.encode())
        elif value is None:
            encoded.append(None)
        else:
            encoded.append(b"%r" % value if isinstance(value, float) else b"%d" % value)
    return encoded


def _decode(result: pq.abc.PGresult) -> Rows:
    if result.status != _ROWS or not result.ntuples:
        return []
    cell: Callable[[int, int], Any] = result.get_value
    columns = [(n, _DECODERS.get(result.ftype(n), bytes.decode)) for n in range(result.nfields)]
    return [
        tuple([None if (value := cell(row, n)) is None else decode(value) for n, decode in columns])
        for row in range(result.ntuples)
    ]
