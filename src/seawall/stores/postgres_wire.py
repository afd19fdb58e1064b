"""One PostgreSQL connection, driven through libpq so that every wait has a deadline.

psycopg's cursors wait for ever on a server that is frozen or cut off.
"""

import selectors
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.stores.base import IncompatibleStore
from seawall.stores.sql import Rows

with needs_extra("postgres", "a PostgreSQL store"):
    import psycopg
    from psycopg import pq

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

_SURVEY = "SELECT pg_backend_pid(), current_setting('default_transaction_isolation')"
# A kept plan may date from when a table was empty, so it must not depend on the table's size.
# The lock timeout ends statements whose client has long given up.
_SESSION = """SELECT set_config(name, value, false) FROM (VALUES
    ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'),
    ('enable_mergejoin', 'off'), ('jit', 'off'), ('plan_cache_mode', 'force_generic_plan'),
    ('lock_timeout', '60s')) AS settings (name, value)"""


class _Connection(psycopg.Connection[Any]):
    def __del__(self, *_: Any) -> None:
        """libpq's handle closes itself, except in a forked child, where it must not."""


class Wire:
    """After an error, only `close` may be called."""

    def __init__(self, options: dict[str, Any], timeout: int) -> None:
        self.connection = _Connection.connect(autocommit=True, **options)
        self._pg = self.connection.pgconn
        # One result that it cannot hold would fail every commit of a worker, for ever.
        encoding = self.connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise IncompatibleStore(
                f"the store's database has the encoding {encoding}, which cannot hold all text. "
                "Use one that was created with ENCODING 'UTF8'"
            )
        self._selector = _Selector()
        self._selector.register(self._pg.socket, selectors.EVENT_READ)
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        #: False behind a pooler, where the next transaction may meet another session.
        self.direct = False
        self._replan_at = 0
        deadline = time.monotonic_ns() + timeout
        self._pg.enter_pipeline_mode()
        [[(process, isolation)]] = self.exchange([(_SURVEY, ())], deadline)
        self.reads_committed: bool = isolation == "read committed"
        # A pooler makes up the process id that it announces.
        if process == self._pg.backend_pid:
            self.exchange([(_SESSION, ())], deadline)
            self.direct = True

    @property
    def is_stale(self) -> bool:
        """All that a server says unasked is goodbye."""
        return bool(self._selector.select(0))

    def exchange(self, commands: Sequence[Command], deadline: int) -> list[Rows]:
        """Send `commands` together; outside a `BEGIN` they are one transaction."""
        pg, wanted = self._pg, []
        for text, values in commands:
            types = tuple([_OIDS.get(type(value), _TEXT) for value in values])
            encoded = [None if value is None else _encode(value) for value in values]
            if not (self.direct and values):
                pg.send_query_params(text.encode(), encoded, types)
            else:
                name = self._prepared.get((text, types))
                if name is None:
                    name = self._prepared[text, types] = b"seawall%d" % len(self._prepared)
                    pg.send_prepare(name, text.encode(), types)
                    wanted.append(False)
                pg.send_query_prepared(name, encoded)
            wanted.append(True)
        if self.direct and (now := time.monotonic_ns()) > self._replan_at:
            # A plan that suited an empty table must not outlive a burst.
            self._replan_at = now + SECOND
            pg.send_query_params(b"DISCARD PLANS", None)
            wanted.append(False)
        pg.pipeline_sync()
        self._flush(deadline)
        results = self._receive(deadline)
        return [_decode(result) for result, keep in zip(results, wanted, strict=True) if keep]

    def notifications(self, patience: int) -> set[str]:
        """The payloads that have arrived, or that arrive within `patience`."""
        with suppress(TimeoutError):
            self._await(time.monotonic_ns() + patience)
        return {each.extra.decode(errors="replace") for each in iter(self._pg.notifies, None)}

    def close(self) -> None:
        self._pg.finish()

    def _flush(self, deadline: int) -> None:
        if self._pg.flush():
            self._selector.modify(self._pg.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pg.flush():
                self._await(deadline)
            self._selector.modify(self._pg.socket, selectors.EVENT_READ)

    def _receive(self, deadline: int) -> list[pq.abc.PGresult]:
        pg = self._pg
        results: list[pq.abc.PGresult] = []
        while True:
            while pg.is_busy():
                self._await(deadline)
            result = pg.get_result()
            if result is None:
                if pg.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == _SYNC:
                return results
            elif result.status == _FAILED:
                raise psycopg.errors.error_from_result(result)
            else:
                results.append(result)

    def _await(self, deadline: int) -> None:
        if not self._selector.select((deadline - time.monotonic_ns()) / SECOND):
            raise TimeoutError
        self._pg.consume_input()


def _encode(value: Any) -> bytes:
    if not isinstance(value, str):
        return b"%r" % value if isinstance(value, float) else b"%d" % value
    if "\0" in value:  # libpq would cut the text there.
        raise ConfigError("a store cannot keep text that holds a NUL character")
    return value.encode()


def _decode(result: pq.abc.PGresult) -> Rows:
    if result.status != _ROWS or not result.ntuples:
        return []
    cell: Callable[[int, int], Any] = result.get_value
    columns = [(n, _DECODERS.get(result.ftype(n), bytes.decode)) for n in range(result.nfields)]
    return [
        tuple([None if (value := cell(row, n)) is None else decode(value) for n, decode in columns])
        for row in range(result.ntuples)
    ]
