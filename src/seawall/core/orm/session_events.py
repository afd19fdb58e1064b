"""Listens to SQLAlchemy, and records what the code on each thread does with its sessions.

Two modules need to know which sessions a call has opened, written to or committed: `sessions.py`
closes them, and `attempt_writes.py` rolls them back. Each puts a recorder in the thread-local
`CURRENT`, and the listeners in this file fill it in.
"""

import functools
import re
import sys
import threading
from typing import Any

# Matches every SQL statement that is not known to only read.
_WRITE = re.compile(
    r"(?is)(\s|\(|--[^\n]*\n|/\*.*?\*/)*+(?!(select|show|set|begin|savepoint|release|rollback"
    r"|pragma|explain|describe|values)\b|with\b(?!.*\b(insert|update|delete|merge)\b))"
)


class _Recorders(threading.local):
    """The objects that record this thread's events."""

    #: The innermost `sessions.SessionWatch`.
    watch: Any = None
    #: The running attempts of `attempt_writes`, outermost first.
    attempts: tuple[Any, ...] = ()


CURRENT = _Recorders()


def is_loaded() -> bool:
    """Whether the application has imported SQLAlchemy's ORM."""
    return hasattr(sys.modules.get("sqlalchemy.orm"), "Session")


@functools.cache
def listen() -> bool:
    """Register the listeners, once for the process. Call it only if `is_loaded()`. Returns true."""
    add, session = sys.modules["sqlalchemy.event"].listen, sys.modules["sqlalchemy.orm"].Session
    add(session, "after_transaction_create", _on_transaction)
    add(session, "after_begin", _on_connection)
    add(session, "after_commit", _on_commit)
    add(session, "transient_to_pending", _on_write)
    add(session, "after_flush", _on_write)
    return True


def is_joined(session: Any) -> bool:
    """Whether `session` is bound to a connection, whose transaction it may then share."""
    return hasattr(getattr(session, "bind", None), "in_transaction")


def _on_transaction(session: Any, transaction: Any) -> None:
    if CURRENT.watch is not None:
        CURRENT.watch.sessions.add(session)
    for attempt in CURRENT.attempts:
        if transaction.parent is None and not is_joined(session):
            attempt.own.add(session)


def _on_write(session: Any, _: object) -> None:
    for attempt in CURRENT.attempts:
        attempt.written.add(session)


def _on_commit(session: Any) -> None:
    if CURRENT.watch is not None and not session.in_nested_transaction():
        CURRENT.watch.committed.add(session)


def _on_connection(session: Any, transaction: Any, connection: Any) -> None:
    event, name = sys.modules["sqlalchemy.event"], "after_cursor_execute"
    if CURRENT.watch is not None and not event.contains(connection, name, _on_statement):
        event.listen(connection, name, _on_statement)


def _on_statement(connection: Any, cursor: Any, statement: str, *details: Any) -> None:
    if CURRENT.watch is not None and _WRITE.match(statement):
        CURRENT.watch.written.add(connection)
