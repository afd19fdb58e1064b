"""The PostgreSQL engine. Behind a pooler it keeps no session state."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from threading import Condition, Event, Thread
from typing import Any, Self, TypeVar

from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import ConfigError, StoreUnavailable
from seawall.core.extras import needs_extra
from seawall.core.forking import renew_after_fork
from seawall.core.log import log
from seawall.stores.base import TIMEOUT
from seawall.stores.connecting import redacted
from seawall.stores.dialect import Dialect, table_name
from seawall.stores.postgres_wire import BEGIN, COMMIT, Command, Wire
from seawall.stores.sql import Execute, Parameters, Rows, SqlStore, Statement

with needs_extra("postgres", "a PostgreSQL store"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

T = TypeVar("T")

MOST_CONNECTIONS = 8
STALLED_AFTER = TIMEOUT
_DEFAULTS = {
    "connect_timeout": 5,
    "fallback_application_name": "seawall",
    # So that an idle connection outlives a NAT's patience, and one to a lost host is noticed.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}
_FAULTS = (psycopg.Error, OSError, StoreUnavailable)
_QUIET = 20 * MILLISECOND
_LIMIT_IDLING = "SELECT set_config('idle_in_transaction_session_timeout', $1, true)"
# No timeout of the server's covers a session that waits for its client in mid-statement. This
# matches only sessions like our own, which hold a write lock and are in a statement of seawall's.
_END_STALLED = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
    AND application_name = current_setting('application_name') AND strpos(query, '"seawall_') > 0
    AND backend_xid IS NOT NULL AND state = 'active' AND wait_event_type = 'Client'
    AND query_start < statement_timestamp() - make_interval(secs => :seconds)"""


def _rows(parameter: str, columns: list[list[str]]) -> str:
    picked = (f"CAST(value ->> {n} AS {kind}) AS {name}" for n, (name, kind) in enumerate(columns))
    return f"(SELECT {', '.join(picked)} FROM jsonb_array_elements(CAST({parameter} AS jsonb)))"


