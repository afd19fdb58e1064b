"""Keeps a retry from committing the database writes of an attempt that failed.

Suppose that an attempt inserts a row and then times out on an HTTP call. If the next attempt
inserts the row again and commits, the row exists twice.

The `standard` pipeline calls `run_attempt` for a function that runs on its caller's thread.
(`cleanup.py` handles other threads.) After a transient error, which is one that may be retried:

- A transaction that the attempt opened is rolled back.

- If the attempt wrote to its caller's transaction, it is not repeated. Its writes cannot be rolled
  back alone.

- If the attempt ended its caller's transaction, it is not repeated. The next attempt's success
  would hide that the caller's writes were rolled back.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from seawall.core import classify
from seawall.core.error_notes import add_note, forbid_repeat
from seawall.core.orm.session_events import CURRENT, is_joined, is_loaded, listen
from seawall.core.orm.sessions import has_uncommitted_writes


class _AttemptWrites:
    """The transactions that were open before one attempt, and those that it opened or wrote to."""

    def __init__(self, connections: Sequence[Any]) -> None:
        self.changes = {each: _changes(each) for each in connections}
        # The sessions and connections whose transaction, if they have one, is this attempt's.
        self.own = {each for each in connections if not (_in_transaction(each) or is_joined(each))}
        self.with_callers_writes = list(filter(_may_have_writes, connections))
        self.written: set[Any] = set()

    def clean_up(self, error: Exception) -> None:
        """Roll back the attempt's own transactions, and mark `error` if a retry is unsafe."""
        self.written.update(each for each, count in self.changes.items() if _changes(each) != count)
        for each in filter(_in_transaction, self.own):
            with suppress(Exception):  # The connection is broken, and the server has rolled back.
                each.rollback()
            add_note(
                error, "seawall rolled back the transaction that the failed attempt left open."
            )
        if not all(map(_in_transaction, self.with_callers_writes)):
            forbid_repeat(
                error,
                "it has ended its caller's transaction, whose writes another attempt would not "
                "make again. Guard the function that opens the transaction",
            )
        elif any(map(_in_transaction, self.written - self.own)):
            forbid_repeat(
                error,
                "it has written to its caller's transaction, where another attempt would write "
                "again. Guard the function that opens the transaction",
            )


def run_attempt(call: Callable[[], Any], connections: Sequence[Any]) -> Any:
    """Run `call`, and clean up if it raises a transient error.

    `connections` has the connections and sessions that it is known to use. Events show the other
    sessions.
    """
    if is_loaded():
        listen()
    outer, attempt = CURRENT.attempts, _AttemptWrites(connections)
    CURRENT.attempts = (*outer, attempt)
    try:
        return call()
    except Exception as error:
        if classify.is_transient(error):
            attempt.clean_up(error)
        raise
    finally:
        CURRENT.attempts = outer


def _in_transaction(holder: Any) -> bool:
    try:
        if hasattr(holder, "get_transaction"):
            return holder.get_transaction() is not None
        if hasattr(holder, "in_transaction"):
            return bool(holder.in_transaction)
        return bool(holder.info.transaction_status)
    except Exception:  # It is closed.
        return False


def _may_have_writes(holder: Any) -> bool:
    if not _in_transaction(holder):
        return False
    return not hasattr(holder, "get_transaction") or has_uncommitted_writes(holder)


def _changes(connection: Any) -> int | None:
    """How many rows a sqlite3 connection has changed. Other drivers do not count them."""
    try:
        return int(connection.total_changes)
    except Exception:
        return None