class _Pool:
    """Connections, each opened on a thread of its own.

    Looking up a host cannot be interrupted, and a handshake that outlasts one caller's patience
    still serves the next.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._after_fork()
        renew_after_fork(self)

    def take(self, deadline: int) -> Wire:
        opening: Future[None] | None = None
        with self._changed:
            while True:
                while self._idle:
                    wire = self._idle.pop()
                    if not wire.is_stale:
                        return wire
                    self.discard(wire)
                if opening is not None and opening.done():
                    # This raises if it failed. Otherwise another caller took the connection.
                    opening = opening.result()
                if opening is None and self._count < MOST_CONNECTIONS:
                    opening = Future()
                    Thread(
                        target=self._open, args=(opening,), name="seawall-connect", daemon=True
                    ).start()
                    self._count += 1
                left = deadline - time.monotonic_ns()
                if left <= 0:
                    raise TimeoutError
                self._changed.wait(left / SECOND)

    def give_back(self, wire: Wire) -> None:
        with self._changed:
            self._idle.append(wire)
            self._changed.notify()

    def discard(self, wire: Wire) -> None:
        wire.close()
        with self._changed:
            self._count -= 1
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            while self._idle:
                self.discard(self._idle.pop())

    def _open(self, opening: Future[None]) -> None:
        try:
            wire = Wire(self._options, TIMEOUT)
        except Exception as error:
            with self._changed:
                self._count -= 1
                opening.set_exception(error)
                self._changed.notify_all()
        else:
            with self._changed:
                self._idle.append(wire)
                opening.set_result(None)
                self._changed.notify_all()

    def _after_fork(self) -> None:
        self._changed = Condition()
        self._idle: list[Wire] = []
        self._count = 0


class PostgresStore(SqlStore):
    """A PostgreSQL database, 13 or newer."""

    engine = "postgresql"
    poll_interval = 50 * MILLISECOND
    _dialect = Dialect(
        {
            "now": "(CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT) * 1000)",
            "among": "= ANY(ARRAY(SELECT e ->> 0 FROM jsonb_array_elements(CAST(:{} AS jsonb)) e))",
            "in": "= ANY(ARRAY(SELECT id FROM {}))",
            "ended": "pg_visible_in_snapshot(CAST({} AS xid8), pg_current_snapshot())",
            "for_update": "FOR UPDATE",
            "for_share": "FOR SHARE",
            "skip_locked": "FOR UPDATE SKIP LOCKED",
            "greatest": "greatest",
            "least": "least",
            "bytes": "octet_length({})",
            "serial": "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
            "without_rowid": "",
            "often_vacuumed": "WITH (autovacuum_vacuum_scale_factor = 0.02)",
        },
        "${}",
        _rows,
    )
    _FIND_TABLE = "SELECT 1 WHERE to_regclass(quote_ident(:name)) IS NOT NULL"
    # The key spells "seawall".
    _LOCK_SCHEMAS = ("SELECT 1 FROM pg_advisory_xact_lock(32481091610831980)",)

    def __init__(self, url: str, namespace: str) -> None:
        super().__init__(redacted(url), namespace)
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # libpq's message quotes the URL.
            raise ConfigError(
                "the store's URL is not one that PostgreSQL accepts. Its form is postgresql://"
                "user:password@host:port/database?option=value, with % written as %25"
            ) from None
        if not all(port.isdigit() for port in str(given.get("port", "")).split(",") if port):
            raise ConfigError("the port in the store's URL is not a number")
        self._url = url
        self._options = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        self._pool = _Pool(self._options)
        self._channel = table_name(namespace, "news")
        self._quiet_until: dict[str, int] = {}
        self._unblock_at = 0
        # What `joining` last learned about the server and the database.
        self._whereabouts: tuple[Any, ...] = ()

    def read_batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        return self.batch(statements, timeout=timeout)

    def batch(self, statements: Sequence[Statement], *, timeout: int = TIMEOUT) -> list[Rows]:
        commands = [self._command(*statement) for statement in statements]

        def attempt(wire: Wire, deadline: int) -> list[Rows]:
            if wire.reads_committed:
                return wire.exchange(commands, deadline)
            return wire.exchange([BEGIN, *commands, COMMIT], deadline)[1:-1]

        return self._use(attempt, timeout)

    def transaction(self, body: Callable[[Execute], T], *, timeout: int = TIMEOUT) -> T:
        def attempt(wire: Wire, deadline: int) -> T:
            opening = [BEGIN, (_LIMIT_IDLING, (str(timeout // MILLISECOND + 1),))]

            def execute(sql: str, parameters: Parameters) -> Rows:
                commands = [*opening, self._command(sql, parameters)]
                opening.clear()
                return wire.exchange(commands, deadline)[-1]

            result = body(execute)
            if not opening:
                wire.exchange([COMMIT], deadline)
            return result

        return self._use(attempt, timeout)

    def dedicated(self) -> Self:
        twin = type(self)(self._url, self.namespace)
        twin._current = self._current
        return twin

    def announcement(self, topic: str) -> list[Statement]:
        # A commit that notifies takes a lock on the whole server, so few of them should.
        now = time.monotonic_ns()
        if now < self._quiet_until.get(topic, 0):
            return []
        self._quiet_until[topic] = now + _QUIET
        return [("SELECT pg_notify(:channel, :topic)", {"channel": self._channel, "topic": topic})]

    def listen(self, heard: Callable[[str], None]) -> Callable[[], None]:
        stopped = Event()
        Thread(
            target=self._listen, args=(heard, stopped), name="seawall-listen", daemon=True
        ).start()
        return stopped.set

    def unblock(self) -> None:
        if (now := time.monotonic_ns()) < self._unblock_at:
            return
        self._unblock_at = now + STALLED_AFTER // 5
        with suppress(StoreUnavailable):
            if self.execute(_END_STALLED, {"seconds": STALLED_AFTER / SECOND}, timeout=SECOND):
                log.warning("ended a session of %s whose client froze with locks", self.description)

    def close(self) -> None:
        super().close()
        self._pool.close()

    def _listen(self, heard: Callable[[str], None], stopped: Event) -> None:
        while not stopped.is_set():
            with suppress(*_FAULTS), closing(Wire(self._options, TIMEOUT)) as wire:
                if not wire.direct:
                    return
                wire.exchange([(f'LISTEN "{self._channel}"', ())], time.monotonic_ns() + TIMEOUT)
                while not stopped.is_set():
                    for topic in wire.notifications(SECOND // 4):
                        heard(topic)
            stopped.wait(1)

    def _ping(self, timeout: int) -> None:
        if self.read("SHOW transaction_read_only", timeout=timeout) == [("on",)]:
            raise self._unavailable("the database is read-only")

    def _command(self, sql: str, parameters: Parameters) -> Command:
        compiled = self._compile(sql)
        return compiled.text, compiled.values(parameters)

    def _use(self, work: Callable[[Wire, int], T], timeout: int) -> T:
        deadline = time.monotonic_ns() + timeout
        while True:
            try:
                wire = self._pool.take(deadline)
                try:
                    result = work(wire, deadline)
                except BaseException:
                    # Closing rolls back. After a failover, a new connection finds the primary.
                    self._pool.discard(wire)
                    raise
                self._pool.give_back(wire)
                return result
            except psycopg.errors.DeadlockDetected:
                continue
            except TimeoutError:
                raise self._timed_out(timeout) from None
            except psycopg.Error as error:
                raise self._explain(error) from None

    def _explain(self, error: psycopg.Error) -> StoreUnavailable:
        if isinstance(error, psycopg.errors.UndefinedTable):
            self._current.clear()
        # The lines after the first may quote a row.
        return self._unavailable(str(error).strip().partition("\n")[0])
